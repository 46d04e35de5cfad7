"""Text in any script, for captions and plots: font fallback over the installed fonts, shaped by Matplotlib."""

import math
import zlib
from contextlib import suppress
from functools import cache
from pathlib import Path

import numpy as np
from matplotlib import font_manager, get_data_path
from matplotlib.backends.backend_agg import RendererAgg
from matplotlib.font_manager import FontEntry, FontProperties
from matplotlib.ft2font import FT2Font

from sfodkit.structures import Mask

DEFAULT_FONT_PATH = str(Path(get_data_path(), "fonts", "ttf", "DejaVuSans.ttf"))
REGULAR_WEIGHT = 400
MAX_ESCAPED_LENGTH = 24  # characters; a longer label leaves no space for the axes of a plot
POINTS_PER_INCH = 72  # as the dpi, it makes a font size a number of pixels


def escape_missing_glyphs(text: str) -> str:
    """Replace each character that no installed font has with its code point, so that different texts stay different.

    A result longer than `MAX_ESCAPED_LENGTH` is truncated, and ends in a checksum of the whole text.
    """
    escaped = "".join(character if _find_font(character) else ascii(character)[1:-1] for character in text)
    if escaped == text or len(escaped) <= MAX_ESCAPED_LENGTH:
        return escaped
    suffix = f"… #{zlib.crc32(ascii(text).encode()):08x}"
    return escaped[: MAX_ESCAPED_LENGTH - len(suffix)] + suffix


def get_font_families(text: str) -> list[str]:
    """Return the Matplotlib font families that cover `text`, in fallback order."""
    paths = dict.fromkeys([DEFAULT_FONT_PATH, *filter(None, map(_find_font, text))])
    return [_register_font(path) for path in paths]


def render_text(text: str, font_size: int, line_height: int) -> Mask:
    """Return the glyph coverage of `text` in 0..1, as an array of `line_height` rows. Sizes are in pixels."""
    text = escape_missing_glyphs(text)
    font = FontProperties(family=get_font_families(text), size=font_size)
    measure_text = RendererAgg(1, 1, POINTS_PER_INCH).get_text_width_height_descent
    if (height := measure_text(text, font, False)[1]) > line_height:  # stacked marks, as in Thai
        font.set_size(font_size * line_height / height)
    width, height, descent = measure_text(text, font, False)
    renderer = RendererAgg(math.ceil(width) + 2, line_height, POINTS_PER_INCH)
    renderer.draw_text(renderer.new_gc(), 1, (line_height + height) / 2 - descent, text, font, 0)
    return np.asarray(renderer.buffer_rgba())[..., 3] / np.float32(255)


@cache
def _find_font(character: str) -> str | None:
    """Return the path of the first font that has `character`. System fonts are scanned only if the default lacks it."""
    if ord(character) in _read_code_points(DEFAULT_FONT_PATH):
        return DEFAULT_FONT_PATH
    if not character.isprintable():
        return None
    return next((path for path in _list_system_fonts() if ord(character) in _read_code_points(path)), None)


@cache
def _list_system_fonts() -> list[str]:
    """Return one font file for each installed family: its most regular style. Sans-serif families come first.

    Matplotlib's own list is cached on disk, and lacks fonts that were installed later.
    """
    fonts = []
    for path in font_manager.findSystemFonts():
        with suppress(OSError, RuntimeError, ValueError):  # a corrupt file or a bitmap font
            entry = font_manager.ttfFontProperty(FT2Font(path))
            weight_distance = abs(int(entry.weight) - REGULAR_WEIGHT)
            fonts.append((entry.style != "normal", weight_distance, "Sans" not in entry.name, entry.name, path))
    paths_by_family: dict[str, str] = {}
    for *_, family, path in sorted(fonts):
        if not family.replace(" ", "").lstrip(".").startswith("LastResort"):  # it has placeholder glyphs only
            paths_by_family.setdefault(family, path)
    return list(paths_by_family.values())


@cache
def _read_code_points(path: str) -> frozenset[int]:
    return frozenset(FT2Font(path).get_charmap())


@cache
def _register_font(path: str) -> str:
    """Register the font under a family name that resolves to exactly this file, and return that name."""
    family = f"sfodkit {path}"
    font_manager.fontManager.ttflist.append(FontEntry(fname=path, name=family, size="scalable"))
    return family
