"""Every command on mock GPUs, and on a real GPU if one is available."""

from pathlib import Path

import families
import pytest
import torch
from families import assert_same_detections, render_street
from matplotlib.figure import Figure
from mock_gpu import MockGpu
from runs import Crash, crash_at_step, read_results

from sfodkit import Adapter, Callback, adapt, evaluate, label, open_dataset, predict, probe, train, write_priors
from sfodkit.config import TrainSettings
from sfodkit.data import scenes
from sfodkit.engine.batch_size import fit_batch_size, get_inference_batch_size

ACCELERATOR = torch.accelerator.current_accelerator(check_available=True)
REAL_DEVICE = pytest.param("real", marks=pytest.mark.skipif(not ACCELERATOR, reason="no GPU"))
SMALL_AUTO_OPTIONS = {
    "replay_pictures": 2,
    "synthesis_steps": 1,
    "replay_side": 64,
    "trial_images": 2,
    "max_views": 2,
    "zooms": (0.7, 1.0),
}


def install_mock_gpu(kind, patch):
    gpu = MockGpu(kind)
    gpu.install(patch)
    return gpu


@pytest.fixture(params=["cuda", "mps", REAL_DEVICE])
def device(request, monkeypatch):
    if request.param == "real":
        yield ACCELERATOR.type
    else:
        with install_mock_gpu(request.param, monkeypatch):
            yield request.param


@pytest.fixture
def data():
    for split in ("train", "val"):
        scenes.write_scenes(Path("data"), split, [scenes.render(seed) for seed in range(2)])
    return "data"


def test_mock_gpu_raises_device_errors(monkeypatch):
    with install_mock_gpu("mps", monkeypatch):
        on_device = torch.ones(2, device="mps")
        for operation in (
            lambda: on_device + torch.ones(2),
            on_device.double,
            on_device.numpy,
            lambda: torch.ones(2)[on_device > 0],
        ):
            with pytest.raises((RuntimeError, TypeError), match=r"mps|MPS"):
                operation()
        assert (on_device * 2)[:1].device.type == "mps"
        assert on_device.cpu().numpy().tolist() == [1, 1]


def run_inference_commands(model, streets, device, output_directory):
    """Return the mAP50 of `evaluate`, the detections of `predict` and the overview row of `probe`."""
    dataset = open_dataset(streets / "clear").subsample_evenly(12)
    predictions = predict(model, scenes.render(1).pixels, device=device, conf=0.001, out=output_directory / "predict")
    report = probe(model, dataset, images=2, trials=2, cam_conf=0.3, device=device, out=output_directory / "probe")
    return {
        "map50": evaluate(model, dataset, device=device).map50,
        "detections": next(iter(predictions.detections.values())),
        "overview": report.results["overview"][0],
    }


