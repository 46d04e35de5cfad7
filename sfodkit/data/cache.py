"""A bounded cache of decoded images, downscaled to the resolution that training needs."""

import threading
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import cv2
from cachetools import LRUCache

from sfodkit.data.io.images import ImageRef
from sfodkit.errors import UnreadableImage
from sfodkit.inputs import InputRule
from sfodkit.runtime.logging import log
from sfodkit.structures import Pixels, Size

CACHE_BYTES = 512 << 20
MAX_SCALE = 1.5  # the largest scale of a training crop, relative to the detector's input size


@dataclass(frozen=True)
class DecodedImage:
    source: ImageRef
    pixels: Pixels
    original: Size

    @property
    def scale_factor(self) -> tuple[float, float]:
        """The x and y scale factors from the original image to `pixels`."""
        return self.pixels.shape[1] / self.original[1], self.pixels.shape[0] / self.original[0]


class ImageCache:
    """An LRU cache of decoded images. An unreadable image is skipped, with one warning."""

    def __init__(self, rule: InputRule) -> None:
        self.rule = rule
        self.outcomes: dict[str, str | None] = {}  # attempted image -> its error message, or None
        self._cache: LRUCache[ImageRef, DecodedImage] = LRUCache(CACHE_BYTES, lambda decoded: decoded.pixels.nbytes)
        self._lock = threading.Lock()

    def load(self, image: ImageRef, zoom: float = MAX_SCALE) -> DecodedImage | None:
        """Return the decoded `image`, or None if it is unreadable. A `zoom` above `MAX_SCALE` bypasses the cache."""
        is_cacheable = zoom <= MAX_SCALE
        with self._lock:
            if (is_cacheable and image in self._cache) or self.outcomes.get(str(image)):
                return self._cache.get(image)
        try:
            decoded = self._decode_image(image, max(zoom, MAX_SCALE))
        except UnreadableImage as error:
            self.skip(image, error)
            return None
        with self._lock:
            self.outcomes[str(image)] = None
            if is_cacheable:
                self._cache[image] = decoded
        return decoded

    def skip(self, image: ImageRef, error: UnreadableImage) -> None:
        with self._lock:
            is_first_failure = not self.outcomes.get(str(image))
            self.outcomes[str(image)] = str(error)
        if is_first_failure:
            log.warning(f"Skipped: {error}")

    def iter_readable(self, images: Iterable[ImageRef], zoom: float = MAX_SCALE) -> Iterator[DecodedImage]:
        return (decoded for image in images if (decoded := self.load(image, zoom)))

    def get_errors(self) -> dict[str, str | None]:
        """Return a snapshot of the error message, or None, of each attempted image."""
        with self._lock:
            return dict(self.outcomes)

    def _decode_image(self, image: ImageRef, zoom: float) -> DecodedImage:
        if image.path.suffix.lower() in (".jpg", ".jpeg"):  # JPEG decodes several times faster at 1/2 or 1/4 scale
            original_size = image.size()
            pixels = image.read(max(new / old for new, old in zip(self.rule.fit(original_size, zoom), original_size)))
        else:
            pixels = image.read()
            original_size = pixels.shape[:2]
        height, width = self.rule.fit(original_size, zoom)
        if height < pixels.shape[0] and width < pixels.shape[1]:
            pixels = cv2.resize(pixels, (width, height), interpolation=cv2.INTER_AREA)
        return DecodedImage(image, pixels, original_size)
