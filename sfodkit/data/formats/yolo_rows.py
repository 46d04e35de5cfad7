"""The rows of a YOLO label file: a class, and then a box, a box with keypoints, or a polygon."""

from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path

import numpy as np

from sfodkit.data.dataset import Object, Sample
from sfodkit.data.formats.masks import rasterise_instances
from sfodkit.data.formats.parsing import compute_bounding_box, locate_errors, parse_floats, parse_xyxy_box, read_lines
from sfodkit.data.io.images import ImageRef

MAX_COORDINATE = 1.5  # a larger value indicates pixel coordinates
ROUNDING_TOLERANCE = 1e-3


def parse_rows(file: Path, image: ImageRef, names: Mapping[int, str], keypoint_values: int | None = None) -> Sample:
    """Parse the label `file` of `image`.

    `keypoint_values` is the number of keypoint columns that a data.yaml declares, or None without a data.yaml.
    """
    if not image.path.exists():  # deleted since it was listed; `Format.read` counts it
        return Sample(image, [])
    height, width = size = image.size()
    objects: list[Object] = []
    polygons, seen_rows = [], set()
    for location, line in read_lines(file):
        with locate_errors(file, location):
            label, *fields = line.split()
            index, *values = row = parse_floats([label, *_select_coordinates(fields, keypoint_values)])
            if tuple(row) in seen_rows:  # Ultralytics drops repeated rows too
                continue
            seen_rows.add(tuple(row))
            if index not in names:
                raise ValueError(f"class {index:g} is not among the {len(names)} names")
            if max(map(abs, values)) > MAX_COORDINATE:
                raise ValueError("coordinates must be fractions of the image's size, not pixels")
            points = np.reshape(values, (-1, 2)) * (width, height)
            if len(points) == 2:
                box = parse_xyxy_box([*(points[0] - points[1] / 2), *(points[0] + points[1] / 2)])
            else:
                box = compute_bounding_box(points)
                polygons.append([points])
            objects.append(Object(names[int(index)], box, instance=len(objects) + 1))
    is_segmented = objects and len(polygons) == len(objects)
    return Sample(
        image, objects, size, instances=partial(rasterise_instances, polygons, size) if is_segmented else None
    )


def _select_coordinates(fields: Sequence[str], keypoint_values: int | None) -> Sequence[str]:
    """Return the box or the polygon, without keypoints and without a last column of track ids or scores."""
    field_count = len(fields)
    if field_count in (4, 5) or (keypoint_values and field_count - keypoint_values in (4, 5)):
        return fields[:4]
    if keypoint_values:
        raise ValueError(f"kpt_shape requires {keypoint_values + 5} numbers, found {field_count + 1}")
    if _has_keypoints(fields):
        raise ValueError("this seems to be a box with keypoints; give their kpt_shape in a data.yaml")
    if field_count == 6 and _has_score_and_track_id(fields, has_data_yaml=keypoint_values is not None):
        raise ValueError(
            "this seems to be a box with a score and a track id; remove those two columns, or if it is a triangle, "
            "write its last coordinate with a decimal point"
        )
    if field_count < 4 or (field_count % 2 and not fields[-1].isdecimal()):
        raise ValueError(f"expected a class and then a box or a polygon, found {field_count + 1} numbers")
    return fields[: field_count // 2 * 2]


def _has_keypoints(fields: Sequence[str]) -> bool:
    """Return whether every third value after the box is a visibility flag, and not a polygon's 0 or 1 on the border."""
    if len(fields) <= 6 or len(fields) % 3 != 1:
        return False
    flags = set(parse_floats(fields[6::3]))
    return flags <= {0, 1, 2} and (2 in flags or len(fields) % 2 == 1)


def _has_score_and_track_id(fields: Sequence[str], has_data_yaml: bool) -> bool:
    """Return whether six `fields` are a box, a score and a track id, and not a triangle.

    A last value of 1 may be a vertex on the bottom border, which is how Ultralytics reads it in a dataset.
    """
    if not fields[-1].isdecimal() or int(fields[-1]) != 1:
        return fields[-1].isdecimal() and int(fields[-1]) > 1
    x, y, width, height = parse_floats(fields[:4])
    box_fits_image = max(abs(x - 0.5) + width / 2, abs(y - 0.5) + height / 2) <= 0.5 + ROUNDING_TOLERANCE
    return box_fits_image and not has_data_yaml
