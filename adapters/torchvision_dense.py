"""torchvision's RetinaNet and FCOS.

They have an output for every label. Label 0 is either the background, which has no positive anchors, or a class.
"""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from operator import attrgetter
from typing import Any, Self

import torch
from torch import Tensor
from torch.nn import functional
from torchvision.models import detection, resnet18
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.models.detection.backbone_utils import BackboneWithFPN
from torchvision.ops import clip_boxes_to_image, sigmoid_focal_loss
from torchvision.ops.feature_pyramid_network import LastLevelP6P7

from sfodkit.adapter import Adapter, Facts, StockPipeline
from sfodkit.adapters._torchvision import rcnn_models
from sfodkit.adapters._torchvision.common import build_checkpoint, build_stock_pipeline, find_layers, get_default_names
from sfodkit.adapters._torchvision.transform import measure_transform
from sfodkit.adapters.backbones import create_timm_model
from sfodkit.adapters.checkpoints import Checkpoint
from sfodkit.adapters.parity import generate_image
from sfodkit.detector import hooks
from sfodkit.detector.folding import fold_batch_norms
from sfodkit.detector.heads import gather_matched_labels, keep_outputs
from sfodkit.errors import SfodkitError
from sfodkit.inputs import Batch, LetterboxTransform, PreparedImage
from sfodkit.nms import NmsRule
from sfodkit.runtime.precision import disable_autocast, get_fp32_grids
from sfodkit.structures import Boxes, Candidates, ClassTargets, Pixels, TrainingPass

LIGHT_ANCHOR_SIZES = tuple(tuple(round(size * 2 ** (step / 3)) for step in range(3)) for size in (16, 32, 64, 128, 256))
# The attributes that affect the model's behaviour and are not in its state dict.
SETTING_PATHS = (
    *(path for path in rcnn_models.SETTING_PATHS if path.startswith("transform.")),
    *("score_thresh", "nms_thresh", "detections_per_img", "anchor_generator.sizes", "anchor_generator.aspect_ratios"),
)


def _build_light_model(model_class: type, num_classes: int) -> Any:
    """Build a `model_class` with a ResNet-18 and a narrow FPN and head, like `frcnn-r18`."""
    width, return_layers = rcnn_models.LIGHT_WIDTHS.pyramid, {f"layer{level + 2}": str(level) for level in range(3)}
    backbone = BackboneWithFPN(resnet18(), return_layers, [128, 256, 512], width, LastLevelP6P7(width, width))
    anchors = (
        AnchorGenerator(LIGHT_ANCHOR_SIZES, (rcnn_models.ASPECT_RATIOS,) * 5)
        if model_class is detection.RetinaNet
        else None
    )
    return model_class(backbone, num_classes, min_size=640, max_size=640, anchor_generator=anchors)


BUILDERS: dict[str, Callable[..., Any]] = {
    "retinanet-r18": partial(_build_light_model, detection.RetinaNet),
    "retinanet-r50": partial(detection.retinanet_resnet50_fpn, weights_backbone=None),
    "retinanet-r50-v2": partial(detection.retinanet_resnet50_fpn_v2, weights_backbone=None),
    "fcos-r18": partial(_build_light_model, detection.FCOS),
    "fcos-r50": partial(detection.fcos_resnet50_fpn, weights_backbone=None),
}


