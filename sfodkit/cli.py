"""The command line. Commands import their implementation lazily, so that `--help` does not import torch."""

import ctypes
import gc
import json
import os
import platform
import re
import sys
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

import click

import sfodkit
from sfodkit import config
from sfodkit.errors import SfodkitError
from sfodkit.registry import PLUGINS_VARIABLE
from sfodkit.runtime.files import get_cache_root
from sfodkit.runtime.installation import explain_opencv_import_error

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3  # from malloc.h
GC_THRESHOLD = 50_000  # allocations; with Python's default, collections take a fifth of torch's import time
BRACKETED_LISTS = ("classes", "val_classes", "device")  # Ultralytics writes these as [0,2]
COMMA_SEPARATED = (*BRACKETED_LISTS, "names", "class_map", "method_options", "loss_weights", "losses", "probes")
HELP_SECTIONS = {
    "Data": "tgt source data split labelled src datasets classes class_map",
    "Model": "weights predictions compare arch names weights_config pretrained imgsz short_side",
    "Method": "method method_options as_published assistant threshold rounds ema bn select keep_candidates",
    "Losses and priors": "clean paerl loss_weights losses prior prior_detector prior_segmenter",
    "Training": "steps epochs lr accumulate crop augment src_steps src_epochs",
    "Probes": "probes images backgrounds trials cam cam_conf cam_objects statistics embedding",
    "Detections": "conf pick",
    "Evaluation": "val val_classes val_every protocol",
    "Hardware": "device batch precision workers compile",
    "Output": "out resume format save_txt save_conf save_frames as_json logger",
}
METAVARS = {
    name: metavar
    for metavar, names in {
        "N": "batch pick steps val_every accumulate workers seed rounds src_steps trials cam_objects images",
        "PIXELS": "imgsz short_side crop",
        "CONFIDENCE": "conf threshold cam_conf",
        "EPOCHS": "epochs src_epochs",
        "FRACTION": "ema",
        "NAME": "arch method",
        "NAME,...": "names losses probes",
        "CLASS,...": "classes val_classes",
        "OLD=NEW,...": "class_map",
        "KEY=VALUE,...": "method_options loss_weights",
        "FILE": "weights_config augment",
        "MODEL": "assistant prior_detector prior_segmenter",
        "NAME|DIR": "prior backgrounds",
    }.items()
    for name in names.split()
}
Command = Callable[..., Any]
weights_option = click.option("--weights", "--model", metavar="FILE", help="A checkpoint.")
required_weights_option = click.option("--weights", "--model", metavar="FILE", required=True, help="A checkpoint.")
datasets_option = click.option(
    "--datasets", metavar="DIR", help="Root of named datasets; $SFODKIT_DATASETS or ./datasets."
)
out_option = click.option("--out", metavar="DIR", help="A new or empty output directory; runs/COMMAND by default.")
val_option = click.option(
    "--val", metavar="DATA", help="A labelled dataset to evaluate on. It never affects the weights."
)
resume_option = click.option("--resume", is_flag=True, help="Resume the run in --out, or else the latest in runs/.")
recipe_option = click.option("--recipe", metavar="NAME", help="A built-in recipe, or a YAML file of one.")


def _add_plugins(_context: click.Context, _option: click.Parameter, files: tuple[Path, ...]) -> None:
    if files:
        os.environ[PLUGINS_VARIABLE] = os.pathsep.join([os.environ.get(PLUGINS_VARIABLE, ""), *map(str, files)])


plugin_option = click.option(
    "--plugin",
    type=click.Path(exists=True, dir_okay=False, resolve_path=True, path_type=Path),
    multiple=True,
    expose_value=False,
    callback=_add_plugins,
    help="A Python file that registers a method, a loss term or an adapter. It is executed.",
)


def add_settings_options(settings: type[config.Settings]) -> Callable[[Command], Command]:
    """Return a decorator that adds an option per field of `settings`. Defaults are None, so recipes can set them."""

    def decorate(command: Command) -> Command:
        for name, field in reversed(settings.model_fields.items()):
            flag, default = (
                name.replace("_", "-"),
                f" [default: {field.default}]" * isinstance(field.default, str | int | float),
            )
            types = field.annotation, *get_args(field.annotation)
            choices = next((get_args(hint) for hint in types if get_origin(hint) is Literal), ())
            command = click.option(
                f"--{flag}/--no-{flag}" if bool in types else f"--{flag}",
                default=None,
                metavar=f"[{'|'.join(choices)}]"
                if choices and name not in METAVARS
                else METAVARS.get(name, name.upper()),
                help=f"{field.description}{default}",
            )(command)
        return plugin_option(command)

    return decorate


