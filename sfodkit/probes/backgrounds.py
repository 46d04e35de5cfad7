"""Replacement backgrounds. Each depends only on the seed, trial and image index, so all domains use the same ones."""

from collections.abc import Sequence

import cv2
import numpy as np
from PIL import Image, ImageOps

from sfodkit.data import list_images
from sfodkit.data.io.images import check_some_readable
from sfodkit.errors import UnreadableImage
from sfodkit.runtime.logging import log
from sfodkit.structures import Pixels, Size

KINDS = ("textures", "noise", "colours")
COLOURS = {
    "black": (0, 0, 0),
    "white": (255, 255, 255),
    "grey": (128, 128, 128),
    "red": (255, 0, 0),
    "green": (0, 255, 0),
    "blue": (0, 0, 255),
}


class Backgrounds:
    def __init__(self, source: str, seed: int) -> None:
        """`source` is one of `KINDS`, or a directory of images."""
        self.source, self.seed = source, seed
        self.images = [] if source in KINDS else list_images(source)
        if self.images:
            check_some_readable(self.images)

    def get_name(self, trial: int) -> str:
        return list(COLOURS)[trial % len(COLOURS)] if self.source == "colours" else self.source

    def generate(self, trial: int, index: int, size: Size) -> Pixels:
        rng = np.random.default_rng([self.seed, trial, index])
        if self.source == "colours":
            return np.full((*size, 3), COLOURS[self.get_name(trial)], np.uint8)
        if self.source == "noise":
            return rng.integers(0, 256, (*size, 3), np.uint8)
        return _generate_dead_leaves(size, rng) if self.source == "textures" else self._sample_photograph(size, rng)

    def _sample_photograph(self, size: Size, rng: np.random.Generator) -> Pixels:
        while True:
            try:
                pixels = self.images[rng.integers(len(self.images))].read()
                return np.array(ImageOps.fit(Image.fromarray(pixels), size[::-1], Image.Resampling.BILINEAR))
            except UnreadableImage as error:
                log.warning(f"Skipped: {error}")
                check_some_readable(self.images)


def _generate_dead_leaves(size: Size, rng: np.random.Generator, disc_count: int = 600) -> Pixels:
    """Return a dead-leaves texture of `disc_count` discs, which has natural image statistics and no objects."""
    palette = (rng.uniform(30, 225, (6, 1)) + rng.normal(0, 30, (6, 3)))[rng.integers(6, size=disc_count)]
    colours: Sequence[Sequence[float]] = (palette + rng.normal(0, 15, (disc_count, 1))).clip(0, 255).tolist()
    radii = (max(size) / 3 / np.arange(1, disc_count + 1) ** 0.65).astype(int) + 1
    canvas = np.full((*size, 3), colours[0], np.uint8)
    for centre, radius, colour in zip(rng.integers(size[::-1], size=(disc_count, 2)).tolist(), radii.tolist(), colours):
        cv2.circle(canvas, centre, radius, colour, cv2.FILLED)
    return cv2.GaussianBlur(canvas, (0, 0), 1.0)
