import os
import shutil
import sys
import tempfile
from pathlib import Path

# Before any test imports Ultralytics, which reads these once.
_settings = tempfile.TemporaryDirectory()
os.environ.update(YOLO_OFFLINE="true", YOLO_AUTOINSTALL="false", YOLO_VERBOSE="false", YOLO_CONFIG_DIR=_settings.name)

import pytest  # noqa: E402
import torch  # noqa: E402
from filelock import FileLock  # noqa: E402
from manual import TinyDetector  # noqa: E402
from matplotlib.figure import Figure  # noqa: E402

from sfodkit import Adapter, train  # noqa: E402
from sfodkit.adapters import efficientdet  # noqa: E402, F401  # makes `import effdet` work in the tests
from sfodkit.cli import tune_process  # noqa: E402
from sfodkit.data import scenes  # noqa: E402
from sfodkit.runtime.logging import log  # noqa: E402

tune_process()
IS_WORKER = "PYTEST_XDIST_WORKER" in os.environ
if IS_WORKER:
    torch.set_num_threads(1)
    os.environ["OMP_NUM_THREADS"] = "1"
torch.set_num_threads = lambda _: None  # Ultralytics would raise the count for all later tests

DATASETS = os.environ.get("SFODKIT_DATASETS")
_recordings = []
sys.addaudithook(lambda event, args: _recordings and event == "open" and _recordings[-1].append(str(args[0])))


@pytest.fixture
def opened_files():
    """Every path that Python opens during the test."""
    _recordings.append([])
    yield _recordings[-1]
    _recordings.pop()


@pytest.fixture
def notices(monkeypatch):
    """What is logged during the test."""
    lines = []
    monkeypatch.setattr(log, "filters", [lambda record: lines.append(record.getMessage())])
    return lines


@pytest.fixture(autouse=True)
def isolated(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("SFODKIT_CACHE", str(tmp_path / "cache"))
    monkeypatch.delenv("SFODKIT_DATASETS", raising=False)
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def skip_plot_rendering(request, monkeypatch):
    """Rasterising a report's plots takes as long as a short run, so only tests marked `render_plots` do it."""
    if not request.node.get_closest_marker("render_plots"):
        monkeypatch.setattr(Figure, "savefig", lambda *_, **__: None)


@pytest.fixture
def eager_saves(monkeypatch):
    monkeypatch.setattr("sfodkit.engine.checkpointing.SAVE_INTERVAL_SECONDS", 0)


@pytest.fixture(scope="session")
def real_data():
    if not DATASETS:
        pytest.skip("SFODKIT_DATASETS is not set")
    return Path(DATASETS)


@pytest.fixture(scope="session")
def build_once(tmp_path_factory):
    """Return a function that builds a named directory once for all workers, and then returns its path.

    `SFODKIT_TEST_FIXTURES` names a directory that keeps them between test runs.
    """
    base = tmp_path_factory.getbasetemp()
    root = Path(os.environ.get("SFODKIT_TEST_FIXTURES") or (base.parent if IS_WORKER else base))

    def get_directory(name, build):
        directory, marker = root / name, root / f"{name}.complete"
        with FileLock(root / f"{name}.lock"):
            if not marker.exists():
                shutil.rmtree(directory, ignore_errors=True)
                directory.mkdir()
                build(directory)
                marker.touch()
        return directory

    return get_directory


@pytest.fixture(scope="session")
def streets(build_once):
    """Rendered datasets: `clear`, `foggy`, and `planted`, in which only figures in front of walls are people."""

    def write_datasets(root):
        for split, seeds in (("train", range(100)), ("val", range(100, 148))):
            rendered_scenes = [scenes.render(seed) for seed in seeds]
            scenes.write_scenes(root / "clear", split, rendered_scenes)
            scenes.write_scenes(root / "foggy", split, rendered_scenes, beta=0.1)
            scenes.write_scenes(root / "planted", split, [scenes.render(seed, "wall") for seed in seeds])

    return build_once("streets", write_datasets)


@pytest.fixture
def few(streets):
    Path("few").mkdir()
    for file in sorted((streets / "foggy/leftImg8bit/train/rendered").iterdir())[:6]:
        shutil.copy(file, "few")
    return Path("few")


def load_trained_detector(build_once, data):
    def train_detector(output_directory):
        torch.manual_seed(0)
        detector = Adapter.wrap(TinyDetector(2), scenes.CLASSES)
        train(detector, data, steps=300, lr=0.01, out=output_directory, device="cpu")

    adapter = Adapter.load(build_once(f"{data.name}-detector", train_detector) / "weights/trained.pt").copy()
    adapter.training_record = ""  # tests use its training images as target and validation images
    return adapter


@pytest.fixture(scope="session")
def tiny(build_once, streets):
    """The manual's detector, trained in clear weather with people in front of any background."""
    return load_trained_detector(build_once, streets / "clear")


@pytest.fixture(scope="session")
def biased(build_once, streets):
    return load_trained_detector(build_once, streets / "planted")
