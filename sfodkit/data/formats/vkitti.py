"""Virtual KITTI 1.3.1 and 2. Neither has an official split, so they are split by scene."""

import re
from abc import abstractmethod
from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

from sfodkit.data.dataset import Object, Sample
from sfodkit.data.formats.base import Format, list_image_refs
from sfodkit.data.formats.kitti import VAN_CHOICES, build_kitti_object
from sfodkit.data.formats.masks import encode_colour, encode_colours, read_mask, remap_ids
from sfodkit.data.formats.parsing import locate_errors, parse_xyxy_box, read_lines, read_table
from sfodkit.data.io.images import ImageRef
from sfodkit.data.io.walking import list_subdirectories
from sfodkit.errors import SfodkitError, build_unknown_name_error
from sfodkit.structures import Mask

VAL_SCENES = (2, 18)  # frames of one scene are near-duplicates, so they stay in one split
BACKGROUNDS = (
    "terrain",
    "sky",
    "tree",
    "vegetation",
    "building",
    "road",
    "guardrail",
    "trafficsign",
    "trafficlight",
    "pole",
)


class VirtualKitti(Format):
    defaults: ClassVar = {"weather": "clone", "van": "keep"}
    background_names = BACKGROUNDS

    @abstractmethod
    def list_scenes(self) -> dict[str, Path]:
        """Return each scene's directory, which has one subdirectory per weather."""

    def iter_sequences(self) -> Iterator[tuple[str, Path]]:
        """Yield the scene name and the weather directory for each scene of the split."""
        split = self.select_split({name: name for name in ("train", "val", "all")})
        for scene, directory in self.list_scenes().items():
            if split == "all" or (int(re.sub(r"\D", "", scene) or 0) in VAL_SCENES) == (split == "val"):
                if self.options["weather"] not in (weathers := list_subdirectories(directory)):
                    raise build_unknown_name_error("weather", self.options["weather"], weathers)
                yield scene, weathers[self.options["weather"]]


class VirtualKitti1(VirtualKitti):
    title = "Virtual KITTI 1.3.1"

    @staticmethod
    def matches_path(path: Path) -> bool:
        return (path / "vkitti_1.3.1_rgb").is_dir()

    def list_scenes(self) -> dict[str, Path]:
        return list_subdirectories(self.path / "vkitti_1.3.1_rgb")

    def list_images(self) -> list[ImageRef]:
        return [image for _, directory in self.iter_sequences() for image in list_image_refs(directory)]

    def read_samples(self) -> Iterator[Sample]:
        van, mask_root = self.get_choice("van", VAN_CHOICES), self.path / "vkitti_1.3.1_scenegt"
        for scene, directory in self.iter_sequences():
            legend = mask_root / f"{scene}_{directory.name}_scenegt_rgb_encoding.txt"
            colours = _read_legend(legend) if legend.is_file() else {}
            tracks = {int(name.partition(":")[2]): colour for name, colour in colours.items() if ":" in name}
            frames = defaultdict(list)
            file = _require_file(self.path / "vkitti_1.3.1_motgt" / f"{scene}_{directory.name}.txt")
            for location, row in read_table(file):
                with locate_errors(file, location):
                    left, top, right, bottom = parse_xyxy_box([row[key] for key in "ltrb"])
                    box = left, top, right + 1, bottom + 1
                    item = build_kitti_object(row["orig_label"], box, van, tracks.get(int(row["tid"])))
                    is_ignored = row["label"] == "DontCare"  # too small, truncated or occluded to be evaluated
                    frames[int(row["frame"])].append(
                        Object(item.name, box, "difficult", item.instance) if is_ignored else item
                    )
            for image in list_image_refs(directory):
                ids = partial(_read_colour_ids, mask_root / scene / directory.name / f"{image.path.stem}.png")
                masks: Any = (
                    {"instances": ids, "backgrounds": partial(remap_ids, ids, _map_background_colours(colours))}
                    if colours
                    else {}
                )
                yield Sample(image, frames[_parse_frame_index(image)], **masks)


