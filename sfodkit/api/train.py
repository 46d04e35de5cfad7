"""Supervised training: the adaptation trainer, with ground-truth labels."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Unpack

import torch

from sfodkit.adapter import Adapter
from sfodkit.api.no_effect import check_unused_options, list_unused_size_options, list_unused_train_options
from sfodkit.api.options import TrainOptions, document_options
from sfodkit.api.results import Result
from sfodkit.api.run import Run, ValidationSet, hold_out_val, open_run
from sfodkit.config import DEFAULT_ARCH, TRAIN_STEPS, TrainSettings
from sfodkit.data import Data, Dataset, ImageRef, open_dataset
from sfodkit.data.cache import ImageCache
from sfodkit.data.examples import build_examples, resolve_repeated_names
from sfodkit.data.names import NameNormaliser, find_labels, match_classes, resolve_class_indices
from sfodkit.data.transforms.mosaics import Example
from sfodkit.data.transforms.pipelines import Pipeline
from sfodkit.engine.batch_size import fit_batch_size
from sfodkit.engine.callbacks import Callback
from sfodkit.engine.loggers import check_installed
from sfodkit.engine.side_outputs import build_auxiliary_terms
from sfodkit.engine.stages import FixedLabels
from sfodkit.engine.trainer import TrainConfig, Trainer
from sfodkit.errors import SfodkitError, format_names
from sfodkit.methods.fine_tuning import SourceRegulariser, prune_unlabelled_classes
from sfodkit.runs.digests import hash_dataset, hash_image_contents, hash_model
from sfodkit.runs.directory import ResumeInfo
from sfodkit.runs.modifications import list_modifications, load_and_configure
from sfodkit.runs.outcome import RunResult
from sfodkit.runs.recipe import find_recipe
from sfodkit.runtime import distributed
from sfodkit.runtime.device import explain_out_of_memory, select_device
from sfodkit.runtime.files import PathLike
from sfodkit.runtime.launcher import launch_distributed
from sfodkit.runtime.logging import log

EMA_FRACTION = 0.03  # time constant of the EMA, as a fraction of the run


@dataclass(frozen=True)
class TrainJob:
    """The validated inputs and the schedule of a training run."""

    student: Adapter
    source: Adapter | None  # a copy of `student` before fine-tuning; None for a new model
    examples: list[Example]
    settings: TrainSettings
    precision: str  # `settings.precision`, resolved for `student`
    validation: ValidationSet | None
    config: TrainConfig
    regulariser: SourceRegulariser | None
    modifications: Sequence[str]

    @property
    def images(self) -> list[ImageRef]:
        return [example.image for example in self.examples]

    def __str__(self) -> str:
        arch, names = self.student.facts.arch, format_names(self.student.names)
        return f"{arch} for {self.config.steps} steps on {len(self.examples)} images ({names})"


@document_options(TrainSettings)
@launch_distributed
@explain_out_of_memory()
def train(
    model: Any = None,
    data: Data | None = None,
    *,
    val: Data | None = None,
    out: PathLike | None = None,
    resume: bool = False,
    datasets: PathLike | None = None,
    recipe: PathLike | None = None,
    callbacks: Sequence[Callback] = (),
    **options: Unpack[TrainOptions],
) -> Result:
    """Train on the labels of the train split of `data`, and write a run directory.

    Args:
        model: The detector to fine-tune, which is not modified. The result has only those of its classes that have
            objects in `data`. Without one, a new detector of the setting `arch` gets the dataset's classes.
        data: A labelled dataset, by path or by name.
        val: A labelled dataset to score on, before and after. Its images, and copies of them, are never trained on: if
            `data` has no others, its last fifth is held out.
        out: The run directory; by default the first unused one of runs/train, runs/train2, ...
        resume: Resume the run in `out`, or else the latest in runs/. Paths and settings need not be repeated.
        datasets: The directory in which named datasets are looked up.
        recipe: The name of a built-in recipe, or a YAML file of settings.
        callbacks: Instances of `Callback`, which are called at each step and stage.
    """
    run_recipe, resume_info = find_recipe(recipe), ResumeInfo.find("train", out, resume)
    settings = TrainSettings.from_layers(resume_info.settings(TrainSettings), run_recipe.settings("train"), options)
    model, data, val, datasets = resume_info.inputs(
        weights=model, data=run_recipe.source(data), val=val, datasets=datasets
    )
    if data is None:
        raise SfodkitError("give a labelled dataset with --data")
    if model is None and settings.names:
        raise SfodkitError("a new model takes its class names from the dataset; choose among them with --classes")
    check_unused_options(options, list_unused_train_options(model is not None, val is not None))
    check_installed(settings.logger)
    if settings.augment:
        Pipeline(settings.augment)  # validate it before any slow work
    device = select_device(settings.device)
    dataset = open_dataset(data, "train", datasets)
    val_dataset = None if val is None else open_dataset(val, "val", datasets)
    dataset, val_dataset = hold_out_val(dataset, val_dataset, resume_info)
    job = _resolve_job(model, device, dataset, val_dataset, settings, options, resume_info)

    student, images = job.student, job.images
    inputs = {"weights": model, "arch": student.facts.arch, "data": data, "val": val, "datasets": datasets}
    identity = {"model digest": hash_model(student), "labels digest": hash_dataset(dataset)}
    identity["images content"] = distributed.run_on_main_process(lambda: hash_image_contents(images))
    store = ImageCache(student.facts.input)
    with open_run("train", resume_info, job.settings, inputs, identity, store, job.validation) as run:
        log.info(f"Training {job} on {device}, into {run.folder}")
        outcome = run.load_or_compute_result(student, lambda: _run_job(job, run, callbacks))
        return run.finish(outcome, job.source, images, job.modifications)


def _resolve_job(
    model: Any,
    device: torch.device,
    dataset: Dataset,
    val_dataset: Dataset | None,
    settings: TrainSettings,
    user_options: Mapping[str, Any],
    resume_info: ResumeInfo,
) -> TrainJob:
    """Load `model`, or create one if it is None, and derive its examples and schedule from `dataset`."""
    if model is not None:
        student, initial_facts = load_and_configure(model, settings)
    else:
        student = _create_model(dataset, settings)
        if settings.classes:  # indices refer to the dataset, and would from here on be read as the new model's
            settings = settings.model_copy(
                update={"classes": tuple(resolve_class_indices(settings.classes, dataset.names))}
            )
        initial_facts = student.configure(short_side=settings.short_side).facts
    student = student.copy(device)
    check_unused_options(user_options, list_unused_size_options(student.facts.input, settings.short_side))
    settings = val_settings = fit_batch_size(student, settings)
    names = resolve_repeated_names(student.names, dataset.names)
    examples = build_examples(dataset, match_classes(names, dataset.names, settings.class_map, settings.classes))
    # A run of 0.3.0 kept all classes, and resumes with them.
    if model is not None and resume_info.config.get("model digest") != hash_model(student):
        student, examples = prune_unlabelled_classes(student, examples)
    if student.names != initial_facts.names:  # `classes` may refer to pruned classes, and has already been applied
        val_settings = settings.model_copy(update={"classes": None})
    source = None if model is None else student.copy()
    images = [example.image for example in examples]
    needs_regulariser = 2 * len(student.names) <= len(initial_facts.names) and not settings.lr
    lr = settings.lr or (student.facts.training_rate if model is None else student.facts.learning_rate)
    steps = settings.get_total_steps(len(examples), TRAIN_STEPS, distributed.get_world_size())
    return TrainJob(
        student=student,
        source=source,
        examples=examples,
        settings=settings,
        precision=student.resolve_precision(settings.precision),
        validation=ValidationSet.select(val_dataset, val_settings, student, images) if val_dataset else None,
        config=TrainConfig(steps, lr, EMA_FRACTION, build_auxiliary_terms(student)),
        regulariser=SourceRegulariser(source, images) if source is not None and needs_regulariser else None,
        modifications=list_modifications(initial_facts, student.facts),
    )


def _create_model(dataset: Dataset, settings: TrainSettings) -> Adapter:
    """Create a seeded detector of `settings.arch` for the selected classes of `dataset`."""
    mapped_names = NameNormaliser(dataset.names).apply_class_map(dataset.names, settings.class_map)
    classes = settings.classes and resolve_class_indices(settings.classes, dataset.names)
    names = list(dict.fromkeys(mapped_names.values()))
    if not names:
        raise SfodkitError(f"the {dataset.split} split of {dataset.path} has no objects to train on")
    names = [names[label] for label in find_labels(classes, names)]
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(settings.seed)
        return Adapter.create(settings.arch or DEFAULT_ARCH, names, settings.imgsz, settings.pretrained)


def _run_job(job: TrainJob, run: Run, callbacks: Sequence[Callback]) -> RunResult:
    config = job.regulariser.constrain_training(job.config, run.store) if job.regulariser else job.config
    settings = job.settings.model_copy(update={"precision": job.precision})
    trainer = Trainer(job.student, FixedLabels(job.examples), run.store, config, settings)
    trained = run.fit(trainer, callbacks)
    if job.regulariser:
        job.regulariser.average_with_source(trained)
    run.record_training_images([trained], (), job.images)
    return RunResult(trained, f"Trained {job}.", trainer.history)
