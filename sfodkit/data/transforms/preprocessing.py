"""Contrast enhancement, which raises a detector's recall in fog and at night."""

from collections.abc import Callable
from typing import Literal

import cv2
import numpy as np

from sfodkit.structures import Pixels

type Preprocessing = Literal["plain", "equalised", "local-contrast", "dehazed", "inverted"]

CLAHE_TILES, CLAHE_CLIP_LIMIT = 4, 3.0  # along the longer side; OpenCV's limit on the gain
MIN_RANGE = 40  # intensity levels; stretching a narrower channel fully would only amplify noise
LOCAL_MEAN, LOCAL_DEVIATION = 100, 58  # intensity levels of a typical daylight scene
CONTRAST_MAP_SIZE, HAZE_MAP_SIZE = 64, 224  # local statistics are smooth, so they are computed at these sizes
HAZE_PATCH_SIZE, HAZE_REMOVAL_FRACTION, MIN_TRANSMISSION = 5, 0.95, 0.1


def apply_preprocessing(kind: Preprocessing, pixels: Pixels, image_size: float | None = None) -> Pixels:
    """Apply the preprocessing `kind`. For a crop, `image_size` is the longer side of its image at the same scale."""
    return _FUNCTIONS[kind](pixels, image_size or max(pixels.shape[:2]))


def _equalise(pixels: Pixels, image_size: float) -> Pixels:
    """Stretch each channel to the full range, which removes colour casts, and apply CLAHE to the luma."""
    low, high = np.percentile(pixels[::6, ::6], (0.5, 99.5), axis=(0, 1))
    gain = 255 / np.maximum(high - low, MIN_RANGE)
    ycrcb = cv2.cvtColor(cv2.transform(pixels, np.column_stack([np.diag(gain), -low * gain])), cv2.COLOR_RGB2YCrCb)
    tiles = max(round(CLAHE_TILES * max(pixels.shape[:2]) / image_size), 1)
    ycrcb[..., 0] = cv2.createCLAHE(CLAHE_CLIP_LIMIT, (tiles, tiles)).apply(cv2.extractChannel(ycrcb, 0))
    return cv2.cvtColor(ycrcb, cv2.COLOR_YCrCb2RGB)


def _normalise_local_contrast(
    pixels: Pixels, image_size: float, sigma: float = 0.045, noise_floor: float = 6
) -> Pixels:
    """Normalise the local mean and standard deviation.

    `sigma` is the Gaussian's standard deviation as a fraction of `image_size`. `noise_floor` limits the gain in flat
    regions.
    """

    def compute_local_mean(values: Pixels) -> Pixels:
        return cv2.GaussianBlur(_downscale(values, CONTRAST_MAP_SIZE / image_size), (0, 0), sigma * CONTRAST_MAP_SIZE)

    detail, size = pixels.astype(np.float32), pixels.shape[1::-1]
    detail -= cv2.resize(compute_local_mean(detail), size)
    variance = compute_local_mean(detail * detail).mean(2, keepdims=True).repeat(3, axis=2)
    detail *= cv2.resize(LOCAL_DEVIATION / np.sqrt(variance + noise_floor**2), size)
    detail += LOCAL_MEAN
    return detail.clip(0, 255, out=detail).astype(np.uint8)


def _dehaze(pixels: Pixels, image_size: float) -> Pixels:
    """Remove haze with the dark channel prior of He, Sun and Tang: a haze-free patch has a nearly black pixel."""
    downscaled, kernel = (
        _downscale(pixels, HAZE_MAP_SIZE / image_size).astype(np.float32),
        np.ones((HAZE_PATCH_SIZE, HAZE_PATCH_SIZE)),
    )
    dark_channel = cv2.erode(downscaled.min(2), kernel)
    airlight = downscaled[dark_channel >= np.percentile(dark_channel, 95)].mean(0).clip(min=1)
    transmission = 1 - HAZE_REMOVAL_FRACTION * cv2.erode((downscaled / airlight).min(2), kernel)
    transmission = cv2.GaussianBlur(transmission, (0, 0), HAZE_PATCH_SIZE / 2.5).clip(min=MIN_TRANSMISSION)
    gain = cv2.resize(1 / transmission, pixels.shape[1::-1])[..., None]
    dehazed = ((pixels - airlight) * gain + airlight).clip(0, 255)
    return _normalise_local_contrast(dehazed, image_size, sigma=0.08, noise_floor=10)  # dehazing leaves an image dark


def _downscale(values: Pixels, scale: float) -> Pixels:
    size = [max(round(length * scale), 1) for length in values.shape[1::-1]]
    return cv2.resize(values, size, interpolation=cv2.INTER_AREA)


_FUNCTIONS: dict[Preprocessing, Callable[[Pixels, float], Pixels]] = {
    "plain": lambda pixels, _image_size: pixels,
    "equalised": _equalise,
    "local-contrast": _normalise_local_contrast,
    "dehazed": _dehaze,
    "inverted": lambda pixels, _image_size: 255 - pixels,
}
