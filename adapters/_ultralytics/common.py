"""Code shared by Ultralytics' YOLO and RT-DETR: the library import, and reading and saving a network's settings."""

import copy
import math
import os
from collections.abc import Callable, Sequence
from typing import Any

import cv2
import torch
from torch import Tensor

from sfodkit.adapter import Adapter, numbered_names
from sfodkit.detector import hooks
from sfodkit.errors import SfodkitError
from sfodkit.runtime.transfers import upload_constant
from sfodkit.structures import Pixels

# Read once, on import. Without them Ultralytics looks up DNS names, sends usage events and runs pip.
os.environ.setdefault("YOLO_OFFLINE", "true")
os.environ.setdefault("YOLO_AUTOINSTALL", "false")

from ultralytics.data.augment import LetterBox
from ultralytics.engine.model import Model
from ultralytics.nn import modules, tasks
from ultralytics.nn.distill_model import DistillationModel
from ultralytics.utils import PREDICT_IOU, PREDICT_MAX_DET, loss, tal

# Re-exported so that no other module imports Ultralytics before the environment variables are set.
__all__ = ["PREDICT_IOU", "PREDICT_MAX_DET", "DistillationModel", "loss", "modules", "tal", "tasks"]

DEFAULT_IMGSZ = 640
DEFAULT_LOSS_WEIGHTS = {"box": 7.5, "cls": 0.5, "dfl": 1.5}  # Ultralytics' defaults
LUMA_WEIGHTS = (0.299, 0.587, 0.114)  # ITU-R BT.601, as in OpenCV's conversion to greyscale


def get_network(model: Any) -> Any:
    """Return the network of an Ultralytics `model` or wrapper, or None for any other object."""
    network = model.model if isinstance(model, Model) else model
    if isinstance(model, Model) and not isinstance(network, tasks.BaseModel):
        raise SfodkitError("an exported YOLO cannot be trained; use the .pt file it was exported from")
    if isinstance(network, DistillationModel):
        network = network.student_model
    return network if isinstance(network, tasks.BaseModel) else None


def copy_trainable_network(model: Any) -> Any:
    """Return a trainable fp32 copy of the network of `model`.

    Finished checkpoints are fp16 with every weight frozen. After `predict`, they also hold inference tensors.
    """
    if isinstance(model, DistillationModel):
        model = copy.deepcopy(model)
        model._remove_feature_hooks()
    network = copy.deepcopy(get_network(model))
    network.criterion = None
    network.float().requires_grad_(True)
    if (channel_count := get_channel_count(network)) not in (1, 3):
        raise SfodkitError(f"only RGB and greyscale models are supported, and this one takes {channel_count} channels")
    return network


def build_adapter(adapter_class: Callable[[Any], Adapter], model: Any) -> Adapter:
    """Wrap a trainable copy of `model`. A `YOLO` object keeps the header of the file that it was loaded from."""
    adapter = adapter_class(copy_trainable_network(model))
    adapter.training_record = get_training_record(getattr(model, "ckpt", None) or {})
    return adapter


def get_training_record(checkpoint: dict[str, Any]) -> str:
    return checkpoint.get("sfodkit", {}).get("training_record", "")


def get_channel_count(network: Any) -> int:
    return next(module.in_channels for module in network.modules() if isinstance(module, torch.nn.Conv2d))


@torch.no_grad()
def find_stages(network: Any) -> tuple[str, ...]:
    """Run `network` once, and return the name of the last backbone layer at each of the four coarsest resolutions."""
    layer_names: list[str] = []
    for index, layer in enumerate(network.model[: len(network.yaml["backbone"])]):
        if isinstance(layer, modules.TorchVision):
            layer_names.extend(f"model.{index}.m.{name}" for name, _ in layer.m.named_children())
        elif not isinstance(layer, modules.Index):
            layer_names.append(f"model.{index}")
    with hooks.use_eval_mode(network), hooks.capture_outputs(network, layer_names) as feature_maps:
        network.predict(next(network.parameters()).new_zeros(1, get_channel_count(network), 128, 128))
    return hooks.select_stage_layers(feature_maps)


def convert_channels(pixels: Tensor, channel_count: int) -> Tensor:
    """Convert RGB `pixels` [B, 3, H, W] to greyscale if `channel_count` is 1."""
    if channel_count == 3:
        return pixels
    return (pixels * upload_constant(LUMA_WEIGHTS, pixels)[:, None, None]).sum(1, keepdim=True)


def run_stock_preprocessing(network: Any, image: Pixels, **letterbox_options: bool) -> list[Tensor]:
    """Return the input that Ultralytics' predictor computes. Creating a predictor would change thread counts."""
    stride = max(int(getattr(network, "stride", torch.ones(1)).max()), 32)
    size = math.ceil(get_train_args(network)["imgsz"] / stride) * stride
    if get_channel_count(network) == 1:
        image = cv2.cvtColor(image, cv2.COLOR_RGB2GRAY)[..., None]
    resized = LetterBox(size, stride=stride, **letterbox_options)(image=image)
    return [torch.from_numpy(resized).permute(2, 0, 1)[None] / 255]


def get_train_args(model: Any) -> dict[str, Any]:
    """Return the input size, the loss weights and any `max_det` that `model` was trained with."""
    train_args = getattr(model, "args", None) or {}
    train_args = train_args if isinstance(train_args, dict) else vars(train_args)
    imgsz = train_args.get("imgsz") or DEFAULT_IMGSZ
    loss_weights = {name: float(train_args.get(name, default)) for name, default in DEFAULT_LOSS_WEIGHTS.items()}
    max_detections = {"max_det": train_args["max_det"]} if train_args.get("max_det") else {}
    return loss_weights | max_detections | {"imgsz": max(imgsz) if isinstance(imgsz, Sequence) else imgsz}


def get_class_names(model: Any) -> tuple[str, ...]:
    """Return the class names of `model`, whose `names` is a list or a dict with int or str keys."""
    stored_names = getattr(model, "names", None) or {}
    names = {
        int(key): str(name)
        for key, name in (stored_names.items() if isinstance(stored_names, dict) else enumerate(stored_names))
    }
    return tuple(names.get(index, placeholder) for index, placeholder in enumerate(numbered_names(model.model[-1].nc)))


def build_checkpoint(adapter: Adapter, task: str) -> dict[str, Any]:
    model: Any = adapter.model
    train_args = get_train_args(model) | {"task": task, "imgsz": max(adapter.facts.input.bounds)}
    model.names, model.args, model.criterion = dict(enumerate(adapter.names)), train_args, None
    return {"model": model, "train_args": train_args}
