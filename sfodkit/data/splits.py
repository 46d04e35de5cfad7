"""Normalisation and matching of split names, for all formats."""

import re
from collections.abc import Collection

WHOLE_SPLIT = "all"  # the split of a dataset that is not divided
TRAIN_WORDS = (("train", "training"), ("trainval",))
VAL_WORDS = (("val", "valid", "validation", "validate", "eval", "evaluation", "dev"), ("test", "testing"))
ROLES = {words[0]: words for words in (*TRAIN_WORDS, *VAL_WORDS)}
SPLIT_FALLBACKS = {"train": ("train", "trainval"), "val": ("val", "test")}
# Words in a file or directory name that describe its content and not its subset.
STOP_WORDS = re.compile(
    r"annotations?|anns?|coco|data|dataset|det|detections?|files?|gt|images?|imgs?|instances?|jpegimages|json|labels?"
    r"|list|media|obj|panoptic|results?|set|split|upload|xmls?|(19|20)\d\d"
)


def extract_subset_words(name: str) -> list[str]:
    """Return the words of `name` that identify a subset, such as "val" for "instances_Val2017"."""
    words = re.findall(r"[^\W\d_]+|\d+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).casefold())
    return [word for word in words if not STOP_WORDS.fullmatch(word)]


def get_split_role(name: str) -> str | None:
    """Return "train", "trainval", "val" or "test" if `name` contains a synonym of it, or else None."""
    words = extract_subset_words(name)
    roles = [role for role, synonyms in ROLES.items() if any(word in synonyms for word in words)]
    return "trainval" if {"train", "val"} <= set(roles) else roles[0] if roles else None


def get_subset_key(name: str) -> tuple[str, ...]:
    """Return a key that is equal for all spellings of one subset, such as "Validation" and "val_list"."""
    return tuple(get_split_role(word) or word for word in extract_subset_words(name))


def find_splits(requested: str, names: Collection[str]) -> list[str]:
    """Return the `names` that best match `requested`. Several results mean that the request is ambiguous."""
    if requested in names:
        return [requested]
    if case_matches := [name for name in names if name.casefold() == requested.casefold()]:
        return case_matches
    key = get_subset_key(requested)
    for role in SPLIT_FALLBACKS.get(requested, ()):
        exact_matches = [name for name in names if get_subset_key(name) == (role,)]
        if matches := _select_latest(exact_matches) or [name for name in names if get_split_role(name) == role]:
            return matches
    return [
        name
        for name in names
        if key and get_subset_key(name) == key and _find_years(requested) in ([], _find_years(name))
    ]


def are_conflicting_subsets(first: str, second: str) -> bool:
    """Return whether two directory names refer to different splits, or to different cameras such as cam1 and cam2."""
    first_key, second_key = get_subset_key(first), get_subset_key(second)
    if get_split_role(first) and get_split_role(second) and get_split_role(first) != get_split_role(second):
        return True
    return (
        first_key != second_key
        and bool(first_key and second_key)
        and _filter_words(first_key) == _filter_words(second_key)
    )


def _filter_words(key: tuple[str, ...]) -> list[str]:
    return [word for word in key if not word.isdecimal() and len(word) > 1]


def _find_years(name: str) -> list[str]:
    return re.findall(r"(?:19|20)\d\d", name)


def _select_latest(names: list[str]) -> list[str]:
    """Return the `names` with the latest year. COCO's later releases include the earlier ones."""
    return [name for name in names if _find_years(name) == max(map(_find_years, names))]
