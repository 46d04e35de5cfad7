"""Generate docs/api.md from the docstrings: python scripts/api_reference.py > docs/api.md"""

import inspect
import re
from typing import Any

import sfodkit
from sfodkit import methods
from sfodkit.config import Constants, LossWeights
from sfodkit.methods.auto.config import AutoConfig

HEADER = """# API reference

This page is generated from the docstrings by `scripts/api_reference.py`. Every name is imported from `sfodkit`, except
`LossInputs`, `Stage` and `Task`, which come from `sfodkit.methods`. The last two sections list the constants that
`--method-options` and `--loss-weights` set."""
MEMBERS = {
    "Adapter": ("wrap", "load", "create", "predict", "with_classes", "save", "capture", "intervene"),
    "Scores": ("to_dict",),
    "Callback": ("on_train_start", "on_stage_start", "on_step_end", "on_stage_end", "on_train_end"),
}


def format_item(name: str, item: Any, level: int = 2) -> list[str]:
    text, *field_blocks = re.split(r"\n(?:Args|Attributes):\n", inspect.getdoc(item) or "")
    sections = [f"{'#' * level} {name}", text.strip()]
    if inspect.isfunction(item):
        parameters = inspect.signature(item).parameters
        unannotated = [value.replace(annotation=value.empty) for key, value in parameters.items() if key != "self"]
        sections.insert(1, f"`{name}{inspect.Signature(unannotated)}`")
    for block in field_blocks:
        entries = re.findall(r"^    (\w+): (.*)", re.sub(r"\n {8}", " ", block), re.MULTILINE)
        sections.append(
            "\n".join(
                ["| Name | Meaning |", "|---|---|", *(f"| `{key}` | {description} |" for key, description in entries)]
            )
        )
    for member in MEMBERS.get(name, ()):
        sections += format_item(f"{name}.{member}", getattr(item, member), level + 1)
    return sections


def format_constants(config: type[Constants]) -> list[str]:
    rows = (f"| `{name}` | {field.default} | {field.description} |" for name, field in config.model_fields.items())
    table = "\n".join(["| Name | Default | Meaning |", "|---|---|---|", *rows])
    return [f"## {config.__name__}", inspect.getdoc(config) or "", table]


def build_reference() -> str:
    items = {name: getattr(sfodkit, name) for name in sfodkit.__all__}
    items |= {name: getattr(methods, name) for name in ("LossInputs", "Stage", "Task")}
    sections = [section for name, item in items.items() for section in format_item(name, item)]
    return "\n\n".join([HEADER, *sections, *format_constants(AutoConfig), *format_constants(LossWeights)]) + "\n"


if __name__ == "__main__":
    print(build_reference(), end="")
