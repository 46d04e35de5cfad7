"""Short hashes that identify the inputs of caches and resumed runs."""

import hashlib
import json
import os
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from more_itertools import chunked, flatten
from torch import nn

from sfodkit.adapter import Adapter
from sfodkit.data import Dataset, ImageRef
from sfodkit.data.dataset import subsample_evenly
from sfodkit.structures import Pixels

MAX_FULL_READS = 2400  # limits the start-up time on large directories
TAIL_BYTES = 4096  # editing a compressed image changes the end of its file
READER_THREADS = 8


def hash_json(content: Any) -> str:
    """Return the hash of JSON-serialisable `content`."""
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()[:12]


def hash_pixels(pixels: Pixels) -> str:
    digest = hashlib.sha256(repr(pixels.shape).encode())
    digest.update(np.ascontiguousarray(pixels).data)
    return digest.hexdigest()[:32]


def hash_files(paths: Iterable[Path], max_full_reads: int | None = None) -> str:
    """Return the hash of the contents of `paths`.

    At most `max_full_reads` evenly spaced files are read in full. Of the others, only the last `TAIL_BYTES` are read.
    """
    paths = list(dict.fromkeys(paths))
    full_paths = set(subsample_evenly(paths, max_full_reads))

    def hash_chunk(chunk: Sequence[Path]) -> list[str]:
        return [_hash_file(path, path in full_paths) for path in chunk]

    with ThreadPoolExecutor(READER_THREADS) as executor:
        return hash_json(list(flatten(executor.map(hash_chunk, chunked(paths, 64)))))


def hash_image_contents(images: Iterable[ImageRef]) -> str:
    return hash_files((image.path for image in images), MAX_FULL_READS)


def hash_image_metadata(images: Sequence[ImageRef]) -> str:
    """Return the hash of the file names, frame indices and file sizes of `images`. It ignores their directory."""
    return hash_json([(image.path.name, image.frame, _get_file_size(image)) for image in images])


def hash_weights(model: nn.Module, settings: Any) -> str:
    digest = hashlib.sha256(repr(settings).encode())
    for tensor in model.state_dict().values():
        digest.update((tensor.float() if tensor.is_floating_point() else tensor).cpu().numpy().tobytes())
    return digest.hexdigest()[:16]


def hash_model(adapter: Adapter) -> str:
    return hash_weights(adapter, (adapter.names, adapter.facts.input.bounds, adapter.facts.input.short_side))


def hash_dataset(dataset: Dataset) -> str:
    digest = hashlib.sha256()
    for sample in dataset.samples:
        objects = [(item.name, [float(coordinate) for coordinate in item.box], item.kind) for item in sample.objects]
        digest.update(ascii((sample.image.path.name, _get_file_size(sample.image), objects)).encode())
    return digest.hexdigest()[:16]


def hash_masks(dataset: Dataset) -> str:
    readers = (read for sample in dataset.samples for read in (sample.instances, sample.backgrounds) if read)
    with ThreadPoolExecutor(READER_THREADS) as executor:
        return hash_json(list(executor.map(lambda read: hash_pixels(read()), readers)))


def _get_file_size(image: ImageRef) -> int | None:
    return image.path.stat().st_size if image.path.exists() else None


def _hash_file(path: Path, read_in_full: bool) -> str:
    with suppress(OSError), path.open("rb") as file:  # an unreadable image is reported when it is loaded
        file.seek(0 if read_in_full else max(file.seek(0, os.SEEK_END) - TAIL_BYTES, 0))
        return (hashlib.file_digest(file, "sha256") if read_in_full else hashlib.sha256(file.read())).hexdigest()
    return ""
