"""A text summary and sample images of a parsed dataset."""

from collections.abc import Sequence
from contextlib import suppress

from tabulate import tabulate

from sfodkit.data import Dataset, ImageRef, Sample, list_images
from sfodkit.data.io.images import write_image
from sfodkit.data.sources import open_format
from sfodkit.errors import NoLabels, UnreadableImage
from sfodkit.report.drawing import draw_boxes, make_grid
from sfodkit.runs.directory import check_output_directory, create_output_directory
from sfodkit.runtime.files import PathLike
from sfodkit.runtime.logging import track_progress
from sfodkit.structures import Boxes, Pixels

SAMPLE_COUNT = 6


def inspect_data(data: PathLike, split: str, out: PathLike | None, datasets: PathLike | None) -> str:
    """Return a description of `data`, and write sample images to the output directory `out`."""
    check_output_directory(out)
    dataset_format = open_format(data, split, datasets)
    try:
        dataset = dataset_format.read()
        text, samples = describe_dataset(dataset), dataset.samples
    except NoLabels as reason:
        images = list_images(data, split, datasets)
        text, samples = f"{describe_images(images)}\nNote: {reason}", [Sample(image, []) for image in images]
    if (sample_grid := draw_samples(samples)) is None:
        return text
    with create_output_directory(out, "inspect") as output_directory:
        write_image(path := output_directory / "samples.jpg", sample_grid)
    return f"{text}\nSamples: {path}"


def describe_dataset(dataset: Dataset) -> str:
    objects, difficult, crowds = (
        dataset.count_objects(),
        dataset.count_objects("difficult"),
        dataset.count_objects("crowd"),
    )
    ids = {name: key for key, name in dataset.categories.items()}
    rows = [(ids.get(name), name, objects[name], difficult[name], crowds[name]) for name in dataset.names]
    nonempty_rows = [row for row in rows if any(row[2:])]
    empty_count = sum(not sample.objects for sample in dataset.samples)
    lines = [
        f"{dataset.path}: {dataset.format}, split {dataset.split}, {len(dataset)} images "
        f"({empty_count} with no objects)",
        tabulate(
            nonempty_rows,
            ["id", "class", "objects", "difficult", "crowds"],
            disable_numparse=[0, 1] if nonempty_rows else True,
        ),
    ]
    if other_splits := [name for name in dataset.splits if name != dataset.split]:
        lines.append(f"Other splits, for --split: {', '.join(other_splits)}")
    if len(nonempty_rows) < len(rows):
        lines.append(f"Classes with no objects: {', '.join(row[1] for row in rows if row not in nonempty_rows)}")
    if difficult or crowds:
        lines.append(
            "Difficult objects and crowds are ignored: they cause neither false negatives nor false positives."
        )
    if crowds[None]:
        lines.append(f"Ignored for every class: {crowds[None]} DontCare regions")
    lines += [f"Noted: {count} {reason}" for reason, count in dataset.left_out.items()]
    for kind in ("instances", "backgrounds"):
        lines.append(f"Masks of {kind}: {sum(bool(getattr(sample, kind)) for sample in dataset.samples)} images")
    return "\n".join(lines)


def describe_images(images: Sequence[ImageRef]) -> str:
    """Return the counts of `images` and their read errors. Only headers and each video's first frame are read."""
    errors = []
    for image in track_progress([image for image in images if not image.frame], "Checking"):
        try:
            image.size()
        except UnreadableImage as error:
            errors.append(f"Skipped: {error}")
    frame_count = sum(image.frame is not None for image in images)
    return "\n".join([f"{len(images) - frame_count} images and {frame_count} video frames, with no labels", *errors])


def draw_samples(samples: Sequence[Sample]) -> Pixels | None:
    annotated = []
    for sample in samples[:: max(len(samples) // SAMPLE_COUNT, 1)][:SAMPLE_COUNT]:
        captions = [
            (item.name or "any") + ("" if item.kind == "object" else f" ({item.kind})") for item in sample.objects
        ]
        names = sorted(set(captions))
        boxes = Boxes.from_annotations(
            [item.box for item in sample.objects], [names.index(caption) for caption in captions]
        )
        with suppress(UnreadableImage):
            annotated.append(draw_boxes(sample.image.read(), boxes, names, scores=False, width=640))
    return make_grid([annotated[start : start + 2] for start in range(0, len(annotated), 2)]) if annotated else None
