"""Ultralytics YOLO: one or two heads, fused or unfused, for detection, segmentation or pose."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from types import SimpleNamespace
from typing import Any, Self

import torch
from torch import Tensor
from torch.nn import functional
from torchvision.ops import box_convert

from sfodkit.adapter import Adapter, Facts, Layers, StockPipeline
from sfodkit.adapters._ultralytics.common import (
    PREDICT_IOU,
    PREDICT_MAX_DET,
    build_adapter,
    build_checkpoint,
    convert_channels,
    find_stages,
    get_channel_count,
    get_class_names,
    get_network,
    get_train_args,
    loss,
    modules,
    run_stock_preprocessing,
    tal,
    tasks,
)
from sfodkit.adapters.checkpoints import Checkpoint
from sfodkit.adapters.parity import scatter_scores
from sfodkit.detector import hooks
from sfodkit.detector.heads import count_through_batch, keep_outputs
from sfodkit.errors import SfodkitError
from sfodkit.inputs import CPU, Batch, InputRule
from sfodkit.losses import binary_cross_entropy
from sfodkit.nms import NmsRule
from sfodkit.runtime.precision import disable_autocast, get_fp32_grids
from sfodkit.runtime.transfers import upload_constant
from sfodkit.structures import Boxes, Candidates, ClassTargets, TrainingPass

# The task and the architecture name suffix of each supported head.
HEADS = {
    **dict.fromkeys(("Detect", "v10Detect"), ("detect", "")),
    **dict.fromkeys(("Segment", "Segment26"), ("segment", "-seg")),
    **dict.fromkeys(("Pose", "Pose26"), ("pose", "-pose")),
}
UNSUPPORTED_HEADS = {
    "OBB": "its boxes are rotated, and sfodkit supports only axis-aligned boxes",
    "World": "its classes are text prompts; adapt a YOLO with fixed classes",
    "YOLOE": "its classes are prompts; adapt a YOLO with fixed classes",
}
# A backbone block that identifies each version. The first match applies.
VERSION_BY_BLOCK = {"A2C2f": "12", "C2PSA": "11", "PSA": "v10", "RepNCSPELAN4": "v9", "C2f": "v8", "C3": "v5"}
AUXILIARY_OUTPUTS = ("mask_coefficient", "kpts")
ONE_TO_ONE_ASSIGNER = {"tal_topk": 7, "tal_topk2": 1}  # Ultralytics' assigner options for the NMS-free head


class YoloAdapter(Adapter):
    model: Any

    def __init__(self, model: Any) -> None:
        head = model.model[-1]
        if (head_type := type(head).__name__) not in HEADS:
            reason = next(
                (explanation for keyword, explanation in UNSUPPORTED_HEADS.items() if keyword in head_type),
                "it predicts no boxes",
            )
            raise SfodkitError(f"a model with a {head_type} head cannot be adapted: {reason}")
        rule = InputRule(
            (0, 0), max(int(model.stride.max()), 32), fill=(114 / 255,) * 3, rounds_size=True, centred=True
        )
        nms = NmsRule(conf=0.25, iou=1.0 if head.cv2 is None else 0.7, limit=300, best_class_only=True)
        predict_limit = max(PREDICT_MAX_DET, get_train_args(model).get("max_det", 0))
        facts = Facts(
            arch=_infer_architecture(model),
            names=get_class_names(model),
            input=rule.with_imgsz(get_train_args(model)["imgsz"]),
            nms=nms,
            layers=_find_layers(model),
            score_kind="sigmoid",
            learning_rate=5e-4,
            training_rate=2e-3,
            cam_by_default=False,
            soft_targets=True,
            predict_nms=replace(nms, iou=1.0 if head.cv2 is None else PREDICT_IOU, limit=predict_limit),
        )
        super().__init__(model, facts)
        self.strides = head.stride.cpu()  # reading each from a GPU would synchronise
        self.channel_count = get_channel_count(model)

    @classmethod
    def accepts(cls, model: Any) -> bool:
        return (network := get_network(model)) is not None and not isinstance(network.model[-1], modules.RTDETRDecoder)

    @classmethod
    def from_model(cls, model: Any) -> Adapter:
        return build_adapter(cls, model)

    def candidates(self, batch: Batch, proposals: Sequence[Tensor] | None = None) -> list[Candidates]:
        """Return the candidates of Ultralytics' default prediction head. `held` has both heads' scores."""
        head, branches = self.model.model[-1], self._compute_head_outputs(batch)
        with disable_autocast(self.device):
            anchor_points, strides = tal.make_anchors(branches[0]["feats"], self.strides)
            boxes = tal.dist2bbox(head.dfl(branches[0]["boxes"]).transpose(1, 2), anchor_points, xywh=False) * strides
        all_scores, auxiliary = _concatenate_logits(branches).sigmoid(), _get_auxiliary_outputs(branches)
        return [
            Candidates(
                scores[: len(anchor_points)],
                xyxy[:, None],
                held=scores,
                side={name: auxiliary[name][index] for name in auxiliary},
            )
            for index, (scores, xyxy) in enumerate(zip(all_scores, boxes))
        ]

    def forward(self, batch: Batch, targets: Sequence[Boxes]) -> TrainingPass:
        with self.capture([self.facts.layers.last]) as feature_maps:
            branches = self._compute_head_outputs(batch)
        assigner_options = [{}, ONE_TO_ONE_ASSIGNER][-len(branches) :] if self._has_one_to_one else [{}]
        # The loss's shapes change with every batch, and MPS would compile and cache a graph for each.
        loss_device = CPU if self.device.type == "mps" else self.device
        targets = [boxes.to(loss_device) for boxes in targets]
        head_results = [
            self._compute_losses(outputs, batch, targets, options)
            for outputs, options in zip(branches, assigner_options)
        ]
        box, classification, distribution = sum(losses for losses, _ in head_results)  # type: ignore[misc]
        labels, assigned, quality, weights = (
            torch.cat(parts, 1) for parts in zip(*(matches for _, matches in head_results))
        )
        normaliser = (quality * weights)[:, : branches[0]["scores"].shape[2]].sum().clamp(min=1)
        classes = ClassTargets(
            logits=_concatenate_logits(branches).flatten(0, 1),
            labels=labels.flatten(),
            scale=get_train_args(self.model)["cls"] / normaliser,
            quality=quality.flatten(),
            binary_loss=binary_cross_entropy,
            assigned=assigned.flatten(),
        )
        losses = {"class": classification, "box": box, "dfl": distribution}
        return TrainingPass(
            losses, classes, feature_maps[self.facts.layers.last], side=_get_auxiliary_outputs(branches)
        )

    @contextmanager
    def open_stock_pipeline(self) -> Iterator[StockPipeline]:
        head, class_count = self.model.model[-1], len(self.names)

        def compute_scores(pixels: Tensor) -> Tensor:
            output = self.model(pixels)
            while not isinstance(output, Tensor):
                output = output[0]
            if head.end2end:
                return scatter_scores(output[0, :, 5], output[0, :, 4], class_count)
            return output[0, 4 : 4 + class_count].T

        preprocess = partial(run_stock_preprocessing, self.model, auto=True)
        anchor_cache = {"shape": None, "anchors": head.anchors, "strides": head.strides}
        with hooks.override_attributes(head, _end2end=False, export=False, agnostic_nms=False, **anchor_cache):
            yield StockPipeline("Ultralytics' letterboxing", self.model, preprocess, compute_scores, score_size=64)

    def unfreeze_if_frozen(self) -> Self:
        super().unfreeze_if_frozen()
        self.model.model[-1].dfl.requires_grad_(False)  # a constant that is stored as a weight
        return self

    def checkpoint(self) -> dict[str, Any]:
        return build_checkpoint(self, HEADS[type(self.model.model[-1]).__name__][0])

    def prune_head(self, labels: Sequence[int]) -> None:
        head = self.model.model[-1]
        semantic = getattr(getattr(head, "proto", None), "semseg", None)
        for layer in (*self._get_class_layers(), *(semantic[-1:] if semantic else ())):
            keep_outputs(layer, labels)
        if getattr(self.model, "class_weights", None) is not None:
            self.model.class_weights = self.model.class_weights[list(labels)]
        head.nc = self.model.nc = self.model.yaml["nc"] = len(labels)
        head.no = head.nc + 4 * head.reg_max
        self.model.names = dict(enumerate(self.names[label] for label in labels))

    def class_biases(self) -> list[Tensor]:
        return [layer.bias for layer in self._get_class_layers()]

    def fuse(self) -> None:
        self.model.model[-1]._end2end = False  # keeps the head that `candidates` reads
        self.model.fuse(verbose=False)

    def fuse_all_heads(self) -> None:
        with hooks.replace_forwards({self.model.model[-1]: lambda: None}, "fuse"):
            self.fuse()

    @property
    def _has_one_to_one(self) -> bool:
        return getattr(self.model.model[-1], "one2one_cv2", None) is not None

    def _get_class_layers(self) -> list[Any]:
        branches = (getattr(self.model.model[-1], name, None) or () for name in ("cv3", "one2one_cv3"))
        return [level[-1] for branch in branches for level in branch]

    def _compute_losses(
        self, outputs: Any, batch: Batch, targets: Sequence[Boxes], assigner_options: Any
    ) -> tuple[Tensor, list[Tensor]]:
        """Return one head's three losses, and each anchor's label, target index, quality and weight as [B, N]."""
        # The loss reads its gains and its device from a model. A proxy also keeps it out of the pickled model.
        loss_weights, class_weights = (
            SimpleNamespace(**get_train_args(self.model)),
            getattr(self.model, "class_weights", None),
        )
        head, all_targets, matches = self.model.model[-1], Boxes.join(targets), []
        loss_device = all_targets.xyxy.device
        head_proxy = SimpleNamespace(nc=head.nc, reg_max=head.reg_max, stride=self.strides)
        model_proxy = SimpleNamespace(
            args=loss_weights,
            model=[head_proxy],
            parameters=lambda: iter([all_targets.xyxy]),
            class_weights=class_weights,
        )
        criterion = loss.v8DetectionLoss(model_proxy, **assigner_options)
        outputs = {name: outputs[name].to(loss_device) for name in ("boxes", "scores")} | {
            "feats": [level.to(loss_device) for level in outputs["feats"]]
        }
        labels = {
            "batch_idx": torch.cat([torch.full_like(boxes.scores, index) for index, boxes in enumerate(targets)]),
            "cls": all_targets.labels,
            "bboxes": box_convert(all_targets.xyxy, "xyxy", "cxcywh")
            / upload_constant(batch.size[::-1] * 2, all_targets.xyxy),
        }

        def weight_by_scores(assignment: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
            """Multiply each anchor's target scores by its target's confidence, which also weights the box losses."""
            assigned, boxes, soft_scores, foreground, indices = assignment
            target_indices = count_through_batch(list(indices), targets).view(len(targets), -1)
            scores = functional.pad(all_targets.scores, (0, 1))[target_indices]  # the last image may have no targets
            anchor_labels = torch.where(foreground.bool(), assigned.long(), len(self.names))
            matches.extend([anchor_labels, target_indices, soft_scores.sum(2), scores])
            return assigned, boxes, soft_scores * scores[..., None], foreground, indices

        with disable_autocast(loss_device), hooks.edit_output(criterion.assigner, weight_by_scores):
            losses = criterion(outputs, labels)[0] / len(targets)
        return losses.to(self.device), [column.to(self.device) for column in matches]

    def _compute_head_outputs(self, batch: Batch) -> list[dict[str, Any]]:
        """Return each head's raw outputs, with boxes and scores in fp32. `head.forward` would decode them in bf16."""
        head = self.model.model[-1]

        def forward_branches(feature_maps: list[Tensor]) -> list[dict[str, Any]]:
            branches = [] if head.cv2 is None else [head.forward_head(feature_maps, **head.one2many)]
            if self._has_one_to_one:  # as in Ultralytics, it trains the backbone only if it is alone
                branches.append(
                    head.forward_head(
                        [level.detach() for level in feature_maps] if branches else feature_maps, **head.one2one
                    )
                )
            if hasattr(head, "proto"):
                branches[0]["proto"] = (
                    head.proto(feature_maps, False) if hasattr(head.proto, "semseg") else head.proto(feature_maps[0])
                )
            grids = get_fp32_grids(feature_maps)
            return [
                outputs | {"boxes": outputs["boxes"].float(), "scores": outputs["scores"].float(), "feats": grids}
                for outputs in branches
            ]

        was_training, head.training = head.training, False  # train mode adds outputs that only native losses use
        try:
            with hooks.replace_forwards({head: forward_branches}):
                return self.model(convert_channels(batch.pixels, self.channel_count))
        finally:
            head.training = was_training


