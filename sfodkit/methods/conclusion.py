"""Model selection or the collapse check after training, and the summary of a run."""

from collections.abc import Mapping
from dataclasses import asdict, replace
from typing import Any

from sfodkit.adapter import Adapter
from sfodkit.errors import format_names
from sfodkit.methods.base import Method
from sfodkit.runs.outcome import RunResult
from sfodkit.selection.calibration import measure_drift, shift_class_biases
from sfodkit.selection.profile import TargetProfile
from sfodkit.selection.selector import Selection

NO_SHIFT_AGREEMENT = 0.8  # from this source agreement up, TTA adds little


def conclude_run(method: Method, trained: Adapter, candidates: Mapping[str, Adapter], read_count: int) -> RunResult:
    """Select among `candidates`, or without any, check `trained` for collapse. `read_count` images were readable."""
    summary, details = _format_summary(method, read_count), dict(method.details())
    if assistant := method.task.labeller.assistant:
        details["assistant"] = {"model": method.settings.assistant, "classes": assistant.classes}
    if not method.settings.select:
        return RunResult(trained, f"{summary} The result was not checked.", details=details)
    selector = method.get_selector()
    profile = selector.profile
    if not candidates:
        selection = selector.select_model({"last": trained})
        if collapse := selector.diagnose_collapse(selection.assessments["last"]):
            summary = (
                f"The result of {method.settings.method} has collapsed: {collapse}. It was not written as adapted.pt. "
                "Use the default method, or --no-select to have it regardless."
            )
        selection = replace(selection, selected_name="none" if collapse else "last")
        details["selection"] = _serialise_selection(selection, profile)
        return RunResult(trained, summary, details=details, collapsed=bool(collapse))

    selection = method.select_model(selector, candidates, trained)
    name, details["selection"] = selection.selected_name, _serialise_selection(selection, profile)
    source, best = selection.assessments["source"], selection.assessments[name]
    model = candidates.get(name, method.source)
    if method.task.labelled:
        if model is method.source:
            return keep_source(method, "No candidate has a higher AP50 on the labelled images", "no shift", details)
        reason = (
            f"Selected {name}: its AP50 on the labelled training images is {100 * best.score:.0f}, and the source's "
            f"is {100 * source.score:.0f}."
        )
        return RunResult(model, f"{summary} {reason}", details=details)

    details["better_imgsz"] = selector.recommend_input_size(model)
    holdout = f"{len(profile.holdout_predictions)} held-out images"
    if model is method.source:
        reason = f"No candidate both retains its classes and is significantly better than the source model on {holdout}"
        cause = "no shift" if source.agreement >= NO_SHIFT_AGREEMENT else "no safe gain"
        return keep_source(method, reason, cause, details)
    if selection.reference and model.class_biases():
        drift = measure_drift(selection.reference, profile.source_detections, selector.detect_objects(model))
        details["precision"] = drift and asdict(drift)
        model = shift_class_biases(
            model, (~profile.absent_classes).nonzero()[:, 0].tolist(), drift.shift if drift else 0
        )
    reason = (
        f"Selected {name} without labels: on {holdout} its selection score is {best.score:.2f}, and the source's is "
        f"{source.score:.2f}."
    )
    return RunResult(model, f"{summary} {reason}", details=details)


def keep_source(method: Method, reason: str, cause: str, details: Mapping[str, Any] | None = None) -> RunResult:
    """Return the source model as the result. `reason` starts the summary, and `cause` is stored in results.json."""
    consequence = "keeps its original weights" if method.task.modifications else "is returned unchanged"
    summary = f"{reason}, so the model {consequence}."
    return RunResult(method.source, summary, details={**(details or method.details()), "cause": cause}, changed=False)


def _format_summary(method: Method, read_count: int) -> str:
    task, settings, image_count = method.task, method.settings, len(set(method.task.images))
    inputs = f"{read_count if read_count == image_count else f'{read_count} of {image_count}'} unlabelled images"
    if task.labelled:
        inputs += f" and {len(task.labelled)} labelled ones"
    summary = f"Adapted {method.source.facts.arch} to {inputs} with {settings.method}"
    if assistant := task.labeller.assistant:
        summary += f", and outside knowledge of {format_names(assistant.classes)} from {settings.assistant}"
    return f"{summary}."


def _serialise_selection(selection: Selection, profile: TargetProfile) -> dict[str, Any]:
    return {
        "chosen": selection.selected_name,
        "held_out_images": len(profile.holdout_predictions),
        "candidates": [asdict(assessment) for assessment in selection.assessments.values()],
        "views": [str(view) for view in profile.views.labelling_views],
        "ensemble": [{"view": str(view), "quality": quality} for view, quality in profile.views.qualities.items()],
    }
