"""Video frames, indexed in decoding order.

A container's frame count is often missing or wrong, and seeking is often inexact. Frames are therefore counted by
sequential decoding, and a seek is accepted only if the frame's timestamp and checksum match those recorded then.
"""

import hashlib
import math
import threading
import zlib
from collections.abc import Generator, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import cache
from itertools import islice
from pathlib import Path
from typing import Any, ClassVar

import av
import numpy as np

from sfodkit.data.io.archives import is_archive
from sfodkit.data.io.decoding import MAX_PIXELS
from sfodkit.data.io.frame_store import FrameCache
from sfodkit.data.io.video_pixels import convert_frame
from sfodkit.data.io.walking import VIDEO_SUFFIXES
from sfodkit.errors import UnreadableImage
from sfodkit.runtime.logging import log, track_progress
from sfodkit.structures import Pixels

MAX_FRAMES = 1200  # of all videos together, unless a stride is given
MAX_SEQUENTIAL_GAP = 60  # frames; up to this distance, decoding is faster than seeking
NON_VIDEO_DEMUXERS = ("tty", "hls", "dash", "concat", "bin")  # FFmpeg also plays text files and playlists
IMAGE_DEMUXERS = ("mjpeg", "mjpeg_2000")  # these find the JPEGs inside any file, such as a PDF or a TFRecord
Frames = Generator[av.VideoFrame]

_latest_videos: dict[Path, "Video"] = {}


class Video:
    """A video file. Only the most recently read one keeps a decoder open, since a directory may have thousands."""

    store: ClassVar = FrameCache()
    _lock: ClassVar = threading.Lock()
    _cursor: ClassVar[tuple["Video", int, Frames] | None] = None  # video, next frame index, decoder

    def __init__(self, path: Path) -> None:
        self.path = path
        self._frame_count: int | None = None
        self._signatures: dict[int, tuple[int, int]] = {}  # the time stamp and checksum of each listed frame

    def count_packets(self) -> int:
        """Return the number of packets, which approximates the frame count without decoding."""
        with suppress(UnreadableImage, av.FFmpegError), self._open_stream() as stream:
            return sum(packet.size > 0 for packet in stream.container.demux(stream))
        return 0

    def read_frame_rate(self) -> Any:
        with self._open_stream() as stream:
            return stream.average_rate or stream.guessed_rate or 25

    def index_frames(self, stride: int, cache_frames: bool) -> range:
        """Return the index of every `stride`-th frame. With `cache_frames`, store those frames for random access.

        A corrupt video has one frame, and reading it raises the error.
        """
        if self._frame_count is None or (
            cache_frames and not all(map(self.is_frame_cached, range(0, self._frame_count, stride)))
        ):
            self._frame_count = 0
            with suppress(UnreadableImage):
                for index, frame in enumerate(track_progress(self.decode(), f"Reading {self.path.name}", unit="frame")):
                    self._frame_count += 1
                    if index % stride == 0 and frame.pts is not None:
                        self._signatures[index] = frame.pts, _compute_checksum(frame)
                    if (
                        index % stride == 0
                        and cache_frames
                        and self.store.can_store((self, index), frame.width * frame.height)
                    ):
                        with suppress(UnreadableImage):  # reading this frame reports the error
                            self.store.put((self, index), self._convert_frame(frame, index))
        return range(0, max(self._frame_count, 1), stride)

    def is_frame_cached(self, index: int) -> bool:
        return (self, index) in self.store

    def read(self, index: int) -> Pixels:
        if self.is_frame_cached(index):
            return self.store.get((self, index))
        with self._lock:
            owner, position, frames = Video._cursor or (None, 0, self.decode())
            if owner is not self or position > index:
                position, frames = 0, self.decode()
            Video._cursor, frame = None, None
            if index - position > MAX_SEQUENTIAL_GAP and (seek_result := self._seek_frame(index)):
                frame, frames = seek_result
            if (frame := frame or next(islice(frames, index - position, None), None)) is None:
                raise UnreadableImage(f"{self.path} (frame {index}) is unreadable (the video is damaged or ends early)")
            Video._cursor = self, index + 1, frames
            return self._convert_frame(frame, index)

    def _convert_frame(self, frame: av.VideoFrame, index: int) -> Pixels:
        return convert_frame(frame, f"{self.path} (frame {index})")

    def _seek_frame(self, index: int) -> tuple[av.VideoFrame, Frames] | None:
        if index in self._signatures:
            timestamp, checksum = self._signatures[index]
            frames = self.decode(timestamp)
            with suppress(UnreadableImage):
                frame = next((frame for frame in frames if frame.pts is None or frame.pts >= timestamp), None)
                if frame is not None and (frame.pts, _compute_checksum(frame)) == (timestamp, checksum):
                    return frame, frames
        return None

    def decode(self, timestamp: int | None = None) -> Frames:
        """Yield the frames from the keyframe before `timestamp` to the end or a truncation, skipping bad packets."""
        with self._open_stream() as stream:
            stream.cctx.thread_type = "AUTO"
            with suppress(av.FFmpegError):
                if timestamp is not None:
                    stream.container.seek(timestamp, stream=stream)
                for packet in stream.container.demux(stream):
                    with suppress(av.FFmpegError):
                        yield from packet.decode()

    @contextmanager
    def _open_stream(self) -> Iterator[Any]:
        # A file object supports any file name. The empty protocol whitelist stops FFmpeg opening other files or URLs.
        with ExitStack() as stack:
            try:
                file = stack.enter_context(self.path.open("rb"))
                if is_archive(self.path):
                    raise UnreadableImage(f"{self.path} is unreadable (it is an archive, not a video)")
            except OSError as error:
                raise UnreadableImage(f"{self.path} is unreadable ({error})") from error
            try:
                container = stack.enter_context(closing(av.open(file, "r", options={"protocol_whitelist": "none"})))
            except (av.FFmpegError, OSError) as error:
                raise UnreadableImage(f"{self.path} is unreadable (it is not a video, or is damaged)") from error
            stream: Any = container.streams.best("video")
            if stream is None or stream.cctx is None or not self._accepts_demuxer(container.format.name):
                raise UnreadableImage(f"{self.path} is unreadable (it has no video stream)")
            if stream.cctx.width * stream.cctx.height > MAX_PIXELS:
                raise UnreadableImage(f"{self.path} has frames past the limit of {MAX_PIXELS:,} pixels")
            yield stream

    def _accepts_demuxer(self, name: str) -> bool:
        return name not in NON_VIDEO_DEMUXERS and (
            name not in IMAGE_DEMUXERS or self.path.suffix.lower() in VIDEO_SUFFIXES
        )