def create(arch: str, class_count: int, pretrained: bool) -> YoloAdapter:
    """Create `arch` with random weights. `pretrained` is ignored, because timm has no weights for these backbones."""
    return YoloAdapter(tasks.DetectionModel(f"{arch}.yaml", nc=class_count, verbose=False))


def load(checkpoint: Checkpoint, arch: str | None) -> YoloAdapter:
    if arch is None:
        raise SfodkitError(f"{checkpoint.path} is a bare YOLO state dict; name its architecture with --arch")
    class_biases = [name for name in checkpoint.state if name.endswith(".cv3.0.2.bias")]
    class_count, stem = (
        checkpoint.get_row_count(max(class_biases, default="a head")),
        checkpoint.state.get("model.0.conv.weight"),
    )
    channel_count = 1 if stem is not None and stem.shape[1:2] == (1,) else 3
    model = tasks.DetectionModel(f"{arch}.yaml", ch=channel_count, nc=class_count, verbose=False)
    checkpoint.load_into(model, arch)
    model.names = {}
    return YoloAdapter(model)


def _find_layers(model: Any) -> Layers:
    head, head_name, depth = model.model[-1], f"model.{len(model.model) - 1}", len(model.yaml["backbone"])
    auxiliary_layers = tuple(
        f"{head_name}.{name}" for name, _ in head.named_children() if "cv4" in name or name == "proto"
    )
    neck = tuple(f"model.{index}" for index in head.f)
    if depth <= 6 or _has_torchvision_backbone(model):
        stages = find_stages(model)
        return Layers(stages[0], stages, stages[-1], neck, auxiliary_layers)
    last = f"model.{depth - 1}"
    return Layers("model.1", ("model.2", "model.4", "model.6", last), last, neck, auxiliary_layers)


