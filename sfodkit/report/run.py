"""The HTML report of `train` and `adapt`."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from sfodkit.adapter import Adapter
from sfodkit.data.transforms.mosaics import Example
from sfodkit.errors import UnreadableImage
from sfodkit.metrics import Scores
from sfodkit.report.drawing import draw_boxes, draw_heatmap, draw_mask, make_grid
from sfodkit.report.page import Illustration, Section, Table, write_page
from sfodkit.report.plots import plot_losses, plot_rounds, plot_val_curves
from sfodkit.report.verdict import Verdict
from sfodkit.structures import Pixels

DISPLAY_CONF = 0.25
SELECTION_COLUMNS = {
    "agreement": "Agreement with the source's TTA ensemble",
    "score": "Selection score",
    "least_gain": "Gain, lower bound",
    "retention": "Retention",
}
TEACHER_TERMS = {
    "hit_rate": "hit rate of the worst class (higher is better)",
    "miss_rate": "miss rate",
    "box_deviation": "box deviation",
}


def draw_detection_grid(adapters: Sequence[Adapter], images: Sequence[Pixels]) -> Pixels:
    """Return a grid of detections, with a row for each of `images` and a column for each of `adapters`."""
    return make_grid(
        [
            [
                draw_boxes(image, adapter.predict([image], DISPLAY_CONF)[0], adapter.names, width=640)
                for adapter in adapters
            ]
            for image in images
        ]
    )


def draw_heatmap_grid(adapters: Sequence[Adapter], images: Sequence[Pixels]) -> Pixels:
    """Return a grid of channel-mean maps, with a row for each of `images` and a column for each of `adapters`."""
    return make_grid(
        [[draw_heatmap(image, adapter.compute_activation_map(image)) for adapter in adapters] for image in images]
    )


def draw_prior_grid(examples: Sequence[Example], names: Sequence[str]) -> Pixels | None:
    """Return a two-column grid of `examples` with their boxes and priors, or None if no image is readable."""
    cells = []
    for example in examples:
        try:
            pixels = example.image.read()
        except UnreadableImage:
            continue
        tinted = pixels if example.prior is None else draw_mask(pixels, example.prior)
        cells.append(draw_boxes(tinted, example.boxes[example.boxes.scores >= DISPLAY_CONF], names, width=640))
    return make_grid([cells[start : start + 2] for start in range(0, len(cells), 2)]) if cells else None


def build_score_rows(results: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Return table rows of each class's AP50 in percent, for the stages that `results` has."""
    stages = {stage: results[stage] for stage in _get_stages(results)}
    if not stages:
        return []
    rows = [
        {"class": name, "objects": entry["objects"]}
        | {f"AP50 {stage}": 100 * scores["classes"][name]["ap50"] for stage, scores in stages.items()}
        for name, entry in results["after"]["classes"].items()
    ]
    totals = {f"AP50 {stage}": 100 * scores["map50"] for stage, scores in stages.items()}
    return [*rows, {"class": "mean", "objects": sum(row["objects"] for row in rows), **totals}]


def write_run_page(
    path: Path,
    verdict: Verdict,
    results: Mapping[str, Any],
    config: Mapping[str, Any],
    history: Sequence[Any],
    figures: Mapping[str, Pixels],
) -> None:
    order_note = "Left: before. Right: after. " if "maps" in figures else ""
    sections = [_build_scores_section(results)] if results.get("after") else []
    if "detections" in figures:
        caption = f"{order_note}Detections with a score above {DISPLAY_CONF}."
        sections.append(Section("Detections", [Illustration(figures["detections"], caption)]))
    if results["skipped"]:
        sections.append(Section("Skipped images", [Table([{"reason": reason} for reason in results["skipped"]])]))
    details = [Section("Summary", [results["summary"], *_describe_recalibration(results)])]
    if results.get("selection"):
        details.append(_build_selection_section(results["selection"], bool(results.get("labelled"))))
    if results.get("after"):
        details.append(_build_error_section(results))
    if "maps" in figures:
        caption = f"{order_note}The mean over channels of the backbone's last feature map."
        details.append(Section("Channel-mean maps", [Illustration(figures["maps"], caption)]))
    if curve := results.get("val_curve"):
        scope = Scores(**results["after"]).format_scope() if results.get("after") else ""
        caption = f"These scores were not used for model selection. {scope}"
        details.append(Section("Scores during training", [Illustration(plot_val_curves({"teacher": curve}), caption)]))
    if history:
        details.append(Section("Training", [Illustration(plot_losses(history), "Loss terms, smoothed.")]))
    if results.get("rounds") and "labels" in figures:
        details.append(_build_pseudo_label_section(results["rounds"], figures["labels"]))
    details.append(Section("Settings", [Table([{"setting": key, "value": value} for key, value in config.items()])]))
    sections += [replace(section, collapsed=True) for section in details]
    write_page(path, f"sfodkit {results['command']}", verdict.lines, sections, verdict.command, verdict.tone)


