"""Class-agnostic foreground masks for CLEAN. Each covers the whole image, at any resolution."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

import cv2
import numpy as np

from sfodkit.adapter import Adapter
from sfodkit.config import PRIORS, PriorSettings
from sfodkit.data import ImageRef
from sfodkit.data.cache import ImageCache
from sfodkit.data.formats.mask_directory import MaskDirectory
from sfodkit.errors import SfodkitError, UnreadableImage, build_unknown_name_error
from sfodkit.labelling.assistant import CachedDetector
from sfodkit.labelling.hub import HubDetector, HubSegmenter
from sfodkit.labelling.labeller import ImageDetections
from sfodkit.runs.cache import ArrayCache
from sfodkit.runs.digests import hash_model
from sfodkit.runtime import distributed
from sfodkit.runtime.logging import track_progress
from sfodkit.structures import Boxes, Mask, Pixels, Size

MASK_LONG_SIDE = 256
MAP_THRESHOLD = 0.5
PROMPT_SCORE = 0.3  # the minimum normalised score of an external detection that prompts SAM


class Priors:
    """The masks that `settings.prior` selects. The constructor rejects an invalid value and missing masks."""

    def __init__(self, source: Adapter, images: Sequence[ImageRef], settings: PriorSettings) -> None:
        self.masks: MaskDirectory | None = None
        self.compute_mask: Callable[[ImageRef], Mask] | None = None  # None if the prior comes from pseudo-labels
        if settings.prior not in PRIORS:
            if not Path(settings.prior).is_dir():
                raise SfodkitError(
                    f"{build_unknown_name_error('prior', settings.prior, PRIORS)} (or pass a directory of masks)"
                )
            self.masks = masks = MaskDirectory(Path(settings.prior), images)
            self.compute_mask = partial(_read_mask, masks)
        elif settings.prior != "boxes":
            cached_prior = _build_cached_prior(source, settings)
            self.compute_mask = lambda image: cached_prior(image.read())

    def __call__(self, labelled_images: Sequence[ImageDetections], pseudo_labels: Sequence[Boxes]) -> list[Mask]:
        """Return a mask for each image of `labelled_images`, whose thresholded pseudo-labels are `pseudo_labels`."""
        if (compute_mask := self.compute_mask) is None:
            return [build_box_prior(boxes, item.size) for item, boxes in zip(labelled_images, pseudo_labels)]

        def compute_prior(item: ImageDetections, boxes: Boxes) -> Mask:
            try:
                return compute_mask(item.image)
            except UnreadableImage:  # the file is gone, but training may still use the cached image
                return build_box_prior(boxes, item.size)

        pairs = list(zip(labelled_images, pseudo_labels))
        return distributed.map_sharded(
            lambda shard: [compute_prior(*pair) for pair in track_progress(shard, "Computing priors")], pairs
        )

    def compute_masks(self, images: Sequence[ImageRef], image_cache: ImageCache) -> dict[ImageRef, Mask]:
        """Return the masks of the readable `images`, or {} if the prior comes from pseudo-labels."""
        if (compute_mask := self.compute_mask) is None:
            return {}

        def compute_shard_masks(shard: Sequence[ImageRef]) -> list[tuple[ImageRef, Mask]]:
            masks = []
            for decoded in image_cache.iter_readable(track_progress(shard, "Computing priors")):
                with suppress(UnreadableImage):
                    masks.append((decoded.source, compute_mask(decoded.source)))
            return masks

        return dict(distributed.map_sharded(compute_shard_masks, list(dict.fromkeys(images))))


def build_box_prior(boxes: Boxes, size: Size) -> Mask:
    """Return the union of `boxes` in an image of `size`, as a mask."""
    height, width = _get_mask_size(size)
    mask = np.zeros((height, width), bool)
    for left, top, right, bottom in boxes.transform((width / size[1], height / size[0])).xyxy.round().int().tolist():
        mask[max(top, 0) : bottom, max(left, 0) : right] = True
    return mask


def _read_mask(masks: MaskDirectory, image: ImageRef) -> Mask:
    """Raise `UnreadableImage` only for `image`, which callers skip. An unreadable mask ends the run."""
    image.size()
    try:
        return _resize_mask(masks.read(image))
    except UnreadableImage as error:
        raise SfodkitError(f"cannot read the mask of {image}: {error}") from error


def _build_cached_prior(source: Adapter, settings: PriorSettings) -> ArrayCache:
    if settings.prior == "source-map":
        inference_model = source.for_inference()
        return ArrayCache(
            "source-map", [hash_model(source), MAP_THRESHOLD], partial(_compute_map_prior, inference_model)
        )
    detector = HubDetector(settings.prior_detector, source.names, source.device, settings.precision)
    segmenter = HubSegmenter(settings.prior_segmenter, source.device, settings.precision)
    cache_key = [detector.get_cache_key(), segmenter.get_cache_key(), PROMPT_SCORE]
    return ArrayCache("grounded-sam", cache_key, partial(_compute_sam_prior, CachedDetector(detector), segmenter))


def _compute_map_prior(source: Adapter, pixels: Pixels) -> Mask:
    """Return the region where `source`'s channel-mean map exceeds `MAP_THRESHOLD`."""
    return _resize_mask(source.compute_activation_map(pixels) > MAP_THRESHOLD)


def _compute_sam_prior(detect_boxes: CachedDetector, segmenter: HubSegmenter, pixels: Pixels) -> Mask:
    boxes = detect_boxes(pixels)
    return _resize_mask(segmenter.segment(pixels, boxes[boxes.scores >= PROMPT_SCORE]))


def _get_mask_size(size: Size) -> Size:
    return max(round(size[0] * MASK_LONG_SIDE / max(size)), 1), max(round(size[1] * MASK_LONG_SIDE / max(size)), 1)


def _resize_mask(mask: Mask) -> Mask:
    return (
        cv2.resize(mask.astype(np.float32), _get_mask_size(mask.shape[:2])[::-1], interpolation=cv2.INTER_AREA) >= 0.5
    )
