"""Methods in their published form: the teacher labels each batch of whole images, and the optimiser is SGD."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar

import numpy as np
import torch
from torch.nn import functional

from sfodkit.adapter import Adapter
from sfodkit.data.transforms.mosaics import Augmentation, Example, TrainingBatch
from sfodkit.engine.callbacks import Progress
from sfodkit.engine.objective import LossTerm, compute_clean_term
from sfodkit.engine.optimiser import Sgd
from sfodkit.engine.stages import Stage, State
from sfodkit.engine.trainer import TrainConfig
from sfodkit.inputs import Batch
from sfodkit.methods.base import Method, Task
from sfodkit.methods.self_training import to_hard_labels
from sfodkit.priors import build_box_prior
from sfodkit.runtime import distributed
from sfodkit.runtime.precision import autocast
from sfodkit.runtime.transfers import upload
from sfodkit.structures import Boxes

SHORT_SIDE = 600
MAX_STAGE_IMAGES = 2000  # per process; their priors are held in memory
PUBLISHED_METHODS: dict[str, type["PublishedMethod"]] = {}


def register_published_method[MethodClass: type["PublishedMethod"]](name: str) -> Callable[[MethodClass], MethodClass]:
    """Return a decorator that registers a class for `--method NAME --as-published`."""
    return lambda method_class: PUBLISHED_METHODS.setdefault(name, method_class)  # type: ignore[return-value]


class PublishedMethod(Method):
    """Base class of the published forms. Each epoch is a new permutation of all images."""

    published_settings: ClassVar[Mapping[str, Any]]  # the recipe and the user's options override these
    softmax_threshold: float
    decay: float  # of the teacher's EMA, per update
    updates_each_epoch = False  # update the EMA once per epoch instead of once per step
    augmentation = Augmentation(pipeline="published", erase=True, whole=True)

    def __init__(self, task: Task) -> None:
        super().__init__(task)
        settings, scale = self.settings, self.source.facts.score_scale
        self.threshold = settings.threshold or scale.published_threshold or self.softmax_threshold
        self.images_per_step = settings.batch * settings.accumulate * distributed.get_world_size()
        self.epoch_steps = math.ceil(len(task.images) / self.images_per_step)
        self.stage = (0, 0)  # start and end step

    def build_sgd_config(self) -> Sgd:
        return Sgd()

    def predict_pseudo_labels(self, weak_batch: Batch, teacher: Adapter) -> Sequence[Boxes]:
        """Return the detections of `teacher` above `threshold` on the weakly augmented `weak_batch`."""
        nms = replace(teacher.facts.nms, conf=self.threshold)
        detections = teacher.postprocess_batch(teacher.candidates(weak_batch), weak_batch.letterboxes, nms)
        return [Boxes(boxes.xyxy, boxes.labels, boxes.scores) for boxes, _ in detections]

    def student_weights(self, epoch: int, progress: Progress) -> State | None:
        """Return weights to load into the student before `epoch`, which starts at 0, or None."""
        return None

    def train_config(self) -> TrainConfig:
        config = replace(super().train_config(), sgd=self.build_sgd_config(), relabel=self._relabel_batch)
        if self.settings.ema is not None:
            return config
        period = self.epoch_steps if self.updates_each_epoch else 1
        return replace(config, ema=period / (1 - self.decay) / config.steps, ema_period=period)

    def loss_terms(self) -> dict[str, LossTerm]:
        """Return the loss terms, with CLEAN at the paper's weight on every detector."""
        unscaled_term = {"clean": partial(compute_clean_term, weights=self.settings.loss_weights, gain=1.0)}
        return super().loss_terms() | (unscaled_term if self.clean else {})

    def next_stage(self, progress: Progress) -> Stage:
        epoch, epoch_step = divmod(progress.step, self.epoch_steps)
        length = min(
            self.epoch_steps - epoch_step,
            math.ceil(MAX_STAGE_IMAGES * distributed.get_world_size() / self.images_per_step),
        )
        self.stage = progress.step, min(progress.step + length, progress.steps)
        return Stage(self.stage[1], None if epoch_step else self.student_weights(epoch, progress))

    def examples(self) -> Sequence[Example]:
        epoch, epoch_step = divmod(self.stage[0], self.epoch_steps)
        order = np.random.default_rng([self.settings.seed, epoch]).permutation(len(self.task.images))
        sample_indices = (
            np.arange((self.stage[1] - self.stage[0]) * self.images_per_step) + epoch_step * self.images_per_step
        )
        images = [self.task.images[index] for index in order[sample_indices % len(order)]]
        masks = self.priors.compute_masks(images, self.task.labeller.store) if self.priors else {}
        return [Example(image, Boxes.from_annotations([], []), masks.get(image)) for image in images]

    def state_dict(self) -> State:
        return {"stage": self.stage}

    def load_state_dict(self, state: State) -> None:
        self.stage = state["stage"]

    @torch.no_grad()
    def _relabel_batch(self, batch: TrainingBatch, teacher: Adapter) -> TrainingBatch:
        weak_batch, device = Batch.from_uint8(batch.pixels if batch.weak is None else batch.weak), teacher.device
        with autocast(device, self.settings.precision):
            targets = [to_hard_labels(boxes) for boxes in self.predict_pseudo_labels(weak_batch, teacher)]
        if self.priors and not self.priors.compute_mask:
            masks = upload(
                torch.from_numpy(np.stack([build_box_prior(boxes, weak_batch.size) for boxes in targets])), device
            )
            batch = replace(batch, priors=functional.interpolate(masks[:, None].float(), batch.priors.shape[1:])[:, 0])
        return replace(batch, targets=targets).to(device)
