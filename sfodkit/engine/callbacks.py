"""Training events, and the callbacks for the progress bar and results.csv."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from enum import Flag, auto
from pathlib import Path
from typing import Any

from sfodkit.adapter import Adapter
from sfodkit.runtime.files import write_csv
from sfodkit.runtime.logging import log, track_progress


class Request(Flag):
    """An action that a callback requests. All processes receive it after the next step."""

    SAVE = auto()
    STOP = auto()


@dataclass(frozen=True)
class Progress:
    """The current training state. `student` and `teacher` are the models in training and must not be modified.

    Attributes:
        step: The number of completed steps.
        steps: The total number of scheduled steps.
        student: The model that the optimiser updates.
        teacher: The exponential moving average (EMA) of the student, which becomes the result.
        history: The step, learning rate and losses of each step. A step with a non-finite loss has no row.
    """

    step: int
    steps: int
    student: Adapter
    teacher: Adapter
    history: Sequence[Mapping[str, float]]
    state_dict: Callable[[], dict[str, Any]]
    requests: Request

    @property
    def losses(self) -> Mapping[str, float]:
        """The latest step's row of `history`, or an empty mapping if that step was skipped."""
        return self.history[-1] if self.history and self.history[-1]["step"] == self.step else {}


class Callback:
    """Base class of training callbacks. Override its events, and pass it in `callbacks=` of `adapt` or `train`."""

    def on_train_start(self, progress: Progress) -> None:
        """Called when training starts or resumes."""

    def on_stage_start(self, progress: Progress) -> None:
        """Called before the first step on a new set of labels. `train` has a single stage."""

    def on_step_end(self, progress: Progress) -> None:
        """Called after the optimiser step and the EMA update."""

    def on_stage_end(self, progress: Progress) -> None:
        """Called after the last step on the current labels."""

    def on_train_end(self, progress: Progress) -> None:
        """Called when training ends, including after an exception or Ctrl-C."""

    def request(self) -> Request:
        """Return whether to save or stop the run after the next step."""
        return Request(0)


class ProgressBar(Callback):
    def __init__(self, description: str) -> None:
        self.description = description

    def on_train_start(self, progress: Progress) -> None:
        if progress.step:
            log.info(f"Resuming at step {progress.step} of {progress.steps}")
        self._bar = track_progress(range(progress.step, progress.steps), self.description, unit="step")

    def on_step_end(self, progress: Progress) -> None:
        self._bar.update()

    def on_train_end(self, progress: Progress) -> None:
        self._bar.close()


class CsvLogger(Callback):
    """Writes the loss history to `path` after each stage."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def on_stage_end(self, progress: Progress) -> None:
        write_csv(self.path, progress.history)
