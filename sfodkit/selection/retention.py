"""Retention: the fraction of its classes that an adapted model has not forgotten."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from sfodkit.adapter import Adapter
from sfodkit.inputs import Batch
from sfodkit.replay.synthesis import ReplayConfig, get_holdout_images
from sfodkit.runtime.precision import autocast
from sfodkit.structures import Candidates


@dataclass(frozen=True)
class RetentionMeter:
    """Compares a model with `source` on held-out synthesised images, which are created on first use."""

    source: Adapter
    absent_classes: Tensor  # [K] bool; the other classes are measured by agreement, and count as retained
    config: ReplayConfig
    precision: str

    @torch.no_grad()
    def measure_retention(self, adapter: Adapter) -> float:
        """Return the retention of `adapter`. An absent class counts as the fraction of the source's scores it keeps."""
        if adapter is self.source or not self.absent_classes.any():
            return 1.0
        batch = self._holdout_batch
        with autocast(adapter.device, self.precision):
            source_candidates = self.source.candidates(batch)
            candidates = adapter.for_inference(keep_all_heads=True).candidates(batch, get_proposals(source_candidates))
        source_scores = concatenate_scores(source_candidates).cpu()[:, self.absent_classes]
        scores = concatenate_scores(candidates).cpu()[:, self.absent_classes]
        mask = source_scores >= self.source.facts.head_scale.low_confidence
        retained = float(scores.minimum(source_scores)[mask].sum() / source_scores[mask].sum()) if mask.any() else 1.0
        return 1 - float(self.absent_classes.float().mean()) * (1 - retained)

    @cached_property
    def _holdout_batch(self) -> Batch:
        return Batch.from_uint8(get_holdout_images(self.source, self.config, self.precision)).to(self.source.device)


def get_proposals(candidates: list[Candidates]) -> list[Tensor] | None:
    """Return the per-image proposals of `candidates`, or None for a one-stage detector."""
    return [image.proposals for image in candidates if image.proposals is not None] or None


def concatenate_scores(candidates: list[Candidates]) -> Tensor:
    """Return the class scores of all images and heads of `candidates`, of shape [rows, K]."""
    return torch.cat([image.scores if image.held is None else image.held for image in candidates])
