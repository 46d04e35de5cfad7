"""Reading and writing resume.pt, the state from which a run resumes."""

import io
import pickle
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from sfodkit.errors import SfodkitError
from sfodkit.runs.migrations import migrate_state
from sfodkit.runtime import distributed
from sfodkit.runtime.files import write_buffered

STATE_NAME = "resume.pt"
STATE_FORMAT = 2


def write_state(path: Path, content: Mapping[str, Any]) -> None:
    def write_file() -> None:
        with write_buffered(path) as file:
            torch.save({"format": STATE_FORMAT, **content}, file)

    distributed.run_on_main_process(write_file)


def read_state(path: Path) -> dict[str, Any]:
    """Return the state at `path` in the current format, or an empty dict if the file does not exist."""
    content = distributed.run_on_main_process(lambda: path.read_bytes() if path.exists() else None)
    if content is None:
        return {}
    try:
        state = torch.load(io.BytesIO(content), map_location="cpu", weights_only=True)
    except (RuntimeError, pickle.UnpicklingError, EOFError, ValueError, OSError) as error:
        raise SfodkitError(f"{path} is corrupt, so the run cannot resume; start a new run") from error
    if state.get("format") not in (1, STATE_FORMAT):
        raise SfodkitError(f"{path} has format {state.get('format')}, which requires a newer sfodkit")
    return migrate_state(state) if state["format"] == 1 else state
