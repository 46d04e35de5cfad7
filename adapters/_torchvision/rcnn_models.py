"""The named Faster R-CNN architectures, built from stock torchvision and timm parts."""

import re
from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from operator import attrgetter
from typing import Any

from torch import Tensor, nn
from torchvision import models
from torchvision.models import detection
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.models.detection.backbone_utils import BackboneWithFPN
from torchvision.models.detection.faster_rcnn import FasterRCNN, FastRCNNPredictor, TwoMLPHead
from torchvision.models.detection.rpn import RPNHead
from torchvision.ops import FeaturePyramidNetwork, FrozenBatchNorm2d, MultiScaleRoIAlign
from torchvision.ops.feature_pyramid_network import LastLevelMaxPool

from sfodkit.adapters._torchvision.transform import skip_resize
from sfodkit.adapters.backbones import create_timm_model
from sfodkit.adapters.checkpoints import Checkpoint
from sfodkit.errors import SfodkitError

ASPECT_RATIOS = (0.5, 1.0, 2.0)
# The attributes that affect a Faster R-CNN's behaviour and are not in its state dict.
SETTING_PATHS = (
    *(
        f"transform.{name}"
        for name in ("min_size", "max_size", "fixed_size", "image_mean", "image_std", "size_divisible")
    ),
    *(f"rpn.{name}" for name in ("_pre_nms_top_n", "_post_nms_top_n", "nms_thresh", "score_thresh")),
    *(f"rpn.anchor_generator.{name}" for name in ("sizes", "aspect_ratios")),
    *(f"roi_heads.{name}" for name in ("score_thresh", "nms_thresh", "detections_per_img", "box_coder.weights")),
    *(
        f"roi_heads.box_roi_pool.{name}"
        for name in ("featmap_names", "output_size", "sampling_ratio", "canonical_scale", "canonical_level")
    ),
    *(f"{part}.proposal_matcher.{name}_threshold" for part in ("rpn", "roi_heads") for name in ("high", "low")),
    *(
        f"{part}.fg_bg_sampler.{name}"
        for part in ("rpn", "roi_heads")
        for name in ("batch_size_per_image", "positive_fraction")
    ),
)


@dataclass(frozen=True)
class Widths:
    pyramid: int = 256
    head: int = 1024


STOCK_WIDTHS = Widths()
LIGHT_WIDTHS = Widths(pyramid=64, head=512)  # a stock pyramid and head cost three times a ResNet-18 itself


def _build_with_mlp_head(backbone: nn.Module, output_count: int, widths: Widths, **options: Any) -> FasterRCNN:
    head = TwoMLPHead(backbone.out_channels * 7 * 7, widths.head)  # type: ignore[operator]
    return FasterRCNN(backbone, box_head=head, box_predictor=FastRCNNPredictor(widths.head, output_count), **options)


