import os
import shutil
import socket
import sys
from pathlib import Path
from unittest.mock import patch

import pytest
from manual import read_python_blocks
from runs import QUICK, read_losses

from sfodkit import Callback, SfodkitError, adapt, train
from sfodkit.engine.loggers import select_logged_settings


class EventRecorder(Callback):
    def __init__(self):
        self.events = []

    def __getattribute__(self, name):
        if name.startswith("on_"):
            return lambda progress: self.events.append(f"{name[3:]} {progress.step}")
        return super().__getattribute__(name)


def test_events_occur_in_order(tiny, few):
    adapt(tiny, few, callbacks=[recorder := EventRecorder()], **QUICK)
    assert ", ".join(recorder.events) == (
        "train_start 0, stage_start 0, step_end 1, step_end 2, stage_end 2, "
        "stage_start 2, step_end 3, step_end 4, stage_end 4, train_end 4"
    )


def test_train_end_is_called_after_error(tiny, streets):
    class FailingCallback(Callback):
        def on_step_end(self, progress):
            raise ZeroDivisionError

    with pytest.raises(ZeroDivisionError):
        train(tiny, streets / "clear", steps=3, batch=2, callbacks=[recorder := EventRecorder(), FailingCallback()])
    assert recorder.events[-2:] == ["step_end 1", "train_end 1"]


def test_documented_callback_receives_losses(tiny, few):
    exec(read_python_blocks("docs/running.md")[0], scope := {})
    result = adapt(tiny, few, callbacks=[curve := scope["LossCurve"]()], **QUICK)
    assert curve.losses == [row["loss"] for row in read_losses(result)]


@pytest.mark.slow
def test_tensorboard_receives_losses(tiny, few):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    result = adapt(tiny, few, logger="tensorboard", **QUICK)
    events = EventAccumulator(str(result.folder / "tensorboard")).Reload().Scalars("clean")
    assert [event.value for event in events] == pytest.approx([row["clean"] for row in read_losses(result)])


@pytest.fixture
def tracker_environment():
    """Remove the trackers' environment variables, and restore the environment after the test."""
    with patch.dict(os.environ):
        for name in [name for name in os.environ if name.startswith(("MLFLOW_", "WANDB_"))]:
            del os.environ[name]
        yield


@pytest.mark.slow
def test_mlflow_logs_losses_and_settings_under_any_directory_name(tiny, few, tracker_environment):
    result = adapt(tiny, few, logger="mlflow", out="fog%20set? #1", **QUICK)
    assert {path.name for path in Path().iterdir()} <= {"few", "fog%20set? #1", "cache"}
    assert os.environ["MLFLOW_DISABLE_TELEMETRY"] == "true"
    from mlflow import MlflowClient

    client = MlflowClient(f"sqlite:///{Path(shutil.copy(result.folder / 'mlflow.db', 'copy.db')).resolve()}")
    (run,) = client.search_runs([client.get_experiment_by_name("sfodkit").experiment_id])
    history = client.get_metric_history(run.info.run_id, "loss")
    assert [metric.value for metric in history] == [row["loss"] for row in read_losses(result)]
    assert (run.data.params["method"], run.info.status) == ("focus", "FINISHED")


@pytest.mark.slow
def test_wandb_records_only_losses_and_settings(tiny, few, tracker_environment, monkeypatch):
    class ConsoleWriter(Callback):
        def on_step_end(self, progress):
            print("CONSOLE_MARKER")

    os.environ.update(WANDB_MODE="offline", WANDB_CACHE_DIR=str(Path("wandb-cache").resolve()))
    monkeypatch.setattr(socket, "gethostname", lambda: "HOST_MARKER")
    result = adapt(tiny, few.resolve(), logger="wandb", callbacks=[ConsoleWriter()], **QUICK)
    (record_path,) = result.folder.glob("wandb/offline-run-*/*.wandb")
    records = record_path.read_bytes()
    assert all(repr(row["loss"]).encode() in records for row in read_losses(result))
    assert b'"focus"' in records
    markers = ["CONSOLE_MARKER", "HOST_MARKER", str(Path.cwd()), sys.executable, "requirements.txt", "digest"]
    assert [marker for marker in markers if marker.encode() in records] == []
    assert [path.name for path in record_path.parent.glob("files/*")] == []
    assert os.environ["WANDB_ERROR_REPORTING"] == "false"


@pytest.mark.parametrize(("prior", "expected_prior"), [("boxes", {"prior": "boxes"}), ("client/masks", {})])
def test_trackers_receive_no_paths(prior, expected_prior):
    paths = dict.fromkeys(["weights", "tgt", "data", "val", "weights_config", "assistant", "prior_detector"], "client")
    config = {"command": "adapt", "steps": 4, "prior": prior, "model digest": "ab12", **paths}
    assert select_logged_settings(config) == {"command": "adapt", "steps": 4, **expected_prior}


def test_missing_tracker_is_rejected_before_run(tiny, few, monkeypatch):
    monkeypatch.setattr("sfodkit.engine.loggers.find_spec", lambda name: None)
    with pytest.raises(SfodkitError, match="the extra 'wandb'"):
        adapt(tiny, few, logger="wandb")
    assert not Path("runs").exists()
