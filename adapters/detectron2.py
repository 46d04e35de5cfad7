"""Detectron2's R50-FPN Faster R-CNN, which ALDI++ also uses, implemented with torchvision's modules.

Apart from the weight names, no difference between the two libraries raises an error: the shapes match either way.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, replace
from typing import Any

import torch
from torch import Tensor, nn
from torchvision.models.detection import FasterRCNN
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.models.detection.image_list import ImageList
from torchvision.models.detection.rpn import RPNHead
from torchvision.ops import box_area, roi_align

from sfodkit.adapters._torchvision import rcnn_models
from sfodkit.adapters._torchvision.common import COCO_NAMES
from sfodkit.adapters._torchvision.detectron2_config import Conventions, find_conventions
from sfodkit.adapters.checkpoints import Checkpoint
from sfodkit.adapters.faster_rcnn import FasterRCNNAdapter
from sfodkit.errors import SfodkitError

ARCH = "detectron2-r50"
STRIDES = (4, 8, 16, 32, 64)
STEM = "backbone.body.conv1.weight"
PREDICTOR = "roi_heads.box_predictor"
UNUSED_PREFIXES = ("roi_heads.mask_head.", "proposal_generator.anchor_generator.", "pixel_mean", "pixel_std")
# Pairs of a torchvision weight name prefix (a regular expression) and its Detectron2 equivalent.
PREFIX_MAPPING = (
    (r"backbone\.body\.conv1", "backbone.bottom_up.stem.conv1"),
    (r"backbone\.body\.bn1", "backbone.bottom_up.stem.conv1.norm"),
    *((rf"backbone\.body\.layer{index}", f"backbone.bottom_up.res{index + 1}") for index in (1, 2, 3, 4)),
    (r"(.*)\.bn(\d)", r"\1.conv\2.norm"),
    (r"(.*)\.downsample\.0", r"\1.shortcut"),
    (r"(.*)\.downsample\.1", r"\1.shortcut.norm"),
    *((rf"backbone\.fpn\.inner_blocks\.{index}\.0", f"backbone.fpn_lateral{index + 2}") for index in range(4)),
    *((rf"backbone\.fpn\.layer_blocks\.{index}\.0", f"backbone.fpn_output{index + 2}") for index in range(4)),
    (r"rpn\.head\.conv\.0\.0", "proposal_generator.rpn_head.conv"),
    (r"rpn\.head\.cls_logits", "proposal_generator.rpn_head.objectness_logits"),
    (r"rpn\.head\.bbox_pred", "proposal_generator.rpn_head.anchor_deltas"),
    (r"roi_heads\.box_head\.fc6", "roi_heads.box_head.fc1"),
    (r"roi_heads\.box_head\.fc7", "roi_heads.box_head.fc2"),
)


class UnroundedAnchorGenerator(AnchorGenerator):
    """Detectron2's anchors. torchvision rounds their corners, and derives each stride from the padded image size."""

    def generate_anchors(self, scales: Sequence[int], aspect_ratios: Sequence[float], *_: Any, **__: Any) -> Tensor:
        half_sizes = (
            torch.tensor([[size / ratio**0.5, size * ratio**0.5] for size in scales for ratio in aspect_ratios]) / 2
        )
        return torch.cat([-half_sizes, half_sizes], dim=1)

    def forward(self, images: ImageList, features: list[Tensor]) -> list[Tensor]:
        self.cell_anchors = [anchors.to(features[0].device) for anchors in self.cell_anchors]  # type: ignore[has-type]
        anchors = torch.cat(
            self.grid_anchors([level.shape[-2:] for level in features], [(stride, stride) for stride in STRIDES])
        )
        return [anchors] * len(images.image_sizes)


class AlignedRoIPool(nn.Module):
    """RoIAlign with the half-pixel shift and adaptive sampling, which MultiScaleRoIAlign does not offer."""

    def forward(self, features: Mapping[str, Tensor], boxes: list[Tensor], _sizes: Any) -> Tensor:
        rois = torch.cat([nn.functional.pad(xyxy, (1, 0), value=image_index) for image_index, xyxy in enumerate(boxes)])
        levels = torch.log2(box_area(rois[:, 1:]).sqrt() / 224 + 1e-8).floor().clamp(-2, 1) + 2
        pooled = rois.new_zeros(len(rois), features["0"].shape[1], 7, 7)
        for level, stride in enumerate(STRIDES[:4]):
            is_on_level = levels == level
            pooled[is_on_level] = roi_align(features[str(level)], rois[is_on_level], 7, 1 / stride, 0, aligned=True)
        return pooled


