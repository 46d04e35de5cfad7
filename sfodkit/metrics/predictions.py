"""Files in the COCO results format: a list of {image_id, category_id, bbox, score}."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path, PurePosixPath
from typing import Any

import torch
from torchvision.ops import box_convert

from sfodkit.data import Dataset, ImageRef
from sfodkit.data.formats.pairing import normalise_path
from sfodkit.data.formats.parsing import (
    locate_errors,
    normalise_id,
    parse_floats,
    parse_xywh_box,
    read_json,
    read_lines,
)
from sfodkit.data.splits import get_subset_key
from sfodkit.errors import SfodkitError
from sfodkit.structures import Boxes

CLASSES_NAME = "classes.txt"  # written next to a predictions file, which omits the classes without detections
MAX_UNCUT_SCORE = 0.005  # a file whose lowest score is above this lacks the low-confidence detections that AP needs


def assign_image_ids(names: Mapping[ImageRef, Path]) -> dict[ImageRef, int | str]:
    """Return each image's id: its stem, as in COCO, or its relative path if the stems of `names` repeat."""
    stems = {image: _normalise_id(name.stem) for image, name in names.items()}
    return stems if len(set(stems.values())) == len(stems) else {image: n.as_posix() for image, n in names.items()}


def build_result_entries(
    file_name: str, image_id: int | str, boxes: Boxes, names: Sequence[str]
) -> list[dict[str, Any]]:
    """Return `boxes` as COCO results, with file and class names added, since ids are specific to a dataset."""
    columns = box_convert(boxes.xyxy, "xyxy", "xywh"), boxes.labels, boxes.scores
    return [
        {
            "image_id": image_id,
            "file_name": file_name,
            "category_id": label + 1,
            "category_name": names[label],
            "bbox": [round(value, 2) for value in box],
            "score": round(score, 5),
        }
        for box, label, score in zip(*(column.tolist() for column in columns))
    ]


def read_predictions(path: Path, dataset: Dataset, model_names: Sequence[str] = ()) -> tuple[list[str], list[Boxes]]:
    """Return the class names that the labels in `path` index, and the boxes of each sample of `dataset`."""
    if not path.is_file():
        raise SfodkitError(f"predictions file not found: {path}")
    entries = read_json(path)
    if not isinstance(entries, list):
        raise SfodkitError(f"{path}: expected a list of detections with image_id, category_id, bbox and score")
    image_finder = _ImageFinder(dataset)
    has_names = any(isinstance(entry, dict) and "category_name" in entry for entry in entries)
    listed_names = [name for _, name in read_lines(file)] if (file := path.with_name(CLASSES_NAME)).is_file() else []
    names = list((has_names and (model_names or listed_names)) or dataset.names)
    rows: list[list[list[float]]] = [[] for _ in dataset.samples]
    for entry_number, entry in enumerate(entries, 1):
        with locate_errors(path, f"entry {entry_number}"):
            name = entry["category_name"] if has_names else dataset.categories.get(normalise_id(entry["category_id"]))
            if name is None:
                raise ValueError(f"category_id {entry['category_id']} is not in the dataset; `inspect` lists its ids")
            if name not in names:
                names.append(name)
            rows[image_finder.find_index(entry)].append(
                [*parse_xywh_box(entry["bbox"]), names.index(name), *parse_floats([entry["score"]])]
            )
    tables = [torch.tensor(image_rows).reshape(-1, 6) for image_rows in rows]
    return names, [Boxes(table[:, :4], table[:, 4].long(), table[:, 5]) for table in tables]


def find_score_cutoff(predictions: Sequence[Boxes]) -> float | None:
    """Return the lowest score of `predictions` if it shows that they were cut at a confidence threshold."""
    scores = torch.cat([boxes.scores for boxes in predictions])
    return round(float(scores.min()), 5) if len(scores) and scores.min() > MAX_UNCUT_SCORE else None


class _ImageFinder:
    """Finds an entry's sample by `file_name` if it has one, else by dataset id, else by file stem."""

    def __init__(self, dataset: Dataset) -> None:
        self.paths = [normalise_path(str(sample.image.path)) for sample in dataset.samples]
        self.by_name, self.by_id = defaultdict(list), defaultdict(list)
        for index, (sample, path) in enumerate(zip(dataset.samples, map(PurePosixPath, self.paths))):
            self.by_name[path.name].append(index)
            self.by_id[_normalise_id(path.stem if sample.id is None else sample.id)].append(index)

    def find_index(self, entry: dict[str, Any]) -> int:
        if "file_name" in entry:
            name = normalise_path(entry["file_name"])
            matches = self.by_name[PurePosixPath(name).name]
            exact_matches = [index for index in matches if f"/{self.paths[index]}".endswith(f"/{name}")]
            matches = exact_matches or [index for index in matches if _is_same_subset(name, self.paths[index])]
        else:
            name, matches = entry["image_id"], self.by_id[_normalise_id(entry["image_id"])]
        if len(matches) != 1:
            raise ValueError(f"image '{name}' {'matches several images of' if matches else 'is not in'} the dataset")
        return matches[0]


def _is_same_subset(name: str, path: str) -> bool:
    """Return False if the parent directories of `name` and `path` name different splits or cameras."""
    name_subset, path_subset = (get_subset_key(PurePosixPath(text).parent.name) for text in (name, path))
    return name_subset == path_subset or not name_subset or not path_subset


def _normalise_id(value: Any) -> int | str:
    return int(text) if (text := normalise_id(value)).isdecimal() else normalise_path(text)
