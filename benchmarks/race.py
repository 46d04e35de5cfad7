"""Measure the time that sfodkit takes to reach the best mAP50 of self-training with YOLO.predict and YOLO.train.

The baseline's best epoch is selected with the val labels. sfodkit restarts with twice the steps until it reaches that
mAP50. sfodkit scores both.
"""

import time
from pathlib import Path
from tempfile import TemporaryDirectory

import click
from study_data import evaluate_all_images
from yolo_peer import YoloPeer

from sfodkit import Adapter, adapt
from sfodkit.cli import tune_process
from sfodkit.runtime.device import select_device

STEP_COUNTS = (50, 100, 200, 400)


@click.command(help=__doc__)
@click.argument("weights", type=click.Path(exists=True, path_type=Path))
@click.argument("data")
@click.option("--epochs", default=10, show_default=True, help="Baseline epochs, at the model's input size.")
@click.option(
    "--method", "methods", multiple=True, default=["auto", "focus"], show_default=True, help="Methods to time."
)
@click.option("--device", default="auto", show_default=True)
def main(weights: Path, data: str, epochs: int, methods: tuple[str, ...], device: str) -> None:
    tune_process()
    device, source = str(select_device(device)), Adapter.load(weights)  # loading also sets Ultralytics offline
    with TemporaryDirectory() as directory:
        peer, start_time = YoloPeer(weights, Path(directory), device), time.monotonic()
        peer.write_pseudo_labels(data, source.names)
        labelling_seconds = time.monotonic() - start_time
        epoch_seconds = peer.train(epochs=epochs, imgsz=max(source.facts.input.bounds), save_period=1)
        scores = [
            evaluate_all_images(peer.work_directory / f"peer/weights/epoch{epoch}.pt", data).map50
            for epoch in range(epochs)
        ]
        best_epoch = scores.index(max(scores))
        baseline_seconds = labelling_seconds + sum(epoch_seconds[: best_epoch + 1])
        click.echo(f"{data}: source mAP50 {evaluate_all_images(weights, data).map50:.3f}")
        baseline = f"{scores[best_epoch]:.3f} after {baseline_seconds:.0f} s, in epoch {best_epoch + 1}"
        click.echo(f"{data}: Ultralytics mAP50 {baseline}")
        for method in methods:
            for steps in STEP_COUNTS:
                start_time, options = time.monotonic(), {"steps": steps, "select": method == "auto", "device": device}
                result = adapt(source, data, method=method, out=peer.work_directory / f"{method}-{steps}", **options)
                seconds, score = time.monotonic() - start_time, evaluate_all_images(result.weights, data).map50
                click.echo(f"{data}: {method} mAP50 {score:.3f} after {seconds:.0f} s, in {steps} steps")
                if score >= scores[best_epoch]:
                    break


if __name__ == "__main__":
    main()
