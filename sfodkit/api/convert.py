"""Writing 8-bit copies of high-bit-depth images and videos, such as thermal imagery."""

from pathlib import Path

from sfodkit.data.io.eight_bit import convert_image, convert_video
from sfodkit.data.io.walking import IMAGE_SUFFIXES, VIDEO_SUFFIXES, walk_all
from sfodkit.errors import UnreadableImage
from sfodkit.runs.directory import create_output_directory
from sfodkit.runtime.files import INTERNAL_PREFIX, RUN_MARKER, PathLike, copy_file
from sfodkit.runtime.logging import log, track_progress


def convert(source: Path, out: PathLike | None) -> tuple[int, Path]:
    """Copy `source` with every high-bit-depth page and frame stretched to 0..255.

    Returns the number of converted files and the output directory.
    """
    paths = [path for path in walk_all(source) if not path.relative_to(source).parts[0].startswith(INTERNAL_PREFIX)]
    converted_count = 0
    with create_output_directory(out, "convert") as output_directory:
        for path in track_progress(paths, "Converting", unit="file"):
            destination = output_directory / path.relative_to(source)
            if path.is_dir():
                destination.mkdir(parents=True, exist_ok=True)
            elif not path.is_file():
                log.warning(f"Skipped {path}: it is a broken link, a special file or no longer exists")
            elif _convert_file(path, destination):
                converted_count += 1
            else:
                copy_file(path, destination)
        (output_directory / RUN_MARKER).unlink()  # a complete copy is input for the other commands
    return converted_count, output_directory


def _convert_file(path: Path, destination: Path) -> bool:
    try:
        if path.suffix.lower() in IMAGE_SUFFIXES:
            return convert_image(path, destination)
        return path.suffix.lower() in VIDEO_SUFFIXES and convert_video(path, destination)
    except UnreadableImage as error:
        log.warning(f"Copied without conversion: {error}")
        return False
