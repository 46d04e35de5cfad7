"""Inference over a labelled dataset, for evaluation."""

from collections.abc import Sequence
from dataclasses import replace

from more_itertools import chunked

from sfodkit.adapter import Adapter
from sfodkit.config import ClassSettings, ValSettings
from sfodkit.data import Dataset, ImageRef, Sample
from sfodkit.data.examples import resolve_repeated_names
from sfodkit.data.io.images import sort_by_aspect_ratio
from sfodkit.data.io.prefetch import read_ahead
from sfodkit.data.names import ClassMatch, match_classes
from sfodkit.errors import SfodkitError, UnreadableImage, format_names
from sfodkit.inputs import PreparedImage
from sfodkit.metrics.matching import MAX_DETECTIONS, compute_detection_cap
from sfodkit.metrics.scores import map_to_shared_classes
from sfodkit.nms import NmsRule
from sfodkit.runtime import distributed
from sfodkit.runtime.device import limit_inference_batch_size
from sfodkit.runtime.logging import log, track_progress
from sfodkit.runtime.precision import autocast
from sfodkit.structures import Boxes

SCORE_FLOOR = 0.001


def match_scorable_classes(names: Sequence[str], dataset: Dataset, settings: ClassSettings) -> ClassMatch:
    """Match the model's class `names` to `dataset`. Raise `SfodkitError` if no matched class has an object."""
    match = match_classes(
        resolve_repeated_names(names, dataset.names), dataset.names, settings.class_map, settings.classes
    )
    if not match.index_by_dataset_name.keys() & dataset.count_objects().keys():
        raise SfodkitError(f"the {dataset.split} split of {dataset.path} has no {format_names(match.names)} to score")
    return match


def merge_class_matches(first: ClassMatch, second: ClassMatch) -> tuple[ClassMatch, ClassMatch]:
    """Return the matches of two models over the union of their classes. A model has no label for a class it lacks."""
    names = tuple(dict.fromkeys([*first.names, *second.names]))
    index_by_dataset_name: dict[str, int] = {}
    for match in (first, second):
        for name, index in match.index_by_dataset_name.items():
            if names[index_by_dataset_name.setdefault(name, names.index(match.names[index]))] != match.names[index]:
                raise SfodkitError(
                    f"the dataset's class '{name}' counts as '{names[index_by_dataset_name[name]]}' for one model "
                    f"and as '{match.names[index]}' for the other; give both the same class names with --class-map"
                )
    excluded_classes = {
        name: reason for name, reason in (second.left_out | first.left_out).items() if name not in index_by_dataset_name
    }

    def reindex_match(match: ClassMatch) -> ClassMatch:
        index_by_model_label = {
            label: names.index(match.names[index]) for label, index in match.index_by_model_label.items()
        }
        return ClassMatch(names, index_by_model_label, index_by_dataset_name, excluded_classes)

    return reindex_match(first), reindex_match(second)


def get_scoring_nms_rule(adapter: Adapter, samples: Sequence[Sample] = ()) -> NmsRule:
    """Return the model's NMS rule for computing AP. Its limit per image is raised if `samples` has a dense image."""
    limit, object_count = adapter.facts.nms.limit, max((len(sample.objects) for sample in samples), default=0)
    if object_count > min(limit, MAX_DETECTIONS):
        limit = max(limit, compute_detection_cap(object_count))
    return replace(adapter.facts.nms, conf=SCORE_FLOOR, limit=limit, best_class_only=False)


def detect_dataset(
    adapter: Adapter, dataset: Dataset, match: ClassMatch, settings: ValSettings, batch_size: int
) -> list[Boxes | UnreadableImage]:
    """Return each sample's detections, labelled by the index in `match.names`, or the error from reading its image."""
    device, precision = adapter.device, adapter.resolve_precision(settings.precision)
    rule, chunk_size = get_scoring_nms_rule(adapter, dataset.samples), limit_inference_batch_size(device, batch_size)

    def read_image(image: ImageRef) -> PreparedImage | UnreadableImage:
        try:
            return adapter.facts.input.prepare(image.read(), device=device)
        except UnreadableImage as error:
            return UnreadableImage(str(error))  # without the traceback, which references the decoded image

    def detect_images(images: Sequence[ImageRef]) -> list[Boxes | UnreadableImage]:
        results: list[Boxes | UnreadableImage] = []
        for chunk in chunked(
            track_progress(read_ahead(read_image, images, device, chunk_size), "Validating", len(images)), chunk_size
        ):
            with autocast(device, precision):
                detections = iter(
                    adapter.predict([item for item in chunk if isinstance(item, PreparedImage)], nms=rule)
                )
            results += [
                map_to_shared_classes(next(detections), match) if isinstance(item, PreparedImage) else item
                for item in chunk
            ]
        return results

    # All processes need the same order, and it would differ if a file were deleted while they read the headers.
    order = distributed.run_on_main_process(lambda: _order_by_shape(dataset.samples))
    results = dict(
        zip(
            order, distributed.map_sharded(detect_images, [dataset.samples[index].image for index in order], chunk_size)
        )
    )
    return [results[index] for index in range(len(dataset))]


def drop_unreadable(
    dataset: Dataset, match: ClassMatch, results: Sequence[Sequence[Boxes | UnreadableImage]]
) -> tuple[Dataset, list[list[Boxes]], list[str]]:
    """Drop each image that is unreadable in any model's `results`, so that all models are scored on the same images.

    Returns the remaining dataset, each model's detections on it, and an error message for each dropped image.
    """
    samples, errors = [], []
    detections: list[list[Boxes]] = [[] for _ in results]
    for sample, *image_results in zip(dataset.samples, *results):
        if error := next((result for result in image_results if isinstance(result, UnreadableImage)), None):
            errors.append(str(error))
            log.warning(f"Skipped: {error}")
        else:
            samples.append(sample)
            for model_detections, boxes in zip(detections, image_results):
                model_detections.append(boxes)
    remaining = replace(dataset, samples=samples)
    if errors and not match.index_by_dataset_name.keys() & remaining.count_objects().keys():
        raise UnreadableImage(
            f"{len(errors)} of {len(dataset)} images are unreadable, which leaves no object to score; {errors[0]}"
        )
    return remaining, detections, errors


def _order_by_shape(samples: Sequence[Sample]) -> list[int]:
    ranks = {image: rank for rank, image in enumerate(sort_by_aspect_ratio(sample.image for sample in samples))}
    return sorted(range(len(samples)), key=lambda index: ranks[samples[index].image])
