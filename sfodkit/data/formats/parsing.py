"""Parsing of label files, with errors that name the file and the location in it."""

import cmath
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unicodedata import normalize
from xml.etree import ElementTree

from numpy.typing import NDArray

from sfodkit.data.dataset import Box
from sfodkit.errors import SfodkitError
from sfodkit.runtime.documents import load_json, load_yaml


@contextmanager
def locate_errors(path: Path, location: str = "") -> Iterator[None]:
    """Convert a parsing exception to a `SfodkitError` that names `path` and `location`."""
    prefix = f"{path}, {location}" if location else path
    try:
        yield
    except UnicodeDecodeError as error:
        raise SfodkitError(f"{prefix}: not UTF-8 text; save the file with the UTF-8 encoding") from error
    except KeyError as error:
        raise SfodkitError(f"{prefix}: {error} is missing") from error
    except (ValueError, RecursionError) as error:
        raise SfodkitError(f"{prefix}: {error}") from error
    except (TypeError, AttributeError, IndexError) as error:
        raise SfodkitError(f"{prefix}: a value has the wrong type or length ({error})") from error


def read_lines(path: Path) -> list[tuple[str, str]]:
    """Return the location ("line 3") and the stripped text of each non-blank line."""
    with locate_errors(path):
        lines = path.read_text(encoding="utf-8-sig").split("\n")
    return [(f"line {line_number}", line.strip()) for line_number, line in enumerate(lines, 1) if line.strip()]


def read_table(path: Path) -> list[tuple[str, dict[str, str]]]:
    """Return the location and the fields by column of each row of a space-separated table with a header."""
    lines = read_lines(path)
    if not lines:
        raise SfodkitError(f"{path} is empty; expected a line of column names")
    columns = lines[0][1].split()
    for location, line in lines[1:]:
        if len(line.split()) != len(columns):
            raise SfodkitError(f"{path}, {location}: expected {len(columns)} fields, found {len(line.split())}")
    return [(location, dict(zip(columns, line.split()))) for location, line in lines[1:]]


def read_json(path: Path) -> Any:
    with locate_errors(path):
        return load_json(path)


def read_xml(path: Path, tag: str) -> ElementTree.Element:
    with locate_errors(path):
        try:
            root = ElementTree.fromstring(path.read_bytes().lstrip())
        except (ElementTree.ParseError, LookupError) as error:
            raise ValueError(f"not valid XML ({error})") from error
        if root.tag != tag:
            raise ValueError(f"expected an <{tag}> element, found <{root.tag}>")
    return root


def read_header(path: Path) -> bytes:
    """Return the first 4 KiB of `path`, which suffice to identify its format."""
    with path.open("rb") as file:
        return file.read(1 << 12)


def read_yaml(path: Path) -> dict[str, Any]:
    """Return a YAML mapping with string scalars, so that a class named "no" or "01" keeps its name."""
    with locate_errors(path):
        content = load_yaml(path, typed=False)
        if not isinstance(content, dict):
            raise ValueError("expected lines of the form 'key: value'")
    return {key: value for key, value in content.items() if value not in ("", "null", "~")}


def parse_floats(values: Sequence[Any]) -> list[float]:
    parsed = [float(value) for value in values]
    if not all(map(math.isfinite, parsed)):
        raise ValueError(f"expected finite numbers, found {list(values)}")
    return parsed


def parse_xyxy_box(values: Sequence[Any]) -> Box:
    """Parse and validate left, top, right and bottom."""
    left, top, right, bottom = parse_floats(values)
    if right < left or bottom < top:
        raise ValueError(f"the box ({left:g}, {top:g}) to ({right:g}, {bottom:g}) has a negative width or height")
    return left, top, right, bottom


def parse_xywh_box(values: Sequence[Any]) -> Box:
    """Parse left, top, width and height as an xyxy box."""
    left, top, width, height = parse_floats(values)
    return parse_xyxy_box([left, top, left + width, top + height])


def compute_bounding_box(points: NDArray[Any]) -> Box:
    """Return the bounding box of [N, 2] `points`."""
    return parse_xyxy_box([*points.min(0), *points.max(0)])


def rotate_box(box: Box, degrees: float, pivot: tuple[float, float]) -> Box:
    """Return the axis-aligned bounding box of `box` rotated clockwise by `degrees` about `pivot`."""
    rotation, centre = cmath.rect(1, math.radians(degrees)), complex(*pivot)
    corners = [(complex(x, y) - centre) * rotation + centre for x in box[::2] for y in box[1::2]]
    xs, ys = [corner.real for corner in corners], [corner.imag for corner in corners]
    return (min(xs), min(ys), max(xs), max(ys)) if degrees else box


def parse_class_name(value: Any) -> str:
    if not (name := "" if value is None else str(value).strip().strip("\0")):
        raise ValueError("a class has no name")
    return normalize("NFC", name)


def normalise_id(value: Any) -> str:
    """Return an id as a string, so that 1, 1.0 and "1" are equal."""
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)


def parse_flag(value: Any) -> bool:
    """Parse a boolean as annotation tools write it."""
    text = str(value or "0").strip().lower()
    if text not in ("", "0", "1", "0.0", "1.0", "false", "true", "unspecified"):
        raise ValueError(f"expected 0 or 1, found '{value}'")
    return text in ("1", "1.0", "true")
