"""Unlabelled images as a dataset of a detector's pseudo-labels."""

from collections.abc import Sequence
from pathlib import Path

from sfodkit.adapter import Adapter
from sfodkit.data import Dataset, ImageRef, Object, Sample
from sfodkit.data.cache import ImageCache
from sfodkit.data.splits import WHOLE_SPLIT
from sfodkit.errors import SfodkitError
from sfodkit.labelling import Labeller
from sfodkit.structures import Boxes

PSEUDO_LABEL_FORMAT = "the model's own boxes"
DEFAULT_IMAGE_COUNT = 200


def build_pseudo_labelled_dataset(adapter: Adapter, images: Sequence[ImageRef], path: Path, batch_size: int) -> Dataset:
    """Return `images` with the detections of `adapter` as labels. Low-confidence ones are marked difficult."""
    scale = adapter.facts.score_scale

    def to_objects(boxes: Boxes) -> list[Object]:
        rows = zip(boxes.labels.tolist(), boxes.xyxy.tolist(), boxes.scores.tolist())
        return [
            Object(adapter.names[label], tuple(box), "object" if score >= scale.high_confidence else "difficult")
            for label, box, score in rows
        ]

    labeller = Labeller(ImageCache(adapter.facts.input), adapter.device, batch_size, "fp32")
    detections = labeller(lambda pixels: adapter.predict(pixels, scale.low_confidence, nms=adapter.facts.nms), images)
    samples = [Sample(item.image, to_objects(item.boxes), item.size) for item in detections]
    dataset = Dataset(PSEUDO_LABEL_FORMAT, path, WHOLE_SPLIT, adapter.names, samples)
    if not dataset.count_objects():
        raise SfodkitError(f"nothing to probe: {path} has no labels, and no detection has high confidence")
    return dataset