@pytest.fixture(scope="module")
def cpu_results(tiny, streets, tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SFODKIT_CACHE", str(tmp_path_factory.mktemp("cache")))
        patch.setattr(Figure, "savefig", lambda *_, **__: None)
        return run_inference_commands(tiny, streets, "cpu", tmp_path_factory.mktemp("cpu"))


@pytest.mark.slow
def test_commands_match_cpu_results(cpu_results, device, tiny, streets, few, tmp_path):
    actual, expected = run_inference_commands(tiny, streets, device, tmp_path), cpu_results
    assert actual["map50"] == pytest.approx(expected["map50"], abs=0.005)
    assert_same_detections(actual["detections"], expected["detections"], count=3, pixels=0.5, score=0.01)
    assert actual["overview"] == pytest.approx(expected["overview"], abs=0.02)
    assert len(label(tiny, few, pick=2, device=device).boxes) == 2
    assert len(list(write_priors(tiny, few, prior="source-map", device=device).glob("masks/*"))) == 6
    labelled = open_dataset(streets / "foggy").subsample_evenly(6)
    result = adapt(tiny, few, labelled=labelled, steps=2, batch=2, device=device, method_options=SMALL_AUTO_OPTIONS)
    assert read_results(result)["labelled"]["images"] == 6


@pytest.mark.slow
def test_adaptation_improves_map50(device, tiny, streets):
    target, val = (
        open_dataset(streets / "foggy", split).subsample_evenly(count) for split, count in (("train", 32), ("val", 24))
    )
    method_options = SMALL_AUTO_OPTIONS | {"trial_images": 4, "max_views": 3, "replay_batch": 1, "zooms": (1.0, 1.4)}
    result = adapt(tiny, target, val=val, steps=24, rounds=2, batch=4, device=device, method_options=method_options)
    assert result.after.map50 > result.before.map50 + 0.1


def test_gpu_run_resumes_on_cpu(device, tiny, data, eager_saves):
    with pytest.MonkeyPatch.context() as patch, pytest.raises(Crash):
        crash_at_step(patch, 2)
        train(tiny, data, steps=4, batch=2, out="run", device=device)
    assert "for 4 steps" in train(tiny, data, out="run", resume=True, device="cpu").summary


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "method"),
    [("yolo11n", "auto"), ("yolo26n", "focus"), ("frcnn-r18", "irg"), ("frcnn-r18", "auto"), ("effdet-d0", "pets")],
)
@pytest.mark.parametrize("device", ["mps", REAL_DEVICE], indirect=True)  # MPS's restrictions include CUDA's
def test_each_family_adapts_and_saves_cpu_checkpoint(family, method, device, data):
    options = {"method": method, "method_options": SMALL_AUTO_OPTIONS if method == "auto" else None, "select": False}
    source = families.build(family).configure(imgsz=128)
    families.build.cache_clear()
    result = adapt(source, data, threshold=0.01, steps=2, rounds=1, batch=2, device=device, **options)
    saved = Adapter.load(result.weights)
    assert result.adapter.device.type == device
    assert any(not torch.equal(adapted, original) for adapted, original in zip(saved.parameters(), source.parameters()))


def test_batch_prediction_synchronises_twice(monkeypatch):
    with install_mock_gpu("cuda", monkeypatch) as gpu:
        adapter = families.build("yolo11n").for_inference(gpu.device)
        gpu.synchronisations.clear()
        detections = adapter.predict([render_street(seed)[: 40 + 6 * seed] for seed in range(8)], 0.02)
    assert gpu.synchronisations.total() == 2, gpu.synchronisations
    assert all(map(len, detections))


class StepRecorder(Callback):
    """Records the host synchronisations and the number of distinct operator shapes at each step."""

    def __init__(self, gpu):
        self.gpu, self.synchronisations, self.shapes = gpu, [], []

    def on_stage_start(self, progress):
        self.gpu.synchronisations.clear()

    def on_step_end(self, progress):
        self.synchronisations.append(self.gpu.synchronisations.copy())
        self.shapes.append(len(self.gpu.shapes))
        self.gpu.synchronisations.clear()


@pytest.mark.slow
@pytest.mark.parametrize("method", ["auto", "focus"])
def test_training_step_synchronises_at_most_twice(method, data, monkeypatch):
    options = {"method_options": SMALL_AUTO_OPTIONS if method == "auto" else None, "threshold": 0.01, "select": False}
    with install_mock_gpu("cuda", monkeypatch) as gpu:
        recorder = StepRecorder(gpu)
        adapt(
            families.build("yolo11n"), data, method=method, steps=2, rounds=1, batch=2, callbacks=[recorder], **options
        )
    assert 1 <= recorder.synchronisations[-1].total() <= 2, recorder.synchronisations


def test_mps_training_has_static_shapes(streets, monkeypatch):
    with install_mock_gpu("mps", monkeypatch) as gpu:
        recorder = StepRecorder(gpu)
        train(families.build("yolo11n"), streets / "clear", steps=4, batch=2, callbacks=[recorder])
    assert recorder.shapes[1] == recorder.shapes[-1] > 0


def test_batch_size_follows_memory_unless_specified(monkeypatch):
    with install_mock_gpu("cuda", monkeypatch) as gpu:
        adapter, default = families.build("yolo11n").copy(gpu.device).configure(imgsz=640), TrainSettings()
        assert get_inference_batch_size(adapter, default) == 32
        assert fit_batch_size(adapter, default) == default
        gpu.memory = 256 << 20
        split = fit_batch_size(adapter, default)
        assert get_inference_batch_size(adapter, default) == 2
        assert split.batch < 8 == split.batch * split.accumulate
        assert fit_batch_size(adapter, TrainSettings(batch=8)).batch == 8
