"""Adapt WEIGHTS to DATA with a few labelled images, and compare with Ultralytics training on those images alone.

`sfodkit label --pick` chooses the images, and the ground truth of DATA's train split replaces their correction.
"""

import json
import time
from dataclasses import replace
from pathlib import Path
from typing import Any

import click
import numpy as np
from study_data import evaluate_all_images

from sfodkit import Adapter, adapt, label, open_dataset, train
from sfodkit.cli import tune_process
from sfodkit.data import Dataset
from sfodkit.data.export import write_dataset
from sfodkit.structures import Boxes

VARIANTS = ("sfodkit", "stock", "train")  # `train` is a short supervised run, to compare many picks cheaply
TRAIN_STEPS = 250


@click.command(help=__doc__)
@click.argument("weights")
@click.argument("data")
@click.option("--count", "image_count", default=10, show_default=True, help="The number of labelled images.")
@click.option("--seed", default=0, show_default=True)
@click.option("--random", "random_sample", is_flag=True, help="Sample images at random instead of with --pick.")
@click.option("--variant", "variants", multiple=True, type=click.Choice(VARIANTS), default=VARIANTS[:2])
@click.option("--retention", help="A source-domain dataset on which to measure forgetting.")
@click.option(
    "--work", "work_directory", type=Path, default="runs/few-labels", show_default=True, help="Directory of the runs."
)
def main(
    weights: str,
    data: str,
    image_count: int,
    seed: int,
    random_sample: bool,
    variants: Any,
    retention: str,
    work_directory: Path,
) -> None:
    tune_process()
    run_directory = work_directory / f"{Path(data).stem}-{image_count}-{seed}{'-random' * random_sample}"
    train_set = open_dataset(data, "train")
    labelled_set = (
        _sample_randomly(train_set, image_count, seed)
        if random_sample
        else _pick_samples(weights, train_set, image_count, seed, run_directory)
    )
    for variant in variants:
        start_time, run_options = time.monotonic(), {"seed": seed, "out": run_directory / variant, "resume": True}
        if variant == "stock":
            trained_weights = _train_with_ultralytics(weights, labelled_set, seed, run_directory.resolve())
        elif variant == "train":
            lr = Adapter.load(weights).facts.learning_rate  # an explicit lr disables regularisation
            trained_weights = train(weights, labelled_set, steps=TRAIN_STEPS, crop=192, lr=lr, **run_options).weights
        else:
            trained_weights = adapt(weights, data, labelled=labelled_set, **run_options).weights
        row = {"run": run_directory.name, "variant": variant, "minutes": round((time.monotonic() - start_time) / 60, 1)}
        scores = evaluate_all_images(trained_weights, data)
        row |= {"map50": scores.map50, "map50_95": scores.map50_95, "objects": labelled_set.count_objects()}
        row |= {"classes": {name: round(entry.ap50, 3) for name, entry in scores.classes.items()}}
        row |= {"retention": evaluate_all_images(trained_weights, retention).map50} if retention else {}
        click.echo(json.dumps(row))


def _sample_randomly(train_set: Dataset, image_count: int, seed: int) -> Dataset:
    indices = np.random.default_rng(seed).permutation(len(train_set))[:image_count]
    return replace(train_set, samples=[train_set.samples[index] for index in indices])


def _pick_samples(weights: str, train_set: Dataset, image_count: int, seed: int, run_directory: Path) -> Dataset:
    if not (file := run_directory / "picked.json").exists():
        picked = label(weights, train_set, pick=image_count, seed=seed, out=run_directory / "picked")
        file.write_text(json.dumps([str(image) for image in picked.boxes]))
    names = json.loads(file.read_text())
    return replace(train_set, samples=[sample for sample in train_set.samples if str(sample.image) in names])


def _train_with_ultralytics(weights: str, labelled_set: Dataset, seed: int, run_directory: Path) -> Path:
    """Train with Ultralytics' defaults (100 epochs). Return the last checkpoint, as there is no val set."""
    from ultralytics import YOLO

    labels = {
        sample.image: (
            sample.size,
            Boxes.from_annotations(
                [item.box for item in sample.objects],
                [labelled_set.names.index(str(item.name)) for item in sample.objects],
            ),
        )
        for sample in labelled_set.samples
    }
    write_dataset(run_directory / "corrected", labels, labelled_set.names, "yolo")
    train_options = {"val": False, "plots": False, "verbose": False, "workers": 0, "exist_ok": True, "split": "train"}
    YOLO(weights).train(
        data=run_directory / "corrected/data.yaml", seed=seed, project=run_directory, name="stock", **train_options
    )
    return run_directory / "stock/weights/last.pt"


if __name__ == "__main__":
    main()
