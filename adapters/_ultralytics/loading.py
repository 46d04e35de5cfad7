"""Load Ultralytics' pickled models with its restricted unpickler, extended to the other types that its files hold."""

import shutil
import sys
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from torch import nn

from sfodkit.adapter import Adapter, find_adapter_class
from sfodkit.adapters._loading.file_types import describe_invalid_file
from sfodkit.adapters._loading.torch_archives import convert_archive
from sfodkit.adapters._ultralytics.common import DistillationModel, get_training_record, tasks
from sfodkit.adapters.checkpoints import DILL_TYPES, NUMPY_TYPES, find_unsafe_globals, read_header
from sfodkit.errors import SfodkitError
from sfodkit.runtime.device import is_out_of_memory

# The modules of what `torch.save(YOLO(...))` stores around the network: the wrapper, its callbacks and its metrics.
WRAPPER_MODULES = tuple(
    f"ultralytics.{name}." for name in ("models", "engine", "trackers", "utils.callbacks", "utils.metrics")
)
TORCHVISION_MODULES = ("torchvision.models.", "torchvision.ops.")  # the blocks of a `TorchVision` backbone


class _Placeholder(nn.Module):
    """Replaces a global of `WRAPPER_MODULES`. It keeps the pickled attributes and has no behaviour."""

    def __init__(self, *_args: Any) -> None:
        super().__init__()


def load_pickled_model(path: Path) -> Adapter:
    content = _unpickle_checkpoint(path)
    read_header(path, content)
    model = content.get("ema") or content.get("model")  # a file saved during training has only "ema"
    if isinstance(model, _Placeholder):
        model = getattr(model, "model", None)
    network = model.student_model if isinstance(model, DistillationModel) else model
    if not isinstance(network, tasks.BaseModel):
        raise SfodkitError(f"{path} holds no YOLO model")
    network.args = content.get("train_args") or getattr(network, "args", None)
    try:
        adapter = find_adapter_class(model).from_model(model)
    except SfodkitError as error:
        raise SfodkitError(f"{path}: {error}") from None
    adapter.training_record = get_training_record(content)
    return adapter


def _unpickle_checkpoint(path: Path) -> dict[str, Any]:
    # Ultralytics drops apostrophes from a path, requires ".pt", and downloads from GitHub if it finds no such file.
    with convert_archive(path) as archive_path, TemporaryDirectory() as temporary_directory:
        plain_path = shutil.copyfile(archive_path, Path(temporary_directory, "weights.pt"))
        with torch.serialization.safe_globals(_build_allowlist(find_unsafe_globals(plain_path))):
            try:
                return tasks.torch_safe_load(plain_path, safe_only=True)[0]
            except Exception as error:  # arbitrary bytes make an unpickler raise nearly anything
                if is_out_of_memory(error):
                    raise
                default_cause = "is damaged, or holds code that is not part of Ultralytics"
                cause = describe_invalid_file(plain_path, find_unsafe_globals(plain_path), default_cause)
                raise SfodkitError(f"{path} {cause}") from error


def _build_allowlist(global_names: list[str]) -> list[Any]:
    """Return entries for `safe_globals`. torchvision's classes can be restored from their state, but not called."""
    allowlist = [DILL_TYPES, *NUMPY_TYPES, list, (_replace_defaultdict, "collections.defaultdict")]
    for name in global_names:
        module_name, _, attribute = name.rpartition(".")
        if name.startswith(WRAPPER_MODULES):
            allowlist.append((_Placeholder, name))
        elif name.startswith(TORCHVISION_MODULES):
            value = getattr(sys.modules.get(module_name), attribute, None)
            if isinstance(value, type) and issubclass(value, nn.Module):
                allowlist.append((tasks._Restore(value), name))
    return allowlist


def _replace_defaultdict(*_args: Any) -> dict[Any, Any]:
    """torch's restricted unpickler fills only plain dicts."""
    return {}
