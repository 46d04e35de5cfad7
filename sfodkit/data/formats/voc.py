"""Pascal VOC XML, in the official layout and as labelImg, Label Studio, Roboflow, CVAT and FiftyOne export it."""

from collections.abc import Iterator
from pathlib import Path
from typing import ClassVar
from xml.etree import ElementTree

from sfodkit.data.dataset import Object, Sample
from sfodkit.data.formats.parsing import (
    locate_errors,
    parse_class_name,
    parse_flag,
    parse_floats,
    parse_xyxy_box,
    read_lines,
    read_xml,
)
from sfodkit.data.formats.sidecars import SidecarFormat, SplitPaths
from sfodkit.data.io.images import ImageRef
from sfodkit.data.io.walking import list_subdirectories


class Voc(SidecarFormat):
    title = "Pascal VOC"
    defaults: ClassVar = {"year": "all"}
    suffix = ".xml"
    fully_labelled_directories = ("JPEGImages",)

    @staticmethod
    def matches_path(path: Path) -> bool:
        return bool(_list_year_roots(path)) or Voc.has_labelled_splits(path)

    @classmethod
    def may_contain_labels(cls, path: Path) -> bool:
        return bool(Voc.find_first_label_file(path))

    def iter_selected_paths(self) -> Iterator[SplitPaths]:
        year_roots = _list_year_roots(self.path) or [self.path]
        if self.options["year"] != "all":
            year_roots = [
                self.path / f"VOC{self.get_choice('year', [root.name.removeprefix('VOC') for root in year_roots])}"
            ]
        return map(self.select_split_paths, year_roots)

    def read_samples(self) -> Iterator[Sample]:
        if (label_map := self.path / "labelmap.txt").is_file():  # CVAT's rows of name:colour:parts:actions
            rows = [line for _, line in read_lines(label_map) if line.count(":") >= 3 and not line.startswith("#")]
            with locate_errors(label_map):
                names = [parse_class_name(row.rsplit(":", 3)[0]) for row in rows]
            self.categories = dict(enumerate((name for name in names if name != "background"), 1))
        return super().read_samples()

    def parse_sample(self, file: Path, image: ImageRef) -> Sample:
        root = read_xml(file, "annotation")
        with locate_errors(file):
            height, width = parse_floats(
                [(root.findtext(f"size/{key}") or "").strip() or 0 for key in ("height", "width")]
            )
        objects = []
        for position, element in enumerate(root.findall("object"), 1):
            with locate_errors(file, f"object {position}"):
                objects.append(_parse_object(element))
        return Sample(image, objects, (int(height), int(width)))


def _list_year_roots(path: Path) -> list[Path]:
    roots = [path, *(directory for name, directory in list_subdirectories(path).items() if name.startswith("VOC"))]
    return [root for root in roots if (root / "JPEGImages").is_dir()]


def _parse_object(element: ElementTree.Element) -> Object:
    left, top, right, bottom = parse_xyxy_box(
        [_get_required_text(element, f"bndbox/{key}") for key in ("xmin", "ymin", "xmax", "ymax")]
    )
    is_difficult = parse_flag(element.findtext("difficult"))
    box = left - 1, top - 1, right, bottom  # VOC coordinates are 1-based and inclusive
    return Object(parse_class_name(_get_required_text(element, "name")), box, "difficult" if is_difficult else "object")


def _get_required_text(element: ElementTree.Element, path: str) -> str:
    if not (text := (element.findtext(path) or "").strip()):
        raise KeyError(path)
    return text
