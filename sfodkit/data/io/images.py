"""References to images and video frames, and reading and writing their pixels."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from operator import truediv
from pathlib import Path

from PIL import Image

from sfodkit.data.io.decoding import read_pixels, read_size
from sfodkit.data.io.video import open_video
from sfodkit.errors import SfodkitError, UnreadableImage
from sfodkit.runtime.files import write_buffered
from sfodkit.structures import Pixels, Size


@dataclass(frozen=True)
class ImageRef:
    """An image file, or one frame of a video."""

    path: Path
    frame: int | None = None

    def __str__(self) -> str:
        return str(self.path) if self.frame is None else f"{self.path} (frame {self.frame})"

    @property
    def is_streamed(self) -> bool:
        """Whether this is an uncached video frame, which is fast to decode only in order."""
        return self.frame is not None and not open_video(self.path).is_frame_cached(self.frame)

    def size(self) -> Size:
        """Return the height and width as displayed. For an image file, only the header is read."""
        return read_size(self.path) if self.frame is None else self.read().shape[:2]

    def read(self, scale: float = 1.0) -> Pixels:
        """Return upright 8-bit RGB. A JPEG may be decoded at a reduced size of at least `scale` times the original."""
        return read_pixels(self.path, scale) if self.frame is None else open_video(self.path).read(self.frame)


def sort_by_aspect_ratio(images: Iterable[ImageRef]) -> list[ImageRef]:
    """Sort `images` by aspect ratio, so that equal shapes can be batched. Video frames keep their order."""

    def get_aspect_ratio(image: ImageRef) -> float:
        try:
            return truediv(*image.size()) if image.frame is None else 0
        except UnreadableImage:  # `read` reports the error
            return 0

    return sorted(images, key=get_aspect_ratio)


def check_some_readable(images: Sequence[ImageRef]) -> None:
    first_error = None
    for image in images:
        try:
            image.read()
            return
        except UnreadableImage as error:
            first_error = first_error or error
    raise SfodkitError(f"none of the {len(images)} images could be read; {first_error}")


def get_relative_paths(images: Sequence[ImageRef]) -> dict[ImageRef, Path]:
    """Return each image's path under the common root of `images`. Frame 12 of a.mp4 is a.mp4/000012.jpg."""
    paths = {image: Path(os.path.abspath(image.path)) for image in images}  # noqa: PTH100
    root = os.path.commonpath({path.parent for path in paths.values()})
    return {
        image: path.relative_to(root) / ("" if image.frame is None else f"{image.frame:06}.jpg")
        for image, path in paths.items()
    }


def write_image(path: Path, pixels: Pixels) -> None:
    with write_buffered(path, sync=False) as file:
        Image.fromarray(pixels).save(file, Image.registered_extensions()[path.suffix.lower()], quality=92)
