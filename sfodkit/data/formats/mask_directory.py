"""A directory of precomputed foreground masks, one per image."""

import os
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from sfodkit.data.formats.masks import read_foreground
from sfodkit.data.io.images import ImageRef
from sfodkit.data.io.walking import find_files
from sfodkit.data.splits import are_conflicting_subsets
from sfodkit.errors import SfodkitError, format_names
from sfodkit.structures import Mask

MAX_ASPECT_CHANGE = 0.05
PathParts = tuple[str, ...]


def get_mask_paths(images: Sequence[ImageRef]) -> dict[ImageRef, Path]:
    """Return each image's mask path: its path under the common root of `images`, with .png appended."""
    root = os.path.commonpath([image.path.absolute().parent for image in images])
    return {image: Path(f"{_get_lookup_path(image).relative_to(root)}.png") for image in images}


class MaskDirectory:
    """Looks up masks by image path.

    The mask of `a/b.jpg` is `b.png` or `b.jpg.png`, in `a/` if names repeat. The mask of a video frame is
    `clip.mp4/000012.png`.
    """

    def __init__(self, directory: Path, images: Sequence[ImageRef]) -> None:
        masks: dict[PathParts, list[Path]] = defaultdict(list)
        for file in find_files(directory):
            parts = file.relative_to(directory).with_suffix("").parts
            for start in range(len(parts)):
                masks[parts[start:]].append(file)
        self.files = {image: mask_file for image in images if (mask_file := _find_mask(image, masks))}
        if missing := [image for image in images if image not in self.files]:
            raise SfodkitError(
                f"{directory} has no mask for {len(missing)} of {len(images)} images, such as {missing[0]}; a mask "
                "must have its image's name, and an image without objects needs an all-zero mask"
            )
        image_by_file: dict[Path, ImageRef] = {}
        for image, file in self.files.items():
            if image_by_file.setdefault(file, image) != image:
                raise SfodkitError(
                    f"{file} matches both {image_by_file[file]} and {image}; keep the images' subdirectories"
                )

    def read(self, image: ImageRef) -> Mask:
        mask, (height, width) = read_foreground(self.files[image]), image.size()
        rows, columns = mask.shape
        if abs(rows - columns * height / width) > max(MAX_ASPECT_CHANGE * rows, 1):
            raise SfodkitError(
                f"{self.files[image]} is {columns}x{rows}, which is not the shape of its {width}x{height} image"
            )
        return mask


def _get_lookup_path(image: ImageRef) -> Path:
    path = image.path.absolute()
    return path if image.frame is None else path / f"{image.frame:06}"


def _find_mask(image: ImageRef, masks: dict[PathParts, list[Path]]) -> Path | None:
    """Return the mask whose path has the longest common suffix with the path of `image`."""
    *directories, name = _get_lookup_path(image).parts
    for start in range(len(directories) + 1):
        for file_name in (name, Path(name).stem):
            files = masks.get((*directories[start:], file_name), [])
            if files := [
                file
                for file in files
                if start < len(directories) or not are_conflicting_subsets(file.parent.name, directories[-1])
            ]:
                depth = min(len(file.parts) for file in files)
                shallowest = [file for file in files if len(file.parts) == depth]
                if len(shallowest) > 1:
                    raise SfodkitError(f"several masks match {image}: {format_names(shallowest)}")
                return shallowest[0]
    return None