def open_video(path: Path) -> Video:
    """Return the same `Video`, with its stored frames, until the file's content changes."""
    path = path.absolute()
    with suppress(OSError):  # the stored frames outlast a file that is deleted or becomes unreadable
        status = path.stat()
        digest = _hash_file(path, (status.st_size, status.st_mtime_ns, status.st_ctime_ns))
        _latest_videos[path] = _get_video(path, digest)
    return _latest_videos.get(path) or Video(path)


def list_frames(paths: Sequence[Path], stride: int | None, every_frame: bool) -> dict[Path, range]:
    """Return the frame indices by video. Without `stride` or `every_frame`, they are subsampled to MAX_FRAMES."""
    videos = {path: open_video(path) for path in paths}
    if stride is None and not every_frame:
        total = sum(video.count_packets() for video in videos.values())
        if (stride := math.ceil(total / MAX_FRAMES)) > 1:
            log.info(f"Taking one frame in {stride} of about {total:,}; add :stride=N to the path to change this")
    return {path: video.index_frames(stride or 1, cache_frames=not every_frame) for path, video in videos.items()}


@cache
def _hash_file(path: Path, _status: tuple[int, ...]) -> bytes:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").digest()


@cache
def _get_video(path: Path, _digest: bytes) -> Video:
    return Video(path)


def _compute_checksum(frame: av.VideoFrame) -> int:
    plane = frame.planes[0]
    rows = np.frombuffer(memoryview(plane), np.uint8).reshape(plane.height, -1)
    return zlib.crc32(rows[::4, : plane.width].tobytes())
