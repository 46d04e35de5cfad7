"""Code shared by torchvision's detectors: checkpoints, the stock pipeline, backbone layers and COCO's class names."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torchvision.models.detection import FasterRCNN_ResNet50_FPN_Weights
from torchvision.models.detection.image_list import ImageList
from torchvision.transforms.functional import to_tensor

from sfodkit.adapter import Layers, StockPipeline, numbered_names
from sfodkit.adapters._torchvision.rcnn_models import get_settings
from sfodkit.adapters._torchvision.transform import TRANSFORM_NAME, store_transform
from sfodkit.adapters.backbones import get_efficientnet_layers
from sfodkit.adapters.parity import capture_inputs, scatter_scores
from sfodkit.detector import hooks
from sfodkit.errors import SfodkitError
from sfodkit.structures import Pixels

COCO_NAMES = tuple(FasterRCNN_ResNet50_FPN_Weights.COCO_V1.meta["categories"][1:])


def get_default_names(class_count: int) -> tuple[str, ...]:
    return COCO_NAMES if class_count == len(COCO_NAMES) else numbered_names(class_count)


def build_checkpoint(adapter: Any, setting_paths: Sequence[str]) -> dict[str, Any]:
    """Return the state dict of `adapter.model`, with the attributes at `setting_paths` and its preprocessing."""
    store_transform(adapter.facts.input, adapter.normalization, adapter.model.transform)
    settings = get_settings(adapter.model, setting_paths)
    if not adapter.facts.input.resizes:
        settings["skip_resize"] = True
    return {"model": adapter.model.state_dict(), "sfodkit": {"settings": settings}}


def build_stock_pipeline(model: Any, class_count: int, first_label: int = 1) -> StockPipeline:
    """Run `model` through its own `forward`. `first_label` is torchvision's label of the adapter's label 0."""

    def preprocess(image: Pixels) -> list[Tensor]:
        pixels = to_tensor(image).to(next(model.parameters()).device)
        return capture_inputs(model.backbone, lambda: model([pixels]))[:1]

    def compute_scores(pixels: Tensor) -> Tensor:
        images = ImageList(pixels, [(pixels.shape[2], pixels.shape[3])])
        with hooks.override_attributes(model.transform, forward=lambda *_, **__: (images, None)):
            output = model([torch.zeros_like(pixels[0])])
        (detections,) = output[1] if isinstance(output, tuple) else output  # a subclass may add its losses
        return scatter_scores(detections["labels"], detections["scores"], first_label + class_count)[:, first_label:]

    return StockPipeline(TRANSFORM_NAME, model.backbone, preprocess, compute_scores, score_size=64)


def find_layers(model: Any) -> Layers:
    """Return the last backbone block at each resolution. An unknown backbone is run once to find them."""
    prefix = "backbone.body" if hasattr(model.backbone, "body") else "backbone"
    body = model.get_submodule(prefix)
    if hasattr(body, "layer4"):  # the context-bias paper's res2.2, res3.3, res4.5 and res5.2 in a ResNet-50
        stages = tuple(
            f"{prefix}.layer{stage}.{len(body.get_submodule(f'layer{stage}')) - 1}" for stage in (1, 2, 3, 4)
        )
        return Layers(stages[0], stages, f"{prefix}.layer4")
    if hasattr(body, "patches"):  # ViTDet, whose stages all have one resolution
        stages = tuple(f"{prefix}.stage{stage}" for stage in (1, 2, 3, 4))
        return Layers(f"{prefix}.patches", stages, stages[-1])
    if hasattr(body, "conv_stem"):
        return get_efficientnet_layers(prefix, body)
    blocks = [f"{prefix}.{name}" for name, _ in body.named_children()] or [prefix]
    with hooks.use_eval_mode(model), hooks.capture_outputs(model, blocks) as outputs, torch.no_grad():
        model.backbone(next(model.parameters()).new_zeros(1, 3, 64, 64))
    if not (stages := hooks.select_stage_layers(outputs)):
        raise SfodkitError(f"found no feature map in the backbone, a {type(body).__name__}")
    return Layers(stages[0], stages, stages[-1])
