"""Writing 8-bit copies of high-bit-depth images and videos. Each page or frame is stretched by its own range."""

from collections.abc import Iterator
from contextlib import closing
from itertools import chain
from pathlib import Path
from typing import Any

import av
import numpy as np
from PIL import Image, ImageSequence
from PIL.TiffImagePlugin import AppendingTiffWriter

from sfodkit.data.io.decoding import (
    check_pixel_count,
    compute_value_range,
    has_high_bit_depth,
    open_image,
    read_high_bit_values,
)
from sfodkit.data.io.video import Video
from sfodkit.data.io.video_pixels import get_sensor_values, has_sensor_depth
from sfodkit.runtime.files import write_atomically, write_buffered
from sfodkit.runtime.logging import log
from sfodkit.structures import Mask

FFV1_CONTAINERS = {".avi": "avi", ".mkv": "matroska", ".mp4": "mp4", ".nut": "nut"}
BIG_TIFF_BYTES = 3 << 30  # a classic TIFF ends at 4 GiB


class _TiffPageWriter(AppendingTiffWriter):
    def close(self) -> None:
        """`newFrame` completes each page. Pillow would seek in the closed file when the writer is collected."""


def convert_image(source: Path, destination: Path) -> bool:
    """Write every page of `source` in its own format. Returns False, and writes nothing, if all are 8-bit."""
    with open_image(source) as (image, _):
        image_format = image.format
        if not any(map(has_high_bit_depth, ImageSequence.Iterator(image) if image_format == "TIFF" else [image])):
            return False
        output_bytes = getattr(image, "n_frames", 1) * image.width * image.height * len(image.getbands())
    pages = _read_stretched_pages(source)
    if image_format == "TIFF":  # a stack may exceed the memory, so its pages are streamed
        with (
            write_atomically(destination, sync=False) as path,
            path.open("w+b") as file,
            _TiffPageWriter(file) as writer,
        ):
            for page in pages:
                page.save(writer, "TIFF", big_tiff=output_bytes > BIG_TIFF_BYTES)
                writer.newFrame()
    else:
        first, *others = pages
        with write_buffered(destination, sync=False) as buffer:
            first.save(buffer, image_format, save_all=bool(others), append_images=others)
    return True


def convert_video(source: Path, destination: Path) -> bool:
    """Write `source` as lossless FFV1. Returns False, and writes nothing, if it does not hold sensor values."""
    video = Video(source)
    with closing(video.decode()) as frames:
        if (first := next(frames, None)) is None or not has_sensor_depth(first.format):
            return False
        if destination.suffix.lower() not in FFV1_CONTAINERS:
            destination = destination.with_name(f"{destination.name}.mkv")
            log.info(f"Writing {source} as {destination.name}, since its container cannot hold FFV1")
        container_format, frame_rate = FFV1_CONTAINERS[destination.suffix.lower()], video.read_frame_rate()
        with (
            write_atomically(destination) as path,
            path.open("wb") as file,
            av.open(file, "w", container_format) as container,
        ):
            stream: Any = container.add_stream("ffv1", frame_rate)
            for frame in chain([first], frames):
                pixels = _stretch_to_uint8(get_sensor_values(frame))
                if not stream.cctx.is_open:
                    stream.cctx.height, stream.cctx.width = pixels.shape[:2]
                    stream.cctx.pix_fmt = "gray" if pixels.ndim == 2 else "bgr0"
                output_frame = av.VideoFrame.from_ndarray(pixels, "gray" if pixels.ndim == 2 else "rgb24")
                container.mux(stream.encode(output_frame))
            container.mux(stream.encode())
    return True


def _read_stretched_pages(path: Path) -> Iterator[Image.Image]:
    """Yield the 8-bit pages of `path`. As a generator, it keeps the caller's write errors out of `open_image`."""
    with open_image(path) as (image, orientation):
        for page in ImageSequence.Iterator(image):
            check_pixel_count(page, path)
            if page.format == "TIFF" and not has_high_bit_depth(page):
                yield page.copy()
            else:
                yield Image.fromarray(_stretch_to_uint8(read_high_bit_values(page, orientation, path)))


def _stretch_to_uint8(values: Mask) -> Mask:
    low, high = compute_value_range(values)
    scaled = (np.nan_to_num(values.astype(np.float32)).clip(low, high) - low) * (255 / ((high - low) or 1))
    return scaled.round().astype(np.uint8)
