"""Resolving a dataset argument (`cityscapes`, `clips/:stride=5`, `data.yaml`) to images or labels."""

import os
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from more_itertools import map_reduce

from sfodkit.data.catalog import CATALOG
from sfodkit.data.dataset import Dataset
from sfodkit.data.formats import FORMATS, Format
from sfodkit.data.formats.directory import Unlabelled, build_image_refs
from sfodkit.data.formats.labelme import LabelMe
from sfodkit.data.io.archives import extract_archive, is_unsupported_archive
from sfodkit.data.io.images import ImageRef
from sfodkit.data.io.walking import LABEL_SUFFIXES, MEDIA_SUFFIXES, VIDEO_SUFFIXES, list_files, list_subdirectories
from sfodkit.data.splits import get_split_role
from sfodkit.errors import NoLabels, SfodkitError
from sfodkit.runtime.files import PathLike
from sfodkit.runtime.logging import log

type Data = PathLike | Dataset
type Images = PathLike | Dataset | Sequence[PathLike | ImageRef]


@dataclass(frozen=True)
class Location:
    """The candidate paths of a dataset, and its reader options."""

    name: str
    candidates: list[Path]  # in order of precedence
    options: dict[str, str]

    @property
    def path(self) -> Path:
        return next((candidate for candidate in self.candidates if candidate.exists()), self.candidates[:2][-1])


def split_options(data: PathLike) -> tuple[str, dict[str, str]]:
    """Split `data` of the form PATH:key=value,key=value into the path and its options."""
    text = os.fspath(data)
    match = re.fullmatch(r"(.+):(\w+=[^,:]*(?:,\w+=[^,:]*)*)", text)
    if not match or Path(text).exists():
        return text, {}
    return match[1], dict(option.split("=", 1) for option in match[2].split(","))


def locate_dataset(data: PathLike, datasets: PathLike | None = None) -> Location:
    """Resolve `data` as a path, or else as a name under `datasets`, $SFODKIT_DATASETS or ./datasets."""
    name, options = split_options(data)
    if not name:
        raise SfodkitError("the path of a dataset is empty")
    candidates, entry = [Path(name).expanduser()], CATALOG.get(name)
    if len(candidates[0].parts) == 1:
        datasets_root = Path(datasets or os.environ.get("SFODKIT_DATASETS") or "datasets").expanduser()
        candidates += [datasets_root / directory for directory in (entry.directory_names if entry else [name])]
    return Location(name, candidates, (entry.options if entry else {}) | options)


def open_format(data: PathLike, split: str, datasets: PathLike | None = None, labelled: bool = True) -> Format:
    """Return the reader for `split` of `data`.

    Unless `labelled`, a directory without named splits is read as unlabelled images, even if it has label files.
    """
    location = locate_dataset(data, datasets)
    path, entry = location.path, CATALOG.get(location.name)
    if not path.exists() and not entry:
        hint = "" if path == Path(location.name).expanduser() else f" (also looked for {path})"
        raise SfodkitError(f"not found: {location.name}{hint}")
    content_path = _extract_if_archive(path)
    format, root = _detect_format(content_path, labelled) if path.exists() else (None, path)
    if format is Unlabelled and path == location.candidates[0]:  # an explicit path overrides a catalog name
        return Unlabelled(content_path, {"split": split} | split_options(data)[1])
    if entry and format in (None, Unlabelled):
        raise SfodkitError(
            f"dataset '{location.name}' not found: expected {path}/ with {entry.layout}; get it from {entry.url}, "
            "or point --datasets at its parent directory"
        )
    if format is None:
        raise SfodkitError(f"{path} is not an image, a video, a list of them, a data.yaml or a JSON or XML label file")
    return format(root, {"split": split} | location.options)


def open_dataset(data: Data, split: str = "val", datasets: PathLike | None = None) -> Dataset:
    """Read the labels of a dataset, given by path or by name. The layout is recognised from the path."""
    if isinstance(data, Dataset):
        return data
    if not isinstance(data, str | os.PathLike):
        raise NoLabels(f"expected the path or name of a labelled dataset, or a Dataset, got {type(data).__name__}")
    dataset = open_format(data, split, datasets).read()
    if (path := locate_dataset(data, datasets).path).suffix.lower() == ".zip":
        dataset = replace(dataset, path=path)
    for reason, count in dataset.left_out.items():
        log.info(f"Noted in the {dataset.split} split: {count} {reason}")
    return dataset


