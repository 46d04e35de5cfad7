"""LabelMe's JSON, one file for each image, which may embed that image."""

import base64
import hashlib
import math
import re
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np
from more_itertools import map_reduce
from numpy.typing import NDArray

from sfodkit.data.dataset import Kind, Object, Sample
from sfodkit.data.formats.base import MISSING_IMAGES
from sfodkit.data.formats.coco import Coco
from sfodkit.data.formats.masks import check_polygon, rasterise_instances
from sfodkit.data.formats.pairing import index_by_relative_stem, pair_by_stem
from sfodkit.data.formats.parsing import (
    compute_bounding_box,
    locate_errors,
    parse_class_name,
    parse_flag,
    parse_floats,
    read_header,
    read_json,
)
from sfodkit.data.formats.sidecars import SidecarFormat
from sfodkit.data.io.images import ImageRef
from sfodkit.data.io.walking import IMAGE_SUFFIXES, has_media
from sfodkit.runtime.files import get_cache_directory, write_buffered

KEY_PATTERN = re.compile(rb'"(shapes|imageData)"\s*:')
BOX_SHAPES = ("rectangle", "mask")  # a mask's two points are its bounding box
POLYGON_SHAPES = ("polygon", "oriented_rectangle", "rotation")
IGNORE_LABEL, BACKGROUND_LABEL = "__ignore__", "_background_"
CIRCLE_ANGLES = np.linspace(0, 2 * math.pi, 64, endpoint=False)


class LabelMe(SidecarFormat):
    title = "LabelMe"
    suffix = ".json"

    @staticmethod
    def matches_path(path: Path) -> bool:
        """Return whether `path` is a LabelMe file, or a directory of them that has no image files."""
        if path.is_dir():
            return not has_media(path) and LabelMe.may_contain_labels(path)
        return path.suffix.lower() == ".json" and is_labelme_file(path)

    @classmethod
    def may_contain_labels(cls, path: Path) -> bool:
        """Return whether `path` has LabelMe files and no COCO conversion of them, which takes precedence."""
        files = (
            file for split_paths in cls.find_split_paths(path).values() for file in cls._list_label_files(split_paths)
        )
        return not Coco.may_contain_labels(path) and any(map(is_labelme_file, files))

    def list_images(self) -> list[ImageRef]:
        return [sample.image for sample in self.read_samples()]  # only the label files embed or reference the images

    def read_samples(self) -> Iterator[Sample]:
        for file, image in self._pair_files():
            content = read_json(file)
            with locate_errors(file):
                image = image or _find_image(file, content)
            if image is None:
                self.left_out[MISSING_IMAGES] += 1
            else:
                yield self._parse_content(file, content, ImageRef(image))

    def parse_sample(self, file: Path, image: ImageRef) -> Sample:
        return self._parse_content(file, read_json(file), image)

    def _pair_files(self) -> list[tuple[Path, Path | None]]:
        """Return each label file of the split, with the image of the same name if there is one."""
        if self.path.is_file():
            images = (self.path.with_suffix(suffix) for suffix in sorted(IMAGE_SUFFIXES))
            return [(self.path, next(filter(Path.is_file, images), None))]
        split_paths = self.select_split_paths(self.path)
        files, images_by_stem = self._list_label_files(split_paths), self._index_images(split_paths)
        paired = pair_by_stem(images_by_stem, index_by_relative_stem(files, split_paths.labels))
        self.left_out["images with no label file, which are left out"] += len(images_by_stem) - len(paired)
        image_by_file = {file: images_by_stem[stem] for stem, file in paired.items()}
        return [
            (file, image_by_file.get(file))
            for file in files
            if file in image_by_file or (split_paths.image_set is None and is_labelme_file(file))
        ]

    def _parse_content(self, file: Path, content: dict[str, Any], image: ImageRef) -> Sample:
        with locate_errors(file):
            height, width = map(int, parse_floats([content.get(key) or 0 for key in ("imageHeight", "imageWidth")]))
            shapes = list(content["shapes"])
        size = (height, width) if height and width else image.size()
        outlines, is_segmented = [], True
        for position, shape in enumerate(shapes, 1):
            with locate_errors(file, f"shape {position}"):
                name, shape_type = parse_class_name(shape["label"]), shape.get("shape_type") or "polygon"
                if name == BACKGROUND_LABEL:
                    continue
                if shape_type not in (*BOX_SHAPES, *POLYGON_SHAPES, "circle"):
                    self.left_out[f"shapes of type {shape_type}, which have no area"] += 1
                    continue
                group_id = shape.get("group_id")
                key = name, position if group_id is None else str(group_id)
                is_difficult = parse_flag(shape.get("difficult") or (shape.get("flags") or {}).get("difficult"))
                check_polygon(points := _get_outline(shape_type, shape["points"]), size)
                outlines.append((key, points, is_difficult))
                is_segmented &= shape_type not in BOX_SHAPES
        objects: list[Object] = []
        polygons = []
        for (name, _), members in map_reduce(outlines, lambda outline: outline[0]).items():
            polygons.append([points for _, points, _ in members])
            is_ignored, is_difficult = name == IGNORE_LABEL, any(difficult for *_, difficult in members)
            kind: Kind = "crowd" if is_ignored else "difficult" if is_difficult else "object"
            box = compute_bounding_box(np.concatenate(polygons[-1]))
            objects.append(Object(None if is_ignored else name, box, kind, len(objects) + 1))
        instances = partial(rasterise_instances, polygons, size) if objects and is_segmented else None
        return Sample(image, objects, size, instances=instances)


def is_labelme_file(file: Path) -> bool:
    return bool(KEY_PATTERN.search(read_header(file)))


def _get_outline(shape_type: str, points: Sequence[Any]) -> NDArray[Any]:
    """Return [N, 2] points whose bounding box is the shape's."""
    minimum_count = 3 if shape_type in POLYGON_SHAPES else 2
    if len(points) < minimum_count or any(len(point) != 2 for point in points):
        raise ValueError(f"expected at least {minimum_count} points of the form [x, y] in a {shape_type}")
    outline = np.array([parse_floats(point) for point in points])
    if shape_type != "circle":
        return outline
    radius = math.dist(outline[0], outline[1])  # the centre, and a point on the circle
    return outline[0] + radius * np.column_stack([np.cos(CIRCLE_ANGLES), np.sin(CIRCLE_ANGLES)])


def _find_image(file: Path, content: dict[str, Any]) -> Path | None:
    """Return the embedded image as a file in the cache, or else the file that imagePath names, as LabelMe does."""
    relative_path = PurePosixPath((content.get("imagePath") or "").replace("\\", "/"))
    if not content.get("imageData"):
        return path if (path := file.parent / relative_path).is_file() else None
    data = base64.b64decode(content["imageData"])
    suffix = relative_path.suffix if relative_path.suffix.lower() in IMAGE_SUFFIXES else ".png"
    path = get_cache_directory("embedded-v1") / hashlib.sha256(data).hexdigest()[:16] / f"{file.stem}{suffix}"
    if not path.is_file() or path.read_bytes() != data:
        with write_buffered(path, sync=False) as output:
            output.write(data)
    return path
