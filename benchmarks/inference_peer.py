"""Time `val` and `predict` against Ultralytics' on a YOLO, from Python and from the command line.

Both libraries draw and save every image or frame in `predict`, and read the same YOLO-format dataset in `val`.
"""

import os
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import click
import torch
from tabulate import tabulate

from sfodkit import Adapter, evaluate, open_dataset, predict
from sfodkit.data.examples import build_examples
from sfodkit.data.export import write_dataset
from sfodkit.data.names import match_classes
from sfodkit.runtime.device import select_device


@click.command(help=__doc__)
@click.argument("weights")
@click.argument("data", nargs=-1, required=True)
@click.option("--video", help="Also predict on this file.")
@click.option("--cli/--no-cli", default=True, help="Also time the commands, on the first dataset.")
@click.option("--device", default="auto", show_default=True)
def main(weights: str, data: tuple[str, ...], video: str | None, cli: bool, device: str) -> None:
    os.environ["YOLO_VERBOSE"] = "false"
    names, thread_count, device = Adapter.load(weights).names, torch.get_num_threads(), str(select_device(device))
    from ultralytics import YOLO

    def run_ultralytics(command: str, **options: Any) -> Any:
        model = YOLO(weights)
        # Ultralytics would use one thread fewer.
        model.add_callback(f"on_{command}_start", lambda _: torch.set_num_threads(thread_count))
        return getattr(model, command)(device=device, project=work_directory, verbose=False, **options)

    def compare(task: str, run_baseline: Callable[[], Any], run_sfodkit: Callable[[str], Any]) -> None:
        baseline_seconds, baseline_map50 = _time_call(run_baseline)
        row = {"task": task, "Ultralytics, s": baseline_seconds, "Ultralytics, mAP50": baseline_map50}
        for precision in ("fp32", "auto"):
            seconds, map50 = _time_call(lambda: run_sfodkit(precision))  # noqa: B023
            row |= {
                f"{precision}, s": seconds,
                f"{precision}, speed-up": baseline_seconds / seconds,
                f"{precision}, mAP50": map50,
            }
        rows.append(row)

    def compare_predict(task: str, source: Any) -> None:
        def run_baseline() -> None:
            for _ in run_ultralytics("predict", source=source, stream=True, save=True):
                pass

        def run_sfodkit(precision: str) -> None:
            predict(weights, source, precision=precision, device=device, out=make_unique_path())

        compare(f"predict {task}", run_baseline, run_sfodkit)

    def compare_val(task: str, data_yaml: Path) -> None:
        compare(
            f"val {task}",
            lambda: 100 * run_ultralytics("val", data=data_yaml, plots=False).box.map50,
            lambda precision: 100 * evaluate(weights, data_yaml, precision=precision, device=device).map50,
        )

    def compare_commands(task: str, *arguments: str) -> None:
        compare(
            f"command {task}",
            lambda: _run_program(
                "yolo", *arguments, f"model={weights}", f"device={device}", f"project={work_directory}"
            ),
            lambda precision: _run_program(
                "sfodkit",
                *arguments,
                f"model={weights}",
                f"device={device}",
                f"precision={precision}",
                f"out={make_unique_path()}",
            ),
        )

    def make_unique_path() -> Path:
        return work_directory / str(time.monotonic_ns())

    rows: list[dict[str, Any]] = []
    with TemporaryDirectory() as directory:
        work_directory = Path(directory)
        data_yamls = {name: export_yolo_dataset(name, names, make_unique_path()) for name in data}
        first_yaml = data_yamls[data[0]]
        image = next(file for file in first_yaml.with_name("images").rglob("*") if file.is_file())
        run_ultralytics("predict", source=image)  # warm up both libraries
        predict(weights, image, device=device, out=make_unique_path())
        for name, data_yaml in data_yamls.items():
            compare_val(name, data_yaml)
            compare_predict(
                name, next(file for file in data_yaml.with_name("images").rglob("*") if file.is_file()).parent
            )
        if video:
            compare_predict(Path(video).name, video)
        if cli:
            compare_commands(f"val {data[0]}", "val", f"data={first_yaml}")
            compare_commands("predict one image", "predict", f"source={image}")
    click.echo(f"On {device}, with {thread_count} thread(s):\n{tabulate(rows, 'keys', 'github', '.2f')}")


def export_yolo_dataset(data: str, names: tuple[str, ...], directory: Path) -> Path:
    """Copy the val split of `data` to `directory` with the class ids of `names`, as Ultralytics matches by id."""
    dataset = open_dataset(data, "val")
    examples = build_examples(dataset, match_classes(names, dataset.names))
    write_dataset(
        directory, {example.image: (example.image.size(), example.boxes) for example in examples}, names, "yolo"
    )
    return directory / "data.yaml"


def _time_call(function: Callable[[], Any]) -> tuple[float, Any]:
    start_time, value = time.perf_counter(), function()
    return time.perf_counter() - start_time, value


def _run_program(program: str, *arguments: str) -> None:
    subprocess.run([Path(sys.executable).with_name(program), *arguments], check=True, capture_output=True)


if __name__ == "__main__":
    main()
