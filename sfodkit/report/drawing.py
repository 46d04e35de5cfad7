"""Boxes and heat maps drawn on images."""

import math
from collections.abc import Sequence
from functools import lru_cache

import cv2
import numpy as np
from PIL import Image, ImageColor, ImageDraw, ImageFont, ImageOps

from sfodkit.structures import Boxes, Mask, Pixels

COLOURS = ("#ffd500", "#00d1ff", "#ff5fa2", "#5cff6b", "#ff8a3d", "#b79bff", "#ffffff", "#2fffd0")
LINE_HEIGHT = 1.25


def draw_boxes(pixels: Pixels, boxes: Boxes, names: Sequence[str], scores: bool = True, width: int = 0) -> Pixels:
    """Return a copy of `pixels` with captioned `boxes`, resized to `width` unless that is 0."""
    scale_factor = width / pixels.shape[1] if width else 1
    scaled = Image.fromarray(pixels).resize((width, max(round(len(pixels) * scale_factor), 1))) if width else pixels
    image = np.array(scaled, order="C")
    font_size, thickness = max(max(image.shape) // 70, 13), max(max(image.shape) // 500, 2)
    rows = zip((boxes.xyxy * scale_factor).round().int().tolist(), boxes.labels.tolist(), boxes.scores.tolist())
    for (left, top, right, bottom), label, score in reversed(list(rows)):
        colour = ImageColor.getrgb(COLOURS[label % len(COLOURS)])
        words = [names[label], *[f" {score:.2f}"] * scores]
        caption = np.hstack([_render_caption(word, font_size) for word in words])
        cv2.rectangle(image, (left, top), (right, bottom), colour, thickness)
        row, column = max(top - len(caption), 0), max(min(left, image.shape[1] - caption.shape[1]), 0)
        region = image[row : row + len(caption), column : column + caption.shape[1]]
        region[:] = caption[: len(region), : region.shape[1], None] * colour
    return image


@lru_cache(maxsize=1024)
def _render_caption(text: str, size: int) -> Mask:
    """Return `text` as a mask that is 0 on glyphs and 1 elsewhere. Uncached, this is slower than inference."""
    if not (text.isascii() and text.isprintable()):  # Pillow's built-in font has no fallback and no shaping
        from sfodkit.report.fonts import render_text  # importing Matplotlib would slow every start of `predict`

        return 1 - render_text(text, size, round(LINE_HEIGHT * size))
    font = ImageFont.load_default(size)
    patch = Image.new("L", (math.ceil(font.getlength(text)) + 1, round(LINE_HEIGHT * size)), 255)
    ImageDraw.Draw(patch).text((0, 0), text, 0, font)
    return np.array(patch, np.float32) / 255


def draw_heatmap(pixels: Pixels, heatmap: Mask) -> Pixels:
    """Return `pixels` blended with `heatmap`, which is in 0..1 and of any resolution."""
    uint8_heatmap = cv2.resize((heatmap * 255).astype(np.uint8), pixels.shape[1::-1])
    return cv2.addWeighted(pixels, 0.45, cv2.applyColorMap(uint8_heatmap, cv2.COLORMAP_INFERNO)[..., ::-1], 0.55, 0)


def draw_mask(pixels: Pixels, mask: Mask) -> Pixels:
    """Return `pixels` tinted inside `mask`, which is of any resolution."""
    covered = cv2.resize(mask.astype(np.float32), pixels.shape[1::-1])[..., None] >= 0.5
    return np.where(covered, pixels // 2 + np.array([127, 0, 100], np.uint8), pixels)


def make_grid(rows: Sequence[Sequence[Pixels]], width: int = 640, gap: int = 4) -> Pixels:
    """Return one image of `rows` of images, each resized to fit a square of side `width`."""
    cells = [[np.array(ImageOps.contain(Image.fromarray(image), (width, width))) for image in row] for row in rows]
    tops = np.cumsum([0, *(max(len(image) for image in row) + gap for row in cells)])
    canvas = np.full((tops[-1] - gap, max(map(len, cells)) * (width + gap) - gap, 3), 255, np.uint8)
    for top, row in zip(tops, cells):
        for column, image in enumerate(row):
            left = column * (width + gap)
            canvas[top : top + image.shape[0], left : left + image.shape[1]] = image
    return canvas
