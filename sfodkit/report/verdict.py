"""The conclusion of a run, its uncertainty, and the command to run next."""

import shlex
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

# For each cause of a discarded training run: the explanation and the remedy. {outcome} describes the saved model.
CAUSES = {
    "no shift": "No domain shift was found that training could correct, so {outcome} and is fine to use.",
    "no safe gain": "Training gave no significant gain without forgetting, so {outcome}. A few corrected labels may "
    "help.",
    "too few images": "There are too few different images to learn from, so {outcome}. Use footage from more "
    "locations or a longer period, or label a few of these images.",
    "sees too little": "The detector's recall on these images is too low for self-training, so {outcome}. If they do "
    "contain its classes, label 10 of them, or add --assistant facebook/detr-resnet-50.",
}


@dataclass(frozen=True)
class Verdict:
    lines: list[str]
    command: str
    tone: str  # "good", "bad" or "neutral"


def build_verdict(results: Mapping[str, Any], config: Mapping[str, Any], weights: Path) -> Verdict:
    """Return the verdict on a run's `results`, whose model is saved at `weights`."""
    output_weights, source_weights = shlex.quote(str(weights)), _quote_config_path(config, "weights", "MODEL")
    images, advice = (
        _quote_config_path(config, "tgt", "IMAGES"),
        [*_describe_modifications(results), *_recommend_input_size(results)],
    )
    label_command = f"sfodkit label --weights {source_weights} --source {images} --pick 10 --out to_label"
    predict_command = f"sfodkit predict --weights {output_weights} --source {images}"
    if results.get("collapsed"):
        lines = ["The model collapsed, so do not use it. The default method detects divergence and rolls back."]
        return Verdict(lines, f"sfodkit adapt --weights {source_weights} --tgt {images}", "bad")
    if not results.get("trained", results["changed"]):
        cause = results.get("cause", "no safe gain")
        outcome = "the model keeps its original weights" if results["changed"] else "your model comes back unchanged"
        predict_command = (
            predict_command if results["changed"] else f"sfodkit predict --weights {source_weights} --source {images}"
        )
        return Verdict(
            [CAUSES[cause].format(outcome=outcome), *advice],
            predict_command if cause == "no shift" else label_command,
            "neutral",
        )
    if not results.get("after"):
        return Verdict([*_describe_unscored_run(results), *advice], predict_command, "neutral")
    after = 100 * results["after"]["map50"]
    if seen_count := results["after"].get("seen_images"):
        score = f"The new model's mAP50 is {after:.1f}, on a set that has {seen_count} training image(s)."
        remedy = "That does not estimate its accuracy on other images. For that, pass held-out images as --val."
        if not results.get("before") or results["after"]["map50"] >= results["before"]["map50"]:
            return Verdict([score, remedy, *advice], predict_command, "neutral")
        regression = f"The former model scores higher on them, {100 * results['before']['map50']:.1f}. Keep it."
        return Verdict([score, regression, *advice], label_command, "bad")
    if not results.get("before"):
        return Verdict([f"The new model's mAP50 is {after:.1f}."], predict_command, "neutral")
    before, (low, high) = (
        100 * results["before"]["map50"],
        (100 * bound for bound in results["change_intervals"]["mean"]),
    )
    tone, comparison = (
        ("good", "better") if low > 0 else ("bad", "WORSE") if high < 0 else ("neutral", "not significantly different")
    )
    lines = [
        f"The new model is {comparison}: its mAP50 went from {before:.1f} to {after:.1f}.",
        f"On images like these, the 95% confidence interval of the change is {low:+.1f} to {high:+.1f}.",
    ]
    if after < before:
        return Verdict([*lines, "Keep your former model.", *advice], label_command, "bad")
    return Verdict([*lines, *advice], predict_command, tone)


def _describe_unscored_run(results: Mapping[str, Any]) -> list[str]:
    hint = "To measure it, add --val with held-out labelled images."
    if results["command"] == "train":
        return ["The model is trained, but has not been scored.", hint]
    if results.get("labelled"):
        return [
            "The new model was trained on your labels and on pseudo-labels of the other images.",
            f"It fits the labels better. {hint}",
        ]
    if (results.get("selection") or {}).get("chosen", "last") == "last":
        return ["The model is adapted, but it is not known whether it is better.", hint]
    return [
        "The new model is probably better on these images.",
        "That was estimated without labels, on held-out images, so it is evidence and not proof. " + hint,
    ]


def _describe_modifications(results: Mapping[str, Any]) -> list[str]:
    modifications = results.get("modifications")
    return [f"The saved model differs from yours: {'; '.join(modifications)}."] if modifications else []


def _recommend_input_size(results: Mapping[str, Any]) -> list[str]:
    if not (size := results.get("better_imgsz")):
        return []
    return [f"The model detects clearly more at an input size of {size}, so use imgsz={size}, here and in Ultralytics."]


def _quote_config_path(config: Mapping[str, Any], name: str, placeholder: str) -> str:
    return shlex.quote(config[name]) if config.get(name) and name not in config.get("objects", ()) else placeholder
