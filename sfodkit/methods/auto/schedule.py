"""The training schedule of `auto`, as a pure function of the target profile."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from sfodkit.adapter import Facts
from sfodkit.config import AdaptSettings
from sfodkit.data.cache import MAX_SCALE
from sfodkit.data.transforms.mosaics import CANVAS_ASPECT_RATIO, Augmentation, compute_canvas_size
from sfodkit.data.transforms.photometry import MILD
from sfodkit.detector.scores import HIGH_CONFIDENCE
from sfodkit.inputs import InputRule
from sfodkit.labelling import ImageDetections, View
from sfodkit.labelling.labeller import get_boxes
from sfodkit.labelling.view_search import CONTRAST_ENHANCEMENTS
from sfodkit.methods.auto.config import AutoConfig
from sfodkit.methods.self_training import RoundSchedule, schedule_rounds
from sfodkit.selection.profile import TargetProfile
from sfodkit.structures import SoftBoxes

STEPS_PER_REPLAY_IMAGE = 6
REPLAY_COST = 0.5  # relative to a step without replay
STRONG_SOURCE_AGREEMENT = 0.5
MAX_CROP_FRACTION = 0.7  # of the image's longer side
MAX_PAIR_AREA = 2.0  # relative to the smallest canvas; a larger canvas holds one crop instead of two
MIN_UPPER_ZOOM, ZOOM_RANGE = 1.1, 3.0
WHOLE_MAX_ZOOM, WHOLE_ZOOM_RANGE, WHOLE_BATCH_FRACTION = 1.4, 1.55, 0.5  # for a detector that needs the whole canvas
ENHANCED_CROP_FRACTION = 0.3  # if every TTA view enhances contrast
CLASS_BALANCE = 0.3
SMALL_OBJECT_ZOOMS = (0.5, 1.2)  # training at larger scales transfers poorly to the inference scale


@dataclass(frozen=True)
class Schedule:
    """All decisions that are made before the first step."""

    rounds: RoundSchedule
    augmentation: Augmentation
    min_score: float | None  # of a pseudo-label; None keeps the labeller's
    distillation_weight: float
    replay_weight: float
    replay_image_count: int
    frozen_classes: Tensor  # [K] bool; their targets are the source's scores
    max_logit_change: float
    source_weights: Sequence[float]  # of the averaged candidates


def build_schedule(
    profile: TargetProfile,
    config: AutoConfig,
    settings: AdaptSettings,
    facts: Facts,
    image_count: int,
    world_size: int = 1,
    min_rounds: int = 1,
) -> Schedule:
    """Derive the schedule for a source model with `facts`. `image_count` includes duplicates, and defines an epoch.

    Distillation is weighted by the squared source agreement, and replay by the squared replay demand.
    """
    training_count, replay_demand = len(profile.split.training_images), _compute_replay_demand(profile)
    # The time that replay does not use goes into more steps.
    steps_per_root_image = config.steps_per_root_image * (1 + REPLAY_COST * (1 - replay_demand))
    max_steps = min(config.max_steps_per_image * training_count, config.max_steps)
    default_steps = math.ceil(min(steps_per_root_image * training_count**0.5, max_steps))
    steps = settings.get_total_steps(image_count, default_steps, world_size)
    round_count = min(settings.rounds or max(round(steps / config.steps_per_round), min_rounds), steps)
    round_samples = steps // round_count * settings.batch * settings.accumulate
    class_count = len(profile.absent_classes)
    return Schedule(
        rounds=schedule_rounds(steps, round_count, round_samples, config.round_images, training_count, world_size),
        augmentation=build_augmentation(profile.holdout_predictions, profile.views.labelling_views, facts.input),
        min_score=None if settings.threshold else _select_min_score(profile, config),
        distillation_weight=config.anchor_weight * profile.source_agreement**2,
        replay_weight=config.replay_weight * replay_demand**2,
        replay_image_count=min(config.replay_pictures, math.ceil(steps / STEPS_PER_REPLAY_IMAGE), 2 * class_count),
        frozen_classes=_find_frozen_classes(profile, facts),
        max_logit_change=config.max_logit_change,
        source_weights=config.source_averages,
    )


def build_augmentation(
    samples: Sequence[ImageDetections], views: Sequence[View], input_rule: InputRule
) -> Augmentation:
    """Fit the training crops to the objects in `samples`, at a constant pixel cost per batch.

    Larger objects get larger but fewer crops, and a range of scales that extends further down.
    """
    sizes = np.array([input_rule.fit(item.size) for item in samples])
    scale_factors = [size.max() / max(item.size) for size, item in zip(sizes, samples)]
    extents = torch.cat([item.boxes.sizes.amax(1) * factor for item, factor in zip(samples, scale_factors)]).numpy()
    weights = torch.cat([item.boxes.scores for item in samples]).square().numpy()
    extent = float(np.quantile(extents, 0.75, weights=weights, method="inverted_cdf")) if weights.any() else 0.0
    size = np.median(sizes, axis=0)
    min_canvas, canvas = compute_canvas_size(size, 0, input_rule), compute_canvas_size(size, extent, input_rule)
    grid, zooms = (1, CANVAS_ASPECT_RATIO), SMALL_OBJECT_ZOOMS
    if input_rule.whole_canvas:
        max_zoom = float(np.clip(1.2 * size.min() / max(extent, 1), MIN_UPPER_ZOOM, WHOLE_MAX_ZOOM))
        grid, zooms = (1, 1), (max_zoom / WHOLE_ZOOM_RANGE, max_zoom)
    elif np.prod(canvas) > MAX_PAIR_AREA * np.prod(min_canvas):
        crop_size = min(canvas[1] / CANVAS_ASPECT_RATIO, MAX_CROP_FRACTION * size.max())
        grid, canvas = (1, 1), (min(canvas[0], input_rule.round_up(crop_size)), input_rule.round_up(crop_size))
        max_zoom = float(np.clip(1.2 * crop_size / extent, MIN_UPPER_ZOOM, MAX_SCALE))
        zooms = max_zoom / ZOOM_RANGE, max_zoom
    enhanced_view_count = sum(view.preprocessing in CONTRAST_ENHANCEMENTS for view in views)
    return Augmentation(
        grid,
        MILD,
        restored=ENHANCED_CROP_FRACTION * enhanced_view_count / len(views),
        balance=CLASS_BALANCE,
        zooms=zooms,
        canvas=canvas,
        batch_fraction=WHOLE_BATCH_FRACTION
        if input_rule.whole_canvas
        else float(np.prod(min_canvas) / np.prod(canvas)),
    )


def _compute_replay_demand(profile: TargetProfile) -> float:
    """Return the fraction of absent classes, or the source agreement of a strong pruned model if that is higher.

    A model that `--classes` has pruned has no absent class, but a few pseudo-labels would degrade its rare ones.
    """
    absent_fraction = float(profile.absent_classes.float().mean())
    is_strong = not profile.has_few_classes and profile.source_agreement > STRONG_SOURCE_AGREEMENT
    if is_strong and profile.has_pruned_classes:
        return max(absent_fraction, profile.source_agreement)
    return absent_fraction


def _select_min_score(profile: TargetProfile, config: AutoConfig) -> float | None:
    """Raise the minimum score after AdaBN, which adds background boxes, and lower it if under-confident."""
    if profile.uses_adabn:
        return config.adabn_min_score
    return config.faint_min_score if profile.is_underconfident else None


def _find_frozen_classes(profile: TargetProfile, facts: Facts) -> Tensor:
    """Return the mask of classes without a confident box, for a focal head of few classes.

    Such a head scores a weak class barely above the background, so sharpened targets would erase it without a change
    in agreement. A detector that is under-confident in every class has to train regardless.
    """
    if facts.head_kind != "focal" or not profile.has_few_classes or profile.is_underconfident:
        return torch.zeros_like(profile.absent_classes)
    return (SoftBoxes.join(get_boxes(profile.holdout_predictions)).class_scores < HIGH_CONFIDENCE).all(0)
