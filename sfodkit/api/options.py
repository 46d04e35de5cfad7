"""The keyword options of each command, for type checkers, editors and `help`. None always selects the default.

`sfodkit.config` declares the same names with their validation, defaults and descriptions. Neither declaration can be
derived from the other: `Unpack` requires a `TypedDict` that is written out in the source, and these are the accepted
input types ("car,person", a `Path`, None), whereas the settings have the parsed types (a tuple, a `str`). A test checks
that the names match.
"""

import inspect
import textwrap
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, TypedDict, get_args

from sfodkit.config import LabelFormat, LoggerName, NormPolicy, Precision, ProbeName, Protocol, Settings, Statistics
from sfodkit.runtime.files import PathLike

type Names = str | Sequence[str]  # a string is split at commas
type Classes = str | int | Sequence[str | int]
type KeyValuePairs = str | Mapping[str, Any]  # a string contains key=value pairs, as in "a=1,b=2"


class Options(TypedDict, total=False):
    arch: str | None
    names: Names | None
    weights_config: PathLike | None
    imgsz: int | None
    batch: int | None
    device: str | int | None


class PrecisionOptions(Options, total=False):
    precision: Precision | None


class PredictOptions(PrecisionOptions, total=False):
    conf: float | None
    classes: Classes | None
    save_txt: bool | None
    save_conf: bool | None
    save_frames: bool | None


class ClassOptions(Options, total=False):
    classes: Classes | None
    class_map: KeyValuePairs | None


class ValOptions(ClassOptions, PrecisionOptions, total=False):
    protocol: Protocol | None


class LabelOptions(ClassOptions, PrecisionOptions, total=False):
    pick: int | None
    format: LabelFormat | None
    conf: float | None
    assistant: PathLike | None
    seed: int | None


class TrainOptions(ValOptions, total=False):
    steps: int | None
    epochs: float | None
    short_side: int | None
    val_every: int | None
    accumulate: int | None
    lr: float | None
    crop: int | None
    augment: Any
    workers: int | None
    compile: bool | None
    seed: int | None
    logger: LoggerName | None
    pretrained: bool | None


class PriorOptions(PrecisionOptions, total=False):
    prior: PathLike | None
    prior_detector: PathLike | None
    prior_segmenter: PathLike | None


class AdaptOptions(TrainOptions, PriorOptions, total=False):
    val_classes: Classes | None
    method: str | None
    method_options: KeyValuePairs | None
    as_published: bool | None
    select: bool | None
    clean: bool | None
    paerl: bool | None
    loss_weights: KeyValuePairs | None
    losses: Names | None
    assistant: PathLike | None
    bn: NormPolicy | None
    threshold: float | None
    rounds: int | None
    ema: float | None
    keep_candidates: bool | None
    src_steps: int | None
    src_epochs: float | None


class ProbeOptions(ClassOptions, total=False):
    probes: str | Sequence[ProbeName] | None
    backgrounds: PathLike | None
    trials: int | None
    conf: float | None
    cam: bool | None
    cam_conf: float | None
    cam_objects: int | None
    statistics: Statistics | None
    embedding: Literal["pca", "umap"] | None
    images: int | None
    seed: int | None


def document_options[Command: Callable[..., Any]](settings_class: type[Settings]) -> Callable[[Command], Command]:
    """Return a decorator that expands `**options` in a command's signature and appends them to its docstring's Args."""

    def decorate(command: Command) -> Command:
        signature = inspect.signature(command)
        *parameters, options = signature.parameters.values()
        types, lines = get_args(options.annotation)[0].__annotations__, [inspect.getdoc(command) or ""]
        for name, field in settings_class.model_fields.items():
            default = field.default if isinstance(field.default, str | int | float) else None
            parameters.append(inspect.Parameter(name, options.KEYWORD_ONLY, default=default, annotation=types[name]))
            lines.append(textwrap.indent(f"{name}: {field.description}", "    "))
        command.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
        command.__doc__ = "\n".join(lines)
        return command

    return decorate
