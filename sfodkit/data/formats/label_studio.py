"""Label Studio's native JSON: a list of tasks, with boxes in per cent of the image size."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from sfodkit.data.dataset import Object, Sample
from sfodkit.data.formats.indexed import IndexedFormat
from sfodkit.data.formats.parsing import (
    locate_errors,
    parse_class_name,
    parse_floats,
    parse_xywh_box,
    read_header,
    read_json,
    rotate_box,
)
from sfodkit.data.io.images import ImageRef


class LabelStudio(IndexedFormat):
    title = "Label Studio"
    has_priority = True
    suffix = ".json"

    @staticmethod
    def matches_path(path: Path) -> bool:
        return path.suffix.lower() == ".json" and path.is_file() and LabelStudio.contains_labels(path)

    @staticmethod
    def contains_labels(file: Path) -> bool:
        header = read_header(file).lstrip(b"\xef\xbb\xbf \t\r\n")
        return header.startswith(b"[") and any(key in header for key in (b'"annotations"', b'"predictions"'))

    def load_content(self) -> list[dict[str, Any]]:
        """Return the annotated tasks. Tasks with only model predictions are excluded."""
        tasks = read_json(self.file)
        with locate_errors(self.file):
            annotated_tasks = [task for task in tasks if _get_last_annotation(task)]
        self.left_out["tasks that nobody has labelled"] = len(tasks) - len(annotated_tasks)
        return annotated_tasks

    def list_image_names(self) -> list[str]:
        with locate_errors(self.file, "data"):
            urls = [task["data"].get("image") or next(iter(task["data"].values()), "") for task in self.content]
            return [unquote(url.rpartition("?d=")[2].partition("?")[0]) for url in urls]

    def read_samples(self) -> Iterator[Sample]:
        for task, path in self.pair_with_images(self.content):
            image, objects = ImageRef(path), []
            height, width = size = image.size()
            with locate_errors(self.file, f"task {task.get('id')}"):
                for value in (region["value"] for region in _get_last_annotation(task)["result"] if "value" in region):
                    if not value.get("rectanglelabels"):
                        self.left_out["regions that are no labelled rectangles"] += 1
                        continue
                    x, y, box_width, box_height = parse_floats(
                        [value[dimension] for dimension in ("x", "y", "width", "height")]
                    )
                    box = parse_xywh_box(
                        [x * width / 100, y * height / 100, box_width * width / 100, box_height * height / 100]
                    )
                    box = rotate_box(box, float(value.get("rotation") or 0), box[:2])
                    objects.append(Object(parse_class_name(value["rectanglelabels"][0]), box))
            yield Sample(image, objects, size)


def _get_last_annotation(task: dict[str, Any]) -> Any:
    return next(
        (annotation for annotation in reversed(task.get("annotations") or []) if not annotation.get("was_cancelled")),
        None,
    )
