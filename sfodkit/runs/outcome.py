"""The result of a run, before it is evaluated on any labels."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from sfodkit.adapter import Adapter
from sfodkit.structures import Pixels


@dataclass(frozen=True)
class RunResult:
    adapter: Adapter
    summary: str
    history: Sequence[Mapping[str, float]] = ()
    details: Mapping[str, Any] = field(default_factory=dict)  # for results.json
    pictures: Mapping[str, Pixels] = field(default_factory=dict)  # for the report
    changed: bool = True  # False if `adapter` has the source model's weights
    collapsed: bool = False

    def state_dict(self) -> dict[str, Any]:
        return {
            "weights": self.adapter.state_dict(),
            "training_record": self.adapter.training_record,
            "summary": self.summary,
            "history": self.history,
            "details": self.details,
            "pictures": {name: torch.from_numpy(image) for name, image in self.pictures.items()},
            "changed": self.changed,
            "collapsed": self.collapsed,
        }

    @staticmethod
    def restore(state: Mapping[str, Any], template: Adapter) -> "RunResult":
        """Rebuild the result from `state`, loading its weights into a copy of `template`."""
        adapter = template.copy()
        adapter.load_state_dict(state["weights"])
        adapter.training_record = state.get("training_record", template.training_record)
        pictures = {name: image.numpy() for name, image in state["pictures"].items()}
        metadata = state["summary"], state["history"], state["details"]
        return RunResult(adapter, *metadata, pictures, state["changed"], state["collapsed"])
