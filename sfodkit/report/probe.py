"""The HTML report of `probe`."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from sfodkit.report import plots
from sfodkit.report.drawing import make_grid
from sfodkit.report.findings import format_advice, format_run_name, iter_runs
from sfodkit.report.page import Illustration, Section, Table, write_page
from sfodkit.structures import Pixels

MAX_TABLE_ROWS = 12
MIN_CONCLUSIVE_IMAGES = 100
PERCENT_COLUMNS = ("deviation", "change")  # differences of AP, shown in percentage points
PAIR_COLUMNS = ("class", "background", "objects", "images", "drop_rate", "control_rate", "excess", "p_holm", "verdict")
INTRODUCTIONS = {
    "swap": ("Background swap", "All pixels outside the objects are replaced."),
    "suppression": (
        "Suppression",
        "One background class is zeroed in a shallow layer. The control zeroes an equal area of other background. A "
        "pair is significant if it drops more true positives than its control, after Holm's correction.",
    ),
    "cam": (
        "CAM intervention",
        "All cells are zeroed except an object's and those of the background where its CAM reaches a threshold.",
    ),
    "activation": ("Activation on the background", "The channel mean of the last backbone map, which CLEAN trains."),
}
Galleries = Mapping[tuple[str, str], Mapping[str, Mapping[str, Pixels]]]


def write_probe_page(path: Path, results: Mapping[str, Any], config: Mapping[str, Any], galleries: Galleries) -> None:
    run_count = len(results["overview"])  # "answer" has a line for each run, followed by notes
    caption = "mAP50 is in percent, and rates are in 0..1. Confidence intervals are 95%. A dash means not measured."
    overview = [_build_table(results["overview"], caption), _build_table(results.get("changes", []))]
    sections = [Section("Overview", [*results["answer"][run_count:], *overview])]
    builders = {
        "swap": _build_swap_blocks,
        "suppression": _build_suppression_blocks,
        "cam": _build_cam_blocks,
        "activation": _build_activation_blocks,
    }
    for probe, (title, introduction) in INTRODUCTIONS.items():
        sections.append(section := Section(title, [introduction]))
        for model, domain, run in iter_runs(results):
            name, summary = format_run_name(results, model, domain), run[probe]
            section.blocks.extend(_build_skipped_blocks(name, summary) or builders[probe](name, summary))
    sections.append(section := Section("Association"))
    for model, entry in results["models"].items():
        name, summary = entry["arch"] + ("" if model == "model" else f" ({model})"), entry["association"]
        section.blocks.extend(_build_skipped_blocks(name, summary) or _build_association_blocks(name, summary))
    if config.get("statistics") == "paper":
        sections.append(_build_paper_section(results))
    sections.append(section := Section("Saliency maps"))
    for key, images in galleries.items():
        for name, panels in images.items():
            cells = list(panels.values())
            panel_grid = make_grid([cells[start : start + 2] for start in range(0, len(cells), 2)], 500)
            section.blocks.append(
                Illustration(panel_grid, f"{format_run_name(results, *key)}, {name}. Row by row: {', '.join(panels)}.")
            )
    data_paths = {f"{domain} path": run["data"] for _, domain, run in iter_runs(results)}
    sections.append(
        Section(
            "Settings", [Table([{"setting": key, "value": value} for key, value in {**data_paths, **config}.items()])]
        )
    )
    verdicts, details = zip(*(line.split(". ", 1) for line in results["answer"][:run_count]))
    measurements = (
        details if run_count == 1 else results["answer"][:run_count]
    )  # with several runs, each line names its run
    expanded_sections = [
        Section("Measurements", [*_build_swap_example(galleries), *measurements]),
        Section("Interpretation", [*format_advice(results)]),
    ]
    command = "sfodkit adapt --weights MODEL --tgt NEW_FOOTAGE"
    title, lead = (
        "Context bias: does the detector rely on the background?",
        [" ".join(f"{verdict}." for verdict in verdicts)],
    )
    min_image_count = min(row["images"] for row in results["overview"])
    lead.append(
        f"Based on {min_image_count} images{', so only indicative' * (min_image_count < MIN_CONCLUSIVE_IMAGES)}."
    )
    write_page(
        path, title, lead, [*expanded_sections, *(replace(section, collapsed=True) for section in sections)], command
    )


def _build_swap_example(galleries: Galleries) -> list[Illustration]:
    caption = "All pixels outside the objects are replaced. A drop in mAP50 shows reliance on the background."
    swapped = [panels for images in galleries.values() for panels in images.values() if "background swapped" in panels]
    return [
        Illustration(make_grid([[panels["detection"], panels["background swapped"]]], 500), caption)
        for panels in swapped[:1]
    ]


def _build_table(rows: Sequence[Mapping[str, Any]], caption: str = "", columns: Sequence[str] = ()) -> Table:
    def format_cell(key: str, value: Any) -> Any:
        return f"{100 * value:.1f}" if value is not None and ("ap50" in key or key in PERCENT_COLUMNS) else value

    return Table(
        [
            {key.replace("_", " "): format_cell(key, row[key]) for key in columns or row}
            for row in rows[:MAX_TABLE_ROWS]
        ],
        caption,
    )


def _build_skipped_blocks(name: str, summary: Mapping[str, Any]) -> list[Any]:
    return [f"{name}: skipped; {summary['skipped']}."] if "skipped" in summary else []


def _build_swap_blocks(name: str, summary: Mapping[str, Any]) -> list[Any]:
    trials = ", ".join(f"{100 * trial['map50']:.1f} ({trial['background']})" for trial in summary["trials"])
    return [_build_table(summary["classes"], f"{name}. mAP50 of each trial: {trials}.")]


def _build_suppression_blocks(name: str, summary: Mapping[str, Any]) -> list[Any]:
    blocks: list[Any] = []
    if tested := [pair for pair in summary["pairs"] if pair["p"] is not None][:MAX_TABLE_ROWS]:
        blocks.append(
            Illustration(plots.plot_drop_rates(tested), f"{name}: the top pairs. A star marks a significant one.")
        )
        losses = plots.plot_information_losses(summary["information_loss"], [pair["background"] for pair in tested])
        blocks.append(
            Illustration(losses, f"{name}: information loss, which is -log10 of the remaining IoU, capped at 2.")
        )
    image_space = sorted(summary["image_space"], key=lambda row: row["change"])
    return [
        *blocks,
        _build_table(summary["pairs"], f"{name}: the top pairs of {len(summary['pairs'])}.", PAIR_COLUMNS),
        _build_table(image_space, f"{name}: mAP50 with one class blacked out in the image."),
    ]


def _build_cam_blocks(name: str, summary: Mapping[str, Any]) -> list[Any]:
    return [
        f"{name}: over {summary['objects']} objects in {summary['images']} images, the backdoor-adjusted effect of the "
        f"background inside the CAM on detection is {summary['effect']:+.2f} "
        f"({summary['effect_low']:+.2f} to {summary['effect_high']:+.2f}).",
        Illustration(plots.plot_cam_bins(summary["bins"]), f"{name}: drop rate in each bin."),
        _build_table(
            summary["hit_ratios"],
            f"{name}: the CAM's area on the object and on the background, over the object's area.",
        ),
    ]


def _build_activation_blocks(name: str, summary: Mapping[str, Any]) -> list[Any]:
    return [_build_table([summary], f"{name}.")]


def _build_paper_section(results: Mapping[str, Any]) -> Section:
    section = Section(
        "The paper's procedure", ["It has no control and no p-value correction, so it reports more pairs."]
    )
    for model, domain, run in iter_runs(results):
        name, summary = format_run_name(results, model, domain), run["paper"]
        description = f"{summary['reported_pairs']} of {summary['possible_pairs']} pairs are significant"
        section.blocks.append(
            _build_table(summary["pairs"], f"{name}: {description}, with a drop rate of 8% or more (Table 5).")
        )
        section.blocks.append(_build_table(summary["hit_ratios"], f"{name}: hit ratios of the whole CAM (Table 6)."))
        section.blocks.append(
            _build_table(summary["causal_graph"], f"{name}: the edges that the PC algorithm finds (Figure 6).")
        )
        if not summary["causal_graph"]:
            section.blocks.append(f"{name} has no causal graph: {summary.get('no_graph', 'no edge was found')}.")
    for entry in results["models"].values():
        cases = entry["association"].get("paper_cases", [])
        section.blocks.append(
            _build_table(cases, f"{entry['arch']}: the numbers of pairs in each case (Tables 8 and 9).")
        )
    return section


def _build_association_blocks(name: str, summary: Mapping[str, Any]) -> list[Any]:
    gradients = [row for row in summary["gradients"] if row["kernel"] == "multiscale"]
    gradients.sort(key=lambda row: -row["associated"])
    blocks: list[Any] = [
        f"{name}: an object is associated with a background if suppressing that background drops its detection.",
        _build_table(gradients, "The domain association gradient of the pairs with the most associated objects."),
    ]
    if not gradients:
        blocks.append("No object with a CAM is associated with a background, so the gradient is not measurable.")
    if "cases" in summary:
        caption = "Numbers of pairs. C1: the first value is lower. C2: it is higher. C3: no significant difference."
        tested = [row for row in summary["comparisons"] if row["p"] is not None]
        columns = ("comparison", "kernel", "class", "background", "folds", "first", "second", "test", "p_holm", "case")
        blocks += [
            _build_table(summary["cases"], caption),
            _build_table(tested, "Means over disjoint folds of images.", columns),
        ]
    else:
        blocks.append("Comparing domains requires a second domain with masks, passed as --tgt.")
    if points := summary["embedding"]:
        blocks.append(
            Illustration(plots.plot_embedding(points), f"Features of {points[0]['class']} at the deepest stage.")
        )
    return blocks
