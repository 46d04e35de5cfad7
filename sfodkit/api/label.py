"""A dataset of model-labelled images, to correct in a labelling tool."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Unpack

import torch

from sfodkit.adapter import as_adapter
from sfodkit.api.options import LabelOptions, document_options
from sfodkit.api.tasks import make_task
from sfodkit.config import AdaptSettings, LabelSettings
from sfodkit.data import ImageRef, Images, list_images
from sfodkit.data.dataset import subsample_evenly
from sfodkit.data.export import write_dataset
from sfodkit.data.fingerprints import Overlap, TrainingRecord, compute_fingerprints
from sfodkit.data.io.images import check_some_readable
from sfodkit.errors import SfodkitError, format_names
from sfodkit.labelling import ImageDetections
from sfodkit.labelling.ensemble import build_members
from sfodkit.labelling.labeller import get_boxes
from sfodkit.labelling.picking import describe_image, pick_images
from sfodkit.labelling.rescoring import SoftLabelConfig, rescale_scores
from sfodkit.methods import Task
from sfodkit.runs.directory import check_output_directory, create_output_directory
from sfodkit.runtime.device import explain_out_of_memory, select_device
from sfodkit.runtime.files import PathLike
from sfodkit.runtime.logging import log
from sfodkit.selection.holdout import HoldoutConfig
from sfodkit.structures import Boxes

CANDIDATES_PER_PICK, MIN_CANDIDATES = 5, 200


@dataclass(frozen=True, repr=False)
class Labels:
    """The result of `label`.

    Attributes:
        boxes: The model's boxes in each image that was written.
        names: The class name of each label.
        folder: The dataset's directory.
    """

    boxes: dict[ImageRef, Boxes]
    names: tuple[str, ...]
    folder: Path

    def __repr__(self) -> str:
        return f"Labels(images={len(self.boxes)}, folder={str(self.folder)!r})"

    def __str__(self) -> str:
        counts = Counter(self.names[label] for boxes in self.boxes.values() for label in boxes.labels.tolist())
        contents = format_names(f"{count} {name}" for name, count in counts.most_common()) or "no boxes"
        return (
            f"Wrote {len(self.boxes)} model-labelled images, with {contents}: {self.folder}\n"
            "Correct them in a labelling tool, and give its export to `sfodkit adapt --labelled`."
        )


@document_options(LabelSettings)
@explain_out_of_memory()
def label(
    model: Any,
    source: Images,
    *,
    out: PathLike | None = None,
    datasets: PathLike | None = None,
    **options: Unpack[LabelOptions],
) -> Labels:
    """Label images with the detector's test-time augmentation ensemble, and write them as a dataset.

    Args:
        model: An adapter, a model that `Adapter.wrap` takes, or the path of a checkpoint.
        source: A directory, text list, video or dataset, or a list of paths. Only its images are read.
        out: The dataset's directory; by default the first unused one of runs/label, runs/label2, ...
        datasets: The directory in which named datasets are looked up.
    """
    settings = LabelSettings.from_layers(options)
    check_output_directory(out)
    images = list_images(source, "train", datasets)
    check_some_readable(images)
    task_settings = AdaptSettings.from_layers(
        settings.model_dump(include=set(AdaptSettings.model_fields), exclude_unset=True)
    )
    task = make_task(as_adapter(model, settings).copy(select_device(settings.device)), images, task_settings)
    with create_output_directory(out, "label") as output_directory:
        predictions = _predict_labels(task, settings.pick)
        if settings.pick:
            predictions = _pick_predictions(task, predictions, settings.pick)
        labels = {
            item.image: (item.size, item.boxes[item.boxes.scores >= settings.conf].clip(item.size))
            for item in predictions
        }
        written_images = write_dataset(output_directory, labels, task.source.names, settings.format)
    return Labels({image: labels[image][1] for image in written_images}, task.source.names, output_directory)


def _predict_labels(task: Task, pick_count: int | None) -> list[ImageDetections]:
    """Return the rescaled boxes of the TTA ensemble on all images, or on the candidates for `pick_count` picks."""
    config, images, split = SoftLabelConfig(), task.ordered_images, task.split_images(HoldoutConfig())
    if pick_count:
        unseen_images = _select_unseen_images(split.images, TrainingRecord.decode(task.original.training_record))
        images = subsample_evenly(unseen_images, max(CANDIDATES_PER_PICK * pick_count, MIN_CANDIDATES))
    labeller = task.build_soft_labeller(config)
    views = labeller.search_views(task.original, split.training_images).labelling_views
    predictions = labeller.label_images(build_members(task.original, views), images)
    if not predictions:
        raise SfodkitError(f"none of the {len(images)} images could be read")
    return [
        replace(item, boxes=boxes) for item, boxes in zip(predictions, rescale_scores(get_boxes(predictions), config))
    ]


def _select_unseen_images(images: list[ImageRef], record: TrainingRecord) -> list[ImageRef]:
    """Return those of `images` that overlap least with `record`, and never one that was trained on with labels."""
    if not record:
        return images
    fingerprints, labelled_record = compute_fingerprints(images), record.select_labelled()
    # A labelled frame was recorded as an exported file. Its match here has the frame number that adjacency needs.
    labelled_record |= TrainingRecord.from_fingerprints(filter(labelled_record.match, fingerprints.values()))
    overlaps = {image: record.match(row) for image, row in fingerprints.items() if not labelled_record.match(row)}
    if not overlaps:
        raise SfodkitError(f"the model was trained on labels for all {len(images)} distinct images; give other images")
    if (min_overlap := min(overlaps.values())) > Overlap.NONE:
        log.warning(
            "The model was trained on all of these images, or on adjacent frames. The picked ones can serve for "
            "further training, but not as a held-out set; take that from other footage"
        )
    unseen_images = [image for image in images if overlaps.get(image) == min_overlap]
    log.info(
        f"Picking from {len(unseen_images)} of {len(images)} distinct images, to avoid the model's training images"
    )
    return unseen_images


def _pick_predictions(task: Task, predictions: Sequence[ImageDetections], count: int) -> list[ImageDetections]:
    """Return the `count` most informative of the readable `predictions`."""
    if len(predictions) < count:
        log.warning(f"--pick is {count}, but only {len(predictions)} distinct images are available")
    frozen_model, readable_items, descriptors = task.original.for_inference(), [], []
    for item in predictions:
        if decoded := task.labeller.store.load(item.image):
            readable_items.append(item)
            descriptors.append(describe_image(frozen_model, decoded.pixels))
    return [readable_items[index] for index in pick_images(get_boxes(readable_items), torch.stack(descriptors), count)]
