"""CVAT's native XML formats, "for images" and "for video"."""

from collections import defaultdict
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from xml.etree.ElementTree import Element, SubElement

import numpy as np

from sfodkit.data.dataset import Object, Sample
from sfodkit.data.formats.indexed import IndexedFormat
from sfodkit.data.formats.pairing import index_by_relative_stem
from sfodkit.data.formats.parsing import (
    compute_bounding_box,
    locate_errors,
    parse_class_name,
    parse_flag,
    parse_floats,
    parse_xyxy_box,
    read_header,
    read_xml,
    rotate_box,
)
from sfodkit.data.io.images import ImageRef
from sfodkit.data.io.walking import find_files, list_files
from sfodkit.data.splits import WHOLE_SPLIT, get_subset_key
from sfodkit.errors import SfodkitError


class Cvat(IndexedFormat):
    title = "CVAT"
    has_priority = True
    suffix = ".xml"

    @staticmethod
    def matches_path(path: Path) -> bool:
        if not path.is_dir():
            return path.suffix.lower() == ".xml"
        return any(get_subset_key(file.stem) in (("train",), ("val",)) for file in list_files(path, {".xml"}))

    @staticmethod
    def contains_labels(file: Path) -> bool:
        return b"<annotations>" in read_header(file)

    def load_content(self) -> Element:
        return read_xml(self.file, "annotations")

    @cached_property
    def frames(self) -> list[Element]:
        """The image elements of the split. A project export has all subsets in one file."""
        subsets = defaultdict(list)
        for image in self.content.findall("image") or self._convert_tracks_to_frames():
            subsets[image.get("subset", WHOLE_SPLIT)].append(image)
        return self.select_split(subsets) if len(subsets) > 1 or WHOLE_SPLIT not in subsets else subsets[WHOLE_SPLIT]

    def find_split_directories(self) -> list[Path]:
        is_selected = self.file and (self.split != WHOLE_SPLIT or self.frames)  # `frames` selects a project's split
        return super().find_split_directories() if is_selected else []

    def list_image_names(self) -> list[str]:
        with locate_errors(self.file):
            return [image.attrib["name"] for image in self.frames]

    def read_samples(self) -> Iterator[Sample]:
        with locate_errors(self.file, "labels"):
            names = [parse_class_name(name.text) for name in self.content.iterfind("meta/*/labels/label/name")]
        self.categories = dict(enumerate(names, 1))
        for image, path in self.pair_with_images(self.frames):
            with locate_errors(self.file, f"image {path.name}"):
                height, width = map(int, parse_floats([image.get(key, 0) for key in ("height", "width")]))
                yield Sample(ImageRef(path), list(self._parse_objects(image)), (height, width))

    def _parse_objects(self, image: Element) -> Iterator[Object]:
        for shape in image:
            if shape.tag == "box":
                box = parse_xyxy_box([shape.attrib[key] for key in ("xtl", "ytl", "xbr", "ybr")])
                centre = (box[0] + box[2]) / 2, (box[1] + box[3]) / 2
                yield Object(
                    parse_class_name(shape.get("label")), rotate_box(box, float(shape.get("rotation", 0)), centre)
                )
            elif shape.tag == "polygon":
                points = np.reshape(parse_floats(shape.attrib["points"].replace(";", ",").split(",")), (-1, 2))
                yield Object(parse_class_name(shape.get("label")), compute_bounding_box(points))
            else:
                self.left_out["shapes that are neither boxes nor polygons"] += 1

    def _convert_tracks_to_frames(self) -> list[Element]:
        """Return an image element for each exported frame, with the track shapes in that frame."""
        directory, frames = Path(self.options["images"] or self.file.parent / "images"), {}
        with locate_errors(self.file, "tracks"):
            for stem, file in index_by_relative_stem(find_files(directory), directory).items():
                frames[int(stem.removeprefix("frame_"))] = Element("image", name=file.name)
            for track in self.content.iterfind("track"):
                for shape in track:
                    if not parse_flag(shape.get("outside")) and (frame_index := int(shape.attrib["frame"])) in frames:
                        SubElement(frames[frame_index], shape.tag, shape.attrib, label=track.attrib["label"])
        if not frames:
            raise SfodkitError(f"{self.file} names no images, and {directory} has no frames; export with the images")
        return list(frames.values())
