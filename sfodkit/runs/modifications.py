"""Differences between a run's result and the input model, other than the trained weights."""

from typing import Any

from sfodkit.adapter import Adapter, Facts, as_adapter
from sfodkit.config import TrainerSettings
from sfodkit.errors import format_names


def load_and_configure(model: Any, settings: TrainerSettings) -> tuple[Adapter, Facts]:
    """Return the model at the input size of `settings`, and its facts before that size was applied."""
    adapter = as_adapter(model, settings.model_copy(update={"imgsz": None}))
    initial_facts = adapter.facts
    return adapter.configure(imgsz=settings.imgsz).configure(short_side=settings.short_side), initial_facts


def list_modifications(before: Facts, after: Facts) -> list[str]:
    """Return a clause for each change that affects code which uses the model."""
    modifications = []
    if after.names != before.names:
        class_ids = format_names(f"{label}={name}" for label, name in enumerate(after.names))
        modifications.append(f"its class ids are now {class_ids}")
    if (new_size := _format_input_size(after)) != (old_size := _format_input_size(before)):
        modifications.append(f"its input size is now {new_size} instead of {old_size}")
    return modifications


def _format_input_size(facts: Facts) -> str:
    height, width = facts.input.bounds
    bounds = str(width) if height == width else f"{width}x{height}"
    return f"{bounds} (shorter side {facts.input.short_side})" if facts.input.short_side else bounds
