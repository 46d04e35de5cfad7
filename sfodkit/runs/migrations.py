"""Migration of run configs and resume states from format 1 to format 2."""

import re
from typing import Any


def migrate_config(config: dict[str, Any]) -> dict[str, Any]:
    """Return a format 1 `config` in format 2.

    In format 1, an adapt run's `classes` selected the evaluated classes, only `auto` ran model selection, and every
    frame of a video was used.
    """
    config = config | {"augment": None}
    if config["command"] != "adapt":
        return config
    changes = {"classes": None, "val_classes": config["classes"], "select": config["method"] == "auto"}
    return config | changes | {"every_frame": True, "labels digest": None}


def migrate_state(state: dict[str, Any]) -> dict[str, Any]:
    """Return a format 1 resume `state` in format 2."""
    if outcome := state.get("outcome"):
        if selection := outcome["details"].get("selection"):
            selection["ensemble"] = selection.pop("committee")
        changed = not outcome["summary"].endswith("returned unchanged.")
        return state | {"outcome": outcome | {"changed": changed, "collapsed": False}}
    loop, rounds = state.pop("loop"), state.pop("supervisor")
    objective = {
        re.sub(r"^graph\.", "trained_terms.relations.", name): value for name, value in loop["learner"].items()
    }
    trainer = {"objective": objective, "teacher": loop["average"]}
    if "judge" in rounds.get("teacher", ()):  # `auto`: its labels and schedule changed, so only the weights are kept
        return state | {"trainer": trainer}
    trainer |= {name: loop[name] for name in ("optimiser", "scaler", "step", "rate", "bad_steps", "history")}
    trainer["stage_end"] = rounds.pop("until", loop["step"])
    return state | {"trainer": trainer | {"labels": rounds | rounds.pop("teacher", {})}}
