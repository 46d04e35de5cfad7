"""The source model of a benchmark, which is loaded from the cache or trained on demand."""

import shutil
from collections.abc import Callable
from contextlib import nullcontext, suppress
from pathlib import Path
from tempfile import TemporaryFile, mkdtemp
from typing import Any

from filelock import FileLock

from sfodkit.adapter import Adapter
from sfodkit.adapters import resolve_architecture
from sfodkit.config import DEFAULT_ARCH, TRAIN_STEPS, TrainSettings
from sfodkit.data.formats.parsing import read_yaml
from sfodkit.data.sources import locate_dataset, open_format
from sfodkit.errors import SfodkitError
from sfodkit.runs.digests import hash_json
from sfodkit.runs.directory import CONFIG_NAME, WEIGHTS_NAMES
from sfodkit.runs.state import STATE_NAME
from sfodkit.runtime import distributed
from sfodkit.runtime.files import PathLike, get_cache_root
from sfodkit.runtime.logging import log

CACHE_FORMAT = 1
INCOMPATIBLE_RELEASES = ("0.1.0", "0.2.0")  # they trained without the padding that some detectors use in inference
WEIGHTS = Path("weights", WEIGHTS_NAMES["train"])


def get_source_weights(
    src: PathLike, settings: TrainSettings, datasets: PathLike | None, exact_steps: bool, train: Callable[..., Any]
) -> Path:
    """Return the checkpoint path of a model trained on `src`, calling `train` if none is cached.

    A cached model matches if it was trained on the same files for the requested number of steps, or for more unless
    `exact_steps`. If `src` no longer exists, any cached model trained on it matches.
    """
    arch, location = resolve_architecture(settings.arch or DEFAULT_ARCH), locate_dataset(src, datasets)
    identity = settings.model_dump(include={"classes", "class_map", "imgsz", "pretrained"})
    identity |= settings.model_dump(include={"short_side"}, exclude_none=True)
    keys = {path: hash_json([str(path.resolve()), location.options, identity]) for path in location.candidates}
    cache_roots = {path: get_cache_root() / f"sources-v{CACHE_FORMAT}" / f"{arch}-{key}" for path, key in keys.items()}
    cache_root = cache_roots[location.path]
    cached = [entry for root in cache_roots.values() for entry in root.glob("*-*/")]
    if location.path.exists() or not any(map(_is_valid_entry, cached)):
        layout = open_format(src, "train", datasets)
        images = [image.path for image in layout.list_images()]
        steps = settings.get_total_steps(len(images), TRAIN_STEPS, distributed.get_world_size())
        fingerprint = _hash_file_metadata([*images, *layout.list_label_files()])
        directory, matching_entries = cache_root / f"{fingerprint}-{steps}", cache_root.glob(f"{fingerprint}-*/")
        cached = [
            entry
            for entry in matching_entries
            if entry == directory or (_get_step_count(entry) > steps and not exact_steps)
        ]
    if best_entry := next(filter(_is_valid_entry, sorted(cached, key=_get_step_count, reverse=True)), None):
        log.info(f"Using the cached source model in {best_entry} ({_get_step_count(best_entry)} steps)")
        return best_entry / WEIGHTS
    log.info(f"No source model is cached; training {arch} on {src} first")
    directory = distributed.run_on_main_process(lambda: _ensure_writable(directory))
    _train_source_model(directory, src, _build_train_options(settings, arch), datasets, train)
    log.info(f"Saved the source model in {directory}")
    return directory / WEIGHTS


def _build_train_options(settings: TrainSettings, arch: str) -> dict[str, Any]:
    """Return the options for `train`, without those that it would reject as unused, such as the other size option."""
    uses_short_side = (
        settings.short_side and Adapter.create(arch, ["any"], pretrained=False).facts.input.takes_short_side
    )
    unused = {"protocol", "val_every", "imgsz" if uses_short_side else "short_side"}
    return settings.model_dump(exclude=unused) | {"arch": arch}


def _is_valid_entry(directory: Path) -> bool:
    with suppress(SfodkitError, OSError):
        Adapter.load(directory / WEIGHTS)
        return read_yaml(directory / CONFIG_NAME).get("sfodkit") not in INCOMPATIBLE_RELEASES
    return False


def _ensure_writable(directory: Path) -> Path:
    """Return `directory`, or a temporary replacement if the cache is read-only."""
    with suppress(OSError):
        directory.parent.mkdir(parents=True, exist_ok=True)
        with TemporaryFile(dir=directory.parent), TemporaryFile(dir=directory.parents[1]):
            return directory
    return Path(mkdtemp(prefix="sfodkit-"), *directory.parts[-2:])


def _train_source_model(
    directory: Path, src: PathLike, settings: dict[str, Any], datasets: PathLike | None, train: Callable[..., Any]
) -> None:
    """Train a model into `directory`, resuming an interrupted run. A file lock serialises concurrent runs."""
    temporary_directory = (
        directory.parents[1] / "drafts" / hash_json([str(directory), settings, distributed.get_world_size()])
    )
    directory.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(directory.parent / ".lock") if distributed.is_main_process() else nullcontext():
        if not distributed.run_on_main_process(lambda: _is_valid_entry(directory)):
            distributed.run_on_main_process(lambda: shutil.rmtree(directory, ignore_errors=True))
            train(None, src, out=temporary_directory, resume=True, datasets=datasets, **settings)
            distributed.run_on_main_process(lambda: (temporary_directory / STATE_NAME).unlink())
            distributed.run_on_main_process(lambda: shutil.move(temporary_directory, directory))


def _get_step_count(directory: Path) -> int:
    return int(directory.name.rpartition("-")[2])


def _hash_file_metadata(files: list[Path]) -> str:
    """Return the hash of the names, sizes, mtimes and ctimes of `files`. Source data must not be opened."""
    stats = ((file.name, file.stat()) for file in dict.fromkeys(files))
    return hash_json([(name, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for name, stat in stats])
