"""effdet's EfficientDet."""

import copy
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any
from unittest import mock

import torch
from omegaconf import OmegaConf, read_write
from PIL import Image
from timm.data import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD
from torch import Tensor
from torch.nn import functional

from sfodkit.adapter import Adapter, Facts, StockPipeline, numbered_names
from sfodkit.adapters.backbones import get_efficientnet_layers, report_download_errors
from sfodkit.adapters.checkpoints import Checkpoint
from sfodkit.adapters.parity import scatter_scores
from sfodkit.detector.folding import fold_batch_norms
from sfodkit.detector.heads import keep_outputs
from sfodkit.errors import SfodkitError
from sfodkit.inputs import Batch, InputRule
from sfodkit.nms import NmsRule
from sfodkit.runtime.precision import disable_autocast
from sfodkit.runtime.transfers import normalise_pixels, upload_constant
from sfodkit.structures import Boxes, Candidates, ClassTargets, Pixels, Size, TrainingPass

# effdet applies `torch.jit.script` on import, and torch 2.16 has no such function. The decorated code is plain Python.
with mock.patch.object(torch.jit, "script", lambda definition: definition, create=True):
    from effdet import DetBenchPredict, DetBenchTrain, EfficientDet, get_efficientdet_config
    from effdet.anchors import AnchorLabeler, Anchors, decode_box_outputs
    from effdet.config.model_config import efficientdet_model_param_dict
    from effdet.data.transforms import transforms_coco_eval
    from effdet.efficientdet import Interpolate2d
    from effdet.loss import DetectionLoss, focal_loss_legacy, new_focal_loss

YXYX = [1, 0, 3, 2]
# The settings that affect an EfficientDet's behaviour and are not in its state dict.
CONFIG_KEYS = (
    "image_size",
    "num_classes",
    "num_scales",
    "aspect_ratios",
    "anchor_scale",
    "mean",
    "std",
    "pad_type",
    "act_type",
    "norm_kwargs",
    "max_det_per_image",
    "alpha",
    "gamma",
    "delta",
    "box_loss_weight",
    "label_smoothing",
    "legacy_focal",
)


