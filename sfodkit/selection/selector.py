"""Label-free model selection and collapse detection, by agreement on held-out images and by retention."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import compress
from typing import Annotated, Any

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, NonNegativeFloat, PositiveInt

from sfodkit.adapter import Adapter
from sfodkit.labelling.ensemble import build_members
from sfodkit.labelling.fusion import fuse_soft
from sfodkit.labelling.labeller import get_boxes
from sfodkit.labelling.rescoring import SoftLabeller, rescale_scores
from sfodkit.metrics.bootstrap import resample
from sfodkit.replay.synthesis import ReplayConfig
from sfodkit.selection.agreement import Reference
from sfodkit.selection.profile import ProfileConfig, TargetProfile, detect_objects
from sfodkit.selection.retention import RetentionMeter
from sfodkit.structures import Boxes

RESAMPLE_COUNT = 200
RECOMMENDED_ZOOMS = (0.7, 1, 1.4)
MIN_COMMON_OBJECT_COUNT = 8.0  # with fewer expected objects, the agreement of a class is too noisy
CLASS_AGREEMENT_NOISE = 0.03
UnitFloat = Annotated[float, Field(ge=0, le=1)]


class SelectionConfig(ProfileConfig, ReplayConfig):
    """Constants of model selection. The results of the named methods are checked with these defaults."""

    min_teacher_images: PositiveInt = Field(60, description="Minimum training images for a teacher in the reference.")
    min_gain: float = Field(0.015, description="Minimum lower confidence bound of a candidate's gain in score.")
    doubt: UnitFloat = Field(0.1, description="Bootstrap quantile of that bound.")
    tolerance: UnitFloat = Field(0.25, description="Maximum drop in agreement, relative to 1 minus the source's.")
    min_class_share: UnitFloat = Field(0.7, description="Minimum agreement of a common class, relative to the source.")
    min_retention: UnitFloat = Field(0.72, description="Minimum retention of a candidate.")
    forgetting_cost: NonNegativeFloat = Field(0.15, description="Score penalty at a retention of 0.")
    teacher_margin: NonNegativeFloat = Field(0.008, description="Score margin of the teacher over its weight averages.")
    size_margin: NonNegativeFloat = Field(0.06, description="Gain in score at which another input size is recommended.")
    collapse: UnitFloat = Field(0.7, description="Collapse threshold on agreement, relative to the source.")
    collapsed_class_share: UnitFloat = Field(0.3, description="The same threshold for each common class.")
    collapsed_retention: UnitFloat = Field(0.3, description="Collapse threshold on retention.")


@dataclass(frozen=True)
class Assessment:
    """The metrics of one candidate. results.json stores the field names."""

    candidate: str
    agreement: float  # with the source's ensemble, in [0, 1]
    score: float  # the selection score: agreement with the fused ensembles of source and teacher
    least_gain: float  # lower bootstrap bound of the gain in `score` over the source
    retention: float
    classes: dict[str, float]  # agreement by class
    class_shares: dict[str, float] = field(default_factory=dict)  # the same relative to the source, for common classes


@dataclass(frozen=True)
class Selection:
    """The name of the selected candidate, and the metrics of all candidates, starting with the source."""

    selected_name: str
    assessments: Mapping[str, Assessment]
    reference: Reference | None = None  # of the selection scores


class ModelSelector:
    """Scores models in their single deployed view against the reference of `profile`."""

    def __init__(self, profile: TargetProfile, labeller: SoftLabeller, config: SelectionConfig) -> None:
        self.profile, self.labeller, self.config, self.source = profile, labeller, config, labeller.source
        self.retention_meter = RetentionMeter(self.source, profile.absent_classes, config, labeller.labeller.precision)

    def detect_objects(self, adapter: Adapter, zoom: float = 1.0) -> Sequence[Boxes]:
        """Return the detections of `adapter` on the held-out images, at the scale `zoom`."""
        items, source_detections = self.profile.holdout_predictions, self.profile.source_detections
        if adapter is self.source and zoom == 1:
            return source_detections
        return detect_objects(adapter, items, self.labeller.labeller, source_detections, zoom)

    def recommend_input_size(self, adapter: Adapter) -> int | None:
        """Return an input size at which `adapter` gains over `config.size_margin` in agreement, or None."""
        scores = {
            zoom: self.profile.reference.compute_agreement(self.detect_objects(adapter, zoom)).compute_mean()
            for zoom in RECOMMENDED_ZOOMS
        }
        best_zoom, input_rule = max(scores, key=scores.__getitem__), adapter.facts.input
        is_better = scores[best_zoom] > scores[1] + self.config.size_margin
        return input_rule.round_up(best_zoom * max(input_rule.bounds)) if is_better else None

    def assess_model(self, name: str, adapter: Adapter, joint_reference: Reference | None = None) -> Assessment:
        """Return the metrics of `adapter`. The selection score uses `joint_reference`, if given."""
        profile, reference, detections = self.profile, self.profile.reference, self.detect_objects(adapter)
        agreement = reference.compute_agreement(detections)
        score = (joint_reference or reference).compute_agreement(detections)
        source_score = (joint_reference or reference).compute_agreement(profile.source_detections)
        clusters = {image: index for index, cluster in enumerate(profile.split.holdout_clusters) for image in cluster}
        cluster_ids = np.array([clusters.get(item.image, 0) for item in profile.holdout_predictions])

        def compute_gain(repeats: NDArray[Any]) -> float:
            return score.compute_mean(repeats[cluster_ids]) - source_score.compute_mean(repeats[cluster_ids])

        gains = [0.0] if adapter is self.source else resample(compute_gain, int(cluster_ids.max()) + 1, RESAMPLE_COUNT)
        names, class_agreements = (
            [self.source.names[label] for label in reference.labels],
            agreement.compute_per_class(),
        )
        ratios = (class_agreements + CLASS_AGREEMENT_NOISE) / (profile.source_class_agreements + CLASS_AGREEMENT_NOISE)
        is_common = reference.object_counts[reference.labels] >= MIN_COMMON_OBJECT_COUNT
        return Assessment(
            candidate=name,
            agreement=agreement.compute_mean(),
            score=score.compute_mean(),
            least_gain=float(np.quantile(gains, self.config.doubt)),
            retention=self.retention_meter.measure_retention(adapter),
            classes=dict(zip(names, class_agreements.tolist())),
            class_shares=dict(compress(zip(names, ratios.tolist()), is_common)),
        )

    def select_model(self, candidates: Mapping[str, Adapter], teacher: Adapter | None = None) -> Selection:
        """Select among the source and `candidates`. The ensemble of `teacher`, if given, joins the reference."""
        models = {"source": self.source, **candidates}
        reference = self._build_joint_reference(teacher) if teacher else None
        assessments = {name: self.assess_model(name, adapter, reference) for name, adapter in models.items()}
        teacher_name = next((name for name, adapter in candidates.items() if adapter is teacher), None)
        selected_name = select_candidate(list(assessments.values()), self.config, teacher_name)
        return Selection(selected_name, assessments, reference)

    def diagnose_collapse(self, assessment: Assessment) -> str | None:
        """Return the reason why the model of `assessment` counts as collapsed, or None."""
        source_agreement, config = self.profile.source_agreement, self.config
        if self.profile.expected_object_count >= config.min_evidence:
            if assessment.agreement < config.collapse * source_agreement:
                change = f"from {source_agreement:.2f} to {assessment.agreement:.2f}"
                return f"its agreement with the source's ensemble fell {change}"
            for name, ratio in assessment.class_shares.items():
                if ratio < config.collapsed_class_share:
                    return f"its agreement for '{name}' is {ratio:.0%} of the source's"
        if assessment.retention < config.collapsed_retention:
            return f"its retention is {assessment.retention:.0%}: it forgot the classes that are absent from the images"
        return None

    def _build_joint_reference(self, teacher: Adapter) -> Reference:
        """Fuse the reference with the ensemble of `teacher` at equal weight, since a student may surpass the source.

        A teacher of fewer than `config.min_teacher_images` training images has overfit, and is left out.
        """
        profile = self.profile
        if len(profile.split.training_images) < self.config.min_teacher_images:
            return profile.reference
        images = [item.image for item in profile.holdout_predictions]
        predictions = self.labeller.label_images(build_members(teacher, profile.views.reference_views), images)
        rescaled_boxes = rescale_scores(get_boxes(predictions), self.config) if predictions else []
        teacher_boxes = {item.image: boxes for item, boxes in zip(predictions, rescaled_boxes)}
        fused_boxes = [
            fuse_soft((boxes, teacher_boxes.get(image, boxes)), power=1)
            for image, boxes in zip(images, profile.reference.boxes)
        ]
        return Reference(fused_boxes, profile.score_power)


def select_candidate(
    assessments: Sequence[Assessment], config: SelectionConfig, teacher_name: str | None = None
) -> str:
    """Return the eligible candidate with the best trade-off of score and retention. `assessments[0]` is the source.

    A teacher also agrees with its own errors. So a candidate may deviate from the source's ensemble only in proportion
    to the source's own disagreement, and `teacher_name`, which produced half of the reference, must win by a margin.
    """
    source, *candidates = assessments
    min_agreement = source.agreement - config.tolerance * (1 - source.agreement)
    eligible = [
        candidate
        for candidate in candidates
        if candidate.least_gain >= config.min_gain
        and candidate.agreement >= min_agreement
        and candidate.retention >= config.min_retention
        and all(ratio >= config.min_class_share for ratio in candidate.class_shares.values())
    ]

    def compute_utility(assessment: Assessment) -> float:
        margin = config.teacher_margin * (assessment.candidate == teacher_name)
        return assessment.score - config.forgetting_cost * (1 - assessment.retention) - margin

    return max([source, *eligible], key=compute_utility).candidate
