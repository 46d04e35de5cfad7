"""Scoring a detector, or a file of its predictions, on a labelled dataset."""

import os
from dataclasses import replace
from functools import reduce
from operator import or_
from pathlib import Path
from typing import Any, Unpack

from sfodkit.adapter import Adapter, as_adapter
from sfodkit.api.no_effect import check_unused_options, list_unused_val_options
from sfodkit.api.options import ValOptions, document_options
from sfodkit.config import ValSettings
from sfodkit.data import Data, Dataset, open_dataset
from sfodkit.data.fingerprints import TrainingRecord
from sfodkit.data.holdout import exclude_training_images
from sfodkit.data.names import ClassMatch, resolve_class_indices
from sfodkit.data.splits import get_split_role
from sfodkit.engine.batch_size import get_inference_batch_size
from sfodkit.errors import SfodkitError
from sfodkit.metrics.comparison import average_over_classes
from sfodkit.metrics.evaluation import (
    detect_dataset,
    drop_unreadable,
    get_scoring_nms_rule,
    match_scorable_classes,
    merge_class_matches,
)
from sfodkit.metrics.input_size import align_input_sizes, get_input_size
from sfodkit.metrics.matching import GroundTruth
from sfodkit.metrics.predictions import find_score_cutoff, read_predictions
from sfodkit.metrics.scores import Scores, compute_scores, format_model_name, map_to_shared_classes
from sfodkit.metrics.thresholds import Curves, compute_confusion_matrix
from sfodkit.metrics.validation import bootstrap_paired_changes, compute_confidence_interval
from sfodkit.runs.directory import check_output_directory, create_output_directory
from sfodkit.runs.recipe import find_recipe
from sfodkit.runtime import distributed
from sfodkit.runtime.device import explain_out_of_memory, select_device
from sfodkit.runtime.files import PathLike, write_json
from sfodkit.runtime.launcher import launch_distributed

SCORE_TOLERANCE = 1e-5  # predictions.json has five decimals


