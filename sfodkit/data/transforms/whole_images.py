"""The papers' batches of whole images: a scaled and flipped weak view, and a colour-jittered strong view."""

from collections.abc import Sequence

import cv2
import numpy as np
import torch

from sfodkit.data.cache import DecodedImage, ImageCache
from sfodkit.data.transforms.mosaics import PRIOR_STRIDE, Augmentation, Example, TrainingBatch, load_first_readable
from sfodkit.data.transforms.photometry import erase_rectangles


class WholeImages:
    """Builds batches that cycle through `examples` in order, so that each epoch contains every example once."""

    def __init__(self, examples: Sequence[Example], image_cache: ImageCache, augmentation: Augmentation) -> None:
        self.examples, self.image_cache, self.augmentation = examples, image_cache, augmentation
        self._colour_transform = augmentation.build_colour_transform()

    def build_batch(self, batch_size: int, seed: Sequence[int]) -> TrainingBatch:
        rng, rule = np.random.default_rng(seed), self.image_cache.rule
        samples = [
            load_first_readable(self.examples, self.image_cache, seed[-1] * batch_size + offset)
            for offset in range(batch_size)
        ]
        canvas = np.max([rule.get_canvas_size(decoded.original) for _, decoded in samples], axis=0)
        weak = np.empty((batch_size, *canvas, 3), np.uint8)
        weak[:] = np.rint(255 * np.array(rule.fill))
        strong, priors = weak.copy(), np.zeros((batch_size, *-(-canvas // PRIOR_STRIDE)), np.float32)
        valid, targets = np.zeros(priors.shape, bool), []
        for index, (example, decoded) in enumerate(samples):
            (height, width), sign = rule.fit(decoded.original), int(rng.choice([1, -1]))
            weak[index, :height, :width] = resized = _resize_and_flip(decoded, height, width, sign)
            strong[index, :height, :width] = self._colour_transform(resized, rng)
            if self.augmentation.erase:
                erase_rectangles(strong[index, :height, :width], rng)
            rows, columns = -(-height // PRIOR_STRIDE), -(-width // PRIOR_STRIDE)
            valid[index, :rows, :columns] = True
            if example.prior is not None:
                priors[index, :rows, :columns] = cv2.resize(
                    example.prior[:, ::sign].astype(np.float32), (columns, rows)
                )
            scale_factor = sign * width / decoded.original[1], height / decoded.original[0]
            targets.append(example.boxes.transform(scale_factor, (width * (sign < 0), 0)))
        return TrainingBatch(torch.from_numpy(strong), targets, *map(torch.from_numpy, (priors, valid, weak)))


def _resize_and_flip(decoded: DecodedImage, height: int, width: int, sign: int) -> np.ndarray:
    pixels = cv2.resize(decoded.pixels, (width, height))
    return pixels if sign > 0 else cv2.flip(pixels, 1)
