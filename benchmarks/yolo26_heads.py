"""Measure the adaptation gain of both heads of a YOLO26n that is initialised from a YOLO11n and trained on DATA.

Stock Ultralytics then predicts on VAL, with NMS and without, before and after the model is adapted to TGT.
"""

from pathlib import Path

import click
import torch

from sfodkit import Adapter, adapt, evaluate, open_dataset, train
from sfodkit.cli import tune_process
from sfodkit.data import list_images
from sfodkit.data.dataset import subsample_evenly
from sfodkit.metrics.predictions import build_result_entries
from sfodkit.runtime.files import write_json
from sfodkit.structures import Boxes


@click.command(help=__doc__)
@click.argument("weights")
@click.argument("data")
@click.argument("tgt")
@click.argument("val")
@click.option("--steps", default=500, show_default=True, help="Training steps. Adaptation takes half as many.")
@click.option(
    "--work", "work_directory", type=Path, default="runs/yolo26", show_default=True, help="Directory of the runs."
)
def main(weights: str, data: str, tgt: str, val: str, steps: int, work_directory: Path) -> None:
    tune_process()
    initial_model = _build_yolo26(Adapter.load(weights))
    train_options = {"steps": steps, "lr": initial_model.facts.training_rate, "resume": True}
    source = train(initial_model, data, out=work_directory / "source", **train_options).weights
    result = adapt(
        source, subsample_evenly(list_images(tgt), 120), steps=steps // 2, out=work_directory / "adapted", resume=True
    )
    click.echo(result.summary)
    for name, file in {"before": source, "after": result.weights}.items():
        scores = [f"{100 * _evaluate_with_ultralytics(file, val, nms, work_directory):.1f}" for nms in (True, False)]
        click.echo(f"mAP50 {name}: {scores[0]} with NMS, {scores[1]} without")


def _build_yolo26(yolo11: Adapter) -> Adapter:
    """Build a YOLO26n from the matching layers of `yolo11`, whose single head initialises both heads."""
    torch.manual_seed(0)
    adapter, yolo11_state = Adapter.create("yolo26n", yolo11.names), yolo11.state_dict()
    matching_state = {
        name: pretrained
        for name, initial in adapter.state_dict().items()
        if (pretrained := yolo11_state.get(name.replace("one2one_", ""))) is not None
        and pretrained.shape == initial.shape
    }
    adapter.load_state_dict(adapter.state_dict() | matching_state)
    return adapter


def _evaluate_with_ultralytics(weights: Path, val: str, nms: bool, work_directory: Path) -> float:
    from ultralytics import YOLO

    model, dataset, entries = YOLO(weights), open_dataset(val).subsample_evenly(100), []
    for sample in dataset.samples:
        boxes = model.predict(sample.image.path, conf=0.001, nms=None if nms else False, verbose=False)[0].boxes
        entries += build_result_entries(
            sample.image.path.name, 0, Boxes(boxes.xyxy, boxes.cls.long(), boxes.conf), model.names
        )
    write_json(work_directory / "predictions.json", entries)
    return evaluate(data=dataset, predictions=work_directory / "predictions.json").map50


if __name__ == "__main__":
    main()