class EfficientDetAdapter(Adapter):
    model: Any

    def __init__(self, model: EfficientDet) -> None:
        config = model.float().config
        if not hasattr(model.backbone, "conv_stem"):
            raise SfodkitError(f"only EfficientNet-like backbones are supported, not {config.backbone_name}")
        for module in model.modules():
            if isinstance(module, Interpolate2d):  # built for one input size; each upsamples by 2
                module.size, module.scale_factor = None, 2.0
        fill = tuple(round(255 * mean) / 255 for mean in _get_normalisation(config)[0])
        facts = Facts(
            arch=config.name.replace("efficientdet_", "effdet-").removeprefix("tf_"),
            names=numbered_names(config.num_classes),
            input=InputRule(tuple(config.image_size), 2**config.max_level, fill, "pillow", pad_to_bounds=True),
            nms=NmsRule(conf=0.05, iou=0.5, limit=config.max_det_per_image),
            layers=get_efficientnet_layers("backbone", model.backbone),
            score_kind="focal",
            learning_rate=2e-4,
            training_rate=2e-3,
            soft_targets=True,
        )
        super().__init__(model, facts)
        self._anchors: dict[tuple[Size, torch.device], Anchors] = {}

    @classmethod
    def accepts(cls, model: Any) -> bool:
        return isinstance(model, EfficientDet | DetBenchPredict | DetBenchTrain)

    @classmethod
    def from_model(cls, model: Any) -> Adapter:
        return cls(copy.deepcopy(model if isinstance(model, EfficientDet) else model.model))

    def candidates(self, batch: Batch, proposals: Sequence[Tensor] | None = None) -> list[Candidates]:
        class_maps, box_maps = self._compute_outputs(batch)
        anchors = self._get_anchors(batch.size).boxes
        scores, deltas = _flatten_levels(class_maps, len(self.names)).sigmoid(), _flatten_levels(box_maps, 4)
        boxes = (decode_box_outputs(image_deltas, anchors, output_xyxy=True) for image_deltas in deltas)
        # effdet clips to the image before NMS.
        limits = (upload_constant(letterbox.resized[::-1] * 2, anchors) for letterbox in batch.letterboxes)
        return [
            Candidates(image_scores, xyxy.clamp(min=0).minimum(limit)[:, None])
            for image_scores, xyxy, limit in zip(scores, boxes, limits)
        ]

    def forward(self, batch: Batch, targets: Sequence[Boxes]) -> TrainingPass:
        config, class_count = self.model.config, len(self.names)
        with self.capture([self.facts.layers.last]) as feature_maps:
            class_maps, box_maps = self._compute_outputs(batch)
        all_targets, target_counts = Boxes.join(targets), [len(boxes) for boxes in targets]
        # With 1-based target indices as classes, the labeller returns each anchor's target index. It ignores class -1.
        target_ids = torch.where(
            (all_targets.sizes > 0).all(1), torch.arange(len(all_targets), device=self.device) + 1.0, -1
        )
        with disable_autocast(self.device):
            assigned, box_targets, _ = AnchorLabeler(self._get_anchors(batch.size), class_count).batch_label_anchors(
                all_targets.xyxy[:, YXYX].split(target_counts), target_ids.split(target_counts)
            )
            class_targets = [functional.pad(all_targets.labels, (0, 1), value=-1)[level] for level in assigned]
            # Targets count by confidence, and only high-confidence ones have a box loss, which skips box targets of 0.
            scores = [functional.pad(all_targets.scores, (0, 1))[level] for level in assigned]
            is_confident = (
                (level >= self.facts.head_scale.high_confidence).repeat_interleave(4, -1) for level in scores
            )
            box_targets, positives = (
                list(map(torch.mul, box_targets, is_confident)),
                torch.stack([level.sum() for level in scores]),
            )
            _, classification, box = DetectionLoss(config)(class_maps, box_maps, class_targets, box_targets, positives)
        labels = torch.cat([level.flatten(1) for level in class_targets], dim=1).flatten()
        focal_loss = (
            focal_loss_legacy
            if config.legacy_focal
            else partial(new_focal_loss, label_smoothing=config.label_smoothing)
        )
        classes = ClassTargets(
            logits=_flatten_levels(class_maps, class_count).flatten(0, 1),
            labels=torch.where(labels < 0, class_count, labels),
            scale=1 / (positives.sum() + 1),
            quality=(labels >= 0).float(),
            binary_loss=partial(focal_loss, alpha=config.alpha, gamma=config.gamma, normalizer=1.0),
            assigned=torch.cat([level.flatten(1) for level in assigned], dim=1).flatten(),
        )
        losses = {"class": classification, "box": box * config.box_loss_weight}
        return TrainingPass(losses, classes, feature_maps[self.facts.layers.last])

    @contextmanager
    def open_stock_pipeline(self) -> Iterator[StockPipeline]:
        config, (mean, std) = self.model.config, _get_normalisation(self.model.config)

        def preprocess(image: Pixels) -> list[Tensor]:
            transform = transforms_coco_eval(tuple(config.image_size), use_prefetcher=True, mean=mean, std=std)
            pixels, _ = transform(Image.fromarray(image), {})
            return [normalise_pixels(torch.tensor(pixels)[None] / 255, mean, std)]  # as effdet's PrefetchLoader does

        def compute_scores(pixels: Tensor) -> Tensor:
            bench = DetBenchPredict(self.model).to(self.device)
            bench.max_detection_points = 10  # the default of 5000 can exceed the number of anchors
            detections = bench(pixels)[0]
            detections = detections[detections[:, 4] > 0]  # the other rows are padding
            return scatter_scores(detections[:, 5] - 1, detections[:, 4], len(self.names))

        yield StockPipeline("effdet's evaluation transform", self.model, preprocess, compute_scores)

    def prune_head(self, labels: Sequence[int]) -> None:
        layer, class_count = self._get_class_layer(), len(self.names)
        keep_outputs(
            layer, [offset + label for offset in range(0, layer.out_channels, class_count) for label in labels]
        )
        with read_write(self.model.config):
            self.model.config.num_classes = len(labels)

    def class_biases(self) -> list[Tensor]:
        return [self._get_class_layer().bias.view(-1, len(self.names))]

    def fuse(self) -> None:
        fold_batch_norms(self.model)

    def checkpoint(self) -> dict[str, Any]:
        config: Any = OmegaConf.to_container(self.model.config)
        settings = {name: config[name] for name in CONFIG_KEYS if name in config}
        settings["image_size"] = tuple(self.facts.input.bounds)
        return {"state_dict": self.model.state_dict(), "sfodkit": {"name": config["name"], "settings": settings}}

    def _get_class_layer(self) -> Any:
        last = self.model.class_net.predict
        return getattr(last, "conv_pw", None) or last.conv

    def _compute_outputs(self, batch: Batch) -> tuple[list[Tensor], list[Tensor]]:
        class_maps, box_maps = self.model(normalise_pixels(batch.pixels, *_get_normalisation(self.model.config)))
        return [level.float() for level in class_maps], [level.float() for level in box_maps]

    def _get_anchors(self, size: Size) -> Anchors:
        if (size, self.device) not in self._anchors:
            config = self.model.config
            anchor_options = (
                config.min_level,
                config.max_level,
                config.num_scales,
                config.aspect_ratios,
                config.anchor_scale,
            )
            self._anchors[size, self.device] = Anchors(*anchor_options, size).to(self.device)
        return self._anchors[size, self.device]


