"""Per-class confidence thresholds that keep the number of pseudo-labels constant."""

from collections.abc import Sequence

from torch import Tensor

from sfodkit.structures import Boxes


def count_boxes_per_image(detections: Sequence[Boxes], thresholds: Tensor) -> Tensor:
    """Return, for each class, the mean number of `detections` per image that reach its entry in `thresholds`."""
    all_boxes = Boxes.join(detections)
    return all_boxes.labels[all_boxes.scores >= thresholds[all_boxes.labels]].bincount(minlength=len(thresholds)) / len(
        detections
    )


def compute_count_thresholds(detections: Sequence[Boxes], target_counts: Tensor, initial_thresholds: Tensor) -> Tensor:
    """Return each class's threshold that keeps `target_counts` boxes per image.

    It is at least a third of `initial_thresholds`. Scores drift as the teacher trains, so a fixed threshold would keep
    too few boxes or too many false positives.
    """
    all_boxes, thresholds = Boxes.join(detections), initial_thresholds.clone()
    for label, target_count in enumerate(target_counts.tolist()):
        scores = all_boxes.scores[all_boxes.labels == label].sort(descending=True).values
        if count := min(round(target_count * len(detections)), len(scores)):
            thresholds[label] = scores[count - 1].clamp(min=initial_thresholds[label] / 3)
    return thresholds
