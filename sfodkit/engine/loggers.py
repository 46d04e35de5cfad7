"""Callbacks that send each step's losses to an experiment tracker."""

import os
from abc import ABC, abstractmethod
from collections.abc import Mapping
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any, get_args, get_type_hints

from sfodkit.config import PRIORS, AdaptSettings, PathString
from sfodkit.engine.callbacks import Callback, Progress
from sfodkit.errors import SfodkitError

PROJECT = "sfodkit"
RUN_METADATA_KEYS = ("sfodkit", "command", "processes")
# By default W&B also uploads console output, the command line, host name, git state, packages and system metrics.
WANDB_PRIVACY_SETTINGS = {
    "console": "off",
    "host": "",
    "docker": "",
    "disable_code": True,
    "disable_git": True,
    "disable_job_creation": True,
    "label_disable": True,
    "sagemaker_disable": True,
    "save_code": False,
    "x_disable_machine_info": True,
    "x_disable_meta": True,
    "x_disable_stats": True,
    "x_save_requirements": False,
}


def select_logged_settings(config: Mapping[str, Any]) -> dict[str, Any]:
    """Return the entries of a run's `config` that a tracker may receive: no inputs, digests or paths."""
    hints = get_type_hints(AdaptSettings, include_extras=True)
    keys = {name for name in AdaptSettings.model_fields if PathString not in (hints[name], *get_args(hints[name]))}
    if config.get("prior") in PRIORS:  # any other value is a directory
        keys.add("prior")
    return {name: value for name, value in config.items() if name in keys or name in RUN_METADATA_KEYS}


class Logger(Callback, ABC):
    """Base class of tracker callbacks. Files go to `run_directory` unless the tracker's environment overrides it."""

    def __init__(self, run_directory: Path, config: Mapping[str, Any]) -> None:
        self.run_directory, self.config = run_directory.resolve(), select_logged_settings(config)

    def on_step_end(self, progress: Progress) -> None:
        self.log_metrics({name: value for name, value in progress.losses.items() if name != "step"}, progress.step)

    @abstractmethod
    def log_metrics(self, values: dict[str, float], step: int) -> None: ...


class TensorBoardLogger(Logger):
    def on_train_start(self, progress: Progress) -> None:
        writer_class = import_module("torch.utils.tensorboard").SummaryWriter
        self._writer = writer_class(self.run_directory / "tensorboard", purge_step=progress.step + 1)

    def log_metrics(self, values: dict[str, float], step: int) -> None:
        for name, value in values.items():
            self._writer.add_scalar(name, value, step)

    def on_train_end(self, progress: Progress) -> None:
        self._writer.close()


class MLflowLogger(Logger):
    def on_train_start(self, progress: Progress) -> None:
        os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
        self._mlflow = import_module("mlflow")
        tracking_uri = artifact_uri = None
        if not self._mlflow.is_tracking_uri_set():
            database_url = import_module("sqlalchemy").URL.create(
                "sqlite", database=str(self.run_directory / "mlflow.db")
            )
            tracking_uri, artifact_uri = database_url.render_as_string(), (self.run_directory / "mlruns").as_uri()
        self._client = self._mlflow.MlflowClient(tracking_uri)
        name = os.environ.get("MLFLOW_EXPERIMENT_NAME", PROJECT)
        experiment = self._client.get_experiment_by_name(name)
        experiment_id = experiment.experiment_id if experiment else self._client.create_experiment(name, artifact_uri)
        self._run = self._client.create_run(experiment_id, run_name=self.run_directory.name).info.run_id
        parameters = [self._mlflow.entities.Param(key, str(value)) for key, value in self.config.items()]
        self._client.log_batch(self._run, params=parameters)

    def log_metrics(self, values: dict[str, float], step: int) -> None:
        timestamp = self._mlflow.utils.time.get_current_time_millis()
        metrics = [self._mlflow.entities.Metric(name, value, timestamp, step) for name, value in values.items()]
        self._client.log_batch(self._run, metrics)

    def on_train_end(self, progress: Progress) -> None:
        self._client.set_terminated(self._run, "FINISHED" if progress.step == progress.steps else "KILLED")


class WandbLogger(Logger):
    def on_train_start(self, progress: Progress) -> None:
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        os.environ.setdefault("WANDB_DOCKER", "")  # if it is unset, wandb queries the Kubernetes API for the image name
        wandb, project = import_module("wandb"), os.environ.get("WANDB_PROJECT", PROJECT)
        try:
            self._run = wandb.init(
                project=project,
                name=self.run_directory.name,
                dir=self.run_directory,
                config=self.config,
                settings=wandb.Settings(**WANDB_PRIVACY_SETTINGS),
            )
        except wandb.Error as error:
            raise SfodkitError(f"wandb could not start a run: {error}") from error

    def log_metrics(self, values: dict[str, float], step: int) -> None:
        self._run.log(values, step=step)

    def on_train_end(self, progress: Progress) -> None:
        self._run.finish()


LOGGERS: dict[str, type[Logger]] = {"tensorboard": TensorBoardLogger, "mlflow": MLflowLogger, "wandb": WandbLogger}


def check_installed(logger: str | None) -> None:
    """Raise `SfodkitError` if the package of the tracker `logger` is not installed."""
    if logger and not find_spec(logger):
        raise SfodkitError(f"--logger {logger} needs the {logger} package, which the extra '{logger}' installs")