def _build_resnet(depth: int, output_count: int, widths: Widths, pretrained: bool) -> FasterRCNN:
    body = models.get_model(f"resnet{depth}")
    if pretrained:
        body.load_state_dict(create_timm_model(f"resnet{depth}.a1_in1k").state_dict())
    channels = [body.fc.in_features // divisor for divisor in (8, 4, 2, 1)]
    backbone = BackboneWithFPN(body, {f"layer{index + 1}": str(index) for index in range(4)}, channels, widths.pyramid)
    light_options = {
        "min_size": 640,
        "max_size": 640,
        "rpn_anchor_generator": AnchorGenerator(((16,), (32,), (64,), (128,), (256,)), (ASPECT_RATIOS,) * 5),
        "rpn_pre_nms_top_n_train": 300,
        "rpn_post_nms_top_n_train": 300,
        "rpn_pre_nms_top_n_test": 300,
        "rpn_post_nms_top_n_test": 150,
        "box_batch_size_per_image": 64,
    }
    return _build_with_mlp_head(backbone, output_count, widths, **(light_options if widths == LIGHT_WIDTHS else {}))


def _build_resnet_c4(output_count: int, _: Widths, pretrained: bool) -> FasterRCNN:
    """Build a model without an FPN, with `layer4` as its box head. The stem, `layer1` and batch norms are frozen."""
    body = models.resnet50(norm_layer=FrozenBatchNorm2d)
    if pretrained:
        body.load_state_dict(create_timm_model("resnet50.a1_in1k").state_dict())
    backbone = nn.Sequential(OrderedDict(list(body.named_children())[:7]))
    backbone[:5].requires_grad_(False)
    backbone.out_channels = 1024  # type: ignore[assignment]
    return FasterRCNN(
        backbone,
        min_size=600,
        rpn_anchor_generator=AnchorGenerator(((128, 256, 512),), (ASPECT_RATIOS,)),
        rpn_pre_nms_top_n_train=12000,
        rpn_pre_nms_top_n_test=6000,
        rpn_post_nms_top_n_test=300,
        box_roi_pool=MultiScaleRoIAlign(["0"], 14, 2),
        box_head=nn.Sequential(body.layer4, nn.AdaptiveAvgPool2d(1), nn.Flatten()),
        box_predictor=FastRCNNPredictor(2048, output_count),
    )


def _build_vitdet(output_count: int, widths: Widths, pretrained: bool) -> FasterRCNN:
    from sfodkit.adapters._torchvision.vitdet import ViTDetBackbone  # timm takes a second to import

    return _build_with_mlp_head(
        ViTDetBackbone(widths.pyramid, pretrained), output_count, widths, min_size=1024, max_size=1024
    )


def _build_vgg(name: str, output_count: int, widths: Widths, pretrained: bool, stride: int = 16) -> FasterRCNN:
    layers = models.vgg.make_layers(models.vgg.cfgs["D"], batch_norm=name.endswith("_bn"))
    if pretrained:
        layers.load_state_dict(create_timm_model(f"{name}.tv_in1k").features.state_dict())
    else:
        for layer in layers:
            if isinstance(layer, nn.Conv2d):  # with the default, activations vanish over 13 plain layers
                nn.init.kaiming_normal_(layer.weight, mode="fan_out", nonlinearity="relu")
    backbone = layers[:-1] if stride == 16 else layers  # the last layer is a max pool
    backbone.out_channels = 512
    anchors = AnchorGenerator(((32, 64, 128, 256, 512),), (ASPECT_RATIOS,))
    pool = MultiScaleRoIAlign(["0"], 7, 2)
    return _build_with_mlp_head(backbone, output_count, widths, rpn_anchor_generator=anchors, box_roi_pool=pool)


class TimmPyramid(nn.Module):
    """A timm feature extractor under torchvision's feature pyramid."""

    def __init__(self, body: Any, out_channels: int) -> None:
        super().__init__()
        self.body = body
        self.fpn = FeaturePyramidNetwork(body.feature_info.channels(), out_channels, LastLevelMaxPool())
        self.out_channels = out_channels

    def forward(self, pixels: Tensor) -> dict[str, Tensor]:
        return self.fpn(OrderedDict((str(level), features) for level, features in enumerate(self.body(pixels))))


def _build_efficientnet(output_count: int, widths: Widths, pretrained: bool) -> FasterRCNN:
    body = create_timm_model("efficientnet_b0.ra_in1k", pretrained, features_only=True, out_indices=(1, 2, 3, 4))
    return _build_with_mlp_head(TimmPyramid(body, widths.pyramid), output_count, widths)


def _build_stock_model(
    builder: Callable[..., FasterRCNN], timm_name: str, output_count: int, _: Widths, pretrained: bool
) -> FasterRCNN:
    model = builder(weights=None, weights_backbone=None, num_classes=output_count)
    if pretrained:
        body = model.backbone.body
        timm_state = create_timm_model(timm_name).state_dict()
        # The two libraries name MobileNet's layers differently, but keep them in the same order.
        body.load_state_dict(dict(zip(body.state_dict(), timm_state.values())))
    return model


BUILDERS: dict[str, Callable[[int, Widths, bool], FasterRCNN]] = {
    "frcnn-r18": partial(_build_resnet, 18),
    "frcnn-r50": partial(_build_resnet, 50),
    "frcnn-r50-v2": partial(_build_stock_model, detection.fasterrcnn_resnet50_fpn_v2, "resnet50.a1_in1k"),
    "frcnn-vgg16": partial(_build_vgg, "vgg16"),
    "frcnn-vgg16-bn": partial(_build_vgg, "vgg16_bn"),
    "frcnn-vgg16-bn-s32": partial(_build_vgg, "vgg16_bn", stride=32),
    "frcnn-r50-c4": _build_resnet_c4,
    "frcnn-vitdet": _build_vitdet,
    "frcnn-effb0": _build_efficientnet,
    "frcnn-mobilenet": partial(
        _build_stock_model, detection.fasterrcnn_mobilenet_v3_large_fpn, "mobilenetv3_large_100.ra_in1k"
    ),
}
# A signature is the name of a weight that an architecture has, and of one that it lacks.
RESNET_SIGNATURES = {
    "r50": ("backbone.body.layer3.5.conv3.weight", "backbone.body.layer3.6.conv1.weight"),
    "r18": ("backbone.body.layer3.1.conv2.weight", "backbone.body.layer3.2.conv1.weight"),
}
_SIGNATURES = {
    "frcnn-r50-v2": ("roi_heads.box_head.5.weight", "backbone.body.layer3.6.conv1.weight"),
    "frcnn-r50": RESNET_SIGNATURES["r50"],
    "frcnn-r18": RESNET_SIGNATURES["r18"],
    "frcnn-vgg16-bn": ("backbone.41.running_mean", "backbone.43.weight"),
    "frcnn-vgg16": ("backbone.28.weight", "backbone.30.weight"),
    "frcnn-r50-c4": ("backbone.layer3.5.conv3.weight", "backbone.layer3.6.conv1.weight"),
    "frcnn-vitdet": ("backbone.body.stage4.2.attn.rel_pos_h", "backbone.body.stage4.3.attn.rel_pos_h"),
    "frcnn-effb0": ("backbone.body.blocks.6.0.conv_pwl.weight", "backbone.body.blocks.0.1.conv_dw.weight"),
    "frcnn-mobilenet": ("backbone.body.15.block.3.0.weight", "backbone.body.17.0.weight"),
}


def build_model(arch: str, class_count: int, pretrained: bool) -> FasterRCNN:
    return BUILDERS[arch](class_count + 1, LIGHT_WIDTHS if arch == "frcnn-r18" else STOCK_WIDTHS, pretrained)


def match_signature(state: Mapping[str, Tensor], signatures: Mapping[str, tuple[str, str]] = _SIGNATURES) -> str | None:
    """Return the first key of `signatures` whose signature `state` matches."""
    return next(
        (key for key, (present, absent) in signatures.items() if present in state and absent not in state), None
    )


def infer_architecture(model: FasterRCNN) -> str:
    """Return the architecture name of `model`. The two strides of VGG16-BN differ only in a final max pool."""
    arch = match_signature(model.state_dict()) or "frcnn-custom"
    ends_with_pool = arch == "frcnn-vgg16-bn" and isinstance(list(model.backbone.children())[-1], nn.MaxPool2d)
    return f"{arch}-s32" if ends_with_pool else arch


def build_custom_backbone_error(checkpoint: Checkpoint, detector_type: str) -> SfodkitError:
    return SfodkitError(
        f"{checkpoint.path} is a {detector_type} with a custom backbone; build the model in Python, load the "
        "weights into it and pass it to Adapter.wrap"
    )


def rename_legacy_keys(state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Convert the weight names of torchvision before 0.13, which its COCO weights still use, to the current ones."""
    renamed = {}
    for name, value in state.items():
        name = re.sub(r"(fpn\.(?:inner|layer)_blocks\.\d+)\.(weight|bias)$", r"\1.0.\2", name)
        renamed[re.sub(r"^rpn\.head\.conv\.(weight|bias)$", r"rpn.head.conv.0.0.\1", name)] = value
    return renamed


def get_settings(model: nn.Module, paths: Sequence[str] = SETTING_PATHS) -> dict[str, Any]:
    """Return what `restore_model` needs besides weights: the attributes at `paths`, norm settings and frozen names."""
    norms = {
        name: norm.eps for name, norm in model.named_modules() if isinstance(norm, nn.BatchNorm2d | FrozenBatchNorm2d)
    }
    return {
        "attributes": {path: attrgetter(path)(model) for path in paths},
        "norm_eps": norms,
        "frozen_norms": [name for name in norms if isinstance(model.get_submodule(name), FrozenBatchNorm2d)],
        "frozen_weights": [name for name, weight in model.named_parameters() if not weight.requires_grad],
    }


def restore_model(arch: str, checkpoint: Checkpoint) -> FasterRCNN:
    """Rebuild `arch` from `checkpoint`. Settings that a bare state dict lacks keep the architecture's defaults."""
    fpn_weight, head_bias = (
        checkpoint.state.get("backbone.fpn.layer_blocks.0.0.weight"),
        checkpoint.state.get("roi_heads.box_head.fc7.bias"),
    )
    widths = Widths(
        STOCK_WIDTHS.pyramid if fpn_weight is None else len(fpn_weight),
        STOCK_WIDTHS.head if head_bias is None else len(head_bias),
    )
    model = BUILDERS[arch](checkpoint.get_row_count("roi_heads.box_predictor.cls_score.bias"), widths, False)
    if settings := checkpoint.header.get("settings"):
        _set_attributes(model, settings["attributes"])
    return load_weights(model, checkpoint, arch)


def load_weights(model: Any, checkpoint: Checkpoint, arch: str) -> Any:
    """Load `checkpoint` into `model`, and freeze the layers that were frozen in the saved model."""
    settings = checkpoint.header.get("settings", {})
    # A frozen batch norm has no `num_batches_tracked`.
    frozen_norms = [
        name
        for name, module in model.named_modules()
        if type(module) is nn.BatchNorm2d and f"{name}.num_batches_tracked" not in checkpoint.state
    ]
    freeze_batch_norms(model, settings.get("frozen_norms", frozen_norms))
    checkpoint.load_into(model, arch)
    for name, eps in settings.get("norm_eps", {}).items():
        model.get_submodule(name).eps = eps
    for name in settings.get("frozen_weights", ()):
        model.get_parameter(name).requires_grad_(False)
    if settings.get("skip_resize"):
        model.transform.resize = skip_resize
    return model


def freeze_batch_norms(model: Any, names: list[str]) -> None:
    for name in names:
        norm = model.get_submodule(name)
        frozen = FrozenBatchNorm2d(len(norm.weight), norm.eps)
        frozen.load_state_dict(norm.state_dict())
        model.set_submodule(name, frozen)


def _set_attributes(model: FasterRCNN, values: Mapping[str, Any]) -> None:
    for path in SETTING_PATHS:
        owner, _, name = path.rpartition(".")
        setattr(attrgetter(owner)(model), name, values[path])
    rpn, heads = model.rpn, model.roi_heads
    rpn.anchor_generator = AnchorGenerator(rpn.anchor_generator.sizes, rpn.anchor_generator.aspect_ratios)
    anchors_per_location = rpn.anchor_generator.num_anchors_per_location()[0]
    rpn.head = RPNHead(model.backbone.out_channels, anchors_per_location, conv_depth=len(rpn.head.conv))
    if isinstance(heads.box_head, TwoMLPHead):
        height, width = heads.box_roi_pool.output_size
        heads.box_head = TwoMLPHead(model.backbone.out_channels * height * width, heads.box_head.fc7.out_features)
