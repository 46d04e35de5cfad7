"""A self-contained HTML page. All text is escaped."""

import base64
import io
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from matplotlib.figure import Figure
from matplotlib.text import Text
from PIL import Image

from sfodkit.report.fonts import get_font_families
from sfodkit.runtime.files import write_text
from sfodkit.structures import Pixels


@dataclass(frozen=True)
class Table:
    rows: Sequence[Mapping[str, Any]]
    caption: str = ""
    digits: int | None = None  # decimals of its floats; by default they depend on each value's magnitude


@dataclass(frozen=True)
class Illustration:
    content: Figure | Pixels
    caption: str

    def to_data_url(self) -> str:
        buffer = io.BytesIO()
        if isinstance(self.content, Figure):
            for text in self.content.findobj(Text):
                text.set_fontfamily(get_font_families(text.get_text()))
            self.content.savefig(buffer, format="png", dpi=110)
        else:
            Image.fromarray(self.content).save(buffer, format="jpeg", quality=85)
        image_format = "png" if isinstance(self.content, Figure) else "jpeg"
        return f"data:image/{image_format};base64,{base64.b64encode(buffer.getvalue()).decode()}"


@dataclass(frozen=True)
class Section:
    title: str
    blocks: list[str | Table | Illustration] = field(default_factory=list)
    collapsed: bool = False  # rendered as a <details> element


def write_page(
    path: Path, title: str, lead: Sequence[str], sections: Sequence[Section], command: str = "", tone: str = "neutral"
) -> None:
    """Write the page to `path`. The first line of `lead` is the verdict, and `command` is the next one to run."""
    environment = Environment(loader=PackageLoader("sfodkit.report"), autoescape=True, undefined=StrictUndefined)
    environment.filters["cell"] = _format_cell
    context = {"title": title, "lead": lead, "sections": sections, "command": command, "tone": tone}
    write_text(path, environment.get_template("page.html").render(context))


def _format_cell(value: Any, digits: int | None) -> str:
    if isinstance(value, float) and digits is not None:
        return f"{value:.{digits}f}"
    if isinstance(value, float):
        return f"{value:.1e}" if 0 < abs(value) < 0.001 else f"{value:.3f}" if abs(value) < 2 else f"{value:.1f}"
    return "-" if value is None else str(value)