@document_options(ValSettings)
@launch_distributed
@explain_out_of_memory()
def evaluate(
    model: Any = None,
    data: Data | None = None,
    *,
    predictions: PathLike | None = None,
    compare: Any = None,
    report: bool = False,
    out: PathLike | None = None,
    datasets: PathLike | None = None,
    recipe: PathLike | None = None,
    **options: Unpack[ValOptions],
) -> Scores:
    """Score a detector on the val split of `data`.

    Args:
        model: An adapter, a model that `Adapter.wrap` takes, or the path of a checkpoint.
        data: A labelled dataset, by path or by name.
        predictions: A COCO results file, instead of `model`.
        compare: A second detector, to be scored on the same images and classes, at the input size of the first.
        report: Write a report with curves and the confusion matrix, to the first unused of runs/val, runs/val2, ...
        out: The output directory of that report. Implies `report`.
        datasets: The directory in which named datasets are looked up.
        recipe: The name of a built-in recipe, or a YAML file of settings.
    """
    if not isinstance(data, str | os.PathLike | Dataset | None):
        raise SfodkitError(
            f"expected data to be the path or name of one labelled dataset, got {type(data).__name__}; "
            "use `predict` for images without labels"
        )
    if not isinstance(predictions, str | os.PathLike | None):
        raise SfodkitError(
            f"expected predictions to be the path of a COCO results file, got {type(predictions).__name__}"
        )
    recipe_config = find_recipe(recipe)
    settings, data = ValSettings.from_layers(recipe_config.shared, options), recipe_config.target(data)
    if data is None or (model is None) == (predictions is None):
        raise SfodkitError("expected --data, and either --weights or --predictions")
    check_unused_options(options, list_unused_val_options(model is not None or compare is not None))
    distributed.run_on_main_process(lambda: check_output_directory(out))
    device = select_device(settings.device)
    dataset = open_dataset(data, "val", datasets)
    adapters = [as_adapter(source, settings) for source in (model, compare) if source is not None]
    default_sizes = [get_input_size(adapter, dataset.samples) for adapter in adapters]
    imgsz = align_input_sizes(adapters, dataset.samples) if adapters else None
    class_names = [adapter.names for adapter in adapters]
    file_detections, score_cutoff = {}, None
    if predictions is not None:
        names, sample_detections = read_predictions(Path(predictions), dataset, settings.names or ())
        class_names.insert(0, tuple(names))
        file_detections = dict(zip(map(id, dataset.samples), sample_detections))
        score_cutoff = find_score_cutoff(sample_detections)
    matches = _match_classes(class_names, dataset, settings)
    match, class_count = matches[0], len(matches[0].names)
    image_count = len(dataset)
    dataset, seen_images = _select_held_out_images(dataset, adapters, match)
    excluded_images = image_count - len(dataset)
    nms_limits = [get_scoring_nms_rule(adapter, dataset.samples).limit for adapter in adapters]
    results: list[Any] = []
    if predictions is not None:
        results.append([map_to_shared_classes(file_detections[id(sample)], match) for sample in dataset.samples])
    for adapter, model_match in zip(adapters, matches[len(results) :]):
        inference_model = adapter.for_inference(device)
        results.append(
            detect_dataset(
                inference_model, dataset, model_match, settings, get_inference_batch_size(inference_model, settings)
            )
        )
    dataset, model_detections, skipped = drop_unreadable(dataset, match, results)
    ground_truths, detections = (
        [GroundTruth.from_sample(sample, match) for sample in dataset.samples],
        model_detections[0],
    )
    scores = compute_scores(ground_truths, detections, match, settings.protocol, dataset.split, score_cutoff)
    scores = replace(
        scores,
        model=os.fspath(predictions) if predictions is not None else format_model_name(model, adapters[0], "model"),
        imgsz=imgsz,
        nms_limit=nms_limits[0] if predictions is None else None,
        missing_classes=_list_missing_classes(scores, match),
        skipped=skipped,
        seen_images=seen_images,
        excluded_images=excluded_images,
    )
    if compare is not None:
        # A file that was cut at a threshold would otherwise lose to the model that wrote it.
        min_score = (score_cutoff or 0.0) - SCORE_TOLERANCE
        other_detections = [boxes[boxes.scores >= min_score] for boxes in model_detections[1]]
        other_scores = compute_scores(ground_truths, other_detections, matches[1], settings.protocol)
        compared = {
            "model": format_model_name(compare, adapters[-1], "compare"),
            "map50": other_scores.map50,
            "change": other_scores.map50 - scores.map50,
            "interval": compute_confidence_interval(
                average_over_classes(
                    bootstrap_paired_changes(
                        ground_truths, detections, other_detections, class_count, settings.protocol
                    )
                )
            ),
            "ap50": {name: class_scores.ap50 for name, class_scores in other_scores.classes.items()},
            "missing_classes": _list_missing_classes(scores, matches[1]),
            "nms_limit": nms_limits[-1],
            "default_imgsz": default_sizes[-1],
        }
        scores = replace(scores, compared=compared)

    def write_report() -> Scores:
        from sfodkit.report.validation import write_val_page  # matplotlib takes half a second to import

        with create_output_directory(out, "val") as output_directory:
            reported_scores = replace(scores, report=str(output_directory / "report.html"))
            curves = Curves.from_detections(ground_truths, detections, class_count, score_cutoff or 0.0)
            confusion_matrix = compute_confusion_matrix(ground_truths, detections, class_count, scores.conf)
            write_val_page(output_directory / "report.html", reported_scores, match.names, curves, confusion_matrix)
            write_json(output_directory / "results.json", reported_scores.to_dict())
        return reported_scores

    return distributed.run_on_main_process(write_report) if report or out else scores


def _match_classes(class_names: list[tuple[str, ...]], dataset: Dataset, settings: ValSettings) -> list[ClassMatch]:
    """Match the `class_names` of one or two models to `dataset`. Indices in `classes` refer to the first."""
    if settings.classes:
        classes = [
            class_name if class_name in dataset.names else resolve_class_indices([class_name], class_names[0])[0]
            for class_name in settings.classes
        ]
        settings = settings.model_copy(update={"classes": tuple(classes)})
    matches = [match_scorable_classes(names, dataset, settings) for names in class_names]
    return matches if len(matches) == 1 else list(merge_class_matches(*matches))


def _select_held_out_images(dataset: Dataset, adapters: list[Adapter], match: ClassMatch) -> tuple[Dataset, int]:
    """Return the samples to score, and how many of them any of `adapters` was trained on.

    Training images and their copies are excluded, unless `dataset` is a train split that was selected by name.
    """
    record = reduce(or_, (TrainingRecord.decode(adapter.training_record) for adapter in adapters), TrainingRecord())
    if get_split_role(dataset.split) in ("train", "trainval") and len(dataset.splits) > 1:
        return dataset, record.count_matches(sample.image for sample in dataset.samples)
    return exclude_training_images(dataset, record, match.index_by_dataset_name)


def _list_missing_classes(scores: Scores, match: ClassMatch) -> list[str]:
    model_classes = {match.names[index] for index in match.index_by_model_label.values()}
    return [name for name in scores.classes if name not in model_classes]
