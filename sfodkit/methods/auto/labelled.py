"""Few-shot `auto`: a few labelled target images in addition to the unlabelled ones."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from torchvision.ops import box_iou

from sfodkit.adapter import Adapter
from sfodkit.data.cache import MAX_SCALE
from sfodkit.data.fingerprints import TrainingRecord
from sfodkit.data.transforms.mosaics import Example
from sfodkit.data.transforms.photometry import STRONG
from sfodkit.engine.callbacks import Progress
from sfodkit.errors import SfodkitError, UnreadableImage
from sfodkit.labelling import ImageDetections, Member, View
from sfodkit.labelling.ensemble import build_members
from sfodkit.labelling.labeller import get_boxes
from sfodkit.labelling.rescoring import rescale_scores
from sfodkit.methods.auto.method import Auto
from sfodkit.methods.auto.schedule import Schedule, build_augmentation, build_schedule
from sfodkit.methods.base import Task
from sfodkit.runtime import distributed
from sfodkit.selection.agreement import Reference
from sfodkit.selection.calibration import shift_class_biases
from sfodkit.selection.profile import TargetProfile, detect_objects, profile_target
from sfodkit.selection.selector import Assessment, ModelSelector, Selection
from sfodkit.structures import Boxes, Pixels, SoftBoxes

SAME_OBJECT_MIN_IOU = 0.3
IDENTITY_PRIOR = 0.3  # in squared scores; a class with fewer matches to other classes mostly keeps its label
NEW_CLASS_LOGIT_SHIFT = -4.0
AP_TOLERANCE = 0.05  # a weight average fits the training images less well, but generalises no worse
MIN_ROUNDS = 3
ZOOM_WIDENING = 1.25
ROTATION_IMAGE_COUNT, ROTATION_MIN_SCORE = 16, 0.05
TEACHER_SCORE_FACTOR = 1.2  # compensates for views that miss an object and score 0
UNEDITED_IOU, MIN_UNEDITED_FRACTION = 0.97, 1 / 3  # independently drawn boxes rarely match a model's so closely
WEAK_SOURCE_ERROR = 0.25  # the squared error at an AP50 of 0.5


@dataclass(frozen=True)
class FewShotProfile:
    """Measurements of the source model on the readable labelled images."""

    examples: Sequence[Example]
    ground_truth: Sequence[ImageDetections]  # with one-hot class scores
    completed_labels: Sequence[
        ImageDetections
    ]  # `ground_truth`, plus pseudo-labels of the classes that were not annotated
    labelled_classes: Tensor  # [K] bool; classes with labelled objects
    class_transfer: Tensor  # [K, K]
    reference: Reference
    source_detections: Sequence[Boxes]
    source_ap50: float

    @property
    def source_error(self) -> float:
        return (1 - self.source_ap50) ** 2

    @property
    def has_weak_source(self) -> bool:
        return self.source_error > WEAK_SOURCE_ERROR


class LabelledAuto(Auto):
    """The lower the source's AP50 on the labels, the higher their sampling weight and the larger the steps."""

    def build_profile(self) -> TargetProfile:
        profile = profile_target(self.soft_labeller, self.split, self.config)
        members = build_members(profile.teacher, profile.views.labelling_views)
        predictions = self.soft_labeller.label_images(members, [example.image for example in self.task.labelled])
        if not predictions:
            raise SfodkitError(f"none of the {len(self.task.labelled)} labelled images could be read")
        rescaled_boxes = rescale_scores(get_boxes(predictions), self.config)
        self.few_shot = profile_labels(self.task, predictions, rescaled_boxes, self.soft_labeller.min_score)
        record = TrainingRecord.from_images(example.image for example in self.few_shot.examples)
        self._labelled_copies = distributed.run_on_main_process(
            lambda: set(record.match_images(self.split.training_images))
        )
        return replace(profile, absent_classes=profile.absent_classes & ~self.few_shot.labelled_classes)

    def build_schedule(self) -> Schedule:
        profile, few_shot, config, facts = self.profile, self.few_shot, self.config, self.source.facts
        image_count, world_size = len(self.task.images), distributed.get_world_size()
        augmentation = build_augmentation(few_shot.ground_truth, profile.views.labelling_views, facts.input)
        if few_shot.has_weak_source:  # the labelled images are then repeated often, and need stronger augmentation
            min_zoom, max_zoom = augmentation.zooms
            zooms = min_zoom, min(ZOOM_WIDENING * max_zoom, MAX_SCALE)
            augmentation = replace(augmentation, jitter=STRONG, zooms=zooms, turned=self._measure_rotated_fraction())
        return replace(
            build_schedule(profile, config, self.settings, facts, image_count, world_size, MIN_ROUNDS),
            augmentation=augmentation,
            min_score=None,
            frozen_classes=torch.zeros_like(profile.absent_classes),
            max_logit_change=config.max_logit_change * (1 + config.labelled_boldness * few_shot.source_error),
            source_weights=config.labelled_averages,
        )

    def examples(self) -> Sequence[Example]:
        """Return the pseudo-labelled examples, and the labelled ones repeated up to their fraction of the objects.

        Copies of labelled images among the target images are excluded: their pseudo-labels would undo the corrections.
        """
        unlabelled = self.build_examples(
            [item for item in self.pseudo_labels if item.image not in self._labelled_copies]
        )
        labelled = [
            replace(example, ignored=original.ignored)
            for example, original in zip(self.build_examples(self._completed), self.few_shot.examples)
        ]
        error = self.few_shot.source_error
        fraction = (
            self.config.labelled_share * min(error / WEAK_SOURCE_ERROR, 1) ** 0.5
        )  # a strong source would overfit
        fraction += (1 - fraction) * error * (len(self.records) == 1)
        unlabelled_count, labelled_count = (
            sum(float(example.boxes.scores.square().sum()) for example in group) for group in (unlabelled, labelled)
        )
        ratio = max(unlabelled_count / max(labelled_count, 1), len(unlabelled) / len(labelled) / 4)
        repeats = np.clip(round(fraction / (1.01 - fraction) * ratio), 1, 500)
        return [*unlabelled, *labelled * int(repeats)]

    def select_model(self, selector: ModelSelector, candidates: Mapping[str, Adapter], trained: Adapter) -> Selection:
        """Select the first of `candidates` that has enough retention and is within `AP_TOLERANCE` of the best AP50."""
        few_shot = self.few_shot
        source = Assessment("source", few_shot.source_ap50, few_shot.source_ap50, 0.0, 1.0, {})
        assessments = {}
        for name, adapter in candidates.items():
            detections = detect_objects(adapter, few_shot.ground_truth, self.task.labeller, few_shot.source_detections)
            ap50 = few_shot.reference.compute_agreement(detections).compute_mean()
            retention = selector.retention_meter.measure_retention(adapter)
            assessments[name] = Assessment(name, ap50, ap50, 0.0, retention, {})
        min_retention = min(self.config.labelled_retention, max(entry.retention for entry in assessments.values()))
        eligible = [*(entry for entry in assessments.values() if entry.retention >= min_retention), source]
        best_ap50 = max(entry.score for entry in eligible)
        selected = next(entry for entry in eligible if entry.score >= best_ap50 - AP_TOLERANCE)
        return Selection(selected.candidate, {"source": source} | assessments)

    def details(self) -> Mapping[str, Any]:
        ground_truth = self.few_shot.ground_truth
        counts = {"images": len(ground_truth), "objects": sum(map(len, get_boxes(ground_truth)))}
        classes = [name for name, is_labelled in zip(self.source.names, self.few_shot.labelled_classes) if is_labelled]
        return {**super().details(), "labelled": counts | {"classes": classes}}

    def build_round_members(self, teacher: Adapter, round_index: int) -> list[Member]:
        """With a weak source, use only `teacher`, which after supervision needs no contrast enhancement."""
        if not self.few_shot.has_weak_source:
            return super().build_round_members(teacher, round_index)
        zooms = self.config.labelled_zooms
        return build_members(teacher, [View(zoom, mirrored) for zoom in zooms for mirrored in (False, True)])

    def check_teacher(self, progress: Progress) -> str | None:
        """Never report divergence: the labels stabilise the teacher, which is expected to deviate from the source."""
        return None

    def compute_targets(self, detections: Sequence[SoftBoxes]) -> list[SoftBoxes]:
        """Apply the class transfer. With a weak source, only the first round is calibrated.

        A supervised teacher is not under-confident, so calibration would amplify its false positives.
        """
        transfer = self.few_shot.class_transfer
        detections = [
            SoftBoxes.from_class_scores(boxes.xyxy, (boxes.class_scores @ transfer).clamp(max=1))
            for boxes in detections
        ]
        if not (self.few_shot.has_weak_source and self.records):
            return super().compute_targets(detections)
        kept = (boxes[boxes.scores >= self.min_score] for boxes in detections)
        return [
            SoftBoxes.from_class_scores(boxes.xyxy, (TEACHER_SCORE_FACTOR * boxes.class_scores).clamp(max=1))
            for boxes in kept
        ]

    @property
    def _completed(self) -> Sequence[ImageDetections]:
        return self.few_shot.completed_labels

    def _measure_rotated_fraction(self) -> float:
        """Return the fraction of crops to rotate: high for aerial images, and low for street scenes."""
        readable_images = self.task.labeller.store.iter_readable(item.image for item in self.few_shot.ground_truth)
        pixels = (decoded.pixels for decoded in islice(readable_images, ROTATION_IMAGE_COUNT))
        invariance = distributed.run_on_main_process(
            lambda: measure_rotation_invariance(self.task.original, list(pixels))
        )
        return min(invariance, self.config.labelled_turns)


