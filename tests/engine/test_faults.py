import errno
import os
import signal
import subprocess
import sys
from itertools import chain, repeat
from pathlib import Path

import families
import layouts
import numpy as np
import pytest
import torch
from click.testing import CliRunner
from manual import ROOT
from runs import FAST_AUTO_OPTIONS, QUICK, Crash, crash_at_step, have_equal_weights, read_results
from torch.nn.utils import get_total_norm
from torch.optim.optimizer import register_optimizer_step_pre_hook

from sfodkit import Adapter, SfodkitError, adapt, train
from sfodkit.cli import commands
from sfodkit.data import list_images
from sfodkit.engine.objective import Objective
from sfodkit.engine.trainer import MAX_GRADIENT_NORM, Trainer
from sfodkit.runtime.files import TEMPORARY_PREFIX
from sfodkit.runtime.precision import resolve_dtype

# Runs the command line and signals itself: SIGKILL before a file's atomic rename, or SIGTERM during a step.
SIGNAL_SCRIPT = """
import os, pathlib, sys
import manual
from sfodkit.cli import main
from sfodkit.engine import checkpointing, trainer

injection_points = {"KILL": (9, pathlib.Path, "replace"), "TERM": (15, trainer.Trainer, "_backward")}
signal_number, owner, name = injection_points[sys.argv.pop(1)]
checkpointing.SAVE_INTERVAL_SECONDS = 0 if signal_number == 9 else 1000
original, calls = getattr(owner, name), []

def send_signal(*arguments):
    calls.append(1)
    if len(calls) == 4:
        os.kill(os.getpid(), signal_number)
    return original(*arguments)

setattr(owner, name, send_signal)
main()
"""


@pytest.mark.parametrize("method", ["auto", "pets", "irg"])
@pytest.mark.slow
def test_repeatedly_crashed_run_matches_uninterrupted_run(tiny, streets, eager_saves, method):
    model, images = tiny, list_images(streets / "foggy")[:24]
    options = QUICK | {"method": method, "steps": 6, "rounds": 3, "bn": "adapt", "threshold": 0.2}
    if method == "auto":
        options |= {"select": True, "method_options": FAST_AUTO_OPTIONS}
    if method == "irg":  # uses torch's random generator, and trains a graph network with the student
        model, images, options = families.build("own-rcnn"), images[:3], options | {"threshold": 0.05}
    expected = adapt(model, images, **options)
    for step in (0, 1, 2, 5):  # before any checkpoint, in the first stage, between stages, in the last stage
        with pytest.MonkeyPatch.context() as patch, pytest.raises(Crash):
            crash_at_step(patch, step)
            adapt(model, images, out="crashed", resume=True, **options)
    actual = adapt(model, images, out="crashed", resume=True)
    assert have_equal_weights(actual.adapter, expected.adapter)
    assert read_results(actual) | {"seconds": 0} == read_results(expected) | {"seconds": 0}
    assert len((expected.folder / "results.csv").read_text().splitlines()) == 7
    assert Path("crashed/results.csv").read_text() == (expected.folder / "results.csv").read_text()


@pytest.mark.parametrize(("name", "expected_step"), [("KILL", 2), ("TERM", 4)])
@pytest.mark.slow
def test_signalled_process_resumes_from_command_line(tiny, name, expected_step):
    tiny.save("w.pt")
    layouts.kitti(Path("kitti"))
    command_line = ["train", "--weights", "w.pt", "--data", "kitti", "--steps", "6", "--batch", "2", "--imgsz", "64"]
    python_path = os.pathsep.join([str(ROOT / "tests"), *os.environ.get("PYTHONPATH", "").split(os.pathsep)])
    environment = {"OMP_NUM_THREADS": str(torch.get_num_threads()), "PYTHONPATH": python_path}
    completed = subprocess.run(
        [sys.executable, "-c", SIGNAL_SCRIPT, name, *command_line], capture_output=True, env=os.environ | environment
    )
    assert completed.returncode == -getattr(signal, f"SIG{name}"), completed.stderr
    assert torch.load("runs/train/resume.pt")["trainer"]["step"] == expected_step
    for arguments in (["train", "--resume"], command_line):
        assert CliRunner().invoke(commands, arguments, catch_exceptions=False).exit_code == 0
    assert have_equal_weights(
        *(Adapter.load(f"runs/{run_name}/weights/trained.pt") for run_name in ("train", "train2"))
    )
    assert not list(Path("runs").rglob(f"{TEMPORARY_PREFIX}*"))


def test_sigint_saves_state_and_restores_handler(tiny, few, monkeypatch, request):
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores the signal
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, inherited))
    original, before = Trainer._backward, signal.getsignal(signal.SIGINT)
    monkeypatch.setattr(Trainer, "_backward", lambda *args: signal.raise_signal(signal.SIGINT) or original(*args))
    with pytest.raises(KeyboardInterrupt):
        adapt(tiny, few, **QUICK)
    assert torch.load("runs/adapt/resume.pt")["trainer"]["step"] == 1
    assert signal.getsignal(signal.SIGINT) is before


def test_full_disk_keeps_last_checkpoint(tiny, few, eager_saves):
    original, writes = Path.write_bytes, []

    def write_bytes(path, content):
        writes.append(path)
        if len(writes) == 2:
            original(path, content[:100])
            raise OSError(errno.ENOSPC, "No space left on device")
        return original(path, content)

    with pytest.MonkeyPatch.context() as patch, pytest.raises(OSError, match="No space"):
        patch.setattr(Path, "write_bytes", write_bytes)
        adapt(tiny, few, **QUICK)
    assert torch.load("runs/adapt/resume.pt")["trainer"]["step"] == 1
    assert have_equal_weights(adapt(tiny, resume=True).adapter, adapt(tiny, few, **QUICK).adapter)


