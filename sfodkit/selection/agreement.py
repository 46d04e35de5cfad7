"""Agreement: average precision (AP) against a reference whose boxes are objects with some probability."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torchvision.ops import box_iou

from sfodkit.metrics.comparison import MATCH_IOU
from sfodkit.metrics.precision import Ranking
from sfodkit.structures import Boxes, SoftBoxes

MIN_PROBABILITY = 0.05
MIN_SCORED_OBJECT_COUNT = 0.25  # a class with fewer expected objects has a negligible weight, and is not scored
HALF_WEIGHT_OBJECT_COUNT = 2.0  # a class with this many expected objects has half of its square-root weight


@dataclass(frozen=True)
class Agreement:
    """A detector's ranked detections for each class of a reference."""

    rankings: Sequence[Ranking]
    max_aps: NDArray[Any]  # the AP of the reference against itself
    weights: NDArray[Any]

    def compute_per_class(self, repeats: NDArray[Any] | None = None) -> NDArray[Any]:
        """Return the AP of each class relative to `max_aps`, with each image counted `repeats` times."""
        return np.array([ranking.compute_ap(repeats) for ranking in self.rankings]) / self.max_aps

    def compute_mean(self, repeats: NDArray[Any] | None = None) -> float:
        """Return the weighted mean over classes, with each image counted `repeats` times."""
        scores = self.compute_per_class(repeats)
        return float(np.nan_to_num(scores) @ self.weights / max(self.weights[~np.isnan(scores)].sum(), 1e-9))


class Reference:
    """Soft ground truth: a matched box counts as its probability, `score ** power`, so no threshold is needed.

    A `power` below 1 gives more weight to low-confidence objects, on which models differ most.
    """

    def __init__(self, boxes: Sequence[SoftBoxes], power: float = 1.0) -> None:
        self.boxes = boxes
        # Scores are squared, so that many low-confidence boxes do not sum to an object.
        self.object_counts = SoftBoxes.join(boxes).class_scores.square().sum(0).numpy()
        self.labels: list[int] = np.flatnonzero(self.object_counts >= MIN_SCORED_OBJECT_COUNT).tolist()
        self._objects = {label: [_select_class(image, label, power) for image in boxes] for label in self.labels}
        self._max_aps = np.array(
            [_rank_detections(objects, objects).compute_ap() for objects in self._objects.values()]
        )

    def compute_agreement(self, detections: Sequence[Boxes]) -> Agreement:
        """Match `detections` to the reference. Both false positives and false negatives lower the agreement."""
        rankings = [
            _rank_detections(objects, [boxes[boxes.labels == label] for boxes in detections])
            for label, objects in self._objects.items()
        ]
        counts = self.object_counts[self.labels]
        return Agreement(rankings, self._max_aps.clip(min=1e-9), counts**1.5 / (counts + HALF_WEIGHT_OBJECT_COUNT))

    def compute_precisions(self, detections: Sequence[Boxes], thresholds: NDArray[Any], min_count: int) -> NDArray[Any]:
        """Return the expected precision at each of `thresholds`, or NaN with fewer than `min_count` detections."""
        rankings = self.compute_agreement(detections).rankings
        true_positives = np.concatenate([np.empty(0), *(ranking.true_positives for ranking in rankings)])
        is_kept = np.concatenate([[], *(ranking.scores for ranking in rankings)]) >= thresholds[:, None]
        return np.where(is_kept.sum(1) >= min_count, is_kept @ true_positives / is_kept.sum(1).clip(min=1), np.nan)


def _select_class(boxes: SoftBoxes, label: int, power: float) -> Boxes:
    probabilities = boxes.class_scores[:, label] ** power
    return Boxes(boxes.xyxy, boxes.labels * 0 + label, probabilities)[probabilities >= MIN_PROBABILITY]


def _rank_detections(objects: Sequence[Boxes], detections: Sequence[Boxes]) -> Ranking:
    true_positives = np.concatenate([_match_detections(*pair) for pair in zip(objects, detections)])
    image_indices = np.repeat(np.arange(len(detections)), [len(boxes) for boxes in detections])
    scores, order = (tensor.numpy() for tensor in Boxes.join(detections).scores.sort(descending=True, stable=True))
    object_counts = np.array([float(boxes.scores.sum()) for boxes in objects])
    return Ranking(true_positives[order], image_indices[order], scores, object_counts, "voc")


def _match_detections(objects: Boxes, detections: Boxes) -> NDArray[Any]:
    """Return, for each of `detections`, the probability of the object whose highest-scoring match it is, or 0."""
    true_positives = np.zeros(len(detections))
    if len(objects) and len(detections):
        order = detections.scores.argsort(descending=True, stable=True)
        ious, object_indices = (tensor.numpy() for tensor in box_iou(detections.xyxy[order], objects.xyxy).max(1))
        matches = np.flatnonzero(ious >= MATCH_IOU)
        matched_objects, first_matches = np.unique(object_indices[matches], return_index=True)
        true_positives[order.numpy()[matches[first_matches]]] = objects.scores.numpy()[matched_objects]
    return true_positives
