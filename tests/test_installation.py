"""The pinned versions, the install script, and the errors of a damaged installation."""

import configparser
import os
import re
import shutil
import subprocess
import sys
from importlib.machinery import EXTENSION_SUFFIXES
from pathlib import Path

import pytest
from manual import ROOT
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

PIN_LINES = (ROOT / "constraints.txt").read_text().splitlines()


def test_constraints_are_plain_pins_with_one_opencv():
    assert [line for line in PIN_LINES if not re.fullmatch(r"[a-z0-9-]+==\d[\w.]*", line)] == []
    assert [line.partition("==")[0] for line in PIN_LINES if "opencv" in line] == ["opencv-python-headless"]


def test_every_requirement_has_a_pin_within_its_bounds():
    pins, config = dict(line.split("==") for line in PIN_LINES), configparser.ConfigParser()
    config.read(ROOT / "setup.cfg")
    lines = config["options"]["install_requires"].split() + config["options.extras_require"]["dev"].split()
    for requirement in map(Requirement, lines):
        assert pins[canonicalize_name(requirement.name)] in requirement.specifier, requirement
    assert config["options"]["python_requires"] == f">={(ROOT / '.python-version').read_text().strip()}"


def test_install_script_reports_missing_interpreter_in_one_line():
    shutil.copytree(ROOT / "scripts", "scripts")
    Path(".python-version").write_text("3.99\n")
    process = subprocess.run(["scripts/install"], capture_output=True, text=True)
    assert (process.returncode, process.stdout, process.stderr.count("\n")) == (1, "", 1)
    assert process.stderr.startswith("Python 3.99 was not found")
    assert not Path(".venv").exists()


@pytest.mark.parametrize(
    ("arguments", "prefix"),
    [(["-m", "sfodkit", "inspect", "."], "Error: "), (["-c", "from sfodkit import open_dataset"], "sfodkit.errors.")],
    ids=["command line", "python"],
)
def test_unloadable_opencv_reports_remedy(arguments, prefix):
    """The dynamic loader rejects an empty extension module with the same `ImportError` as one that lacks libGL."""
    Path(f"cv2{EXTENSION_SUFFIXES[-1]}").touch()
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(Path.cwd()), os.environ.get("PYTHONPATH", "")])}
    process = subprocess.run([sys.executable, *arguments], capture_output=True, text=True, env=environment)
    *traceback_lines, message = process.stderr.splitlines()
    assert process.returncode == 1
    assert message.startswith(prefix)
    assert message.endswith("pip install opencv-python-headless")
    assert bool(traceback_lines) == ("-c" in arguments)


@pytest.mark.slow
def test_effdet_import_leaves_torch_jit_unchanged():
    script = """
import torch
expected = vars(torch.jit).get("script")
import sfodkit.adapters.efficientdet, effdet
assert vars(torch.jit).get("script") is expected
"""
    process = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (process.returncode, process.stderr) == (0, "")
