"""The format-independent representation of a labelled dataset."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal, Self

from sfodkit.data.io.images import ImageRef
from sfodkit.errors import SfodkitError
from sfodkit.structures import Mask, Size

type Box = tuple[float, float, float, float]
# Scoring ignores one detection of a "difficult" object and any number in a "crowd". Neither is a false negative.
type Kind = Literal["object", "difficult", "crowd"]


@dataclass(frozen=True, slots=True)
class Object:
    name: str | None  # None for a region that is ignored for every class
    box: Box  # xyxy pixels
    kind: Kind = "object"
    instance: int | None = None  # its value in the sample's instance map
    unclipped_box: Box | None = None  # the annotated box, if it crosses the image border; scoring uses it


@dataclass(frozen=True, slots=True)
class Sample:
    """One image and its labels. Masks are read lazily."""

    image: ImageRef
    objects: Sequence[Object]
    size: Size = (0, 0)
    id: int | str | None = None  # the image id in the label file, if any
    instances: Callable[[], Mask] | None = None  # [H, W] of `Object.instance` values
    backgrounds: Callable[[], Mask] | None = None  # [H, W] of indices into `Dataset.background_names`, else -1


@dataclass(frozen=True)
class Dataset:
    format: str
    path: Path
    split: str
    names: tuple[str, ...]
    samples: Sequence[Sample]
    background_names: tuple[str, ...] = ()
    categories: dict[str, str] = field(default_factory=dict)  # the category_id of a results file -> its name
    left_out: Counter[str] = field(default_factory=Counter)  # reason -> number of excluded items
    splits: tuple[str, ...] = ()  # all splits of the dataset

    def __len__(self) -> int:
        return len(self.samples)

    def count_objects(self, kind: Kind = "object") -> Counter[str | None]:
        return Counter(item.name for sample in self.samples for item in sample.objects if item.kind == kind)

    def subsample_evenly(self, count: int | None) -> Self:
        return replace(self, samples=subsample_evenly(self.samples, count))


def subsample_evenly[Item](items: Sequence[Item], count: int | None) -> list[Item]:
    """Return at most `count` evenly spaced `items`, or all if `count` is None or 0."""
    count = min(count or len(items), len(items))
    return [items[index * len(items) // count] for index in range(count)]


def clip_to_image(sample: Sample, excluded_counts: Counter[str]) -> Sample:
    """Return `sample` with its image's actual size and clipped boxes. Empty boxes are counted in `excluded_counts`."""
    height, width = size = sample.image.size()
    if all(sample.size) and sample.size != size:
        cause = "its EXIF rotation was not applied" if sample.size == size[::-1] else "it had another size"
        raise SfodkitError(
            f"{sample.image} is {width}x{height}, but its labels are for {sample.size[1]}x{sample.size[0]}; "
            f"it seems that {cause} when it was labelled"
        )
    objects = []
    for item in sample.objects:
        left, top, right, bottom = item.box
        if left > width or top > height or right < 0 or bottom < 0:
            raise SfodkitError(f"{sample.image} is {width}x{height}, but has a box wholly outside it: {item.box}")
        box = max(left, 0), max(top, 0), min(right, width), min(bottom, height)
        if box[0] < box[2] and box[1] < box[3]:
            objects.append(item if box == item.box else replace(item, box=box, unclipped_box=item.box))
        else:
            excluded_counts["boxes with no area"] += 1
    return replace(sample, objects=objects, size=size)
