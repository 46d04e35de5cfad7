"""Images synthesised from the source model by gradient descent, as a substitute for its training data."""

import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from pydantic import Field, PositiveInt
from torch import Tensor, nn
from torch.nn import functional

from sfodkit.adapter import Adapter
from sfodkit.config import Constants
from sfodkit.detector.folding import get_norm_eps
from sfodkit.inputs import Batch
from sfodkit.runs.cache import load_or_compute_array
from sfodkit.runs.digests import hash_weights
from sfodkit.runtime import distributed
from sfodkit.runtime.files import get_cache_root
from sfodkit.runtime.logging import track_progress
from sfodkit.runtime.precision import autocast
from sfodkit.structures import Boxes

CACHE_FORMAT = 2
OBJECT_GRIDS = ((1, 1), (1, 2), (2, 2), (2, 2)) * 2  # rows and columns of objects in each image of a set
OBJECTS_PER_SET = sum(rows * columns for rows, columns in OBJECT_GRIDS)
LR_BY_STRIDE = {1: 0.05, 4: 0.1, 16: 0.1}  # of the pyramid levels; coarse levels converge in few steps
MAX_JITTER = 6  # pixels
HOLDOUT_SET_INDICES = (1_000_000, 1_000_001)  # disjoint from the training sets


class ReplayConfig(Constants):
    """Constants of image synthesis."""

    replay_pictures: PositiveInt = Field(48, description="Maximum number of replay images; a short run uses fewer.")
    replay_side: int = Field(192, ge=64, description="Size of a replay image in pixels.")
    synthesis_steps: PositiveInt = Field(60, description="Gradient descent steps that synthesise an image.")


def get_replay_images(source: Adapter, count: int, config: ReplayConfig, precision: str) -> Tensor:
    """Return `count` training images, rounded up to whole sets, as uint8 of shape [N, H, W, 3]."""
    return _get_image_sets(source, range(math.ceil(count / len(OBJECT_GRIDS))), config, precision)


def get_holdout_images(source: Adapter, config: ReplayConfig, precision: str) -> Tensor:
    """Return images for measuring retention, which are never trained on, as uint8 of shape [N, H, W, 3]."""
    set_count = math.ceil(len(source.names) / OBJECTS_PER_SET)
    return _get_image_sets(source, HOLDOUT_SET_INDICES[:set_count], config, precision)


def _get_image_sets(source: Adapter, set_indices: Sequence[int], config: ReplayConfig, precision: str) -> Tensor:
    """Load the sets `set_indices` from the cache, synthesising those that are missing."""
    # The images depend on neither the model's input size nor its class names.
    digest = hash_weights(source, (source.facts.arch, config.replay_side, config.synthesis_steps))
    cache_directory = get_cache_root() / f"replay-v{CACHE_FORMAT}" / digest

    def load_shard(indices: Sequence[int]) -> list[NDArray[Any]]:
        return [
            load_or_compute_array(
                cache_directory / f"{index}.npz", partial(synthesise_images, source, index, config, precision)
            )
            for index in track_progress(indices, "Synthesising images", unit="set")
        ]

    return torch.from_numpy(np.concatenate(distributed.map_sharded(load_shard, set_indices)))


@torch.enable_grad()
def synthesise_images(source: Adapter, set_index: int, config: ReplayConfig, precision: str) -> NDArray[Any]:
    """Synthesise the set `set_index` from noise, by minimising the detection loss of `source` for sampled boxes.

    A second loss matches the input of each batch norm to its running statistics, which describe the source data.
    """
    model, rng, device = source.copy().train().requires_grad_(False), np.random.default_rng(set_index), source.device
    size = source.facts.input.round_up(config.replay_side)
    targets = [boxes.to(device) for boxes in _sample_targets(set_index, len(source.names), size, rng)]
    noise = (rng.normal(0, 0.2, (len(OBJECT_GRIDS), 3, size // stride, size // stride)) for stride in LR_BY_STRIDE)
    pyramid = [torch.tensor(values, dtype=torch.float32, device=device, requires_grad=True) for values in noise]
    parameter_groups = [{"params": [level], "lr": lr} for level, lr in zip(pyramid, LR_BY_STRIDE.values())]
    optimiser = torch.optim.Adam(parameter_groups, betas=(0.7, 0.95))

    def render_pixels() -> Tensor:
        return torch.stack([functional.interpolate(level, size, mode="bilinear") for level in pyramid]).sum(0).sigmoid()

    with _collect_bn_losses(model) as bn_losses, torch.random.fork_rng([device] if device.type == "cuda" else []):
        torch.default_generator.manual_seed(set_index)  # a two-stage detector samples its regions
        for step in range(config.synthesis_steps):
            x, y = rng.integers(-MAX_JITTER, MAX_JITTER + 1, 2).tolist()
            inputs = render_pixels().roll((y, x), (2, 3))
            step_targets = [boxes.transform((1, 1), (x, y)) for boxes in targets]
            if step % 2:
                inputs, step_targets = inputs.flip(3), [boxes.transform((-1, 1), (size, 0)) for boxes in step_targets]
            bn_losses.clear()
            with autocast(device, precision):
                losses = model(Batch.from_pixels(inputs).to(device), step_targets).losses
            optimiser.zero_grad()
            torch.stack([*losses.values(), *bn_losses]).sum().backward()
            if all(level.grad is not None and level.grad.isfinite().all() for level in pyramid):
                optimiser.step()
    return (render_pixels().detach() * 255).round().byte().permute(0, 2, 3, 1).contiguous().cpu().numpy()


def _sample_targets(set_index: int, class_count: int, size: int, rng: np.random.Generator) -> Iterator[Boxes]:
    """Yield the boxes of each image of a set. Consecutive sets cycle through all classes."""
    order = np.random.default_rng(0).permutation(class_count)
    labels = iter(order[(set_index * OBJECTS_PER_SET + np.arange(OBJECTS_PER_SET)) % class_count])
    for rows, columns in OBJECT_GRIDS:
        cells = np.array([(x, y, x + 1, y + 1) for y, x in np.ndindex(rows, columns)])
        xyxy = (cells + rng.uniform(0.02, 0.2, cells.shape) * (1, 1, -1, -1)) * size / ((columns, rows) * 2)
        yield Boxes.from_annotations(xyxy, [next(labels) for _ in cells])


@contextmanager
def _collect_bn_losses(model: Adapter) -> Iterator[list[Tensor]]:
    """Freeze the batch norms of `model`, and yield a list to which each appends its statistics-matching loss."""
    losses: list[Tensor] = []

    def append_loss(layer: Any, inputs: tuple[Tensor]) -> None:
        eps = get_norm_eps(layer)
        features, running_std = inputs[0].float(), (layer.running_var + eps).sqrt()
        mean = features.mean((0, 2, 3))
        std = ((features.square().mean((0, 2, 3)) - mean.square()).clamp(min=0) + eps).sqrt()
        losses.append((((mean - layer.running_mean) / running_std).square() + (std / running_std - 1).square()).mean())

    with ExitStack() as stack:
        for layer in model.modules():
            if getattr(layer, "running_var", None) is not None and not isinstance(layer, nn.BatchNorm1d):
                stack.enter_context(layer.eval().register_forward_pre_hook(append_loss))
        yield losses
