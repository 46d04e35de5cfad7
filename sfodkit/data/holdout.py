"""Keeping validation images and training images disjoint."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from typing import Any

from sfodkit.data.dataset import Dataset
from sfodkit.data.fingerprints import TrainingRecord
from sfodkit.data.io.images import ImageRef
from sfodkit.errors import SfodkitError
from sfodkit.runtime.logging import log

HOLDOUT_FRACTION = 0.2
# Returns the images of the first argument that also occur in the second.
type ImageMatcher = Callable[[Sequence[ImageRef], Sequence[ImageRef]], Collection[ImageRef]]


def match_by_content(images: Sequence[ImageRef], references: Sequence[ImageRef]) -> Collection[ImageRef]:
    return TrainingRecord.from_images(references).match_images(images)


def match_by_file(images: Sequence[ImageRef], references: Sequence[ImageRef]) -> Collection[ImageRef]:
    """Return the `images` that are the same file as one of `references`. Resumed runs of 0.3.0 need this split."""
    file_ids = set(map(_get_file_id, references))
    return {image for image in images if _get_file_id(image) in file_ids}


def split_train_val(train: Dataset, val: Dataset, match: ImageMatcher = match_by_content) -> tuple[Dataset, Dataset]:
    """Remove the images of `val` from `train`. If it has no others, hold out its last HOLDOUT_FRACTION.

    Consecutive files are often frames of one scene, so the held-out part is contiguous and not random.
    """
    shared_images = match(_get_images(train), _get_images(val))
    if remaining_train := _drop_images(train, shared_images):
        return remaining_train, val
    if len(train) == 1:
        raise SfodkitError(f"{train.path} has one image, which cannot be both trained on and held out for --val")
    train = replace(train, samples=train.samples[: -max(round(HOLDOUT_FRACTION * len(train)), 1)])
    held_out = _drop_images(val, match(_get_images(val), _get_images(train)))
    return train, replace(held_out, split="held-out part") if held_out else val


def exclude_training_images(dataset: Dataset, record: TrainingRecord, names: Collection[str]) -> tuple[Dataset, int]:
    """Return the samples to score, and how many of them match `record`.

    Matching samples are excluded, unless the others have no object of the classes `names`.
    """
    seen_images = record.match_images(_get_images(dataset))
    held_out = _drop_images(dataset, seen_images)
    seen_count = len(dataset) - len(held_out)
    if not any(name in names for name in held_out.count_objects()):
        return dataset, seen_count
    if seen_count:
        log.warning(f"Excluded {seen_count} of {len(dataset)} images from scoring: the model was trained on them")
    return held_out, 0


def _get_images(dataset: Dataset) -> list[ImageRef]:
    return [sample.image for sample in dataset.samples]


def _drop_images(dataset: Dataset, images: Collection[ImageRef]) -> Dataset:
    return replace(dataset, samples=[sample for sample in dataset.samples if sample.image not in images])


def _get_file_id(image: ImageRef) -> Any:
    stat = image.path.stat() if image.path.exists() else None
    return (stat.st_dev, stat.st_ino, image.frame) if stat and stat.st_ino else (image.path.resolve(), image.frame)
