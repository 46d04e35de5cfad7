"""Images without labels: a directory, a text list, a video or one image."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import ClassVar

from sfodkit.data.dataset import Sample
from sfodkit.data.formats.base import Format
from sfodkit.data.formats.pairing import ImageFinder
from sfodkit.data.formats.parsing import read_lines
from sfodkit.data.formats.split_files import find_split_indexes, group_by_split
from sfodkit.data.io.images import ImageRef
from sfodkit.data.io.video import Video, list_frames
from sfodkit.data.io.walking import IMAGE_SUFFIXES, MEDIA_SUFFIXES, find_media
from sfodkit.data.splits import SPLIT_FALLBACKS, WHOLE_SPLIT, find_splits
from sfodkit.errors import NoLabels, SfodkitError
from sfodkit.runtime.logging import log


class Unlabelled(Format):
    title = "unlabelled images"
    defaults: ClassVar = {"stride": ""}

    @staticmethod
    def matches_path(path: Path) -> bool:
        return path.is_dir() or path.suffix.lower() in {*MEDIA_SUFFIXES, ".txt"} or Video(path).count_packets() > 0

    def list_media(self) -> list[Path]:
        if self.path.is_dir():
            files = find_media(self.path, MEDIA_SUFFIXES)
            return files if self.options["split"] == WHOLE_SPLIT else self._filter_by_split(files)
        return read_file_list(self.path) if self.path.suffix.lower() == ".txt" else [self.path]

    def _filter_by_split(self, files: list[Path]) -> list[Path]:
        """Return the `files` of the requested split. Files outside any split belong to both train and val."""
        groups = group_by_split(files, self.path)
        if not groups:
            return self._read_train_index(files) if self.options["split"] == "train" else files
        unassigned = groups.pop(None, []) if self.options["split"] in SPLIT_FALLBACKS else []
        splits = {name: group for name, group in groups.items() if name}
        is_named = find_splits(self.options["split"], splits)
        selected = {*unassigned, *(self.select_split(splits) if is_named or not unassigned else [])}
        log.warning(
            f"Reading the {self.split} split of {self.path}, without {len(files) - len(selected)} file(s) of other "
            f"splits; {self.path}:split={WHOLE_SPLIT} reads all"
        )
        return [file for file in files if file in selected]

    def _read_train_index(self, files: list[Path]) -> list[Path]:
        """Return `files`, or only the train split's if index files such as train.txt and val.txt divide them."""
        if not files or not (indexes := find_split_indexes(self.path)):
            return files
        index = self.select_split(indexes)
        with suppress(SfodkitError):
            if index.suffix == ".txt":
                train_files = read_file_list(index, self.path)
                log.warning(f"Reading the files that {index} lists; {self.path}:split={WHOLE_SPLIT} reads all")
                return train_files
        raise SfodkitError(
            f"{self.path} is divided into splits by {', '.join(file.name for file in indexes.values())}, but "
            f"{index.name} is not a list of image paths; pass a text file with one path per line, or "
            f"{self.path}:split={WHOLE_SPLIT} to read every split"
        )

    def list_images(self, every_frame: bool = False) -> list[ImageRef]:
        stride = self.options["stride"]
        if stride and (not stride.isdecimal() or int(stride) < 1):
            raise SfodkitError(f"stride must be a positive integer, got '{stride}'")
        return build_image_refs(self.list_media(), int(stride) if stride else None, every_frame)

    def read_samples(self) -> Iterable[Sample]:
        raise NoLabels(
            f"found no labels in {self.path}; expected a dataset's root directory, a data.yaml or a COCO JSON"
        )


def build_image_refs(files: Sequence[Path], stride: int | None, every_frame: bool) -> list[ImageRef]:
    """Return an `ImageRef` for each image in `files`, and for the sampled frames of each video."""
    frames = list_frames([file for file in files if file.suffix.lower() not in IMAGE_SUFFIXES], stride, every_frame)
    return [ImageRef(file, frame) for file in files for frame in frames.get(file, [None])]


def read_file_list(list_file: Path, *roots: Path) -> list[Path]:
    """Return the files that `list_file` names, one path per line.

    A path is absolute, or relative to the directory of `list_file`, to one of `roots` or to the working directory.
    """
    locations = {line.strip('"'): location for location, line in read_lines(list_file) if not line.startswith("#")}
    names = [str(Path(name).expanduser()) if name.startswith("~/") else name for name in locations]
    search_groups = [[root] for root in (list_file.parent, *roots, Path())]
    files: dict[str, Path | None] = {}
    for absolute in (True, False):
        group_names = [name for name in names if Path(name).is_absolute() == absolute]
        files |= dict(zip(group_names, ImageFinder(list_file, group_names).find_files(search_groups) or ()))
    for name, location in zip(names, locations.values()):
        if not files.get(name):
            raise SfodkitError(f"{list_file}, {location}: file not found: {name}")
    return list(dict.fromkeys(filter(None, map(files.get, names))))
