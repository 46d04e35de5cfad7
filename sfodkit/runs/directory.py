"""Creating, locking and reopening the output directory of a run or a probe."""

import os
import shutil
from collections.abc import Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path
from typing import Any

import yaml
from filelock import FileLock, Timeout

from sfodkit.config import Settings
from sfodkit.data import Dataset
from sfodkit.data.formats.parsing import locate_errors
from sfodkit.errors import SfodkitError
from sfodkit.runs.input_paths import WORKING_DIRECTORY, get_relative_path, rebase_input_paths
from sfodkit.runs.migrations import migrate_config
from sfodkit.runs.state import STATE_NAME
from sfodkit.runtime import distributed
from sfodkit.runtime.documents import load_yaml
from sfodkit.runtime.files import INTERNAL_PREFIX, RUN_MARKER, TEMPORARY_PREFIX, PathLike, write_text

RUN_FORMAT, PROBE_FORMAT = 2, 1
CONFIG_NAME, LOCK_NAME = "config.yaml", ".sfodkit-lock"
WEIGHTS_NAMES = {"adapt": "adapted.pt", "train": "trained.pt"}


@dataclass(frozen=True)
class ResumeInfo:
    """The output directory and stored config of the run to resume. `config` is empty for a new run."""

    out: PathLike | None
    config: Mapping[str, Any] = field(default_factory=dict)

    @classmethod
    def find(cls, command: str, out: PathLike | None, resume: bool) -> "ResumeInfo":
        """Load the config of the `command` run in `out`, by default the latest in runs/, if `resume` is set."""
        return distributed.run_on_main_process(lambda: cls._load_config(command, out, resume))

    @classmethod
    def _load_config(cls, command: str, out: PathLike | None, resume: bool) -> "ResumeInfo":
        if resume and out is None:
            config_paths = sorted(
                Path("runs").glob(f"{command}*/{CONFIG_NAME}"), key=lambda path: path.stat().st_mtime_ns
            )
            if not config_paths:
                raise SfodkitError(f"found no run to resume in runs/{command}*; pass its directory with --out")
            out = config_paths[-1].parent
        if not resume or out is None or not (path := Path(out, CONFIG_NAME)).is_file():
            check_output_directory(out)  # a run that was killed before it wrote its config restarts
            return cls(out)
        with locate_errors(path):
            config = dict(load_yaml(path))
        if config.get("command", "probe" if "probes" in config else None) != command:
            raise SfodkitError(f"cannot resume {out}: it contains no resumable {command} run")
        if command == "probe":
            return cls(out, config)
        if config.get("format") not in (1, RUN_FORMAT):
            raise SfodkitError(f"{path} has format {config.get('format')}, which requires a newer sfodkit")
        if Path(out, "results.json").exists() and not Path(out, STATE_NAME).exists():
            raise SfodkitError(f"cannot resume {out}: the run has finished, and its {STATE_NAME} is missing")
        return cls(out, rebase_input_paths(migrate_config(config) if config["format"] == 1 else config, Path(out)))

    def settings(self, settings_class: type[Settings]) -> dict[str, Any]:
        """Return the stored settings of `settings_class`, except `device`, and `arch` if it came from the weights."""
        excluded_keys = ("device", "arch") if self.config.get("weights") else ("device",)
        return {
            name: value
            for name, value in self.config.items()
            if name in settings_class.model_fields and name not in excluded_keys
        }

    def inputs(self, **user_inputs: Any) -> list[Any]:
        """Return the values of `user_inputs`, with each None replaced by the stored path."""
        objects = self.config.get("objects", ())
        for name in objects:
            if name != "val" and user_inputs.get(name) is None:
                raise SfodkitError(f"cannot resume {self.out}: '{name}' was a Python object; pass it again")
        paths = {name: path for name, path in self.config.items() if name not in objects}
        return [paths.get(name) if value is None else value for name, value in user_inputs.items()]


