"""The tables and the plot of a plan, from the cells that `matrix.py` has finished."""

import json
from collections import defaultdict
from itertools import chain
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

from context_tables import build_context_tables
from matplotlib.figure import Figure
from plan import LABELS, SOURCE, Plan, Study, get_cell_directory
from tabulate import tabulate

from sfodkit.probes.statistics import compute_paired_interval
from sfodkit.report.plots import plot_val_curves
from sfodkit.runtime.files import write_text

Cell = dict[str, Any]


def write_results(plan: Plan, work_directory: Path, output_stem: Path) -> None:
    """Write the Markdown table and the plot of the finished cells of `plan` to `output_stem` plus a suffix."""
    cells: dict[str, dict[str, list[Cell]]] = defaultdict(lambda: defaultdict(list))
    for study, method, seed in plan.list_cells():
        if (file := get_cell_directory(work_directory, study, method, seed) / "cell.json").exists():
            cells[study.name][method].append(json.loads(file.read_text()))
    studies = [study for study in plan.studies if SOURCE in cells[study.name]]
    if not studies:
        return
    rows = [row for study in studies for row in _build_rows(study, cells[study.name])]
    sections = [
        f"# Results of plans/{output_stem.name}.yaml",
        "[The method and the columns](../../docs/results.md)",
        _format_table(rows),
        *map(_format_table, build_context_tables({study.name: cells[study.name][SOURCE][0] for study in studies})),
    ]
    curves = {
        f"{study.name}: {method}": runs[0]["val_curve"]
        for study in studies
        for method, runs in cells[study.name].items()
        if runs and runs[0].get("val_curve")
    }
    output_stem.parent.mkdir(parents=True, exist_ok=True)
    if curves:
        plot_val_curves(curves).savefig(output_stem.with_name(f"{output_stem.name}-curves.png"), dpi=100)
        sections.append(f"![The teacher's scores during the first seed's runs]({output_stem.name}-curves.png)")
    if missing_count := len(plan.list_cells()) - sum(
        len(runs) for methods in cells.values() for runs in methods.values()
    ):
        sections.insert(2, f"{missing_count} of the plan's {len(plan.list_cells())} runs are unfinished.")
    write_text(
        output_stem.with_suffix(".md"), "\n\n".join([*sections, f"![mAP50 of each run]({output_stem.name}.png)"]) + "\n"
    )
    _plot_scores(studies, cells).savefig(output_stem.with_suffix(".png"), dpi=80)


def _build_rows(study: Study, methods: dict[str, list[Cell]]) -> list[dict[str, Any]]:
    means = {method: fmean(_compute_mean_ap(run["scores"], study) for run in runs) for method, runs in methods.items()}
    supervised_gain = means.get(LABELS, 0) - means[SOURCE]
    rows = []
    for method, runs in methods.items():
        scores, adapted = [run["scores"] for run in runs], method != SOURCE
        car_aps = [
            entry["classes"][name]["ap50"]
            for entry in scores
            for name in ("car", "vehicle")
            if name in entry["classes"]
        ]
        retention_scores = [run["retention"] for run in runs if "retention" in run]
        selected_candidates = [
            (run.get("selection") or {}).get("chosen", "source")
            for run in runs
            if run.get("selection") or run.get("changed") is False
        ]
        probes = [run["probes"] for run in runs if "probes" in run]
        swapped = [probe for probe in probes if probe["map50_swapped"] is not None and probe["map50"] > 0.01]
        rows.append(
            {
                "study": study.name,
                "method": method,
                "mAP50": _format_percent([_compute_mean_ap(entry, study) for entry in scores]),
                "gain (95% CI)": _format_gain(runs, methods.get(study.baseline or "", []), study),
                "mAP50-95": _format_percent([_compute_mean_ap(entry, study, "ap50_95") for entry in scores]),
                "retention": f"{fmean(retention_scores) / methods[SOURCE][0]['retention']:.0%}"
                if retention_scores and adapted
                else None,
                **(_format_class_aps(scores, study) if study.by_class else {"car": _format_percent(car_aps)}),
                "published": study.published.get(method),
                "gap closed": f"{(means[method] - means[SOURCE]) / supervised_gain:.0%}"
                if supervised_gain > 0 and adapted
                else None,
                "Class-only": _format_percent([entry["class_only_ap50"] for entry in scores]),
                "Box-only": _format_percent([entry["box_only_ap50"] for entry in scores]),
                "retention on swap": _format_percent([probe["map50_swapped"] / probe["map50"] for probe in swapped]),
                "background activation": _format_percent(
                    [probe["background_share"] for probe in probes if probe["background_share"]]
                ),
                "minutes": f"{fmean(run['seconds'] for run in runs) / 60:.1f}" if adapted else None,
                "GB": f"{max(run['gigabytes'] for run in runs):.1f}" if adapted else None,
                "GB on the GPU": f"{runs[0]['gpu gigabytes']:.1f}" if "gpu gigabytes" in runs[0] else None,
                "selected": ", ".join(selected_candidates) or None,
                "last teacher": _format_percent(
                    [_compute_mean_ap(run["last"], study) for run in runs if run.get("last")]
                ),
            }
        )
    return rows


