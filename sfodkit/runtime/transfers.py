"""Host-to-device transfers without host synchronisation."""

from typing import Any

import torch
from torch import Tensor


def upload(tensor: Tensor, device: torch.device) -> Tensor:
    """Copy `tensor` to `device`, non-blocking only on CUDA: MPS may read a freed source (pytorch issue 139550)."""
    return tensor.to(device, non_blocking=device.type == "cuda")


def pin_memory(tensor: Tensor, device: torch.device) -> Tensor:
    """Return `tensor` in pinned memory if `device` is a CUDA device, so that its upload can overlap computation."""
    return tensor.pin_memory() if device.type == "cuda" else tensor


def upload_constant(values: Any, like: Tensor) -> Tensor:
    """Return `like.new_tensor(values)`, without its host synchronisation."""
    return upload(torch.tensor(values, dtype=like.dtype), like.device)


def normalise_pixels(pixels: Tensor, mean: Any, std: Any) -> Tensor:
    """Return `(pixels - mean) / std` per channel, for `pixels` of shape [B, 3, H, W]."""
    shift, scale = upload_constant([mean, std], pixels)[..., None, None]
    return (pixels - shift) / scale
