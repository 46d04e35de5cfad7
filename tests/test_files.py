"""A write error names the output file and leaves no partial file."""

from contextlib import contextmanager
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest

from sfodkit.data.io.images import write_image
from sfodkit.data.io.video_writer import open_video_writer
from sfodkit.runtime.files import copy_file, write_directory_atomically, write_text

resource = pytest.importorskip("resource")
NOISE = np.random.default_rng(0).integers(0, 256, (256, 256, 3), np.uint8)


@contextmanager
def limit_file_size(byte_count):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (byte_count, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def write_directory(path):
    with write_directory_atomically(path) as directory:
        (directory / "weights").write_bytes(NOISE.tobytes())


def write_video(path):
    with open_video_writer(path, Fraction(25)) as add_frame:
        add_frame(NOISE)


WRITERS = {
    "a.jpg": lambda path: write_image(path, NOISE),
    "a.png": lambda path: write_image(path, NOISE),
    "a.txt": lambda path: write_text(path, "x" * 9000),
    "a.bin": lambda path: copy_file("input.bin", path),
    "a.mp4": write_video,
    "model": write_directory,
}


@pytest.mark.parametrize("name", WRITERS)
def test_write_error_names_output_and_leaves_no_file(name):
    Path("input.bin").write_bytes(NOISE.tobytes())
    with pytest.raises(OSError, match=f"cannot write .*{name}'$") as raised, limit_file_size(2000):
        WRITERS[name](Path("output", name))
    assert "input.bin" not in str(raised.value)
    assert list(Path("output").iterdir()) == []
    WRITERS[name](Path("output", name))
    assert list(Path("output").iterdir()) == [Path("output", name)]
