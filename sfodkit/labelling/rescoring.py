"""Soft pseudo-labels of a TTA ensemble, restricted to the requested classes and rescaled."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from pydantic import Field, PositiveFloat
from torch import Tensor

from sfodkit.adapter import Adapter
from sfodkit.data import ImageRef
from sfodkit.labelling import Ensemble, ImageDetections, Labeller, Member
from sfodkit.labelling.ensemble import PreprocessedImages
from sfodkit.labelling.view_search import MIN_VIEW_SCORE, ViewConfig, ViewSelection, search_views
from sfodkit.structures import SoftBoxes

TOP_FRACTION = 0.05


class SoftLabelConfig(ViewConfig):
    """Constants of soft pseudo-labelling."""

    fusion_power: PositiveFloat = Field(2.0, description="Exponent of the power mean of a box's scores over the views.")
    min_score: float = Field(0.06, ge=0, le=1, description="Minimum score of a pseudo-label in the first round.")
    top_score: float = Field(0.8, ge=0, le=1, description="Scores are rescaled so that the top 5% reach this value.")


@dataclass(frozen=True)
class SoftLabeller:
    """Labels images with soft boxes for the classes `labels` of `original`, on the common score scale."""

    labeller: Labeller
    original: Adapter
    labels: Sequence[int]
    source: Adapter  # `original`, pruned to `labels`
    config: SoftLabelConfig
    threshold: float | None = None  # on the model's score scale; overrides `config.min_score`

    @property
    def min_score(self) -> float:
        scale = self.source.facts.score_scale
        return float(scale.to_common(torch.tensor(self.threshold))) if self.threshold else self.config.min_score

    def search_views(self, teacher: Adapter, images: Sequence[ImageRef]) -> ViewSelection:
        """Select the TTA views of `teacher`, which has the classes of `original`, on the first of `images`."""
        return search_views(teacher, images, self.labeller, self.config, self.labels)

    def label_images(
        self, members: Sequence[Member], images: Sequence[ImageRef], min_score: float | None = None
    ) -> list[ImageDetections]:
        """Return the readable `images` with the fused boxes of `members`, including some below `min_score`."""
        min_view_score = min(MIN_VIEW_SCORE, (self.min_score if min_score is None else min_score) / 3)
        ensemble = Ensemble(members, self.source.facts.score_scale.from_common(min_view_score))
        has_all_classes = members[0].adapter.names == self.original.names

        def predict_batch(inputs: Sequence[PreprocessedImages]) -> list[SoftBoxes]:
            detections = ensemble.soft(inputs, self.config.fusion_power)
            return [restrict_classes(boxes, self.labels) for boxes in detections] if has_all_classes else detections

        max_zoom = max(member.view.zoom for member in members)
        return self.labeller(predict_batch, images, zoom=max_zoom, prepare=ensemble.prepare)


def restrict_classes(boxes: SoftBoxes, labels: Sequence[int]) -> SoftBoxes:
    """Return `boxes` with the scores of `labels` only, assuming that no other class is present.

    An object that scores as another class then probably belongs to `labels`. Each score becomes its geometric mean
    with the box's maximum score, which is distributed proportionally over `labels`.
    """
    scores = boxes.class_scores[:, list(labels)]
    if len(labels) == boxes.class_scores.shape[1]:
        return SoftBoxes.from_class_scores(boxes.xyxy, scores)
    fractions = scores / scores.sum(1, keepdim=True).clamp(min=1e-9)
    return SoftBoxes.from_class_scores(boxes.xyxy, (scores * boxes.scores[:, None] * fractions).sqrt())


def compute_score_factor(scores: Tensor, top_score: float) -> Tensor:
    """Return the factor, at least 1, that raises the top `TOP_FRACTION` of `scores` to `top_score`."""
    if not len(scores):
        return torch.ones(())
    return (top_score / scores.sort(descending=True).values[int(TOP_FRACTION * len(scores))]).clamp(min=1)


def rescale_scores(detections: Sequence[SoftBoxes], config: SoftLabelConfig) -> list[SoftBoxes]:
    """Multiply the scores of `detections` by one factor that compensates for an under-confident detector."""
    scores = SoftBoxes.join(detections).scores
    factor = compute_score_factor(scores[scores >= config.min_score], config.top_score)
    return [SoftBoxes.from_class_scores(boxes.xyxy, (boxes.class_scores * factor).clamp(max=1)) for boxes in detections]
