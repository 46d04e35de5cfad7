"""COCO JSON, with instance or panoptic labels."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

from sfodkit.data.dataset import Object, Sample
from sfodkit.data.formats.indexed import IndexedFormat
from sfodkit.data.formats.masks import encode_colours, merge_instance_masks, read_mask, remap_ids
from sfodkit.data.formats.parsing import (
    locate_errors,
    normalise_id,
    parse_class_name,
    parse_flag,
    parse_floats,
    parse_xywh_box,
    read_header,
    read_json,
)
from sfodkit.data.formats.rle import decode_segmentation
from sfodkit.data.io.images import ImageRef
from sfodkit.data.io.walking import IMAGE_SUFFIXES, list_files, list_subdirectories
from sfodkit.data.splits import get_split_role
from sfodkit.errors import SfodkitError
from sfodkit.structures import Mask, Size

LABEL_KINDS = ("instances", "panoptic")
OTHER_TASK_PREFIXES = ("captions_", "person_keypoints_", "stuff_", "image_info_")  # the official download has these too
LABEL_FILE_PREFIXES = ("_annotations.coco.json", "instances_", "panoptic_")
HEADER_KEYS = (b'"images"', b'"annotations"', b'"categories"', b'"licenses"')
MAX_NORMALISED_COORDINATE = 2.0  # the largest coordinate of a normalised cxcywh box that is parsed as xywh


class Coco(IndexedFormat):
    title = "COCO"
    defaults: ClassVar = {"images": "", "labels": "instances"}
    suffix = ".json"

    @staticmethod
    def matches_path(path: Path) -> bool:
        if not path.is_dir():
            return path.suffix.lower() == ".json"
        roles = set(map(get_split_role, [*list_subdirectories(path), *list_subdirectories(path / "images")]))

        def is_split_label_file(file: Path) -> bool:
            """Return whether `file` labels a split. It is opened if that has no directory or it may be a sidecar."""
            role = Coco.get_named_role(file, path)
            return bool(role) and ((role in roles and not _is_sidecar(file)) or Coco.contains_labels(file))

        return any(
            file.name.startswith(LABEL_FILE_PREFIXES) or is_split_label_file(file)
            for file in Coco.find_nearby_files(path)
        )

    @staticmethod
    def contains_labels(file: Path) -> bool:
        return any(map(read_header(file).__contains__, HEADER_KEYS))

    def list_candidate_files(self) -> list[Path]:
        files = [file for file in super().list_candidate_files() if not file.name.startswith(OTHER_TASK_PREFIXES)]
        panoptic = [file for file in files if file.name.startswith("panoptic_")]
        instances = [file for file in files if file not in panoptic]
        return (panoptic if self.get_choice("labels", LABEL_KINDS) == "panoptic" else instances) or files

    def list_image_names(self) -> list[str]:
        with locate_errors(self.file, "images"):
            return [(entry["id"], entry["file_name"].strip())[1] for entry in self.content["images"]]

    def read_samples(self) -> Iterator[Sample]:
        content = self.content
        with locate_errors(self.file, "categories"):
            categories = {normalise_id(entry["id"]): entry for entry in content["categories"]}
            panoptic = any("segments_info" in entry for entry in content["annotations"][:1])
            stuff = [key for key, entry in categories.items() if panoptic and not parse_flag(entry.get("isthing", 1))]
            names = {key: parse_class_name(entry["name"]) for key, entry in categories.items()}
            excluded_ids = stuff if panoptic else _find_empty_parents(categories, content["annotations"])
        self.categories = {key: name for key, name in names.items() if key not in excluded_ids}
        self.background_names = tuple(names[key] for key in stuff)
        annotations_by_image, samples = self._group_annotations(content), []
        for image, path in self.pair_with_images(content["images"]):
            with locate_errors(self.file, f"image {image['id']}"):
                height, width = map(int, parse_floats([image.get(dimension) or 0 for dimension in ("height", "width")]))
            entries = annotations_by_image[normalise_id(image["id"])]
            if panoptic:
                objects, masks = self._parse_panoptic(entries, names, stuff)
            else:
                objects, masks = self._parse_instances(entries, names, ImageRef(path), (height, width))
            samples.append(Sample(ImageRef(path), objects, (height, width), image["id"], **masks))
        if (
            0
            < max((max(item.box) for sample in samples for item in sample.objects), default=0)
            <= MAX_NORMALISED_COORDINATE
        ):
            raise SfodkitError(
                f"{self.file}: the boxes are fractions of the image's size, but COCO's are [left, top, width, height] "
                "in pixels; multiply them by each image's width and height"
            )
        yield from samples

    def load_content(self) -> dict[str, Any]:
        content = read_json(self.file)
        if not isinstance(content, dict) or not isinstance(content.get("images"), list):
            raise SfodkitError(
                f"{self.file} is not a COCO, BDD100k or Label Studio label file: it has no list of images; export the "
                "labels as COCO, YOLO or Pascal VOC"
            )
        return content

    def _group_annotations(self, content: dict[str, Any]) -> dict[str, list[tuple[str, Any]]]:
        annotations_by_image: dict[str, list[tuple[str, Any]]] = defaultdict(list)
        with locate_errors(self.file, "images"):
            assign_image_ids = {normalise_id(image["id"]) for image in content["images"]}
        if len(assign_image_ids) < len(content["images"]):
            raise SfodkitError(f"{self.file}: two images have the same id")
        for position, entry in enumerate(content["annotations"], 1):
            with locate_errors(self.file, location := f"annotation {position}"):
                if normalise_id(entry["image_id"]) not in assign_image_ids:
                    raise ValueError(f"image_id {entry['image_id']} is not among the images")
                annotations_by_image[normalise_id(entry["image_id"])].append((location, entry))
        return annotations_by_image

    def _parse_object(self, entry: dict[str, Any], names: dict[str, str], instance: int) -> Object:
        if normalise_id(entry["category_id"]) not in names:
            raise ValueError(f"category_id {entry['category_id']} is not among the categories")
        kind = (
            "crowd"
            if parse_flag(entry.get("iscrowd"))
            else "difficult"
            if parse_flag(entry.get("ignore"))
            else "object"
        )
        return Object(names[normalise_id(entry["category_id"])], parse_xywh_box(entry["bbox"]), kind, instance)  # type: ignore[arg-type]

    def _parse_instances(
        self, entries: Sequence[Any], names: dict[str, str], image: ImageRef, size: Size
    ) -> tuple[list[Object], Any]:
        objects = []
        for instance, (location, entry) in enumerate(entries, 1):
            with locate_errors(self.file, location):
                objects.append(self._parse_object(entry, names, instance))
        segmentations = [entry.get("segmentation") for _, entry in entries]
        read_instances = partial(_decode_instances, self.file, image, size, segmentations)
        return objects, {"instances": read_instances} if segmentations and all(segmentations) else {}

    def _parse_panoptic(
        self, entries: Sequence[Any], names: dict[str, str], stuff: list[str]
    ) -> tuple[list[Object], Any]:
        objects, masks = [], {}
        for location, entry in entries:
            with locate_errors(self.file, location):
                backgrounds = {}
                for segment in entry["segments_info"]:
                    if (category := normalise_id(segment["category_id"])) in stuff:
                        backgrounds[int(segment["id"])] = stuff.index(category)
                    else:
                        objects.append(self._parse_object(segment, names, int(segment["id"])))
                ids = partial(_read_segment_ids, self.file.with_suffix("") / entry["file_name"])
                masks = {"instances": ids, "backgrounds": partial(remap_ids, ids, backgrounds)}
        return objects, masks


def _find_empty_parents(categories: dict[str, Any], annotations: Sequence[Any]) -> list[str]:
    """Return the ids of parent categories without annotations. Roboflow lists its project as one."""
    parents = {entry.get("supercategory") for entry in categories.values() if entry.get("supercategory") != "none"}
    root_ids = [
        key
        for key, category in categories.items()
        if category.get("supercategory") == "none" and category["name"] in parents
    ]
    return [key for key in root_ids if all(normalise_id(entry.get("category_id")) != key for entry in annotations)]


def _read_segment_ids(path: Path) -> Mask:
    return encode_colours(read_mask(path), path)


def _decode_instances(file: Path, image: ImageRef, size: Size, segmentations: Sequence[Any]) -> Mask:
    size = size if all(size) else image.size()
    with locate_errors(file, f"a segmentation of {image.path.name}"):
        return merge_instance_masks((decode_segmentation(segmentation, size) for segmentation in segmentations), size)


def _is_sidecar(file: Path) -> bool:
    directories = () if get_split_role(file.stem) else (file.parent, file.parent.parent / "images")
    return any(image.stem == file.stem for directory in directories for image in list_files(directory, IMAGE_SUFFIXES))
