"""Matching a model's classes to a dataset's by name."""

import re
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from more_itertools import map_reduce

from sfodkit.errors import SfodkitError, build_unknown_name_error, format_names
from sfodkit.runtime.logging import log

SYNONYMS = (
    ("person", "pedestrian", "people"),
    ("car", "vehicle", "automobile"),
    ("bicycle", "bike"),
    ("motorcycle", "motorbike", "motor", "motobike"),
    ("airplane", "aeroplane"),
    ("couch", "sofa"),
    ("tv", "tvmonitor"),
)
_CANONICAL_NAMES = {name: group[0] for group in SYNONYMS for name in group}


@dataclass(frozen=True)
class ClassMatch:
    """The classes that a model and a dataset have in common. Several classes of either may map to one."""

    names: tuple[str, ...]
    index_by_model_label: dict[int, int]  # the model's label -> index in `names`
    index_by_dataset_name: dict[str, int]  # the dataset's name -> index in `names`
    left_out: dict[str, str]  # class name -> reason for exclusion


def normalise_class_name(name: str) -> str:
    """Return `name` case-folded and without spaces, hyphens and underscores, except between digits."""
    return re.sub(r"(?<!\d)[\s_-]+|[\s_-]+(?!\d)", "", unicodedata.normalize("NFKC", name)).casefold()


class NameNormaliser:
    """Normalises class names, except names that collide within one of `name_lists`, such as "K" and "k"."""

    def __init__(self, *name_lists: Iterable[str]) -> None:
        groups = (
            group for name_list in name_lists for group in map_reduce(set(name_list), normalise_class_name).items()
        )
        self._ambiguous_keys = {"", *(key for key, names in groups if len(names) > 1)}

    def get_key(self, name: str) -> str:
        return f"={name}" if normalise_class_name(name) in self._ambiguous_keys else normalise_class_name(name)

    def get_synonym_key(self, name: str) -> str:
        """Return the key of `name`, which is the same for all of its synonyms."""
        return _CANONICAL_NAMES.get(self.get_key(name), self.get_key(name))

    def apply_class_map(self, names: Iterable[str], class_map: Mapping[str, str] | None) -> dict[str, str]:
        new_names = {self.get_key(old): new for old, new in (class_map or {}).items()}
        return {name: new_names.get(self.get_key(name), name) for name in names}


def match_classes(
    model: Sequence[str],
    dataset: Sequence[str],
    class_map: Mapping[str, str] | None = None,
    classes: Iterable[str] | None = None,
) -> ClassMatch:
    """Match the class names after applying `class_map` to both sides, and restrict them to `classes` if given.

    Synonyms apply only to names without an exact match, since a dataset may have both "car" and "vehicle".
    """
    normaliser = NameNormaliser(model, dataset)
    for old in class_map or {}:
        # No error: a map may serve several sets.
        if normaliser.get_key(old) not in map(normaliser.get_key, [*model, *dataset]):
            log.warning(
                f"The class map has no effect here: {build_unknown_name_error('class', old, {*model, *dataset})}"
            )
    model_names, dataset_names = (normaliser.apply_class_map(names, class_map) for names in (model, dataset))
    normaliser = NameNormaliser(
        *([name for name in names if names[name] == name] for names in (model_names, dataset_names))
    )
    exact_keys = set(map(normaliser.get_key, model_names.values())) & set(
        map(normaliser.get_key, dataset_names.values())
    )

    def get_match_key(name: str) -> tuple[bool, str]:
        return (
            (True, normaliser.get_key(name))
            if normaliser.get_key(name) in exact_keys
            else (False, normaliser.get_synonym_key(name))
        )

    model_keys, dataset_keys = (
        {name: get_match_key(new) for name, new in names.items()} for names in (model_names, dataset_names)
    )
    common_names = {key: dataset_names[name] for name, key in dataset_keys.items() if key in model_keys.values()}
    if not common_names:
        raise SfodkitError(
            f"no class in common: the model has {format_names(model)} and the dataset has "
            f"{format_names(dataset) or 'none'}; pair them with --class-map, or name the model's classes with --names"
        )
    selected_keys = list(common_names)
    if classes is not None:
        keys = {model_names[name]: key for name, key in model_keys.items()} | {
            dataset_names[name]: key for name, key in dataset_keys.items()
        }
        requested_names = [
            requested if requested in dataset else resolve_class_indices([requested], model)[0] for requested in classes
        ]
        requested_keys = [keys[find_class(name, list(keys))] for name in requested_names]
        selected_keys = [key for key in dict.fromkeys(requested_keys) if key in common_names]
        if not selected_keys:
            raise SfodkitError(
                f"of the classes asked for, none is in common; those are: {format_names(common_names.values())}"
            )
    exclusion_reasons = ((model_keys, "not in the dataset"), (dataset_keys, "not in the model"))
    return ClassMatch(
        tuple(common_names[key] for key in selected_keys),
        {
            label: selected_keys.index(model_keys[name])
            for label, name in enumerate(model)
            if model_keys[name] in selected_keys
        },
        {name: selected_keys.index(key) for name, key in dataset_keys.items() if key in selected_keys},
        {
            name: "not asked for" if key in common_names else reason
            for keys, reason in exclusion_reasons
            for name, key in keys.items()
            if key not in selected_keys
        },
    )


def find_class(query: str, names: Sequence[str]) -> str:
    normaliser = NameNormaliser(names)
    for normalise in (str, normaliser.get_key, normaliser.get_synonym_key):
        for name in names:
            if normalise(name) == normalise(query):
                return name
    raise build_unknown_name_error("class", query, names)


def resolve_class_indices(classes: Sequence[str], names: Sequence[str]) -> list[str]:
    """Return `classes` with each index into `names` replaced by its name. A numeric class name takes precedence."""
    for value in classes:
        if value.isdecimal() and value not in names and int(value) >= len(names):
            raise SfodkitError(f"there is no class {value}: the indices run from 0 to {len(names) - 1}")
    return [names[int(value)] if value.isdecimal() and value not in names else value for value in classes]


def find_labels(
    classes: Sequence[str] | None, names: Sequence[str], class_map: Mapping[str, str] | None = None
) -> list[int]:
    """Return the model's labels for `classes`, in order, including classes that `class_map` renames to one of them."""
    if classes is None:
        return list(range(len(names)))
    renamed = NameNormaliser(names).apply_class_map(names, class_map)
    name_pairs = [(name, renamed[name]) for name in names]
    requested = [
        find_class(name, [*names, *(new for _, new in name_pairs)]) for name in resolve_class_indices(classes, names)
    ]
    return list(
        dict.fromkeys(label for name in requested for label, name_pair in enumerate(name_pairs) if name in name_pair)
    )
