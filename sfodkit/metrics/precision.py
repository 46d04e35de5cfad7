"""Average precision by the COCO and VOC protocols."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sfodkit.metrics.matching import IGNORED, TRUE_POSITIVE, GroundTruth, match_coco, match_voc
from sfodkit.structures import Boxes

IOU_THRESHOLDS = np.linspace(0.5, 0.95, 10)


def compute_average_precision(
    ground_truths: Sequence[GroundTruth],
    detections: Sequence[Boxes],
    class_count: int,
    protocol: str,
    thresholds: Any = IOU_THRESHOLDS,
) -> NDArray[Any]:
    """Return AP as [classes, IoU thresholds], with NaN for a class without objects."""
    class_rankings = _build_rankings(ground_truths, detections, class_count, protocol, thresholds)
    return np.array([[ranking.compute_ap() for ranking in row] for row in class_rankings])


@dataclass(frozen=True)
class Ranking:
    """One class's detections at one IoU threshold, in descending score order."""

    true_positives: NDArray[Any]  # for each detection: a flag, or the probability that it is a true positive
    image_indices: NDArray[Any]
    scores: NDArray[Any]
    object_counts: NDArray[Any]  # required objects in each image
    protocol: str

    def compute_ap(self, repeats: NDArray[Any] | None = None) -> float:
        """Return AP with each image weighted by `repeats`, or NaN if the weighted object count is 0."""
        repeats = np.ones(len(self.object_counts)) if repeats is None else repeats
        if not (object_count := self.object_counts @ repeats):
            return np.nan
        weights = repeats[self.image_indices]
        true_positive_counts = np.cumsum(self.true_positives * weights)
        recall = true_positive_counts / object_count
        envelope = np.maximum.accumulate((true_positive_counts / np.cumsum(weights).clip(min=1))[::-1])[::-1]
        if self.protocol == "voc":
            return float(np.diff(recall, prepend=0) @ envelope)
        recall_levels = np.linspace(0, 1, 101) if self.protocol == "coco" else np.arange(11) / 10
        return float(np.append(envelope, 0)[recall.searchsorted(recall_levels)].mean())


def build_rankings(
    ground_truths: Sequence[GroundTruth], detections: Sequence[Boxes], class_count: int, protocol: str
) -> list[Ranking]:
    """Return each class's ranking at IoU 0.5."""
    return [row[0] for row in _build_rankings(ground_truths, detections, class_count, protocol, [0.5])]


def _count_objects(ground_truths: Sequence[GroundTruth], class_count: int) -> NDArray[Any]:
    """Return the number of required objects, as [classes, images]."""
    return np.stack(
        [
            ground_truth.labels[ground_truth.required].bincount(minlength=class_count).numpy()
            for ground_truth in ground_truths
        ],
        axis=1,
    )


def _build_rankings(
    ground_truths: Sequence[GroundTruth], detections: Sequence[Boxes], class_count: int, protocol: str, thresholds: Any
) -> list[list[Ranking]]:
    """Return a ranking for each class and threshold. Each image is matched once, for all of them."""
    detections = [boxes[boxes.scores.argsort(descending=True, stable=True)] for boxes in detections]
    outcomes = (match_coco if protocol == "coco" else match_voc)(ground_truths, detections, np.array(thresholds))
    all_detections, object_counts = Boxes.join(detections), _count_objects(ground_truths, class_count)
    order = all_detections.scores.argsort(descending=True, stable=True).numpy()
    image_indices = np.repeat(np.arange(len(detections)), [len(boxes) for boxes in detections])
    labels, scores = all_detections.labels.numpy()[order], all_detections.scores.numpy()

    def build_class_rankings(label: int) -> list[Ranking]:
        class_order = order[labels == label]
        unignored = ((row, class_order[row[class_order] != IGNORED]) for row in outcomes)
        return [
            Ranking(
                row[indices] == TRUE_POSITIVE, image_indices[indices], scores[indices], object_counts[label], protocol
            )
            for row, indices in unignored
        ]

    return [build_class_rankings(label) for label in range(class_count)]
