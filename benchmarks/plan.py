"""The schema of the YAML plans that `matrix.py` runs. A study is one detector on one pair of domains."""

from pathlib import Path
from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict, model_validator

from sfodkit.runs.recipe import find_recipe

SOURCE, LABELS = "source", "labels"  # reference rows: no adaptation, and the same schedule with ground truth
GROUND_TRUTH_MASKS = "true-masks"  # a value of `prior`: the target's instance masks


class Study(BaseModel):
    model_config = ConfigDict(extra="forbid")

    name: str
    arch: str | None = None  # trained on `src` first
    src: str | None = None
    weights: str | None = None  # a checkpoint instead of `arch`, relative to $SFODKIT_DATASETS
    recipe: str | None = None  # supplies settings, and defaults for `src`, `tgt` and `val`
    tgt: str = ""
    val: str = ""
    halves: bool = False  # the first half of `val` is the target, and the second is scored
    # fog: synthetic fog on `tgt` and `val`. sky: the top third of each `tgt` image. empty: the `tgt` images without
    # objects. clip: a video of four `tgt` images.
    variant: Literal["fog", "sky", "empty", "clip"] | None = None
    methods: list[str] = []
    baseline: str | None = None  # the method that gains are measured against
    seeds: list[int] = [0]
    images: int | None = None  # this and `val_images` subsample evenly
    val_images: int | None = None
    min_objects: int = 1  # classes with fewer objects in `val` are excluded from the means
    retention: str | None = None  # a labelled source-domain dataset on which forgetting is measured
    by_class: bool = False  # a column for each class
    probe_images: int = 0
    probes: str = "swap,activation"  # run on `probe_images` images
    context: list[str] = []  # recipes of `probe`, for the source model
    probe: dict[str, Any] = {}  # overrides for the `context` recipes
    settings: dict[str, Any] = {}  # shared by training, adaptation and scoring
    train: dict[str, Any] = {}
    adapt: dict[str, Any] = {}
    regions: int | None = None  # Faster R-CNN proposals per image, instead of the default of 1000 or more
    published: dict[str, float] = {}  # mAP50 by method, from a paper, under that paper's protocol

    @model_validator(mode="after")
    def _apply_recipe_defaults(self) -> Self:
        recipe = find_recipe(self.recipe)
        self.src, self.tgt = self.src or recipe.src, self.tgt or recipe.tgt or ""
        self.val = self.val or self.tgt
        return self

    @property
    def scoring_options(self) -> dict[str, Any]:
        """The options of `evaluate`. The recipe's `imgsz` is omitted, so a model keeps its training input size."""
        shared = {name: value for name, value in find_recipe(self.recipe).shared.items() if name != "imgsz"}
        return shared | self.settings


class Plan(BaseModel):
    model_config = ConfigDict(extra="forbid")

    needs: str = ""  # the required datasets
    cost: str = ""
    shared: dict[str, Any] = {}  # holds YAML anchors
    methods: dict[str, dict[str, Any]] = {}  # aliases: a method with its options
    studies: list[Study]

    def list_cells(self) -> list[tuple[Study, str, int]]:
        """Return the (study, method, seed) of every run."""
        return [
            (study, method, seed)
            for study in self.studies
            for method, seed in [(SOURCE, 0), *((method, seed) for seed in study.seeds for method in study.methods)]
            if method != "adabn" or seed == study.seeds[0]  # the seed affects only its image sample
        ]


def get_cell_directory(work_directory: Path, study: Study, method: str, seed: int) -> Path:
    return work_directory / study.name / f"{method}-{seed}"
