"""The documented method, loss term and adapter, each as a plugin file outside the package."""

import os
import subprocess
import sys
from pathlib import Path

import layouts
import pytest
import yaml
from click.testing import CliRunner
from families import render_street
from manual import read_python_blocks
from runs import QUICK, crash_at_step, have_equal_weights, read_losses

from sfodkit import SfodkitError, adapt, registry
from sfodkit.cli import commands

METHOD_SOURCE, LOSS_SOURCE, ENSEMBLE_SOURCE = read_python_blocks("docs/extending.md")


@pytest.fixture
def plugins(monkeypatch):
    files = [layouts.write("my_method.py", METHOD_SOURCE), layouts.write("my_loss.py", LOSS_SOURCE)]
    monkeypatch.setenv(registry.PLUGINS_VARIABLE, os.pathsep.join(map(str, files)))


@pytest.mark.slow
def test_documented_method_is_short_and_improves_map50(plugins, tiny, streets):
    assert len(METHOD_SOURCE.splitlines()) < 60
    options = {"method": "rising-threshold", "method_options": "images=60", "steps": 100}
    result = adapt(tiny, streets / "foggy", val=streets / "foggy", **options)
    assert result.after.map50 > result.before.map50 + 0.1
    recorded = yaml.safe_load((result.folder / "config.yaml").read_text())["method_options"]
    assert recorded == {"first": 0.25, "last": 0.5, "images": 60}


def test_stateless_method_relabels_on_resume(plugins, tiny, few, eager_saves):
    options = QUICK | {"method": "rising-threshold", "steps": 8}
    with pytest.MonkeyPatch.context() as patch, pytest.raises(ZeroDivisionError):
        crash_at_step(patch, 3, ZeroDivisionError)
        adapt(tiny, few, **options)
    assert len(read_losses(adapt(tiny, resume=True))) == 8


@pytest.mark.slow
def test_documented_loss_term_is_added_to_loss(plugins, tiny, few):
    options = QUICK | {"steps": 16}
    result = adapt(tiny, few, losses="stay-close", **options)
    assert read_losses(result)[-1]["stay_close"] > 0
    assert not have_equal_weights(result.adapter, adapt(tiny, few, **options).adapter)


def test_documented_ensemble_runs_without_trainer(tiny):
    exec(ENSEMBLE_SOURCE, scope := {})
    (fused,), (single_view,) = scope["pseudo_labels"](tiny, [render_street(3)]), tiny.predict([render_street(3)])
    assert (fused.xyxy[0] - single_view.xyxy).abs().amax(1).min() < 5


@pytest.mark.slow
def test_command_line_loads_plugin_files_and_entry_points(tiny, few, monkeypatch):
    layouts.write("site/my_adapter.py", read_python_blocks("docs/adapters.md")[0])
    layouts.write("my_method.py", METHOD_SOURCE), layouts.write("my_loss.py", LOSS_SOURCE)
    tiny.save("w.pt")
    command_line = "adapt --weights w.pt --tgt few --steps 2 --no-select"
    monkeypatch.delitem(registry.ADAPTERS.items, "tiny")
    assert "registers 'tiny' with --plugin" in CliRunner().invoke(commands, command_line.split()).stderr
    command_line += " --plugin my_method.py --plugin my_loss.py --method rising-threshold --losses stay-close"
    layouts.write("site/mine-1.dist-info/METADATA", "Name: mine\nVersion: 1\n")
    layouts.write("site/mine-1.dist-info/entry_points.txt", "[sfodkit.plugins]\nmine = my_adapter\n")
    monkeypatch.setenv("PYTHONPATH", "site", prepend=os.pathsep)
    completed = subprocess.run([sys.executable, "-m", "sfodkit", *command_line.split()], capture_output=True, text=True)
    assert "Adapted tiny to 6 unlabelled images with rising-threshold" in completed.stdout, completed.stderr
    assert "stay_close" in Path("runs/adapt/results.csv").read_text()


def test_plugin_import_error_names_file(monkeypatch):
    monkeypatch.setenv(registry.PLUGINS_VARIABLE, str(layouts.write("broken.py", "1 / 0")))
    with pytest.raises(SfodkitError, match=r"broken\.py failed to load: ZeroDivisionError"):
        registry.load_plugins()