@contextmanager
def open_run_directory(
    command: str, resume_info: ResumeInfo, config: Mapping[str, Any], ignored_keys: Collection[str]
) -> Iterator[Path]:
    """Yield the locked run directory. Every process must call this; the main process holds the lock.

    A new run's `config` is written to config.yaml. A resumed run's must match the stored one, except in `ignored_keys`.
    """

    def open_directory() -> Path:
        if resume_info.config and resume_info.out:
            directory = exit_stack.enter_context(_lock_directory(Path(resume_info.out)))
            _check_config_matches(
                directory,
                resume_info.config,
                {name: value for name, value in config.items() if name not in ignored_keys},
            )
        else:
            directory = exit_stack.enter_context(create_output_directory(resume_info.out, command))
        if resume_info.config.get("format") != config["format"] or config.keys() - resume_info.config.keys():
            content = {**config, WORKING_DIRECTORY: get_relative_path(Path.cwd(), directory)}
            write_text(directory / CONFIG_NAME, yaml.safe_dump(content, sort_keys=False, allow_unicode=True))
        for temporary_path in list(directory.rglob(f"{TEMPORARY_PREFIX}*")):
            (shutil.rmtree if temporary_path.is_dir() else Path.unlink)(temporary_path)
        return directory

    with ExitStack() as exit_stack:
        yield distributed.run_on_main_process(open_directory)


def check_output_directory(out: PathLike | None) -> None:
    """Raise `SfodkitError` if `out` is a file, or contains anything but sfodkit's lock, marker and temporary files."""
    if out is None or not Path(out).exists():
        return
    if not Path(out).is_dir() or any(not path.name.startswith(INTERNAL_PREFIX) for path in Path(out).iterdir()):
        raise SfodkitError(f"{out} already exists and is not an empty directory; choose another --out")


@contextmanager
def create_output_directory(out: PathLike | None, command: str) -> Iterator[Path]:
    """Create, lock and yield `out`, by default the first unused one of runs/<command>, runs/<command>2, ..."""
    check_output_directory(out)
    directory = _create_numbered_directory(command) if out is None else Path(out)
    directory.mkdir(parents=True, exist_ok=True)
    with _lock_directory(directory):
        check_output_directory(directory)  # repeated under the lock, in case another run has started
        (directory / RUN_MARKER).touch()
        yield directory


@contextmanager
def _lock_directory(directory: Path) -> Iterator[Path]:
    try:
        lock = FileLock(directory / LOCK_NAME, blocking=False).acquire()
    except Timeout:
        raise SfodkitError(f"another run is using {directory}") from None
    with lock:
        yield directory


def _create_numbered_directory(command: str) -> Path:
    Path("runs").mkdir(exist_ok=True)
    suffixes = count(2)
    directory = Path("runs", command)
    while True:
        try:
            directory.mkdir()
        except FileExistsError:
            directory = Path("runs", f"{command}{next(suffixes)}")
        else:
            return directory


def describe_inputs(inputs: Mapping[str, Any]) -> dict[str, Any]:
    """Return the config entries of `inputs`: paths verbatim, other objects by type and listed under "objects"."""
    entries: dict[str, Any] = {}
    for name, value in inputs.items():
        if isinstance(value, str | os.PathLike | None):
            entries[name] = None if value is None else os.fspath(value)
        else:
            entries[name] = str(value.path) if isinstance(value, Dataset) else f"a {type(value).__name__}"
            entries.setdefault("objects", []).append(name)
    return entries


def _check_config_matches(directory: Path, stored: Mapping[str, Any], config: Mapping[str, Any]) -> None:
    """Raise `SfodkitError` if `config` differs from `stored`. Keys that an older run did not store are ignored."""
    if changed_keys := [name for name in config if name != "format" and stored.get(name, config[name]) != config[name]]:
        differences = "; ".join(
            f"the content of the {name.removesuffix(' content')} has changed"
            if name.endswith("content")
            else f"{name} was {stored[name]} and is {config[name]}"
            for name in changed_keys[:3]
        )
        raise SfodkitError(f"cannot resume {directory}: {differences}")