def list_images(
    data: Images, split: str = "train", datasets: PathLike | None = None, every_frame: bool = False
) -> list[ImageRef]:
    """Return the images of a directory, list, video or dataset, without their labels.

    Long videos are subsampled, unless `data` has a stride or `every_frame` is set. With `every_frame`, frames are not
    cached, so they are fast to read only in order.
    """
    if isinstance(data, Dataset):
        images = [sample.image for sample in data.samples]
    elif isinstance(data, str | os.PathLike):
        reader = open_format(data, split, datasets, labelled=False)
        images = reader.list_images(every_frame) if isinstance(reader, Unlabelled) else reader.list_images()
    else:
        parts = list(_flatten_parts(data))
        videos = [Path(part) for part in parts if _is_video(part)]
        # All videos are listed together, since MAX_FRAMES limits their total.
        frames = map_reduce(build_image_refs(videos, None, every_frame), lambda image: image.path)
        images = []
        for part in parts:
            if isinstance(part, ImageRef):
                images.append(part)
            else:
                images += frames[Path(part)] if _is_video(part) else list_images(part, split, datasets, every_frame)
    if not images:
        raise SfodkitError(f"found no images in {data}")
    return images


def _flatten_parts(data: Any) -> Iterator[Any]:
    if isinstance(data, str | os.PathLike | ImageRef | Dataset):
        yield data
    elif isinstance(data, Iterable) and not isinstance(data, bytes) and not _is_numeric_array(data):
        for part in data:
            yield from _flatten_parts(part)
    else:
        raise SfodkitError(
            f"expected the path of an image, a video, a directory or a dataset, or a list of paths, got "
            f"{type(data).__name__}; only predict takes images in memory, so save them to a directory first"
        )


def _is_numeric_array(data: Any) -> bool:
    """Return whether `data` is a tensor or an array of numbers, and not an array of paths."""
    return hasattr(data, "dtype") and getattr(data.dtype, "kind", "f") not in "OUT"


def _extract_if_archive(path: Path) -> Path:
    if path.is_file() and path.suffix.lower() == ".zip":
        return extract_archive(path)
    if path.is_file() and path.suffix.lower() not in MEDIA_SUFFIXES and is_unsupported_archive(path):
        raise SfodkitError(f"{path} is an archive, and only .zip files are read; extract it and give the directory")
    return path


def _is_video(part: object) -> bool:
    return isinstance(part, str | os.PathLike) and Path(part).suffix.lower() in VIDEO_SUFFIXES and Path(part).is_file()


def _get_wrapped_directory(path: Path) -> Path | None:
    """Return the only subdirectory of `path`, if `path` has no other data and matches no format."""
    if len(subdirectories := list_subdirectories(path)) != 1 or list_files(path, MEDIA_SUFFIXES | LABEL_SUFFIXES):
        return None
    ((name, directory),) = subdirectories.items()
    is_layout = get_split_role(name) or any(
        format.matches_path(path) for format in FORMATS if format not in (LabelMe, Unlabelled)
    )
    return None if is_layout else directory


def _detect_format(path: Path, labelled: bool) -> tuple[type[Format] | None, Path]:
    """Return the format of `path` and its root. A single subdirectory is tried too, since archives often add one."""
    if (inner_path := _get_wrapped_directory(path)) and (result := _detect_format(inner_path, labelled))[
        0
    ] is not Unlabelled:
        return result
    inspect_files = labelled and path.is_dir()
    matching_formats = (
        candidate
        for candidate in FORMATS
        if candidate.matches_path(path)
        or (inspect_files and candidate.has_priority and candidate.may_contain_labels(path))
    )
    format = next(matching_formats, None)
    if format is not Unlabelled or not path.is_dir():
        return format, path
    if len(subdirectories := list_subdirectories(path)) == 1 and not list_files(path, MEDIA_SUFFIXES):
        inner_format, root = _detect_format(next(iter(subdirectories.values())), labelled=False)
        if inner_format is not Unlabelled:
            return inner_format, root
    roots = [] if not labelled else [path, *subdirectories.values()] if len(subdirectories) == 1 else [path]
    fallbacks = ((candidate, root) for root in roots for candidate in FORMATS if candidate.may_contain_labels(root))
    return next(fallbacks, (format, path))
