"""Preparation of the target and validation images of a study, and scoring on them."""

from collections.abc import Callable
from dataclasses import replace
from fractions import Fraction
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock
from fog_kitti import write_foggy_dataset
from plan import Study

from sfodkit import Adapter, Scores, evaluate, open_dataset
from sfodkit.data import Data, Dataset, ImageRef, list_images
from sfodkit.data.dataset import subsample_evenly
from sfodkit.data.io.images import write_image
from sfodkit.data.io.video_writer import open_video_writer
from sfodkit.data.sources import locate_dataset


def evaluate_all_images(weights: Path, data: Data, **options: Any) -> Scores:
    """Score `weights` on every image of `data`, so that the rows of a table cover the same images.

    `evaluate` alone excludes the training images that a checkpoint records, which differ between checkpoints.
    """
    adapter = Adapter.load(weights)
    adapter.training_record = ""
    return evaluate(adapter, data, **options)


def resolve_variant(name: str, study: Study, work_directory: Path) -> str | Path:
    """Return the dataset `name`, or the path of its fogged copy if `study.variant` is fog."""
    if study.variant == "fog":
        return _create_once(
            work_directory / f"{name}_fog", lambda directory: write_foggy_dataset(locate_dataset(name).path, directory)
        )
    return name


def open_val_set(study: Study, work_directory: Path) -> Dataset:
    val_set = _split_val_set(study, work_directory)[1] if study.halves else _open_full_val_set(study, work_directory)
    return val_set.subsample_evenly(study.val_images)


def list_target_images(study: Study, work_directory: Path) -> list[ImageRef]:
    if study.halves:
        return subsample_evenly(
            [sample.image for sample in _split_val_set(study, work_directory)[0].samples], study.images
        )
    tgt = resolve_variant(study.tgt, study, work_directory)
    if study.variant == "empty":  # labels only filter the images, and never reach `adapt`
        return subsample_evenly(
            [sample.image for sample in open_dataset(tgt, "train").samples if not sample.objects], study.images
        )
    images = subsample_evenly(list_images(tgt, "train"), study.images)
    if study.variant == "clip":
        write_static_clip(images, clip_path := work_directory / study.name / "clip.mp4")
        return list_images(clip_path)
    if study.variant != "sky":
        return images
    for index, image in enumerate(images):
        pixels = image.read()
        write_image(work_directory / study.name / "sky" / f"{index}.png", pixels[: len(pixels) // 3])
    return list_images(work_directory / study.name / "sky")


def write_static_clip(images: list[ImageRef], path: Path) -> None:
    """Write a video of four of `images`, each repeated for 30 frames with a small shift and sensor noise."""
    rng = np.random.default_rng(0)
    with open_video_writer(path, Fraction(10)) as add_frame:
        for pixels in (image.read() for image in subsample_evenly(images, 4)):
            for frame_index in range(30):
                frame = np.roll(pixels, frame_index // 10, axis=1) + rng.normal(0, 2, (1, *pixels.shape[1:]))
                add_frame(frame.clip(0, 255).astype(np.uint8))


def write_ground_truth_masks(study: Study, work_directory: Path) -> Path:
    """Return a directory with the union of each target image's instance masks."""

    def write(directory: Path) -> None:
        for sample in _split_val_set(study, work_directory)[0].samples:
            mask = np.isin(sample.instances(), [item.instance for item in sample.objects if item.name])
            write_image(directory / f"{sample.image.path.name}.png", mask.astype(np.uint8) * 255)

    return _create_once(work_directory / study.name / "masks", write)


def _open_full_val_set(study: Study, work_directory: Path) -> Dataset:
    return open_dataset(resolve_variant(study.val, study, work_directory), "val")


def _split_val_set(study: Study, work_directory: Path) -> tuple[Dataset, Dataset]:
    val_set = _open_full_val_set(study, work_directory)
    middle = len(val_set) // 2
    return replace(val_set, samples=val_set.samples[:middle]), replace(val_set, samples=val_set.samples[middle:])


def _create_once(directory: Path, write: Callable[[Path], None]) -> Path:
    with FileLock(f"{directory}.lock"):
        if not directory.exists():
            write(directory.with_suffix(".part"))
            directory.with_suffix(".part").rename(directory)
    return directory
