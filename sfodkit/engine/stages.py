"""The interface between the trainer and the source of its labels."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from sfodkit.data.transforms.mosaics import Example
from sfodkit.engine.callbacks import Progress

type State = dict[str, Any]  # tensors and plain values only, for `torch.load(weights_only=True)`


@dataclass(frozen=True)
class Stage:
    """A range of steps on one set of examples, and the weights that the trainer loads before it.

    Attributes:
        until: The step at which the stage ends.
        student: A state dict to load into the student.
        rollback: A state dict to load into both student and teacher. It resets the optimiser state and halves the
            learning rate.
    """

    until: int
    student: State | None = None
    rollback: State | None = None


class LabelSource(Protocol):
    """Supplies the training examples. It returns values, and never modifies the trainer or its models."""

    def next_stage(self, progress: Progress) -> Stage | None:
        """Prepare the examples of the next stage and return that stage, or None to end training."""

    def examples(self) -> Sequence[Example]:
        """Return the examples of the current stage."""

    def state_dict(self) -> State: ...

    def load_state_dict(self, state: State) -> None: ...


@dataclass(frozen=True)
class FixedLabels:
    """A stateless label source with a single stage of ground-truth labels."""

    labelled: Sequence[Example]

    def next_stage(self, progress: Progress) -> Stage:
        return Stage(progress.steps)

    def examples(self) -> Sequence[Example]:
        return self.labelled

    def state_dict(self) -> State:
        return {}

    def load_state_dict(self, state: State) -> None:
        pass
