"""The base class of DETR-style detectors: a fixed number of queries, one-to-one matching and no NMS."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from scipy.optimize import linear_sum_assignment
from torch import Tensor, nn
from torch.nn import functional
from torchvision.ops import box_convert, generalized_box_iou

from sfodkit.adapter import Adapter, Facts
from sfodkit.detector.heads import gather_matched_labels, keep_outputs
from sfodkit.inputs import Batch
from sfodkit.runtime.transfers import upload, upload_constant
from sfodkit.structures import Boxes, Candidates, ClassTargets, Size, TrainingPass

DISTILLED_SCORES_PER_CLASS = 3
CLASS_COST, L1_COST, GIOU_COST = 2.0, 5.0, 2.0


class QueryAdapter(Adapter):
    """An adapter for a model whose boxes are cxcywh, normalised by the sizes from `get_box_frames`."""

    model: Any

    def __init__(self, model: nn.Module, facts: Facts) -> None:
        super().__init__(model, replace(facts, soft_targets=True, input=replace(facts.input, whole_canvas=True)))

    @abstractmethod
    def predict_queries(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """Return the logits [B, Q, K], with the background last if there is one, and the boxes [B, Q, 4]."""

    @abstractmethod
    def compute_native_loss(self, batch: Batch, targets: Sequence[Boxes]) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Return the last decoder layer's logits, boxes and class loss, and the library's total loss."""

    @abstractmethod
    def get_class_layers(self) -> list[nn.Module]:
        """Return each linear layer and embedding that has a row for every class."""

    def get_box_frames(self, batch: Batch) -> list[Size]:
        """Return the height and width by which each image's boxes are normalised: by default, its unpadded size."""
        return [letterbox.resized for letterbox in batch.letterboxes]

    def candidates(self, batch: Batch, proposals: Sequence[Tensor] | None = None) -> list[Candidates]:
        """Return one candidate per query. If queries are selected per image, `held` has each class's top scores."""
        logits, boxes = self.predict_queries(batch)
        candidates = []
        for scores, normalised, frame in zip(self._compute_scores(logits), boxes, self.get_box_frames(batch)):
            xyxy = box_convert(normalised, "cxcywh", "xyxy") * upload_constant(frame[::-1] * 2, normalised)
            held = scores.topk(DISTILLED_SCORES_PER_CLASS, dim=0).values if self.facts.untraceable else None
            candidates.append(Candidates(scores, xyxy[:, None], held=held))
        return candidates

    def forward(self, batch: Batch, targets: Sequence[Boxes]) -> TrainingPass:
        """Pass only high-confidence `targets` to the library's losses, which take no weights. `classes` has all."""
        class_count, normalised_targets = len(self.names), []
        for image_targets, frame in zip(targets, self.get_box_frames(batch)):
            valid = image_targets[(image_targets.sizes > 0).all(1)]
            normalised = box_convert(valid.xyxy, "xyxy", "cxcywh") / upload_constant(frame[::-1] * 2, batch.pixels)
            normalised_targets.append(Boxes(normalised, valid.labels, valid.scores))
        confident_targets = [
            boxes[boxes.scores >= self.facts.head_scale.high_confidence] for boxes in normalised_targets
        ]
        with self.capture([self.facts.layers.last]) as feature_maps:
            logits, boxes, classification, total_loss = self.compute_native_loss(batch, confident_targets)
        matches = [_match_queries(*image) for image in zip(self._compute_scores(logits), boxes, normalised_targets)]
        labels, assigned = gather_matched_labels(matches, targets, class_count)
        target_count = max(sum(map(len, normalised_targets)), 1)
        quality, scale = (
            (None, 1 / len(labels)) if self._uses_softmax else ((labels < class_count).float(), 1 / target_count)
        )
        classes = ClassTargets(logits.flatten(0, 1), labels, scale, quality, assigned=assigned)
        losses = {"class": classification, "box_and_auxiliary": total_loss - classification}
        return TrainingPass(losses, classes, feature_maps[self.facts.layers.last])

    def prune_head(self, labels: Sequence[int]) -> None:
        class_count = len(self.names)
        for layer in dict.fromkeys(self.get_class_layers()):
            keep_outputs(layer, [*labels, *range(class_count, len(layer.weight))])  # type: ignore[arg-type]

    def class_biases(self) -> list[Tensor]:
        linear = (layer for layer in self.get_class_layers() if isinstance(layer, nn.Linear))
        return [bias[: len(self.names)] for bias in dict.fromkeys(layer.bias for layer in linear)]

    @property
    def _uses_softmax(self) -> bool:
        return "softmax" in self.facts.score_kind

    def _compute_scores(self, logits: Tensor) -> Tensor:
        return functional.softmax(logits, -1)[..., :-1] if self._uses_softmax else logits.sigmoid()


@torch.no_grad()
def _match_queries(scores: Tensor, boxes: Tensor, targets: Boxes) -> Tensor:
    """Return each query's index into `targets`, or -1. The libraries do not expose their Hungarian matching."""
    gious = generalized_box_iou(*(box_convert(cxcywh, "cxcywh", "xyxy") for cxcywh in (boxes, targets.xyxy)))
    distances = (boxes[:, None] - targets.xyxy).abs().sum(2)
    costs = L1_COST * distances - CLASS_COST * scores[:, targets.labels] - GIOU_COST * gious
    rows, columns = linear_sum_assignment((costs * targets.scores).nan_to_num().cpu())  # weighted by target confidence
    matches = torch.full((len(scores),), -1)
    matches[rows] = torch.from_numpy(columns)
    return upload(matches, scores.device)
