"""torchvision's Faster R-CNN, with any backbone."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torchvision
from torch import Tensor
from torch.torch_version import TorchVersion
from torchvision.models.detection import FasterRCNN
from torchvision.models.detection.image_list import ImageList
from torchvision.models.detection.roi_heads import fastrcnn_loss
from torchvision.ops import clip_boxes_to_image

from sfodkit.adapter import Adapter, Facts, StockPipeline
from sfodkit.adapters._torchvision import rcnn_models
from sfodkit.adapters._torchvision.common import build_checkpoint, build_stock_pipeline, find_layers, get_default_names
from sfodkit.adapters._torchvision.roi_pooling import pool_regions
from sfodkit.adapters._torchvision.transform import measure_transform
from sfodkit.adapters.checkpoints import Checkpoint
from sfodkit.detector import hooks
from sfodkit.detector.folding import fold_batch_norms
from sfodkit.detector.heads import flatten_matched_indices, keep_outputs
from sfodkit.errors import SfodkitError
from sfodkit.inputs import Batch
from sfodkit.nms import NmsRule
from sfodkit.runtime.precision import get_fp32_grids
from sfodkit.structures import Boxes, Candidates, ClassTargets, Regions, TrainingPass

MIN_BOX_SIZE = 1e-2  # torchvision removes detections with a smaller width or height
# Without an FPN, CLEAN applies directly to the heads' input, and at full weight it collapses recall.
SINGLE_LEVEL_CLEAN_WEIGHT = 0.02
PARITY_PROPOSAL_COUNT = 4


class FasterRCNNAdapter(Adapter):
    model: Any

    def __init__(self, model: FasterRCNN, arch: str | None = None) -> None:
        heads = model.float().roi_heads
        if heads.has_mask() or heads.has_keypoint():
            raise SfodkitError("only detection models are supported, and this one has a mask or keypoint head")
        input_rule, self.normalization = measure_transform(model)
        facts = Facts(
            arch=arch or rcnn_models.infer_architecture(model),
            names=get_default_names(heads.box_predictor.cls_score.out_features - 1),
            input=input_rule,
            nms=NmsRule(heads.score_thresh, heads.nms_thresh, heads.detections_per_img),
            layers=find_layers(model),
            score_kind="softmax",
            learning_rate=1e-4,
            training_rate=5e-4,
            region_width=heads.box_predictor.cls_score.in_features,
            clean_gain=1.0 if len(model.rpn.anchor_generator.sizes) > 1 else SINGLE_LEVEL_CLEAN_WEIGHT,
            soft_targets=True,
        )
        super().__init__(model, facts)

    @classmethod
    def accepts(cls, model: Any) -> bool:
        return cls is FasterRCNNAdapter and isinstance(model, FasterRCNN)

    def candidates(self, batch: Batch, proposals: Sequence[Tensor] | None = None) -> list[Candidates]:
        images, features = self._extract_features(batch)
        regions = list(proposals) if proposals is not None else self._generate_proposals(images, features, None)[0]
        logits, deltas = self._predict_regions(images, features, regions)
        proposal_counts = [len(image_proposals) for image_proposals in regions]
        decoded = self.model.roi_heads.box_coder.decode(deltas, regions).reshape(*logits.shape, 4)
        candidates = []
        for scores, boxes, size, image_proposals in zip(
            logits.softmax(1).split(proposal_counts), decoded.split(proposal_counts), images.image_sizes, regions
        ):
            boxes = clip_boxes_to_image(boxes[:, 1:], size)
            is_valid = (boxes[..., 2:] - boxes[..., :2] >= MIN_BOX_SIZE).all(-1)
            candidates.append(Candidates(scores[:, 1:] * is_valid, boxes, image_proposals))
        return candidates

    def forward(self, batch: Batch, targets: Sequence[Boxes]) -> TrainingPass:
        if self.device.type == "mps" and TorchVersion(torchvision.__version__) < "0.29":  # vision issue 9510
            raise SfodkitError("RoIAlign has wrong gradients on MPS before torchvision 0.29; upgrade that package")
        valid_targets = [boxes[(boxes.sizes > 0).all(1)] for boxes in targets]  # zero-area boxes give a NaN loss
        native_targets = [{"boxes": boxes.xyxy, "labels": boxes.labels + 1} for boxes in valid_targets]
        with self.capture([self.facts.layers.last]) as feature_maps:
            images, features = self._extract_features(batch)
        proposals, rpn_losses = self._generate_proposals(images, features, native_targets)
        regions, matches, labels, box_targets = self.model.roi_heads.select_training_samples(proposals, native_targets)
        logits, deltas = self._predict_regions(images, features, regions)
        classification, box = fastrcnn_loss(logits, deltas, labels, box_targets)
        losses = {
            "class": classification,
            "box": box,
            "rpn_objectness": rpn_losses["loss_objectness"],
            "rpn_box": rpn_losses["loss_rpn_box_reg"],
        }
        assigned = flatten_matched_indices(matches, targets)
        # torchvision keeps the background first.
        classes = ClassTargets(
            logits.roll(-1, 1), (torch.cat(labels) - 1) % logits.shape[1], 1 / max(len(logits), 1), assigned=assigned
        )
        return TrainingPass(
            losses, classes, feature_maps[self.facts.layers.last], partial(self._extract_regions, images, features)
        )

    @contextmanager
    def open_stock_pipeline(self) -> Iterator[StockPipeline | None]:
        heads = self.model.roi_heads
        with (
            hooks.override_attributes(self.model.rpn, _post_nms_top_n={"testing": PARITY_PROPOSAL_COUNT}),
            hooks.override_attributes(heads, score_thresh=0.0),
            hooks.override_attributes(heads.box_roi_pool, scales=None, map_levels=None),  # cached at the first call
        ):
            yield build_stock_pipeline(self.model, len(self.names))

    def regions(self, batch: Batch) -> Regions:
        images, features = self._extract_features(batch)
        return self._extract_regions(images, features, self._generate_proposals(images, features, None)[0])

    def classify_regions(self, features: Tensor) -> Tensor:
        return self.model.roi_heads.box_predictor(features)[0].float().roll(-1, 1)

    def prune_head(self, labels: Sequence[int]) -> None:
        predictor, rows = self.model.roi_heads.box_predictor, [0, *(label + 1 for label in labels)]
        keep_outputs(predictor.cls_score, rows)
        keep_outputs(predictor.bbox_pred, [4 * row + coordinate for row in rows for coordinate in range(4)])

    def class_biases(self) -> list[Tensor]:
        return [self.model.roi_heads.box_predictor.cls_score.bias[1:]]

    def fuse(self) -> None:
        fold_batch_norms(self.model)

    def checkpoint(self) -> dict[str, Any]:
        return build_checkpoint(self, rcnn_models.SETTING_PATHS)

    def _extract_features(self, batch: Batch) -> tuple[ImageList, dict[str, Tensor]]:
        images = self.normalization.normalize_batch(batch)
        features = self.model.backbone(images.tensors)
        return images, {"0": features} if isinstance(features, Tensor) else features

    def _generate_proposals(
        self, images: ImageList, features: dict[str, Tensor], targets: Any
    ) -> tuple[list[Tensor], Any]:
        """Return the RPN's fp32 proposals and its losses.

        Anchors take the dtype of the feature maps, and proposals that of the RPN head's output, so both are cast.
        """
        rpn, grids = self.model.rpn, get_fp32_grids(features.values())
        with (
            rpn.anchor_generator.register_forward_pre_hook(lambda *_: (images, grids)),
            hooks.edit_output(
                rpn.head, lambda feature_maps: tuple([level.float() for level in output] for output in feature_maps)
            ),
        ):
            return rpn(images, features, targets)

    def _extract_regions(self, images: ImageList, features: dict[str, Tensor], proposals: Sequence[Tensor]) -> Regions:
        heads, (height, width) = self.model.roi_heads, images.tensors.shape[2:]
        return Regions(
            proposals, heads.box_head(pool_regions(heads.box_roi_pool, features, proposals, (height, width)))
        )

    def _predict_regions(
        self, images: ImageList, features: dict[str, Tensor], regions: list[Tensor]
    ) -> tuple[Tensor, Tensor]:
        logits, deltas = self.model.roi_heads.box_predictor(self._extract_regions(images, features, regions).features)
        return logits.float(), deltas.float()


def create(arch: str, class_count: int, pretrained: bool) -> FasterRCNNAdapter:
    return FasterRCNNAdapter(rcnn_models.build_model(arch, class_count, pretrained), arch)


def load(checkpoint: Checkpoint, arch: str | None) -> FasterRCNNAdapter:
    checkpoint = replace(checkpoint, state=rcnn_models.rename_legacy_keys(checkpoint.state))
    if checkpoint.has_prefix("roi_heads.mask_") or checkpoint.has_prefix("roi_heads.keypoint_"):
        raise SfodkitError(
            f"{checkpoint.path}: only detection models are supported, and this one has a mask or keypoint head"
        )
    header_arch = checkpoint.header.get("arch")
    arch = arch or (
        header_arch if header_arch in rcnn_models.BUILDERS else rcnn_models.match_signature(checkpoint.state)
    )
    if arch is None:
        raise rcnn_models.build_custom_backbone_error(checkpoint, "Faster R-CNN")
    return FasterRCNNAdapter(rcnn_models.restore_model(arch, checkpoint), arch)
