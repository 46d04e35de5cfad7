"""PETS: periodically exchanged teacher and student."""

from collections.abc import Sequence
from copy import deepcopy
from typing import ClassVar

from torch import Tensor
from torch.nn import functional

from sfodkit.adapter import Adapter
from sfodkit.data.transforms.mosaics import Augmentation
from sfodkit.engine.callbacks import Progress
from sfodkit.engine.objective import LossInputs, LossTerm
from sfodkit.engine.optimiser import Sgd
from sfodkit.engine.stages import State
from sfodkit.inputs import Batch
from sfodkit.labelling.ensemble import Predictor
from sfodkit.labelling.fusion import fuse_views
from sfodkit.methods.base import Method
from sfodkit.methods.published import SHORT_SIDE, PublishedMethod, register_published_method
from sfodkit.methods.self_training import SelfTraining
from sfodkit.registry import register_method
from sfodkit.structures import Boxes, Pixels

EXCHANGE_WARM_UP = 0.2  # fraction of the rounds
WARM_UP_EPOCHS = 2
FOCAL_GAMMA = 1.5
CLASS_WEIGHT = 2.0


class WithStaticTeacher(Method):
    """A static teacher swaps weights with the student, and must agree with the EMA teacher on each box."""

    threshold: float
    bn = "live"

    def start(self) -> Adapter:
        student = super().start()
        self.static_teacher = student.copy().eval()
        return student

    def exchange_weights(self, student: Adapter) -> State:
        """Load the weights of `student` into the static teacher, and return its previous weights."""
        weights = deepcopy(self.static_teacher.state_dict())
        self.static_teacher.load_state_dict(student.state_dict())
        return weights

    def fuse_consensus(self, *teacher_detections: Sequence[Boxes]) -> list[Boxes]:
        """Return, per image, the fused boxes that every teacher detects above `threshold`."""
        confident = (
            [boxes[boxes.scores >= self.threshold] for boxes in detections] for detections in teacher_detections
        )
        return [fuse_views(pair, unanimous=True) for pair in zip(*confident)]

    def state_dict(self) -> State:
        return super().state_dict() | {"static": self.static_teacher.state_dict()}

    def load_state_dict(self, state: State) -> None:
        super().load_state_dict(state)
        self.static_teacher.load_state_dict(state["static"])


@register_method("pets")
class Pets(WithStaticTeacher, SelfTraining):
    """The weights are exchanged before each round after the warm-up."""

    softmax_threshold = 0.5
    ema = 0.27
    augmentation = Augmentation((1, 1), erase=True)

    def student_weights(self, round_index: int, progress: Progress) -> State | None:
        is_warm_up = round_index < EXCHANGE_WARM_UP * len(self.round_schedule.ends)
        return None if is_warm_up else self.exchange_weights(progress.student)

    def predictor(self, progress: Progress) -> Predictor:
        teachers = self.ensemble(progress.teacher), self.ensemble(self.static_teacher)

        def predict_consensus(images: Sequence[Pixels]) -> list[Boxes]:
            return self.fuse_consensus(*(teacher(images) for teacher in teachers))

        return predict_consensus


@register_published_method("pets")
class PublishedPets(WithStaticTeacher, PublishedMethod):
    published_settings: ClassVar = {"short_side": SHORT_SIDE, "batch": 8, "lr": 8e-4, "epochs": 10}
    softmax_threshold = 0.5
    decay = 0.999

    def build_sgd_config(self) -> Sgd:
        decay_step = WARM_UP_EPOCHS * self.epoch_steps
        return Sgd(min(1000, decay_step), decay_step)

    def predict_pseudo_labels(self, weak_batch: Batch, teacher: Adapter) -> Sequence[Boxes]:
        return self.fuse_consensus(
            super().predict_pseudo_labels(weak_batch, teacher),
            super().predict_pseudo_labels(weak_batch, self.static_teacher),
        )

    def student_weights(self, epoch: int, progress: Progress) -> State | None:
        return None if epoch < WARM_UP_EPOCHS else self.exchange_weights(progress.student)

    def loss_terms(self) -> dict[str, LossTerm]:
        """Return the loss terms with those of PETS first, so that PAERL replaces the focal loss."""
        return {"pets": compute_pets_losses, **super().loss_terms()}


def compute_pets_losses(inputs: LossInputs) -> dict[str, Tensor]:
    """Return the class and objectness losses times `CLASS_WEIGHT`. A softmax head uses a focal loss."""
    classes, losses = inputs.output.classes, dict(inputs.output.losses)
    if classes.quality is None:
        errors = functional.cross_entropy(classes.logits, classes.labels, reduction="none")
        losses["class"] = (errors * (-(-errors).expm1()).clamp(min=1e-12) ** FOCAL_GAMMA).sum() * classes.scale
    return {name: CLASS_WEIGHT * losses[name] for name in ("class", "rpn_objectness") if name in losses}
