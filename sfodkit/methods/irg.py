"""IRG: a mean teacher with distillation on the teacher's proposals, through a learned instance relation graph."""

from typing import ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional

from sfodkit.adapter import Adapter
from sfodkit.data.transforms.mosaics import Augmentation
from sfodkit.engine.objective import LossInputs, LossTerm
from sfodkit.errors import SfodkitError
from sfodkit.inputs import Batch
from sfodkit.methods.base import Task
from sfodkit.methods.published import SHORT_SIDE, PublishedMethod, register_published_method
from sfodkit.methods.self_training import SelfTraining
from sfodkit.registry import register_method
from sfodkit.runtime.precision import autocast, disable_autocast
from sfodkit.structures import Regions

MAX_REGIONS = 300  # per image, in descending order of objectness
MIN_POSITIVE_AFFINITY = 0.5  # after min-max normalisation of each row
TEMPERATURE = 0.07
CONTRAST_WEIGHT = 0.5
EPSILON = 1e-6


@register_method("irg")
class Irg(SelfTraining):
    softmax_threshold = 0.9
    ema = 1.0
    bn = "freeze"
    augmentation = Augmentation((1, 1), erase=True, with_weak=True)

    def __init__(self, task: Task) -> None:
        _check_regions(task.source)
        super().__init__(task)

    def loss_terms(self) -> dict[str, LossTerm]:
        return super().loss_terms() | _build_relation_terms(self.source, self.settings.seed)


@register_published_method("focus")
class PublishedFocus(PublishedMethod):
    """The paper's main run: IRG with CLEAN and PAERL. IRG's three losses need a two-stage detector."""

    published_settings: ClassVar = {"short_side": SHORT_SIDE, "batch": 1, "lr": 1e-3, "epochs": 10}
    softmax_threshold = 0.9
    decay = 0.9
    updates_each_epoch = True
    bn = "freeze"
    clean = True
    paerl = True

    def loss_terms(self) -> dict[str, LossTerm]:
        return super().loss_terms() | _build_relation_terms(self.source, self.settings.seed)


@register_published_method("irg")
class PublishedIrg(PublishedFocus):
    clean = False
    paerl = False

    def __init__(self, task: Task) -> None:
        _check_regions(task.source)
        super().__init__(task)


def _check_regions(source: Adapter) -> None:
    if not source.facts.region_width:
        raise SfodkitError(
            "irg needs the region features of a two-stage detector such as Faster R-CNN, and "
            f"{source.facts.arch} has none; choose another --method"
        )


def _build_relation_terms(source: Adapter, seed: int) -> dict[str, LossTerm]:
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(seed)
        return {"relations": RelationGraph(width)} if (width := source.facts.region_width) else {}


class RelationGraph(nn.Module):
    """A per-image graph network that is trained jointly with the student, and is not saved with the result."""

    def __init__(self, width: int) -> None:
        super().__init__()
        hidden = max(width // 4, 1)
        self.query, self.key = nn.Linear(width, width), nn.Linear(width, width)
        self.layers = nn.ModuleList(
            nn.Linear(*widths) for widths in ((width, hidden), (hidden, hidden), (hidden, width))
        )
        self.projections = nn.ModuleList(
            nn.Sequential(nn.Linear(width, width), nn.ReLU(), nn.Linear(width, width)) for _ in range(2)
        )

    def forward(self, inputs: LossInputs) -> dict[str, Tensor]:
        describe, weak = inputs.output.describe, inputs.batch.weak
        if describe is None or weak is None:
            return {}
        with autocast(inputs.student.device, inputs.precision):
            with torch.no_grad():
                teacher_regions = inputs.teacher.regions(Batch.from_uint8(weak))
            return self._compute_batch_losses(
                inputs.student, inputs.teacher, describe(teacher_regions.proposals), teacher_regions
            )

    def _compute_batch_losses(
        self, student: Adapter, teacher: Adapter, student_regions: Regions, teacher_regions: Regions
    ) -> dict[str, Tensor]:
        counts = [len(rows) for rows in teacher_regions.proposals]
        image_losses = []
        for student_features, teacher_features in zip(
            student_regions.features.split(counts), teacher_regions.features.split(counts)
        ):
            if len(student_features):
                image_losses.append(
                    self._compute_image_losses(
                        student, teacher, student_features[:MAX_REGIONS], teacher_features[:MAX_REGIONS]
                    )
                )
        means = torch.stack(image_losses).mean(0) if image_losses else torch.zeros(3, device=student.device)
        return dict(zip(("distillation", "graph", "contrast"), means))

    def compute_affinities(self, features: Tensor) -> Tensor:
        queries, keys = self.query(features), self.key(features)
        with disable_autocast(features.device):  # they are squared next, which overflows fp16
            return queries.float() @ keys.float().T

    def refine_features(self, features: Tensor, affinities: Tensor) -> Tensor:
        adjacency = functional.normalize(affinities.square(), p=1, dim=1)
        for layer in self.layers:
            features = layer(adjacency @ features).relu()
        return features

    def _compute_image_losses(
        self, student: Adapter, teacher: Adapter, student_features: Tensor, teacher_features: Tensor
    ) -> Tensor:
        affinities = self.compute_affinities(student_features)
        logits, teacher_logits = student.classify_regions(student_features), teacher.classify_regions(teacher_features)
        refined_logits = student.classify_regions(self.refine_features(student_features, affinities))
        teacher_refined_logits = teacher.classify_regions(
            self.refine_features(teacher_features, self.compute_affinities(teacher_features))
        )
        anchors, keys = (projection(student_features) for projection in self.projections)
        with disable_autocast(student_features.device):
            graph = compute_kl_divergence(logits, refined_logits) + compute_kl_divergence(
                teacher_logits, teacher_refined_logits
            )
            contrast = CONTRAST_WEIGHT * compute_contrastive_loss(anchors.float(), keys.float(), affinities.detach())
            return torch.stack([compute_kl_divergence(teacher_logits, logits), graph, contrast])


def compute_kl_divergence(target: Tensor, logits: Tensor) -> Tensor:
    """Return KL(`target` || `logits`), both given as logits, averaged over rows. `target` gets no gradient."""
    return functional.kl_div(
        logits.log_softmax(1), target.detach().log_softmax(1), reduction="batchmean", log_target=True
    )


def compute_contrastive_loss(anchors: Tensor, keys: Tensor, affinities: Tensor) -> Tensor:
    """Return the supervised contrastive loss. A region's positives are itself and the regions of high affinity."""
    low, high = affinities.aminmax(dim=1, keepdim=True)
    positives = ((affinities - low) / (high - low + EPSILON) > MIN_POSITIVE_AFFINITY).fill_diagonal_(True)
    similarity = functional.normalize(anchors, dim=1) @ functional.normalize(keys, dim=1).T / TEMPERATURE
    return -((similarity.log_softmax(1) * positives).sum(1) / positives.sum(1)).mean()