@pytest.mark.slow
def test_finished_run_resumes_to_same_result(tiny, few, streets, monkeypatch):
    expected = adapt(tiny, few, **QUICK)
    crash_at_step(monkeypatch, 0)
    actual = adapt(tiny, resume=True, val=streets / "foggy")
    assert (actual.folder, actual.summary, actual.after.images) == (expected.folder, expected.summary, 48)
    assert have_equal_weights(actual.adapter, expected.adapter)
    (expected.folder / "resume.pt").unlink()
    with pytest.raises(SfodkitError, match="has finished"):
        adapt(tiny, resume=True)


def test_resume_rejects_changed_settings_or_data(tiny, few):
    adapt(tiny, few, **QUICK)
    modified = tiny.copy()
    modified.model.head.bias.data[0] += 0.01
    with pytest.raises(SfodkitError, match="steps was 4 and is 5"):
        adapt(tiny, resume=True, steps=5)
    with pytest.raises(SfodkitError, match="model digest was"):
        adapt(modified, resume=True)
    with pytest.raises(SfodkitError, match="contains no resumable train run"):
        train(tiny, few, out="runs/adapt", resume=True)
    Path("runs/adapt/resume.pt").write_bytes(b"PK")
    with pytest.raises(SfodkitError, match="is corrupt"):
        adapt(tiny, resume=True)
    layouts.image(few / "new.png")
    with pytest.raises(SfodkitError, match="images digest was"):
        adapt(tiny, resume=True)


def test_resume_rejects_edited_masks(tiny, few):
    for image in few.iterdir():
        layouts.write(f"masks/{image.name}", np.zeros((64, 128), np.uint8))
    adapt(tiny, few, prior="masks", **QUICK)
    layouts.write(f"masks/{image.name}", np.eye(64, 128, dtype=np.uint8))
    with pytest.raises(SfodkitError, match="masks digest was"):
        adapt(tiny, resume=True)


def test_resume_requires_python_object_inputs_again(tiny, few):
    adapt(tiny, list(few.iterdir()), **QUICK)
    with pytest.raises(SfodkitError, match="'tgt' was a Python object"):
        adapt(tiny, resume=True)


def test_resumed_run_accumulates_elapsed_time(tiny, few, eager_saves):
    with pytest.MonkeyPatch.context() as patch, pytest.raises(Crash):
        crash_at_step(patch, 1)
        adapt(tiny, few, **QUICK)
    state = torch.load("runs/adapt/resume.pt")
    assert state.pop("seconds") > 0
    torch.save(state | {"seconds": 5000.0}, "runs/adapt/resume.pt")
    assert read_results(adapt(tiny, resume=True))["seconds"] >= 5000


def test_gradients_are_clipped(tiny, few, monkeypatch):
    original, norms = Objective.forward, []
    monkeypatch.setattr(Objective, "forward", lambda *args: {"class": original(*args)["class"] * 1e6})

    def record_norm(optimiser, *_):
        norms.append(
            get_total_norm([parameter.grad for group in optimiser.param_groups for parameter in group["params"]])
        )

    with register_optimizer_step_pre_hook(record_norm):
        adapt(tiny, few, **QUICK)
    assert norms == pytest.approx([MAX_GRADIENT_NORM] * 4, rel=1e-3)


def test_diverged_run_raises_and_keeps_finite_checkpoint(tiny, few, eager_saves, monkeypatch):
    factors, original = chain([1, 1], repeat(torch.nan)), Objective.forward
    monkeypatch.setattr(Objective, "forward", lambda *args: {"class": original(*args)["class"] * next(factors)})
    with pytest.raises(SfodkitError, match="not finite at step 12; lower --lr"):
        adapt(tiny, few, **QUICK | {"steps": 40})
    state = torch.load("runs/adapt/resume.pt")["trainer"]
    assert len(state["history"]) == 2
    assert all(value.isfinite().all() for part in ("objective", "teacher") for value in state[part].values())


def test_locked_directory_is_rejected(tiny, few, monkeypatch):
    def start_second_run(*_):
        adapt(tiny, resume=True)

    monkeypatch.setattr(Trainer, "prepare", start_second_run)
    with pytest.raises(SfodkitError, match="another run is using"):
        adapt(tiny, few, **QUICK)


def test_input_weights_are_never_overwritten(tiny, few):
    tiny.save("w.pt")
    first = adapt("w.pt", few, method="adabn", select=False)
    before = first.weights.read_bytes()
    for resume in (False, True):
        with pytest.raises(SfodkitError, match=r"already exists|model digest"):
            adapt(first.weights, few, method="adabn", out=first.folder, resume=resume)
    assert first.weights.read_bytes() == before


def test_out_of_memory_error_names_batch_option(tiny, few, monkeypatch):
    monkeypatch.setattr(Trainer, "_backward", lambda *_: torch.empty(1 << 60, dtype=torch.uint8))
    with pytest.raises(SfodkitError, match="out of memory; lower --batch"):
        adapt(tiny, few, **QUICK)


@pytest.mark.parametrize(
    ("device", "native", "expected"),
    [
        ("cpu", True, "bfloat16"),
        ("cpu", False, "float32"),
        ("cuda", True, "bfloat16"),
        ("cuda", False, "float16"),
        ("mps", True, "float32"),
    ],
)
def test_auto_precision_resolves_per_device(monkeypatch, device, native, expected):
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda including_emulation: native or including_emulation)
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_bf16": native})
    assert resolve_dtype(torch.device(device), "auto") == getattr(torch, expected)
