"""Measure the time and peak memory of `sfodkit adapt` on many images, to the first step or to the end."""

import resource
import subprocess
import sys
import time
from itertools import cycle
from pathlib import Path
from tempfile import TemporaryDirectory

import click
from measure import get_peak_memory_gb

from sfodkit.data import list_images

CHILD_SCRIPT = """
import sys
from sfodkit import cli
from torch.optim.optimizer import register_optimizer_step_post_hook

if sys.argv.pop(1) == "True":
    register_optimizer_step_post_hook(lambda *_: sys.exit())
cli.main()
"""


@click.command(help=__doc__)
@click.argument("weights")
@click.argument("images")
@click.argument("options", nargs=-1)
@click.option("--count", "image_count", default=100_000, show_default=True, help="Number of symlinks to IMAGES.")
@click.option("--whole", is_flag=True, help="Run to the end, with the OPTIONS of adapt that follow --.")
def main(weights: str, images: str, options: tuple[str, ...], image_count: int, whole: bool) -> None:
    with TemporaryDirectory() as work_directory:
        (image_directory := Path(work_directory, "images")).mkdir()
        for index, path in zip(range(image_count), cycle([image.path.resolve() for image in list_images(images)])):
            (image_directory / f"{index}{path.suffix}").symlink_to(path)
        arguments = ["adapt", "--weights", weights, f"--tgt={image_directory}", f"--out={work_directory}/run", *options]
        start_time = time.monotonic()
        subprocess.run([sys.executable, "-c", CHILD_SCRIPT, str(not whole), *arguments], check=True)
        peak_gb = get_peak_memory_gb(resource.RUSAGE_CHILDREN)
        milestone = "finished" if whole else "first step done"
        print(f"{image_count} images: {milestone} after {time.monotonic() - start_time:.1f} s, {peak_gb:.2f} GB")


if __name__ == "__main__":
    main()
