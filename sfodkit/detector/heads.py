"""Utilities for detection heads: class pruning and indexing of matched targets."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from sfodkit.structures import Boxes


def keep_outputs(layer: Any, rows: Sequence[int]) -> None:
    """Reduce a convolution, linear or embedding `layer` to the output channels `rows`, in place."""
    for name, weight in list(layer.named_parameters()):
        setattr(layer, name, nn.Parameter(weight.detach()[list(rows)], weight.requires_grad))
    size_attribute = next(name for name in ("out_features", "out_channels", "num_embeddings") if hasattr(layer, name))
    setattr(layer, size_attribute, len(rows))
    if getattr(layer, "padding_idx", None) is not None:
        layer.padding_idx = len(rows) - 1


def count_through_batch(indices: Sequence[Tensor], targets: Sequence[Boxes]) -> Tensor:
    """Convert per-image `indices` to one flat tensor of indices into the concatenated `targets`."""
    offsets = accumulate(map(len, targets), initial=0)
    return torch.cat([image_indices.long() + offset for image_indices, offset in zip(indices, offsets)])


def flatten_matched_indices(matched_indices: Sequence[Tensor], targets: Sequence[Boxes]) -> Tensor:
    """Convert per-image `matched_indices` to indices into the concatenated `targets`.

    `matched_indices` count only the targets that have a positive area.
    """
    valid_indices = functional.pad((Boxes.join(targets).sizes > 0).all(1).nonzero()[:, 0], (0, 1))
    return valid_indices[count_through_batch(matched_indices, [boxes[(boxes.sizes > 0).all(1)] for boxes in targets])]


def gather_matched_labels(
    matched_indices: Sequence[Tensor], targets: Sequence[Boxes], background_label: int
) -> tuple[Tensor, Tensor]:
    """Return each row's label and its index into the concatenated `targets`. Negative matches are background."""
    assigned = flatten_matched_indices([indices.clamp(min=0) for indices in matched_indices], targets)
    labels = functional.pad(Boxes.join(targets).labels, (0, 1))[assigned]
    return torch.where(torch.cat(list(matched_indices)) >= 0, labels, background_label), assigned
