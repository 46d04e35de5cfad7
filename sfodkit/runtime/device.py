"""Device selection, device memory and out-of-memory errors."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

import cv2
import torch

from sfodkit.errors import SfodkitError


def select_device(name: str = "auto") -> torch.device:
    """Resolve `name` ("auto", "cpu", "mps", "cuda", "cuda:1" or a GPU index), and make that GPU the current one."""
    device = _parse_device(name)
    if device.type == "cuda":
        _check_kernels(device)
        if device.index is not None:  # otherwise torch seeds GPU 0, and queries it for bf16 support
            torch.cuda.set_device(device)
    return device


def _check_kernels(device: torch.device) -> None:
    major, minor = torch.cuda.get_device_capability(device)
    capabilities = [
        int(match[1]) for arch in torch.cuda.get_arch_list() if (match := re.match(r"(?:sm|compute)_(\d+)", arch))
    ]
    if capabilities and 10 * major + minor < min(capabilities):
        raise SfodkitError(
            f"this build of torch has no kernels for the {torch.cuda.get_device_name(device)} (sm_{major}{minor}); "
            "install torch 2.14 for CUDA 12.6 (the last release for GPUs before Turing) from the previous versions on "
            "pytorch.org, or use --device cpu"
        )


def _parse_device(name: str) -> torch.device:
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if name == "auto":
        return accelerator or torch.device("cpu")
    if "," in name:
        raise SfodkitError(f"device '{name}' lists several devices, which only adapt, train, val and probe support")
    try:
        device = torch.device(f"cuda:{name}" if name.isdigit() else name)
    except RuntimeError:
        raise SfodkitError(f"unknown device '{name}'; use auto, cpu, mps, cuda or a GPU index") from None
    if device.type == "cpu":
        return device
    if (
        accelerator is None
        or accelerator.type != device.type
        or (device.index or 0) >= torch.accelerator.device_count()
    ):
        raise SfodkitError(f"device '{name}' is not available on this machine")
    return device


def memory_format(device: torch.device) -> torch.memory_format:
    return torch.channels_last if device.type in ("cpu", "cuda") else torch.contiguous_format


def get_device_memory(device: torch.device) -> int:
    """Return the memory of `device` in bytes. For MPS, which has unified memory, it is the recommended maximum."""
    if device.type == "mps":
        return torch.mps.recommended_max_memory()
    return torch.get_device_module(device).get_device_properties(device).total_memory


def limit_inference_batch_size(device: torch.device, batch_size: int) -> int:
    """Return the inference batch size: at most 2 on a CPU, where larger batches only add cache misses."""
    return min(batch_size, 2) if device.type == "cpu" else batch_size


def is_out_of_memory(error: BaseException) -> bool:
    """Return whether `error` is an allocation failure. Torch's CPU and MPS backends raise a plain RuntimeError."""
    phrases = (
        "out of memory",
        "allocate memory",
        "not enough memory",
        "Insufficient memory",
        "bad_alloc",
        "ALLOC_FAILED",
    )
    has_phrase = isinstance(error, RuntimeError | cv2.error) and any(phrase in str(error) for phrase in phrases)
    return has_phrase or isinstance(error, MemoryError)


@contextmanager
def explain_out_of_memory() -> Iterator[None]:
    """Convert an out-of-memory error to a `SfodkitError` that names the options to reduce."""
    try:
        yield
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        raise SfodkitError(
            "out of memory; lower --batch (in training, increase --accumulate to match), --crop or --imgsz"
        ) from error
