"""Compare training throughput with YOLO.train, at equal pixel count and batch size."""

import json
from pathlib import Path
from tempfile import TemporaryDirectory

import click
from yolo_peer import BATCH, YoloPeer

from sfodkit import Adapter, train
from sfodkit.cli import tune_process
from sfodkit.runtime.device import select_device

CROP = 160  # sfodkit's canvas is 160 x 320, or 51,200 pixels
BASELINE_IMGSZ = 224  # 50,176 pixels
EPOCHS = 4  # both timings include image loading, and exclude model construction and reports


@click.command(help=__doc__)
@click.argument("weights", type=click.Path(exists=True, path_type=Path))
@click.argument("data")
@click.option("--device", default="auto", show_default=True)
def main(weights: Path, data: str, device: str) -> None:
    tune_process()
    device, source = str(select_device(device)), Adapter.load(weights)  # loading also sets Ultralytics offline
    with TemporaryDirectory() as directory:
        peer = YoloPeer(weights, Path(directory), device)
        image_count = EPOCHS * peer.write_pseudo_labels(data, source.names)
        baseline_throughput = image_count / sum(peer.train(epochs=EPOCHS, imgsz=BASELINE_IMGSZ))
        click.echo(f"Training images per second on {device}, Ultralytics: {baseline_throughput:.1f}")
        for precision in ("fp32", "auto"):
            options = {"epochs": EPOCHS, "batch": BATCH, "crop": CROP, "device": device, "precision": precision}
            run_directory = train(source, peer.data, out=peer.work_directory / precision, **options).folder
            throughput = image_count / json.loads((run_directory / "results.json").read_text())["seconds"]
            click.echo(
                f"sfodkit, precision {precision}: {throughput:.1f} ({throughput / baseline_throughput:.2f} times)"
            )


if __name__ == "__main__":
    main()
