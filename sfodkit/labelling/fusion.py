"""Fusion of the detections from several TTA views of one image."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torchvision.ops import batched_nms, box_iou, nms

from sfodkit.structures import Boxes, SoftBoxes

SAME_OBJECT_IOU = 0.5
CROSS_CLASS_NMS_IOU = 0.7
ANY_CLASS_IOU = 0.55  # from this IoU, two boxes are the same object regardless of class


def fuse_views(views: Sequence[Boxes], unanimous: bool = False) -> Boxes:
    """Fuse `views` into boxes with the mean score (0 for a view that missed it) and score-weighted mean corners.

    With `unanimous`, an object that any view missed is dropped.
    """
    all_boxes = Boxes.join(views)
    cluster_boxes = all_boxes[batched_nms(all_boxes.xyxy, all_boxes.scores, all_boxes.labels, SAME_OBJECT_IOU)]
    score_sums, votes, corners = (
        torch.zeros(len(cluster_boxes)),
        torch.zeros(len(cluster_boxes)),
        torch.zeros(len(cluster_boxes), 4),
    )
    for view in views:
        if len(view):
            matches = (box_iou(cluster_boxes.xyxy, view.xyxy) >= SAME_OBJECT_IOU) & (
                cluster_boxes.labels[:, None] == view.labels
            )
            scores, indices = (matches * view.scores).max(1)
            score_sums += scores
            votes += scores > 0
            corners += scores[:, None] * view.xyxy[indices]
    # A zero-area box matches nothing, not even itself.
    fused = Boxes(corners / score_sums[:, None], cluster_boxes.labels, score_sums / len(views))[
        votes >= (unanimous * len(views) or 1)
    ]
    return fused[nms(fused.xyxy, fused.scores, CROSS_CLASS_NMS_IOU)]


def fuse_soft(views: Sequence[SoftBoxes], power: float) -> SoftBoxes:
    """Fuse `views` by the power mean of each class score. A `power` above 1 lowers the penalty for a miss."""
    corners, class_scores = align_views(views)
    return suppress_duplicates(corners, class_scores.pow(power).mean(0).pow(1 / power))


def align_views(views: Sequence[SoftBoxes]) -> tuple[Tensor, Tensor]:
    """Return the fused corners [N, 4], and the class scores [views, N, K], with 0 where a view missed an object."""
    all_boxes = Boxes.join(views)
    all_boxes = all_boxes[(all_boxes.sizes > 0).all(1)]
    cluster_boxes = all_boxes.xyxy[nms(all_boxes.xyxy, all_boxes.scores, ANY_CLASS_IOU)]
    class_scores = torch.zeros(len(views), len(cluster_boxes), views[0].class_scores.shape[1])
    corners, score_sums = torch.zeros_like(cluster_boxes), torch.zeros(len(cluster_boxes), 1)
    for view, view_scores in zip(views, class_scores):
        if len(view):
            scores, indices = ((box_iou(cluster_boxes, view.xyxy) >= ANY_CLASS_IOU) * view.scores).max(1, keepdim=True)
            view_scores += (scores > 0) * view.class_scores[indices[:, 0]]
            corners += scores * view.xyxy[indices[:, 0]]
            score_sums += scores
    return corners / score_sums, class_scores


def suppress_duplicates(corners: Tensor, class_scores: Tensor) -> SoftBoxes:
    """Return the fused boxes in descending score order, after class-agnostic NMS."""
    boxes = SoftBoxes.from_class_scores(corners, class_scores)
    return boxes[nms(boxes.xyxy, boxes.scores, ANY_CLASS_IOU)]
