"""One labelled image under a detector: its clean forward pass, its masks, and forward passes with interventions."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import cached_property

import cv2
import numpy as np
import torch
from more_itertools import chunked
from torch import Tensor
from torch.nn import functional

from sfodkit.adapter import Adapter
from sfodkit.data import Object, Sample
from sfodkit.data.names import ClassMatch
from sfodkit.detector import hooks
from sfodkit.errors import SfodkitError
from sfodkit.inputs import Batch
from sfodkit.metrics.evaluation import get_scoring_nms_rule
from sfodkit.metrics.matching import GroundTruth, compute_max_detections, rank_within_class
from sfodkit.metrics.scores import map_to_shared_classes
from sfodkit.nms import NmsRule
from sfodkit.probes.drops import classify_outcomes, match_true_positives
from sfodkit.runtime.transfers import upload
from sfodkit.structures import Candidates, Detections, Mask

MAX_CPU_BATCH_PIXELS = 600_000  # a larger batch overflows the CPU cache and is slower per image


class ProbedImage:
    """A sample and its clean pass. Boxes are in image pixels, and masks are [H, W] tensors on the input canvas."""

    def __init__(self, adapter: Adapter, sample: Sample, match: ClassMatch, conf: float, batch: int) -> None:
        self.adapter, self.sample, self.match = adapter, sample, match
        self.rule = replace(adapter.facts.nms, conf=conf)
        self.batch = adapter.preprocess([sample.image.read()])
        self.letterbox = self.batch.letterboxes[0]
        cpu_chunk_size = max(MAX_CPU_BATCH_PIXELS // self.batch.pixels[0, 0].numel(), 1)
        self.chunk_size = min(batch, cpu_chunk_size) if adapter.device.type == "cpu" else batch
        layers = adapter.facts.layers
        with torch.no_grad(), adapter.capture({layers.shallow, layers.last, *layers.stages}) as self.feature_maps:
            self.clean = adapter.candidates(self.batch)[0]
        self.objects = [item for item in sample.objects if item.name in match.index_by_dataset_name]
        self.ground_truth = GroundTruth.from_sample(replace(sample, objects=self.objects), match)
        self.detections = self.postprocess(self.clean)
        self.hits = match_true_positives(self.map_labels(self.detections), self.ground_truth)

    # Post-processing

    def postprocess(self, candidates: Candidates, rule: NmsRule | None = None) -> Detections:
        return self.adapter.postprocess_batch([candidates], [self.letterbox], rule or self.rule)[0][0]

    def map_labels(self, detections: Detections) -> Detections:
        """Return `detections` with labels that index the matched classes, and -1 for the model's other classes."""
        labels = [self.match.index_by_model_label.get(label, -1) for label in detections.labels.tolist()]
        return replace(detections, labels=torch.tensor(labels, dtype=torch.long))

    def classify_outcomes(self, candidates: Candidates) -> tuple[Tensor, Tensor]:
        """Return the outcome and remaining IoU, under `candidates`, of each true positive of the clean pass."""
        return classify_outcomes(self.map_labels(self.postprocess(candidates)), self.ground_truth, self.hits.objects)

    def get_scoring_detections(self, candidates: Candidates) -> Mask:
        """Return the detections that AP needs, as rows of xyxy, label and score."""
        detections = self.postprocess(candidates, get_scoring_nms_rule(self.adapter, [self.sample]))
        boxes = map_to_shared_classes(detections, self.match)
        within_cap = rank_within_class(boxes) <= compute_max_detections([self.ground_truth])
        return torch.column_stack([boxes.xyxy, boxes.labels, boxes.scores])[within_cap].numpy()

    # Forward passes

    def forward_canvases(self, canvases: Iterable[Tensor]) -> Iterator[Candidates]:
        """Yield the candidates of each of the [3, H, W] `canvases`."""
        for chunk in self._stack_chunks(canvases):
            with torch.no_grad():
                candidates = self.adapter.candidates(
                    Batch(chunk, [self.letterbox] * len(chunk)).to(self.adapter.device)
                )
            yield from candidates

    def forward_zeroed(self, cell_masks: Iterable[Tensor]) -> Iterator[Candidates]:
        """Yield the candidates with each of `cell_masks` zeroed in the shallow layer.

        Reusing the activations below that layer, batching and skipping absent classes is 1.46 times as fast as one
        `predict` per image and background class (YOLO11n, 20 images, one CPU core), with identical drops. Most of the
        network lies above that layer, which bounds the speed-up.
        """
        layer = self.adapter.facts.layers.shallow
        for chunk in self._stack_chunks(cell_masks):
            batch = Batch(self.batch.pixels.expand(len(chunk), -1, -1, -1), [self.letterbox] * len(chunk))
            edited = self.feature_maps[layer] * ~chunk[:, None]
            with torch.no_grad(), hooks.resume_forward(self.adapter.model, layer, edited):
                candidates = self.adapter.candidates(batch)
            yield from candidates

    def _stack_chunks(self, items: Iterable[Tensor]) -> Iterator[Tensor]:
        return map(torch.stack, chunked(items, self.chunk_size))

    # Masks

    def compute_coverage(self, mask: Tensor, layer: str | None = None) -> Tensor:
        """Return the fraction of each cell of `layer` that `mask` covers. The default is the shallow layer."""
        size = self.feature_maps[layer or self.adapter.facts.layers.shallow].shape[-2:]
        return functional.adaptive_avg_pool2d(mask[None].float(), size)[0]

    @cached_property
    def valid(self) -> Tensor:
        return self.batch.get_valid_mask()[0]

    @cached_property
    def foreground(self) -> Tensor:
        """The soft mask of all labelled objects, of any class."""
        return self.build_mask([item for item in self.sample.objects if item.name is not None])

    @cached_property
    def backgrounds(self) -> Tensor:
        """The index of each pixel's background class, or -1."""
        labels = (
            self._check_shape(self.sample.backgrounds()) if self.sample.backgrounds else np.full(self.sample.size, -1)
        )
        return self._resize_to_canvas(labels, cv2.INTER_NEAREST_EXACT, -1).long()

    def build_mask(self, objects: Iterable[Object]) -> Tensor:
        """Return the soft mask of `objects`. An object without an instance mask fills its box."""
        mask, instance_ids = np.zeros(self.sample.size, bool), []
        for item in objects:
            if self._instances is not None and item.instance is not None:
                instance_ids.append(item.instance)
            else:
                left, top, right, bottom = map(round, item.box)
                mask[top:bottom, left:right] = True
        if self._instances is not None:
            mask |= np.isin(self._instances, instance_ids)
        return self._resize_to_canvas(mask, cv2.INTER_AREA, 0)

    @cached_property
    def _instances(self) -> Mask | None:
        return self._check_shape(self.sample.instances()) if self.sample.instances else None

    def _check_shape(self, mask: Mask) -> Mask:
        if mask.shape != self.sample.size:
            raise SfodkitError(f"{self.sample.image} has the shape {self.sample.size}, but its mask has {mask.shape}")
        return mask

    def _resize_to_canvas(self, mask: Mask, interpolation: int, padding: float) -> Tensor:
        canvas = np.full(self.batch.size, padding, np.float32)
        size = self.letterbox.resized[::-1]
        canvas[self.letterbox.window] = cv2.resize(mask.astype(np.float32), size, interpolation=interpolation)
        return upload(torch.from_numpy(canvas), self.adapter.device)
