"""The training loss: the detector's native terms, plus additional terms that extend or replace them."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from torch import Tensor, nn

from sfodkit import losses
from sfodkit.adapter import Adapter
from sfodkit.config import LossWeights
from sfodkit.data.transforms.mosaics import TrainingBatch
from sfodkit.inputs import Batch
from sfodkit.runtime.precision import autocast
from sfodkit.structures import TrainingPass


@dataclass(frozen=True)
class LossInputs:
    """The inputs of a loss term.

    Attributes:
        output: The student's training pass on `batch`.
        batch: The training crops, with their boxes and priors.
        student: The model in training.
        teacher: The exponential moving average of the student.
        precision: The `precision` setting, for additional forward passes.
    """

    output: TrainingPass
    batch: TrainingBatch
    student: Adapter
    teacher: Adapter
    precision: str


# Returns losses by name; each replaces an earlier loss of that name. The parameters of an `nn.Module` term are trained.
type LossTerm = Callable[[LossInputs], Mapping[str, Tensor]]


class Objective(nn.Module):
    """Maps a batch to named losses. It owns all trained modules, because DDP only synchronises those in `forward`."""

    def __init__(self, student: Adapter, teacher: Adapter, terms: Mapping[str, LossTerm], precision: str) -> None:
        super().__init__()
        self.student, self.terms, self.precision = student, terms, precision
        self.trained_terms = nn.ModuleDict({name: term for name, term in terms.items() if isinstance(term, nn.Module)})
        self._teacher = (teacher,)  # the tuple prevents its registration as a submodule

    def forward(self, batch: TrainingBatch) -> dict[str, Tensor]:
        with autocast(self.student.device, self.precision):
            output = self.student(Batch.from_uint8(batch.pixels), batch.targets)
        inputs, named_losses = (
            LossInputs(output, batch, self.student, *self._teacher, self.precision),
            dict(output.losses),
        )
        for term in self.terms.values():
            named_losses |= term(inputs)
        return named_losses


def compute_paerl_term(inputs: LossInputs, weights: LossWeights) -> dict[str, Tensor]:
    """Return the PAERL loss under the name "class", which replaces the detector's classification loss."""
    classes, common_weights = inputs.output.classes, weights.model_dump(include={"w_fg", "m", "alpha", "beta", "gamma"})
    logits, labels, scale = classes.logits, classes.labels, classes.scale
    if classes.quality is None:
        return {"class": losses.paerl_loss(logits, labels, scale=scale, w_bg=weights.w_bg, **common_weights)}
    binary_loss = classes.binary_loss or losses.binary_cross_entropy
    return {
        "class": losses.sigmoid_paerl_loss(
            logits, labels, classes.quality, binary_loss=binary_loss, scale=scale, **common_weights
        )
    }


def compute_clean_term(inputs: LossInputs, weights: LossWeights, gain: float | None = None) -> dict[str, Tensor]:
    """Return the CLEAN loss, scaled by `gain` or by default the student's `facts.clean_gain`."""
    priors, valid = inputs.batch.priors, inputs.batch.valid
    activation = losses.activation_map(inputs.output.features, (priors.shape[1], priors.shape[2]), valid)
    loss = losses.clean_loss(activation, priors, valid, l1_weight=weights.l1_weight, dice_weight=weights.dice_weight)
    return {"clean": (gain or inputs.student.facts.clean_gain) * loss}
