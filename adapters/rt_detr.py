"""Ultralytics' RT-DETR."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from sfodkit.adapter import Adapter, Facts, Layers, StockPipeline
from sfodkit.adapters._ultralytics.common import (
    build_adapter,
    build_checkpoint,
    convert_channels,
    find_stages,
    get_channel_count,
    get_class_names,
    get_network,
    get_train_args,
    modules,
    run_stock_preprocessing,
    tasks,
)
from sfodkit.adapters.parity import scatter_scores
from sfodkit.adapters.queries import QueryAdapter
from sfodkit.detector import hooks
from sfodkit.detector.hooks import force_fp32
from sfodkit.inputs import Batch, InputRule
from sfodkit.nms import NmsRule
from sfodkit.runtime.precision import disable_autocast
from sfodkit.structures import Boxes


class RtDetrAdapter(QueryAdapter):
    def __init__(self, model: Any) -> None:
        if type(model) is tasks.DetectionModel:  # as in the released rtdetr-l.pt; only the subclass has RT-DETR's loss
            model.__class__ = tasks.RTDETRDetectionModel
        self.channel_count = get_channel_count(model)
        head, stages = model.model[-1], find_stages(model)
        facts = Facts(
            arch="rtdetr",
            names=get_class_names(model),
            input=InputRule((0, 0), stretch=True, stretch_always=True).with_imgsz(get_train_args(model)["imgsz"]),
            nms=NmsRule(conf=0.25, iou=1.0, limit=head.num_queries),
            layers=Layers(stages[0], stages, stages[-1], tuple(f"model.{index}" for index in head.f)),
            score_kind="varifocal",
            learning_rate=2e-5,
            training_rate=1e-4,
            untraceable=True,
        )
        super().__init__(model, facts)

    @classmethod
    def accepts(cls, model: Any) -> bool:
        return (network := get_network(model)) is not None and isinstance(network.model[-1], modules.RTDETRDecoder)

    @classmethod
    def from_model(cls, model: Any) -> Adapter:
        return build_adapter(cls, model)

    def predict_queries(self, batch: Batch) -> tuple[Tensor, Tensor]:
        boxes, logits, *_ = self._compute_outputs(batch, None)
        return logits[-1], boxes[-1]

    def compute_native_loss(self, batch: Batch, targets: Sequence[Boxes]) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        all_targets, object_queries = (
            Boxes.join(targets),
            slice(-self.model.model[-1].num_queries, None),
        )  # denoising queries are first
        batch_indices = torch.cat([torch.full_like(boxes.labels, index) for index, boxes in enumerate(targets)])
        native_targets = {
            "cls": all_targets.labels,
            "bboxes": all_targets.xyxy,
            "batch_idx": batch_indices,
            "gt_groups": list(map(len, targets)),
        }
        outputs, criterion = self._compute_outputs(batch, native_targets), self.model.init_criterion()
        self.model.criterion = criterion
        loss_terms: dict[str, Tensor] = {}
        with disable_autocast(self.device), hooks.edit_output(criterion, loss_terms.update):
            total_loss, _ = self.model.loss(
                native_targets | {"img": batch.pixels}, outputs if self.model.training else (None, outputs)
            )
        self.model.criterion = None
        return (
            outputs[1][-1][:, object_queries],
            outputs[0][-1][:, object_queries],
            loss_terms["loss_class"],
            total_loss,
        )

    @contextmanager
    def open_stock_pipeline(self) -> Iterator[StockPipeline]:
        def compute_scores(pixels: Tensor) -> Tensor:
            detections = self.model(pixels)[0][0]
            return scatter_scores(detections[:, 5], detections[:, 4], len(self.names))

        preprocess = partial(run_stock_preprocessing, self.model, scale_fill=True)
        yield StockPipeline("Ultralytics' resizing", self.model.model[0], preprocess, compute_scores, score_size=64)

    def get_class_layers(self) -> list[nn.Module]:
        head = self.model.model[-1]
        return [head.denoising_class_embed, head.enc_score_head, *head.dec_score_head]

    def prune_head(self, labels: Sequence[int]) -> None:
        super().prune_head(labels)
        self.model.model[-1].nc = self.model.nc = self.model.yaml["nc"] = len(labels)

    def checkpoint(self) -> dict[str, Any]:
        return build_checkpoint(self, "detect")

    def fuse(self) -> None:
        self.model.fuse(verbose=False)

    def _compute_outputs(self, batch: Batch, targets: Any) -> Any:
        head = self.model.model[-1]
        head.shapes, self.model.nc = [], head.nc  # its cached anchors may be on another device
        with force_fp32(head, self.device):
            outputs = self.model.predict(convert_channels(batch.pixels, self.channel_count), batch=targets)
        return outputs if head.training else outputs[1]
