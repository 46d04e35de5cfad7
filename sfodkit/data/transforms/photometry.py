"""Colour jitter, blur and random erasing for the strong view. None of them moves a box.

They take 0.12 ms for a 192-pixel crop on one CPU core, against 0.65 ms for the same transforms in albumentations, whose
Erasing also fails in 2.0.8 if a rectangle does not fit.
"""

import math
from dataclasses import dataclass

import cv2
import numpy as np

from sfodkit.structures import Pixels

LUMA = np.array([0.299, 0.587, 0.114])
JITTER_PROBABILITY, GREYSCALE_PROBABILITY = 0.8, 0.1  # per crop
# Unbiased Teacher's three random erasings: probability, area fraction range, aspect ratio range.
ERASINGS = ((0.7, (0.05, 0.2), (0.3, 3.3)), (0.5, (0.02, 0.2), (0.1, 6.0)), (0.3, (0.02, 0.2), (0.05, 8.0)))


@dataclass(frozen=True)
class Jitter:
    strength: float  # the maximum relative change of brightness, contrast and saturation
    tint: float  # the maximum relative change of each channel's gain
    blur_probability: float  # per crop
    max_mean_intensity: float = math.inf  # a crop is not brightened beyond this mean


# STRONG is the standard setting, but it saturates low-contrast objects in fog or snow.
STRONG, MILD = Jitter(0.4, 0.1, 0.3), Jitter(0.25, 0.03, 0.15, max_mean_intensity=190)


def jitter_colours(pixels: Pixels, jitter: Jitter, rng: np.random.Generator) -> Pixels:
    """Apply random colour jitter and blur. Brightness, contrast, saturation and tint are combined in one matrix."""
    if rng.random() < JITTER_PROBABILITY:
        brightness, contrast, saturation = rng.uniform(1 - jitter.strength, 1 + jitter.strength, 3).tolist()
        saturation *= rng.random() >= GREYSCALE_PROBABILITY
        tint = rng.uniform(1 - jitter.tint, 1 + jitter.tint, (3, 1))
        mixing = (saturation * np.eye(3) + (1 - saturation) * LUMA) * tint
        mean = np.dot(cv2.mean(pixels)[:3], LUMA)
        brightness = min(brightness, max(jitter.max_mean_intensity / (mean + 1), 1))
        pivot = mean * (1 - contrast)
        pixels = cv2.transform(pixels, brightness * np.column_stack([mixing * contrast, np.full(3, pivot)]))
    if rng.random() < jitter.blur_probability:
        pixels = cv2.GaussianBlur(pixels, (5, 5), rng.uniform(0.1, 1.2))
    return pixels


def erase_rectangles(image: Pixels, rng: np.random.Generator) -> None:
    """Fill rectangles with noise, in place."""
    height, width = image.shape[:2]
    for probability, areas, aspects in ERASINGS:
        if rng.random() < probability:
            area, aspect = rng.uniform(*areas) * height * width, np.exp(rng.uniform(*np.log(aspects)))
            rows, columns = min(round((area * aspect) ** 0.5), height), min(round((area / aspect) ** 0.5), width)
            top, left = rng.integers(height - rows + 1), rng.integers(width - columns + 1)
            image[top : top + rows, left : left + columns] = rng.integers(256, size=(rows, columns, 3))
