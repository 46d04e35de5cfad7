"""Collective operations over one process per device. With a single process, each is a plain function call."""

import atexit
import os
from collections.abc import Callable, Sequence
from datetime import timedelta
from itertools import chain
from typing import Any

import torch
from torch import Tensor, distributed

from sfodkit.errors import SfodkitError

TIMEOUT = timedelta(hours=6)  # the main process may be writing a report, or waiting for a source model's lock
_is_initialised = False


def get_world_size() -> int:
    return distributed.get_world_size() if _is_initialised else 1


def get_rank() -> int:
    return distributed.get_rank() if _is_initialised else 0


def is_main_process() -> bool:
    """Return whether this is the main process, the only one that writes to the run directory."""
    return get_rank() == 0


def run_and_gather[Value](function: Callable[[], Value]) -> list[Value]:
    """Return the results of `function` on all processes. An input or OS error on one is raised on all."""
    if get_world_size() == 1:
        return [function()]
    results: list[Any] = [None] * get_world_size()
    distributed.all_gather_object(results, _call_or_return_error(function))
    return [_unwrap_result(result) for result in results]


def run_on_main_process[Value](function: Callable[[], Value]) -> Value:
    """Call `function` on the main process only, and broadcast its result."""
    if get_world_size() == 1:
        return function()
    result: list[Any] = [_call_or_return_error(function) if is_main_process() else None]
    distributed.broadcast_object_list(result)
    return _unwrap_result(result[0])


def map_sharded[Item, Value](
    function: Callable[[Sequence[Item]], Sequence[Value]], items: Sequence[Item], chunk_size: int = 1
) -> list[Value]:
    """Call `function` on each process's shard of `items`, and return the concatenated results in order.

    Shard boundaries are multiples of `chunk_size`, so that batches do not depend on the world size.
    """
    chunk_count = -(-len(items) // chunk_size)
    start, end = (
        chunk_count * shard_index // get_world_size() * chunk_size for shard_index in (get_rank(), get_rank() + 1)
    )
    return list(chain.from_iterable(run_and_gather(lambda: function(items[start:end]))))


def all_reduce_mean(tensors: Sequence[Tensor]) -> None:
    """Average `tensors` over the processes in place, with a single all-reduce."""
    if get_world_size() > 1 and tensors:
        flattened = torch.cat([tensor.flatten() for tensor in tensors]) / get_world_size()
        distributed.all_reduce(flattened)
        for tensor, part in zip(tensors, flattened.split([tensor.numel() for tensor in tensors])):
            tensor.copy_(part.view(tensor.shape))


def init_process_group(backend: str, store_path: str | None = None) -> None:
    """Join the process group. The rendezvous is the file `store_path` if given, else MASTER_ADDR:MASTER_PORT."""
    global _is_initialised
    if not _is_initialised:
        process_rank, world_size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
        store = distributed.FileStore(store_path, world_size) if store_path else None
        distributed.init_process_group(backend, store=store, rank=process_rank, world_size=world_size, timeout=TIMEOUT)
        atexit.register(distributed.destroy_process_group)
        _is_initialised = True


def is_launched() -> bool:
    """Return whether a launcher started this process, and the caller has not initialised another process group."""
    has_launcher = int(os.environ.get("WORLD_SIZE", 1)) > 1 and "RANK" in os.environ
    return _is_initialised or (has_launcher and not distributed.is_initialized())


def _call_or_return_error[Value](function: Callable[[], Value]) -> Value | Exception:
    try:
        return function()
    except (SfodkitError, OSError) as error:
        return error


def _unwrap_result[Value](result: Value | Exception) -> Value:
    if isinstance(result, Exception):
        raise result
    return result
