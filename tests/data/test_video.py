import os
from dataclasses import replace
from fractions import Fraction
from pathlib import Path

import av
import cv2
import numpy as np
import pytest
from layouts import write

from sfodkit.data import list_images
from sfodkit.data.io import frame_store, video
from sfodkit.data.io.video_pixels import select_color_conversion
from sfodkit.errors import SfodkitError, UnreadableImage

BITS = 8


def write_video(name, frame_count=150, codec="libx264", variable_frame_rate=False, rotation=0, **options):
    """Write a video in which frame i shows i in binary, least significant bit first."""
    Path(name).parent.mkdir(exist_ok=True)
    with av.open(name, "w", **options) as container:
        stream = container.add_stream(codec, 25, width=16 * BITS, height=32, gop_size=12)
        stream.cctx.pix_fmt = "yuvj420p" if codec == "mjpeg" else "yuv420p"
        if rotation:
            stream.set_display_rotation(rotation)
        for index in range(frame_count):
            row = np.repeat([255 * (index >> bit & 1) for bit in range(BITS)], 16).astype(np.uint8)
            frame = av.VideoFrame.from_ndarray(np.tile(row, (32, 1)), "gray")
            frame.pts, frame.time_base = index + variable_frame_rate * 5 * max(index - 40, 0), Fraction(1, 25)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return name


def decode_indices(frames):
    return [
        sum(int(intensity > 127) << bit for bit, intensity in enumerate(frame.read()[16, 8::16, 0])) for frame in frames
    ]


@pytest.mark.parametrize("cached", [True, False], ids=["cached", "seeking"])
@pytest.mark.parametrize(
    ("name", "video_options"),
    [
        ("uneven.mp4", {"variable_frame_rate": True}),
        ("no-duration.mkv", {"options": {"live": "1"}}),
        ("camera.MTS", {"format": "mpegts"}),
        ("no-stamps.h264", {}),
        ("reordered.avi", {}),
        ("old.mpg", {"codec": "mpeg2video"}),
        ("recorder.bak", {"format": "matroska"}),
    ],
)
def test_random_access_returns_correct_frames(name, video_options, cached):
    frames = list_images(write_video(name, **video_options), every_frame=not cached)
    order = np.random.default_rng(0).permutation(150)[:30].tolist()
    assert len(frames) == 150
    assert decode_indices(frames[index] for index in order) == order


def test_latin_1_file_name_works_with_stride():
    name = Path(write_video("clip.mp4", 10)).rename(os.fsdecode(b"caf\xe9.mp4"))
    assert decode_indices(list_images(f"{name}:stride=4")[::-1]) == [8, 4, 0]


def test_non_utf_8_tags_are_ignored():
    clip = Path(write_video("clip.mp4", 10))
    assert b"VideoHandler" in clip.read_bytes()
    clip.write_bytes(clip.read_bytes().replace(b"VideoHandler", b"Vid\xe9oHandler"))
    assert decode_indices(list_images(clip)) == list(range(10))


def test_long_videos_are_subsampled_into_bounded_cache(monkeypatch):
    monkeypatch.setattr(video, "MAX_FRAMES", 30)
    monkeypatch.setattr(video.Video, "store", frame_store.FrameCache())
    monkeypatch.setattr(frame_store, "MAX_CACHE_BYTES", 20_000)
    files = [write_video("clips/a.mp4", 200), write_video("clips/b.mkv", 100)]
    for source in ("clips", files):
        assert decode_indices(list_images(source)[::-1]) == [*range(0, 200, 10), *range(0, 100, 10)][::-1]
    assert 0 < video.Video.store.used <= 20_000
    assert len(list_images("clips:stride=1")) == len(list_images("clips", every_frame=True)) == 300


