"""Distillation of auxiliary outputs (masks, keypoints), which have no labels, from the source model."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from sfodkit.adapter import Adapter
from sfodkit.engine.objective import LossInputs, LossTerm
from sfodkit.inputs import Batch
from sfodkit.runtime.precision import autocast
from sfodkit.structures import Candidates

AUXILIARY_LOSS_WEIGHT = 5.0


def build_auxiliary_terms(source: Adapter) -> dict[str, LossTerm]:
    """Return the loss term that distils `source`'s auxiliary outputs, or no term if it predicts only boxes."""
    if not source.facts.layers.side:
        return {}
    frozen_source = source.for_inference(keep_all_heads=True)

    def compute_loss(inputs: LossInputs) -> dict[str, Tensor]:
        with torch.no_grad(), autocast(frozen_source.device, inputs.precision):
            source_candidates = frozen_source.candidates(Batch.from_uint8(inputs.batch.pixels))
        return {
            "masks_or_keypoints": AUXILIARY_LOSS_WEIGHT * compute_auxiliary_error(inputs.output.side, source_candidates)
        }

    return {"side": compute_loss}


def compute_auxiliary_error(student_outputs: Mapping[str, Tensor], source_candidates: Sequence[Candidates]) -> Tensor:
    """Return the relative squared error of `student_outputs`, with anchors weighted by their top source score."""
    total = source_candidates[0].scores.new_zeros(())
    for name, values in student_outputs.items():
        targets = torch.stack([image.side[name] for image in source_candidates]).float()
        scores = torch.stack([image.scores if image.held is None else image.held for image in source_candidates])
        weights = scores.amax(2, keepdim=True) if targets.ndim == 3 else 1
        total = total + (weights * (values - targets).square()).sum() / (weights * targets.square()).sum().clamp(
            min=1e-9
        )
    return total
