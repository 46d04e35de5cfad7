"""Class names in captions, plots and tables."""

import re
import warnings
from pathlib import Path

import layouts
import numpy as np
import pytest
from fontTools.fontBuilder import FontBuilder
from fontTools.pens.ttGlyphPen import TTGlyphPen
from runs import QUICK

from sfodkit import Adapter, adapt, evaluate, open_dataset
from sfodkit.report import drawing, fonts, plots
from sfodkit.report.inspection import inspect_data
from sfodkit.report.page import Illustration
from sfodkit.structures import Boxes

NAMES = ["Tür", "Tér", "человек", "автобус", "سيارة", "حافلة", "行人", "汽车", "गाड़ी", "आदमी", "รถยนต์", "รถบัส"]
MARKUP_NAME = r"<script>$\x$"  # invalid as HTML text and as Matplotlib's mathtext
LONG_NAMES = ["รถจักรยานยนต์สีแดง", "รถจักรยานยนต์สีดำ"]


@pytest.fixture
def system_fonts(monkeypatch):
    """Replace the installed fonts with the returned list of paths, which starts empty."""

    def clear_caches():
        for function in (fonts._find_font, fonts._list_system_fonts, drawing._render_caption):
            function.cache_clear()

    paths = []
    monkeypatch.setattr(fonts.font_manager, "findSystemFonts", lambda: paths)
    clear_caches()
    with warnings.catch_warnings(action="error", category=UserWarning):
        yield paths
    clear_caches()


def write_square_font(path, character):
    """Write a medium-weight font whose only glyph, for `character`, is a filled em square."""
    pen, builder = TTGlyphPen(None), FontBuilder(1000)
    pen.moveTo((0, 0))
    for point in [(0, 1000), (1000, 1000), (1000, 0)]:
        pen.lineTo(point)
    pen.closePath()
    builder.setupGlyphOrder([".notdef", "square"])
    builder.setupCharacterMap({ord(character): "square"})
    builder.setupGlyf({".notdef": TTGlyphPen(None).glyph(), "square": pen.glyph()})
    builder.setupHorizontalMetrics(dict.fromkeys([".notdef", "square"], (1000, 0)))
    builder.setupHorizontalHeader(ascent=1000, descent=0)
    builder.setupNameTable({"familyName": "Square", "styleName": "Medium"})
    builder.setupOS2(usWeightClass=500)
    builder.setupPost()
    builder.save(path)
    return str(Path(path).resolve())


def draw_caption(name):
    return drawing.draw_boxes(np.zeros((60, 400, 3), np.uint8), Boxes.from_annotations([[2, 30, 50, 50]], [0]), [name])


def render_plot(name):
    return Illustration(plots.plot_confusion_matrix(np.ones((2, 2), int), [0], [name]), "").to_data_url()


def count_rendered_plots(page):
    return page.count("data:image/png;base64,iVBOR")  # the PNG signature


def test_captions_differ_without_system_fonts(system_fonts):
    names = [*NAMES, *LONG_NAMES, "a\nb", "a\tb", "\udc80", "$ü$"]
    assert len({draw_caption(name).tobytes() for name in names}) == len(names)
    assert [fonts.escape_missing_glyphs(name) for name in ("سيارة", "ü人")] == ["سيارة", "ü\\u4eba"]


@pytest.mark.render_plots
def test_plots_differ_without_system_fonts(system_fonts, caplog):
    assert render_plot(LONG_NAMES[0]) != render_plot(LONG_NAMES[1])
    assert not caplog.records


@pytest.mark.render_plots
def test_installed_font_supplies_missing_glyphs(system_fonts, caplog):
    system_fonts += [str(layouts.write("corrupt.ttf", "no font")), write_square_font("square.ttf", "人")]
    assert fonts.render_text("人", 20, 25).sum() == pytest.approx(20 * 20, rel=0.1)
    assert plots.escape_label("car 人") == "car 人"
    render_plot("car 人")  # a missing glyph would raise a UserWarning
    assert not caplog.records


@pytest.mark.render_plots
def test_val_report_renders_markup_and_non_latin_names(system_fonts):
    names = [MARKUP_NAME, "行人", "سيارة"]
    layouts.image("data/images/val/a.jpg")
    layouts.write("data/labels/val/a.txt", "0 .2 .2 .1 .1\n1 .5 .5 .1 .1\n2 .8 .8 .1 .1\n")
    layouts.write("data/data.yaml", {"val": "images/val", "names": names})
    page = Path(evaluate(data="data", predictions=layouts.write("predictions.json", []), out="val").report).read_text()
    assert count_rendered_plots(page) == 3  # F1, precision-recall and the confusion matrix
    assert re.findall("<tr><td>(.*?)</td>", page)[:3] == [r"&lt;script&gt;$\x$", *names[1:]]


@pytest.mark.slow
@pytest.mark.render_plots
def test_run_report_renders_markup_and_non_latin_names(system_fonts, tiny, streets, few):
    class_map = {"car": MARKUP_NAME, "person": "行人"}
    model, val = (
        Adapter.wrap(tiny, list(class_map.values())),
        open_dataset(streets / "foggy", "val").subsample_evenly(2),
    )
    result = adapt(model, few, val=val, val_every=4, class_map=class_map, **QUICK)
    page = (result.folder / "report.html").read_text()
    assert count_rendered_plots(page) == 3  # validation scores, losses and pseudo-label counts
    assert "<script>" not in page
    assert "行人" in page


@pytest.mark.parametrize("names", [["007", "1.50", "1e3"], ["yes", "null", "True"]])
def test_tables_do_not_retype_class_names(names):
    layouts.image("data/images/val/a.jpg")
    layouts.write("data/labels/val/a.txt", "0 .2 .2 .1 .1\n1 .5 .5 .1 .1\n2 .8 .8 .1 .1\n")
    layouts.write("data/data.yaml", f"val: images/val\nnames: [{', '.join(names)}]\n")
    assert [line.split()[1] for line in inspect_data("data", "val", None, None).splitlines()[3:6]] == names
    scores = evaluate(data="data", predictions=layouts.write("predictions.json", []), out="val")
    assert [line.split()[0] for line in str(scores).splitlines()[2:5]] == names
    assert re.findall("<tr><td>(.*?)</td>", Path(scores.report).read_text())[:3] == names
