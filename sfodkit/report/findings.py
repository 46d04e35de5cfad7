"""A probe's results as text and as an overview table."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

from sfodkit.config import PROBES

MIN_RELATIVE_DROP = 0.1  # the relative mAP50 drop under a background swap that indicates context bias
MIN_TRUE_POSITIVES = 10
MAX_LISTED_PAIRS = 3
REFERENCE_RETENTION = 0.8  # the fraction of mAP50 that the COCO YOLO11n retains; see docs/results.md


def iter_runs(results: Mapping[str, Any]) -> Iterator[tuple[str, str, Mapping[str, Any]]]:
    for model, entry in results["models"].items():
        for domain, run in entry["domains"].items():
            yield model, domain, run


def format_run_name(results: Mapping[str, Any], model: str, domain: str) -> str:
    entry = results["models"][model]
    domain_suffix = f" in the {domain} domain" if len(entry["domains"]) > 1 else ""
    return entry["arch"] + ("" if model == "model" else f" ({model})") + domain_suffix


def get_tested_pairs(run: Mapping[str, Any]) -> list[Any]:
    return [pair for pair in run["suppression"].get("pairs", ()) if pair["p"] is not None]


def get_significant_pairs(run: Mapping[str, Any]) -> list[Any]:
    return [pair for pair in run["suppression"].get("pairs", ()) if pair["verdict"] == "significant"]


def build_overview(results: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Return a row for each model and domain. A value that was not measured is None."""
    rows = []
    for model, domain, run in iter_runs(results):
        tested = len(get_tested_pairs(run))
        rows.append(
            {
                "model": model,
                "domain": domain,
                "images": run["images"],
                "objects": run["objects"],
                "true_positives": run["true_positives"],
                "map50": run["map50"],
                "map50_swapped": run["swap"].get("map50"),
                "significant_pairs": len(get_significant_pairs(run)) if tested else None,
                "tested_pairs": tested or None,
                "cam_effect": run["cam"].get("effect"),
                "background_share": run["activation"].get("background_share"),
            }
        )
    return rows


def format_findings(results: Mapping[str, Any]) -> list[str]:
    """Return a line for each model and domain, followed by notes on comparisons and skipped probes."""
    lines = [
        f"{format_run_name(results, model, domain)}: {' '.join(_describe_run(run))}"
        for model, domain, run in iter_runs(results)
    ]
    if comparison := results.get("comparison"):
        lines.append("Before is {before} and after is {after}, both at imgsz {imgsz}.".format_map(comparison))
    for change in results.get("changes", ()):
        low, high = change["background_share_change_low"], change["background_share_change_high"]
        interval_text = "" if low is None else f" (95% confidence interval {100 * low:+.1f} to {100 * high:+.1f})"
        lines.append(
            f"From before to after, the fraction of activation on the background of the {change['domain']} domain "
            f"changes by {100 * change['background_share_change']:+.1f} points{interval_text}."
        )
    return lines + _format_skipped_probes(results)


def _format_skipped_probes(results: Mapping[str, Any]) -> list[str]:
    """Return a line for each skip reason. Model and domain are named if a probe's reasons differ among them."""
    probes_by_reason: dict[str, list[str]] = defaultdict(list)
    for probe in PROBES:
        if probe == "association":
            reasons = {model: entry[probe].get("skipped") for model, entry in results["models"].items()}
        else:
            reasons = {format_run_name(results, *key): run[probe].get("skipped") for *key, run in iter_runs(results)}
        if len(unique_reasons := set(reasons.values())) == 1:
            named_reasons = {probe: unique_reasons.pop()}
        else:
            named_reasons = {f"{probe} for {run_name}": reason for run_name, reason in reasons.items()}
        for name, reason in named_reasons.items():
            if reason:
                probes_by_reason[reason].append(name)
    return [f"Skipped {', '.join(names)}: {reason}." for reason, names in probes_by_reason.items()]


def _describe_run(run: Mapping[str, Any]) -> Iterator[str]:
    swap, pairs, cam, activation = run["swap"], get_significant_pairs(run), run["cam"], run["activation"]
    tested = get_tested_pairs(run)
    if run["true_positives"] < MIN_TRUE_POSITIVES:
        yield f"it has {run['true_positives']} true positives, too few for a verdict."
    elif pairs or ("map50" in swap and swap["map50"] < (1 - MIN_RELATIVE_DROP) * run["map50"]):
        yield "it relies on the background."
    elif "map50" in swap or tested:
        yield "no evidence that it relies on the background."
    else:
        yield "the probes that ran give no verdict."
    label_kind = "of its high-confidence detections, used as pseudo-labels," if run["own_boxes"] else "labelled objects"
    yield f"Measured on {run['objects']} {label_kind} in {run['images']} images."
    if "map50" in swap:
        yield (
            f"With swapped backgrounds, mAP50 goes from {100 * run['map50']:.1f} to "
            f"{100 * swap['map50']:.1f} (SD {100 * swap['deviation']:.1f} over {len(swap['trials'])} trials)."
        )
    for pair in pairs[:MAX_LISTED_PAIRS]:
        yield (
            f"With {pair['background']} suppressed, {pair['drop_rate']:.0%} of {pair['objects']} {pair['class']} "
            f"true positives are dropped, against {pair['control_rate']:.0%} for an area-matched control."
        )
    if "pairs" in run["suppression"] and not pairs:
        yield (
            "No background class drops significantly more true positives than its control."
            if tested
            else "No pair has enough objects for a test."
        )
    if "paper" in run and "pairs" in run["suppression"]:
        yield "The paper's procedure reports {reported_pairs} of {possible_pairs} pairs.".format_map(run["paper"])
    if "effect" in cam:
        yield f"The background inside its CAM changes the detection probability by {100 * cam['effect']:+.0f} points."
    if "background_share" in activation:
        yield (
            f"The background has {activation['background_share']:.1%} of the activation "
            f"on {activation['background_area']:.1%} of the area."
        )
    if count := run["images_with_boxes_as_masks"]:
        yield f"In {count} images boxes were used as instance masks, so the background inside them was not replaced."


def format_advice(results: Mapping[str, Any]) -> list[str]:
    """Return a reference value, the recommended action, and how to get masks for the other probes."""
    all_runs = [run for *_, run in iter_runs(results)]
    lines = [
        f"Every detector has some context bias. The COCO YOLO11n retains {REFERENCE_RETENTION:.0%} of its mAP50 on "
        "COCO images when all pixels outside the boxes are swapped.",
        "If yours retains much less, expect lower recall in new locations or weather. Adapt it to images of that "
        "domain, and probe again with --compare.",
    ]
    if any(run["images_with_boxes_as_masks"] for run in all_runs):
        lines.append(
            "For a more precise result, annotate instance masks, for example with Segment Anything in CVAT, and export "
            "them as COCO or YOLO polygons. The suppression and association probes need COCO's panoptic format."
        )
    return lines
