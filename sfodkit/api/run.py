"""The lifecycle of a `train` or `adapt` run, after its inputs are validated."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

from sfodkit import __version__
from sfodkit.adapter import Adapter
from sfodkit.api.results import Result
from sfodkit.api.val_curve import ValCurveLogger, read_val_curve
from sfodkit.config import TrainerSettings, ValSettings
from sfodkit.data import Dataset, ImageRef
from sfodkit.data.cache import ImageCache
from sfodkit.data.dataset import subsample_evenly
from sfodkit.data.fingerprints import TrainingRecord
from sfodkit.data.holdout import exclude_training_images, match_by_file, split_train_val
from sfodkit.engine.batch_size import get_inference_batch_size
from sfodkit.engine.callbacks import Callback, CsvLogger, ProgressBar
from sfodkit.engine.checkpointing import Checkpointer
from sfodkit.engine.loggers import LOGGERS
from sfodkit.engine.trainer import Trainer
from sfodkit.errors import CollapseError, UnreadableImage
from sfodkit.metrics import Scores
from sfodkit.metrics.evaluation import match_scorable_classes
from sfodkit.metrics.validation import validate
from sfodkit.report.run import draw_detection_grid, draw_heatmap_grid, write_run_page
from sfodkit.report.verdict import build_verdict
from sfodkit.runs.digests import hash_dataset
from sfodkit.runs.directory import RUN_FORMAT, WEIGHTS_NAMES, ResumeInfo, describe_inputs, open_run_directory
from sfodkit.runs.outcome import RunResult
from sfodkit.runs.state import STATE_NAME, read_state
from sfodkit.runtime import distributed
from sfodkit.runtime.files import write_csv, write_json
from sfodkit.runtime.logging import log

REPORT_IMAGE_COUNT = 4
COLLAPSED_NAME = "collapsed.pt"
# Config keys that may change on resume. Inputs are compared by digest, not by path.
MUTABLE_KEYS = {"sfodkit", "weights", "tgt", "data", "labelled", "val", "datasets", "objects", "weights_config"}
MUTABLE_KEYS |= {"device", "workers", "compile", "logger", "protocol", "val_classes", "val_every"}


@dataclass(frozen=True)
class ValidationSet:
    """The samples of `--val` that a run scores."""

    dataset: Dataset
    settings: ValSettings
    seen_count: int  # training images that are scored, because no held-out image has an object to score
    excluded_count: int  # training images that are not scored

    @staticmethod
    def select(val: Dataset, settings: ValSettings, model: Adapter, images: Sequence[ImageRef]) -> "ValidationSet":
        """Exclude copies of `images`, and of the images that earlier runs trained `model` on."""
        names = match_scorable_classes(model.names, val, settings).index_by_dataset_name
        record = TrainingRecord.decode(model.training_record) | TrainingRecord.from_images(images)
        dataset, seen_count = exclude_training_images(val, record, names)
        return ValidationSet(dataset, settings, seen_count, len(val) - len(dataset))


@contextmanager
def open_run(
    command: str,
    resume_info: ResumeInfo,
    settings: TrainerSettings,
    inputs: Mapping[str, Any],
    identity: Mapping[str, Any],
    store: ImageCache,
    val: ValidationSet | None,
) -> Iterator["Run"]:
    """Yield a `Run` with its directory locked. A resumed run must have the same input digests in `identity`."""
    config = {"format": RUN_FORMAT, "sfodkit": __version__, "command": command, **describe_inputs(inputs)}
    config |= {name: value for name, value in settings.model_dump(mode="json").items() if name not in inputs}
    config |= {"processes": distributed.get_world_size(), **identity}
    with open_run_directory(command, resume_info, config, MUTABLE_KEYS) as directory:
        yield Run(directory, config, store, val)


def hold_out_val(dataset: Dataset, val: Dataset | None, resume_info: ResumeInfo) -> tuple[Dataset, Dataset | None]:
    """Keep the images of `val` out of training. A resumed run keeps the training images that it started with."""
    stored_digest = resume_info.config.get("labels digest")
    if val is None or stored_digest == hash_dataset(dataset):
        return dataset, val
    split = split_train_val(dataset, val, match_by_file) if stored_digest else None
    if split is None or stored_digest != hash_dataset(split[0]):
        split = split_train_val(dataset, val)
    if len(split[0]) < len(dataset):
        log.warning(f"--val has copies of training images, so training uses {len(split[0])} of {len(dataset)}")
    return split


class Run:
    """A locked run directory, and the saved state from which the run resumes."""

    def __init__(
        self, directory: Path, config: Mapping[str, Any], store: ImageCache, val: ValidationSet | None
    ) -> None:
        self.folder, self.config, self.store, self.val = directory, config, store, val
        self._saved_state = read_state(directory / STATE_NAME)
        self.checkpointer = Checkpointer(directory / STATE_NAME, store, self._saved_state)

    def fit(self, trainer: Trainer, callbacks: Sequence[Callback]) -> Adapter:
        """Restore `trainer`'s saved state and train. The user's `callbacks` run only on the main process."""
        if "trainer" in self._saved_state:
            trainer.load_state_dict(self._saved_state.pop("trainer"))
        builtin_callbacks: list[Callback] = [ProgressBar("Training"), CsvLogger(self.folder / "results.csv")]
        if logger := self.config["logger"]:
            builtin_callbacks.append(LOGGERS[logger](self.folder, self.config))
        all_rank_callbacks: list[Callback] = [self.checkpointer]
        if self.val and self.config["val_every"]:
            all_rank_callbacks.insert(
                0, ValCurveLogger(self.folder, self.val.dataset, self.val.settings, self.config["val_every"])
            )
        return trainer.fit(
            [*builtin_callbacks, *callbacks, *all_rank_callbacks]
            if distributed.is_main_process()
            else all_rank_callbacks
        )

    def load_or_compute_result(self, template: Adapter, compute: Callable[[], RunResult]) -> RunResult:
        """Return a finished run's saved result, or else call `compute` and save its result over the training state."""
        if "outcome" in self._saved_state:
            return RunResult.restore(self._saved_state["outcome"], template)
        result = compute()
        result = replace(result, details={"seconds": round(self.checkpointer.elapsed_seconds, 1), **result.details})
        self.checkpointer.write({"outcome": result.state_dict()})
        return result

    def record_training_images(
        self, adapters: Collection[Adapter], images: Sequence[ImageRef], labelled: Sequence[ImageRef]
    ) -> None:
        """Add those of `images` and `labelled` that were read to the `training_record` of each of `adapters`."""
        attempted = self.checkpointer.tried()
        loaded_images = [image for image in (*images, *labelled) if str(image) in attempted]
        record = distributed.run_on_main_process(lambda: TrainingRecord.from_images(loaded_images, labelled))
        for adapter in adapters:
            adapter.training_record = (TrainingRecord.decode(adapter.training_record) | record).encode()

    def keep_candidates(self, adapters: Mapping[str, Adapter]) -> None:
        """Save `adapters` in weights/candidates/ if the setting `keep_candidates` is on."""
        for name, adapter in adapters.items() if self.config.get("keep_candidates") else ():
            distributed.run_on_main_process(
                partial(adapter.save, self.folder / "weights" / "candidates" / f"{name}{adapter.suffix}")
            )

    def finish(
        self, outcome: RunResult, source: Adapter | None, images: Sequence[ImageRef], modifications: Sequence[str]
    ) -> Result:
        """Save the weights, then evaluate them and write the report. Raise `CollapseError` if the model collapsed."""
        command = self.config["command"]
        weights_path = self.folder / "weights" / (COLLAPSED_NAME if outcome.collapsed else WEIGHTS_NAMES[command])
        weights_path = weights_path.with_suffix(outcome.adapter.suffix)
        distributed.run_on_main_process(lambda: outcome.adapter.save(weights_path))
        adapters = {"after": outcome.adapter} if source is None else {"before": source, "after": outcome.adapter}
        scores, comparison = self._validate(adapters)
        changed = outcome.changed or bool(modifications)
        skipped = tuple(sorted(filter(None, self.checkpointer.tried().values())))
        results = {
            "format": RUN_FORMAT,
            "command": command,
            "summary": outcome.summary,
            "changed": changed,
            "trained": outcome.changed,
            "modifications": list(modifications),
            "collapsed": outcome.collapsed,
            **{stage: stage_scores.to_dict() for stage, stage_scores in scores.items()},
            **comparison,
            **outcome.details,
            **({"val_curve": curve} if (curve := read_val_curve(self.folder)) else {}),
            "skipped": skipped,
        }

        verdict = build_verdict(results, self.config, weights_path)

        def write_report() -> None:
            sample_images = [
                decoded.pixels
                for decoded in islice(
                    self.store.iter_readable(subsample_evenly(images, 2 * REPORT_IMAGE_COUNT)), REPORT_IMAGE_COUNT
                )
            ]
            models = list(adapters.values()) if outcome.changed else [outcome.adapter]
            figures = dict(outcome.pictures)
            if sample_images:
                figures["detections"] = draw_detection_grid(models, sample_images)
            if sample_images and len(models) > 1:
                figures["maps"] = draw_heatmap_grid(models, sample_images)
            if not (self.folder / "results.csv").exists():
                write_csv(self.folder / "results.csv", outcome.history)
            write_run_page(self.folder / "report.html", verdict, results, self.config, outcome.history, figures)
            write_json(self.folder / "results.json", results)

        distributed.run_on_main_process(write_report)
        if outcome.collapsed:
            raise CollapseError(f"{outcome.summary} The model is saved as {weights_path}, with a report.")
        before, after = scores.get("before"), scores.get("after")
        fields = outcome.adapter, self.folder, weights_path, outcome.summary, before, after, skipped
        verdict_text = " ".join(verdict.lines)
        return Result(
            *fields, changed=changed, trained=outcome.changed, verdict=verdict_text, next_command=verdict.command
        )

    def _validate(self, adapters: Mapping[str, Adapter]) -> tuple[dict[str, Scores], dict[str, Any]]:
        if (val := self.val) is None:
            return {}, {}
        try:
            batch_size = get_inference_batch_size(adapters["after"], val.settings)
            scores, comparison = validate(adapters, val.dataset, val.settings, batch_size)
        except UnreadableImage as error:
            log.warning(f"--val was not evaluated: {error}")
            return {}, {}
        return {
            stage: replace(stage_scores, seen_images=val.seen_count, excluded_images=val.excluded_count)
            for stage, stage_scores in scores.items()
        }, comparison
