"""Calibration of an ensemble's scores to the soft targets of the student."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from sfodkit.labelling.rescoring import compute_score_factor
from sfodkit.methods.auto.config import AutoConfig
from sfodkit.structures import SoftBoxes

CLASS_TOP_K = 4  # a class is rescaled by the mean of this many of its highest scores
MIN_CLASS_TARGET_SUM = 2.0  # below this, all boxes of a class may be false positives


@dataclass(frozen=True)
class Calibration:
    """The targets of the first round, to which those of every round are matched. resume.pt stores the field names.

    A box gets the first-round target of its rank, so the teacher orders the boxes but scores can neither decay nor
    inflate. A class whose targets have shrunk since the first round is scaled back up.
    """

    by_rank: Tensor  # the first round's targets, in descending order
    class_evidence: Tensor  # [K] the sum of each class's squared targets
    images: int  # the first round's image count

    @staticmethod
    def fit(detections: Sequence[SoftBoxes], config: AutoConfig, min_score: float, power: float) -> "Calibration":
        """Rescale the scores of `detections` from `min_score` up, and raise them to `power`."""
        all_boxes = SoftBoxes.join(detections)
        scores = all_boxes.scores[all_boxes.scores >= min_score].sort(descending=True).values
        factor = compute_score_factor(scores, config.top_score).clamp(min=config.min_lift)
        class_count = all_boxes.class_scores.shape[1]
        initial = Calibration((scores * factor).clamp(max=1) ** power, torch.zeros(class_count), len(detections))
        targets = SoftBoxes.join(initial.apply(detections, config))
        return replace(initial, class_evidence=targets.class_scores.square().sum(0))

    def apply(self, detections: Sequence[SoftBoxes], config: AutoConfig) -> list[SoftBoxes]:
        """Return `detections` with targets in place of scores, without the boxes whose target is 0."""
        all_boxes, size_ratio = SoftBoxes.join(detections), len(detections) / self.images
        ranks = (all_boxes.scores.argsort(descending=True, stable=True).argsort() / size_ratio).long()
        targets = torch.cat([self.by_rank, torch.zeros(1)])[ranks.clamp(max=len(self.by_rank))]
        scores = all_boxes.class_scores * (targets / all_boxes.scores.clamp(min=1e-9))[:, None]
        if len(scores):
            target_sums = torch.zeros(scores.shape[1]).index_add_(0, all_boxes.labels, targets)
            top_scores = scores.topk(min(CLASS_TOP_K, len(scores)), dim=0).values.mean(0)
            confidence_factors = torch.where(target_sums > MIN_CLASS_TARGET_SUM, config.top_score / top_scores, 1)
            decay_factors = (self.class_evidence * size_ratio / scores.square().sum(0).clamp(min=1e-9)).sqrt()
            scores = (scores * confidence_factors.maximum(decay_factors).clamp(1, config.max_class_lift)).clamp(max=1)
        image_scores = scores.split([len(boxes) for boxes in detections])
        calibrated = (
            SoftBoxes.from_class_scores(boxes.xyxy, class_scores)
            for boxes, class_scores in zip(detections, image_scores)
        )
        return [boxes[boxes.scores > 0] for boxes in calibrated]