class _Command(click.Command):
    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        """List the options under the headings of `HELP_SECTIONS`, and the remainder under "General"."""
        records = {str(option.name): row for option in self.get_params(ctx) if (row := option.get_help_record(ctx))}
        for heading, names in (HELP_SECTIONS | {"General": " ".join(records)}).items():
            if rows := [records.pop(name) for name in names.split() if name in records]:
                with formatter.section(heading):
                    formatter.write_dl(rows)

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        """Accept Ultralytics-style `key=value` arguments. Option values, as in `--class-map van=car`, are unchanged."""
        options = {
            flag: parameter
            for parameter in self.params
            if isinstance(parameter, click.Option)
            for flag in parameter.opts
        }
        arguments: list[str] = []
        for previous, argument in zip(["", *args], args):
            pair = re.fullmatch(r"([a-z][\w-]*)=(.*)", argument, re.DOTALL)
            if not pair or (previous in options and not options[previous].is_flag) or Path(argument).exists():
                arguments.append(argument)
            elif (option := options.get(flag := f"--{pair[1].replace('_', '-')}")) and option.is_flag:
                arguments += [flag] if click.BOOL.convert(pair[2], option, ctx) else option.secondary_opts[:1]
            else:
                arguments.append(
                    f"{flag}={pair[2].strip('[]') if option and option.name in BRACKETED_LISTS else pair[2]}"
                )
        self._check_repeated_options(ctx, arguments)
        return super().parse_args(ctx, arguments)

    def _check_repeated_options(self, ctx: click.Context, arguments: list[str]) -> None:
        """Reject an option that occurs twice in `words`, since click would keep only its last value."""
        *_, occurrences = self.make_parser(ctx).parse_args(list(arguments))
        for option, count in Counter(occurrences).items():
            if count > 1 and not option.multiple:
                flags = "/".join([*option.opts, *option.secondary_opts])
                raise click.ClickException(f"{flags} is given {count} times; {_get_repetition_hint(option.name)}")


def _get_repetition_hint(name: str | None) -> str:
    if name in ("tgt", "source"):
        return "pass one directory, or one text file that lists the images"
    return "pass it once, with commas between its values" if name in COMMA_SEPARATED else "pass it once"


class _CommandGroup(click.Group):
    command_class = _Command

    def invoke(self, ctx: click.Context) -> Any:
        try:
            with explain_opencv_import_error():
                return super().invoke(ctx)
        except BrokenPipeError:
            raise
        except MemoryError as error:
            raise click.ClickException("out of memory") from error
        except (SfodkitError, OSError) as error:
            raise click.ClickException(str(error)) from error


