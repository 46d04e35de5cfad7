"""Non-maximum suppression for all detector families."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torchvision.ops import batched_nms

from sfodkit.structures import Candidates, Detections

MAX_CANDIDATES = 30_000  # NMS takes quadratic time
MIN_CANDIDATES_PER_DETECTION = 10  # raises MAX_CANDIDATES for a large `NmsRule.limit`
TOPK_GROWTH_FACTOR = 4


@dataclass(frozen=True)
class NmsRule:
    conf: float  # exclusive score threshold
    iou: float
    limit: int  # maximum detections per image
    best_class_only: bool = False  # consider only each candidate's highest-scoring class


def select_pre_nms_topk(candidates: Sequence[Candidates], conf: float) -> list[tuple[Candidates, Tensor]]:
    """Return each image's top-k `candidates` on the CPU, and their row indices. They include all scores above `conf`.

    This takes two host synchronisations per batch. NMS on the device would take several per image.
    """
    if not candidates:
        return []
    max_scores, class_count = [image.scores.detach().amax(1) for image in candidates], candidates[0].scores.shape[1]
    max_count = int(torch.stack([(image_scores > conf).sum() for image_scores in max_scores]).max())
    topk_count = 1 << max_count.bit_length()  # MPS compiles and caches a graph for every distinct shape
    kept_indices = [
        image_scores.topk(min(topk_count, len(image_scores)), sorted=False).indices.sort().values
        for image_scores in max_scores
    ]
    packed = [
        torch.column_stack([indices.float(), image.scores[indices], image.boxes[indices].flatten(1)])
        for image, indices in zip(candidates, kept_indices)
    ]
    return [
        (
            Candidates(table[:, 1 : class_count + 1], table[:, class_count + 1 :].unflatten(1, (-1, 4))),
            table[:, 0].long(),
        )
        for table in torch.cat(packed).detach().cpu().split([len(indices) for indices in kept_indices])
    ]


def apply_nms(candidates: Candidates, rule: NmsRule) -> Detections:
    """Apply per-class NMS with `rule`. Each detection records the row index of its candidate."""
    scores = candidates.scores.detach()
    eligible = scores > rule.conf
    if rule.best_class_only:
        eligible &= scores == scores.amax(1, keepdim=True)
    indices, labels = eligible.nonzero(as_tuple=True)
    boxes = candidates.boxes.detach().expand(*scores.shape, 4)
    detections = Detections(boxes[indices, labels], labels, scores[indices, labels], indices)
    # Only a higher-scoring box can suppress another, so NMS on the top k is exact once it keeps `rule.limit` boxes.
    max_candidates = max(MAX_CANDIDATES, MIN_CANDIDATES_PER_DETECTION * rule.limit)
    order, topk_count = (
        detections.scores.argsort(descending=True, stable=True)[:max_candidates],
        TOPK_GROWTH_FACTOR * rule.limit,
    )
    while True:
        topk = detections[order[:topk_count]]
        kept_indices = batched_nms(topk.xyxy, topk.scores, topk.labels, rule.iou)
        if len(kept_indices) >= rule.limit or topk_count >= len(order):
            return topk[kept_indices[: rule.limit]]
        topk_count *= TOPK_GROWTH_FACTOR
