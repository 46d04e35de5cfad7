"""Derive the preprocessing of a torchvision detector from its transform, which the user may have modified."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torchvision.models.detection.image_list import ImageList
from torchvision.models.detection.transform import GeneralizedRCNNTransform

from sfodkit.adapters.parity import report_stock_errors
from sfodkit.detector import hooks
from sfodkit.errors import SfodkitError
from sfodkit.inputs import NO_RESIZE, Batch, InputRule
from sfodkit.runtime.precision import disable_autocast
from sfodkit.runtime.transfers import normalise_pixels

TRANSFORM_NAME = "the transform (model.transform)"
PROBE_SIZES = [(16, 97), (11, 101)]  # of a black and a white image, with different aspect ratios


@dataclass(frozen=True)
class Normalization:
    mean: tuple[float, ...]
    std: tuple[float, ...]

    def normalize_batch(self, batch: Batch) -> ImageList:
        pixels = normalise_pixels(batch.pixels, self.mean, self.std)
        return ImageList(pixels, [letterbox.resized for letterbox in batch.letterboxes])


@torch.no_grad()
def measure_transform(model: Any) -> tuple[InputRule, Normalization]:
    """Run `model.transform` on a black and a white image, and return the resizing and normalisation that it applies.

    This covers any per-channel affine normalisation, and stock, fixed-size or no resizing. The parity check rejects
    a transform that does anything else.
    """
    transform, device = model.transform, next(model.parameters()).device
    if not isinstance(transform, GeneralizedRCNNTransform):
        raise SfodkitError(f"{TRANSFORM_NAME} is a {type(transform).__name__}, expected a GeneralizedRCNNTransform")
    probes = [torch.full((3, *size), float(value), device=device) for value, size in enumerate(PROBE_SIZES)]
    with hooks.use_eval_mode(transform), disable_autocast(device), report_stock_errors(TRANSFORM_NAME):
        images, _ = transform(probes, None)
        black, white = images.tensors[:, :, 0, 0].cpu().double()
    if len(black) != 3:
        raise SfodkitError(f"{TRANSFORM_NAME} returns {len(black)} channels, expected 3")
    std = 1 / (white - black)
    normalization = Normalization(
        _select_values(transform.image_mean, -black * std), _select_values(transform.image_std, std)
    )
    options: dict[str, Any] = {"stride": transform.size_divisible, "fill": normalization.mean, "resizer": "torch"}
    sizes: list[Any] = [tuple(size) for size in images.image_sizes]
    if sizes == PROBE_SIZES:
        return InputRule(NO_RESIZE, **options), normalization
    is_fixed_size = sizes[0] == sizes[1]
    bounds = sizes[0] if is_fixed_size else (transform.max_size,) * 2
    return InputRule(bounds, short_side=transform.min_size[-1], stretch=is_fixed_size, **options), normalization


def store_transform(rule: InputRule, normalization: Normalization, transform: Any) -> None:
    """Set the attributes of `transform` so that a stock one with the same attributes preprocesses like the adapter."""
    transform.image_mean, transform.image_std = list(normalization.mean), list(normalization.std)
    transform.fixed_size = rule.bounds[::-1] if rule.stretch else None
    if rule.resizes and not rule.stretch:
        transform.max_size = max(rule.bounds)
        transform.min_size = (rule.short_side or transform.max_size,)


def skip_resize(image: Tensor, target: Any = None) -> tuple[Tensor, Any]:
    """Replaces `transform.resize` in a model that was saved with the bounds `NO_RESIZE`."""
    return image, target


def _select_values(declared: Any, measured: Tensor) -> tuple[float, ...]:
    """Return the `declared` values, which have no rounding error, unless finite `measured` ones contradict them."""
    values = torch.as_tensor(() if declared is None else declared, dtype=torch.float64, device="cpu").flatten()
    if len(values) in (1, 3) and (not measured.isfinite().all() or torch.allclose(values, measured, 1e-4, 1e-6)):
        return tuple(values.expand(3).tolist())
    return tuple(measured.tolist())
