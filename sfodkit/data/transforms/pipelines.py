"""An albumentations pipeline that replaces the built-in colour jitter. No other module imports that library."""

import os
import threading
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from more_itertools import flatten

from sfodkit.errors import SfodkitError, format_names
from sfodkit.structures import Pixels


class Pipeline:
    """A colour transform from `specification`: "published", or the result of albumentations' `to_dict`.

    Each thread has its own copy, which is seeded per crop, so the result does not depend on the number of threads.
    """

    def __init__(self, specification: str | Mapping[str, Any]) -> None:
        os.environ.setdefault("NO_ALBUMENTATIONS_UPDATE", "1")  # or its import asks PyPI for a newer version
        import albumentations

        self._library: Any = albumentations
        self._specification, self._thread_state = specification, threading.local()
        geometric_names = [
            type(step).__name__
            for step in _flatten_transforms(self._build_compose())
            if not self._preserves_boxes(step)
        ]
        if geometric_names:
            raise SfodkitError(
                f"augment takes only changes of colour and texture, but {format_names(geometric_names)} may move boxes"
            )

    def __call__(self, pixels: Pixels, rng: np.random.Generator) -> Pixels:
        if not hasattr(self._thread_state, "compose"):
            self._thread_state.compose = self._build_compose()
        self._thread_state.compose.set_random_seed(int(rng.integers(2**31)))
        augmented = self._thread_state.compose(image=pixels)["image"]
        if augmented.dtype != np.uint8 or augmented.shape != pixels.shape:
            raise SfodkitError("augment must return uint8 RGB of the input's shape; the detector normalises it")
        return augmented

    def _build_compose(self) -> Any:
        library = self._library
        if self._specification == "published":  # Unbiased Teacher's strong view, which the papers' baselines use
            blur = library.GaussianBlur(blur_limit=0, sigma_limit=(0.1, 2.0), p=0.5)
            return library.Compose([library.ColorJitter(0.4, 0.4, 0.4, 0.1, p=0.8), library.ToGray(p=0.2), blur])
        try:
            return library.Compose([library.from_dict(self._specification)])
        except (KeyError, TypeError, ValueError) as error:
            raise SfodkitError(f"augment is not a pipeline that albumentations can restore: {error!r}") from error

    def _preserves_boxes(self, step: Any) -> bool:
        return isinstance(step, self._library.ImageOnlyTransform | self._library.CoarseDropout | self._library.NoOp)


def _flatten_transforms(transform: Any) -> Iterator[Any]:
    if not hasattr(transform, "__len__"):  # only compositions have one
        yield transform
    else:
        yield from flatten(map(_flatten_transforms, transform.transforms))
