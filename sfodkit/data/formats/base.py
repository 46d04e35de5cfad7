"""The base class of the dataset format readers."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar

from more_itertools import map_reduce

from sfodkit.data.dataset import Dataset, Sample, clip_to_image
from sfodkit.data.io.images import ImageRef
from sfodkit.data.io.walking import IMAGE_SUFFIXES, LABEL_SUFFIXES, find_files, find_media
from sfodkit.data.names import normalise_class_name
from sfodkit.data.splits import SPLIT_FALLBACKS, WHOLE_SPLIT, find_splits, get_split_role
from sfodkit.errors import SfodkitError, UnreadableImage, build_unknown_name_error, format_names
from sfodkit.runtime.logging import log, track_progress

MISSING_IMAGES = "labelled images whose file is missing"


class Format(ABC):
    """A reader for one split of a dataset format."""

    title: ClassVar[str]
    defaults: ClassVar[dict[str, str]] = {}  # the options that may follow the path, besides `split`
    names: ClassVar[tuple[str, ...]] = ()  # class names, if the format fixes them
    has_priority: ClassVar[bool] = False  # whether `may_contain_labels` precedes later formats' `matches_path`
    # Set by `read_samples` if the label files declare them.
    background_names: tuple[str, ...] = ()
    categories: Mapping[Any, str] | None = None

    def __init__(self, path: Path, options: Mapping[str, str]) -> None:
        for name in options.keys() - {"split", *self.defaults}:
            raise build_unknown_name_error(f"{self.title} option", name, ["split", *self.defaults])
        self.path = path
        self.options = self.defaults | dict(options)
        self.split = options["split"]  # `select_split` replaces it with the dataset's name for the split
        self.splits: tuple[str, ...] = ()  # all splits of the dataset
        self.left_out: Counter[str] = Counter()

    @staticmethod
    @abstractmethod
    def matches_path(path: Path) -> bool:
        """Return whether `path` has this format. A directory is classified by its entry names."""

    @classmethod
    def may_contain_labels(cls, path: Path) -> bool:
        """Return whether the image directory `path` has label files of this format. This may open a file."""
        return False

    @abstractmethod
    def list_images(self) -> list[ImageRef]:
        """Return the images of the split, without opening a label file."""

    @abstractmethod
    def read_samples(self) -> Iterable[Sample]:
        """Return the images of the split with their labels."""

    def list_label_files(self) -> list[Path]:
        """Return every file that may contribute labels, including masks."""
        return find_files(self.path, LABEL_SUFFIXES | IMAGE_SUFFIXES) if self.path.is_dir() else [self.path]

    def read(self) -> Dataset:
        """Read the split, clip its boxes, and collect its class names."""
        samples = []
        for sample in track_progress(self.read_samples(), "Reading labels"):
            try:
                samples.append(clip_to_image(sample, self.left_out))
            except UnreadableImage:
                if sample.image.path.exists():
                    raise
                self.left_out[MISSING_IMAGES] += 1
        if not samples:
            raise SfodkitError(f"{self.path} has no labelled images in its {self.split} split (read as {self.title})")
        declared_names = self.categories.values() if self.categories else self.names
        used_names = {item.name for sample in samples for item in sample.objects if item.name is not None}
        for similar_names in map_reduce(sorted(used_names - set(declared_names)), normalise_class_name).values():
            if len(similar_names) > 1:
                log.warning(f"{format_names(similar_names)} count as different classes; --class-map merges them")
        names = tuple(dict.fromkeys([*declared_names, *sorted(used_names)]))
        categories = {str(key): name for key, name in (self.categories or dict(enumerate(names, 1))).items()}
        metadata = self.background_names, categories, +self.left_out, self.splits
        return Dataset(self.title, self.path, self.split, names, samples, *metadata)

    def get_choice(self, option: str, choices: Sequence[str]) -> str:
        """Return the value of `option`, after checking that it is in `choices`."""
        if self.options[option] not in choices:
            raise build_unknown_name_error(option, self.options[option], choices)
        return self.options[option]

    def select_split(self, splits: Mapping[str, Any]) -> Any:
        """Return the value in `splits` for the requested split. A single split serves as both train and val."""
        requested, self.splits = self.options["split"], tuple(splits)
        matches = find_splits(requested, splits) or (
            list(splits) if len(splits) == 1 and requested in SPLIT_FALLBACKS else []
        )
        if len(matches) != 1:
            problem = f"several {requested} splits" if matches else f"no {requested} split"
            raise SfodkitError(
                f"{self.path} has {problem}; choose one of [{', '.join(sorted(splits))}] as in {self.path}:split=NAME"
            )
        self.split = matches[0]
        if requested in SPLIT_FALLBACKS and (
            other_splits := [
                name for name in splits if name not in (self.split, WHOLE_SPLIT) and not get_split_role(name)
            ]
        ):
            log.info(
                f"Reading the {self.split} split; {self.path} also has {format_names(other_splits)}, for :split=NAME"
            )
        return splits[self.split]


def list_image_refs(directory: Path) -> list[ImageRef]:
    return [ImageRef(path) for path in find_media(directory)]
