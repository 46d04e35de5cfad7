"""`convert` keeps every page, frame and file."""

from pathlib import Path

import av
import cv2
import numpy as np
import pytest
from layouts import image, write
from PIL import Image, ImageSequence

from sfodkit.api.convert import convert
from sfodkit.data import list_images
from sfodkit.errors import UnreadableImage

RAMP = np.kron(np.arange(0, 256, 17, dtype=np.uint16).reshape(4, 4), np.ones((8, 8), np.uint16))
PAGES = [np.ascontiguousarray(np.rot90(RAMP, turns)) for turns in range(3)]


def test_output_contains_every_file_and_is_valid_input():
    for name in ("labels.csv", "clip.mp4", ".notes", "broken.png", "run/.sfodkit-run", "README"):
        write(f"raw/{name}", name)
    image("raw/a.jpg"), image("raw/run/b.jpg"), Path("raw/empty").mkdir()
    assert convert(Path("raw"), "site/thermal")[0] == 0
    for path in Path("raw").rglob("*"):
        copy = "site/thermal" / path.relative_to("raw")
        assert copy.is_dir() if path.is_dir() else copy.read_bytes() == path.read_bytes()
    assert [item.path.name for item in list_images("site")] == ["a.jpg", "broken.png", "clip.mp4"]


@pytest.mark.parametrize("channels", [1, 3])
def test_every_tiff_page_is_converted(channels):
    expected = [np.dstack([page, page // 17, 255 - page][:channels]) for page in PAGES]
    Path("raw").mkdir()
    cv2.imwritemulti("raw/stack.tif", [expected[0].astype(np.uint8), expected[1] + 7000, expected[2] + 9000])
    assert convert(Path("raw"), "new")[0] == 1
    with Image.open("new/stack.tif") as stack:
        actual = [np.atleast_3d(page)[..., ::-1] for page in ImageSequence.Iterator(stack)]
    assert np.array_equal(actual, expected)


@pytest.mark.parametrize(
    ("name", "codec", "pixel_format"),
    [
        ("a.mkv", "ffv1", "gray16le"),
        ("a.avi", "ffv1", "gray16le"),
        ("a.mp4", "ffv1", "gray16le"),
        ("a.mov", "png", "gray16be"),
        ("a.nut", "ffv1", "gbrp16le"),
        ("a.y4m", "rawvideo", "gray16le"),
    ],
)
def test_narrow_range_16_bit_video_is_rejected_until_converted(name, codec, pixel_format):
    Path("raw").mkdir()
    with av.open(f"raw/{name}", "w", options={"strict": "-1"}) as container:
        stream = container.add_stream(codec, 9, width=32, height=32, pix_fmt=pixel_format)
        for page in PAGES:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(page + 7700, "gray16le")))
        container.mux(stream.encode())
    with pytest.raises(UnreadableImage, match=r"\(frame 2\) has uint16 values from 7700 to 7955.*sfodkit convert"):
        list_images("raw")[2].read()
    assert convert(Path("raw"), "new")[0] == 1
    frames = list_images("new")
    assert np.array_equal([frame.read()[..., 0] for frame in frames], PAGES)
    assert np.array_equal(cv2.VideoCapture(str(frames[0].path)).read()[1][..., 0], PAGES[0])
