"""Reading and rasterising masks as the instance maps of `Sample`."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import cv2
import numpy as np

from sfodkit.data.io.decoding import read_upright
from sfodkit.errors import SfodkitError
from sfodkit.structures import Mask, Size

MAX_MASK_IDS = 32  # a uint8 mask with more distinct values, some above 127, is a soft mask
MAX_POLYGON_EXTENT = 10  # times the image's longer side; rasterising costs memory in proportion to the perimeter


class MaskCrop(NamedTuple):
    """The part of an object's boolean mask that contains the object, and its offset in the image."""

    top: int
    left: int
    pixels: Mask

    @staticmethod
    def build_empty() -> "MaskCrop":
        return MaskCrop(0, 0, np.zeros((0, 0), bool))


def read_mask(path: Path) -> Mask:
    """Return the stored values of a label image, as [H, W] or [H, W, channels]."""
    return np.asarray(read_upright(path))


def read_foreground(path: Path) -> Mask:
    """Return the boolean foreground of a binary, id, colour, soft or alpha mask."""
    image = read_upright(path)
    if image.has_transparency_data and not (alpha := np.asarray(image.convert("RGBA"))[..., 3]).min() > 127:
        return alpha > 127
    intensities = np.asarray(image.convert("RGB")).max(2) if image.mode in ("P", "RGBA", "LA") else np.asarray(image)
    intensities = intensities.max(2) if intensities.ndim == 3 else intensities
    is_soft = intensities.dtype == np.uint8 and intensities.max() > 127 and len(np.unique(intensities)) > MAX_MASK_IDS
    if image.format == "JPEG" or is_soft:
        return intensities > 127
    return intensities > (0.5 if intensities.dtype.kind == "f" else 0)


def encode_colour(red: int, green: int, blue: int) -> int:
    return red + (green << 8) + (blue << 16)


def encode_colours(colours: Mask, path: Path) -> Mask:
    """Return the `encode_colour` id of each pixel. `path` identifies the mask in an error message."""
    if colours.ndim != 3 or colours.shape[2] < 3:
        raise SfodkitError(f"{path} is not a colour-coded mask: expected RGB pixels")
    return colours[..., :3].astype(np.int32) @ np.array([1, 1 << 8, 1 << 16], np.int32)


def remap_ids(read_ids: Callable[[], Mask], values: Mapping[int, int]) -> Mask:
    """Return the mask from `read_ids` mapped through `values`, with -1 for ids that are not in `values`."""
    ids = read_ids()
    unique_ids, positions = np.unique(ids, return_inverse=True)
    return np.array([values.get(key, -1) for key in unique_ids.tolist()], np.int32)[positions].reshape(ids.shape)


def merge_instance_masks(crops: Iterable[MaskCrop], size: Size) -> Mask:
    """Return an instance map with the values 1, 2, ... Where masks overlap, the smaller one is in front.

    Only one of `crops` is held at a time, so the memory does not grow with the number of objects.
    """
    instances, areas = np.zeros(size, np.int32), np.array([size[0] * size[1]])
    for instance, (top, left, pixels) in enumerate(crops, 1):
        areas = np.append(areas, np.count_nonzero(pixels))
        window = instances[top : top + pixels.shape[0], left : left + pixels.shape[1]]
        window[pixels & (areas >= areas[instance])[window]] = instance
    return instances


def rasterise_instances(objects: Iterable[Sequence[Any]], size: Size) -> Mask:
    """Return the instance map of `objects`, each a list of [N, 2] polygons in pixels."""
    return merge_instance_masks((_rasterise(polygons, size) for polygons in objects), size)


def check_polygon(coordinates: Any, size: Size) -> None:
    if (extent := np.abs(coordinates).max()) > MAX_POLYGON_EXTENT * max(size):
        raise ValueError(f"the polygon coordinate {extent:g} is far outside the {size[1]}x{size[0]} image")


def _rasterise(polygons: Sequence[Any], size: Size) -> MaskCrop:
    vertices = [(polygon - 0.5).round().astype(np.int32) for polygon in polygons]
    points = np.concatenate(vertices)
    (left, top), (right, bottom) = np.clip([points.min(0), points.max(0) + 1], 0, size[::-1]).tolist()
    if left == right or top == bottom:
        return MaskCrop.build_empty()
    pixels = np.zeros((bottom - top, right - left), np.uint8)
    for polygon in vertices:  # in one call, fillPoly would clear the intersections
        cv2.fillPoly(pixels, [polygon], (1,), offset=(-left, -top))
    return MaskCrop(top, left, pixels.view(bool))
