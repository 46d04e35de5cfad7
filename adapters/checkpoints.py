"""Read state dicts in common layouts without running code from the file, and load them strictly."""

import argparse
import pickle
import re
import struct
import warnings
import zipfile
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from importlib import import_module
from itertools import product
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np
import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from sfodkit.adapter import CHECKPOINT_FORMAT
from sfodkit.adapters import FAMILIES
from sfodkit.adapters._loading.file_types import describe_invalid_file
from sfodkit.adapters._loading.torch_archives import convert_archive, is_torch_file, read_pickle_record
from sfodkit.errors import SfodkitError, format_names
from sfodkit.runtime.device import is_out_of_memory

# EMA weights take precedence, because training scripts evaluate those.
CONTAINER_KEYS = ("ema", "state_dict_ema", "model_ema", "model", "state_dict", "model_state_dict")
TEACHER_PATTERN = re.compile(r"teacher|(?<![a-z])ema|ema(?![a-z])|averaged", re.IGNORECASE)
MAX_DEPTH = 4  # of nested mappings
BUILTIN_TYPES = {value_type.__name__: value_type for value_type in (set, dict, list, tuple, int, float, str, bool)}

# Constructors of the NumPy values that training scripts store with the weights, under their NumPy 1 and NumPy 2 names.
_NUMPY_BUILDERS = {
    f"numpy.{core}.{module}.{name}": getattr(import_module(f"numpy._core.{module}"), name)
    for core in ("core", "_core")
    for module, name in (("multiarray", "_reconstruct"), ("multiarray", "scalar"), ("numeric", "_frombuffer"))
} | {"numpy.ndarray": np.ndarray, "numpy.dtype": np.dtype}
NUMPY_TYPES: list[Any] = [
    *((builder, name) for name, builder in _NUMPY_BUILDERS.items()),
    *(type(np.dtype(code)) for code in ("f2", "f4", "f8", "i4", "i8", "u1", "u4", "?")),
]


def _load_builtin_type(name: str) -> type:
    """Return the built-in type `name`. This replaces `_load_type` of dill, which older Ultralytics saved with."""
    return BUILTIN_TYPES[name]


DILL_TYPES = _load_builtin_type, "dill._dill._load_type"
SAFE_GLOBALS: list[Any] = [
    DILL_TYPES,
    argparse.Namespace,
    *(
        (PurePosixPath, f"{module}.{pure}{system}Path")
        for module, pure, system in product(("pathlib", "pathlib._local"), ("", "Pure"), ("Posix", "Windows"))
    ),
    *NUMPY_TYPES,
]


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    state: dict[str, Tensor]
    header: dict[str, Any]  # the metadata that `Adapter.save` adds; empty in other files
    container: str | None = None  # the top-level key that holds the weights
    config: Path | None = None  # the training config of a Detectron2 model

    def has_prefix(self, prefix: str) -> bool:
        return any(name.startswith(prefix) for name in self.state)

    def get_row_count(self, name: str) -> int:
        """Return the size of the first dimension of the required weight `name`."""
        if name not in self.state:
            raise SfodkitError(f"{self.path} is incomplete: it lacks {name}")
        return len(self.state[name])

    def drop_prefixes(self, *prefixes: str) -> "Checkpoint":
        return replace(self, state={name: value for name, value in self.state.items() if not name.startswith(prefixes)})

    def strip_wrapper_prefix(self, weight_prefix: str) -> "Checkpoint":
        """Return the network that has a weight name starting with `weight_prefix`, without any wrapper's prefix.

        If the checkpoint has a teacher and a student, the teacher is returned.
        """
        matches = (re.match(rf"((?:.*?\.)??){re.escape(weight_prefix)}", name) for name in self.state)
        prefixes = sorted({match[1] for match in matches if match})
        selected = [""] if "" in prefixes else list(filter(TEACHER_PATTERN.search, prefixes)) or prefixes
        if len(selected) > 1:
            raise SfodkitError(
                f"{self.path} holds several networks ({format_names(selected)}); save one of them separately"
            )
        prefix = "".join(selected)
        state = {name.removeprefix(prefix): value for name, value in self.state.items() if name.startswith(prefix)}
        return replace(self, state=state)

    def check_shapes(self, expected: Mapping[str, Tensor], arch: str) -> None:
        """Raise `SfodkitError` unless `state` has the names and shapes of `expected`, a state dict of `arch`."""
        expected_shapes, actual_shapes = (
            {name: tuple(value.shape) for name, value in state.items() if not name.endswith("num_batches_tracked")}
            for state in (expected, self.state)
        )
        mismatches = {
            "missing": [name for name in expected_shapes if name not in actual_shapes],
            "unexpected": [name for name in actual_shapes if name not in expected_shapes],
            "wrong shape": [
                f"{name} is {list(actual_shapes[name])}, expected {list(shape)}"
                for name, shape in expected_shapes.items()
                if actual_shapes.get(name, shape) != shape
            ],
        }
        if details := "; ".join(
            f"{category}: {format_names(names, 2)}" for category, names in mismatches.items() if names
        ):
            raise SfodkitError(f"{self.path} does not fit {arch} ({details})")

    def load_into(self, model: nn.Module, arch: str) -> None:
        checkpoint = self.strip_wrapper_prefix(max(model.state_dict(), key=len))
        checkpoint.check_shapes(model.state_dict(), arch)
        model.load_state_dict(checkpoint.state, strict=False)  # only `num_batches_tracked` can differ now


