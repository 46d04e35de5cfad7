"""Prefetching in worker threads. Decoding, resizing and drawing all release the GIL."""

import os
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

import torch

from sfodkit.data.io.images import ImageRef

MAX_WORKERS = 8


def prefetch_map[Item, Value](
    function: Callable[[Item], Value], items: Iterable[Item], workers: int, prefetch_count: int = 0
) -> Generator[Value]:
    """Yield `map(function, items)`, computing up to `max(workers, prefetch_count)` results in advance.

    Threads share the decoded images. DataLoader processes do not: with two workers on two busy CPU cores, a training
    batch takes 33 ms against 74 ms.
    """
    if not workers:
        yield from map(function, items)
        return
    with ThreadPoolExecutor(workers) as executor:
        pending: deque[Future[Value]] = deque()
        for item in items:
            pending.append(executor.submit(function, item))
            if len(pending) > max(workers, prefetch_count):
                yield pending.popleft().result()
        yield from (future.result() for future in pending)


def get_worker_count(device: torch.device) -> int:
    """Return the number of prefetch threads. On a CPU the model needs the cores, so one thread suffices."""
    return 1 if device.type == "cpu" else min(MAX_WORKERS, os.cpu_count() or 1)


def read_ahead[Value](
    read: Callable[[ImageRef], Value], images: Sequence[ImageRef], device: torch.device, batch_size: int
) -> Iterator[Value]:
    """Yield `read(image)` for each of `images`, prefetching `batch_size` results. Uncached frames are read in order."""
    is_sequential = any(image.is_streamed for image in images)
    return prefetch_map(read, images, 1 if is_sequential else get_worker_count(device), batch_size)