def _format_class_aps(scores: list[Cell], study: Study) -> dict[str, str | None]:
    names = [name for name, entry in scores[0]["classes"].items() if entry["objects"] >= study.min_objects]
    return {name: _format_percent([entry["classes"][name]["ap50"] for entry in scores]) for name in names}


def _format_gain(runs: list[Cell], baseline: list[Cell], study: Study) -> str | None:
    """Format the mAP50 gain of `runs` over `baseline`, with a 95% confidence interval paired by seed."""
    if runs is baseline or len(runs) != len(baseline) or len(runs) < 2:
        return None
    method_scores, baseline_scores = (
        [100 * _compute_mean_ap(run["scores"], study) for run in group] for group in (runs, baseline)
    )
    low, high = compute_paired_interval(method_scores, baseline_scores)
    return f"{fmean(method_scores) - fmean(baseline_scores):+.1f} ({low:+.1f} to {high:+.1f})"


def _compute_mean_ap(scores: Cell, study: Study, key: str = "ap50") -> float:
    return fmean(entry[key] for entry in scores["classes"].values() if entry["objects"] >= study.min_objects)


def _format_percent(values: list[float]) -> str | None:
    """Format the mean and standard deviation of `values` in percent."""
    deviation = f" ± {100 * stdev(values):.1f}" if len(values) > 1 else ""
    return f"{100 * fmean(values):.1f}{deviation}" if values else None


def _format_table(rows: list[dict[str, Any]]) -> str:
    columns = [column for column in dict.fromkeys(chain(*rows)) if any(row.get(column) is not None for row in rows)]
    return tabulate([[row.get(column) for column in columns] for row in rows], columns, "github", disable_numparse=True)


def _plot_scores(studies: list[Study], all_cells: dict[str, dict[str, list[Cell]]]) -> Figure:
    cells = {study.name: all_cells[study.name] for study in studies}
    figure = Figure((8, 1 + 0.3 * len(cells)), layout="constrained")
    axes = figure.subplots()
    names = dict.fromkeys(method for methods in cells.values() for method in methods)
    for index, method in enumerate(names):
        points = [
            (100 * _compute_mean_ap(run["scores"], studies[row]), row)
            for row, methods in enumerate(cells.values())
            for run in methods.get(method, ())
        ]
        style = (
            {"marker": "|", "color": "black", "s": 200}
            if method == SOURCE
            else {"marker": "os^DvPX"[index % 7], "alpha": 0.7}
        )
        axes.scatter(*zip(*points), label=method, **style)
    axes.set_yticks(range(len(cells)), cells)
    axes.set(xlabel="mAP50", ylim=(len(cells) - 0.5, -0.5))
    axes.grid(axis="y", alpha=0.3)
    figure.legend(loc="outside right upper", frameon=False)
    return figure