def test_display_rotation_matches_opencv():
    pixels = list_images(write_video("phone.mp4", 3, rotation=-90))[1].read()
    capture = cv2.VideoCapture("phone.mp4")
    assert pixels.shape == (16 * BITS, 32, 3)
    assert np.abs(pixels.astype(int) - [capture.read()[1] for _ in range(2)][1]).max() <= 2


def test_truncated_video_yields_remaining_frames():
    data = Path(write_video("cut.ts", codec="mpeg2video")).read_bytes()
    Path("cut.ts").write_bytes(data[: len(data) // 2])
    frames = list_images("cut.ts")
    assert 50 < len(frames) < 100
    assert decode_indices(frames[:-3]) == list(range(len(frames) - 3))


def test_non_video_files_are_rejected():
    with pytest.raises(UnreadableImage, match=r"broken\.mp4"):
        list_images(write("broken.mp4", "x"))[0].read()
    playlist = f"ffconcat version 1.0\nfile {write_video('other.mp4', 3)}\n"
    with pytest.raises(UnreadableImage):
        list_images(write("playlist.mp4", playlist))[0].read()
    with pytest.raises(SfodkitError, match="is not an image, a video"):
        list_images(write("notes.nfo", "some words\n" * 200))


def test_frame_cache_depends_on_content_not_metadata():
    frames, path = list_images(write_video("clip.mp4", 10)), Path("clip.mp4")
    for change in (lambda: path.chmod(0o600), lambda: os.utime(path, (0, 0)), lambda: os.link(path, "link.mp4")):
        change()
        assert not frames[5].is_streamed
    write_video("clip.mp4", 10, rotation=90)
    assert frames[5].read().shape == (16 * BITS, 32, 3)


def test_deleted_video_loses_only_uncached_frames():
    frames = list_images(f"{write_video('clip.mp4', 10)}:stride=2")
    Path("clip.mp4").unlink()
    assert decode_indices(frames) == [0, 2, 4, 6, 8]
    uncached = replace(frames[0], frame=1)
    assert uncached.is_streamed
    with pytest.raises(UnreadableImage, match=r"clip\.mp4"):
        uncached.read()


@pytest.mark.parametrize(
    ("pixel_format", "primaries", "transfer", "matrix", "color_range"),
    [
        pytest.param("yuv420p10le", 9, 18, 9, 1, id="HLG", marks=pytest.mark.slow),
        ("yuv420p10le", 1, 1, 1, 2),
        ("yuv420p10le", 2, 2, 9, 1),
        ("yuv420p", 5, 6, 5, 2),
        ("gray16le", 2, 2, 2, 0),
    ],
)
def test_colours_match_opencv(pixel_format, primaries, transfer, matrix, color_range):
    pixels = cv2.resize(np.random.default_rng(0).integers(0, 256, (4, 8, 3), np.uint8), (128, 64))
    frame = av.VideoFrame.from_ndarray(pixels, "rgb24").reformat(format=pixel_format)
    with av.open("clip.mkv", "w") as container:
        stream = container.add_stream("ffv1", 10, width=128, height=64, pix_fmt=pixel_format)
        for target in (stream.cctx, frame):
            target.color_primaries, target.color_trc = primaries, transfer
            target.colorspace, target.color_range = matrix, color_range
        container.mux(stream.encode(frame))
        container.mux(stream.encode())
    expected = cv2.VideoCapture("clip.mkv").read()[1][..., ::-1]
    assert np.abs(list_images("clip.mkv")[0].read().astype(int) - expected).max() <= 1


@pytest.mark.parametrize(
    ("primaries", "transfer", "expected"),
    [
        (9, 16, {"dst_color_primaries": 1, "dst_color_trc": 1}),
        (12, 13, {"dst_color_primaries": 1, "dst_color_trc": 13}),
        (6, 6, {}),
    ],
    ids=["PQ", "Display P3", "BT.601"],
)
def test_only_hdr_and_wide_gamuts_are_mapped(primaries, transfer, expected):
    assert select_color_conversion(primaries, transfer) == expected