@click.group(cls=_CommandGroup, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(sfodkit.__version__)
def commands() -> None:
    """Adapt an object detector to new images without labels or source data."""


@commands.command()
@weights_option
@click.option("--tgt", "--source", metavar="DATA", help="Unlabelled images: a directory, list, video or dataset.")
@click.option("--labelled", metavar="DATA", help="A few labelled target images, for few-shot adaptation.")
@click.option(
    "--src", metavar="DATA", help="The source dataset. Selects the recipe; without --weights, trains the source model."
)
@val_option
@out_option
@resume_option
@datasets_option
@recipe_option
@add_settings_options(config.AdaptSettings)
def adapt(weights: str | None, **options: Any) -> None:
    """Adapt a detector to unlabelled images."""
    click.echo(sfodkit.adapt(weights, **options))


@commands.command()
@required_weights_option
@click.option("--source", metavar="DATA", required=True, help="Unlabelled images: a directory, list, video or dataset.")
@out_option
@datasets_option
@add_settings_options(config.LabelSettings)
def label(weights: str, **options: Any) -> None:
    """Write model-labelled images to correct in a labelling tool."""
    click.echo(sfodkit.label(weights, **options))


@commands.command()
@click.option("--data", metavar="DATA", help="A labelled dataset.")
@weights_option
@val_option
@out_option
@resume_option
@datasets_option
@recipe_option
@add_settings_options(config.TrainSettings)
def train(weights: str | None, **options: Any) -> None:
    """Train a detector on labelled images."""
    click.echo(sfodkit.train(weights, **options))


@commands.command()
@weights_option
@click.option("--predictions", metavar="FILE", help="A COCO results file, instead of --weights.")
@click.option("--data", metavar="DATA", help="A labelled dataset.")
@click.option(
    "--compare",
    metavar="FILE",
    help="A second checkpoint, to evaluate on the same images at the input size of --weights.",
)
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object, and write a report only with --out.")
@out_option
@datasets_option
@recipe_option
@add_settings_options(config.ValSettings)
def val(weights: str | None, as_json: bool, **options: Any) -> None:
    """Evaluate a detector on labelled images."""
    scores = sfodkit.evaluate(weights, report=not as_json, **options)
    click.echo(json.dumps(scores.to_dict()) if as_json else scores)


@commands.command()
@required_weights_option
@click.option(
    "--source", metavar="DATA", required=True, help="An image, directory, glob pattern, list, video or dataset."
)
@out_option
@datasets_option
@add_settings_options(config.PredictSettings)
def predict(weights: str, **options: Any) -> None:
    """Draw detections, and write them as COCO JSON."""
    result = sfodkit.predict(weights, **options)
    detection_count = sum(map(len, result.detections.values()))
    skipped = f" ({len(result.skipped)} unreadable skipped)" if result.skipped else ""
    click.echo(f"{detection_count} detections in {len(result.detections)} images{skipped}: {result.folder}")


@commands.command()
@required_weights_option
@click.option("--data", "--source", metavar="DATA", help="A dataset, preferably with masks, or unlabelled images.")
@click.option("--tgt", metavar="DATA", help="A second domain.")
@click.option("--compare", metavar="FILE", help="A second checkpoint, such as the adapted one.")
@click.option("--resume", is_flag=True, help="Resume the probe in --out, or else the latest in runs/.")
@out_option
@datasets_option
@recipe_option
@add_settings_options(config.ProbeSettings)
def probe(weights: str, **options: Any) -> None:
    """Measure how much a detector relies on backgrounds."""
    click.echo(sfodkit.probe(weights, **options))


@commands.command()
@required_weights_option
@click.option(
    "--tgt", "--source", metavar="DATA", required=True, help="Unlabelled images: a directory, list, video or dataset."
)
@out_option
@datasets_option
@add_settings_options(config.PriorSettings)
def priors(weights: str, **options: Any) -> None:
    """Write CLEAN's foreground masks for inspection or editing."""
    directory = sfodkit.write_priors(weights, **options)
    click.echo(f"Masks: {directory / 'masks'}\nOverlays: {directory / 'overlays'}")


@commands.command()
@click.argument("data")
@click.option("--split", metavar="NAME", default="val", show_default=True, help="The split to read.")
@out_option
@datasets_option
def inspect(data: str, split: str, out: str | None, datasets: str | None) -> None:
    """Show a dataset's detected format, classes and sample images."""
    from sfodkit.report.inspection import inspect_data

    click.echo(inspect_data(data, split, out, datasets))


@commands.command()
@click.argument("directory", type=click.Path(exists=True, file_okay=False, path_type=Path))
@out_option
def convert(directory: Path, out: str | None) -> None:
    """Copy a directory, converting 16-bit and float images to 8-bit."""
    from sfodkit.api.convert import convert

    image_count, output_directory = convert(directory, out)
    click.echo(f"Converted {image_count} images, and copied the other files: {output_directory}")


@commands.command()
@out_option
@click.option("--seed", metavar="N", default=0, show_default=True, help="Random seed of the scenes and of training.")
@click.option(
    "--device", metavar="DEVICE", default="auto", show_default=True, help="auto, cpu, mps, cuda or a GPU index."
)
@click.option("--steps", metavar="N", type=int, help="Optimiser steps of both training and adaptation.")
def demo(**options: Any) -> None:
    """Train on rendered streets, then adapt to fog. Needs no data or network."""
    from sfodkit.api.demo import run_demo

    result = run_demo(**options)
    if result.clear_scores:
        click.echo(
            f"In clear weather the source model has a mean AP50 of {100 * result.clear_scores.map50:.1f}. In fog:"
        )
    click.echo(result.adaptation)
    click.echo(f"Comparison: {result.comparison_path} (left: before, right: after)")


def tune_process() -> None:
    """Collect garbage less often, and make malloc retain freed memory, which avoids page faults on large tensors."""
    gc.set_threshold(GC_THRESHOLD)
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(M_MMAP_THRESHOLD, 32 << 20)  # glibc's maximum
        mallopt(M_TRIM_THRESHOLD, 1 << 30)


def main() -> None:
    tune_process()
    if "TORCHELASTIC_RUN_ID" in os.environ and os.environ.get("RANK") != "0":  # every process has the same result
        sys.stdout = Path(os.devnull).open("w")  # noqa: SIM115
    # Ultralytics reads these on import. The user's own settings file is neither read nor written.
    config_directory = get_cache_root() / "ultralytics"
    os.environ.update(
        YOLO_OFFLINE="true", YOLO_AUTOINSTALL="false", YOLO_VERBOSE="false", YOLO_CONFIG_DIR=str(config_directory)
    )
    with suppress(OSError):  # Ultralytics falls back to a temporary directory
        config_directory.mkdir(parents=True, exist_ok=True)
    commands(prog_name="sfodkit")
