"""The base class of adaptation methods, and the task that they receive."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, ClassVar

import numpy as np

from sfodkit.adapter import Adapter
from sfodkit.config import ADAPT_STEPS, AdaptSettings, Constants, NormPolicy
from sfodkit.data import ImageRef
from sfodkit.data.transforms.mosaics import Augmentation, Example
from sfodkit.engine.batchnorm import estimate_statistics
from sfodkit.engine.callbacks import Progress
from sfodkit.engine.objective import LossTerm, compute_clean_term, compute_paerl_term
from sfodkit.engine.side_outputs import build_auxiliary_terms
from sfodkit.engine.stages import Stage, State
from sfodkit.engine.trainer import TrainConfig
from sfodkit.labelling import Labeller
from sfodkit.labelling.rescoring import SoftLabelConfig, SoftLabeller
from sfodkit.priors import Priors
from sfodkit.registry import LOSSES
from sfodkit.runtime import distributed
from sfodkit.runtime.precision import autocast
from sfodkit.selection.holdout import HoldoutConfig, HoldoutSplit, split_images
from sfodkit.selection.profile import profile_target
from sfodkit.selection.selector import ModelSelector, Selection, SelectionConfig


class NothingToLearn(Exception):
    """The target images provide no training signal. The message is the reason, and results.json stores `cause`."""

    cause = "sees too little"


class TooFewImages(NothingToLearn):
    cause = "too few images"


@dataclass(frozen=True)
class Task:
    """The validated inputs of an adaptation run.

    Attributes:
        original: The user's model, with all of its classes.
        labels: The classes of `original` that are to be adapted and returned.
        ordered_images: The target images in the order of their files and frames.
        settings: The user's settings.
        labeller: Runs a detector or an ensemble over images.
        labelled: The images that the user has labelled, with the classes of `source`.
        declared_labels: The classes of `source` that the labelled dataset declares, with or without objects.
        modifications: How the class ids and input size of `source` differ from those of the user's model.
    """

    original: Adapter
    labels: Sequence[int]
    ordered_images: Sequence[ImageRef]
    settings: AdaptSettings
    labeller: Labeller
    labelled: Sequence[Example] = ()
    declared_labels: Sequence[int] = ()
    modifications: Sequence[str] = ()

    @cached_property
    def source(self) -> Adapter:
        """The user's model pruned to `labels`. Copy it before modifying it."""
        return self.original.with_classes(self.labels)

    @cached_property
    def images(self) -> list[ImageRef]:
        """The target images, shuffled by the seed."""
        order = np.random.default_rng(self.settings.seed).permutation(len(self.ordered_images))
        return [self.ordered_images[index] for index in order.tolist()]

    def split_images(self, config: HoldoutConfig) -> HoldoutSplit:
        """Deduplicate the target images, and split them into training and held-out images."""
        return split_images(self.ordered_images, self.labeller.store, config, self.settings.seed)

    def build_soft_labeller(self, config: SoftLabelConfig) -> SoftLabeller:
        """Return a labeller of soft boxes for the classes `labels`."""
        return SoftLabeller(self.labeller, self.original, self.labels, self.source, config, self.settings.threshold)

    def apply_adabn(self, model: Adapter) -> Adapter:
        """Return a copy of `model` with the batch-norm statistics of the target images."""
        model = model.copy()
        with autocast(model.device, self.settings.precision):
            estimate_statistics(model, self.images, self.labeller.store, self.settings.batch)
        return model


