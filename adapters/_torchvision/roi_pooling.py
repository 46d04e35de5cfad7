"""torchvision's RoIAlign as weighted sums of rows, which is several times faster on a CPU.

torchvision's kernel processes one channel at a time on one thread. Here each feature map cell is one row of channels.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torchvision.ops import MultiScaleRoIAlign
from torchvision.ops.poolers import LevelMapper

from sfodkit.structures import Size


def pool_regions(pool: Any, features: Mapping[str, Tensor], boxes: Sequence[Tensor], canvas_size: Size) -> Tensor:
    """Return the output [N, C, height, width] of `pool` for each image's `boxes`, on inputs of `canvas_size`."""
    if type(pool) is not MultiScaleRoIAlign or pool.sampling_ratio < 1 or boxes[0].device.type != "cpu":
        # torchvision infers the strides from these sizes, and would infer wrong ones from a thin image's unpadded size.
        return pool({name: level.float() for name, level in features.items()}, list(boxes), [canvas_size])
    feature_maps = [level for name, level in features.items() if name in pool.featmap_names]
    shapes = torch.tensor([level.shape[2:] for level in feature_maps])
    log2_strides = (canvas_size[0] / shapes[:, 0]).log2().round()
    levels = LevelMapper(int(log2_strides[0]), int(log2_strides[-1]), pool.canonical_scale, pool.canonical_level)(
        list(boxes)
    )
    image_indices = torch.cat([torch.full((len(xyxy),), index) for index, xyxy in enumerate(boxes)])
    areas = shapes.prod(1)
    row_offsets = ((areas.cumsum(0) - areas) * len(boxes))[levels] + image_indices * areas[levels]
    left, top, right, bottom = (torch.cat(list(boxes)) / 2 ** log2_strides[levels, None]).T
    heights, widths = shapes[levels].T
    ys, y_weights = _compute_bilinear_taps(top, bottom, heights, pool.output_size[0], pool.sampling_ratio)
    xs, x_weights = _compute_bilinear_taps(left, right, widths, pool.output_size[1], pool.sampling_ratio)
    ys = row_offsets[:, None, None] + ys * widths[:, None, None]
    rows = (ys[:, :, None, :, None] + xs[:, None, :, None, :]).flatten(3).flatten(0, 2)
    weights = (y_weights[:, :, None, :, None] * x_weights[:, None, :, None, :]).flatten(3).flatten(0, 2)
    table = torch.cat([level.permute(0, 2, 3, 1).flatten(0, 2) for level in feature_maps]).float()
    return (
        _WeightedRowSum.apply(table, rows, weights).unflatten(0, (len(levels), *pool.output_size)).permute(0, 3, 1, 2)
    )


def _compute_bilinear_taps(
    start: Tensor, end: Tensor, length: Tensor, bin_count: int, sampling_ratio: int
) -> tuple[Tensor, Tensor]:
    """Return the cell indices and weights of each bin along one axis, both [N, `bin_count`, 2 * `sampling_ratio`]."""
    steps = (torch.arange(bin_count * sampling_ratio).view(bin_count, sampling_ratio) + 0.5) / (
        bin_count * sampling_ratio
    )
    positions = start[:, None, None] + (end - start).clamp(min=1)[:, None, None] * steps
    last_index = length[:, None, None] - 1
    sample_weights = ((positions >= -1) & (positions <= last_index + 1)) / sampling_ratio
    positions = positions.clamp(min=0).minimum(last_index)
    lower, fraction = positions.long(), positions.frac()
    return torch.cat([lower, (lower + 1).minimum(last_index)], 2), torch.cat(
        [(1 - fraction) * sample_weights, fraction * sample_weights], 2
    )


class _WeightedRowSum(torch.autograd.Function):
    """`embedding_bag` with a faster backward pass: another `embedding_bag`, over the indices sorted by row."""

    @staticmethod
    def forward(context: Any, table: Tensor, rows: Tensor, weights: Tensor) -> Tensor:
        context.save_for_backward(rows, weights)
        context.length = len(table)
        return functional.embedding_bag(rows, table.detach(), per_sample_weights=weights, mode="sum")

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        rows, weights = context.saved_tensors
        sorted_rows, order = rows.flatten().sort(stable=True)
        offsets = torch.searchsorted(sorted_rows, torch.arange(context.length))
        sums = functional.embedding_bag(
            order // rows.shape[1], gradient.contiguous(), offsets, per_sample_weights=weights.take(order), mode="sum"
        )
        return sums, None, None
