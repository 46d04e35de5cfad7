"""Optimisers and learning rate schedules: preconditioned AdamW with per-layer scales, and the papers' SGD."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from more_itertools import map_reduce
from torch import Tensor

WEIGHT_DECAY = 0.01
WARMUP_FRACTION = 0.05  # of all steps
FINAL_LR_FACTOR = 0.1  # relative to the peak learning rate


@dataclass(frozen=True)
class Sgd:
    """The configuration of Detectron2's SGD solver, which the published methods use. Gradients are not clipped."""

    warmup_steps: int = 0  # steps
    lr_drop_step: float = math.inf  # the step from which the learning rate is multiplied by 0.1

    def build_optimiser(self, parameters: Sequence[Tensor], lr: float) -> torch.optim.SGD:
        groups = map_reduce(parameters, lambda parameter: 1e-4 * (parameter.ndim > 1))
        param_groups = [{"params": groups[decay], "weight_decay": decay} for decay in sorted(groups)]
        return torch.optim.SGD(param_groups, lr, momentum=0.9, foreach=True)

    def compute_lr_factor(self, step: int, _steps: int) -> float:
        return min((step + 1) / max(self.warmup_steps, 1), 1) * (0.1 if step >= self.lr_drop_step else 1)


def compute_lr_factor(step: int, steps: int) -> float:
    """Return AdamW's learning rate at `step`, relative to its peak: a linear warm-up times a cosine decay."""
    decay = FINAL_LR_FACTOR + (1 - FINAL_LR_FACTOR) * (1 + math.cos(math.pi * step / steps)) / 2
    return min((step + 1) / (WARMUP_FRACTION * steps), 1) * decay


@dataclass(frozen=True)
class Preconditioner:
    """A low-rank preconditioner that attenuates a convolution's weight update along input-channel `directions`."""

    directions: Tensor  # [channels, rank], orthonormal
    removed: Tensor  # [rank], the fraction of the update that is removed along each direction

    def __call__(self, update: Tensor) -> Tensor:
        rows = update.movedim(1, -1)
        return (rows - (rows @ self.directions * self.removed) @ self.directions.T).movedim(-1, 1)

    def to(self, device: torch.device) -> "Preconditioner":
        return Preconditioner(self.directions.to(device), self.removed.to(device))


def build_adamw(
    parameters: Sequence[Tensor],
    lr: float,
    lr_scales: Mapping[Any, float],
    preconditioners: Mapping[Any, Preconditioner],
) -> torch.optim.AdamW:
    """Return a fused AdamW for `parameters`. `lr_scales` and `preconditioners` are keyed by parameter.

    The scheduler applies each group's scale, which is stored under the key "share". Preconditioning both the gradient
    and the update is equivalent to running Adam on whitened inputs.
    """
    groups = map_reduce(
        parameters, lambda parameter: (WEIGHT_DECAY * (parameter.ndim > 1), lr_scales.get(parameter, 1))
    )
    param_groups = [{"params": groups[key], "weight_decay": key[0], "share": key[1]} for key in sorted(groups)[::-1]]
    optimiser, previous_values = torch.optim.AdamW(param_groups, lr, fused=True), {}

    @torch.no_grad()
    def precondition_gradients(*_: Any) -> None:
        for parameter, preconditioner in preconditioners.items():
            if parameter.grad is not None:
                parameter.grad.copy_(preconditioner(parameter.grad))
                previous_values[parameter] = parameter.clone()

    @torch.no_grad()
    def precondition_updates(*_: Any) -> None:
        while previous_values:
            parameter, previous = previous_values.popitem()
            parameter.copy_(previous + preconditioners[parameter](parameter - previous))

    optimiser.register_step_pre_hook(precondition_gradients)
    optimiser.register_step_post_hook(precondition_updates)
    return optimiser
