"""Precision, recall, F1 and the confusion matrix as functions of the confidence threshold."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from sfodkit.metrics.comparison import MATCH_IOU
from sfodkit.metrics.matching import GroundTruth, compute_match_ious
from sfodkit.metrics.precision import build_rankings
from sfodkit.structures import Boxes

DEFAULT_CONF = 0.25
THRESHOLDS = np.concatenate([[0.001], np.arange(1, 100) / 100])


@dataclass(frozen=True)
class Curves:
    """Precision and recall at IoU 0.5, as [classes, thresholds]. A class without objects has NaN."""

    precision: NDArray[Any]
    recall: NDArray[Any]
    min_conf: float = 0.0  # the detections were cut at this score, so lower thresholds are not measured

    @staticmethod
    def from_detections(
        ground_truths: Sequence[GroundTruth], detections: Sequence[Boxes], class_count: int, min_conf: float = 0.0
    ) -> "Curves":
        precision, recall = np.full((2, class_count, len(THRESHOLDS)), np.nan)
        for label, ranking in enumerate(build_rankings(ground_truths, detections, class_count, "voc")):
            if object_count := ranking.object_counts.sum():
                counts = np.searchsorted(-ranking.scores, -THRESHOLDS.astype(np.float32), "right")
                true_positive_counts = np.cumsum([0, *ranking.true_positives])[counts]
                precision[label], recall[label] = (
                    np.where(counts, true_positive_counts / counts.clip(min=1), 1),
                    true_positive_counts / object_count,
                )
        return Curves(precision, recall, min_conf)

    @property
    def f1(self) -> NDArray[Any]:
        return 2 * self.precision * self.recall / (self.precision + self.recall).clip(min=1e-12)

    @property
    def best_index(self) -> int:
        """The index of the threshold with the highest mean F1, or the middle one of a tie."""
        means = np.nanmean(self.f1, axis=0)
        means[: max(int(THRESHOLDS.searchsorted(self.min_conf, "right")) - 1, 0)] = -1
        tied_indices = np.flatnonzero(means == means.max())
        return int(tied_indices[len(tied_indices) // 2])


def compute_confusion_matrix(
    ground_truths: Sequence[GroundTruth], detections: Sequence[Boxes], class_count: int, conf: float
) -> NDArray[Any]:
    """Return counts by true class (rows) and predicted class (columns) at `conf`. The background is last."""
    counts = np.zeros((class_count + 1, class_count + 1), int)
    for ground_truth, all_boxes in zip(ground_truths, detections):
        boxes, unmatched = all_boxes[all_boxes.scores >= conf], torch.ones(len(ground_truth), dtype=torch.bool)
        boxes = boxes[boxes.scores.argsort(descending=True, stable=True)]
        ious = compute_match_ious(boxes, ground_truth)
        for label, row in zip(boxes.labels.tolist(), ious):
            priorities = (
                (row >= MATCH_IOU) * unmatched * (row + (ground_truth.labels == label) + 2 * ground_truth.required)
            )
            if not priorities.any():
                counts[class_count, label] += 1
            elif ground_truth.required[best_index := int(priorities.argmax())]:
                counts[ground_truth.labels[best_index], label] += 1
                unmatched[best_index] = False
        np.add.at(counts[:, class_count], ground_truth.labels[unmatched & ground_truth.required].numpy(), 1)
    return counts
