"""Files that earlier releases stored still open, and the last release's documented examples still run.

The scripts in tests/released/ write the files under each release's code, which is taken from the git history.
"""

import json
import os
import re
import shutil
import subprocess
import sys
from functools import partial
from pathlib import Path

import families
import pytest
import torch
import yaml
from manual import ROOT
from runs import FAST_AUTO_OPTIONS, QUICK, have_equal_weights, read_losses, read_results

import sfodkit
from sfodkit import Adapter, adapt, probe, registry, train
from sfodkit.data import scenes
from sfodkit.engine.trainer import Trainer

pytestmark = pytest.mark.slow
COMMITS = {"0.2.2": "761ab7f", "0.3.0": "9f1f589"}
STOP_STEP = 3  # of 4, within the second round


def run_git(*arguments):
    """Return the output of git, or skip the test if this copy lacks the history."""
    completed = subprocess.run(["git", *arguments], cwd=ROOT, capture_output=True, encoding="utf-8")
    if completed.returncode:
        pytest.skip(f"git {arguments[0]} failed: {completed.stderr}")
    return completed.stdout


@pytest.fixture(scope="module")
def get_release_directory(tiny, streets, build_once):
    """Return a function that returns the directory in which a release has written its files."""

    def write_files(version, directory):
        run_git("archive", COMMITS[version], "-o", directory / "code.tar")
        shutil.unpack_archive(directory / "code.tar", directory / "code")
        torch.save(tiny.state_dict(), directory / "tiny.pt")
        (directory / "foggy").mkdir()
        for path in sorted((streets / "foggy/leftImg8bit/train/rendered").iterdir())[:24]:
            shutil.copy(path, directory / "foggy")
        scenes.write_scenes(directory / "labelled", "train", [scenes.render(seed) for seed in range(200, 204)], 0.1)
        environment = os.environ | {
            "PYTHONPATH": f"{directory / 'code'}{os.pathsep}{directory / 'code/tests'}",
            "OMP_NUM_THREADS": str(torch.get_num_threads()),
        }
        command = [sys.executable, ROOT / f"tests/released/{version}.py.txt", streets, str(STOP_STEP)]
        completed = subprocess.run(command, cwd=directory, env=environment, capture_output=True, text=True)
        assert completed.returncode == 0, completed.stderr

    return lambda version: build_once(f"release-{version}", partial(write_files, version))


def resume_run(release_directory, run_name, model):
    """Resume a copy of a stored run. Return its result, and the model with which the release finished that run."""
    method = run_name.partition("-")[2]
    if method == "irg":
        model = families.build("own-rcnn").copy()
        model.load_state_dict(torch.load(release_directory / "rcnn.pt"))
    for name in (run_name, "foggy", "labelled"):
        shutil.copytree(release_directory / name, name)
    expected = model.copy()
    expected.load_state_dict(torch.load(release_directory / f"{method}.pt"))
    return (train if method == "train" else adapt)(model, out=run_name, resume=True), expected


@pytest.mark.parametrize(
    ("version", "method"),
    [("0.2.2", method) for method in ("auto", "pets", "train")]
    + [("0.3.0", method) for method in ("auto", "labelled", "train")],
)
def test_finished_run_restores_weights_and_summary(get_release_directory, tiny, version, method):
    directory = get_release_directory(version)
    result, expected = resume_run(directory, f"finished-{method}", tiny)
    assert have_equal_weights(result.adapter, expected)
    assert result.summary == json.loads((directory / f"finished-{method}/results.json").read_text())["summary"]
    assert result.changed == (not have_equal_weights(expected, tiny))
    assert result.adapter.names == ("car", "person")  # in 0.2.2, `classes` selected only the evaluated classes


@pytest.mark.parametrize("method", ["pets", "irg", "train"])
def test_stopped_format_1_run_reaches_weights_of_release(get_release_directory, tiny, method):
    result, expected = resume_run(get_release_directory("0.2.2"), f"stopped-{method}", tiny)
    assert have_equal_weights(result.adapter, expected)
    assert yaml.safe_load((result.folder / "config.yaml").read_text())["format"] == 2


@pytest.fixture
def initial_states(monkeypatch):
    """The step and a copy of the teacher at each start of training."""
    states, original_prepare = [], Trainer.prepare

    def prepare(trainer):
        states.append((trainer.step, trainer.teacher.copy()))
        original_prepare(trainer)

    monkeypatch.setattr(Trainer, "prepare", prepare)
    return states