def create(arch: str, class_count: int, pretrained: bool) -> EfficientDetAdapter:
    config = _build_config(_to_effdet_name(arch), {"num_classes": class_count})
    with report_download_errors(config.backbone_name):
        return EfficientDetAdapter(EfficientDet(config, pretrained_backbone=pretrained))


def load(checkpoint: Checkpoint, arch: str | None) -> EfficientDetAdapter:
    settings = {name: value for name, value in checkpoint.header.get("settings", {}).items() if name in CONFIG_KEYS}
    anchor_count = checkpoint.get_row_count("box_net.predict.conv_pw.bias") // 4
    settings.setdefault("num_classes", checkpoint.get_row_count("class_net.predict.conv_pw.bias") // anchor_count)
    name = checkpoint.header.get("name") or _to_effdet_name(arch or "effdet-d0")
    # effdet's TensorFlow ports pad differently, and are identified by a bias that its other models lack.
    if not checkpoint.header and checkpoint.has_prefix("class_net.conv_rep.0.conv_pw.bias"):
        name = f"tf_{name}"
    model = EfficientDet(_build_config(name, settings), pretrained_backbone=False)
    checkpoint.load_into(model, name)
    return EfficientDetAdapter(model)


def _to_effdet_name(arch: str) -> str:
    return arch.replace("effdet-", "efficientdet_")


def _build_config(name: str, settings: dict[str, Any]) -> Any:
    if name not in efficientdet_model_param_dict:
        raise SfodkitError(f"effdet has no model named {name}; build it in Python and pass it to Adapter.wrap")
    config = get_efficientdet_config(name)
    config.update(settings)
    return config


def _get_normalisation(config: Any) -> tuple[tuple[float, ...], tuple[float, ...]]:
    return tuple(config.get("mean", IMAGENET_DEFAULT_MEAN)), tuple(config.get("std", IMAGENET_DEFAULT_STD))


def _flatten_levels(feature_maps: Sequence[Tensor], channel_count: int) -> Tensor:
    return torch.cat(
        [level.permute(0, 2, 3, 1).reshape(len(level), -1, channel_count) for level in feature_maps], dim=1
    )