class Detectron2Adapter(FasterRCNNAdapter):
    def __init__(self, model: FasterRCNN, conventions: Conventions) -> None:
        super().__init__(model, ARCH)
        self.conventions = conventions
        coco_names = tuple(name for name in COCO_NAMES if name != "N/A")
        self.facts = replace(
            self.facts,
            names=coco_names if len(self.names) == len(coco_names) else self.names,
            input=replace(self.facts.input, resizer="pillow", rounds_size=True),
        )

    @contextmanager
    def open_stock_pipeline(self) -> Iterator[None]:
        """Yield no reference: Detectron2 is not a dependency, and torchvision's transform resizes differently."""
        yield None

    def checkpoint(self) -> dict[str, Any]:
        rule = self.facts.input
        sizes = [rule.short_side or max(rule.bounds), max(rule.bounds)]
        header = {"sizes": sizes, "conventions": asdict(self.conventions)}
        return {"model": _convert_to_detectron2(self.model.state_dict(), self.conventions), "sfodkit": header}


def create(arch: str, class_count: int, pretrained: bool) -> Detectron2Adapter:
    if pretrained:
        raise SfodkitError(f"timm has no ImageNet weights for {ARCH}; train frcnn-r50, or start from --weights")
    return Detectron2Adapter(_build_model(class_count, Conventions()), Conventions())


def load(checkpoint: Checkpoint, arch: str | None) -> Detectron2Adapter:
    conventions, checkpoint = find_conventions(checkpoint), checkpoint.drop_prefixes(*UNUSED_PREFIXES)
    model = _build_model(checkpoint.get_row_count(f"{PREDICTOR}.cls_score.bias") - 1, conventions)
    checkpoint.check_shapes(_convert_to_detectron2(model.state_dict(), conventions), ARCH)
    state = {name: checkpoint.state[_to_detectron2_name(name)] for name in model.state_dict()}
    state[STEM] = conventions.swap_channels(state[STEM])
    for parameter in ("weight", "bias"):
        score_key, box_key = f"{PREDICTOR}.cls_score.{parameter}", f"{PREDICTOR}.bbox_pred.{parameter}"
        state[score_key] = state[score_key].roll(1, 0)
        state[box_key] = torch.cat([torch.zeros_like(state[box_key][:4]), state[box_key]])
    model.load_state_dict(state)
    return Detectron2Adapter(model, conventions)


def _build_model(class_count: int, conventions: Conventions) -> FasterRCNN:
    model = rcnn_models.build_model("frcnn-r50", class_count, pretrained=False)
    rcnn_models.freeze_batch_norms(
        model, [name for name, module in model.named_modules() if isinstance(module, nn.BatchNorm2d)]
    )
    body = model.backbone.body
    for stage in (body.layer2, body.layer3, body.layer4) if conventions.stride_in_1x1 else ():
        stage[0].conv1.stride, stage[0].conv2.stride = (2, 2), (1, 1)
    body.conv1.requires_grad_(False)
    body.layer1.requires_grad_(False)
    model.transform.min_size, model.transform.max_size = (conventions.sizes[0],), conventions.sizes[1]
    mean, std = (
        conventions.swap_channels(torch.tensor([values]).double() / 255)[0]
        for values in (conventions.mean, conventions.std)
    )
    model.transform.image_mean, model.transform.image_std = mean.tolist(), std.tolist()
    model.rpn.anchor_generator = UnroundedAnchorGenerator(conventions.anchor_sizes, conventions.anchor_ratios)
    model.rpn.head = RPNHead(model.backbone.out_channels, model.rpn.anchor_generator.num_anchors_per_location()[0])
    model.rpn._post_nms_top_n["training"] = 1000
    model.roi_heads.box_roi_pool = AlignedRoIPool()
    return model


def _convert_to_detectron2(state: Mapping[str, Tensor], conventions: Conventions) -> dict[str, Tensor]:
    """Convert a torchvision `state` to Detectron2's names, channel order and head (background last, without a box)."""
    converted = dict(state) | {STEM: conventions.swap_channels(state[STEM])}
    for parameter in ("weight", "bias"):
        score_key, box_key = f"{PREDICTOR}.cls_score.{parameter}", f"{PREDICTOR}.bbox_pred.{parameter}"
        converted[score_key], converted[box_key] = state[score_key].roll(-1, 0), state[box_key][4:].clone()
    return {_to_detectron2_name(name): value for name, value in converted.items()}


def _to_detectron2_name(name: str) -> str:
    for pattern, replacement in PREFIX_MAPPING:
        name = re.sub(rf"^{pattern}(?=\.)", replacement, name)
    return name
