"""Writing frames as an H.264 MP4 video."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from fractions import Fraction
from pathlib import Path
from typing import Any

import av

from sfodkit.runtime.files import write_atomically
from sfodkit.structures import Pixels


@contextmanager
def open_video_writer(path: Path, frame_rate: Fraction) -> Iterator[Callable[[Pixels], None]]:
    """Yield a function that writes a frame. The first frame sets the size, rounded down to even for H.264."""
    with (
        write_atomically(path) as temporary_path,
        temporary_path.open("wb") as file,
        av.open(file, "w", "mp4") as container,
    ):
        stream: Any = container.add_stream("libx264", frame_rate.limit_denominator(1001), {"preset": "veryfast"})

        def write_frame(pixels: Pixels) -> None:
            if not stream.cctx.is_open:
                stream.cctx.height, stream.cctx.width = (max(length // 2 * 2, 2) for length in pixels.shape[:2])
            container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, "rgb24")))

        yield write_frame
        container.mux(stream.encode())
