"""Selecting one split among the media files of a directory whose layout is not recognised."""

from collections.abc import Sequence
from pathlib import Path

from more_itertools import map_reduce

from sfodkit.data.io.walking import list_files, list_subdirectories
from sfodkit.data.splits import get_split_role, get_subset_key

INDEX_SUFFIXES = (".txt", ".csv", ".tsv", ".jsonl", ".lst")


def group_by_split(files: Sequence[Path], root: Path) -> dict[str | None, list[Path]]:
    """Group `files` by the split that their paths name, with None for no split. Empty unless two splits occur.

    The outermost directory that distinguishes splits decides, so the class directory val/train/ belongs to val.
    File names decide only if every one of them names a split.
    """
    directory_roles = {
        directory: list(filter(None, map(get_split_role, directory.relative_to(root).parts)))
        for directory in {file.parent for file in files}
    }
    for depth in range(max(map(len, directory_roles.values()), default=0)):
        roles = {directory: names[depth] for directory, names in directory_roles.items() if depth < len(names)}
        if len(set(roles.values())) > 1:
            return map_reduce(files, lambda file: roles.get(file.parent))  # noqa: B023
    if all(get_split_role(file.stem) for file in files):
        groups: dict[str | None, list[Path]] = map_reduce(files, lambda file: get_split_role(file.stem))
        return groups if len(groups) > 1 else {}
    return {}


def find_split_indexes(root: Path) -> dict[str, Path]:
    """Return files such as train.txt and val.csv by split. Empty unless two splits have one."""
    inner_directories = [
        path for name, path in list_subdirectories(root).items() if name == "splits" or not get_subset_key(name)
    ]
    indexes: dict[str, Path] = {}
    for directory in (root, *inner_directories):
        for file in sorted(list_files(directory, INDEX_SUFFIXES), key=lambda file: file.suffix != ".txt"):
            if (role := get_split_role(file.stem)) and get_subset_key(file.stem) == (role,):
                indexes.setdefault(role, file)
    return indexes if len(indexes) > 1 else {}
