"""In-memory images, in the types that Ultralytics' `predict` accepts."""

import glob
import os
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import torch
from PIL import Image, ImageOps

from sfodkit.data.dataset import Dataset, Sample
from sfodkit.data.io.decoding import convert_to_rgb
from sfodkit.data.io.images import ImageRef
from sfodkit.data.io.walking import MEDIA_SUFFIXES
from sfodkit.data.sources import list_images, locate_dataset
from sfodkit.errors import SfodkitError
from sfodkit.runtime.files import PathLike
from sfodkit.structures import Pixels, Size

RGB_CONVERSIONS = {1: cv2.COLOR_GRAY2RGB, 3: cv2.COLOR_BGR2RGB, 4: cv2.COLOR_BGRA2RGB}


@dataclass(frozen=True)
class ImageInMemory(ImageRef):
    """An image without a file. Its `path` is only a name."""

    pixels: Pixels = field(kw_only=True, compare=False, repr=False)

    def size(self) -> Size:
        return self.pixels.shape[:2]

    def read(self, scale: float = 1.0) -> Pixels:
        return self.pixels


def load_into_memory(sample: Sample) -> Sample:
    """Return the sample with its image and masks already decoded."""
    image = ImageInMemory(sample.image.path, sample.image.frame, pixels=sample.image.read())
    instances, backgrounds = (read().copy if read else None for read in (sample.instances, sample.backgrounds))
    return replace(sample, image=image, instances=instances, backgrounds=backgrounds)


def list_sources(source: Any, split: str, datasets: PathLike | None) -> list[ImageRef]:
    """Return the images of paths, glob patterns, arrays, PIL images and tensors, or of a list of them."""
    images: list[ImageRef] = []
    for part in source if isinstance(source, list | tuple) else [source]:
        if isinstance(part, str | os.PathLike):
            images += list_images(_expand_glob(part, datasets), split, datasets, every_frame=True)
        elif isinstance(part, Dataset | ImageRef):
            images += list_images([part], split, datasets)  # type: ignore[list-item]
        else:
            indexed_pixels = enumerate(_convert_to_pixels(part), len(images))
            images += [ImageInMemory(Path(f"image{index}.jpg"), pixels=pixels) for index, pixels in indexed_pixels]
    if not images:
        raise SfodkitError("found no images in the source")
    return images


def _expand_glob(path: PathLike, datasets: PathLike | None) -> PathLike | list[Path]:
    pattern = os.fspath(Path(path).expanduser())
    if not glob.has_magic(pattern) or locate_dataset(path, datasets).path.exists():
        return path
    matches = map(Path, sorted(glob.glob(pattern, recursive=True)))  # noqa: PTH207
    if not (files := [file for file in matches if file.suffix.lower() in MEDIA_SUFFIXES]):
        raise SfodkitError(f"no image or video matches {path}")
    return files


def _convert_to_pixels(image: Any) -> list[Pixels]:
    if isinstance(image, Image.Image):
        if image.mode.startswith(("I", "F")):
            raise SfodkitError(f"a PIL image of mode {image.mode} has over 8 bits; scale it to 0..255 first")
        return [convert_to_rgb(ImageOps.exif_transpose(image))]
    if isinstance(image, torch.Tensor):
        return _convert_tensor(image)
    if not isinstance(image, np.ndarray):
        raise SfodkitError(f"a {type(image).__name__} is no source: give paths, arrays, PIL images or tensors")
    channels = image.shape[2] if image.ndim == 3 else 1
    if image.dtype != np.uint8 or image.ndim not in (2, 3) or channels not in RGB_CONVERSIONS or not image.size:
        raise SfodkitError(f"an array must be [H, W, 3] uint8 in BGR order, not {list(image.shape)} {image.dtype}")
    return [cv2.cvtColor(np.ascontiguousarray(image), RGB_CONVERSIONS[channels])]


def _convert_tensor(tensor: torch.Tensor) -> list[Pixels]:
    if tensor.ndim not in (3, 4) or tensor.shape[-3] != 3 or not tensor.numel():
        raise SfodkitError(f"a tensor must be [B, 3, H, W] or [3, H, W] in RGB order, not {list(tensor.shape)}")
    values = tensor.detach().cpu().reshape(-1, *tensor.shape[-3:]).float()
    if not (values.min() >= 0 and values.max() <= 255):
        raise SfodkitError("a tensor's values must lie in 0..1 or 0..255; leave normalising to the detector")
    if tensor.is_floating_point() and values.max() <= 1 + torch.finfo(tensor.dtype).eps:
        values = values * 255
    return list(values.round().clamp(max=255).byte().permute(0, 2, 3, 1).contiguous().numpy())
