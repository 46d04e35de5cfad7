import shutil
import subprocess
import sys
from pathlib import Path
from zipfile import ZipFile

import pytest
from manual import ROOT

pytestmark = pytest.mark.slow


def test_clone_without_symlinks_finds_recipes():
    """Git on Windows writes each link as a text file. An editable install maps the adapters directory by itself."""
    for name in ("sfodkit", "adapters", "recipes"):
        shutil.copytree(ROOT / name, name, symlinks=True, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("adapters", "recipes"):
        Path("sfodkit", name).unlink()
        Path("sfodkit", name).write_text(f"../{name}")
    script = "from sfodkit.runs.recipe import list_builtin_recipes; print(list_builtin_recipes()['voc-to-clipart'])"
    process = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert process.stdout.strip().endswith("voc-to-clipart.yaml"), process.stderr


def test_wheel_is_pure_python_and_contains_every_file():
    for name in ("sfodkit", "adapters", "recipes"):
        shutil.copytree(ROOT / name, name, symlinks=True, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "setup.cfg", "setup.py", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, name)
    build = "from setuptools.build_meta import build_wheel; build_wheel('dist')"
    subprocess.run([sys.executable, "-c", build], check=True, capture_output=True)
    (wheel,) = Path("dist").glob("*-py3-none-any.whl")
    files = [file for name in ("sfodkit", "adapters", "recipes") for file in Path(name).rglob("*") if file.is_file()]
    expected = {"sfodkit/" + file.as_posix().removeprefix("sfodkit/") for file in files}
    assert {name for name in ZipFile(wheel).namelist() if name.startswith("sfodkit/")} == expected
