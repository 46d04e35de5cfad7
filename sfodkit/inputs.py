"""Preprocessing of images into network inputs, and conversion of boxes between image and canvas coordinates."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal, Self

import cv2
import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional

from sfodkit.runtime.device import memory_format
from sfodkit.runtime.transfers import pin_memory, upload, upload_constant
from sfodkit.structures import Boxes, Pixels, Size

DEFAULT_MAX_SIZE = 1333  # the default `max_size` of the libraries that resize by the shorter side
NO_RESIZE = (0, 0)  # the `InputRule.bounds` of a model that takes each image at its original size
CPU = torch.device("cpu")


@dataclass(frozen=True)
class PreparedImage:
    """An image as `uint8_pixels` [H, W, 3] on any device, possibly resized from the size `original`."""

    uint8_pixels: Tensor
    original: Size

    @classmethod
    def from_pixels(cls, pixels: Pixels, device: torch.device, original: Size | None = None) -> Self:
        """Wrap `pixels` in a host tensor, pinned for an upload to `device`."""
        uint8_pixels = torch.from_numpy(np.require(pixels, requirements=("C", "W")))
        return cls(pin_memory(uint8_pixels, device), original or pixels.shape[:2])

    def to(self, device: torch.device) -> Self:
        return replace(self, uint8_pixels=upload(self.uint8_pixels, device))

    def flip(self) -> Self:
        return replace(self, uint8_pixels=self.uint8_pixels.flip(1))


@dataclass(frozen=True)
class LetterboxTransform:
    """The resizing of an image from the size `original` to `resized`, and its offset on the canvas."""

    original: Size
    resized: Size
    top: int = 0
    left: int = 0

    @property
    def window(self) -> tuple[slice, slice]:
        return slice(self.top, self.top + self.resized[0]), slice(self.left, self.left + self.resized[1])

    @property
    def scale_factors(self) -> tuple[float, float]:
        return self.resized[1] / self.original[1], self.resized[0] / self.original[0]

    def to_canvas[BoxesT: Boxes](self, boxes: BoxesT) -> BoxesT:
        return boxes.transform(self.scale_factors, (self.left, self.top))

    def to_image[BoxesT: Boxes](self, boxes: BoxesT) -> BoxesT:
        scale_x, scale_y = self.scale_factors
        return boxes.transform((1 / scale_x, 1 / scale_y), (-self.left / scale_x, -self.top / scale_y)).clip(
            self.original
        )


@dataclass(frozen=True)
class Batch:
    """Images padded to one canvas size: `pixels` [B, 3, H, W], RGB in 0..1."""

    pixels: Tensor
    letterboxes: Sequence[LetterboxTransform]

    @classmethod
    def from_pixels(cls, pixels: Tensor) -> Self:
        """Return a batch of `pixels` without padding."""
        size = pixels.shape[2], pixels.shape[3]
        return cls(pixels, [LetterboxTransform(size, size)] * len(pixels))

    @classmethod
    def from_uint8(cls, pixels: Tensor) -> Self:
        """Return a batch without padding from uint8 `pixels` [B, H, W, 3], whose memory is already channels-last."""
        float_pixels = pixels.permute(0, 3, 1, 2).to(
            torch.float32, memory_format=memory_format(pixels.device), copy=True
        )
        return cls.from_pixels(float_pixels.div_(255))

    @property
    def size(self) -> Size:
        return self.pixels.shape[2], self.pixels.shape[3]

    def to(self, device: torch.device) -> Self:
        return replace(self, pixels=upload(self.pixels, device).to(memory_format=memory_format(device)))

    def get_valid_mask(self) -> Tensor:
        """Return a boolean mask [B, H, W] that is False on padding."""
        mask = torch.zeros_like(self.pixels[:, 0], dtype=torch.bool)
        for image_mask, letterbox in zip(mask, self.letterboxes):
            image_mask[letterbox.window] = True
        return mask


@dataclass(frozen=True)
class InputRule:
    """The resizing and padding of a family's stock library."""

    bounds: Size  # images are scaled to fit inside, unless it is `NO_RESIZE`
    stride: int = 32  # the canvas size is a multiple of this
    fill: tuple[float, ...] = (0.0, 0.0, 0.0)  # RGB of the padding, 0..1
    resizer: Literal["opencv", "torch", "pillow"] = "opencv"  # the three bilinear filters give different pixels
    rounds_size: bool = False  # otherwise the scaled size is truncated
    short_side: int | None = None  # an additional limit on the shorter side
    centred: bool = False  # otherwise padded at the bottom and right
    stretch: bool = False  # resize to `bounds` without preserving the aspect ratio
    pad_to_bounds: bool = False
    stretch_always: bool = False  # `stretch` also holds after `with_imgsz`
    whole_canvas: bool = False  # boxes are normalised by the canvas size, so training needs full-size canvases

    @property
    def resizes(self) -> bool:
        return self.bounds != NO_RESIZE

    def with_imgsz(self, imgsz: int) -> Self:
        """Return a rule that scales the longer side of an image to `imgsz`."""
        if not self.takes_short_side:  # these libraries round the size up to a multiple of the stride
            imgsz = self.round_up(imgsz)
        return replace(self, bounds=(imgsz, imgsz), short_side=None, stretch=self.stretch_always)

    @property
    def takes_short_side(self) -> bool:
        """Whether the family's library can resize by the shorter side, and so its checkpoints can store that."""
        return not (self.centred or self.pad_to_bounds or self.stretch_always)

    def with_short_side(self, short_side: int) -> Self:
        return replace(self.with_imgsz(max(short_side, DEFAULT_MAX_SIZE)), short_side=short_side)

    def fit(self, size: Size, zoom: float = 1.0) -> Size:
        """Return the size to which an image of `size` is resized, at the relative scale `zoom`."""
        if not self.resizes:
            return max(round(size[0] * zoom), 1), max(round(size[1] * zoom), 1)
        if self.stretch:
            round_length = self.round_up if self.stretch_always else round
            return round_length(self.bounds[0] * zoom), round_length(self.bounds[1] * zoom)
        scale_factor = min(
            self.bounds[0] / size[0], self.bounds[1] / size[1], (self.short_side or math.inf) / min(size)
        )
        to_integer = round if self.rounds_size else int
        return max(to_integer(size[0] * scale_factor * zoom), 1), max(to_integer(size[1] * scale_factor * zoom), 1)

    def round_up(self, length: float) -> int:
        return math.ceil(length / self.stride) * self.stride

    def get_canvas_size(self, size: Size, zoom: float = 1.0) -> Size:
        """Return the padded input size for an image of `size`, at the relative scale `zoom`."""
        height, width = (length * zoom for length in self.bounds) if self.pad_to_bounds else self.fit(size, zoom)
        return self.round_up(height), self.round_up(width)

    def prepare(self, image: Pixels | PreparedImage, zoom: float = 1.0, device: torch.device = CPU) -> PreparedImage:
        """Run the host part of `batch`: resize `image` with the library's filter. This is thread-safe."""
        if isinstance(image, PreparedImage):
            return image
        return PreparedImage.from_pixels(
            self.resize_image(image, self.fit(image.shape[:2], zoom)), device, image.shape[:2]
        )

    def resize_image(self, image: Pixels, size: Size) -> Pixels:
        """Resize on the host. With the resizer "torch", `image` is returned and `batch` resizes it on the device."""
        if self.resizer == "pillow":
            return np.array(Image.fromarray(image).resize(size[::-1], Image.Resampling.BILINEAR))
        return cv2.resize(image, size[::-1], interpolation=cv2.INTER_LINEAR) if self.resizer == "opencv" else image

    def batch(self, images: Sequence[Pixels | PreparedImage], zoom: float = 1.0, device: torch.device = CPU) -> Batch:
        """Upload `images` as uint8 and pad them. Images prepared at another size are resized on `device`."""
        prepared = [self.prepare(image, zoom, device).to(device) for image in images]
        height, width = (
            max(lengths) for lengths in zip(*(self.get_canvas_size(image.original, zoom) for image in prepared))
        )
        pixels = torch.empty(len(prepared), 3, height, width, device=device, memory_format=memory_format(device))
        pixels[:] = (
            (255 * upload_constant(self.fill, pixels)).repeat(width, 1).T[:, None]
        )  # row-wise broadcasting is faster
        letterboxes = []
        for canvas, image in zip(pixels, prepared):
            size = self.fit(image.original, zoom)
            offset = ((height - size[0]) // 2, (width - size[1]) // 2) if self.centred else (0, 0)
            letterboxes.append(LetterboxTransform(image.original, size, *offset))
            canvas[:, *letterboxes[-1].window] = self._resize_tensor(
                image.uint8_pixels[None].permute(0, 3, 1, 2), size
            )[0]
        return Batch(pixels.div_(255), letterboxes)

    def _resize_tensor(self, uint8_pixels: Tensor, size: Size) -> Tensor:
        if uint8_pixels.shape[2:] == size:
            return uint8_pixels
        use_uint8 = (
            uint8_pixels.is_cpu and self.resizer != "torch"
        )  # several times faster, but supported only on the CPU
        values = uint8_pixels if use_uint8 else uint8_pixels.float()
        return functional.interpolate(values, size, mode="bilinear", antialias=self.resizer == "pillow")