def test_stopped_format_1_auto_run_restarts_from_saved_weights(get_release_directory, tiny, initial_states):
    directory = get_release_directory("0.2.2")
    result, _ = resume_run(directory, "stopped-auto", tiny)
    ((_, teacher),) = initial_states
    expected = torch.load(directory / "stopped-auto/resume.pt")["loop"]["average"]
    torch.testing.assert_close(teacher.state_dict(), expected, rtol=0, atol=0)
    assert len(read_results(result)["rounds"]) == 2


@pytest.mark.parametrize("method", ["auto", "labelled", "train"])
def test_stopped_format_2_run_continues_from_saved_step(get_release_directory, tiny, initial_states, method):
    directory = get_release_directory("0.3.0")
    result, _ = resume_run(directory, f"stopped-{method}", tiny)
    ((step, teacher),) = initial_states
    saved = torch.load(directory / f"stopped-{method}/resume.pt")["trainer"]
    assert (step, len(read_losses(result))) == (STOP_STEP, 4)
    assert read_losses(result)[:STOP_STEP] == saved["history"]
    torch.testing.assert_close(teacher.state_dict(), saved["teacher"], rtol=0, atol=0)


@pytest.mark.parametrize("version", COMMITS)
def test_probe_directory_resumes_without_recomputing_records(get_release_directory, tiny, streets, version):
    shutil.copytree(get_release_directory(version) / "probe", "probe")
    (expected,) = json.loads(Path("probe/results.json").read_text())["overview"]
    mtimes = {path: path.stat().st_mtime_ns for path in Path("probe/records").rglob("*.npz")}
    (actual,) = probe(tiny, streets / "clear", out="probe", resume=True, images=3, trials=2).results["overview"]
    for name, value in expected.items():  # the last digit of a sum depends on the order of its terms
        assert actual[name] == (pytest.approx(value, rel=1e-12, abs=0) if isinstance(value, float) else value)
    assert len(mtimes) == 3
    assert mtimes == {path: path.stat().st_mtime_ns for path in mtimes}


@pytest.mark.parametrize("version", COMMITS)
def test_checkpoint_loads(get_release_directory, version):
    assert Adapter.load(get_release_directory(version) / "yolo.pt").names == ("car", "person", "bus")


@pytest.fixture
def run_examples(monkeypatch):
    """Return a function that executes the Python blocks of a page of 0.3.0, and returns their namespace."""
    for table in (registry.METHODS, registry.LOSSES, registry.ADAPTERS):
        monkeypatch.setattr(table, "items", dict(table.items))

    def execute_page(page):
        namespace = {"__name__": __name__}
        for source in re.findall(r"```python\n(.*?)```", run_git("show", f"{COMMITS['0.3.0']}:{page}"), re.DOTALL):
            exec(source, namespace)
        return namespace

    return execute_page


def test_released_extension_examples_run(run_examples, tiny, few):
    namespace = run_examples("docs/extending.md")
    options = QUICK | {"method": "rising-threshold", "method_options": "first=0.2", "losses": "stay-close", "steps": 16}
    result = adapt(tiny, few, **options)
    assert read_losses(result)[-1]["stay_close"] > 0
    (fused,), (single_view,) = (
        predict([families.render_street(3)]) for predict in (partial(namespace["pseudo_labels"], tiny), tiny.predict)
    )
    assert (fused.xyxy[0] - single_view.xyxy).abs().amax(1).min() < 5


def test_released_adapter_example_runs(run_examples, tiny, few, monkeypatch):
    short_run = {"steps": 4, "batch": 2}
    fast_adapt = partial(adapt, method_options=FAST_AUTO_OPTIONS)
    monkeypatch.setattr(sfodkit, "train", lambda *args, **options: train(*args, **options | short_run))
    monkeypatch.setattr(sfodkit, "adapt", lambda *args, **options: fast_adapt(*args, **options | short_run))
    adapter_class = run_examples("docs/adapters.md")["TinyAdapter"]
    adapter = Adapter.load("tiny.pt")
    assert (type(adapter), adapter.names) == (adapter_class, ("car", "person"))
    adapter.load_state_dict(tiny.state_dict())  # the example's short training leaves nothing to pseudo-label
    result = fast_adapt(adapter, "foggy/leftImg8bit/train", classes="car", **short_run)
    assert (len(read_losses(result)), result.adapter.names) == (4, ("car",))
