"""The iterator over one process's training batches."""

from collections.abc import Generator, Sequence
from typing import Protocol

import torch

from sfodkit.config import TrainerSettings
from sfodkit.data.io.prefetch import get_worker_count, prefetch_map
from sfodkit.data.transforms.mosaics import TrainingBatch
from sfodkit.runtime import distributed


class BatchBuilder(Protocol):
    def build_batch(self, size: int, seed: Sequence[int]) -> TrainingBatch:
        """Return a batch of `size` samples. `seed[-1]` is the batch's index in the run."""


def iterate_batches(
    builder: BatchBuilder, steps: range, settings: TrainerSettings, device: torch.device
) -> Generator[TrainingBatch]:
    """Yield this process's batches for `steps`. Each depends only on `settings.seed` and its batch index."""

    def build_batch(batch_index: int) -> TrainingBatch:
        return builder.build_batch(settings.batch, (settings.seed, batch_index)).pin_memory(device)

    batches_per_step = settings.accumulate * distributed.get_world_size()
    batch_indices = range(
        steps.start * batches_per_step + distributed.get_rank(),
        steps.stop * batches_per_step,
        distributed.get_world_size(),
    )
    default_workers = 0 if device.type == "cpu" else get_worker_count(device)
    yield from prefetch_map(
        build_batch, batch_indices, default_workers if settings.workers is None else settings.workers
    )