def profile_labels(
    task: Task, predictions: Sequence[ImageDetections], rescaled_boxes: Sequence[SoftBoxes], min_score: float
) -> FewShotProfile:
    """Compare `task.labelled` with the ensemble's `predictions` on those images, and with their `rescaled_boxes`."""
    class_count, examples_by_image = len(task.source.names), {example.image: example for example in task.labelled}
    examples = [examples_by_image[item.image] for item in predictions]
    targets = [
        SoftBoxes.from_class_scores(example.boxes.xyxy, functional.one_hot(example.boxes.labels, class_count).float())
        for example in examples
    ]
    ground_truth = [replace(item, boxes=boxes) for item, boxes in zip(predictions, targets)]
    labelled_classes = torch.zeros(class_count, dtype=torch.bool)
    labelled_classes[SoftBoxes.join(targets).labels] = True
    annotated_classes = labelled_classes | is_corrected_output(ground_truth, predictions)
    annotated_classes[list(task.declared_labels)] = True
    completed_labels = [
        replace(item, boxes=_complete_labels(boxes, item.boxes, annotated_classes, min_score))
        for item, boxes in zip(predictions, targets)
    ]
    transfer = compute_class_transfer(rescaled_boxes, targets, labelled_classes)
    reference, detections = Reference(targets), detect_objects(task.source, ground_truth, task.labeller)
    ap50 = reference.compute_agreement(detections).compute_mean()
    return FewShotProfile(
        examples, ground_truth, completed_labels, labelled_classes, transfer, reference, detections, ap50
    )