class Method:
    """An adaptation method. The trainer calls it, and it returns values without modifying the trainer.

    The class attributes are its defaults, which the user's settings override. The constructor runs before the run
    directory exists, so it rejects invalid input and leaves slow work to `start`.
    """

    Config: ClassVar[type[Constants]] = Constants  # the fields that `--method-options` may set
    steps: int = ADAPT_STEPS
    rate: float = 1.0  # multiplier of the family's learning rate
    ema: float = 0.125  # time constant of the teacher's EMA, as a fraction of the run
    bn: NormPolicy = "adapt"
    clean: bool = False
    paerl: bool = False
    augmentation: Augmentation = Augmentation()

    def __init__(self, task: Task) -> None:
        self.task, self.source, self.settings = task, task.source, task.settings
        self.config: Any = self.Config.from_layers(task.settings.method_options)
        for name, value in task.settings.model_dump(include={"bn", "ema"}, exclude_none=True).items():
            setattr(self, name, value)
        self.clean, self.paerl = self.switches(task.settings)
        self._registered_terms = {name: LOSSES[name] for name in task.settings.losses or ()}
        self.priors = Priors(self.source, task.images, task.settings) if self.clean and self.steps else None

    @classmethod
    def switches(cls, settings: AdaptSettings) -> tuple[bool, bool]:
        """Return whether CLEAN and PAERL are enabled."""
        clean = cls.clean if settings.clean is None else settings.clean
        return clean, cls.paerl if settings.paerl is None else settings.paerl

    @classmethod
    def get_few_shot_class(cls) -> "type[Method] | None":
        """Return the class that runs this method with `--labelled`, or None if the method uses no labels."""
        return None

    @classmethod
    def has_candidates(cls) -> bool:
        """Return whether the method overrides `candidates`."""
        return cls.candidates is not Method.candidates

    def start(self) -> Adapter:
        """Return the initial student. A resumed run calls this again."""
        return self.task.apply_adabn(self.source) if self.bn in ("adapt", "fixed") else self.source.copy()

    def train_config(self) -> TrainConfig:
        """Return the trainer's configuration. With 0 steps, the result is the model that `start` returned."""
        steps = self.steps and self.settings.get_total_steps(
            len(self.task.images), self.steps, distributed.get_world_size()
        )
        lr = self.settings.lr or self.rate * self.source.facts.learning_rate
        return TrainConfig(steps, lr, self.ema, self.loss_terms(), self.augmentation, self.bn in ("adapt", "live"))

    def loss_terms(self) -> dict[str, LossTerm]:
        """Return the terms that are added to the detector's native losses, by name."""
        optional_terms = {"paerl": (self.paerl, compute_paerl_term), "clean": (self.clean, compute_clean_term)}
        terms: dict[str, LossTerm] = {
            name: partial(term, weights=self.settings.loss_weights)
            for name, (is_enabled, term) in optional_terms.items()
            if is_enabled
        }
        return terms | build_auxiliary_terms(self.source) | self._registered_terms

    def next_stage(self, progress: Progress) -> Stage | None:
        """Prepare the examples of the next stage and return it, or return None to end training."""
        raise NotImplementedError

    def examples(self) -> Sequence[Example]:
        """Return the images and boxes of the current stage."""
        return []

    def get_training_images(self) -> Sequence[ImageRef]:
        """Return the target images that may be trained on, as opposed to those held out."""
        return self.task.images

    def candidates(self, trained: Adapter) -> dict[str, Adapter]:
        """Return the candidates for model selection, by name. With none, `trained` is only checked for collapse."""
        return {}

    def get_selector(self) -> ModelSelector:
        """Return the selector for the final check. By default, this profiles the target with default constants."""
        config = SelectionConfig()
        labeller = self.task.build_soft_labeller(config)
        return ModelSelector(profile_target(labeller, self.task.split_images(config), config), labeller, config)

    def select_model(self, selector: ModelSelector, candidates: Mapping[str, Adapter], trained: Adapter) -> Selection:
        """Select the result among the source and the non-empty `candidates`."""
        return selector.select_model(candidates, trained)

    def details(self) -> Mapping[str, Any]:
        """Return entries for results.json."""
        return {"rounds": []}

    def state_dict(self) -> State:
        """Return the state that a resumed run needs, as tensors and plain values."""
        return {}

    def load_state_dict(self, state: State) -> None:
        """Restore the `state` that `state_dict` returned."""
