"""Running a detector on images and videos, and writing visualisations and predictions."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, closing, nullcontext, suppress
from dataclasses import dataclass
from fractions import Fraction
from itertools import groupby
from pathlib import Path
from typing import Any, Unpack

import torch
from more_itertools import chunked, map_reduce

from sfodkit.adapter import Adapter, as_adapter
from sfodkit.api.options import PredictOptions, document_options
from sfodkit.config import PredictSettings
from sfodkit.data import ImageRef
from sfodkit.data.export import format_yolo_rows
from sfodkit.data.io.images import check_some_readable, get_relative_paths, write_image
from sfodkit.data.io.memory import list_sources
from sfodkit.data.io.prefetch import get_worker_count, prefetch_map, read_ahead
from sfodkit.data.io.video import open_video
from sfodkit.data.io.video_writer import open_video_writer
from sfodkit.data.names import find_labels
from sfodkit.engine.batch_size import get_inference_batch_size
from sfodkit.errors import UnreadableImage
from sfodkit.inputs import PreparedImage
from sfodkit.metrics.predictions import CLASSES_NAME, assign_image_ids, build_result_entries
from sfodkit.report.drawing import draw_boxes
from sfodkit.runs.directory import check_output_directory, create_output_directory
from sfodkit.runtime.device import explain_out_of_memory, limit_inference_batch_size, select_device
from sfodkit.runtime.files import PathLike, write_json, write_text
from sfodkit.runtime.logging import log, track_progress
from sfodkit.runtime.precision import autocast
from sfodkit.structures import Detections, Pixels

OUTPUT_IMAGE_SUFFIXES = (".jpg", ".jpeg", ".png")


@dataclass(frozen=True, repr=False)
class Predictions:
    """What `predict` returns.

    Attributes:
        detections: Each image's boxes, in the order of the source. They have `xyxy`, `labels` and `scores`.
        names: The class name of each label.
        folder: The output directory with the annotated images and predictions.json.
        skipped: The error message of each unreadable image.
    """

    detections: dict[ImageRef, Detections]
    names: tuple[str, ...]
    folder: Path
    skipped: tuple[str, ...]

    def __repr__(self) -> str:
        boxes = sum(map(len, self.detections.values()))
        return f"Predictions(images={len(self.detections)}, boxes={boxes}, folder={str(self.folder)!r})"


@document_options(PredictSettings)
@explain_out_of_memory()
def predict(
    model: Any,
    source: Any,
    *,
    out: PathLike | None = None,
    datasets: PathLike | None = None,
    **options: Unpack[PredictOptions],
) -> Predictions:
    """Detect objects, and write annotated images or videos and predictions.json.

    Args:
        model: An adapter, a model that `Adapter.wrap` takes, or the path of a checkpoint.
        source: An image, directory, glob pattern, text list, video or dataset; a BGR array as OpenCV reads it, a PIL
            image or an RGB tensor [B, 3, H, W]; or a list of these.
        out: The output directory; by default the first unused one of runs/predict, runs/predict2, ...
        datasets: The directory in which named datasets are looked up.
    """
    settings = PredictSettings.from_layers(options)
    check_output_directory(out)
    images = list_sources(source, "val", datasets)
    adapter = as_adapter(model, settings).for_inference(select_device(settings.device))
    labels = torch.tensor(find_labels(settings.classes, adapter.names))
    check_some_readable(images)
    names = get_relative_paths(images)
    image_id_by_image, label_paths = assign_image_ids(names), _get_label_paths(names)
    skipped: list[str] = []
    still_images = {image for image in images if image.frame is None or settings.save_frames}

    def write_outputs(result: tuple[ImageRef, Pixels, Detections]) -> tuple[ImageRef, Pixels, Detections]:
        image, pixels, boxes = result
        boxes, name = boxes[torch.isin(boxes.labels, labels)], names[image]
        annotated = draw_boxes(pixels, boxes, adapter.names)
        if image in still_images:
            write_image(
                output_directory / "images" / (name if name.suffix.lower() in OUTPUT_IMAGE_SUFFIXES else f"{name}.jpg"),
                annotated,
            )
        if settings.save_txt or settings.save_conf:
            write_text(
                output_directory / "labels" / label_paths[image],
                format_yolo_rows(boxes, pixels.shape[:2], settings.save_conf),
            )
        return image, annotated, boxes

    detections, entries, frames = {}, [], map_reduce(set(images) - still_images, lambda image: image.path)
    frame_rates = _read_frame_rates(frames)
    with create_output_directory(out, "predict") as output_directory:
        predictions = _predict_images(adapter, images, settings, skipped)
        with closing(prefetch_map(write_outputs, predictions, get_worker_count(adapter.device))) as results:
            for path, file_results in groupby(results, lambda result: result[0].path):
                writer = (
                    _open_video_output(output_directory, frames[path], names, frame_rates[path])
                    if path in frame_rates
                    else nullcontext()
                )
                with writer as add_frame:
                    for image, annotated, boxes in file_results:
                        detections[image] = boxes
                        entries += build_result_entries(
                            names[image].as_posix(), image_id_by_image[image], boxes, adapter.names
                        )
                        if add_frame:
                            add_frame(annotated)
        write_text(output_directory / CLASSES_NAME, "".join(f"{name}\n" for name in adapter.names))
        write_json(output_directory / "predictions.json", entries)
    return Predictions(detections, adapter.names, output_directory, tuple(sorted(skipped)))


def _predict_images(
    adapter: Adapter, images: Sequence[ImageRef], settings: PredictSettings, skipped: list[str]
) -> Iterator[tuple[ImageRef, Pixels, Detections]]:
    """Yield each readable image with its pixels and detections. Append the error of each other image to `skipped`."""
    device, precision = adapter.device, adapter.resolve_precision(settings.precision)
    batch_size = limit_inference_batch_size(device, get_inference_batch_size(adapter, settings))

    def read_image(image: ImageRef) -> tuple[ImageRef, Pixels, PreparedImage] | None:
        try:
            return image, (pixels := image.read()), adapter.facts.input.prepare(pixels, device=device)
        except UnreadableImage as error:
            skipped.append(str(error))
            log.warning(f"Skipped: {error}")
            return None

    for chunk in chunked(
        filter(None, track_progress(read_ahead(read_image, images, device, batch_size), "Predicting", len(images))),
        batch_size,
    ):
        with autocast(device, precision):
            detections = adapter.predict([prepared for *_, prepared in chunk], settings.conf)
        yield from ((image, pixels, boxes) for (image, pixels, _), boxes in zip(chunk, detections))


def _get_label_paths(names: Mapping[ImageRef, Path]) -> dict[ImageRef, Path]:
    """Return each image's label file name: a.txt for a.jpg, or a.jpg.txt if there is also an a.png."""
    counts = Counter(name.with_suffix("") for name in names.values())
    return {
        image: name.with_suffix(".txt") if counts[name.with_suffix("")] == 1 else Path(f"{name}.txt")
        for image, name in names.items()
    }


def _read_frame_rates(paths: Iterable[Path]) -> dict[Path, Fraction]:
    """Return the frame rate of each readable video. It is read before the run, during which a file may be deleted."""
    frame_rates = {}
    for path in paths:
        with suppress(UnreadableImage):  # reading its frames reports the error
            frame_rates[path] = Fraction(open_video(path).read_frame_rate())
    return frame_rates


def _open_video_output(
    output_directory: Path, frames: Sequence[ImageRef], names: Mapping[ImageRef, Path], frame_rate: Fraction
) -> AbstractContextManager[Callable[[Pixels], None]]:
    """Open the writer for the annotated video of `frames`. The frame rate is divided by the stride."""
    frame_indices, name = [image.frame or 0 for image in frames], names[frames[0]].parent
    stride = max((max(frame_indices) - min(frame_indices)) // max(len(frames) - 1, 1), 1)
    file = output_directory / "videos" / (name if name.suffix == ".mp4" else f"{name}.mp4")
    return open_video_writer(file, frame_rate / stride)
