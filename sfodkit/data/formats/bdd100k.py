"""BDD100k: the det_20 labels, and those of 2018 in one file or in one file per image."""

from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import Any, ClassVar

from sfodkit.data.dataset import Object, Sample
from sfodkit.data.formats.base import MISSING_IMAGES, Format, list_image_refs
from sfodkit.data.formats.pairing import index_by_relative_stem, normalise_path, pair_by_stem
from sfodkit.data.formats.parsing import locate_errors, parse_class_name, parse_flag, parse_xyxy_box, read_json
from sfodkit.data.io.images import ImageRef
from sfodkit.data.io.walking import find_files, list_subdirectories
from sfodkit.data.splits import get_split_role
from sfodkit.errors import NoLabels, SfodkitError

TIMES_OF_DAY = ("all", "daytime", "night", "dawn/dusk")
# The 2020 benchmark treats these as crowds of a scored class.
DISTRACTORS = {"other person": "pedestrian", "other vehicle": "car", "trailer": "truck"}


class Bdd100k(Format):
    title = "BDD100k"
    defaults: ClassVar = {"timeofday": "all"}

    @staticmethod
    def matches_path(path: Path) -> bool:
        if path.is_dir():
            return (path / "images" / "100k").is_dir() or (path / "100k").is_dir()
        if path.suffix.lower() != ".json":
            return False
        content = read_json(path)
        first = content[0] if isinstance(content, list) and content else content
        return isinstance(first, dict) and "images" not in first and ("name" in first or "frames" in first)

    def list_images(self) -> list[ImageRef]:
        images = list_image_refs(self._find_image_directory())
        if self.get_choice("timeofday", TIMES_OF_DAY) == "all":
            return images
        # Only the labels have the time of day.
        selected_paths = {path for _, _, frame, path in self._pair_frames() if self._matches_time_of_day(frame)}
        return [image for image in images if image.path in selected_paths]

    def read_samples(self) -> Iterator[Sample]:
        self.get_choice("timeofday", TIMES_OF_DAY)
        seen_stems = set()
        for file, stem, frame, path in self._pair_frames():
            with locate_errors(file, f"image {stem}"):
                if stem in seen_stems:
                    raise ValueError("listed twice")
                seen_stems.add(stem)
                if path is None:
                    self.left_out[MISSING_IMAGES] += 1
                elif not self._matches_time_of_day(frame):
                    self.left_out["images from another time of day"] += 1
                else:
                    yield Sample(ImageRef(path), list(self._parse_objects(frame)))

    def _pair_frames(self) -> list[tuple[Path, str, dict[str, Any], Path | None]]:
        directory = self._find_image_directory()
        frames, images = list(self._read_frames()), index_by_relative_stem(find_files(directory), directory)
        paths = pair_by_stem({stem for _, stem, _ in frames}, images)
        self.left_out["images that the labels do not list"] = len(images) - len(paths)
        return [(file, stem, frame, paths.get(stem)) for file, stem, frame in frames]

    def _find_image_directory(self) -> Path:
        if self.path.is_dir():
            splits = list_subdirectories(self.path / "images" / "100k") or list_subdirectories(self.path / "100k")
            return self.select_split(splits)
        self.split = self.path.stem
        candidates = (root / "images" / part for root in self.path.resolve().parents[:3] for part in ("100k", ""))
        image_root = next((image_root for image_root in candidates if image_root.is_dir()), self.path.parent)
        if not any(map(get_split_role, splits := list_subdirectories(image_root))):
            return image_root
        if (
            len(
                matching_splits := [
                    name
                    for name in splits
                    if get_split_role(name) and get_split_role(name) == get_split_role(self.split)
                ]
            )
            != 1
        ):
            raise SfodkitError(f"{self.path} matches no split in {image_root}; expected a name such as det_val.json")
        return splits[matching_splits[0]]

    def _find_label_files(self) -> list[Path]:
        if self.path.is_file():
            return [self.path]
        labels, split = self.path / "labels", self.split
        combined_files = [labels / "det_20" / f"det_{split}.json", labels / f"bdd100k_labels_images_{split}.json"]
        if file := next((file for file in combined_files if file.is_file()), None):
            return [file]
        for directory in (labels / "100k" / split, self.path / "100k" / split):
            if files := find_files(directory, frozenset({".json"})):
                return files
        raise NoLabels(
            f"found no BDD100k labels for the {split} split; expected {combined_files[0]} or {combined_files[1]}"
        )

    def _read_frames(self) -> Iterator[tuple[Path, str, dict[str, Any]]]:
        for file in self._find_label_files():
            content = read_json(file)
            with locate_errors(file):
                if isinstance(content, dict):
                    content = [content] if "name" in content else content["frames"]
            for position, frame in enumerate(content, 1):
                with locate_errors(file, f"entry {position}"):
                    yield file, str(PurePosixPath(normalise_path(frame["name"])).with_suffix("")), frame

    def _matches_time_of_day(self, frame: dict[str, Any]) -> bool:
        return self.options["timeofday"] in ("all", (frame.get("attributes") or {}).get("timeofday"))

    def _parse_objects(self, frame: dict[str, Any]) -> Iterator[Object]:
        for label in frame["frames"][0]["objects"] if "frames" in frame else frame.get("labels") or []:
            if label.get("box2d") is None:
                if not any(label.get(shape) for shape in ("poly2d", "box3d", "rle")):
                    raise KeyError("box2d")
                self.left_out["lanes and areas, which have no box"] += 1
                continue
            name, attributes = parse_class_name(label["category"]), label.get("attributes") or {}
            is_crowd = (
                name in DISTRACTORS or parse_flag(attributes.get("crowd")) or parse_flag(attributes.get("ignored"))
            )
            box = parse_xyxy_box([label["box2d"][key] for key in ("x1", "y1", "x2", "y2")])
            yield Object(DISTRACTORS.get(name, name), box, "crowd" if is_crowd else "object")