class DenseAdapter(Adapter):
    model: Any
    first_label: int  # torchvision's label of the adapter's label 0: 1 if torchvision's label 0 is the background

    def __init__(self, model: Any) -> None:
        self.has_centreness = isinstance(model, detection.FCOS)
        input_rule, self.normalization = measure_transform(model.float())
        facts = Facts(
            arch=_infer_architecture(model.state_dict()),
            names=(),
            input=input_rule,
            nms=NmsRule(model.score_thresh, model.nms_thresh, model.detections_per_img),
            layers=find_layers(model),
            score_kind="centred-focal" if self.has_centreness else "focal",
            learning_rate=1e-4,
            training_rate=3e-4,
            soft_targets=True,
        )
        super().__init__(model, facts)
        self.is_first_label_known = self.output_count == 1  # otherwise it is an assumption until names are given
        self._set_first_label(0 if self.is_first_label_known or self._detects_label_zero() else 1)

    @property
    def output_count(self) -> int:
        return self.model.head.classification_head.num_classes

    def configure(
        self, names: Sequence[str] | None = None, imgsz: int | None = None, short_side: int | None = None
    ) -> Self:
        """Configure the adapter. The first `names` make label 0 a class if there is a name for every output."""
        if names is not None and not self.is_first_label_known:
            if self.output_count - len(names) not in (0, 1):
                raise SfodkitError(
                    f"{len(names)} names were given, expected {self.output_count - 1} if the model's label 0 is the "
                    f"background, or {self.output_count} if it is a class"
                )
            self._set_first_label(self.output_count - len(names))
            self.is_first_label_known = True
        return super().configure(names, imgsz, short_side)

    @classmethod
    def accepts(cls, model: Any) -> bool:
        return isinstance(model, detection.RetinaNet | detection.FCOS)

    def candidates(self, batch: Batch, proposals: Sequence[Tensor] | None = None) -> list[Candidates]:
        outputs, anchors, _ = self._compute_outputs(batch)
        coder, class_scores = self.model.box_coder, outputs["cls_logits"][..., self.first_label :].sigmoid()
        scores = (
            (class_scores * outputs["bbox_ctrness"].sigmoid()).clamp(min=1e-12).sqrt()
            if self.has_centreness
            else class_scores
        )
        boxes = map(coder.decode if self.has_centreness else coder.decode_single, outputs["bbox_regression"], anchors)
        clipped = (clip_boxes_to_image(xyxy, letterbox.resized) for xyxy, letterbox in zip(boxes, batch.letterboxes))
        return [
            Candidates(image_scores, xyxy[:, None], held=held)
            for image_scores, xyxy, held in zip(scores, clipped, class_scores)
        ]

    def forward(self, batch: Batch, targets: Sequence[Boxes]) -> TrainingPass:
        valid_targets, head, matches = [boxes[(boxes.sizes > 0).all(1)] for boxes in targets], self.model.head, []
        with self.capture([self.facts.layers.last]) as feature_maps:
            outputs, anchors, cell_counts = self._compute_outputs(batch)
        native_targets = [{"boxes": boxes.xyxy, "labels": boxes.labels + self.first_label} for boxes in valid_targets]
        compute_stock_loss = head.compute_loss

        def compute_confident_loss(*arguments: Any) -> Any:
            """Record the matches, and pass only high-confidence ones to the library's loss, which takes no weights."""
            matches.extend(arguments[-1])
            confident_masks = (
                functional.pad(boxes.scores, (0, 2)) >= self.facts.head_scale.high_confidence for boxes in valid_targets
            )
            # A match of -1 is background, and one of -2 is ignored.
            return compute_stock_loss(
                *arguments[:-1],
                [indices.where(mask[indices] | (indices < 0), -1) for indices, mask in zip(matches, confident_masks)],
            )

        with disable_autocast(self.device), hooks.replace_forwards({head: compute_confident_loss}, "compute_loss"):
            losses = self.model.compute_loss(native_targets, outputs, anchors, *[cell_counts] * self.has_centreness)
        labels, assigned = gather_matched_labels(matches, targets, len(self.names))
        foreground = labels < len(self.names)
        scores = foreground * functional.pad(Boxes.join(targets).scores, (0, 1))[assigned]
        logits, scale = outputs["cls_logits"][..., self.first_label :].flatten(0, 1), 1 / scores.sum().clamp(min=1)
        classes = ClassTargets(logits, labels, scale, foreground.float(), sigmoid_focal_loss, assigned)
        renamed_losses = {"class": losses.pop("classification"), "box": losses.pop("bbox_regression")}
        return TrainingPass(renamed_losses | losses, classes, feature_maps[self.facts.layers.last])

    @contextmanager
    def open_stock_pipeline(self) -> Iterator[StockPipeline]:
        """Disable NMS and equalise the per-level and per-image limits, so that torchvision returns the top scores."""
        limits = {"topk_candidates": 100, "detections_per_img": 100}
        with hooks.override_attributes(self.model, score_thresh=0.0, nms_thresh=2.0, **limits):
            yield build_stock_pipeline(self.model, len(self.names), self.first_label)

    def prune_head(self, labels: Sequence[int]) -> None:
        head = self.model.head.classification_head
        rows = [*range(self.first_label), *(label + self.first_label for label in labels)]
        keep_outputs(
            head.cls_logits, [anchor * head.num_classes + row for anchor in range(head.num_anchors) for row in rows]
        )
        head.num_classes, self.is_first_label_known = len(rows), True

    def class_biases(self) -> list[Tensor]:
        head = self.model.head.classification_head
        return [] if self.has_centreness else [head.cls_logits.bias.view(head.num_anchors, -1)[:, self.first_label :]]

    def fuse(self) -> None:
        fold_batch_norms(self.model)

    def checkpoint(self) -> dict[str, Any]:
        return build_checkpoint(self, SETTING_PATHS)

    def _set_first_label(self, first_label: int) -> None:
        self.first_label = first_label
        self.facts = replace(self.facts, names=get_default_names(self.output_count - first_label))

    @torch.no_grad()
    def _detects_label_zero(self) -> bool:
        size = self.facts.input.round_up(64)
        batch = Batch.from_uint8(torch.from_numpy(generate_image((size, size)))[None]).to(self.device)
        return self._has_confident_label_zero(self._compute_outputs(batch)[0]["cls_logits"])

    def _has_confident_label_zero(self, logits: Tensor) -> bool:
        """Return whether label 0 has a high score in `logits`. A background output never has one."""
        return bool(logits[..., 0].max().sigmoid() > self.facts.head_scale.high_confidence)

    def _predict_candidates(
        self, images: Sequence[Pixels | PreparedImage], zoom: float
    ) -> tuple[list[Candidates], list[LetterboxTransform]]:
        """Reject a model that detects label 0 while that label is assumed to be the background."""
        if self.is_first_label_known or self.first_label == 0:
            return super()._predict_candidates(images, zoom)

        def check_logits(logits: Tensor) -> None:
            if self._has_confident_label_zero(logits):
                raise SfodkitError(
                    f"this {self.facts.arch} model detects objects with label 0, so that label is a class and not "
                    f"the background; give all {self.output_count} class names with --names (names= in Python)"
                )

        with hooks.edit_output(self.model.head, lambda outputs: check_logits(outputs["cls_logits"])):
            return super()._predict_candidates(images, zoom)

    def _compute_outputs(self, batch: Batch) -> tuple[dict[str, Tensor], list[Tensor], list[int]]:
        """Return the head's outputs in fp32, each image's anchors, and the number of cells on each level."""
        images = self.normalization.normalize_batch(batch)
        features = self.model.backbone(images.tensors)
        levels = [features] if isinstance(features, Tensor) else list(features.values())
        outputs = {name: value.float() for name, value in self.model.head(levels).items()}
        anchors = self.model.anchor_generator(images, get_fp32_grids(levels))
        return outputs, anchors, [level.shape[2] * level.shape[3] for level in levels]


