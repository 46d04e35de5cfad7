"""Validation of a run's models on labelled data, with confidence intervals for the change in AP."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from sfodkit.adapter import Adapter
from sfodkit.config import ValSettings
from sfodkit.data import Dataset
from sfodkit.metrics.comparison import average_over_classes, bootstrap_ap_changes, compute_teacher_terms
from sfodkit.metrics.evaluation import detect_dataset, drop_unreadable, get_scoring_nms_rule, match_scorable_classes
from sfodkit.metrics.input_size import get_input_size
from sfodkit.metrics.matching import GroundTruth
from sfodkit.metrics.precision import build_rankings
from sfodkit.metrics.scores import Scores, compute_scores
from sfodkit.metrics.thresholds import DEFAULT_CONF
from sfodkit.structures import Boxes


def validate(
    adapters: Mapping[str, Adapter], dataset: Dataset, settings: ValSettings, batch_size: int | None = None
) -> tuple[dict[str, Scores], dict[str, Any]]:
    """Return the scores of `adapters`, and the entries of results.json that compare them.

    `adapters` has the key "after" and optionally "before". `batch_size` defaults to `settings.batch`.
    """
    match = match_scorable_classes(adapters["after"].names, dataset, settings)
    results = [
        detect_dataset(adapter.for_inference(), dataset, match, settings, batch_size or settings.batch)
        for adapter in adapters.values()
    ]
    dataset, detections, skipped = drop_unreadable(dataset, match, results)
    ground_truths, detections_by_stage = (
        [GroundTruth.from_sample(sample, match) for sample in dataset.samples],
        dict(zip(adapters, detections)),
    )
    scores = {
        stage: replace(
            compute_scores(ground_truths, boxes, match, settings.protocol, dataset.split),
            imgsz=get_input_size(adapters[stage], dataset.samples),
            nms_limit=get_scoring_nms_rule(adapters[stage], dataset.samples).limit,
            skipped=skipped,
        )
        for stage, boxes in detections_by_stage.items()
    }
    if "before" not in adapters:
        return scores, {}
    changes = bootstrap_paired_changes(
        ground_truths, detections_by_stage["before"], detections_by_stage["after"], len(match.names), settings.protocol
    )
    class_changes = {name: changes[:, match.names.index(name)] for name in scores["after"].classes}
    score_threshold = adapters["after"].facts.score_scale.default_threshold
    sizes = [sample.size if all(sample.size) else sample.image.size() for sample in dataset.samples]
    terms = {
        stage: compute_teacher_terms(
            ground_truths, [boxes[boxes.scores >= score_threshold] for boxes in stage_detections], sizes, match.names
        )
        for stage, stage_detections in detections_by_stage.items()
    }
    return scores, {
        "change_intervals": {
            "classes": {name: compute_confidence_interval(column) for name, column in class_changes.items()},
            "mean": compute_confidence_interval(average_over_classes(changes)),
        },
        "at_usual_conf": {
            stage: _compute_precision_recall(ground_truths, boxes, len(match.names))
            for stage, boxes in detections_by_stage.items()
        },
        "teacher": {"score": score_threshold, **terms},
    }


def _compute_precision_recall(
    ground_truths: Sequence[GroundTruth], detections: Sequence[Boxes], class_count: int
) -> dict[str, float]:
    """Return precision and recall at `DEFAULT_CONF`, micro-averaged over the classes."""
    class_rankings = build_rankings(
        ground_truths, [boxes[boxes.scores >= DEFAULT_CONF] for boxes in detections], class_count, "voc"
    )
    counts = [
        (ranking.true_positives.sum(), len(ranking.true_positives), ranking.object_counts.sum())
        for ranking in class_rankings
    ]
    true_positive_count, detection_count, object_count = np.sum(counts, axis=0).tolist()
    return {"precision": true_positive_count / max(detection_count, 1), "recall": true_positive_count / object_count}


def bootstrap_paired_changes(
    ground_truths: Sequence[GroundTruth],
    before: Sequence[Boxes],
    after: Sequence[Boxes],
    class_count: int,
    protocol: str,
) -> Any:
    """Return the bootstrap distribution of the change in AP50, as [resamples, classes]."""
    return bootstrap_ap_changes(
        *(build_rankings(ground_truths, detections, class_count, protocol) for detections in (before, after))
    )


def compute_confidence_interval(changes: Any) -> list[float]:
    """Return the 95% percentile interval of the bootstrap distribution `changes`."""
    return np.nanquantile(changes, [0.025, 0.975]).tolist()
