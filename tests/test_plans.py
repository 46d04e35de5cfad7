"""The papers' plans, on tiny datasets in the native layouts and with small detectors."""

import json
import re
from pathlib import Path

import layouts
import pytest
import yaml
from manual import ROOT
from matrix import run_cell
from plan import SOURCE, Plan, Study, get_cell_directory
from tables import write_results

from sfodkit import evaluate
from sfodkit.adapters import ARCHITECTURES, resolve_architecture
from sfodkit.api.adapt_settings import resolve_settings_and_method
from sfodkit.data import scenes
from sfodkit.runs.directory import ResumeInfo
from sfodkit.runs.recipe import find_recipe

PLAN_DIRECTORY = ROOT / "benchmarks/plans"
PAPER_PLANS = sorted(file.stem for pattern in ("focus-*", "context-*") for file in PLAN_DIRECTORY.glob(pattern))


def load_plan(name):
    return Plan(**yaml.safe_load((PLAN_DIRECTORY / f"{name}.yaml").read_bytes()))


@pytest.fixture(scope="module")
def work_directory(tmp_path_factory):
    """The datasets and source models that all plans share."""
    directory = tmp_path_factory.mktemp("plans")
    for write_layout in layouts.NAMED:
        write_layout(directory / "datasets" / write_layout.__name__)
    return directory


def shrink_plan(plan, name):
    """Reduce each study to its last method and a small detector. tests/adapters covers the published detectors."""
    for study in plan.studies:
        # These two plans share one run, which covers IRG's losses on proposals.
        needs_proposals = study.name == "irg-foggy" and name in ("focus-table-1", "focus-table-6")
        study.arch, study.seeds, study.methods = "frcnn-r18" if needs_proposals else "tiny", [0], study.methods[-1:]
        study.train = {"steps": 1, "batch": 2, "imgsz": 64, "pretrained": False}
        study.adapt |= {"steps": 2, "imgsz": 64, "threshold": 1e-3, "prior": "source-map"}
        study.probe = {"trials": 2, "images": 1, "cam": True}
        study.context = study.context if study.name.endswith("-res") and "kst" not in study.name else []


@pytest.mark.slow
@pytest.mark.parametrize("name", PAPER_PLANS)
def test_paper_plan_produces_table(name, work_directory, monkeypatch):
    monkeypatch.setenv("SFODKIT_DATASETS", str(work_directory / "datasets"))
    plan = load_plan(name)
    run_count = sum(method != SOURCE for _, method, _ in plan.list_cells())
    assert (f"{run_count} runs" if run_count else f"{len(plan.studies)} source models") in plan.cost
    for study in plan.studies:
        datasets = {re.sub(r":.*|_visible|_infrared", "", data) for data in (study.src, study.tgt) if data}
        assert datasets <= set(re.findall(r"\w+", plan.needs))
        assert resolve_architecture(study.arch) in ARCHITECTURES
        for method in study.methods:
            options = plan.methods.get(method, {"method": method})
            settings, _ = resolve_settings_and_method(find_recipe(study.recipe), ResumeInfo(None), options)
            assert (settings.as_published, settings.short_side, settings.prior != "boxes") == (True, 600, True)
    shrink_plan(plan, name)
    for study, method, seed in plan.list_cells():
        if not (file := get_cell_directory(work_directory, study, method, seed) / "cell.json").exists():
            run_cell(plan, study, method, seed, work_directory)
        assert json.loads(file.read_text())["scores"]["classes"]["car"]["objects"] > 0
    write_results(plan, work_directory, Path(name))
    table = Path(f"{name}.md").read_text()
    assert all(study.name in table for study in plan.studies)
    assert ("curves.png" in table, "vkitti-sunset" in table) == (name == "focus-figure-2", name == "context-tables")


def test_adapted_model_is_scored_on_its_target_images(work_directory, monkeypatch):
    monkeypatch.setenv("SFODKIT_DATASETS", str(work_directory / "datasets"))
    scenes.write_scenes(Path("streets"), "val", [scenes.render(seed) for seed in range(4)])
    study = Study(name="overlap", arch="tiny", src="kitti", tgt="streets:split=val", images=2, methods=["adabn"])
    study.train = {"steps": 1, "batch": 2, "imgsz": 64}
    run_cell(Plan(studies=[study]), study, "adabn", 0, work_directory)
    directory = get_cell_directory(work_directory, study, "adabn", 0)
    assert evaluate(directory / "run/weights/adapted.pt", study.val).images == 2
    assert json.loads((directory / "cell.json").read_text())["scores"]["images"] == 4


def test_manual_names_every_paper_plan():
    page = (ROOT / "docs/papers.md").read_text()
    assert [name for name in PAPER_PLANS if name not in page] == []