def _complete_labels(
    targets: SoftBoxes, detections: SoftBoxes, annotated_classes: Tensor, min_score: float
) -> SoftBoxes:
    """Add the `detections` outside `annotated_classes` to `targets`, unless they overlap a labelled object."""
    pseudo_labels = SoftBoxes.from_class_scores(detections.xyxy, detections.class_scores * ~annotated_classes)
    is_unmatched = (box_iou(pseudo_labels.xyxy, targets.xyxy) < SAME_OBJECT_MIN_IOU).all(1)
    return SoftBoxes.join([targets, pseudo_labels[is_unmatched & (pseudo_labels.scores >= min_score)]])


def is_corrected_output(ground_truth: Sequence[ImageDetections], detections: Sequence[ImageDetections]) -> bool:
    """Return whether `ground_truth` was made by editing the model's `detections`, as written by `label`.

    The user has then reviewed every class, also if the export format declares only those that still have objects.
    """
    pairs = zip(ground_truth, detections)
    ious = (box_iou(target.boxes.xyxy, item.boxes.clip(item.size).xyxy) for target, item in pairs)
    is_unedited = torch.cat([(iou >= UNEDITED_IOU).any(1) for iou in ious])
    return bool(is_unedited.float().mean() >= MIN_UNEDITED_FRACTION)


def measure_rotation_invariance(model: Adapter, images: Sequence[Pixels]) -> float:
    """Return the sum of the squared scores of `model` on `images` rotated by 90 degrees, relative to upright."""
    frozen_model = model.for_inference()
    nms = replace(model.facts.nms, conf=model.facts.score_scale.from_common(ROTATION_MIN_SCORE))
    upright_sum, rotated_sum = (
        sum(float(frozen_model.predict([np.rot90(pixels, k)], nms=nms)[0].scores.square().sum()) for pixels in images)
        for k in (0, 1)
    )
    return rotated_sum / upright_sum if upright_sum else 0.0


def compute_class_transfer(
    detections: Sequence[SoftBoxes], ground_truth: Sequence[SoftBoxes], labelled_classes: Tensor
) -> Tensor:
    """Return a row-stochastic [K, K] matrix: the fraction of each class's score that moves to each class.

    If detected boats match labelled cars, boats in the other images are cars too. `labelled_classes` are unchanged.
    """
    counts = IDENTITY_PRIOR * torch.eye(len(labelled_classes))
    for boxes, objects in zip(detections, ground_truth):
        ious, object_indices = functional.pad(box_iou(boxes.xyxy, objects.xyxy), (0, 1)).max(1)
        is_matched, weights = ious >= SAME_OBJECT_MIN_IOU, boxes.class_scores.square() * ~labelled_classes
        matched_scores = objects.class_scores[object_indices[is_matched]]
        counts += weights[is_matched].T @ matched_scores + weights[~is_matched].sum(0).diag()
    return counts / counts.sum(1, keepdim=True)


def add_classes(model: Adapter, objects: Mapping[str, Sequence[ImageDetections]]) -> Adapter:
    """Return `model` with a class per key of `objects`: a low-scoring copy of the class that scores highest there."""
    if not objects:
        return model
    initial_labels, frozen_model, nms = [], model.for_inference(), replace(model.facts.nms, conf=0.001)
    for items in objects.values():
        votes = torch.zeros(len(model.names))
        for item in items[:8]:
            with suppress(UnreadableImage):  # the labeller reports it
                (boxes,) = frozen_model.predict_soft([item.image.read()], nms)
                votes += boxes.class_scores[(box_iou(boxes.xyxy, item.boxes.xyxy) >= 0.5).any(1)].square().sum(0)
        initial_labels.append(int(votes.argmax()))
    extended = model.with_classes([*range(len(model.names)), *initial_labels]).configure([*model.names, *objects])
    return shift_class_biases(extended, range(len(model.names), len(extended.names)), NEW_CLASS_LOGIT_SHIFT)
