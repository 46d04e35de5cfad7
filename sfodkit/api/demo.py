"""An offline end-to-end demo: render scenes, train a detector, adapt it to fog and compare the results."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sfodkit.api.adapt import adapt
from sfodkit.api.results import Result
from sfodkit.api.train import train
from sfodkit.config import TrainSettings
from sfodkit.data import open_dataset, scenes
from sfodkit.data.io.images import write_image
from sfodkit.metrics import Scores
from sfodkit.report.run import draw_detection_grid
from sfodkit.runs.directory import create_output_directory
from sfodkit.runtime.device import select_device
from sfodkit.runtime.files import PathLike
from sfodkit.runtime.logging import log

SOURCE_SCENES, TARGET_SCENES, VAL_SCENES = 400, 120, 80
TRAIN_STEPS, ADAPT_STEPS = 400, 120
FOG_ATTENUATION = 0.13  # per metre; a visibility of 23 metres


@dataclass(frozen=True)
class DemoResult:
    clear_scores: Scores | None  # of the source model in clear weather
    adaptation: Result
    comparison_path: Path


def run_demo(out: PathLike | None = None, seed: int = 0, device: str = "auto", steps: int | None = None) -> DemoResult:
    """Run the demo in `out`. `steps` overrides the step count of both training and adaptation."""
    TrainSettings.from_layers({"seed": seed, "steps": steps})
    select_device(device)
    with create_output_directory(out, "demo") as directory:
        return _run_stages(directory, seed, device, steps)


def _run_stages(directory: Path, seed: int, device: str, steps: int | None) -> DemoResult:
    clear, foggy = directory / "clear", directory / "foggy"
    log.info("1/3 Rendering street scenes, clear and in fog")
    source, target, val = (
        [scenes.render([seed, split_index, index]) for index in range(count)]
        for split_index, count in enumerate((SOURCE_SCENES, TARGET_SCENES, VAL_SCENES))
    )
    scenes.write_scenes(clear, "train", source)
    scenes.write_scenes(clear, "val", val)
    scenes.write_scenes(foggy, "train", target, FOG_ATTENUATION, labels=False)
    scenes.write_scenes(foggy, "val", val, FOG_ATTENUATION)

    log.info("2/3 Training a source model in clear weather")
    common_options: dict[str, Any] = {"seed": seed, "device": device}
    model_options: dict[str, Any] = {"arch": "yolo11n", "imgsz": scenes.WIDTH, "classes": scenes.CLASSES}
    trained = train(
        None, clear, val=clear, out=directory / "train", steps=steps or TRAIN_STEPS, **model_options, **common_options
    )

    log.info("3/3 Adapting it to fog, without labels")
    adapted = adapt(
        trained.weights, foggy, val=foggy, out=directory / "adapt", steps=steps or ADAPT_STEPS, **common_options
    )
    sample_images = [sample.image.read() for sample in open_dataset(foggy).samples[:4]]
    write_image(directory / "before-after.jpg", draw_detection_grid([trained.adapter, adapted.adapter], sample_images))
    return DemoResult(trained.after, adapted, directory / "before-after.jpg")
