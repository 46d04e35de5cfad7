"""The validated settings of each command, shared by the command line and the Python API."""

import json
import math
import os
from collections.abc import Iterable, Mapping
from numbers import Integral
from pathlib import Path
from typing import Annotated, Any, Literal, Self, get_args

from more_itertools import duplicates_everseen
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator

from sfodkit.errors import SfodkitError, build_unknown_name_error
from sfodkit.runtime.documents import load_json, load_yaml, parse_json


def _split_commas(value: Any) -> Any:
    return [item.strip() for item in value.split(",") if item.strip()] if isinstance(value, str) else value


def _parse_classes(value: Any) -> Any:
    """Parse class names or indices. Indices become strings, as on the command line."""
    items = [value] if isinstance(value, Integral) else _split_commas(value)
    return (
        [str(item) if isinstance(item, Integral) else item for item in items] if isinstance(items, Iterable) else items
    )


def _parse_pairs(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    if not all("=" in pair for pair in _split_commas(value)):
        raise ValueError("expected pairs such as van=car,rider=cyclist")
    pairs = [(key.strip(), text.strip()) for key, _, text in (pair.partition("=") for pair in _split_commas(value))]
    for key in duplicates_everseen(key for key, _ in dict.fromkeys(pairs)):
        raise SfodkitError(f"'{value}' gives the key '{key}' more than one value")
    return dict(pairs)


def _parse_pipeline(value: Any) -> Any:
    """Convert an albumentations pipeline, or the path of a saved one, to plain values for config.yaml."""
    if isinstance(value, str | os.PathLike) and value != "published":
        if not Path(value).is_file():
            raise ValueError("expected 'published', or a JSON or YAML file that albumentations.save wrote")
        return (load_json if Path(value).suffix.lower() == ".json" else load_yaml)(Path(value))
    return parse_json(json.dumps(value.to_dict()).encode()) if hasattr(value, "to_dict") else value


StringList = Annotated[tuple[str, ...], BeforeValidator(_split_commas), Field(min_length=1)]
Classes = Annotated[tuple[str, ...], BeforeValidator(_parse_classes), Field(min_length=1)]
Pairs = Annotated[dict[str, str], BeforeValidator(_parse_pairs)]
PathString = Annotated[
    str, BeforeValidator(lambda value: os.fspath(value) if isinstance(value, os.PathLike) else value)
]
Precision = Literal["auto", "bf16", "fp16", "fp32"]
ImageSize = Annotated[int, Field(ge=32, le=4096)]
DEFAULT_ARCH = "yolo11n"
TRAIN_STEPS, ADAPT_STEPS = 2000, 800
PRECISION_HELP = "auto is bf16 where that is native, else fp16 on CUDA, else fp32."
INFERENCE_PRECISION_HELP = "auto selects the fastest dtype, which changes scores slightly."
PRIORS = ("boxes", "source-map", "grounded-sam")
LabelFormat = Literal["yolo", "coco"]
Protocol = Literal["coco", "voc", "voc07"]
NormPolicy = Literal["adapt", "fixed", "live", "freeze"]
Statistics = Literal["default", "paper"]
LoggerName = Literal["tensorboard", "mlflow", "wandb"]
BUILT_IN_METHODS = (
    "auto",
    "adabn",
    "mean-teacher",
    "focus",
    "simple-sfod",
    "simple-sfod-fixed",
    "simple-sfod-mosaic",
    "pets",
    "irg",
    "sf-yolo",
)
NESTED_SETTINGS = ("method_options", "loss_weights")  # layers are merged key by key


class Constants(BaseModel):
    """Base class of validated, immutable settings with defaults, which a user overrides by name."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, defer_build=True)

    @classmethod
    def from_layers(cls, *layers: Mapping[str, Any]) -> Self:
        """Merge and validate `layers`. Later layers take precedence, and None values are ignored."""
        values: dict[str, Any] = {}
        for layer in layers:
            for name in layer.keys() - cls.model_fields.keys():
                raise build_unknown_name_error("setting", str(name), cls.model_fields)
            overrides = {name: value for name, value in layer.items() if value is not None}
            if overrides.keys() & {"steps", "epochs"}:  # either one overrides both
                values = {name: value for name, value in values.items() if name not in ("steps", "epochs")}
            if "imgsz" in overrides:
                values.pop("short_side", None)
            values |= overrides | {
                name: values.get(name, {}) | _parse_entries(name, overrides[name])
                for name in overrides.keys() & NESTED_SETTINGS
            }
        try:
            return cls(**values)
        except ValidationError as error:
            first_error = error.errors()[0]
            subject = f"{first_error['loc'][0]} {first_error['input']!r}: " if first_error["loc"] else ""
            raise SfodkitError(subject + first_error["msg"].removeprefix("Value error, ")) from None


def _parse_entries(name: str, value: Any) -> dict[str, Any]:
    try:
        return dict(_parse_pairs(value))
    except (TypeError, ValueError):
        raise SfodkitError(f"{name} {value!r}: expected pairs such as name=1,other=2") from None


class LossWeights(Constants):
    """The weights of PAERL and CLEAN. The defaults are the best values in the paper."""

    w_fg: float = Field(2.0, ge=0, description="PAERL: the weight of foreground rows.")
    w_bg: float = Field(1.0, ge=0, description="PAERL: the weight of background rows, for softmax heads.")
    m: float = Field(1e4, ge=0, description="PAERL: the margin that is added to the student's top class.")
    alpha: float = Field(0.5, ge=0, description="PAERL: the weight of the peak-adjusted cross-entropy.")
    beta: float = Field(0.1, ge=0, description="PAERL: the weight of the absolute error.")
    gamma: float = Field(0.01, ge=0, description="PAERL: the weight of the term that balances the classes.")
    l1_weight: float = Field(2.0, ge=0, description="CLEAN: the weight of the L1 term.")
    dice_weight: float = Field(4.0, ge=0, description="CLEAN: the weight of the Dice term.")


class Settings(Constants):
    arch: str | None = Field(None, description="Architecture of a new model, or of weights that do not record it.")
    names: StringList | None = Field(None, description="The model's class names in order, if its file lacks them.")
    weights_config: PathString | None = Field(
        None, description="The config.yaml of Detectron2 weights, if stored elsewhere."
    )
    imgsz: ImageSize | None = Field(None, description="Input size (longer side) in pixels; by default the model's.")
    batch: int = Field(8, ge=1, le=4096, description="Batch size. On a GPU, the default depends on its memory.")
    device: str = Field(
        "auto", description="auto, cpu, mps, cuda, a GPU index, or a list such as 0,1.", coerce_numbers_to_str=True
    )


class PredictSettings(Settings):
    conf: float = Field(0.25, ge=0, le=1, description="Confidence threshold.")
    classes: Classes | None = Field(None, description="Only these classes, by name or index, as in car,person.")
    precision: Precision = Field("fp32", description=INFERENCE_PRECISION_HELP)
    save_txt: bool = Field(False, description="Also write each image's boxes as YOLO text, in labels/.")
    save_conf: bool = Field(False, description="Include confidences in the YOLO text files.")
    save_frames: bool = Field(False, description="Write a video's frames as images instead of a video.")


class ClassSettings(Settings):
    classes: Classes | None = Field(None, description="Only these classes, by name or index, as in car,person.")
    class_map: Pairs | None = Field(None, description="Rename classes before matching, as in van=car,rider=cyclist.")


class LabelSettings(ClassSettings):
    pick: int | None = Field(None, ge=1, description="Export only this many diverse images that cover the classes.")
    format: LabelFormat = Field("yolo", description="Format of the exported dataset.")
    conf: float = Field(0.3, gt=0, le=1, description="Confidence threshold, after rescaling an under-confident model.")
    assistant: PathString | None = Field(None, description="A second detector whose boxes are fused with the model's.")
    precision: Precision = Field("auto", description=PRECISION_HELP)
    seed: int = Field(0, ge=0, lt=2**32, description="Random seed for sampling the images.")


class ValSettings(ClassSettings):
    protocol: Protocol = Field("coco", description="Evaluation protocol for average precision.")
    precision: Precision = Field("fp32", description=INFERENCE_PRECISION_HELP)


class TrainerSettings(ValSettings):
    steps: int | None = Field(
        None,
        ge=1,
        description=f"Optimiser steps. train: {TRAIN_STEPS}; auto: data-dependent; other methods: {ADAPT_STEPS}.",
    )
    epochs: float | None = Field(None, gt=0, description="Number of epochs, instead of steps.")
    short_side: ImageSize | None = Field(
        None, description="Input size as the shorter side, instead of imgsz. Not for YOLO or EfficientDet."
    )
    val_every: int | None = Field(None, ge=1, description="Steps between evaluations on --val, for reporting only.")
    accumulate: int = Field(1, ge=1, description="Gradient accumulation: batches per optimiser step.")
    lr: float | None = Field(None, gt=0, description="Peak learning rate; by default the detector family's.")
    crop: ImageSize | None = Field(None, description="Training crop size; by default based on the object sizes.")
    augment: Annotated[Literal["published"] | dict[str, Any], BeforeValidator(_parse_pipeline)] | None = Field(
        None, description="Photometric augmentation: an albumentations pipeline, its saved file, or published."
    )
    precision: Precision = Field("auto", description=PRECISION_HELP)
    workers: int | None = Field(None, ge=0, le=64, description="Data loading threads; 0 on a CPU, else up to 8.")
    compile: bool = Field(False, description="Use torch.compile, which pays off only in long runs.")
    seed: int = Field(0, ge=0, lt=2**32, description="Random seed.")
    logger: LoggerName | None = Field(None, description="Also log the losses to tensorboard, mlflow or wandb.")

    @model_validator(mode="after")
    def _check_steps_or_epochs(self) -> Self:
        if self.steps and self.epochs:
            raise ValueError("set steps or epochs, not both")
        return self

    def get_total_steps(self, image_count: int, default: int, world_size: int = 1) -> int:
        """Return the step count: `epochs` over `image_count` images, else `steps`, else `default`."""
        if self.epochs:
            return math.ceil(self.epochs * image_count / (self.batch * self.accumulate * world_size))
        return self.steps or default


class TrainSettings(TrainerSettings):
    pretrained: bool = Field(True, description="Start a new model from ImageNet weights (not YOLO).")


class PriorSettings(Settings):
    prior: PathString = Field("boxes", description=f"CLEAN's foreground: {', '.join(PRIORS)}, or a mask directory.")
    prior_detector: PathString = Field(
        "google/owlvit-base-patch32", description="The Hugging Face detector whose boxes grounded-sam segments."
    )
    prior_segmenter: PathString = Field("facebook/sam-vit-base", description="The SAM model of grounded-sam.")
    precision: Precision = Field("auto", description=PRECISION_HELP)


class AdaptSettings(PriorSettings, TrainSettings):
    classes: Classes | None = Field(None, description="Adapt these classes, and return a model with only them.")
    val_classes: Classes | None = Field(None, description="Evaluate only these classes on --val.")
    method: str = Field("auto", description=f"{', '.join(BUILT_IN_METHODS)}, or one that a plugin registers.")
    method_options: dict[str, Any] = Field({}, description="Hyperparameters of the method, as in max_steps=3000.")
    as_published: bool = Field(
        False, description="Run irg, pets, simple-sfod or focus with its paper's schedule, on whole images."
    )
    select: bool = Field(True, description="Run label-free model selection. If off, return the final model.")
    loss_weights: Annotated[LossWeights, BeforeValidator(lambda values: LossWeights.from_layers(values))] = Field(
        default_factory=LossWeights, description="The weights of CLEAN and PAERL, as in w_fg=2,dice_weight=4."
    )
    losses: StringList | None = Field(None, description="Additional loss terms, by their registered names.")
    clean: bool | None = Field(None, description="Enable or disable CLEAN, overriding the method.")
    paerl: bool | None = Field(None, description="Enable or disable PAERL, overriding the method.")
    assistant: PathString | None = Field(
        None, description="A second detector whose boxes are fused into the pseudo-labels."
    )
    bn: NormPolicy | None = Field(
        None, description="Policy for batch-norm statistics: adapt, fixed, live or freeze; by default the method's."
    )
    threshold: float | None = Field(
        None, gt=0, lt=1, description="Initial confidence threshold of pseudo-labels; by default the method's."
    )
    rounds: int | None = Field(
        None, ge=1, description="Number of pseudo-labelling rounds; by default derived from the steps."
    )
    ema: float | None = Field(
        None,
        ge=0,
        le=1,
        description="The teacher's EMA time constant, as a fraction of the steps; by default the method's.",
    )
    keep_candidates: bool = Field(False, description="Also save every candidate of auto's model selection.")
    src_steps: int | None = Field(None, ge=1, description="Steps of source training; by default those of adaptation.")
    src_epochs: float | None = Field(None, gt=0, description="Epochs of source training, instead of src_steps.")

    @property
    def scoring(self) -> ValSettings:
        """The settings for the evaluation on `val`."""
        overrides = self.model_dump(include={"class_map", "protocol", "batch"}, exclude_unset=True)
        return ValSettings(classes=self.val_classes, **overrides)


ProbeName = Literal["swap", "suppression", "cam", "association", "activation"]
PROBES: tuple[str, ...] = get_args(ProbeName)


class ProbeSettings(ClassSettings):
    probes: Annotated[tuple[ProbeName, ...], BeforeValidator(_split_commas)] | None = Field(
        None, description=f"Only these, of {', '.join(PROBES)}; by default all that are applicable."
    )
    backgrounds: PathString = Field("textures", description="textures, noise, colours, or a directory of images.")
    trials: int = Field(6, ge=2, le=100, description="Number of background swap trials.")
    conf: float = Field(0.25, gt=0, lt=1, description="Confidence threshold of detections.")
    cam: bool | None = Field(None, description="Run the probes that need CAM; by default not on YOLO.")
    cam_conf: float = Field(0.85, ge=0, lt=1, description="Minimum confidence of a true positive that gets a CAM.")
    cam_objects: int = Field(300, ge=1, description="Maximum number of objects with a CAM, per domain.")
    statistics: Statistics = Field("default", description="paper adds the context-bias paper's own procedure.")
    embedding: Literal["pca", "umap"] = Field("pca", description="Two-dimensional embedding for feature plots.")
    images: int | None = Field(None, ge=1, description="Use only this many evenly spaced images per domain.")
    seed: int = Field(0, ge=0, lt=2**32, description="Random seed of backgrounds, controls and noise.")