class VirtualKitti2(VirtualKitti):
    title = "Virtual KITTI 2"
    defaults: ClassVar = VirtualKitti.defaults | {"camera": "0"}

    @staticmethod
    def matches_path(path: Path) -> bool:
        return any(path.glob("Scene*/*/frames/rgb"))

    def list_scenes(self) -> dict[str, Path]:
        return {
            name: directory for name, directory in list_subdirectories(self.path).items() if name.startswith("Scene")
        }

    def list_images(self) -> list[ImageRef]:
        return [
            image
            for _, directory in self.iter_sequences()
            for image in list_image_refs(self._get_frame_directory(directory, "rgb"))
        ]

    def read_samples(self) -> Iterator[Sample]:
        for _, directory in self.iter_sequences():
            frames = self._read_objects(directory)
            legend = directory / "colors.txt"
            backgrounds = _map_background_colours(_read_legend(legend)) if legend.is_file() else {}
            instances, classes = (
                self._get_frame_directory(directory, f"{kind}Segmentation") for kind in ("instance", "class")
            )
            for image in list_image_refs(self._get_frame_directory(directory, "rgb")):
                frame_index, masks = _parse_frame_index(image), {}
                if instances.is_dir():
                    masks["instances"] = partial(read_mask, instances / f"instancegt_{frame_index:05}.png")
                if classes.is_dir() and backgrounds:
                    masks["backgrounds"] = partial(
                        remap_ids, partial(_read_colour_ids, classes / f"classgt_{frame_index:05}.png"), backgrounds
                    )
                yield Sample(image, frames[frame_index], **masks)  # type: ignore[arg-type]

    def _get_frame_directory(self, directory: Path, kind: str) -> Path:
        return directory / "frames" / kind / f"Camera_{self.get_choice('camera', ('0', '1'))}"

    def _read_objects(self, directory: Path) -> dict[int, list[Object]]:
        van, info, file = (
            self.get_choice("van", VAN_CHOICES),
            _require_file(directory / "info.txt"),
            _require_file(directory / "bbox.txt"),
        )
        with locate_errors(info):
            labels = {int(row["trackID"]): row["label"] for _, row in read_table(info)}
        frames = defaultdict(list)
        for location, row in read_table(file):
            with locate_errors(file, location):
                if (track := int(row["trackID"])) not in labels:
                    raise ValueError(f"track {track} is not in {info.name}")
                left, top, right, bottom = parse_xyxy_box([row[key] for key in ("left", "top", "right", "bottom")])
                if int(row["cameraID"]) == int(self.get_choice("camera", ("0", "1"))):
                    box = left, top, right + 1, bottom + 1  # both ends are included
                    frames[int(row["frame"])].append(build_kitti_object(labels[track], box, van, track + 1))
        return frames


def _require_file(file: Path) -> Path:
    if not file.is_file():
        raise SfodkitError(f"label file not found: {file}; the labels are a separate download")
    return file


def _parse_frame_index(image: ImageRef) -> int:
    with locate_errors(image.path, "its name"):
        return int(image.path.stem.removeprefix("rgb_"))


def _read_legend(file: Path) -> dict[str, int]:
    """Return the colour id by name, from rows of a name, red, green and blue below a header."""
    colours = {}
    for location, line in read_lines(file)[1:]:
        with locate_errors(file, location):
            name, red, green, blue = line.split()
            colours[name.lower()] = encode_colour(int(red), int(green), int(blue))
    return colours


def _map_background_colours(colours: dict[str, int]) -> dict[int, int]:
    return {colours[name]: index for index, name in enumerate(BACKGROUNDS) if name in colours}


def _read_colour_ids(path: Path) -> Mask:
    return encode_colours(ImageRef(path).read(), path)