def create(arch: str, class_count: int, pretrained: bool) -> DenseAdapter:
    model = BUILDERS[arch](num_classes=class_count + 1)
    if pretrained:
        source = create_timm_model(f"resnet{18 if arch.endswith('r18') else 50}.a1_in1k")
        model.backbone.body.load_state_dict(source.state_dict(), strict=False)
    return DenseAdapter(model)


def load(checkpoint: Checkpoint, arch: str | None) -> DenseAdapter:
    # RetinaNet's COCO weights were saved before torchvision nested the convolutions of its heads.
    rename_key = partial(
        re.sub, r"_head\.conv\.(\d)\.(?=weight|bias)", lambda match: f"_head.conv.{int(match[1]) // 2}.0."
    )
    arch, state = arch or _infer_architecture(checkpoint.state), rcnn_models.rename_legacy_keys(checkpoint.state)
    if arch not in BUILDERS:
        raise rcnn_models.build_custom_backbone_error(checkpoint, "one-stage detector")
    checkpoint = replace(
        checkpoint, state=state if "fcos" in arch else {rename_key(name): tensor for name, tensor in state.items()}
    )
    anchor_count = checkpoint.get_row_count("head.regression_head.bbox_reg.bias") // 4
    logit_count = checkpoint.get_row_count("head.classification_head.cls_logits.bias")
    model = BUILDERS[arch](num_classes=logit_count // anchor_count)
    for path, value in checkpoint.header.get("settings", {}).get("attributes", {}).items():
        owner, _, name = path.rpartition(".")
        if path in SETTING_PATHS:
            setattr(attrgetter(owner)(model) if owner else model, name, value)
    model.anchor_generator = AnchorGenerator(model.anchor_generator.sizes, model.anchor_generator.aspect_ratios)
    return DenseAdapter(rcnn_models.load_weights(model, checkpoint, arch))


def _infer_architecture(state: Any) -> str:
    detector = "fcos" if "head.regression_head.bbox_ctrness.bias" in state else "retinanet"
    backbone = rcnn_models.match_signature(state, rcnn_models.RESNET_SIGNATURES)
    is_v2 = detector == "retinanet" and "head.regression_head.conv.0.1.weight" in state
    return arch if (arch := f"{detector}-{backbone}{'-v2' * is_v2}") in BUILDERS else f"{detector}-custom"
