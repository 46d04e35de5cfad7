"""Convert between a Hugging Face image processor and an `InputRule`."""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import torch
from PIL import Image
from torchvision.transforms.v2.functional import resize
from transformers.image_transforms import get_size_with_aspect_ratio
from transformers.image_utils import (
    get_image_size_for_max_height_width,
    pil_torch_interpolation_mapping,
    torch_pil_interpolation_mapping,
)

from sfodkit.detector.pretrained import UNMASKED_MODEL_TYPES
from sfodkit.errors import SfodkitError
from sfodkit.inputs import NO_RESIZE, InputRule
from sfodkit.runtime.logging import log
from sfodkit.structures import Pixels, Size


@dataclass(frozen=True)
class ProcessorRule(InputRule):
    """The resizing, normalisation and padding of a DETR-family image processor.

    `fill` is also the normalisation mean, because the processor pads with zeros after it normalises.
    """

    std: tuple[float, ...] = (1.0, 1.0, 1.0)  # for pixels in 0..1
    uses_max_size: bool = False  # max_height and max_width, which round differently from shortest_edge and longest_edge
    pad_size: Size | None = None
    resample: Image.Resampling = Image.Resampling.BILINEAR
    backend: str = "torchvision"  # or "pil"
    min_stride: int = 1  # of the feature pyramid; see `align_length`

    def with_imgsz(self, imgsz: int) -> Self:
        rule = super().with_imgsz(self.round_up(imgsz) if self.pad_size else imgsz)
        return replace(rule, pad_size=self.pad_size and rule.bounds)

    def with_short_side(self, short_side: int) -> Self:
        return replace(super().with_short_side(short_side), uses_max_size=False, pad_size=None)

    def fit(self, size: Size, zoom: float = 1.0) -> Size:
        if self.stretch:
            return self.bounds if zoom == 1 else super().fit(size, zoom)
        if self.uses_max_size:
            size = get_image_size_for_max_height_width(size, *self.bounds)
        elif self.resizes:
            size = get_size_with_aspect_ratio(size, self.short_side or self.bounds[0], self.bounds[0])
        return max(round(size[0] * zoom), 1), max(round(size[1] * zoom), 1)

    def get_canvas_size(self, size: Size, zoom: float = 1.0) -> Size:
        lengths = zip(self.fit(size, zoom), self.pad_size or (0, 0))
        height, width = (self.align_length(max(length, round(padded * zoom))) for length, padded in lengths)
        return height, width

    def align_length(self, length: int) -> int:
        """Round `length` up to a multiple of `stride`, unless both give feature maps of the same sizes."""
        return length if self.round_up(length) - length < self.min_stride else self.round_up(length)

    def resize_image(self, image: Pixels, size: Size) -> Pixels:
        if self.backend == "pil":
            return np.array(Image.fromarray(image).resize(size[::-1], self.resample))
        channels_first = torch.from_numpy(np.require(image, requirements=("C", "W"))).permute(2, 0, 1)
        resized = resize(channels_first, list(size), pil_torch_interpolation_mapping[self.resample], antialias=True)
        return resized.permute(1, 2, 0).numpy()

    def get_size_settings(self) -> dict[str, Any]:
        """Return the processor settings that reproduce this rule's resizing and padding."""
        settings: dict[str, Any] = {"do_resize": self.resizes, "pad_size": None}
        if self.pad_size:
            settings |= {"do_pad": True, "pad_size": dict(zip(("height", "width"), self.pad_size))}
        if self.stretch:
            settings["size"] = dict(zip(("height", "width"), self.bounds))
        elif self.uses_max_size:
            settings["size"] = dict(zip(("max_height", "max_width"), self.bounds))
        elif self.resizes:
            settings["size"] = {"shortest_edge": self.short_side or self.bounds[0], "longest_edge": self.bounds[0]}
        return settings


def read_input_rule(processor: Any, config: Any) -> ProcessorRule:
    """Return the rule of `processor` for a model with `config`."""
    scale = 255 * processor.rescale_factor if processor.do_rescale else 255
    mean, std = (processor.image_mean, processor.image_std) if processor.do_normalize else (0.0, 1.0)
    is_unmasked = config.model_type in UNMASKED_MODEL_TYPES
    strides = config.feat_strides if is_unmasked else [1]  # their feature pyramid upsamples by exactly 2
    padding = dict(processor.pad_size or {}) if processor.do_pad else {}
    resample = torch_pil_interpolation_mapping.get(processor.resample, processor.resample)
    rule = ProcessorRule(
        **_read_size(processor),
        stride=max(strides),
        min_stride=min(strides),
        fill=tuple((np.broadcast_to(mean, 3) / scale).tolist()),
        std=tuple((np.broadcast_to(std, 3) / scale).tolist()),
        resizer="pillow",
        resample=Image.Resampling.BILINEAR if resample is None else Image.Resampling(resample),
        backend=processor.backend,
        pad_size=(padding["height"], padding["width"]) if padding else None,
    )
    if rule.pad_size:  # an unmasked model sees the padding, so its training canvases need some too
        return replace(rule, pad_to_bounds=is_unmasked and rule.resizes and not rule.stretch)
    if rule.stretch and (canvas := rule.get_canvas_size(rule.bounds)) != rule.bounds:
        log.warning(f"A {config.model_type} model cannot run at the processor's size {rule.bounds}; using {canvas}")
        return replace(rule, bounds=canvas)
    return rule


def _read_size(processor: Any) -> dict[str, Any]:
    """Return the `ProcessorRule` fields for `do_resize` and `size`. The keys have the processor's precedence."""
    if not processor.do_resize:
        return {"bounds": NO_RESIZE}
    size = dict(processor.size)
    if (shortest := size.get("shortest_edge")) and (longest := size.get("longest_edge")):
        return {"bounds": (longest, longest), "short_side": shortest if shortest < longest else None}
    if size.get("max_height") and size.get("max_width"):
        return {"bounds": (size["max_height"], size["max_width"]), "uses_max_size": True}
    if size.get("height") and size.get("width"):
        return {"bounds": (size["height"], size["width"]), "stretch": True, "stretch_always": True}
    raise SfodkitError(
        f"the image processor has size {size}; expected shortest_edge and longest_edge, max_height and max_width, "
        "or height and width"
    )
