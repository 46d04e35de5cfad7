"""Directory traversal that skips hidden files, file manager metadata and the output of earlier runs."""

import os
import re
from collections.abc import Collection, Iterator
from pathlib import Path

from sfodkit.errors import format_names
from sfodkit.runtime.files import RUN_MARKER
from sfodkit.runtime.logging import log

IMAGE_SUFFIXES = frozenset(
    f".{extension}"
    for extension in "avif bmp dng heic heif hif j2k jfif jp2 jpe jpeg jpg mpo pgm png ppm tif tiff webp".split()  # noqa: SIM905
)
VIDEO_SUFFIXES = frozenset(
    f".{extension}"
    for extension in (  # noqa: SIM905
        "264 265 3g2 3gp asf avi dav divx dv f4v flv gif h264 h265 hevc insv ivf m2t m2ts m2v m4v mjpeg mjpg mkv mod "
        "mov mp4 mpeg mpg mts mxf nut ogv qt rm rmvb tod ts vob webm wmv y4m"
    ).split()
)
MEDIA_SUFFIXES = IMAGE_SUFFIXES | VIDEO_SUFFIXES
LABEL_SUFFIXES = frozenset({".data", ".json", ".names", ".txt", ".xml", ".yaml", ".yml"})
NON_MEDIA_SUFFIXES = LABEL_SUFFIXES | {
    ".aae",
    ".cache",
    ".csv",
    ".db",
    ".ini",
    ".jsonl",
    ".md",
    ".npy",
    ".pt",
    ".rst",
    ".xmp",
}
METADATA_DIRECTORIES = ("__MACOSX", "@eaDir")
# Runs from before RUN_MARKER existed: the entries that a run has at least, and those that it may also have.
UNMARKED_RUN_CONTENTS = (
    ({"masks", "overlays"}, set[str]()),
    ({"samples.jpg"}, set[str]()),
    ({"before-after.jpg", "clear", "foggy"}, {"train", "adapt"}),
    ({"predictions.json"}, {"images", "videos", "labels", "classes.txt"}),
)
UNMARKED_RUN_NAME = re.compile(r"(demo|inspect|predict|priors)\d*")
ULTRALYTICS_TASKS = ("classify", "detect", "obb", "pose", "segment")


def find_files(directory: Path, suffixes: Collection[str] = IMAGE_SUFFIXES) -> list[Path]:
    """Return the files under `directory` with one of `suffixes`, recursively and in sorted order."""
    return [parent / name for parent, name in _walk_files(directory) if _get_suffix(name) in suffixes]


def find_media(directory: Path, suffixes: Collection[str] = IMAGE_SUFFIXES) -> list[Path]:
    """Return the same files as `find_files`, and warn about other files that may be unsupported images."""
    media_files, other_names = [], []
    for parent, name in _walk_files(directory):
        if (suffix := _get_suffix(name)) in suffixes:
            media_files.append(parent / name)
        elif suffix not in NON_MEDIA_SUFFIXES:
            other_names.append(name)
    if other_names:
        log.warning(
            f"Left out {len(other_names)} file(s) of another type in {directory}: {format_names(other_names, 5)}"
        )
    return media_files


def has_media(directory: Path) -> bool:
    return any(_get_suffix(name) in MEDIA_SUFFIXES for _, name in _walk_files(directory))


def walk_all(directory: Path, ancestors: frozenset[Path] = frozenset()) -> Iterator[Path]:
    """Yield every file and directory under `directory`, including hidden ones and those of runs."""
    if (real_path := directory.resolve()) not in ancestors:  # otherwise a link forms a cycle
        for entry in _scan_directory(directory):
            yield (path := directory / entry.name)
            if entry.is_dir():
                yield from walk_all(path, ancestors | {real_path})


def list_subdirectories(directory: Path) -> dict[str, Path]:
    return {entry.name: directory / entry.name for entry in _list_entries(directory) if entry.is_dir()}


def list_files(directory: Path, suffixes: Collection[str]) -> list[Path]:
    """Return the files directly in `directory` that have one of `suffixes`."""
    return [
        directory / entry.name
        for entry in _list_entries(directory)
        if _get_suffix(entry.name) in suffixes and entry.is_file()
    ]


def find_child(directory: Path, *names: str) -> Path | None:
    """Return the path of the first of `names` that exists in `directory`, matched case-insensitively."""
    names_by_key = {entry.name.casefold(): entry.name for entry in _list_entries(directory)}
    return next((directory / names_by_key[name.casefold()] for name in names if name.casefold() in names_by_key), None)


def _get_suffix(name: str) -> str:
    return name[name.rfind(".") :].lower()


def _list_entries(directory: Path) -> list[os.DirEntry[str]]:
    return _filter_visible(_scan_directory(directory))


def _scan_directory(directory: Path) -> list[os.DirEntry[str]]:
    if not directory.is_dir():
        return []
    with os.scandir(directory) as entries:  # unlike Path.iterdir, this needs no stat call per entry
        return sorted(entries, key=lambda entry: entry.name)


def _filter_visible(entries: list[os.DirEntry[str]]) -> list[os.DirEntry[str]]:
    return [entry for entry in entries if not entry.name.startswith(".") and entry.name not in METADATA_DIRECTORIES]


def _walk_files(directory: Path, ancestors: frozenset[Path] = frozenset()) -> Iterator[tuple[Path, str]]:
    if (real_path := directory.resolve()) in ancestors:  # a link forms a cycle
        return
    entries = _scan_directory(directory)
    if ancestors and _is_run_directory(real_path, {entry.name for entry in entries}):
        log.info(f"Left out the run directory {directory}")
        return
    for entry in _filter_visible(entries):
        if entry.is_dir():
            yield from _walk_files(directory / entry.name, ancestors | {real_path})
        else:
            yield directory, entry.name


def _is_run_directory(directory: Path, names: set[str]) -> bool:
    """Return whether `directory` is a run's output. An input directory may have the same name or similar entries."""
    if RUN_MARKER in names or _is_ultralytics_run(directory, names):
        return True
    visible = {name for name in names if not name.startswith(".")}
    if not any(required <= visible <= required | optional for required, optional in UNMARKED_RUN_CONTENTS):
        return False
    if directory.parent.name == "runs" and UNMARKED_RUN_NAME.fullmatch(directory.name):
        return True
    if (predictions := directory / "predictions.json").is_file():
        with predictions.open("rb") as file:
            return b'"category_name"' in file.read(1 << 12)
    return len(visible) > 1


def _is_ultralytics_run(directory: Path, names: set[str]) -> bool:
    if directory.parent.name in ULTRALYTICS_TASKS and directory.parent.parent.name == "runs":
        return True
    return {"args.yaml", "weights"} <= names and "images" not in names
