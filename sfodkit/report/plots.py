"""Plots, built without pyplot so that they need no window and no global state."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator
from scipy.ndimage import uniform_filter1d

from sfodkit.metrics.thresholds import THRESHOLDS, Curves
from sfodkit.report.fonts import escape_missing_glyphs


def escape_label(text: str) -> str:
    """Escape dollar signs, which Matplotlib parses as mathtext, and characters that no installed font has."""
    return escape_missing_glyphs(text).replace("$", r"\$")


def plot_losses(history: Sequence[Mapping[str, float]]) -> Figure:
    terms = [name for name in history[0] if name not in ("step", "lr", "loss")]
    rows = math.ceil(len(terms) / 3)
    figure = Figure((7, 2.1 * rows), layout="constrained")
    for index, term in enumerate(terms, 1):
        axes = figure.add_subplot(rows, 3, index)
        smoothed = uniform_filter1d([row[term] for row in history], max(len(history) // 25, 1))
        axes.plot([row["step"] for row in history], smoothed)
        axes.set(title=escape_label(term), xlabel="step")
    return figure


def plot_val_curves(curves: Mapping[str, Sequence[Mapping[str, float]]]) -> Figure:
    """Plot validation AP against the step, with a line for each named run in `curves`."""
    figure = Figure((8, 2.6), layout="constrained")
    titles = {"class_only_ap50": "Class-only AP50", "box_only_ap50": "Box-only AP50", "map50": "mAP50"}
    for axes, (key, title) in zip(figure.subplots(1, 3), titles.items()):
        lines = [
            axes.plot(_get_column(rows, "step"), [100 * row[key] for row in rows], "o-")[0] for rows in curves.values()
        ]
        axes.set(title=title, xlabel="step")
    figure.legend(lines, map(escape_label, curves), loc="outside lower center", ncols=4, frameon=False)
    return figure


def plot_rounds(rounds: Sequence[Mapping[str, Any]]) -> Figure:
    first_counts, round_numbers = rounds[0]["boxes_per_image"], range(1, len(rounds) + 1)
    figure = Figure((8, 2.6), layout="constrained")
    keys = [key for key in ("boxes_per_image", "thresholds") if key in rounds[0]]
    for axes, key in zip(figure.subplots(1, len(keys), squeeze=False)[0], keys):
        names = sorted(first_counts, key=first_counts.get, reverse=True)[:8]
        lines = [axes.plot(round_numbers, [entry[key][name] for entry in rounds], "o-")[0] for name in names]
        axes.set(title=key.replace("_", " "), xlabel="round", ylim=(0, 1.1 * axes.get_ylim()[1]))
        axes.locator_params(axis="x", integer=True)
    figure.legend(lines, map(escape_label, names), loc="outside right upper", frameon=False)
    return figure


def plot_f1_curves(curves: Curves, labels: Sequence[int], names: Sequence[str]) -> Figure:
    figure, axes = _plot_class_curves(np.broadcast_to(THRESHOLDS, curves.f1.shape), 100 * curves.f1, labels, names)
    axes.plot(THRESHOLDS, 100 * np.nanmean(curves.f1, axis=0), "k", linewidth=3)
    axes.axvline(THRESHOLDS[curves.best_index], color="k", linestyle=":")
    axes.set(xlabel=f"conf (mean F1, in black, peaks at {THRESHOLDS[curves.best_index]:g})", ylabel="F1", xlim=(0, 1))
    return figure


def plot_pr_curves(curves: Curves, labels: Sequence[int], names: Sequence[str]) -> Figure:
    figure, axes = _plot_class_curves(100 * curves.recall, 100 * curves.precision, labels, names)
    axes.set(xlabel="recall (%)", ylabel="precision (%)", xlim=(0, 100))
    return figure


def _plot_class_curves(x: Any, y: Any, labels: Sequence[int], names: Sequence[str]) -> tuple[Figure, Any]:
    figure = Figure((6, 3.8), layout="constrained")
    axes = figure.subplots()
    lines = [axes.plot(x[label], y[label])[0] for label in labels]
    axes.set_ylim(0, 102)
    axes.grid(alpha=0.3)
    figure.legend(lines, map(escape_label, names), loc="outside right upper", frameon=False)
    return figure, axes


def plot_confusion_matrix(counts: Any, labels: Sequence[int], names: Sequence[str]) -> Figure:
    """Plot the confusion matrix `counts`. Classes that are not in `labels` are merged into one row and column."""
    other_labels = [label for label in range(len(counts) - 1) if label not in labels]
    groups = [[label] for label in labels] + [other_labels] * bool(other_labels) + [[len(counts) - 1]]
    titles = [*map(escape_label, names), *["other classes"] * bool(other_labels)]
    table = np.array([[counts[np.ix_(row, column)].sum() for column in groups] for row in groups])
    fractions = table / table.sum(1, keepdims=True).clip(min=1)
    figure = Figure((2.8 + 0.42 * len(table), 2 + 0.42 * len(table)), layout="constrained")
    axes = figure.subplots()
    axes.imshow(fractions, cmap="Blues", vmin=0, vmax=1)
    for row, column in np.argwhere(table).tolist():
        colour = "white" if fractions[row, column] > 0.6 else "black"
        axes.text(column, row, table[row, column], ha="center", va="center", color=colour)
    axes.set_xticks(range(len(table)), [*titles, "background"], rotation=45, ha="right")
    axes.set_yticks(range(len(table)), [*titles, "background"])
    axes.set(xlabel="predicted class", ylabel="true class")
    return figure


def plot_drop_rates(pairs: Sequence[Mapping[str, Any]]) -> Figure:
    figure = Figure((7, 0.9 + 0.3 * len(pairs)), layout="constrained")
    axes, rows = figure.subplots(), range(len(pairs))
    axes.barh(rows, _get_column(pairs, "drop_rate"), 0.6, color="#8fb8e0", label="background suppressed")
    axes.hlines(
        rows,
        _get_column(pairs, "drop_rate_low"),
        _get_column(pairs, "drop_rate_high"),
        "#1c2430",
        label="95% confidence interval",
    )
    axes.plot(_get_column(pairs, "control_rate"), rows, "D", color="#c8501e", label="area-matched control")
    titles = [
        f"{pair['class']} without {pair['background']}{' *' * (pair['verdict'] == 'significant')}" for pair in pairs
    ]
    axes.set_yticks(rows, map(escape_label, titles))
    axes.set(xlabel="fraction of true positives dropped", ylim=(len(pairs) - 0.4, -0.6))
    figure.legend(loc="outside upper center", ncols=3, frameon=False)
    return figure


def plot_information_losses(rows: Sequence[Mapping[str, Any]], backgrounds: Sequence[str]) -> Figure:
    figure = Figure((7, 3), layout="constrained")
    axes = figure.subplots()
    for index, background in enumerate(list(dict.fromkeys(backgrounds))[:5]):
        curve = [row for row in rows if row["background"] == background]
        if index == 0:
            axes.plot(_get_column(curve, "box_area"), _get_column(curve, "clean_loss"), "k:", label="no suppression")
        axes.plot(_get_column(curve, "box_area"), _get_column(curve, "loss"), "o-", label=escape_label(background))
    axes.set(xscale="log", xlabel="box area in pixels", ylabel="information loss")
    axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    axes.xaxis.set_major_formatter("{x:,.0f}")
    axes.minorticks_off()  # their labels overlap on a short range
    figure.legend(loc="outside right upper", frameon=False)
    return figure


def plot_cam_bins(bins: Sequence[Mapping[str, Any]]) -> Figure:
    figure = Figure((7, 2.6), layout="constrained")
    axes, bin_numbers = figure.subplots(), _get_column(bins, "bin")
    axes.fill_between(bin_numbers, _get_column(bins, "drop_rate_low"), _get_column(bins, "drop_rate_high"), alpha=0.25)
    axes.plot(bin_numbers, _get_column(bins, "drop_rate"), "o-", label="drop rate")
    axes.plot(bin_numbers, _get_column(bins, "background_kept"), ":", color="#55606e", label="background kept")
    axes.set(xlabel="bin", xticks=bin_numbers, ylim=(0, 1))
    figure.legend(loc="outside right upper", frameon=False)
    return figure


def plot_embedding(points: Sequence[Mapping[str, Any]]) -> Figure:
    figure = Figure((7, 4), layout="constrained")
    axes = figure.subplots()
    for domain, part in dict.fromkeys((point["domain"], point["part"]) for point in points):
        group = [point for point in points if (point["domain"], point["part"]) == (domain, part)]
        marker = "o" if part == "object" else "x"
        axes.scatter(_get_column(group, "x"), _get_column(group, "y"), 14, marker=marker, label=f"{part}, {domain}")
    axes.set(xticks=[], yticks=[])
    figure.legend(loc="outside right upper", frameon=False)
    return figure


def _get_column(rows: Sequence[Mapping[str, Any]], key: str) -> list[Any]:
    return [row[key] for row in rows]
