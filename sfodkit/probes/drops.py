"""The outcome of each true positive after an intervention: kept, or dropped by one of three rules."""

from dataclasses import dataclass
from enum import IntEnum

import torch
from torch import Tensor
from torchvision.ops import box_iou

from sfodkit.metrics.matching import GroundTruth
from sfodkit.structures import Boxes

HIT_IOU = 0.5
LOST_IOU = 0.1  # an information loss of 1


class DropOutcome(IntEnum):
    KEPT = 0
    CLASS_CHANGED = 1
    LOST = 2  # no detection has an IoU of at least LOST_IOU with the object
    OTHER_OBJECT = 3  # all such detections have a higher IoU with another object


@dataclass(frozen=True)
class TruePositives:
    """Matched indices into the ground truth and the detections, in descending score order."""

    objects: Tensor
    detections: Tensor

    def __len__(self) -> int:
        return len(self.objects)


def match_true_positives(detections: Boxes, ground_truth: GroundTruth) -> TruePositives:
    """Match each object to its highest-scoring correct detection, among those whose best IoU is with it."""
    matches: dict[int, int] = {}
    if len(detections) and len(ground_truth):
        best_iou, best_indices = _compute_ious(detections, ground_truth).max(1)
        is_correct = (
            (best_iou >= HIT_IOU)
            & (ground_truth.labels[best_indices] == detections.labels)
            & ground_truth.required[best_indices]
        )
        for index in detections.scores.argsort(descending=True, stable=True).tolist():
            if is_correct[index]:
                matches.setdefault(int(best_indices[index]), index)
    return TruePositives(
        torch.tensor(list(matches), dtype=torch.long), torch.tensor(list(matches.values()), dtype=torch.long)
    )


def classify_outcomes(detections: Boxes, ground_truth: GroundTruth, object_indices: Tensor) -> tuple[Tensor, Tensor]:
    """Return the `DropOutcome` of each of `object_indices`, and the IoU of its remaining detection (0 without one)."""
    if not len(detections):
        return torch.full_like(object_indices, DropOutcome.LOST), torch.zeros(len(object_indices))
    ious = _compute_ious(detections, ground_truth)
    object_ious = ious[:, object_indices]
    is_best_object = ious.argmax(1)[:, None] == object_indices
    remaining_iou = (
        object_ious * (is_best_object & (detections.labels[:, None] == ground_truth.labels[object_indices]))
    ).amax(0)
    outcome = torch.full_like(object_indices, DropOutcome.LOST)
    outcome[(object_ious >= LOST_IOU).any(0)] = DropOutcome.OTHER_OBJECT
    outcome[((object_ious >= LOST_IOU) & is_best_object).any(0)] = DropOutcome.CLASS_CHANGED
    outcome[remaining_iou >= LOST_IOU] = DropOutcome.KEPT
    return outcome, remaining_iou


def _compute_ious(detections: Boxes, ground_truth: GroundTruth) -> Tensor:
    return box_iou(detections.xyxy, ground_truth.xyxy).nan_to_num() * ~ground_truth.crowd
