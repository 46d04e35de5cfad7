"""Run the architectures x methods x domain pairs x seeds of PLAN, and write its table and plot.

Repeat the command to resume. Concurrent processes share the runs through file locks.
"""

import json
import multiprocessing
import sys
from pathlib import Path
from typing import Any

import click
import noisy_truth  # noqa: F401 (it registers its method)
import torch
import yaml
from filelock import FileLock, Timeout
from measure import get_peak_memory_gb
from plan import GROUND_TRUTH_MASKS, LABELS, SOURCE, Plan, Study, get_cell_directory
from source_models import get_source_weights
from study_data import evaluate_all_images, list_target_images, open_val_set, resolve_variant, write_ground_truth_masks
from tables import write_results

from sfodkit import Result, adapt, open_dataset, probe, train
from sfodkit.cli import tune_process
from sfodkit.runtime.files import write_json


@click.command(help=__doc__)
@click.argument("plan_file", metavar="PLAN", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.option(
    "--work", "work_directory", type=Path, default="runs/benchmarks", show_default=True, help="Directory of the runs."
)
@click.option("--out", type=Path, default=Path(__file__).parent / "results", help="Directory of the table and plot.")
@click.option("--only", "name_prefix", default="", help="Run only the studies whose name has this prefix.")
@click.option("--set", "overrides", multiple=True, metavar="NAME=VALUE", help="Override an option of adapt.")
def main(plan_file: Path, work_directory: Path, out: Path, name_prefix: str, overrides: tuple[str, ...]) -> None:
    tune_process()
    plan = Plan(**yaml.safe_load(plan_file.read_bytes()))
    for study in plan.studies:
        study.adapt |= {
            name: yaml.safe_load(value) for name, _, value in (override.partition("=") for override in overrides)
        }
    for study, method, seed in plan.list_cells():
        cell_directory = get_cell_directory(work_directory, study, method, seed)
        if not study.name.startswith(name_prefix):
            continue
        cell_directory.mkdir(parents=True, exist_ok=True)
        try:
            with FileLock(cell_directory / "lock", blocking=False):
                if not (cell_directory / "cell.json").exists():
                    click.echo(f"{study.name}: {method}, seed {seed}", err=True)
                    _run_in_subprocess(get_source_weights, study, work_directory)
                    _run_in_subprocess(run_cell, plan, study, method, seed, work_directory)
        except Timeout:
            continue
    write_results(plan, work_directory, out / plan_file.stem)


def _run_in_subprocess(function: Any, *arguments: Any) -> None:
    """Call `function` in a new process, so that its peak memory is measured in isolation."""
    context = multiprocessing.get_context("fork" if sys.platform == "linux" else "spawn")
    process = context.Process(target=function, args=arguments)
    process.start()
    process.join()
    if process.exitcode:
        raise click.ClickException(f"{function.__name__} exited with status {process.exitcode}")


def run_cell(plan: Plan, study: Study, method: str, seed: int, work_directory: Path) -> None:
    """Run `method` with `seed` on `study`, and write its scores and probe results to cell.json."""
    cell_directory = get_cell_directory(work_directory, study, method, seed)
    weights = get_source_weights(study, work_directory)
    val_set, cell = open_val_set(study, work_directory), {}
    if method != SOURCE:
        result = _run_method(
            weights, study, plan.methods.get(method, {"method": method}), seed, work_directory, cell_directory / "run"
        )
        weights, run_results = result.weights, json.loads((result.folder / "results.json").read_text())
        cell = {key: run_results.get(key) for key in ("seconds", "selection", "val_curve")}
        cell["changed"] = result.trained
        cell["gigabytes"] = get_peak_memory_gb()
        if torch.cuda.is_available():
            cell["gpu gigabytes"] = torch.cuda.max_memory_allocated() / 1e9
    cell["scores"] = evaluate_all_images(weights, val_set, **study.scoring_options).to_dict()
    if study.retention and "classes" not in plan.methods.get(method, ()):
        cell["retention"] = evaluate_all_images(weights, study.retention).map50
    last_candidate = selection["candidates"][-1]["candidate"] if (selection := cell.get("selection")) else None
    if selection and selection["chosen"] != last_candidate:
        candidate_path = (cell_directory / "run/weights/candidates" / last_candidate).with_suffix(weights.suffix)
        if candidate_path.exists():
            cell["last"] = evaluate_all_images(candidate_path, val_set, **study.scoring_options).to_dict()
    if study.probe_images:
        options = {"probes": study.probes, "trials": 2, "images": study.probe_images, "out": cell_directory / "probe"}
        cell["probes"] = probe(weights, val_set, resume=True, **options).results["overview"][0]
    for recipe in study.context if method == SOURCE else ():
        probe_result = probe(weights, recipe=recipe, out=cell_directory / recipe, resume=True, **study.probe)
        cell.setdefault("context", {})[recipe] = probe_result.results["models"]["model"]
    write_json(cell_directory / "cell.json", cell)


def _run_method(
    weights: Path, study: Study, method_settings: dict[str, Any], seed: int, work_directory: Path, out: Path
) -> Result:
    settings = study.settings | study.adapt | {"protocol": None, "seed": seed, "out": out, "resume": True}
    if method_settings.get("method") == LABELS:
        settings.pop("rounds", None)
        return train(
            weights,
            open_dataset(resolve_variant(study.tgt, study, work_directory), "train").subsample_evenly(study.images),
            **settings,
        )
    settings |= method_settings
    settings["select"] = settings.get("method", "auto") == "auto"  # other methods are scored even if they collapse
    if settings.get("prior") == GROUND_TRUTH_MASKS:
        settings["prior"] = write_ground_truth_masks(study, work_directory)
    if settings.get("val_every"):
        settings |= {"val": open_val_set(study, work_directory), "protocol": study.scoring_options.get("protocol")}
    return adapt(weights, list_target_images(study, work_directory), recipe=study.recipe, **settings)


if __name__ == "__main__":
    main()
