"""Source-free adaptation."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Unpack

import torch

from sfodkit.api.adapt_settings import resolve_few_shot_class, resolve_settings_and_method, resolve_source_settings
from sfodkit.api.no_effect import check_unused_options, list_unused_adapt_options, list_unused_size_options
from sfodkit.api.options import AdaptOptions, document_options
from sfodkit.api.results import Result
from sfodkit.api.run import Run, ValidationSet, hold_out_val, open_run
from sfodkit.api.tasks import make_task
from sfodkit.api.train import train
from sfodkit.config import AdaptSettings
from sfodkit.data import Data, Dataset, ImageRef, Images, list_images, open_dataset
from sfodkit.data.io.images import check_some_readable
from sfodkit.data.transforms.pipelines import Pipeline
from sfodkit.engine.batch_size import fit_batch_size
from sfodkit.engine.callbacks import Callback
from sfodkit.engine.loggers import check_installed
from sfodkit.engine.trainer import Trainer
from sfodkit.errors import SfodkitError
from sfodkit.methods import Method, Task
from sfodkit.methods.base import NothingToLearn
from sfodkit.methods.conclusion import conclude_run, keep_source
from sfodkit.report.run import draw_prior_grid
from sfodkit.runs.digests import hash_dataset, hash_files, hash_image_contents, hash_image_metadata, hash_model
from sfodkit.runs.directory import ResumeInfo
from sfodkit.runs.modifications import list_modifications, load_and_configure
from sfodkit.runs.outcome import RunResult
from sfodkit.runs.recipe import find_recipe
from sfodkit.runs.source_models import get_source_weights
from sfodkit.runtime import distributed
from sfodkit.runtime.device import explain_out_of_memory, select_device
from sfodkit.runtime.files import PathLike
from sfodkit.runtime.launcher import launch_distributed
from sfodkit.runtime.logging import log

REPORTED_EXAMPLE_COUNT = 6


@dataclass(frozen=True)
class AdaptData:
    """The opened data of an adaptation run."""

    images: Sequence[ImageRef]
    every_frame: bool
    labelled: Dataset | None
    val: Dataset | None


@document_options(AdaptSettings)
@launch_distributed
@explain_out_of_memory()
def adapt(
    model: Any = None,
    tgt: Images | None = None,
    *,
    src: PathLike | None = None,
    labelled: Data | None = None,
    val: Data | None = None,
    out: PathLike | None = None,
    resume: bool = False,
    datasets: PathLike | None = None,
    recipe: PathLike | None = None,
    callbacks: Sequence[Callback] = (),
    **options: Unpack[AdaptOptions],
) -> Result:
    """Adapt a copy of a detector to unlabelled images, and write a run directory.

    The default method keeps the source model's weights if it cannot show a gain, and `Result.trained` is then False. A
    named method whose result has collapsed raises `CollapseError`.

    Args:
        model: An adapter, a model that `Adapter.wrap` takes, or the path of a checkpoint. It is not modified.
        tgt: A directory, text list, video or dataset, or a list of paths. Only its images are read.
        src: With `tgt` it picks a recipe. Without `model`, a detector is first trained on it, unless one is cached.
        labelled: A dataset of a few labelled target images, to train on beside the others. New classes are added.
        val: A labelled dataset to score on, before and after. It does not affect the weights. Copies of `tgt` images
            are not scored, unless it has no others.
        out: The run directory; by default the first unused one of runs/adapt, runs/adapt2, ...
        resume: Resume the run in `out`, or else the latest in runs/. Paths and settings need not be repeated.
        datasets: The directory in which named datasets are looked up.
        recipe: The name of a built-in recipe, or a YAML file of settings.
        callbacks: Instances of `Callback`, which are called at each step and stage.
    """
    run_recipe, resume_info = find_recipe(recipe, src, tgt), ResumeInfo.find("adapt", out, resume)
    settings, method_class = resolve_settings_and_method(run_recipe, resume_info, options)
    src, tgt, val = run_recipe.source(src), run_recipe.target(tgt), None if val is None else run_recipe.target(val)
    model, tgt, labelled, val, datasets = resume_info.inputs(
        weights=model, tgt=tgt, labelled=labelled, val=val, datasets=datasets
    )
    if tgt is None or (model is None and src is None):
        raise SfodkitError("give the target images with --tgt, and a detector with --weights (or --src to train one)")
    if labelled is not None:
        method_class = resolve_few_shot_class(method_class, settings)
    has_inputs = model is not None, val is not None, labelled is not None
    check_unused_options(options, list_unused_adapt_options(settings, method_class, *has_inputs))
    settings = _validate_settings(settings, method_class)
    device = select_device(settings.device)
    data = _open_data(tgt, labelled, val, datasets, resume_info)
    if model is None and src is not None:
        source_settings = resolve_source_settings(run_recipe, options, settings)
        model = get_source_weights(
            src, source_settings, datasets, bool(settings.src_steps or settings.src_epochs), train
        )
    task, settings = _resolve_task(model, device, data, settings, options)
    method = method_class(task)
    validation = None
    if data.val:
        training_images = [*data.images, *(example.image for example in task.labelled)]
        validation = ValidationSet.select(data.val, settings.scoring, task.source, training_images)

    arch = task.source.facts.arch
    inputs = {"weights": model, "arch": arch, "tgt": tgt, "labelled": labelled, "val": val, "datasets": datasets}
    identity = _compute_identity(method, data)
    with open_run("adapt", resume_info, settings, inputs, identity, task.labeller.store, validation) as run:
        log.info(f"Adapting {arch} to {len(data.images)} images on {device}, into {run.folder}")
        outcome = run.load_or_compute_result(task.source, lambda: _run_method(method, run, callbacks))
        return run.finish(outcome, task.source, task.images, task.modifications)


def _validate_settings(settings: AdaptSettings, method_class: type[Method]) -> AdaptSettings:
    """Validate `settings` before any slow work, and fill in all method constants so that config.yaml records them."""
    method_options = method_class.Config.from_layers(settings.method_options).model_dump(mode="json")
    check_installed(settings.logger)
    if settings.augment:
        Pipeline(settings.augment)
    return settings.model_copy(update={"method_options": method_options})


def _open_data(
    tgt: Images, labelled: Data | None, val: Data | None, datasets: PathLike | None, resume_info: ResumeInfo
) -> AdaptData:
    """List the images of `tgt` and open the datasets. Images of `val` are removed from `labelled`."""
    every_frame = resume_info.config.get("every_frame", False)
    images = list_images(tgt, "train", datasets, every_frame)
    check_some_readable(images)
    val_dataset = None if val is None else open_dataset(val, "val", datasets)
    labelled_dataset = None if labelled is None else open_dataset(labelled, "train", datasets)
    if labelled_dataset and val_dataset:
        labelled_dataset, val_dataset = hold_out_val(labelled_dataset, val_dataset, resume_info)
    return AdaptData(images, every_frame, labelled_dataset, val_dataset)


def _resolve_task(
    model: Any, device: torch.device, data: AdaptData, settings: AdaptSettings, user_options: Mapping[str, Any]
) -> tuple[Task, AdaptSettings]:
    """Load `model` onto `device`, and return the task and `settings` with a batch size that fits the device."""
    original, initial_facts = load_and_configure(model, settings)
    original = original.copy(device)
    check_unused_options(user_options, list_unused_size_options(original.facts.input, settings.short_side))
    settings = fit_batch_size(original, settings)
    task = make_task(original, data.images, settings, data.labelled)
    return replace(task, modifications=list_modifications(initial_facts, task.source.facts)), settings


def _compute_identity(method: Method, data: AdaptData) -> dict[str, Any]:
    """Return the digests of the inputs, which must be equal when the run is resumed."""
    task = method.task
    identity: dict[str, Any] = {
        "model digest": hash_model(task.original),
        "images digest": hash_image_metadata(task.images),
        "images content": distributed.run_on_main_process(lambda: hash_image_contents(data.images)),
        "every_frame": data.every_frame,
        "labels digest": data.labelled and hash_dataset(data.labelled),
        "labelled images content": data.labelled and hash_image_contents(example.image for example in task.labelled),
    }
    if method.priors and method.priors.masks:
        masks = method.priors.masks.files.values()
        identity |= {
            "masks digest": hash_image_metadata(list(map(ImageRef, masks))),
            "masks content": hash_files(masks),
        }
    return identity


def _run_method(method: Method, run: Run, callbacks: Sequence[Callback]) -> RunResult:
    """Train with `method`, write its candidates, and select the result."""
    history: Sequence[Mapping[str, float]] = ()
    try:
        trained, config = method.start(), method.train_config()
        if config.steps:
            trainer = Trainer(trained, method, run.store, config, method.settings)
            trained, history = run.fit(trainer, callbacks), trainer.history
    except NothingToLearn as error:
        return keep_source(method, str(error), error.cause)
    candidates, examples = method.candidates(trained), method.examples()[:REPORTED_EXAMPLE_COUNT]
    labelled_images = [example.image for example in method.task.labelled]
    trained_adapters = [adapter for adapter in (trained, *candidates.values()) if adapter is not method.source]
    run.record_training_images(trained_adapters, method.get_training_images(), labelled_images)
    run.keep_candidates(candidates and {"source": method.source} | candidates)
    target_images = set(map(str, method.task.images))
    read_count = sum(error is None and image in target_images for image, error in run.checkpointer.tried().items())
    sheet = draw_prior_grid(examples, method.source.names)
    figures = {} if sheet is None else {"labels": sheet}
    return replace(conclude_run(method, trained, candidates, read_count), history=history, pictures=figures)
