"""Time a training step against its forward and backward passes, with CLEAN and PAERL, and in a plain fp32 loop.

All variants use the same batch shape. They are interleaved in random order, so that machine load and cold caches
affect them equally.
"""

import random
import time
from collections.abc import Callable
from functools import partial
from itertools import cycle, islice
from statistics import median

import click
import torch
from tabulate import tabulate
from torch.multiprocessing.reductions import StorageWeakRef
from torchvision.models.detection import FasterRCNN

from sfodkit import Adapter
from sfodkit.cli import tune_process
from sfodkit.config import AdaptSettings
from sfodkit.data import list_images
from sfodkit.data.cache import ImageCache
from sfodkit.data.dataset import subsample_evenly
from sfodkit.data.transforms.mosaics import Example, TrainingBatch
from sfodkit.engine.objective import LossTerm, compute_clean_term, compute_paerl_term
from sfodkit.engine.stages import FixedLabels
from sfodkit.engine.trainer import TrainConfig, Trainer
from sfodkit.inputs import Batch
from sfodkit.priors import build_box_prior
from sfodkit.runtime.device import select_device
from sfodkit.runtime.precision import autocast
from sfodkit.structures import Boxes

WARMUP_STEPS = 3


@click.command(help=__doc__)
@click.argument("weights")
@click.argument("images")
@click.option("--steps", default=20, show_default=True)
@click.option("--device", default="auto", show_default=True)
@click.option("--compile", "compiled", is_flag=True, help="Also time the step with torch.compile.")
def main(weights: str, images: str, steps: int, device: str, compiled: bool) -> None:
    tune_process()
    source = Adapter.load(weights).copy(select_device(device))
    image_cache, examples = ImageCache(source.facts.input), []
    for image in subsample_evenly(list_images(images), 32):
        detections = source.predict([image.read()], 0.3)[0]
        boxes = Boxes(detections.xyxy, detections.labels, detections.scores)
        examples.append(Example(image, boxes, build_box_prior(boxes, image.size())))
    total_steps = steps + WARMUP_STEPS

    def build_trainer(terms: dict[str, LossTerm], **settings: bool) -> Trainer:
        trainer = Trainer(
            source.copy(),
            FixedLabels(examples),
            image_cache,
            TrainConfig(total_steps, 1e-5, 0.1, terms),
            AdaptSettings(**settings),
        )
        trainer.prepare()
        return trainer

    loss_weights = AdaptSettings().loss_weights
    focus_terms = {
        term.__name__: partial(term, weights=loss_weights) for term in (compute_paerl_term, compute_clean_term)
    }
    trainers = {"full step": build_trainer({}), "with CLEAN and PAERL": build_trainer(focus_terms)}
    if compiled:
        trainers["compiled"] = build_trainer({}, compile=True)
    prepared_batches = [
        batch.to(source.device) for batch in trainers["full step"].iterate_batches(examples, total_steps)
    ]
    step_functions = {
        "bare forward and backward": make_bare_step(source, prepared_batches),
        **{name: make_full_step(trainer, examples) for name, trainer in trainers.items()},
    }
    if isinstance(source.model, FasterRCNN):
        step_functions["plain torchvision, fp32"] = make_torchvision_step(weights, source.device, prepared_batches)
    seconds: dict[str, list[float]] = {name: [] for name in step_functions}
    rng = random.Random(0)
    for _ in range(total_steps):
        for name, step_function in rng.sample(list(step_functions.items()), len(step_functions)):
            start_time = time.perf_counter()
            step_function()
            if source.device.type != "cpu":
                torch.accelerator.synchronize()
            seconds[name].append(time.perf_counter() - start_time)
    median_seconds = {name: median(times[WARMUP_STEPS:]) for name, times in seconds.items()}
    rows = [
        (
            name,
            1000 * value,
            value / median_seconds["bare forward and backward"],
            seconds[name][0],
            measure_saved_megabytes(trainers.get(name), prepared_batches[0]),
        )
        for name, value in median_seconds.items()
    ]
    batch_shape = tuple(prepared_batches[0].pixels.shape)
    click.echo(f"{source.facts.arch}, {batch_shape}, {source.device}, {torch.get_num_threads()} threads")
    click.echo(tabulate(rows, ["", "ms", "times bare", "first step, s", "MB saved for backward"], floatfmt=".2f"))


def make_bare_step(source: Adapter, prepared_batches: list[TrainingBatch]) -> Callable[[], None]:
    student = source.copy().train()
    batches = cycle([(Batch.from_uint8(batch.pixels), batch.targets) for batch in prepared_batches])

    def step() -> None:
        with autocast(student.device, "auto"):
            result = student(*next(batches))
        torch.stack(list(result.losses.values())).sum().backward()
        student.zero_grad()

    return step


def make_full_step(trainer: Trainer, examples: list[Example]) -> Callable[[], object]:
    """Return a step function that includes batch preparation, the optimiser and the EMA update."""
    batches = trainer.iterate_batches(examples, trainer.config.steps)
    return lambda: trainer.run_step(islice(batches, 1))


def make_torchvision_step(
    weights: str, device: torch.device, prepared_batches: list[TrainingBatch]
) -> Callable[[], None]:
    """Return the step function of torchvision's tutorial, on `prepared_batches` and with resizing disabled."""
    model = Adapter.load(weights).model.to(device).train()
    image_size = prepared_batches[0].pixels.shape[1:3]
    model.transform.min_size, model.transform.max_size = (min(image_size),), max(image_size)
    optimiser, batches = torch.optim.SGD(model.parameters(), 1e-5, momentum=0.9), cycle(prepared_batches)

    def step() -> None:
        batch = next(batches)
        targets = [{"boxes": boxes.xyxy, "labels": boxes.labels + 1} for boxes in batch.targets]
        sum(model([image.permute(2, 0, 1) / 255 for image in batch.pixels], targets).values()).backward()
        optimiser.step()
        optimiser.zero_grad()

    return step


def measure_saved_megabytes(trainer: Trainer | None, batch: TrainingBatch) -> float | None:
    """Return the size of the tensors that autograd saves for `batch`, which dominate the memory of a step."""
    if trainer is None:
        return None
    sizes = {}

    def record_size(tensor: torch.Tensor) -> torch.Tensor:
        sizes[StorageWeakRef(tensor.untyped_storage())] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(record_size, lambda tensor: tensor):
        trainer.objective(batch)
    return sum(sizes.values()) / 1e6


if __name__ == "__main__":
    main()
