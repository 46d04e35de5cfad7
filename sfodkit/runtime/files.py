"""The cache directory, and atomic file writes."""

import csv
import io
import json
import os
import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from uuid import uuid4

from platformdirs import user_cache_path

type PathLike = str | os.PathLike[str]
INTERNAL_PREFIX = ".sfodkit-"
TEMPORARY_PREFIX, RUN_MARKER = f"{INTERNAL_PREFIX}draft-", f"{INTERNAL_PREFIX}run"


def get_cache_root() -> Path:
    """Return $SFODKIT_CACHE, or by default the user's cache directory for sfodkit."""
    return Path(os.environ.get("SFODKIT_CACHE") or user_cache_path("sfodkit"))


def get_cache_directory(name: str) -> Path:
    """Return a directory in the cache, or a temporary one that lasts until exit if the cache is not writable."""
    directory = get_cache_root().absolute() / name
    with suppress(OSError):
        directory.mkdir(parents=True, exist_ok=True)
    return directory if os.access(directory, os.W_OK) else Path(_get_fallback_directory(name).name)


@cache
def _get_fallback_directory(name: str) -> TemporaryDirectory[str]:
    return TemporaryDirectory(prefix=f"sfodkit-{name}-")


@contextmanager
def write_atomically(path: PathLike, sync: bool = True) -> Iterator[Path]:
    """Yield a temporary path that replaces `path` once the block succeeds. A write error names `path`.

    With `sync`, the content reaches the disk before the rename, so that a power failure cannot leave an empty file.
    """
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name(f"{TEMPORARY_PREFIX}{uuid4().hex}{path.suffix}")
    try:
        with _attribute_write_errors(path, temporary_path):
            yield temporary_path
            if sync:
                _sync_file(temporary_path)
            temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


@contextmanager
def write_directory_atomically(path: PathLike) -> Iterator[Path]:
    """Yield a temporary directory whose files move into `path` once the block succeeds."""
    path = Path(path)
    is_new = not path.exists()
    path.mkdir(parents=True, exist_ok=True)
    try:
        with TemporaryDirectory(prefix=TEMPORARY_PREFIX, dir=path) as name, _attribute_write_errors(path, Path(name)):
            yield Path(name)
            files = sorted(Path(name).iterdir(), key=lambda file: file.name == "config.json")  # it marks completion
            for file in filter(Path.is_file, files):
                _sync_file(file)
            for file in files:
                file.replace(path / file.name)
    finally:
        if is_new:
            with suppress(OSError):  # succeeds only if the directory is still empty
                path.rmdir()


@contextmanager
def write_buffered(path: PathLike, sync: bool = True) -> Iterator[io.BytesIO]:
    """Yield a buffer that is then written atomically. Torch and Pillow hide the errors of direct writes."""
    file = io.BytesIO()
    yield file
    with write_atomically(path, sync) as temporary_path:
        temporary_path.write_bytes(file.getvalue())


def copy_file(source: PathLike, destination: PathLike) -> Path:
    """Copy `source` atomically, and return `destination`."""
    with write_atomically(destination, sync=False) as temporary_path:
        shutil.copyfile(source, temporary_path)
    return Path(destination)


def write_text(path: PathLike, text: str) -> None:
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(text, encoding="utf-8", errors="backslashreplace")


def write_json(path: PathLike, content: Any) -> None:
    write_text(path, json.dumps(content, indent=1, allow_nan=False) + "\n")


def write_csv(path: PathLike, rows: Sequence[Mapping[str, Any]]) -> None:
    columns = list(dict.fromkeys(column for row in rows for column in row))
    with (
        write_atomically(path) as temporary_path,
        temporary_path.open("w", newline="", encoding="utf-8", errors="backslashreplace") as file,
    ):
        lines: list[list[Any]] = [columns, *([row.get(column) for column in columns] for row in rows)]
        csv.writer(file).writerows([_escape_formula(cell) for cell in line] for line in lines)


@contextmanager
def _attribute_write_errors(path: Path, temporary_path: Path) -> Iterator[None]:
    """Make an OSError name `path` if it names no file or `temporary_path`."""
    try:
        yield
    except OSError as error:
        names = [Path(str(name)) for name in (error.filename, error.filename2) if name]
        if names and not any(name.is_relative_to(temporary_path) for name in names):
            raise
        raise OSError(error.errno, f"cannot write ({error.strerror or error})", str(path)) from error


def _sync_file(path: Path) -> None:
    with path.open("r+b") as file:
        os.fsync(file.fileno())


def _escape_formula(cell: Any) -> Any:
    """Prefix a string `cell` with an apostrophe if a spreadsheet would evaluate it as a formula."""
    return f"'{cell}" if isinstance(cell, str) and cell.startswith(("=", "+", "-", "@", "\t", "\r")) else cell