def _get_stages(results: Mapping[str, Any]) -> list[str]:
    """Return the stages with scores in `results`. A model that kept the source's weights has only "after"."""
    return [stage for stage in ("before", "after")[not results.get("trained", True) :] if results.get(stage)]


def _build_scores_section(results: Mapping[str, Any]) -> Section:
    rows, after, is_comparison = build_score_rows(results), Scores(**results["after"]), len(_get_stages(results)) == 2
    caption = "AP50 is the average precision at IoU 0.5, in percent."
    if is_comparison:
        intervals = results["change_intervals"]
        for row, (low, high) in zip(rows, [*intervals["classes"].values(), intervals["mean"]]):
            row["change"] = f"{row['AP50 after'] - row['AP50 before']:+.1f}"
            row["95% confidence interval"] = f"{100 * low:+.1f} to {100 * high:+.1f}"
    section = Section(
        "Scores", [Table(rows, caption, digits=1), after.format_scope(), *after.format_unscored_classes()]
    )
    if is_comparison:
        old, new = (results["at_usual_conf"][stage] for stage in ("before", "after"))
        section.blocks.append(
            f"At conf {DISPLAY_CONF}, precision is {new['precision']:.0%} (before, {old['precision']:.0%}), "
            f"and recall is {new['recall']:.0%} (before, {old['recall']:.0%})."
        )
    return section


def _describe_recalibration(results: Mapping[str, Any]) -> list[str]:
    if not (precision := results.get("precision")):
        return []
    change = f" Recalibrating the scores in the saved weights makes it {precision['recalibrated']:.0%}."
    return [
        f"Without labels, the precision at conf {DISPLAY_CONF} is estimated as {precision['source']:.0%} before and "
        f"{precision['adapted']:.0%} after training.{change * bool(precision['shift'])} Your confidence "
        "threshold gives about the same precision as before."
    ]


def _build_error_section(results: Mapping[str, Any]) -> Section:
    stages = _get_stages(results)
    rows = [
        {"measure": title, **{stage: 100 * results[stage][key] for stage in stages}}
        for key, title in (("class_only_ap50", "Class-only AP50"), ("box_only_ap50", "Box-only AP50"))
    ]
    error_caption = "Class-only ignores localisation errors, and Box-only ignores classification errors."
    section = Section("Error analysis", [Table(rows, error_caption, digits=1)])
    if teacher := results.get("teacher"):
        terms = [
            {"term": title, **{stage: teacher[stage][key] for stage in stages}} for key, title in TEACHER_TERMS.items()
        ]
        for name in teacher["after"]["class_hit_rates"]:
            terms.append(
                {"term": f"hit rate of {name}", **{stage: teacher[stage]["class_hit_rates"][name] for stage in stages}}
            )
        caption = f"Each model as a teacher, at conf {teacher['score']}: the terms of FOCUS-SFOD's Theorem 1."
        section.blocks.append(Table(terms, caption))
    return section


def _build_selection_section(selection: Mapping[str, Any], labelled: bool) -> Section:
    metrics = ("score", "retention") if labelled else ("agreement", "score", "least_gain", "retention")
    candidates = [
        {"Candidate": entry["candidate"]}
        | {SELECTION_COLUMNS[key]: 100.0 * entry[key] for key in metrics if key in entry}
        | {"Selected": "yes" if entry["candidate"] == selection["chosen"] else ""}
        for entry in selection["candidates"]
    ]
    caption = (
        f"Agreement is AP50 on {selection['held_out_images']} images, against the detections of the source model with "
        "test-time augmentation (TTA). The selection score also counts the teacher's detections. The lower bound "
        "of the gain over the source is a bootstrap quantile, by default the 10th percentile."
    )
    caption = "The selection score is AP50 on the labelled images, which are not held out." if labelled else caption
    caption += " Retention is the fraction of its classes that a model retains. All values are in percent."
    views_caption = (
        f"The quality of the source model's detections in each TTA view. Used: {'; '.join(selection.get('views', ()))}."
    )
    return Section(
        "Model selection", [Table(candidates, caption, digits=1), Table(selection["ensemble"], views_caption)]
    )


def _build_pseudo_label_section(rounds: Sequence[Mapping[str, Any]], label_grid: Pixels) -> Section:
    section = Section("Pseudo-labels", [Illustration(plot_rounds(rounds), "The most common classes in each round.")])
    section.blocks.extend(
        f"Round {round_number} was rolled back: {entry['rolled_back']}."
        for round_number, entry in enumerate(rounds, 1)
        if "rolled_back" in entry
    )
    section.blocks.append(Illustration(label_grid, "The last round's pseudo-labels. With CLEAN, its prior is tinted."))
    return section
