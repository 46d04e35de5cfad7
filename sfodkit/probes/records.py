"""Per-image measurements, stored on disk so that memory use is constant and an interrupted probe can resume."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from sfodkit.data import Dataset
from sfodkit.data.names import ClassMatch
from sfodkit.metrics.matching import GroundTruth
from sfodkit.metrics.precision import compute_average_precision
from sfodkit.runtime.files import write_atomically
from sfodkit.structures import Boxes

type Array = NDArray[Any]
type Record = dict[str, Array]
type Row = dict[str, Any]


@dataclass(frozen=True)
class Records:
    """The records of one model on one dataset: an .npz file for each image, named by its index."""

    directory: Path
    dataset: Dataset
    match: ClassMatch
    excluded: frozenset[int] = frozenset()  # images that could not be read, which no summary includes

    @property
    def indices(self) -> list[int]:
        return [index for index in range(len(self.dataset)) if index not in self.excluded]

    def has_record(self, index: int) -> bool:
        return self._get_path(index).is_file()

    def write(self, index: int, record: Mapping[str, Array]) -> None:
        with write_atomically(self._get_path(index)) as temporary_path:
            np.savez(temporary_path, allow_pickle=False, **record)

    def read(self, index: int, *keys: str) -> Record:
        """Return those of `keys` that the record of image `index` has."""
        with np.load(self._get_path(index)) as stored:
            return {key: stored[key] for key in keys if key in stored}

    def iter_records(self, *keys: str) -> Iterator[tuple[int, Record]]:
        """Yield the index and record of each image that has all of `keys`."""
        records = ((index, self.read(index, *keys)) for index in self.indices)
        return ((index, record) for index, record in records if len(record) == len(keys))

    def read_table(self, *keys: str) -> Record:
        """Return the arrays `keys` concatenated over images, plus each row's "image" index; {} if no image has them."""
        parts = [record | {"image": np.full(len(record[keys[0]]), index)} for index, record in self.iter_records(*keys)]
        return {key: np.concatenate([part[key] for part in parts]) for key in parts[0]} if parts else {}

    def compute_ap50(self, key: str = "clean") -> dict[str, float]:
        """Return each class's AP50 of the detections under `key`. An image without `key` uses its clean detections."""
        detections = []
        for index in self.indices:
            rows = torch.from_numpy(next(iter(self.read(index, key, "clean").values())))
            detections.append(Boxes(rows[:, :4], rows[:, 4].long(), rows[:, 5]))
        values = compute_average_precision(self._ground_truths, detections, len(self.match.names), "coco", [0.5])[:, 0]
        return {name: float(value) for name, value in zip(self.match.names, values) if not np.isnan(value)}

    def compute_map50(self, key: str = "clean") -> float:
        return float(np.mean(list(self.compute_ap50(key).values())))

    @cached_property
    def _ground_truths(self) -> Sequence[GroundTruth]:
        return [GroundTruth.from_sample(self.dataset.samples[index], self.match) for index in self.indices]

    def _get_path(self, index: int) -> Path:
        return self.directory / f"{index:07}.npz"


def find_cam_rows(hits: Record, cams: Record) -> Array:
    """Return, for each object in the CAM table `cams`, its row in the true-positive table `hits`."""
    return np.searchsorted(hits["image"], cams["image"]) + cams["cam_hit"]
