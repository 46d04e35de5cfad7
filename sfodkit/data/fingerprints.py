"""Identifying training images by content, without storing their paths or pixels."""

import base64
import hashlib
import os
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from enum import IntEnum
from functools import cache, lru_cache
from typing import Any, Self

import cv2
import numpy as np
from numpy.typing import NDArray

from sfodkit.data.io.images import ImageRef
from sfodkit.data.io.memory import ImageInMemory
from sfodkit.data.io.prefetch import MAX_WORKERS, prefetch_map
from sfodkit.errors import SfodkitError, UnreadableImage
from sfodkit.runtime.logging import track_progress
from sfodkit.structures import Pixels

# The layout and the hash function are part of the checkpoint format.
HASH_BITS, THUMBNAIL_SIZE, MIN_DECODED_SIZE = 256, 32, 256
FINGERPRINT = np.dtype(
    [
        ("digest", "<u8"),  # of the image or video file
        ("frame", "<i4"),  # NO_FRAME for a still image
        ("labelled", "?"),
        ("hash", "u1", HASH_BITS // 8),  # all zero for a blank image
    ]
)
NO_FRAME = -1
VIDEO_DIGEST_BYTES = 1 << 16  # of each end of the file
MAX_DUPLICATE_DISTANCE = 4  # Hamming distance; the hashes of unrelated images are about HASH_BITS / 2 apart
MAX_ADJACENT_DISTANCE, MAX_ADJACENT_FRAMES = 48, 15  # a larger distance between close frames indicates a cut
MAX_STILL_MATCHES, MAX_STILL_MATCH_FRACTION = 3, 0.1
CACHED_FILE_COUNT = 1 << 18


class Overlap(IntEnum):
    """How closely an image matches a training image."""

    NONE = 0
    ADJACENT_FRAME = 1
    DUPLICATE = 2


@dataclass(frozen=True, eq=False)
class TrainingRecord:
    """The fingerprints of the images that a model was trained on."""

    fingerprints: NDArray[Any] = field(default_factory=lambda: np.zeros(0, FINGERPRINT))

    @classmethod
    def from_images(cls, images: Iterable[ImageRef], labelled: Collection[ImageRef] = ()) -> Self:
        """Build the record of the readable `images`. Those in `labelled` were trained on with ground truth."""
        return cls.from_fingerprints(compute_fingerprints(images, labelled).values())

    @classmethod
    def from_fingerprints(cls, fingerprints: Iterable[Any]) -> Self:
        return cls(np.array(list(fingerprints), FINGERPRINT))

    @classmethod
    def decode(cls, text: str) -> Self:
        """Parse `Adapter.training_record`."""
        try:
            return cls(np.frombuffer(base64.b64decode(text, validate=True), FINGERPRINT))
        except (TypeError, ValueError) as error:
            raise SfodkitError(f"the checkpoint's training_record is corrupt: {error}") from error

    def encode(self) -> str:
        return base64.b64encode(self.fingerprints.tobytes()).decode()

    def __len__(self) -> int:
        return len(self.fingerprints)

    def __or__(self, other: "TrainingRecord") -> "TrainingRecord":
        rows = {row.tobytes() for record in (self, other) for row in record.fingerprints}
        return TrainingRecord(np.frombuffer(b"".join(sorted(rows)), FINGERPRINT))

    def select_labelled(self) -> "TrainingRecord":
        return TrainingRecord(self.fingerprints[self.fingerprints["labelled"]])

    def match_images(self, images: Iterable[ImageRef]) -> dict[ImageRef, Overlap]:
        """Return the `images` that overlap with this record. An empty record reads no image."""
        overlaps = ((image, self.match(row)) for image, row in compute_fingerprints(images if self else ()).items())
        return {image: overlap for image, overlap in overlaps if overlap}

    def count_matches(self, images: Iterable[ImageRef]) -> int:
        return len(self.match_images(images))

    def match(self, fingerprint: Any) -> Overlap:
        """Return the closest overlap of one image with any image of this record."""
        rows = self.fingerprints
        same_file, frame_offsets = rows["digest"] == fingerprint["digest"], abs(rows["frame"] - fingerprint["frame"])
        if (same_file & (frame_offsets == 0)).any():
            return Overlap.DUPLICATE
        if not fingerprint["hash"].any():
            return Overlap.NONE
        distances = np.bitwise_count(rows["hash"] ^ fingerprint["hash"]).sum(1)
        similar, still = distances <= MAX_DUPLICATE_DISTANCE, rows["frame"] == NO_FRAME
        # Distinct stills of one fixed scene, such as parts with small defects, share a hash. It then identifies none.
        max_matches = max(MAX_STILL_MATCHES, MAX_STILL_MATCH_FRACTION * still.sum())
        if (similar & ~still).any() or 0 < len(np.unique(rows["digest"][similar])) <= max_matches:
            return Overlap.DUPLICATE
        adjacent = same_file & (frame_offsets <= MAX_ADJACENT_FRAMES) & (distances <= MAX_ADJACENT_DISTANCE)
        return Overlap.ADJACENT_FRAME if adjacent.any() else Overlap.NONE


def compute_fingerprints(images: Iterable[ImageRef], labelled: Collection[ImageRef] = ()) -> dict[ImageRef, Any]:
    """Return a FINGERPRINT scalar for each readable image."""
    unique_images, labelled = sorted(set(images), key=lambda image: (image.path, image.frame or 0)), set(labelled)

    def compute_fingerprint(image: ImageRef) -> Any:
        try:
            if isinstance(image, ImageInMemory):
                digest, image_hash = _compute_digest(image.pixels.tobytes()), _compute_hash(image.pixels)
            else:
                stat = image.path.stat()
                digest, image_hash = _hash_file(image, (stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns))
            frame = NO_FRAME if image.frame is None else image.frame
            return np.array((digest, frame, image in labelled, image_hash), FINGERPRINT)[()]
        except (UnreadableImage, OSError):
            return None

    has_frames = any(image.frame is not None for image in unique_images)  # a video decodes quickly only in order
    rows = prefetch_map(compute_fingerprint, unique_images, 0 if has_frames else min(MAX_WORKERS, os.cpu_count() or 1))
    progress = track_progress(rows, "Hashing images", len(unique_images))
    return {image: row for row, image in zip(progress, unique_images) if row is not None}


@lru_cache(CACHED_FILE_COUNT)
def _hash_file(image: ImageRef, _file_version: tuple[int, ...]) -> tuple[int, NDArray[np.uint8]]:
    """Return the file's digest and the image's hash. A run needs them before and after training."""
    if image.frame is None:
        scale = min(MIN_DECODED_SIZE / min(image.size()), 1)
        return _compute_digest(image.path.read_bytes()), _compute_hash(image.read(scale))
    with image.path.open("rb") as file:
        header = file.read(VIDEO_DIGEST_BYTES)
        file.seek(max(file.seek(0, os.SEEK_END) - VIDEO_DIGEST_BYTES, 0))
        return _compute_digest(header + file.read()), _compute_hash(image.read())


def _compute_digest(content: bytes) -> int:
    return int.from_bytes(hashlib.sha256(content).digest()[:8])


def _compute_hash(pixels: Pixels) -> NDArray[np.uint8]:
    """Return the SimHash of a greyscale thumbnail, which re-encoding and resizing leave almost unchanged."""
    grey = cv2.cvtColor(pixels, cv2.COLOR_RGB2GRAY).astype(np.float32)
    thumbnail = cv2.resize(grey, (THUMBNAIL_SIZE, THUMBNAIL_SIZE), interpolation=cv2.INTER_AREA).ravel()
    if thumbnail.std() < 1:
        return np.zeros(HASH_BITS // 8, np.uint8)
    return np.packbits(np.einsum("ij,j->i", _get_projection(), thumbnail - thumbnail.mean()) > 0)


@cache
def _get_projection() -> NDArray[np.float32]:
    """Return fixed random signs. SHAKE defines them, since NumPy's generators may change between releases."""
    stream = hashlib.shake_128(b"sfodkit").digest(HASH_BITS * THUMBNAIL_SIZE**2 // 8)
    return np.unpackbits(np.frombuffer(stream, np.uint8)).reshape(HASH_BITS, -1).astype(np.float32) * 2 - 1
