"""A disk cache of per-image arrays, keyed by image content and by the settings that produced them."""

import io
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any
from zipfile import BadZipFile, ZipFile

import numpy as np
from numpy.typing import NDArray

from sfodkit.runs.digests import hash_json, hash_pixels
from sfodkit.runtime.files import get_cache_root, write_buffered
from sfodkit.structures import Pixels

CACHE_FORMAT = 2


class ArrayCache:
    """Memoises `compute` on disk, keyed by `kind`, `identity` and the pixels. File names are not part of the key."""

    def __init__(self, kind: str, identity: Any, compute: Callable[[Pixels], NDArray[Any]]) -> None:
        self.directory = get_cache_root() / f"priors-v{CACHE_FORMAT}" / f"{kind}-{hash_json(identity)}"
        self.compute = compute

    def __call__(self, pixels: Pixels) -> NDArray[Any]:
        return load_or_compute_array(self.directory / f"{hash_pixels(pixels)}.npz", lambda: self.compute(pixels))


def load_or_compute_array(path: Path, compute: Callable[[], NDArray[Any]]) -> NDArray[Any]:
    """Return the array at `path`. If it is missing or fails its checksum, call `compute` and try to save the result."""
    with suppress(OSError, BadZipFile, KeyError, EOFError, RuntimeError), ZipFile(path) as archive:
        return np.load(io.BytesIO(archive.read("values.npy")))
    values = compute()
    with suppress(OSError), write_buffered(path) as file:
        np.savez(file, values=values)
    return values
