"""Default batch sizes on a GPU, estimated from its memory and the detector's activation sizes."""

from contextlib import ExitStack

import numpy as np
import torch
from torch import Tensor

from sfodkit.adapter import Adapter
from sfodkit.config import Settings, TrainerSettings
from sfodkit.detector import hooks
from sfodkit.inputs import DEFAULT_MAX_SIZE
from sfodkit.runtime import distributed
from sfodkit.runtime.device import get_device_memory

USABLE_MEMORY_FRACTION = 0.5  # the remainder is for weights, optimiser state and other processes
PEAK_ACTIVATION_FACTOR = 8  # peak memory of a forward pass without gradients, in units of its largest activation
CROP_AREA_FRACTION = 0.25  # the area of a default training crop, relative to the image
MAX_BATCH_SIZE = 32


def get_inference_batch_size(adapter: Adapter, settings: Settings, zoom: float = 1.0) -> int:
    """Return `settings.batch` if it is fixed, else the largest batch size that fits in memory at scale `zoom`."""
    if _is_batch_size_fixed(adapter, settings):
        return settings.batch
    return _compute_max_batch_size(adapter, PEAK_ACTIVATION_FACTOR * max(_measure_activation_bytes(adapter)) * zoom**2)


def fit_batch_size[SettingsType: TrainerSettings](adapter: Adapter, settings: SettingsType) -> SettingsType:
    """Return `settings` with a `batch` that fits in memory. `accumulate` keeps the effective batch size constant."""
    if _is_batch_size_fixed(adapter, settings):
        return settings
    area_fraction = 1 if adapter.facts.input.whole_canvas else CROP_AREA_FRACTION
    batch_size = _compute_max_batch_size(adapter, area_fraction * sum(_measure_activation_bytes(adapter)))
    overrides = {"batch": batch_size, "accumulate": settings.accumulate * settings.batch // batch_size}
    return settings.model_copy(update=overrides) if batch_size < settings.batch else settings


def _is_batch_size_fixed(adapter: Adapter, settings: Settings) -> bool:
    return bool({"batch", "accumulate"} & settings.model_fields_set) or adapter.device.type == "cpu"


def _compute_max_batch_size(adapter: Adapter, bytes_per_image: float) -> int:
    """Return the largest power of two that fits. The main process decides, so that all processes shard identically."""
    image_count = distributed.run_on_main_process(
        lambda: USABLE_MEMORY_FRACTION * get_device_memory(adapter.device) / bytes_per_image
    )
    return 2 ** int(np.log2(np.clip(image_count, 1, MAX_BATCH_SIZE)))


@torch.no_grad()
def _measure_activation_bytes(adapter: Adapter) -> list[int]:
    """Return the size in bytes of each leaf module's fp32 output, for one square image."""
    sizes: list[int] = []
    with hooks.use_eval_mode(adapter), ExitStack() as stack:
        for layer in adapter.modules():
            if not list(layer.children()):
                stack.enter_context(
                    hooks.edit_output(layer, lambda output: sizes.append(isinstance(output, Tensor) and output.nbytes))
                )
        image_size = 64 if adapter.facts.input.resizes else DEFAULT_MAX_SIZE
        adapter.candidates(adapter.preprocess([np.zeros((image_size, image_size, 3), np.uint8)]))
    return sizes
