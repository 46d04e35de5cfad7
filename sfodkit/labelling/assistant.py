"""Fusion of an external detector's boxes into the pseudo-labels of the classes that it shares with the model."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from numpy.typing import NDArray
from torch.nn import functional

from sfodkit.adapter import Adapter
from sfodkit.data import ImageRef
from sfodkit.data.names import match_classes
from sfodkit.errors import SfodkitError, format_names
from sfodkit.labelling.fusion import SAME_OBJECT_IOU, align_views, fuse_views, suppress_duplicates
from sfodkit.labelling.hub import SCORE_FLOOR, HubDetector
from sfodkit.runs.cache import ArrayCache
from sfodkit.runs.digests import hash_model
from sfodkit.runtime.precision import autocast, resolve_dtype
from sfodkit.structures import Boxes, Pixels, SoftBoxes


class CheckpointDetector:
    """A checkpoint of any supported family, used as an external detector."""

    score_range = (0.0, 1.0)

    def __init__(self, name: str, device: torch.device, precision: str) -> None:
        self.name, self.precision, self._adapter = name, precision, Adapter.load(name).for_inference(device)
        self.names = self._adapter.names

    def get_cache_key(self) -> list[Any]:
        return [hash_model(self._adapter), str(resolve_dtype(self._adapter.device, self.precision))]

    def detect(self, pixels: Pixels) -> Boxes:
        facts = self._adapter.facts
        rule = replace(facts.nms, conf=facts.score_scale.from_common(SCORE_FLOOR), iou=SAME_OBJECT_IOU)
        with autocast(self._adapter.device, self.precision):
            (detections,) = self._adapter.predict([pixels], nms=rule)
        return Boxes(detections.xyxy, detections.labels, facts.score_scale.to_common(detections.scores))


def outside_detector(
    name: str, prompts: Sequence[str], device: torch.device, precision: str
) -> CheckpointDetector | HubDetector:
    """Load `name` as a checkpoint if it is a file or ends in .pt or .pth, and otherwise from Hugging Face."""
    if Path(name).is_file() or Path(name).suffix in (".pt", ".pth"):
        return CheckpointDetector(name, device, precision)
    return HubDetector(name, prompts, device, precision)


class CachedDetector:
    """An external detector whose detections are cached, with scores rescaled from its `score_range` to 0..1."""

    def __init__(self, detector: CheckpointDetector | HubDetector) -> None:
        self.detector = detector
        self._cached_detect = ArrayCache("boxes", detector.get_cache_key(), self._detect_as_array)

    def __call__(self, pixels: Pixels) -> Boxes:
        table, (low, high) = torch.from_numpy(self._cached_detect(pixels)), self.detector.score_range
        boxes = Boxes(table[:, :4], table[:, 4].long(), ((table[:, 5] - low) / (high - low)).clamp(max=1))
        return boxes[boxes.scores > 0]

    def _detect_as_array(self, pixels: Pixels) -> NDArray[Any]:
        boxes = self.detector.detect(pixels)
        return torch.column_stack([boxes.xyxy, boxes.labels, boxes.scores]).numpy()


class Assistant:
    """An external `detector` whose classes are matched to the model's class `names`."""

    def __init__(
        self, detector: CheckpointDetector | HubDetector, names: Sequence[str], class_map: Mapping[str, str] | None
    ) -> None:
        try:
            match = match_classes(detector.names, names, class_map)
        except SfodkitError:
            raise SfodkitError(
                f"the assistant {detector.name} shares no class with the model, which has {format_names(names)}; "
                "map them with --class-map, name the model's classes with --names, or use an open-vocabulary assistant"
            ) from None
        model_labels = {shared_label: names.index(name) for name, shared_label in match.index_by_dataset_name.items()}
        self._model_labels = torch.tensor(
            [model_labels.get(match.index_by_model_label.get(label, -1), -1) for label in range(len(detector.names))]
        )
        self.classes = [names[label] for label in sorted(model_labels.values())]
        self._detect = CachedDetector(detector)

    def fuse(self, image: ImageRef, boxes: Boxes) -> Boxes:
        """Fuse the assistant's detections in `image` into `boxes`, with equal weights for a shared class."""
        assistant_boxes = self._detect(image.read())
        assistant_boxes = Boxes(
            assistant_boxes.xyxy, self._model_labels[assistant_boxes.labels], assistant_boxes.scores
        )
        if isinstance(boxes, SoftBoxes):
            assistant_boxes, class_count = assistant_boxes[assistant_boxes.labels >= 0], boxes.class_scores.shape[1]
            one_hot = functional.one_hot(assistant_boxes.labels, class_count) * assistant_boxes.scores[:, None]
            corners, class_scores = align_views([boxes, SoftBoxes.from_class_scores(assistant_boxes.xyxy, one_hot)])
            return suppress_duplicates(
                corners,
                torch.where(
                    torch.isin(torch.arange(class_count), self._model_labels), class_scores.mean(0), class_scores[0]
                ),
            )
        unshared_boxes = boxes[~torch.isin(boxes.labels, self._model_labels)]
        return fuse_views([boxes, Boxes.join([assistant_boxes[assistant_boxes.labels >= 0], unshared_boxes])])
