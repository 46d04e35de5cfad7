"""Decoding image files to the same pixels as the detector libraries' loaders."""

import math
import os
import struct
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import BinaryIO

import cv2
import numpy as np
from PIL import ExifTags, Image, ImageFile
from PIL.TiffImagePlugin import BITSPERSAMPLE, PLANAR_CONFIGURATION

from sfodkit.errors import UnreadableImage
from sfodkit.structures import Mask, Pixels, Size

MAX_PIXELS = 80_000_000
MIN_16_BIT_RANGE = 4096  # 16-bit values within this range have at most 16 distinct high bytes
CODECS = ("JPEG", "PNG", "WEBP", "TIFF", "BMP", "PPM", "JPEG2000", "AVIF", "HEIF")
DECODING_ERRORS = (OSError, ValueError, SyntaxError, EOFError, RuntimeError, struct.error, Image.DecompressionBombError)
PNG_TAIL_BYTES = 1 << 16
EXIF_TRANSPOSES = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


def read_size(path: Path) -> Size:
    """Return the height and width as displayed, without decoding."""
    with open_image(path) as (image, orientation):
        return image.size if orientation in (5, 6, 7, 8) else image.size[::-1]


def read_upright(path: Path) -> Image.Image:
    """Return the image in its stored mode."""
    with open_image(path) as (image, orientation):
        return _apply_orientation(image, orientation)


def read_pixels(path: Path, scale: float = 1.0) -> Pixels:
    """Return upright 8-bit RGB. A JPEG may be decoded at a reduced size of at least `scale` times the original."""
    with open_image(path) as (image, orientation):
        if has_high_bit_depth(image):
            return _extract_high_bytes(read_high_bit_values(image, orientation, path), path)
        if scale < 1:
            image.draft(None, (math.ceil(image.width * scale), math.ceil(image.height * scale)))
        return convert_to_rgb(_apply_orientation(image, orientation))


def convert_to_rgb(image: Image.Image) -> Pixels:
    """Convert an 8-bit image of any mode to RGB."""
    return np.array(image.convert("RGBA").convert("RGB") if image.mode == "P" else image.convert("RGB"))


def has_high_bit_depth(image: Image.Image) -> bool:
    """Return whether `image` has over 8 bits per channel. Pillow reports 16-bit colour as RGB, so check the header."""
    if image.format == "TIFF":
        return max(image.tag_v2.get(BITSPERSAMPLE, (1,))) > 8  # type: ignore[attr-defined]
    return image.mode.startswith(("I", "F")) or any(";16B" in str(tile.args) for tile in getattr(image, "tile", ()))


def read_high_bit_values(image: Image.Image, orientation: int, path: Path) -> Mask:
    """Return the upright values of the current page, which has over 8 bits a channel, as [H, W] or as RGB."""
    if len(image.getbands()) == 1:
        return np.asarray(_apply_orientation(image, orientation))
    if getattr(image, "tag_v2", {}).get(PLANAR_CONFIGURATION) == 2:
        raise UnreadableImage(
            f"{path} is a 16-bit TIFF with separate colour planes, which OpenCV and Pillow both garble; save it "
            "interleaved, as `magick IN.tif -interlace none OUT.tif` does"
        )
    data, flags = np.fromfile(path, np.uint8), cv2.IMREAD_ANYDEPTH | cv2.IMREAD_COLOR
    if page_index := image.tell():
        values = next(iter(cv2.imdecodemulti(data, flags, range=(page_index, page_index + 1))[1]), None)
    else:
        values = cv2.imdecode(data, flags)
    if values is None:
        raise ValueError("it is damaged or ends early")
    return values[..., ::-1]


