"""A bounded, lossless disk cache of decoded video frames."""

import threading
from collections.abc import Hashable
from contextlib import suppress
from functools import cached_property
from tempfile import TemporaryFile
from typing import IO

import cv2
import numpy as np

from sfodkit.structures import Pixels

MAX_CACHE_BYTES = 2 << 30


class FrameCache:
    """Stores frames in one temporary file, which is deleted even if the process is killed. It never evicts."""

    def __init__(self) -> None:
        self.used = 0
        self._extents: dict[Hashable, tuple[int, int]] = {}
        self._lock = threading.Lock()

    def __contains__(self, key: Hashable) -> bool:
        return key in self._extents

    def can_store(self, key: Hashable, pixel_count: int) -> bool:
        return key not in self and self.used + 3 * pixel_count <= MAX_CACHE_BYTES

    def put(self, key: Hashable, pixels: Pixels) -> None:
        encoded = cv2.imencode(".tif", pixels)[1].tobytes()  # as small as a PNG, and twice as quick to read
        with self._lock, suppress(OSError):  # on a full disk, the frame is decoded again when it is needed
            self._file.seek(self.used)
            if self.used + len(encoded) <= MAX_CACHE_BYTES and self._file.write(encoded) == len(encoded):
                self._extents[key] = self.used, len(encoded)
                self.used += len(encoded)

    def get(self, key: Hashable) -> Pixels:
        start, length = self._extents[key]
        with self._lock:
            self._file.seek(start)
            encoded = self._file.read(length)
        return np.asarray(cv2.imdecode(np.frombuffer(encoded, np.uint8), cv2.IMREAD_COLOR))

    @cached_property
    def _file(self) -> IO[bytes]:
        return TemporaryFile(buffering=0)
