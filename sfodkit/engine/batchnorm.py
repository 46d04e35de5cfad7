"""Access to batch-norm layers, and re-estimation of their running statistics (AdaBN)."""

from collections.abc import Iterable, Sequence
from itertools import islice

import torch
from more_itertools import chunked
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

from sfodkit.adapter import Adapter
from sfodkit.data import ImageRef
from sfodkit.data.cache import ImageCache
from sfodkit.detector.hooks import use_eval_mode
from sfodkit.runtime import distributed
from sfodkit.runtime.logging import track_progress

ESTIMATION_IMAGES = 128


def get_batch_norm_layers(model: nn.Module) -> list[_BatchNorm]:
    """Return the batch-norm layers of `model` that track running statistics. `FrozenBatchNorm2d` is excluded."""
    return [layer for layer in model.modules() if isinstance(layer, _BatchNorm) and layer.track_running_stats]


def get_running_statistics(model: nn.Module) -> list[torch.Tensor]:
    """Return the running mean and variance buffers of `model`'s batch-norm layers."""
    return [
        buffer for layer in get_batch_norm_layers(model) for buffer in layer.buffers() if buffer.is_floating_point()
    ]


@torch.no_grad()
def estimate_statistics(adapter: Adapter, images: Iterable[ImageRef], store: ImageCache, batch_size: int) -> None:
    """Set `adapter`'s running statistics to their means over the first `ESTIMATION_IMAGES` readable `images`."""
    layers = get_batch_norm_layers(adapter)
    if not layers:
        return
    # Images are batched by aspect ratio, so that the statistics include no more padding than inference does.
    decoded_images = islice(store.iter_readable(images), ESTIMATION_IMAGES)
    aspect_ratios = {decoded.source: decoded.original[0] / decoded.original[1] for decoded in decoded_images}
    if not aspect_ratios:
        return
    statistics = get_running_statistics(adapter)

    def estimate_shard(shard: Sequence[ImageRef]) -> list[None]:
        for batch_index, chunk in enumerate(chunked(track_progress(shard, "AdaBN"), batch_size)):
            if not (pixels := [decoded.pixels for decoded in store.iter_readable(chunk)]):
                continue
            for layer in layers:
                layer.train().momentum = len(pixels) / (batch_index * batch_size + len(pixels))
            adapter.candidates(adapter.preprocess(pixels * 2 if len(pixels) == 1 else pixels))
        for statistic in statistics:  # gives every image equal weight in the mean over processes
            statistic *= len(shard) * distributed.get_world_size() / len(aspect_ratios)
        return []

    saved = [(layer.momentum, layer.num_batches_tracked.clone()) for layer in layers]  # type: ignore[union-attr]
    with use_eval_mode(adapter):
        distributed.map_sharded(estimate_shard, sorted(aspect_ratios, key=aspect_ratios.__getitem__), batch_size)
    distributed.all_reduce_mean(statistics)
    for layer, (momentum, batch_count) in zip(layers, saved):
        layer.momentum, layer.num_batches_tracked = momentum, batch_count