def check_eight_bit_range(values: Mask, name: object) -> None:
    """Reject `values` unless they are 16-bit and their high bytes show an image. `name` identifies their file."""
    low, high = compute_value_range(values)
    is_16_bit = values.dtype.kind != "f" and values.min() >= 0 and values.max() <= 65535
    if not is_16_bit or 0 < high - low <= MIN_16_BIT_RANGE:
        cause = "keeps only the high byte and would see a blank image" if is_16_bit else "cannot read them"
        raise UnreadableImage(
            f"{name} has {values.dtype.name} values from {low:g} to {high:g}, and the detector's own library {cause}; "
            "make 8-bit copies with `sfodkit convert SOURCE --out OUTPUT`, and apply the same conversion in deployment"
        )


def check_pixel_count(image: Image.Image, path: Path) -> None:
    if image.width * image.height > MAX_PIXELS:
        raise UnreadableImage(f"{path} has {image.width}x{image.height} pixels, past the limit of {MAX_PIXELS:,}")


def compute_value_range(values: Mask) -> tuple[float, float]:
    """Return the minimum and maximum of `values` after a median filter, which removes dead pixels."""
    filtered = cv2.medianBlur(np.nan_to_num(values.astype(np.float32), posinf=0, neginf=0), 3)
    return float(filtered.min()), float(filtered.max())


@contextmanager
def open_image(path: Path) -> Iterator[tuple[ImageFile.ImageFile, int]]:
    """Yield the image, not yet decoded, and the EXIF orientation that is still to be applied to it."""
    try:
        with path.open("rb") as file:
            image = _parse_header(file, path)
            check_pixel_count(image, path)
            yield image, _read_orientation(image, file)
    except DECODING_ERRORS as error:
        raise UnreadableImage(f"{path} is unreadable ({error})") from error


@cache
def _register_codecs() -> None:
    import pillow_heif

    Image.init()
    pillow_heif.register_heif_opener()


def _parse_header(file: BinaryIO, path: Path) -> ImageFile.ImageFile:
    # Not `Image.open`: Ultralytics replaces it with one that runs pip when a file is unreadable.
    _register_codecs()
    header = file.read(16)
    for build, accepts in (Image.OPEN[codec] for codec in CODECS):
        if accepts and accepts(header) is True:
            file.seek(0)
            with suppress(IndexError, TypeError, SyntaxError):  # raised by Pillow's parsers for a foreign header
                return build(file, "")
    raise UnreadableImage(f"{path} is unreadable (not a whole image in a known format)")


def _read_orientation(image: Image.Image, file: BinaryIO) -> int:
    """Return the EXIF orientation. XMP is ignored as in OpenCV and browsers, although Pillow would apply it."""
    image.info.pop("xmp", None)
    exif_bytes = image.info.get("exif") or (_read_trailing_exif(file) if image.format == "PNG" else None)
    if not exif_bytes or image.format == "TIFF":  # Pillow transposes a TIFF on load
        return 1
    tags = Image.Exif()
    with suppress(*DECODING_ERRORS):  # corrupt metadata does not affect the pixels
        tags.load(exif_bytes)
    return tags.get(ExifTags.Base.Orientation, 1)


def _read_trailing_exif(file: BinaryIO) -> bytes | None:
    """Return an eXIf chunk that follows the PNG's pixel data, which Pillow finds only by decoding the image."""
    position = file.tell()
    file.seek(max(file.seek(0, os.SEEK_END) - PNG_TAIL_BYTES, 0))
    _, marker, chunk = file.read().rpartition(b"eXIf")
    file.seek(position)
    return chunk if marker else None


def _apply_orientation(image: Image.Image, orientation: int) -> Image.Image:
    image.load()
    return image.transpose(EXIF_TRANSPOSES[orientation]) if orientation in EXIF_TRANSPOSES else image


def _extract_high_bytes(values: Mask, path: Path) -> Pixels:
    check_eight_bit_range(values, path)
    uint8_pixels = (values >> 8).astype(np.uint8)
    return np.repeat(uint8_pixels[..., None], 3, axis=2) if uint8_pixels.ndim == 2 else uint8_pixels
