"""The settings of a Detectron2 model that its weights do not store: strides, anchors and preprocessing."""

import ast
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from sfodkit.adapters.checkpoints import Checkpoint
from sfodkit.data.formats.parsing import locate_errors, parse_flag, read_yaml
from sfodkit.errors import SfodkitError

STEM = "backbone.bottom_up.stem.conv1"
LEVEL_COUNT = 5
ALDI_SIZES = (1024, 2048)
# A filter's output variance is about the sum of its squared weights times the input variance, which is near 1 for
# normalised pixels and in the thousands for pixels in 0..255.
MIN_UINT8_VARIANCE = 200
MAX_BASE_DEPTH = 8
# Settings that change the output but no shape, and for which only the default is supported.
REQUIRED_DEFAULTS = {
    "MODEL.ROI_BOX_HEAD.POOLER_TYPE": "ROIAlignV2",
    "MODEL.FPN.FUSE_TYPE": "sum",
    "MODEL.RESNETS.RES5_DILATION": "1",
}


@dataclass(frozen=True)
class Conventions:
    """Detectron2 settings that affect inference. The defaults are Detectron2's, for MSRA's ResNet."""

    stride_in_1x1: bool = True
    bgr: bool = True
    mean: tuple[float, ...] = (103.53, 116.28, 123.675)
    std: tuple[float, ...] = (1.0, 1.0, 1.0)
    sizes: tuple[int, ...] = (800, 1333)  # the shorter side, and the maximum of the longer side
    anchor_sizes: tuple[Any, ...] = ((32,), (64,), (128,), (256,), (512,))
    anchor_ratios: tuple[Any, ...] = ((0.5, 1.0, 2.0),) * LEVEL_COUNT

    def swap_channels(self, values: Tensor) -> Tensor:
        """Convert dimension 1 of `values` from the model's channel order to RGB, or back."""
        return values.flip(1) if self.bgr else values


def find_conventions(checkpoint: Checkpoint) -> Conventions:
    """Read the conventions from the header of `checkpoint` or from a config, or else verify that the defaults apply."""
    if checkpoint.header and not checkpoint.config:
        return Conventions(**checkpoint.header.get("conventions", {}) | {"sizes": tuple(checkpoint.header["sizes"])})
    sibling_path = checkpoint.path.with_name("config.yaml")  # where Detectron2 writes it
    if config := checkpoint.config or (sibling_path.is_file() and "MODEL" in read_yaml(sibling_path) and sibling_path):
        return _parse_conventions(config)
    if not _has_msra_statistics(checkpoint.state):
        raise SfodkitError(
            f"{checkpoint.path} is a Detectron2 model that was not trained with the default normalisation, so its "
            "strides and its channel order are unknown; pass its training config.yaml with --weights-config"
        )
    # Only ALDI stores EMA weights in a checkpoint.
    return replace(Conventions(), sizes=ALDI_SIZES) if checkpoint.container == "ema" else Conventions()


def _has_msra_statistics(state: Mapping[str, Tensor]) -> bool:
    defaults = Conventions()
    for name, values in (("pixel_mean", defaults.mean), ("pixel_std", defaults.std)):
        if name in state and not torch.allclose(state[name].flatten().float(), torch.tensor(values), atol=0.01):
            return False
    weight, variance = state.get(f"{STEM}.weight"), state.get(f"{STEM}.norm.running_var")
    if weight is None or variance is None or (variance - 1).abs().max() < 0.01:  # Caffe2 folds the statistics away
        return True
    return bool((variance / weight.float().square().sum((1, 2, 3))).median() > MIN_UINT8_VARIANCE)


def _parse_conventions(config_path: Path) -> Conventions:
    values, defaults = _read_config(config_path), Conventions()

    def parse_literal(name: str, default: Any) -> Any:
        return ast.literal_eval(str(values[name]).replace("'", "")) if name in values else default

    def parse_per_level(name: str, default: Any) -> tuple[Any, ...]:
        rows = [tuple(row) for row in parse_literal(f"MODEL.ANCHOR_GENERATOR.{name}", default)]
        return tuple(rows * LEVEL_COUNT if len(rows) == 1 else rows)

    with locate_errors(config_path):
        if not any(name.startswith("MODEL.") for name in values):
            raise ValueError("not a Detectron2 config: the key MODEL is missing")
        for name, default in REQUIRED_DEFAULTS.items():
            if values.get(name, default) != default:
                raise ValueError(f"{name} is {values[name]}, and only {default} is supported")
        if (channel_order := values.get("INPUT.FORMAT", "BGR")) not in ("BGR", "RGB"):
            raise ValueError(f"INPUT.FORMAT is {channel_order}, and only BGR and RGB are supported")
        try:
            return Conventions(
                parse_flag(values.get("MODEL.RESNETS.STRIDE_IN_1X1", "true")),
                channel_order == "BGR",
                tuple(parse_literal("MODEL.PIXEL_MEAN", defaults.mean)),
                tuple(parse_literal("MODEL.PIXEL_STD", defaults.std)),
                (
                    parse_literal("INPUT.MIN_SIZE_TEST", defaults.sizes[0]),
                    parse_literal("INPUT.MAX_SIZE_TEST", defaults.sizes[1]),
                ),
                parse_per_level("SIZES", defaults.anchor_sizes),
                parse_per_level("ASPECT_RATIOS", defaults.anchor_ratios),
            )
        except SyntaxError as error:
            raise ValueError(f"expected numbers, got {error.text}") from error


def _read_config(config_path: Path, depth: int = 0) -> dict[str, Any]:
    """Return the settings in `config_path` by dotted name, merged over those of its `_BASE_` files."""
    if not config_path.is_file() or depth > MAX_BASE_DEPTH:
        raise SfodkitError(
            f"config not found: {config_path}; Detectron2 writes a complete config.yaml next to its weights"
        )
    content = read_yaml(config_path)
    base = _read_config(config_path.parent / str(content["_BASE_"]), depth + 1) if "_BASE_" in content else {}
    return base | dict(_flatten_config(content))


def _flatten_config(content: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in content.items():
        yield from (
            _flatten_config(value, f"{prefix}{key}.") if isinstance(value, Mapping) else [(f"{prefix}{key}", value)]
        )
