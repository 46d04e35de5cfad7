"""Formats with one label file per image, in the directory structures that labelling tools export."""

from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

from sfodkit.data.dataset import Sample
from sfodkit.data.formats.base import MISSING_IMAGES, Format
from sfodkit.data.formats.pairing import index_by_relative_stem, normalise_path, pair_by_stem
from sfodkit.data.formats.parsing import read_lines
from sfodkit.data.io.images import ImageRef
from sfodkit.data.io.walking import IMAGE_SUFFIXES, find_child, find_files, find_media, list_files, list_subdirectories
from sfodkit.data.splits import WHOLE_SPLIT, get_split_role
from sfodkit.errors import NoLabels, SfodkitError

IMAGE_DIRECTORY_NAMES = ("JPEGImages", "image_2", "images", "image", "imgs", "img", "data")
LABEL_DIRECTORY_NAMES = ("Annotations", "label_2", "labels", "annotation", "label", "xmls", "xml", "ann")
NON_LABEL_STEMS = ("classes", "readme", "license", "labelmap", "notes")  # stems of text files that are not labels


@dataclass(frozen=True)
class SplitPaths:
    """The directories of a split. `image_set` is a text file that lists the split's images in them."""

    images: Path
    labels: Path
    image_set: Path | None = None


class SidecarFormat(Format):
    suffix: ClassVar[str]
    fully_labelled_directories: ClassVar[tuple[str, ...]] = ()  # every image in these must have a label file
    treat_unlabelled_as_empty: ClassVar[bool] = False

    @abstractmethod
    def parse_sample(self, file: Path, image: ImageRef) -> Sample: ...

    @classmethod
    def find_first_label_file(cls, root: Path) -> Path | None:
        """Return a non-empty label file with the stem of an image, from which the format can be identified."""
        for split_paths in cls.find_split_paths(root).values():
            files = cls._list_label_files(split_paths)
            stems = {image.stem for image in find_files(split_paths.images)} if files else ()
            if label_file := next((file for file in files if file.stem in stems and file.stat().st_size), None):
                return label_file
        return None

    @classmethod
    def has_labelled_splits(cls, root: Path) -> bool:
        """Return whether `root` has label files and named splits."""
        return (
            root.is_dir()
            and any(map(get_split_role, cls.find_split_paths(root)))
            and bool(cls.find_first_label_file(root))
        )

    @classmethod
    def find_split_paths(cls, root: Path) -> dict[str, SplitPaths]:
        """Return the paths by split, from image sets or the subdirectories of `root` or of its image directory."""
        images, labels = _find_directories(root, cls.suffix)
        if image_sets := cls.find_image_sets(root):
            return {name: SplitPaths(images, labels, file) for name, file in image_sets.items()}
        subdirectories = list_subdirectories(images)
        if not any(map(get_split_role, subdirectories)) or list_files(images, IMAGE_SUFFIXES):
            return {WHOLE_SPLIT: SplitPaths(images, labels)}
        if images == labels:
            return {
                name: SplitPaths(*_find_directories(directory, cls.suffix))
                for name, directory in subdirectories.items()
            }
        return {
            name: SplitPaths(directory, find_child(labels, name) or labels / name)
            for name, directory in subdirectories.items()
        }

    @classmethod
    def find_image_sets(cls, root: Path) -> dict[str, Path]:
        image_set_root = find_child(root, "ImageSets") or root / "ImageSets"
        image_sets = {
            file.stem: file for file in list_files(find_child(image_set_root, "Main") or image_set_root, {".txt"})
        }
        # A per-class list such as car_val.txt is not a split.
        return {
            name: file
            for name, file in image_sets.items()
            if "_" not in name or name.rpartition("_")[2] not in image_sets
        }

    def iter_selected_paths(self) -> Iterator[SplitPaths]:
        yield self.select_split_paths(self.path)

    def select_split_paths(self, root: Path) -> SplitPaths:
        if self.options["split"] == WHOLE_SPLIT:
            return SplitPaths(*_find_directories(root, self.suffix))
        return self.select_split(self.find_split_paths(root))

    def list_images(self) -> list[ImageRef]:
        return [
            ImageRef(path)
            for split_paths in self.iter_selected_paths()
            for path in self._index_images(split_paths).values()
        ]

    def read_samples(self) -> Iterator[Sample]:
        for split_paths in self.iter_selected_paths():
            images, labels = (
                self._index_images(split_paths),
                index_by_relative_stem(self._list_label_files(split_paths), split_paths.labels),
            )
            if not (files := pair_by_stem(images, labels)):
                raise NoLabels(f"found no label files for the {self.split} split in {split_paths.labels}")
            self.left_out[MISSING_IMAGES] += 0 if split_paths.image_set else len(labels) - len(files)
            for key, path in images.items():
                if key in files:
                    yield self.parse_sample(files[key], ImageRef(path))
                elif split_paths.images.name in self.fully_labelled_directories:
                    raise SfodkitError(
                        f"{path} has no label file in {split_paths.labels}; an image without objects needs an empty one"
                    )
                else:
                    handling = "count as empty" if self.treat_unlabelled_as_empty else "are left out"
                    self.left_out[f"images with no label file, which {handling}"] += 1
                    if self.treat_unlabelled_as_empty:
                        yield Sample(ImageRef(path), [])

    def get_image_stem(self, listed_stem: str) -> str:
        return listed_stem

    @classmethod
    def _list_label_files(cls, split_paths: SplitPaths) -> list[Path]:
        return [
            file
            for file in find_files(split_paths.labels, {cls.suffix})
            if not file.stem.lower().startswith(NON_LABEL_STEMS)
        ]

    def _index_images(self, split_paths: SplitPaths) -> dict[str, Path]:
        """Return the split's images, keyed by the relative stem of their label file."""
        images = index_by_relative_stem(find_media(split_paths.images), split_paths.images)
        if split_paths.image_set is None:
            return images
        locations = {
            _strip_image_suffix(normalise_path(line)): location for location, line in read_lines(split_paths.image_set)
        }
        if not locations:
            raise SfodkitError(f"{split_paths.image_set} lists no images")
        listed_images = pair_by_stem(map(self.get_image_stem, locations), images)
        for stem, location in locations.items():
            if self.get_image_stem(stem) not in listed_images:
                raise SfodkitError(
                    f"{split_paths.image_set}, {location}: no image {self.get_image_stem(stem)} in {split_paths.images}"
                )
        key_by_path = {path: key for key, path in images.items()}
        paths = {stem: listed_images[self.get_image_stem(stem)] for stem in locations}
        return {key_by_path[path] if self.get_image_stem(stem) == stem else stem: path for stem, path in paths.items()}


def _find_directories(root: Path, suffix: str) -> tuple[Path, Path]:
    """Return the image directory and the label directory, which defaults to the image directory."""
    subdirectories = {name.casefold(): directory for name, directory in list_subdirectories(root).items()}
    images, labels = (
        [subdirectories[name.casefold()] for name in names if name.casefold() in subdirectories]
        for names in (IMAGE_DIRECTORY_NAMES, LABEL_DIRECTORY_NAMES)
    )
    labels = [directory for directory in labels if len(labels) == 1 or find_files(directory, {suffix})]
    return (images or [root])[0], (labels or images or [root])[0]


def _strip_image_suffix(line: str) -> str:
    stem, dot, suffix = line.removeprefix("./").rpartition(".")
    return stem if f"{dot}{suffix.lower()}" in IMAGE_SUFFIXES else f"{stem}{dot}{suffix}"
