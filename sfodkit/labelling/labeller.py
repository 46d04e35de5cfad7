"""Inference of a detector or an ensemble over image files, sharded across processes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from more_itertools import chunked

from sfodkit.data import ImageRef
from sfodkit.data.cache import MAX_SCALE, DecodedImage, ImageCache
from sfodkit.data.io.images import sort_by_aspect_ratio
from sfodkit.data.io.prefetch import read_ahead
from sfodkit.errors import UnreadableImage
from sfodkit.labelling.assistant import Assistant
from sfodkit.runtime import distributed
from sfodkit.runtime.device import limit_inference_batch_size
from sfodkit.runtime.logging import track_progress
from sfodkit.runtime.precision import autocast
from sfodkit.structures import Boxes, Pixels, Size


@dataclass(frozen=True)
class ImageDetections:
    """An image and its boxes, in the file's pixel coordinates. `boxes` has the type that the predictor returns."""

    image: ImageRef
    size: Size
    boxes: Any


@dataclass(frozen=True)
class Labeller:
    """Runs a predictor on images that it reads through `store`. An `assistant`'s detections are fused in."""

    store: ImageCache
    device: torch.device
    batch: int = 8
    precision: str = "auto"
    assistant: Assistant | None = None

    def __call__(
        self,
        predictor: Callable[[Sequence[Any]], Sequence[Boxes]],
        images: Sequence[ImageRef],
        assisted: bool = True,
        zoom: float = MAX_SCALE,
        prepare: Callable[[Pixels], Any] = lambda pixels: pixels,
    ) -> list[ImageDetections]:
        """Return the readable `images` with their boxes, in the same order.

        `zoom` is the largest scale that `predictor` uses. Its inputs are the results of `prepare`, which runs in reader
        threads.
        """
        chunk_size = limit_inference_batch_size(self.device, self.batch)

        def read_image(image: ImageRef) -> tuple[DecodedImage, Any] | None:
            decoded = self.store.load(image, zoom)
            return None if decoded is None else (decoded, prepare(decoded.pixels))

        def label_shard(shard: Sequence[ImageRef]) -> list[ImageDetections]:
            results = []
            for chunk in chunked(
                track_progress(read_ahead(read_image, shard, self.device, chunk_size), "Labelling", len(shard)),
                chunk_size,
            ):
                if not (loaded := list(filter(None, chunk))):
                    continue
                with autocast(self.device, self.precision):
                    detections = predictor([prepared for _, prepared in loaded])
                for (decoded, _), scaled_boxes in zip(loaded, detections):
                    scale_x, scale_y = decoded.scale_factor
                    boxes = scaled_boxes.transform((1 / scale_x, 1 / scale_y))
                    if assisted and self.assistant:
                        try:
                            boxes = self.assistant.fuse(decoded.source, boxes)
                        except UnreadableImage as error:  # the assistant reads the file again, at full size
                            self.store.skip(decoded.source, error)
                            continue
                    results.append(ImageDetections(decoded.source, decoded.original, boxes))
            return results

        # All processes need the same order, which would differ if a file were deleted while they read the headers.
        indices = {image: index for index, image in enumerate(images)}
        order = distributed.run_on_main_process(lambda: [indices[image] for image in sort_by_aspect_ratio(indices)])
        results_by_image = {
            item.image: item
            for item in distributed.map_sharded(label_shard, [images[index] for index in order], chunk_size)
        }
        return [results_by_image[image] for image in images if image in results_by_image]


def get_boxes(image_detections: Sequence[ImageDetections]) -> list[Any]:
    return [item.boxes for item in image_detections]


def pack_detections(image_detections: Sequence[ImageDetections], images: Sequence[ImageRef]) -> list[tuple[Any, ...]]:
    """Serialise `image_detections` to plain values and tensors, with each image replaced by its index in `images`."""
    indices = {image: index for index, image in enumerate(images)}
    return [(indices[item.image], item.size, item.boxes.get_columns()) for item in image_detections]


def unpack_detections(
    packed: Sequence[tuple[Any, ...]], images: Sequence[ImageRef], box_type: type[Boxes]
) -> list[ImageDetections]:
    """Invert `pack_detections`. `box_type` is the class of the boxes."""
    return [ImageDetections(images[index], size, box_type(*columns)) for index, size, columns in packed]
