"""The teacher's scores on `--val` during a run. They are only reported, and never used for model selection."""

import csv
from pathlib import Path

from sfodkit.config import ValSettings
from sfodkit.data import Dataset
from sfodkit.engine.batch_size import get_inference_batch_size
from sfodkit.engine.callbacks import Callback, Progress
from sfodkit.errors import UnreadableImage
from sfodkit.metrics.validation import validate
from sfodkit.runtime import distributed
from sfodkit.runtime.files import write_csv
from sfodkit.runtime.logging import log

CURVE_NAME = "val.csv"
METRIC_NAMES = ("map50", "map50_95", "class_only_ap50", "box_only_ap50")


class ValCurveLogger(Callback):
    """Evaluates the teacher every `interval` steps. Every process needs an instance, because evaluation is sharded."""

    def __init__(self, directory: Path, val: Dataset, settings: ValSettings, interval: int) -> None:
        self.directory, self.val, self.settings, self.interval = directory, val, settings, interval

    def on_train_start(self, progress: Progress) -> None:
        if not progress.step:
            self.on_step_end(progress)

    def on_step_end(self, progress: Progress) -> None:
        """Write this step's row, and drop the rows of later steps, which a resumed run repeats."""
        if progress.step % self.interval == 0 or progress.step == progress.steps:
            try:
                batch_size = get_inference_batch_size(progress.teacher, self.settings)
                scores = validate({"after": progress.teacher}, self.val, self.settings, batch_size)[0]["after"]
            except UnreadableImage as error:
                log.warning(f"--val was not evaluated at step {progress.step}: {error}")
                return
            rows = [row for row in read_val_curve(self.directory) if row["step"] < progress.step]
            rows.append({"step": progress.step} | {name: getattr(scores, name) for name in METRIC_NAMES})
            distributed.run_on_main_process(lambda: write_csv(self.directory / CURVE_NAME, rows))


def read_val_curve(directory: Path) -> list[dict[str, float]]:
    """Return the rows of val.csv in `directory`, or an empty list if it does not exist."""

    def read_rows() -> list[dict[str, float]]:
        lines = path.read_text().splitlines() if (path := directory / CURVE_NAME).is_file() else []
        return [
            {"step": int(row["step"])} | {name: float(row[name]) for name in METRIC_NAMES}
            for row in csv.DictReader(lines)
        ]

    return distributed.run_on_main_process(read_rows)
