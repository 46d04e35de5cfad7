"""Cityscapes with its fog and rain, and KITTI semantics, which uses its labels. Boxes come from instance masks."""

import re
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import ClassVar

import numpy as np
from scipy.ndimage import find_objects

from sfodkit.data.dataset import Object, Sample
from sfodkit.data.formats.base import Format, list_image_refs
from sfodkit.data.formats.kitti import get_training_directory
from sfodkit.data.formats.masks import read_mask
from sfodkit.data.formats.pairing import index_by_relative_stem, pair_by_stem
from sfodkit.data.io.images import ImageRef
from sfodkit.data.io.walking import find_files, list_subdirectories
from sfodkit.errors import NoLabels, SfodkitError, format_names
from sfodkit.structures import Mask

# Label ids of the classes that Cityscapes evaluates.
THINGS = {24: "person", 25: "rider", 26: "car", 27: "truck", 28: "bus", 31: "train", 32: "motorcycle", 33: "bicycle"}
STUFF = {
    7: "road",
    8: "sidewalk",
    11: "building",
    12: "wall",
    13: "fence",
    17: "pole",
    19: "traffic light",
    20: "traffic sign",
    21: "vegetation",
    22: "terrain",
    23: "sky",
}
MAX_LABEL_ID = 33
WEATHER_DIRECTORIES = {"clear": "leftImg8bit", "fog": "leftImg8bit_foggy", "rain": "leftImg8bit_rain"}
DEFAULT_FOG_BETA = "0.02"


class Cityscapes(Format):
    title = "Cityscapes"
    defaults: ClassVar = {"weather": "", "beta": ""}
    names = tuple(THINGS.values())
    background_names = tuple(STUFF.values())

    @staticmethod
    def matches_path(path: Path) -> bool:
        return any((path / directory).is_dir() for directory in WEATHER_DIRECTORIES.values())

    def list_images(self) -> list[ImageRef]:
        available_weathers = [
            weather for weather, directory in WEATHER_DIRECTORIES.items() if (self.path / directory).is_dir()
        ]
        weather = (
            self.get_choice("weather", list(WEATHER_DIRECTORIES)) if self.options["weather"] else available_weathers[0]
        )
        if weather not in available_weathers:
            raise SfodkitError(
                f"{self.path} has no {WEATHER_DIRECTORIES[weather]} directory; it is a separate download"
            )
        self._image_directory = self.select_split(list_subdirectories(self.path / WEATHER_DIRECTORIES[weather]))
        images = list_image_refs(self._image_directory)
        beta = self.options["beta"] or (DEFAULT_FOG_BETA if weather == "fog" else "all")
        if beta == "all":
            return images
        betas = [match[1] if (match := re.search(r"_beta_([\d.]+)", i.path.stem)) else "none" for i in images]
        if images and beta not in betas:
            raise SfodkitError(
                f"{self.path} has no images with beta={beta}; use all or one of {format_names(sorted({*betas}))}"
            )
        return [image for image, image_beta in zip(images, betas) if image_beta == beta]

    def read_samples(self) -> Iterator[Sample]:
        images = self.list_images()
        # The fog and rain downloads have no labels, and are often extracted next to the clear-weather dataset.
        label_roots = self.path / "gtFine", self.path.absolute().parent / "cityscapes" / "gtFine"
        directory = next((root for root in label_roots if root.is_dir()), label_roots[0]) / self.split
        keys = index_by_relative_stem((image.path for image in images), self._image_directory)
        stems = [re.sub(r"_leftImg8bit[^/]*$", "", key) + "_gtFine_instanceIds" for key in keys]
        return _build_samples(images, stems, directory, _read_cityscapes_ids)


class KittiSemantics(Format):
    title = "KITTI semantics"
    names = Cityscapes.names
    background_names = Cityscapes.background_names

    @staticmethod
    def matches_path(path: Path) -> bool:
        return (get_training_directory(path) / "instance").is_dir() and (
            get_training_directory(path) / "image_2"
        ).is_dir()

    def list_images(self) -> list[ImageRef]:
        return list_image_refs(self.select_split({"training": get_training_directory(self.path) / "image_2"}))

    def read_samples(self) -> Iterator[Sample]:
        images, root = self.list_images(), get_training_directory(self.path)
        stems = index_by_relative_stem((image.path for image in images), root / "image_2")
        return _build_samples(images, list(stems), root / "instance", _read_kitti_ids)


def _read_cityscapes_ids(path: Path) -> Mask:
    """Read a mask of label id * 1000 + instance index. A bare label id is background or a crowd."""
    ids = read_mask(path)
    if ids.ndim != 2 or ids.max() >= (MAX_LABEL_ID + 1) * 1000 or ((ids > MAX_LABEL_ID) & (ids < 1000)).any():
        raise SfodkitError(f"{path} is not an instance mask: expected one 16-bit channel of Cityscapes ids")
    return ids.astype(np.int32)


def _read_kitti_ids(path: Path) -> Mask:
    """Read a mask of label id * 256 + instance index (0 for no instance), and convert it to Cityscapes ids."""
    ids = read_mask(path)
    if ids.ndim != 2 or ids.dtype == np.uint8 or ids.max() >> 8 > MAX_LABEL_ID:
        raise SfodkitError(f"{path} is not an instance mask: expected one 16-bit channel of label id * 256 + instance")
    label, instance = np.divmod(ids.astype(np.int32), 256)
    return np.where(instance > 0, label * 1000 + instance, label)


def _build_samples(
    images: Sequence[ImageRef], stems: Sequence[str], directory: Path, read_ids: Callable[[Path], Mask]
) -> Iterator[Sample]:
    if not (files := find_files(directory)):
        raise NoLabels(f"found no instance masks under {directory}")
    masks = pair_by_stem(set(stems), index_by_relative_stem(files, directory))
    for image, stem in zip(images, stems):
        if stem not in masks:
            raise SfodkitError(f"{image} has no mask {stem}.png under {directory}")

    def parse_mask(stem: str) -> tuple[list[Object], tuple[int, int]]:
        ids = read_ids(masks[stem])
        return list(_extract_objects(ids)), (ids.shape[0], ids.shape[1])

    unique_stems = list(dict.fromkeys(stems))  # the fog levels of a scene share one mask
    with ThreadPoolExecutor(4) as executor:
        parsed = dict(zip(unique_stems, executor.map(parse_mask, unique_stems)))
    for image, stem in zip(images, stems):
        instances = partial(read_ids, masks[stem])
        yield Sample(image, *parsed[stem], instances=instances, backgrounds=partial(_read_backgrounds, instances))


def _extract_objects(ids: Mask) -> Iterator[Object]:
    for value, window in enumerate(find_objects(ids), 1):
        if window and (name := THINGS.get(value // 1000 or value)):
            rows, columns = window
            box = columns.start, rows.start, columns.stop, rows.stop
            yield Object(name, box, "object" if value >= 1000 else "crowd", value)


def _read_backgrounds(read_ids: Callable[[], Mask]) -> Mask:
    ids, index_by_label = read_ids(), np.full(MAX_LABEL_ID + 1, -1, np.int16)
    index_by_label[list(STUFF)] = range(len(STUFF))
    return index_by_label[np.where(ids >= 1000, ids // 1000, ids)]
