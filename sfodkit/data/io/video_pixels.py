"""Converting decoded video frames to the pixels that OpenCV gives Ultralytics."""

import threading
from functools import lru_cache
from typing import Any

import av
import cv2
import numpy as np
from av.video.reformatter import ColorPrimaries, ColorTrc, VideoReformatter

from sfodkit.data.io.decoding import check_eight_bit_range
from sfodkit.errors import UnreadableImage
from sfodkit.structures import Mask, Pixels

HDR_TRANSFERS = (ColorTrc.SMPTE2084, ColorTrc.ARIB_STD_B67)  # PQ and HLG
WIDE_GAMUT_PRIMARIES = (
    ColorPrimaries.FILM,
    ColorPrimaries.BT2020,
    ColorPrimaries.SMPTE428,
    ColorPrimaries.SMPTE431,
    ColorPrimaries.SMPTE432,
    ColorPrimaries.EBU3213,
)
MAX_DISPLAY_BITS = 12

_reformatter_lock = threading.Lock()


def convert_frame(frame: av.VideoFrame, name: str) -> Pixels:
    """Return upright 8-bit RGB. `name` identifies the frame in an error message."""
    try:
        if has_sensor_depth(frame.format):
            check_eight_bit_range(get_sensor_values(frame), name)
        color_options = select_color_conversion(frame.color_primaries, frame.color_trc)
        with _reformatter_lock:
            reformatter = _get_reformatter(
                frame.width, frame.height, frame.format.name, frame.color_primaries, frame.color_trc
            )
            # The same conversion as OpenCV's: FFmpeg rounds 10-bit video differently for rgb24.
            bgr_frame = reformatter.reformat(frame, format="bgr24", interpolation="BICUBIC", **color_options)
    except av.FFmpegError as error:
        raise UnreadableImage(f"{name} cannot be converted from {frame.format.name} to RGB ({error})") from error
    return _rotate_upright(cv2.cvtColor(bgr_frame.to_ndarray(), cv2.COLOR_BGR2RGB), frame)


def select_color_conversion(primaries: int, transfer: int) -> dict[str, Any]:
    """Return the `reformat` options that map HDR and wide gamuts to BT.709, as FFmpeg does under OpenCV."""
    is_hdr, is_wide_gamut = transfer in HDR_TRANSFERS, primaries in WIDE_GAMUT_PRIMARIES
    if not is_hdr and not is_wide_gamut:
        return {}
    return {  # both, since PyAV treats the source's value as unspecified for an option that is omitted
        "dst_color_primaries": ColorPrimaries.BT709 if is_wide_gamut else primaries,
        "dst_color_trc": ColorTrc.BT709 if is_hdr else transfer,
    }


def has_sensor_depth(format: av.VideoFormat) -> bool:
    """Return whether `format` holds raw sensor values. Colour video of 10 or 12 bits is graded for display instead."""
    return max(component.bits for component in format.components) > (8 if _is_grey(format) else MAX_DISPLAY_BITS)


def get_sensor_values(frame: av.VideoFrame) -> Mask:
    """Return the upright uint16 values, as [H, W] or as RGB."""
    return _rotate_upright(frame.to_ndarray(format="gray16le" if _is_grey(frame.format) else "rgb48le"), frame)


@lru_cache(maxsize=8)
def _get_reformatter(*_frame_properties: object) -> VideoReformatter:
    """Return one reformatter per set of frame properties, since FFmpeg takes seconds to build a tone-mapping table."""
    return VideoReformatter()


def _is_grey(format: av.VideoFormat) -> bool:
    return len(format.components) < 3


def _rotate_upright(values: Mask, frame: av.VideoFrame) -> Mask:
    """Apply the display rotation of `frame` to `values`. Phones store frames in the sensor's orientation."""
    return np.ascontiguousarray(np.rot90(values, round(frame.rotation / 90)))
