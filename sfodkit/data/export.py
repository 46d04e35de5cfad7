"""Writing images and boxes as a dataset that labelling tools and Ultralytics open."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path

import yaml
from torchvision.ops import box_convert

from sfodkit.data.examples import make_names_unique
from sfodkit.data.io.decoding import has_high_bit_depth, open_image
from sfodkit.data.io.images import ImageRef, get_relative_paths, write_image
from sfodkit.data.io.memory import ImageInMemory
from sfodkit.errors import UnreadableImage
from sfodkit.runtime.files import write_atomically, write_json, write_text
from sfodkit.runtime.logging import log, track_progress
from sfodkit.structures import Boxes, Size

NOTICE = "Model-labelled by sfodkit. Correct these boxes before you use them as ground truth."
Labels = Mapping[ImageRef, tuple[Size, Boxes]]


def format_yolo_rows(boxes: Boxes, size: Size, with_scores: bool = False) -> str:
    normalised_boxes = box_convert(boxes.transform((1 / size[1], 1 / size[0])).xyxy, "xyxy", "cxcywh").tolist()
    rows = zip(boxes.labels.tolist(), normalised_boxes, boxes.scores.tolist())
    return "".join(
        f"{label} {' '.join(f'{value:.6f}' for value in [*box, *[score] * with_scores])}\n"
        for label, box, score in rows
    )


def write_dataset(directory: Path, labels: Labels, names: Sequence[str], format: str) -> list[ImageRef]:
    """Write the readable images with their labels, and return those images.

    All go into images/train, since labelling tools flatten subdirectories.
    """
    files = {}
    for image, stem in track_progress(_build_flat_stems(list(labels)).items(), "Writing images"):
        try:
            files[image] = _export_image(image, directory / "images" / "train" / stem)
        except UnreadableImage as error:
            log.warning(f"Skipped: {error}")
    write_labels = _write_yolo if format == "yolo" else _write_coco
    write_labels(directory, files, {image: labels[image] for image in files}, make_names_unique(names))
    return list(files)


def _build_flat_stems(images: Sequence[ImageRef]) -> dict[ImageRef, str]:
    stems = {image: "_".join(name.with_suffix("").parts) for image, name in get_relative_paths(images).items()}
    stems = {image: stem.replace(".", "_").encode(errors="replace").decode() for image, stem in stems.items()}
    if len({stem.casefold() for stem in stems.values()}) == len(stems):
        return stems
    return {image: f"{stem}_{index}" for index, (image, stem) in enumerate(stems.items())}


def _export_image(image: ImageRef, stem: Path) -> Path:
    """Copy an upright 8-bit JPEG or PNG. Re-encode any other image upright, since tools differ in EXIF handling."""
    if image.frame is None and not isinstance(image, ImageInMemory):
        with open_image(image.path) as (header, orientation):  # it reports each OSError as an unreadable input
            suffix = {"JPEG": ".jpg", "PNG": ".png"}.get(str(header.format))
            content = (
                image.path.read_bytes() if suffix and orientation == 1 and not has_high_bit_depth(header) else None
            )
        if suffix and content:
            with write_atomically(stem.with_suffix(suffix)) as temporary_path:
                temporary_path.write_bytes(content)
            return stem.with_suffix(suffix)
    write_image(stem.with_suffix(".jpg"), image.read())
    return stem.with_suffix(".jpg")


def _write_yolo(directory: Path, files: Mapping[ImageRef, Path], labels: Labels, names: Sequence[str]) -> None:
    for image, (size, boxes) in labels.items():
        write_text(directory / "labels" / "train" / f"{files[image].stem}.txt", format_yolo_rows(boxes, size))
    # Ultralytics requires the key `val`, and CVAT imports an image once for each split that lists it.
    splits = "train: images/train\nval: []\n"
    # Every name is quoted, since YAML 1.2 parsers read some that PyYAML leaves plain, such as 1e3, as numbers.
    quoted_names = (yaml.safe_dump(name, default_style='"', allow_unicode=True, width=math.inf) for name in names)
    name_rows = "".join(f"  {label}: {name}" for label, name in enumerate(quoted_names))
    header = f"# {NOTICE}\n# There is no val split. To train in Ultralytics without adding one, pass split=train.\n"
    write_text(directory / "data.yaml", f"{header}{splits}names:\n{name_rows}")


def _write_coco(directory: Path, files: Mapping[ImageRef, Path], labels: Labels, names: Sequence[str]) -> None:
    images, annotations = [], []
    for entry_id, (image, ((height, width), boxes)) in enumerate(labels.items(), 1):
        images.append({"id": entry_id, "file_name": files[image].name, "width": width, "height": height})
        for label, box in zip(boxes.labels.tolist(), box_convert(boxes.xyxy, "xyxy", "xywh").tolist()):
            geometry = {
                "bbox": [round(value, 2) for value in box],
                "area": round(box[2] * box[3], 2),
                "segmentation": [],
            }
            annotations.append({"image_id": entry_id, "category_id": label + 1, "iscrowd": 0} | geometry)
    content = {
        "info": {"description": NOTICE},
        "licenses": [],
        "categories": [{"id": entry_id, "name": name, "supercategory": ""} for entry_id, name in enumerate(names, 1)],
        "images": images,
        "annotations": [{"id": entry_id} | entry for entry_id, entry in enumerate(annotations, 1)],
    }
    write_json(directory / "annotations" / "instances_train.json", content)
