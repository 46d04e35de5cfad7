"""The Ultralytics baseline: pseudo-label with YOLO.predict, then train on those labels with YOLO.train."""

import shutil
import time
from collections.abc import Sequence
from contextlib import chdir
from pathlib import Path

import torch
import yaml

from sfodkit.data import list_images

BATCH = 8


class YoloPeer:
    """Run Ultralytics in `work_directory`, with the same thread count as sfodkit."""

    def __init__(self, weights: Path, work_directory: Path, device: str) -> None:
        self.weights, self.work_directory, self.device = weights, work_directory, device
        self.thread_count = torch.get_num_threads()
        self.data = work_directory / "data.yaml"

    def write_pseudo_labels(self, data: str, names: Sequence[str]) -> int:
        """Write `self.data` from the images of `data`, and return their number."""
        from ultralytics import YOLO

        images, image_directory = list_images(data), self.work_directory / "images"
        image_directory.mkdir()
        for index, image in enumerate(images):
            shutil.copy(image.path, image_directory / f"{index}{image.path.suffix}")
        for result in YOLO(self.weights).predict(image_directory, stream=True, device=self.device, verbose=False):
            torch.set_num_threads(self.thread_count)
            result.save_txt(self.work_directory / "labels" / f"{Path(result.path).stem}.txt")
        dataset_config = {"path": str(self.work_directory), "train": "images", "val": "images", "names": list(names)}
        self.data.write_text(yaml.safe_dump(dataset_config))
        return len(images)

    def train(self, **options: int) -> list[float]:
        """Train on `self.data`, save to peer/weights in `work_directory`, and return the seconds of each epoch."""
        from ultralytics import YOLO

        model, timestamps = YOLO(self.weights), []
        # Ultralytics would use one thread fewer.
        model.add_callback("on_train_start", lambda _: torch.set_num_threads(self.thread_count))
        for event in ("on_train_epoch_start", "on_train_epoch_end"):
            model.add_callback(event, lambda _: timestamps.append(time.monotonic()))
        fixed_options = {"device": self.device, "batch": BATCH, "val": False, "plots": False, "close_mosaic": 0}
        with chdir(self.work_directory):  # its loggers write to the current directory
            model.train(data=self.data, project=self.work_directory, name="peer", **fixed_options, **options)
        torch.set_num_threads(self.thread_count)
        return [end - start for start, end in zip(timestamps[::2], timestamps[1::2])]
