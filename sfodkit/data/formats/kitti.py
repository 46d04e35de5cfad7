"""KITTI's label files, in training/label_2 as published, or in labels/ beside the images."""

from collections.abc import Iterator
from pathlib import Path
from typing import ClassVar

from sfodkit.data.dataset import Box, Object, Sample
from sfodkit.data.formats.parsing import locate_errors, parse_floats, parse_xyxy_box, read_header, read_lines
from sfodkit.data.formats.sidecars import SidecarFormat, SplitPaths
from sfodkit.data.io.images import ImageRef

VAN_CHOICES = ("ignore", "car", "keep")
FIELD_COUNTS = (15, 16)  # without and with a score


class KittiObject(SidecarFormat):
    title = "KITTI object"
    has_priority = True
    defaults: ClassVar = {"van": "ignore"}
    suffix = ".txt"
    fully_labelled_directories = ("image_2",)

    @staticmethod
    def matches_path(path: Path) -> bool:
        return (get_training_directory(path) / "label_2").is_dir()

    @classmethod
    def may_contain_labels(cls, path: Path) -> bool:
        label_file = KittiObject.find_first_label_file(path)
        fields = read_header(label_file).strip().partition(b"\n")[0].split() if label_file else []
        return len(fields) in FIELD_COUNTS and not fields[0].isdigit()

    @classmethod
    def find_split_paths(cls, root: Path) -> dict[str, SplitPaths]:
        """Return the paths by split. The official download labels one split; copies often divide it with ImageSets."""
        if not cls.matches_path(root):
            return super().find_split_paths(root)
        image_sets = {name: file for name, file in cls.find_image_sets(root).items() if name != "test"}
        directories = get_training_directory(root) / "image_2", get_training_directory(root) / "label_2"
        return {name: SplitPaths(*directories, file) for name, file in image_sets.items()} or {
            "training": SplitPaths(*directories)
        }

    def parse_sample(self, file: Path, image: ImageRef) -> Sample:
        return Sample(image, list(_read_objects(file, self.get_choice("van", VAN_CHOICES))))


def get_training_directory(path: Path) -> Path:
    return path / "training" if (path / "training").is_dir() else path


def build_kitti_object(name: str, box: Box, van: str, instance: int | None = None) -> Object:
    """Convert a KITTI label. As in the official evaluation, vans and seated persons are ignored, not missed."""
    name = name.lower()
    if name == "dontcare":
        return Object(None, box, "crowd")
    if name == "van" and van != "keep":
        return Object("car", box, "difficult" if van == "ignore" else "object", instance)
    if name == "person_sitting":
        return Object("pedestrian", box, "difficult")
    return Object(name, box, "object", instance)


def _read_objects(file: Path, van: str) -> Iterator[Object]:
    for location, line in read_lines(file):
        with locate_errors(file, location):
            name, *fields = line.split()
            if len(fields) + 1 not in FIELD_COUNTS:
                raise ValueError(f"expected 15 fields separated by spaces, found {len(fields) + 1}")
            yield build_kitti_object(name, parse_xyxy_box(parse_floats(fields)[3:7]), van)
