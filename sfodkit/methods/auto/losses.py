"""The loss terms of `auto`: soft targets, and distillation from the source model on target and replay images."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from sfodkit.adapter import Adapter
from sfodkit.detector import hooks
from sfodkit.detector.scores import SCORE_SCALES, ScoreKind
from sfodkit.engine.objective import LossInputs
from sfodkit.engine.side_outputs import compute_auxiliary_error
from sfodkit.inputs import Batch
from sfodkit.losses import binary_cross_entropy
from sfodkit.runtime.precision import autocast
from sfodkit.runtime.transfers import upload
from sfodkit.selection.retention import concatenate_scores, get_proposals
from sfodkit.structures import ClassTargets, SoftBoxes

MAX_DISTILLED_SCORE = 0.12  # higher source scores are not distilled, so that confident errors can be corrected
MAX_BACKGROUND_TARGET = 0.02
FOCAL_GAMMA = 1.5  # of the quality focal loss
FEATURE_WEIGHT = 3.0
EPSILON = 1e-6


@dataclass(frozen=True)
class TargetLoss:
    """The losses on target crops: "class" against soft targets, and "anchor", distillation from the frozen `source`.

    Without a pseudo-label, the target is the source's score, up to `max_background_score`: a target of 0 would lower
    the logits of absent classes without bound. For `frozen_classes`, the target is always the source's score.
    """

    source: Adapter
    distillation_weight: float
    max_background_score: float
    uses_soft_targets: bool
    frozen_classes: Tensor  # [K] bool

    def __call__(self, inputs: LossInputs) -> dict[str, Tensor]:
        classes, facts, class_count = inputs.output.classes, self.source.facts, len(self.source.names)
        targets = None
        if self.uses_soft_targets:
            targets = assign_soft_targets(classes, SoftBoxes.join(inputs.batch.targets).class_scores)
        if facts.untraceable:  # the rows of source and student do not correspond
            return {} if targets is None else {"class": compute_soft_class_loss(classes, targets, facts.head_kind)}
        student_logits, source_scores = self._predict_aligned_rows(inputs)
        has_training_rows, losses = student_logits is classes.logits, {}
        pseudo_labels = torch.zeros_like(source_scores)
        if targets is not None:
            if has_training_rows:
                pseudo_labels = targets
                remainder = 1 if classes.quality is not None else 1 - targets.sum(1, keepdim=True)  # softmax sums to 1
                targets = targets.maximum(remainder * source_scores.clamp(max=self.max_background_score))
                targets = torch.where(self.frozen_classes, source_scores, targets)
            losses["class"] = compute_soft_class_loss(classes, targets, facts.head_kind)
        elif has_training_rows:
            pseudo_labels = functional.one_hot(classes.labels, class_count + 1)[:, :class_count]
        if len(student_logits) == len(source_scores):
            if student_logits.shape[1] != class_count:
                student_logits = compute_log_odds(student_logits.softmax(1)[:, :class_count])
            errors = functional.smooth_l1_loss(student_logits, compute_log_odds(source_scores), reduction="none")
            max_score = facts.head_scale.from_common(MAX_DISTILLED_SCORE)
            row_errors = (errors * ((pseudo_labels < MAX_BACKGROUND_TARGET) & (source_scores < max_score))).mean(1)
            losses["anchor"] = self.distillation_weight * _compute_weighted_mean(row_errors, source_scores.amax(1))
        return losses

    def _predict_aligned_rows(self, inputs: LossInputs) -> tuple[Tensor, Tensor]:
        """Return the student's logits and the source's scores for the same anchors or regions."""
        batch, describe_regions = Batch.from_uint8(inputs.batch.pixels), inputs.output.describe
        with autocast(self.source.device, inputs.precision):
            if describe_regions is None:
                with torch.no_grad():
                    source_scores = concatenate_scores(self.source.candidates(batch))
                logits = inputs.output.classes.logits
                return (logits if len(logits) == len(source_scores) else logits[:0]), source_scores
            with torch.no_grad():
                regions = self.source.regions(batch)
                source_scores = self.source.classify_regions(regions.features).softmax(1)[:, :-1]
            return inputs.student.classify_regions(describe_regions(regions.proposals).features), source_scores


@dataclass(frozen=True)
class ReplayLoss:
    """Distillation of the scores and feature maps of `source` on randomly scaled, shifted and flipped `images`."""

    source: Adapter
    images: Tensor  # [N, H, W, 3] uint8
    batch_size: int
    weight: float

    def __call__(self, inputs: LossInputs) -> dict[str, Tensor]:
        student, batch = inputs.student, self._sample_batch()
        layers = self.source.facts.layers.neck or self.source.facts.layers.stages[1:]
        with autocast(student.device, inputs.precision), hooks.use_eval_mode(student):
            with torch.no_grad(), self.source.capture(layers) as source_features:
                source_candidates = self.source.candidates(batch)
            with student.capture(layers) as student_features:
                candidates = student.candidates(batch, get_proposals(source_candidates))
        scores, source_scores = concatenate_scores(candidates), concatenate_scores(source_candidates)
        errors = functional.smooth_l1_loss(compute_log_odds(scores), compute_log_odds(source_scores), reduction="none")
        row_loss = _compute_weighted_mean(errors.mean(1), source_scores.amax(1))
        score_loss = row_loss + _compute_weighted_mean(errors, source_scores)
        feature_losses = torch.stack(
            [_compute_relative_mse(student_features[layer].float(), source_features[layer].float()) for layer in layers]
        )
        auxiliary = {name: torch.stack([image.side[name] for image in candidates]) for name in candidates[0].side}
        loss = (
            score_loss + FEATURE_WEIGHT * feature_losses.mean() + compute_auxiliary_error(auxiliary, source_candidates)
        )
        return {"replay": self.weight * loss}

    def _sample_batch(self) -> Batch:
        device, images = self.source.device, self.images[torch.randint(len(self.images), (self.batch_size,))]
        pixels = Batch.from_uint8(upload(images, device)).pixels
        scales, affine = torch.empty(self.batch_size).uniform_(0.75, 1.3), torch.zeros(self.batch_size, 2, 3)
        affine[:, 0, 0], affine[:, 1, 1] = scales * torch.randn(self.batch_size).sign(), scales
        affine[:, :, 2].uniform_(-0.15, 0.15)
        grid = functional.affine_grid(upload(affine, device), list(pixels.shape), align_corners=False)
        warped = functional.grid_sample(pixels, grid, padding_mode="reflection", align_corners=False)
        return Batch.from_pixels(warped).to(device)


def assign_soft_targets(classes: ClassTargets, class_scores: Tensor) -> Tensor:
    """Return targets of shape [rows, K]: the `class_scores` of each foreground row's box, times its match quality."""
    is_foreground = classes.labels < class_scores.shape[1]
    box_indices = torch.where(is_foreground, classes.assigned, len(class_scores))  # type: ignore[arg-type]
    targets = functional.pad(class_scores, (0, 0, 0, 1))[box_indices]
    return targets if classes.quality is None else targets * classes.quality[:, None]


