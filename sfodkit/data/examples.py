"""Conversion of a labelled dataset to training examples."""

from collections.abc import Collection, Sequence
from itertools import count

from sfodkit.data.dataset import Dataset
from sfodkit.data.names import ClassMatch
from sfodkit.data.transforms.mosaics import Example
from sfodkit.errors import SfodkitError, format_names
from sfodkit.structures import Boxes


def make_names_unique(names: Sequence[str]) -> list[str]:
    """Return `names` with a numeric suffix on each repetition: "N/A", "N/A (2)", "N/A (3)"."""
    unique_names: list[str] = []
    for name in names:
        suffixed_names = (f"{name} ({suffix})" for suffix in count(2))
        free_names = (other for other in suffixed_names if other not in names and other not in unique_names)
        unique_names.append(next(free_names) if name in unique_names else name)
    return unique_names


def resolve_repeated_names(model_names: Sequence[str], dataset_names: Collection[str]) -> list[str]:
    """Return `model_names`, each with the suffix from `make_names_unique` if the dataset has a class of that name."""
    pairs = zip(model_names, make_names_unique(model_names))
    return [unique_name if unique_name in dataset_names else name for name, unique_name in pairs]


def build_examples(dataset: Dataset, match: ClassMatch) -> list[Example]:
    """Return one example per sample. Difficult objects are targets; crowds and DontCare regions are ignored."""
    label_by_index = {index: label for label, index in reversed(match.index_by_model_label.items())}
    examples = []
    for sample in dataset.samples:
        objects = [item for item in sample.objects if item.name in match.index_by_dataset_name and item.kind != "crowd"]
        labels = [label_by_index[match.index_by_dataset_name[str(item.name)]] for item in objects]
        ignored_boxes = [
            item.box
            for item in sample.objects
            if item.kind == "crowd" and item.name in (None, *match.index_by_dataset_name)
        ]
        examples.append(
            Example(sample.image, Boxes.from_annotations([item.box for item in objects], labels), ignored=ignored_boxes)
        )
    if not any(len(example.boxes) for example in examples):
        raise SfodkitError(
            f"the {dataset.split} split of {dataset.path} has no {format_names(match.names)} to train on"
        )
    return examples
