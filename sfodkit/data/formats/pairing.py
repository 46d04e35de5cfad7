"""Pairing labels with images by relative path, never with a file of the same name in another directory."""

import os
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path, PurePosixPath
from unicodedata import normalize

from more_itertools import map_reduce

from sfodkit.data.dataset import subsample_evenly
from sfodkit.data.splits import are_conflicting_subsets, get_split_role, get_subset_key
from sfodkit.errors import SfodkitError, format_names

MAX_SAMPLED_NAMES = 200
Parts = tuple[str, ...]


def normalise_path(name: str) -> str:
    """Return `name` in NFC with forward slashes. macOS stores file names decomposed, unlike most label files."""
    return normalize("NFC", name.replace("\\", "/"))


def index_by_relative_stem(paths: Iterable[Path], root: Path) -> dict[str, Path]:
    """Return `paths` keyed by their path under `root`, without the suffix."""
    paths_by_stem: dict[str, Path] = {}
    for path in paths:
        key = normalise_path("/".join([*path.parts[len(root.parts) : -1], path.stem]))
        if (other := paths_by_stem.setdefault(key, path)) != path:
            raise SfodkitError(f"{other} and {path} have the same name, so their labels are ambiguous")
    return paths_by_stem


def pair_by_stem[Label](stems: Iterable[str], entries: Mapping[str, Label]) -> dict[str, Label]:
    """Return the value in `entries` for each relative stem in `stems` that has one.

    If only one side has subdirectories, base names are matched instead, and must be unique.
    """
    stems = list(stems)
    if any("/" in key for key in stems) == any("/" in key for key in entries):
        return {key: entries[key] for key in stems if key in entries}
    stems_by_name, entry_keys_by_name = (_group_by_name(index) for index in (stems, entries))
    common_names = [name for name in stems_by_name if name in entry_keys_by_name]
    for keys in (index[name] for name in common_names for index in (stems_by_name, entry_keys_by_name)):
        if len(keys) > 1:
            raise SfodkitError(
                f"{format_names(keys, 3)} have the same name, so pairing images with labels is ambiguous; use the "
                "same subdirectories for the images and the labels"
            )
    return {stems_by_name[name][0]: entries[entry_keys_by_name[name][0]] for name in common_names}


class ImageFinder:
    """Resolves the image `names` that the file `source` lists. All of them must be under one directory."""

    def __init__(self, source: Path, names: Sequence[str]) -> None:
        self.source, self.names = source, names
        self._parts = [PurePosixPath(normalise_path(name)).parts for name in names]
        self._listings: dict[Path, dict[str, list[str]]] = {}

    def find_files(self, search_groups: Iterable[Sequence[Path]]) -> list[Path | None] | None:
        """Return the file of each name, or None if no directory contains any. Earlier `search_groups` take precedence.

        Paths from another machine or tool are stripped of leading components, the same number from each.
        """
        search_groups, sampled_parts = list(search_groups), subsample_evenly(self._parts, MAX_SAMPLED_NAMES)
        for strip_count in range(max(map(len, sampled_parts), default=0)):
            for directories in search_groups:
                matches = {
                    directory: {self._resolve_path(directory, parts, strip_count) for parts in sampled_parts} - {None}
                    for directory in directories
                }
                if max_count := max(map(len, matches.values()), default=0):
                    return self._resolve_all(
                        [directory for directory in matches if len(matches[directory]) == max_count], strip_count
                    )
        return None if self.names else []

    def _resolve_all(self, directories: Sequence[Path], strip_count: int) -> list[Path | None]:
        files, *others = (
            [self._resolve_path(directory, parts, strip_count) for parts in self._parts] for directory in directories
        )
        if any(
            first_file and other_file and not first_file.samefile(other_file)
            for other in others
            for first_file, other_file in zip(files, other)
        ):
            raise SfodkitError(
                f"the images that {self.source} lists match several directories ({format_names(directories)}); add "
                ":images=DIRECTORY to the dataset's path"
            )
        parts_by_file: dict[Path, Parts] = {}
        for parts, file in zip(self._parts, files):
            if file and strip_count and (other := parts_by_file.setdefault(file, parts)) != parts:
                raise SfodkitError(
                    f"{self.source} names both {'/'.join(other)} and {'/'.join(parts)}, and only {file} exists; "
                    "keep the images' subdirectories"
                )
        return files

    def _resolve_path(self, directory: Path, parts: Parts, strip_count: int) -> Path | None:
        if strip_count >= len(parts) or (strip_count and self._is_other_subset(parts[:strip_count], directory)):
            return None
        for part in parts[strip_count:]:
            if part == ".." or re.fullmatch(r"/+|[A-Za-z]:", part):
                directory = directory / (f"{part}/" if part.endswith(":") else part)
            elif len(names := self._match_entries(directory, part)) == 1:
                directory = directory / names[0]
            else:
                return None
        return directory if directory.is_file() else None

    def _is_other_subset(self, stripped_parts: Parts, directory: Path) -> bool:
        """Return whether the `stripped_parts` of a name refer to another split or camera than `directory`."""
        absolute_path = directory.absolute()
        subset_names = [name for name in stripped_parts[-2:] if get_subset_key(name) and not name.isdecimal()]
        if not subset_names or get_subset_key(subset_names[-1]) in map(get_subset_key, absolute_path.parts[-2:]):
            return False
        exists = any((parent / subset_names[-1]).is_dir() for parent in (absolute_path, absolute_path.parent))
        return (
            exists
            or any(are_conflicting_subsets(subset_names[-1], name) for name in absolute_path.parts[-2:])
            or bool(get_split_role(absolute_path.name))
        )

    def _match_entries(self, directory: Path, name: str) -> list[str]:
        """Return the entries of `directory` that equal `name`, or else those that equal it case-insensitively."""
        if directory not in self._listings:
            readable = directory.is_dir() and os.access(directory, os.R_OK)
            entries = os.listdir(directory) if readable else ()  # noqa: PTH208
            self._listings[directory] = map_reduce(entries, lambda entry: normalise_path(entry).casefold())
        matches = self._listings[directory].get(name.casefold(), [name])
        return [entry for entry in matches if normalise_path(entry) == name] or matches


def _group_by_name(keys: Iterable[str]) -> dict[str, list[str]]:
    return map_reduce(keys, lambda key: key.rpartition("/")[2])
