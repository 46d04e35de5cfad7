"""Label-free measurements of the source model on held-out target images."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from numpy.typing import NDArray
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat
from torch import Tensor

from sfodkit.adapter import Adapter
from sfodkit.data import ImageRef
from sfodkit.detector.scores import HIGH_CONFIDENCE, LOW_CONFIDENCE
from sfodkit.errors import SfodkitError
from sfodkit.labelling import ImageDetections, Labeller
from sfodkit.labelling.ensemble import build_members
from sfodkit.labelling.labeller import get_boxes
from sfodkit.labelling.rescoring import SoftLabelConfig, SoftLabeller, rescale_scores
from sfodkit.labelling.view_search import ViewSelection
from sfodkit.selection.agreement import Reference
from sfodkit.selection.holdout import HoldoutConfig, HoldoutSplit
from sfodkit.structures import Boxes, SoftBoxes

MIN_DETECTION_SCORE = 0.005
MIN_PRESENT_OBJECT_COUNT = 1.0  # a class with fewer expected objects is absent from the target


class ProfileConfig(HoldoutConfig, SoftLabelConfig):
    """Constants of `profile_target`."""

    few_classes: NonNegativeInt = Field(10, description="A model of up to this many classes gets sharper targets.")
    few_class_power: PositiveFloat = Field(1.7, description="Replaces `target_power` for such a model.")
    target_power: PositiveFloat = Field(0.7, description="Exponent from rescaled scores to targets and probabilities.")
    min_evidence: NonNegativeFloat = Field(4.0, description="Minimum expected object count in the held-out images.")
    min_confident_share: float = Field(
        0.08, ge=0, le=1, description="A detector with at most this fraction of confident boxes is under-confident."
    )
    min_faint_density: NonNegativeFloat = Field(0.22, description="Minimum score sum per image if under-confident.")
    min_faint_agreement: float = Field(0.2, ge=0, le=1, description="Minimum source agreement if under-confident.")


@dataclass(frozen=True)
class TargetProfile:
    """The measurements from which the schedule is built and against which candidates are scored."""

    split: HoldoutSplit
    teacher: Adapter  # labels the reference and the first round; has all classes of the user's model
    views: ViewSelection
    holdout_predictions: Sequence[ImageDetections]  # of the TTA ensemble of `teacher`
    reference: Reference  # `holdout_predictions`, rescaled
    source_detections: Sequence[Boxes]  # of the source model as deployed, on the same images
    source_agreement: float
    source_class_agreements: NDArray[Any]  # for `reference.labels`
    expected_object_count: float  # before rescaling
    absent_classes: Tensor  # [K] bool
    is_underconfident: bool
    has_few_classes: bool
    has_pruned_classes: bool
    uses_adabn: bool  # `teacher` has the batch-norm statistics of the target
    score_power: float  # converts rescaled scores to probabilities


def profile_target(
    labeller: SoftLabeller,
    split: HoldoutSplit,
    config: ProfileConfig,
    adabn_teacher: Adapter | None = None,
    views: ViewSelection | None = None,
) -> TargetProfile:
    """Measure `labeller.source` against the TTA ensemble of `adabn_teacher`, or else of `labeller.original`.

    `views` are searched on the training images unless given. Without a readable held-out image, the first training
    images are used.
    """
    teacher, class_count = adabn_teacher or labeller.original, len(labeller.original.names)
    views = views or labeller.search_views(teacher, split.training_images)
    members = build_members(teacher, views.reference_views)
    predictions = labeller.label_images(members, split.holdout_images)
    predictions = predictions or labeller.label_images(members, split.training_images[: config.min_held_out])
    if not predictions:
        raise SfodkitError("none of the held-out images could be read")
    # A detector of few classes was usually trained on little data, and most of its low-confidence boxes are false.
    has_few_classes = class_count <= config.few_classes
    score_power = config.few_class_power if has_few_classes else config.target_power
    reference = Reference(rescale_scores(get_boxes(predictions), config), score_power)
    source_detections = detect_objects(labeller.source, predictions, labeller.labeller)
    agreement = reference.compute_agreement(source_detections)
    scores = SoftBoxes.join(get_boxes(predictions)).scores
    confident_count, box_count = (int((scores >= threshold).sum()) for threshold in (HIGH_CONFIDENCE, LOW_CONFIDENCE))
    return TargetProfile(
        split=split,
        teacher=teacher,
        views=views,
        holdout_predictions=predictions,
        reference=reference,
        source_detections=source_detections,
        source_agreement=agreement.compute_mean(),
        source_class_agreements=agreement.compute_per_class(),
        expected_object_count=float(scores[scores >= labeller.min_score].sum()),
        absent_classes=torch.from_numpy(reference.object_counts < MIN_PRESENT_OBJECT_COUNT),
        is_underconfident=confident_count <= config.min_confident_share * box_count,
        has_few_classes=has_few_classes,
        has_pruned_classes=len(labeller.source.names) < class_count,
        uses_adabn=adabn_teacher is not None,
        score_power=score_power,
    )


def contains_objects(profile: TargetProfile, config: ProfileConfig) -> bool:
    """Return whether the target contains objects, even if the detector is under-confident.

    On empty images, contrast enhancement causes low-confidence false positives that the plain view does not share.
    The boxes of an under-confident detector on real objects have low scores too, but are shared.
    """
    if not profile.is_underconfident:
        return True
    if profile.expected_object_count < config.min_faint_density * len(profile.holdout_predictions):
        return False
    reference = Reference(profile.reference.boxes, config.target_power)  # a higher power would drop those boxes
    return reference.compute_agreement(profile.source_detections).compute_mean() >= config.min_faint_agreement


def detect_objects(
    adapter: Adapter,
    items: Sequence[ImageDetections],
    labeller: Labeller,
    fallback: Sequence[Boxes] = (),
    zoom: float = 1.0,
) -> list[Boxes]:
    """Run `adapter` as deployed, at the scale `zoom`, on the images of `items`.

    An image that has become unreadable gets its entry of `fallback`, or no boxes, so that it favours no model.
    """
    nms = replace(adapter.facts.nms, conf=MIN_DETECTION_SCORE, best_class_only=False)
    predictor = partial(adapter.for_inference().predict, nms=nms, zoom=zoom)
    images = [item.image for item in items]
    detections: Mapping[ImageRef, Boxes] = dict(zip(images, fallback)) | {
        item.image: item.boxes for item in labeller(predictor, images, assisted=False)
    }
    return [detections.get(image, Boxes.from_annotations([], [])) for image in images]
