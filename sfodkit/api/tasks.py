"""Construction of a method's `Task` from a model, images and settings."""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress

from sfodkit.adapter import Adapter
from sfodkit.config import AdaptSettings
from sfodkit.data import Dataset, ImageRef
from sfodkit.data.cache import ImageCache
from sfodkit.data.examples import build_examples, resolve_repeated_names
from sfodkit.data.names import NameNormaliser, find_labels, match_classes
from sfodkit.engine.batch_size import get_inference_batch_size
from sfodkit.errors import SfodkitError, format_names
from sfodkit.labelling import ImageDetections, Labeller
from sfodkit.labelling.assistant import Assistant, outside_detector
from sfodkit.labelling.view_search import ViewConfig
from sfodkit.methods import Task
from sfodkit.methods.auto.labelled import add_classes
from sfodkit.runtime.logging import log
from sfodkit.structures import Boxes


def make_task(
    original: Adapter, images: Sequence[ImageRef], settings: AdaptSettings, labelled: Dataset | None = None
) -> Task:
    """Return the task of adapting `original` to `images`. Classes of `labelled` that the model lacks are added."""
    settings = settings.model_copy(update={"precision": original.resolve_precision(settings.precision)})
    if labelled:
        original = add_classes(original, _collect_new_class_objects(original.names, labelled, settings))
    labels, assistant = find_labels(settings.classes, original.names, settings.class_map), None
    names = [original.names[label] for label in labels]
    if settings.assistant:
        detector = outside_detector(settings.assistant, names, original.device, settings.precision)
        assistant = Assistant(detector, names, settings.class_map)
    batch_size = get_inference_batch_size(original, settings, max(ViewConfig().zooms))
    labeller = Labeller(ImageCache(original.facts.input), original.device, batch_size, settings.precision, assistant)
    if not labelled:
        return Task(original, labels, images, settings, labeller)
    match = match_classes(resolve_repeated_names(names, labelled.names), labelled.names, settings.class_map)
    return Task(
        original, labels, images, settings, labeller, build_examples(labelled, match), list(match.index_by_model_label)
    )


def _collect_new_class_objects(
    names: Sequence[str], dataset: Dataset, settings: AdaptSettings
) -> dict[str, list[ImageDetections]]:
    """Return the objects of each labelled class that the model lacks."""
    matched_names: Sequence[str] = ()
    model_names = resolve_repeated_names(names, dataset.names)
    with suppress(SfodkitError):  # no class in common
        matched_names = list(match_classes(model_names, dataset.names, settings.class_map).index_by_dataset_name)
    mapped_names, objects = (
        NameNormaliser(dataset.names).apply_class_map(dataset.names, settings.class_map),
        defaultdict(list),
    )
    for sample in dataset.samples:
        for name in sorted(
            {item.name for item in sample.objects if item.name and item.kind != "crowd"} - {*matched_names}
        ):
            xyxy = [item.box for item in sample.objects if item.name == name]
            objects[mapped_names[name]].append(
                ImageDetections(sample.image, sample.size, Boxes.from_annotations(xyxy, [0] * len(xyxy)))
            )
    if objects:
        log.info(f"Adding classes that the model lacks: {format_names(objects)}")
    return dict(sorted(objects.items()))
