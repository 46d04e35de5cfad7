"""COCO's segmentations, decoded only within their bounding boxes."""

from typing import Any

import numpy as np
from pycocotools import mask as coco_mask

from sfodkit.data.formats.masks import MaskCrop, check_polygon
from sfodkit.data.formats.parsing import parse_floats
from sfodkit.structures import Size


def decode_segmentation(segmentation: Any, size: Size) -> MaskCrop:
    """Decode a list of polygons, or a run-length encoding with a list or a string of counts."""
    if isinstance(segmentation, list):
        polygons = [parse_floats(points) for points in segmentation if len(points) >= 6]
        if not polygons:
            return MaskCrop.build_empty()
        for polygon in polygons:
            check_polygon(polygon, size)
        counts = coco_mask.merge(coco_mask.frPyObjects(polygons, *size))["counts"].decode()
    elif tuple(segmentation["size"]) != size:
        raise ValueError(f"expected the image's size {list(size)}, got {segmentation['size']}")
    else:
        counts = segmentation["counts"]
    return _decode_runs(_decompress_counts(counts) if isinstance(counts, str) else counts, size)


def _decompress_counts(text: str) -> list[int]:
    """Decode COCO's compressed counts: signed integers in 5-bit groups, from the fourth on relative to counts[-2]."""
    counts: list[int] = []
    value = shift = 0
    for character in text:
        code = ord(character) - 48
        value, shift = value | (code & 0x1F) << shift, shift + 5
        if not code & 0x20:
            value -= (1 << shift) if code & 0x10 else 0
            counts.append(value + (counts[-2] if len(counts) > 2 else 0))
            value = shift = 0
    return counts


def _decode_runs(counts: list[int], size: Size) -> MaskCrop:
    """Decode `counts`, which alternate between background and foreground in column-major order."""
    height, width = size
    if min(counts, default=0) < 0 or sum(counts) > height * width:
        raise ValueError(f"its run lengths do not fit the image's {height * width} pixels")
    if not any(counts[1::2]):
        return MaskCrop.build_empty()
    lengths = np.array(counts[: len(counts) // 2 * 2], np.int64)  # without the last run of background
    left = int(lengths[0]) // height
    lengths[0] -= left * height
    pixels = np.repeat(np.arange(len(lengths)) % 2 == 1, lengths)
    columns = np.pad(pixels, (0, -len(pixels) % height)).reshape(-1, height)
    rows = np.flatnonzero(columns.any(0))
    return MaskCrop(int(rows[0]), left, columns[:, rows[0] : rows[-1] + 1].T)
