"""Teledyne FLIR's ADAS datasets: version 2, version 1.3, and the aligned pairs made from it."""

from pathlib import Path
from typing import ClassVar

from sfodkit.data.formats.coco import Coco
from sfodkit.data.formats.voc import Voc
from sfodkit.errors import SfodkitError

BANDS = ("infrared", "visible")


class Flir(Coco):
    title = "FLIR"
    defaults: ClassVar = {"images": "", "band": "infrared"}

    @staticmethod
    def matches_path(path: Path) -> bool:
        return (
            any(path.glob("images_thermal_*/")) or any(path.glob("images_rgb_*/")) or any(path.glob("*/thermal_8_bit"))
        )

    @classmethod
    def may_contain_labels(cls, path: Path) -> bool:
        return False

    def find_label_files_by_split(self) -> dict[str, Path]:
        band = self.get_choice("band", BANDS)
        prefix = "images_thermal_" if band == "infrared" else "images_rgb_"
        files = {
            directory.name.removeprefix(prefix): directory / "coco.json" for directory in self.path.glob(f"{prefix}*/")
        }
        if band == "infrared" and not files:
            files = {
                thermal_directory.parent.name: thermal_directory.parent / "thermal_annotations.json"
                for thermal_directory in self.path.glob("*/thermal_8_bit")
            }
        if not files:
            raise SfodkitError(f"{self.path} has no labelled {band} images; version 2 has them in {prefix}train")
        return files

    def find_split_directories(self) -> list[Path]:
        return (
            super().find_split_directories() if self.file.name == "coco.json" else [self.file.parent / "thermal_8_bit"]
        )


class AlignedFlir(Voc):
    """Pairs of NAME_PreviewData.jpeg and NAME_RGB.jpg that share one label file."""

    title = "FLIR aligned"
    defaults: ClassVar = {"year": "all", "band": "infrared"}

    @staticmethod
    def matches_path(path: Path) -> bool:
        return (path / "JPEGImages").is_dir() and any(path.glob("align_*.txt"))

    @classmethod
    def may_contain_labels(cls, path: Path) -> bool:
        return False

    def get_image_stem(self, listed_stem: str) -> str:
        return (
            listed_stem if self.get_choice("band", BANDS) == "infrared" else listed_stem.replace("_PreviewData", "_RGB")
        )

    @classmethod
    def find_image_sets(cls, root: Path) -> dict[str, Path]:
        return {file.stem.removeprefix("align_"): file for file in root.glob("align_*.txt")}
