"""The HTML report of `val`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from sfodkit.metrics import Scores
from sfodkit.metrics.thresholds import Curves
from sfodkit.report import plots
from sfodkit.report.page import Illustration, Section, Table, write_page

MAX_PLOTTED_CLASSES = 8


def write_val_page(
    path: Path, scores: Scores, names: Sequence[str], curves: Curves, confusion_matrix: NDArray[Any]
) -> None:
    plotted_names = sorted(scores.classes, key=lambda name: -scores.classes[name].objects)[:MAX_PLOTTED_CLASSES]
    labels = [names.index(name) for name in plotted_names]
    subset_note = (
        "" if len(plotted_names) == len(scores.classes) else f" These are the {len(plotted_names)} most common classes."
    )
    lead = [
        f"The model's mAP50 is {100 * scores.map50:.1f}. {scores.format_comparison()}",
        scores.format_best_threshold(),
        scores.format_scope(),
    ]
    table_caption = (
        "AP50 is the average precision at IoU 0.5, and AP50-95 its mean over IoU thresholds from 0.5 to 0.95. "
        f"Precision and recall are at conf {scores.conf:g}. All values are in percent."
    )
    matrix_caption = (
        f"True classes (rows) against predicted classes (columns) at conf {scores.conf:g}. The last column holds the "
        f"false negatives, and the last row the false positives.{subset_note}"
    )
    sections = [
        Section(
            "Per-class scores", [Table(scores.to_rows(), table_caption, digits=1), *scores.format_unscored_classes()]
        ),
        Section(
            "Confidence threshold",
            [
                Illustration(
                    plots.plot_f1_curves(curves, labels, plotted_names),
                    f"F1 against the confidence threshold.{subset_note}",
                ),
                Illustration(
                    plots.plot_pr_curves(curves, labels, plotted_names),
                    "Precision-recall curves at IoU 0.5. A lower threshold raises recall and adds false positives.",
                ),
            ],
        ),
        Section(
            "Confusion matrix",
            [Illustration(plots.plot_confusion_matrix(confusion_matrix, labels, plotted_names), matrix_caption)],
        ),
    ]
    write_page(
        path,
        "sfodkit val",
        lead,
        sections,
        f"sfodkit predict --conf {scores.conf:g} --weights MODEL --source IMAGES",
    )