def compute_soft_class_loss(classes: ClassTargets, targets: Tensor, head_kind: ScoreKind) -> Tensor:
    """Return a classification loss whose minimum is where the scores equal `targets`."""
    if classes.quality is None:
        targets = targets / targets.sum(1, keepdim=True).clamp(min=1)
        probabilities = torch.cat([targets, 1 - targets.sum(1, keepdim=True)], dim=1)
        # As in the head's native loss, a row is down-weighted by its background probability.
        weights = 1 / (probabilities[:, :-1].sum(1) + probabilities[:, -1] / SCORE_SCALES[head_kind].background_weight)
        losses = functional.cross_entropy(classes.logits, probabilities, reduction="none")
        return (losses * weights).sum() / weights.mean() * classes.scale
    losses = binary_cross_entropy(classes.logits, targets)
    if "focal" in head_kind:  # the native focal loss would bias a soft target towards 0.5
        losses = losses * (classes.logits.sigmoid() - targets).abs().pow(FOCAL_GAMMA)
    return losses.sum() * classes.scale


def compute_log_odds(scores: Tensor) -> Tensor:
    """Return the logits of `scores`. Unlike `torch.logit`, this keeps a gradient for very low scores."""
    return scores.clamp(min=1e-12).log() - (-scores.clamp(max=1 - EPSILON)).log1p()


def _compute_weighted_mean(values: Tensor, weights: Tensor) -> Tensor:
    return (values * weights).sum() / weights.sum().clamp(min=EPSILON)


def _compute_relative_mse(features: Tensor, targets: Tensor) -> Tensor:
    return functional.mse_loss(features, targets) / targets.square().mean().clamp(min=EPSILON)