def is_ultralytics_pickle(path: Path) -> bool:
    """Return whether `path` is a pickled Ultralytics model, without unpickling it."""
    # Not `find_unsafe_globals`: once Ultralytics has loaded a file, torch counts its types as safe.
    return b"ultralytics.nn." in read_pickle_record(path)


def read_header(path: Path, content: Mapping[str, Any]) -> dict[str, Any]:
    """Return the sfodkit header of `content`, or an empty dict. A newer checkpoint format is an error."""
    header = content.get("sfodkit", {})
    if header.get("format", 0) > CHECKPOINT_FORMAT:
        raise SfodkitError(f"{path} has checkpoint format {header['format']}, which needs a newer sfodkit")
    return header


def read(path: Path) -> Checkpoint:
    """Read the file `path`, and extract the detector's state dict from any containers and wrappers."""
    content = _deserialise_file(path)
    if not isinstance(content, Mapping):
        raise SfodkitError(f"{path} is not a checkpoint: it holds a {type(content).__name__}")
    weights, keys = content, []
    while key := next((key for key in CONTAINER_KEYS if isinstance(weights.get(key), Mapping) and weights[key]), None):
        weights = weights[key]
        keys.append(key)
    state = {
        name: value for name, value in _flatten_state(weights) if not name.endswith(("n_averaged", "anchors.boxes"))
    }
    checkpoint = Checkpoint(path, state, read_header(path, content), next(iter(keys), None))
    prefixes = filter(None, (family.weight_prefix for family in FAMILIES.values()))
    return checkpoint.strip_wrapper_prefix(
        next((prefix for prefix in prefixes if any(f".{prefix}" in f".{name}" for name in state)), "")
    )


def _flatten_state(weights: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, Tensor]]:
    """Yield each tensor in `weights` with its dotted key, without torch.compile's `_orig_mod.`."""
    for key, value in weights.items():
        if isinstance(value, Mapping) and prefix.count(".") < MAX_DEPTH:
            yield from _flatten_state(value, f"{prefix}{key}.")
        elif isinstance(value, Tensor | np.ndarray):
            yield f"{prefix}{key}".replace("_orig_mod.", ""), torch.as_tensor(value)


def _deserialise_file(path: Path) -> Any:
    with convert_archive(path) as archive_path, torch.serialization.safe_globals(SAFE_GLOBALS):
        try:
            if path.suffix.lower() == ".safetensors":
                return load_file(path)
            if path.suffix.lower() == ".pkl" and not is_torch_file(path):
                with path.open("rb") as file:
                    return _ArrayUnpickler(file, encoding="latin1").load()
            with warnings.catch_warnings(action="ignore"):
                return torch.load(archive_path, map_location="cpu", weights_only=True)
        except Exception as error:  # arbitrary bytes make an unpickler raise nearly anything
            if is_out_of_memory(error) or (isinstance(error, OSError) and error.filename):
                raise
            raise SfodkitError(
                f"{path} {describe_invalid_file(archive_path, find_unsafe_globals(archive_path))}"
            ) from error


def find_unsafe_globals(path: Path) -> list[str]:
    """Return the names of the globals in a zip file of `torch.save` that are not on torch's current allowlist."""
    if not zipfile.is_zipfile(path):
        return []
    try:
        return sorted(torch.serialization.get_unsafe_globals_in_checkpoint(path))
    except (RuntimeError, ValueError, EOFError, IndexError, struct.error, pickle.UnpicklingError):  # not a valid pickle
        return []


class _ArrayUnpickler(pickle.Unpickler):
    """Unpickles only dicts of NumPy arrays, the format of Detectron2's model zoo."""

    def find_class(self, module: str, name: str) -> Any:
        if f"{module}.{name}" in _NUMPY_BUILDERS:
            return _NUMPY_BUILDERS[f"{module}.{name}"]
        if (module, name) in (("collections", "OrderedDict"), ("_codecs", "encode")):
            return super().find_class(module, name)
        raise pickle.UnpicklingError(f"{module}.{name} is not allowed")
