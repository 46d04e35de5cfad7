"""Rebasing a stored run's relative input paths onto the current working directory."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from sfodkit.config import PRIORS
from sfodkit.data.sources import split_options

WORKING_DIRECTORY = "working_directory"  # the key in config.yaml
INPUT_KEYS = ("weights", "tgt", "data", "labelled", "val", "datasets")
SETTING_KEYS = ("weights_config", "assistant", "prior", "prior_detector", "prior_segmenter")


def get_relative_path(path: Path, start: Path) -> str:
    """Return `path` relative to `start`, or absolute if they are on different Windows drives."""
    path, start = path.absolute(), start.resolve()
    return Path(os.path.relpath(path, start)).as_posix() if path.drive == start.drive else str(path)


def rebase_input_paths(config: Mapping[str, Any], run_directory: Path) -> dict[str, Any]:
    """Return `config` with its relative paths rewritten for the current working directory.

    The original working directory is stored relative to `run_directory`, so a project can be moved. Runs of 0.3.0
    store none. The candidate that contains the most inputs is used: the stored directory, the current one, or an
    ancestor of `run_directory`.
    """
    paths = {
        key: split_options(value)[0]
        for key in (*INPUT_KEYS, *SETTING_KEYS)
        if isinstance(value := config.get(key), str) and key not in config.get("objects", ())
        if not Path(value).is_absolute() and not (key == "prior" and value in PRIORS)
    }
    if not (config.get("datasets") or os.environ.get("SFODKIT_DATASETS")):
        paths["datasets"] = "datasets"  # the default, in which datasets are looked up by name
    stored = [(run_directory / config[WORKING_DIRECTORY]).resolve()] if WORKING_DIRECTORY in config else []
    candidates = [*stored, Path.cwd(), *run_directory.resolve().parents]

    def find_inputs(directory: Path) -> list[str]:
        return [key for key, path in paths.items() if (directory / path).exists()]

    def rank_directory(directory: Path) -> tuple[int, bool]:
        keys = find_inputs(directory)
        return len(set(keys) - {"datasets"}), directory in stored or "datasets" in keys

    base = max(candidates, key=rank_directory)
    if base == Path.cwd():
        return dict(config)
    rebased = dict(config)
    for key in find_inputs(base):
        options = (config.get(key) or "").removeprefix(paths[key])  # as in "clip.mp4:stride=2"
        rebased[key] = get_relative_path(base / paths[key], Path.cwd()) + options
    return rebased
