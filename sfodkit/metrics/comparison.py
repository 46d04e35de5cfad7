"""Paired AP differences between two detectors, and the error terms of a teacher's pseudo-labels."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torchvision.ops import box_iou

from sfodkit.metrics.bootstrap import resample
from sfodkit.metrics.matching import GroundTruth
from sfodkit.metrics.precision import Ranking
from sfodkit.structures import Boxes, Size

RESAMPLE_COUNT = 500
MATCH_IOU = 0.5


def bootstrap_ap_changes(before: Sequence[Ranking], after: Sequence[Ranking]) -> NDArray[np.float64]:
    """Return the paired bootstrap of `after`'s AP minus `before`'s, as [resamples, classes].

    An entry is NaN where the resample has no object of the class.
    """

    def compute_changes(repeats: NDArray[Any]) -> list[float]:
        return [new.compute_ap(repeats) - old.compute_ap(repeats) for old, new in zip(before, after)]

    return resample(compute_changes, len(before[0].object_counts), RESAMPLE_COUNT)


def average_over_classes(
    changes: NDArray[np.float64], weights: NDArray[np.float64] | None = None
) -> NDArray[np.float64]:
    """Return each resample's mean of `changes` over its non-NaN classes. All-NaN resamples are dropped."""
    return np.ma.compressed(np.ma.average(np.ma.masked_invalid(changes), axis=1, weights=weights))


def compute_teacher_terms(
    ground_truths: Sequence[GroundTruth], detections: Sequence[Boxes], sizes: Sequence[Size], names: Sequence[str]
) -> dict[str, float | dict[str, float]]:
    """Return the teacher's terms in Theorem 1 of FOCUS-SFOD, with `detections` as its pseudo-labels.

    An object matches the detection with the highest IoU, if that is at least `MATCH_IOU`. `hit_rate` (lambda) is the
    minimum over classes of the fraction of objects that match with the correct class. `miss_rate` (zeta) is the
    fraction of all objects that are unmatched. `box_deviation` (eta) is the mean over all objects of the L1 distance
    between the corners in normalised coordinates, with 0 for an unmatched object.
    """
    true_labels, predicted_labels, distances = [], [], []
    for ground_truth, boxes, (height, width) in zip(ground_truths, detections, sizes):
        objects = ground_truth[ground_truth.required]
        matched_labels, distance = torch.full((len(objects),), -1), torch.zeros(len(objects))
        if len(boxes):
            iou, best_indices = box_iou(objects.xyxy, boxes.xyxy).max(1)
            offsets = (boxes.xyxy[best_indices] - objects.xyxy) / torch.tensor([width, height] * 2)
            matched_labels = torch.where(iou >= MATCH_IOU, boxes.labels[best_indices], -1)
            distance = offsets.abs().sum(1) * (matched_labels >= 0)
        true_labels.append(objects.labels)
        predicted_labels.append(matched_labels)
        distances.append(distance)
    actual, predicted = torch.cat(true_labels), torch.cat(predicted_labels)
    hit_rates = {names[k]: float((predicted[actual == k] == k).float().mean()) for k in actual.unique().tolist()}
    return {
        "hit_rate": min(hit_rates.values()),
        "miss_rate": float((predicted < 0).float().mean()),
        "box_deviation": float(torch.cat(distances).mean()),
        "class_hit_rates": hit_rates,
    }
