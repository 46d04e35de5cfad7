"""The floating-point dtype of each device, and autocast contexts."""

from collections.abc import Iterable

import torch


def has_native_bf16(device: torch.device) -> bool:
    """Return whether `device` supports bf16 in hardware. Emulated bf16 is several times slower than fp32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and any(torch.cpu.get_capabilities().get(flag) for flag in ("avx512_bf16", "amx_bf16"))


def resolve_dtype(device: torch.device, precision: str) -> torch.dtype:
    """Return the dtype for `precision`. "auto" is bf16 where it is native, else fp16 on CUDA, else fp32."""
    if precision == "auto":
        precision = "bf16" if has_native_bf16(device) else "fp16" if device.type == "cuda" else "fp32"
    return {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}[precision]


def autocast(device: torch.device, precision: str) -> torch.autocast:
    """Return the autocast context for forward passes at `precision`."""
    dtype = resolve_dtype(device, precision)
    return disable_autocast(device) if dtype == torch.float32 else torch.autocast(device.type, dtype)


def disable_autocast(device: torch.device) -> torch.autocast:
    """Return a context that disables autocast, for box arithmetic and losses: bf16 rounds 514 to 512."""
    return torch.autocast(device.type, enabled=False)


def get_fp32_grids(feature_maps: Iterable[torch.Tensor]) -> list[torch.Tensor]:
    """Return single-channel fp32 slices of `feature_maps` for anchor generators, which read only size and dtype."""
    return [feature_map[:1, :1].detach().float() for feature_map in feature_maps]
