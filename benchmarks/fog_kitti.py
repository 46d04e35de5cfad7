"""Write a fogged copy of a KITTI dataset. KITTI has no dense depth, so depth is that of the ground plane."""

import shutil
from pathlib import Path

import click
import numpy as np

from sfodkit.data import list_images
from sfodkit.data.io.images import write_image
from sfodkit.data.scenes import add_fog

HORIZON, DEPTH_AT_UNIT_OFFSET, MAX_DEPTH = 0.46, 3.17, 60.0  # fraction of the image height, metres, metres
BETA = 0.035  # attenuation coefficient, per metre


@click.command(help=__doc__)
@click.argument("clear_directory", type=click.Path(exists=True, path_type=Path))
@click.argument("foggy_directory", type=click.Path(path_type=Path))
def main(clear_directory: Path, foggy_directory: Path) -> None:
    foggy_directory.mkdir(parents=True)
    write_foggy_dataset(clear_directory, foggy_directory)


def write_foggy_dataset(clear_directory: Path, foggy_directory: Path) -> None:
    for directory in (clear_directory / "training").iterdir():
        if directory.name != "image_2":
            shutil.copytree(
                directory,
                foggy_directory / "training" / directory.name,
                copy_function=shutil.copyfile,
                dirs_exist_ok=True,
            )
    for image in list_images(clear_directory):
        pixels = image.read()
        horizon_offset = np.maximum(np.arange(len(pixels)) / len(pixels) - HORIZON, 0.001)
        depth = np.minimum(DEPTH_AT_UNIT_OFFSET / horizon_offset, MAX_DEPTH)[:, None]
        write_image(foggy_directory / image.path.relative_to(clear_directory), add_fog(pixels, depth, BETA))


if __name__ == "__main__":
    main()