def _has_torchvision_backbone(model: Any) -> bool:
    return any(isinstance(layer, modules.TorchVision) for layer in model.model)


def _concatenate_logits(branches: Sequence[dict[str, Any]]) -> Tensor:
    """Return the class logits [B, N, K] of `branches`, with the second head's anchors after the first's."""
    parts = [branch["scores"] for branch in branches]
    return (torch.cat(parts, dim=2) if len(parts) > 1 else parts[0]).transpose(1, 2)


def _get_auxiliary_outputs(branches: Sequence[dict[str, Any]]) -> dict[str, Tensor]:
    """Return each anchor's mask coefficients or keypoints as [B, N, D], and the mask prototypes."""
    first = branches[0]
    outputs = {
        name: torch.cat([branch[name] for branch in branches], 2).transpose(1, 2)
        for name in AUXILIARY_OUTPUTS
        if name in first
    }
    return outputs | {"proto": first["proto"]} if "proto" in first else outputs


def _infer_architecture(model: Any) -> str:
    """Infer the architecture name from the layers of `model`, since its YAML filename is arbitrary."""
    head, blocks = model.model[-1], {block for _, _, block, _ in model.yaml["backbone"]}
    suffix = HEADS[type(head).__name__][1]
    if _has_torchvision_backbone(model):
        return f"yolo-torchvision{suffix}"
    version = (
        "26" if head.reg_max == 1 else next((name for block, name in VERSION_BY_BLOCK.items() if block in blocks), "")
    )
    size = model.yaml.get("scale") or {16: "n", 32: "s", 48: "m", 64: "l", 80: "x", 96: "x"}.get(
        len(next(model.parameters())), ""
    )
    return f"yolo{version}{size * (version != 'v9')}{'u' * (version == 'v5')}{suffix}"
