"""Formats with one label file per split, which references its images by path."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

from more_itertools import map_reduce

from sfodkit.data.formats.base import MISSING_IMAGES, Format, list_image_refs
from sfodkit.data.formats.pairing import ImageFinder
from sfodkit.data.io.images import ImageRef
from sfodkit.data.io.walking import list_files, list_subdirectories
from sfodkit.data.splits import WHOLE_SPLIT, are_conflicting_subsets, get_split_role, get_subset_key
from sfodkit.errors import NoLabels, SfodkitError

IMAGE_DIRECTORY_NAMES = ("images", "data", "Images", "JPEGImages", "imgs", "img")
MAX_LABEL_FILES = 40  # per directory; more indicates sidecar files or unrelated data


class IndexedFormat(Format):
    suffix: ClassVar[str]
    defaults: ClassVar = {"images": ""}

    @staticmethod
    @abstractmethod
    def contains_labels(file: Path) -> bool:
        """Return whether the header of `file` matches this format."""

    @abstractmethod
    def load_content(self) -> Any:
        """Return the content of `file`."""

    @abstractmethod
    def list_image_names(self) -> list[str]: ...

    @classmethod
    def may_contain_labels(cls, path: Path) -> bool:
        return any(map(cls.contains_labels, cls.find_nearby_files(path)))

    @classmethod
    def find_nearby_files(cls, root: Path) -> list[Path]:
        """Return the files with this format's suffix in `root` and in its annotation and split directories."""
        subdirectories = list_subdirectories(root)
        search_directories = [
            root,
            *(
                directory
                for name, directory in subdirectories.items()
                if get_split_role(name) or not get_subset_key(name)
            ),
        ]
        search_directories += [directory / "annotations" for directory in subdirectories.values()]
        groups = [list_files(search_directory, {cls.suffix}) for search_directory in search_directories]
        roboflow_files = [
            file
            for directory in subdirectories.values()
            if (file := directory / f"_annotations.coco{cls.suffix}").is_file()
        ]
        files = [file for group in groups if len(group) <= MAX_LABEL_FILES for file in group]
        return list(dict.fromkeys([*files, *roboflow_files]))

    @staticmethod
    def get_subset_name(file: Path, root: Path) -> str:
        """Return the subset that `file` labels, from its stem or else from a directory between `root` and it."""
        *directories, _ = file.relative_to(root).parts
        stem = file.stem.removeprefix("instances_").removeprefix("panoptic_")
        names = [name for name in (stem, *directories) if get_subset_key(name)]
        return next(filter(get_split_role, names), names[0] if names else WHOLE_SPLIT)

    @classmethod
    def get_named_role(cls, file: Path, root: Path) -> str | None:
        """Return "val" for val.json and for val/labels.json, but None for val_config.json."""
        role = get_split_role(cls.get_subset_name(file, root))
        return role if get_subset_key(file.stem) in ((), (role,)) else None

    def list_candidate_files(self) -> list[Path]:
        """Return the label files. A file whose name is exactly a split name is not opened."""
        files = self.find_nearby_files(self.path)
        return [file for file in files if self.get_named_role(file, self.path) or self.contains_labels(file)]

    def find_label_files_by_split(self) -> dict[str, Path]:
        groups = map_reduce(self.list_candidate_files(), lambda file: self.get_subset_name(file, self.path))
        files = {
            name if len(group) == 1 else file.relative_to(self.path).with_suffix("").as_posix(): file
            for name, group in groups.items()
            for file in group
        }
        # A split directory without a label file is listed too, so that its images can be read.
        directories = [name for name in list_subdirectories(self.path) if get_split_role(name) in ("train", "val")]
        unlabelled = [
            name
            for name in directories
            if get_split_role(name) not in map(get_split_role, files) and WHOLE_SPLIT not in files
        ]
        return files | {name: self.path / "annotations" / f"instances_{name}{self.suffix}" for name in unlabelled}

    @cached_property
    def file(self) -> Path:
        if self.path.is_dir():
            return self.select_split(self.find_label_files_by_split())
        parent = self.path.absolute().parent
        root = next(
            (directory.parent for directory in (parent, parent.parent) if get_split_role(directory.name)), parent
        )
        self.split = self.get_subset_name(self.path.absolute(), root)
        return self.path

    @cached_property
    def content(self) -> Any:
        if not self.file.is_file():
            raise NoLabels(f"label file not found: {self.file}")
        return self.load_content()

    def list_images(self) -> list[ImageRef]:
        if self.path.is_dir() and len(directories := self.find_split_directories()) == 1:
            return list_image_refs(directories[0])
        # Only the label file lists them.
        return [ImageRef(path) for _, path in self.pair_with_images(self.list_image_names())]

    def find_split_directories(self) -> list[Path]:
        """Return the image directories that are named after this split or contain only this split."""
        if self.options["images"]:
            return [Path(self.options["images"]).expanduser()]
        label_directory = self.file.absolute().parent
        key, split_root = (
            get_subset_key(self.split),
            label_directory.parent if label_directory.name.casefold() == "annotations" else label_directory,
        )
        if self.file.name in ("_annotations.coco.json", "coco.json") or key == get_subset_key(split_root.name) != ():
            return [_find_image_directory(split_root)]
        named_paths = [
            directory for directory in self._list_nearby_directories() if key == get_subset_key(directory.name) != ()
        ]
        exact_matches = [directory for directory in named_paths if directory.name.casefold() == self.split.casefold()]
        return [_find_image_directory(directory) for directory in exact_matches or named_paths]

    def pair_with_images[Entry](self, entries: Sequence[Entry]) -> list[tuple[Entry, Path]]:
        """Pair `entries`, ordered like `list_image_names`, with their files, and count the missing files."""
        paths = ImageFinder(self.file, self.list_image_names()).find_files(self._iter_search_groups())
        if paths is None:
            raise SfodkitError(f"found none of the images that {self.file} lists; add :images=DIRECTORY to its path")
        pairs = [(entry, path) for entry, path in zip(entries, paths) if path]
        for path, duplicates in map_reduce(pairs, lambda pair: pair[1]).items():
            if len(duplicates) > 1:
                raise SfodkitError(
                    f"{self.file} lists {path.name} {len(duplicates)} times; expected a unique path per image"
                )
        self.left_out[MISSING_IMAGES] = len(paths) - len(pairs)
        return pairs

    def _iter_search_groups(self) -> Iterator[list[Path]]:
        """Yield groups of image directories by precedence: this split's, the roots, then those of no other split."""
        yield (split_directories := self.find_split_directories())
        if self.options["images"]:
            return
        yield from ([directory] for root in self._list_roots() for directory in (_find_image_directory(root), root))
        other_stems = [file.stem for file in list_files(self.file.parent, {self.suffix}) if file != self.file]
        other_keys = {get_subset_key(name) for name in other_stems} - {(), get_subset_key(self.split)}
        unassigned = (
            nearby for nearby in self._list_nearby_directories() if get_subset_key(nearby.name) not in other_keys
        )
        yield (
            []
            if split_directories
            else [directory for directory in unassigned if not are_conflicting_subsets(directory.name, self.split)]
        )

    def _list_roots(self) -> list[Path]:
        """Return the candidate dataset roots. The parent of the label file's directory is one if that is for labels."""
        label_directory = self.file.absolute().parent
        return (
            [label_directory.parent, label_directory]
            if label_directory.name.casefold().startswith(("ann", "label", "json"))
            else [label_directory]
        )

    def _list_nearby_directories(self) -> list[Path]:
        search_directories = (
            search_directory
            for root in self._list_roots()
            for search_directory in dict.fromkeys([root, _find_image_directory(root)])
        )
        mask_directory = self.file.absolute().with_suffix("") if self.file.name.startswith("panoptic") else None
        return [
            directory
            for search_directory in search_directories
            for directory in list_subdirectories(search_directory).values()
            if directory != mask_directory
        ]


def _find_image_directory(directory: Path) -> Path:
    return next((directory / name for name in IMAGE_DIRECTORY_NAMES if (directory / name).is_dir()), directory)
