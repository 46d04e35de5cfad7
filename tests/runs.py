"""Settings and helpers for tests that run short trainings."""

import csv
import json

import torch

from sfodkit.engine.trainer import Trainer
from sfodkit.structures import Boxes, SoftBoxes

QUICK = {"method": "focus", "steps": 4, "batch": 2, "rounds": 2, "device": "cpu", "select": False}
FAST_AUTO_OPTIONS = {"synthesis_steps": 1, "trial_images": 4, "replay_side": 64, "max_views": 2}


def have_equal_weights(first, second):
    """Return whether the state dicts of `first` and `second` are bit-identical."""
    return all(torch.equal(a, b) for a, b in zip(first.state_dict().values(), second.state_dict().values()))


def read_results(result):
    return json.loads((result.folder / "results.json").read_text())


def read_losses(result):
    with (result.folder / "results.csv").open() as file:
        return [{name: float(value) for name, value in row.items()} for row in csv.DictReader(file)]


class Crash(BaseException):
    pass


def crash_at_step(patch, step, error_class=Crash):
    """Patch the trainer to raise `error_class` before `step`."""
    original = Trainer.run_step

    def run_step(trainer, *arguments):
        if trainer.step == step:
            raise error_class
        return original(trainer, *arguments)

    patch.setattr(Trainer, "run_step", run_step)


def make_soft_boxes(*rows):
    """Build `SoftBoxes` from rows of xyxy coordinates followed by one score per class."""
    table = torch.tensor(rows, dtype=torch.float32)
    return SoftBoxes.from_class_scores(table[:, :4], table[:, 4:])


def make_boxes(*rows):
    """Build `Boxes` from rows of xyxy coordinates, label and score."""
    table = torch.tensor(rows, dtype=torch.float32).reshape(-1, 6)
    return Boxes(table[:, :4], table[:, 4].long(), table[:, 5])
