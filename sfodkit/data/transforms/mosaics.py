"""The strong view: mosaics of scaled, flipped and colour-jittered crops, with their boxes and priors."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise, product
from typing import Any, Self

import cv2
import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from sfodkit.data.cache import MAX_SCALE, DecodedImage, ImageCache
from sfodkit.data.dataset import Box
from sfodkit.data.io.images import ImageRef
from sfodkit.data.transforms import photometry
from sfodkit.data.transforms.pipelines import Pipeline
from sfodkit.data.transforms.preprocessing import Preprocessing, apply_preprocessing
from sfodkit.errors import SfodkitError
from sfodkit.inputs import InputRule
from sfodkit.runtime.transfers import pin_memory, upload
from sfodkit.structures import Boxes, Mask, Pixels, Size

CANVAS_ASPECT_RATIO = 2  # of the canvas, where the images allow it
MIN_SCALE = 0.5
OBJECT_CROP_PROBABILITY = 0.7  # the other crops are placed uniformly
MIN_VISIBLE_FRACTION = 0.25  # of a box's area, after cropping
MIN_BOX_SIZE = 2.0  # pixels
MAX_PADDING_RATIO = 1.15  # relative to the padding of a whole image
MIN_FILLED_FRACTION = 0.2  # of each canvas dimension
MIN_CELLS = 2  # per dimension of the coarsest feature map; with one, a convolution trains only its middle row
CLASS_COUNT_SMOOTHING = 3  # added to each class's expected count, so that a false positive is not oversampled
PRIOR_STRIDE = 4  # finer than the backbone's feature map, with which CLEAN compares the prior
CROP_PREPROCESSINGS: tuple[Preprocessing, ...] = ("equalised", "local-contrast")


@dataclass(frozen=True)
class Example:
    """A training image with ground truth or pseudo-labels."""

    image: ImageRef
    boxes: Boxes  # in the file's pixels
    prior: Mask | None = None  # foreground in 0..1, of any resolution, covering the whole image
    ignored: Sequence[Box] = ()  # regions that may contain unlabelled objects


@dataclass(frozen=True)
class Augmentation:
    grid: Size = (1, 2)  # rows and columns of crops
    jitter: photometry.Jitter = photometry.STRONG
    erase: bool = False
    restored: float = 0.0  # the probability of contrast enhancement before the jitter
    turned: float = 0.0  # the probability of a rotation by 90, 180 or 270 degrees
    balance: float = 0.0  # objects are sampled with weight (expected count of their class) ** -balance
    with_weak: bool = False  # also return the crops without colour augmentation
    zooms: tuple[float, float] = (MIN_SCALE, MAX_SCALE)
    canvas: Size | None = None  # by default chosen from the object sizes of each stage
    batch_fraction: float = 1.0  # scales the batch size when `canvas` is used
    pipeline: str | Mapping[str, Any] | None = None  # a `Pipeline` specification, which replaces `jitter`
    whole: bool = False  # use whole images in order, at the detector's input size, instead of crops

    def build_colour_transform(self) -> Callable[[Pixels, np.random.Generator], Pixels]:
        if self.pipeline:
            return Pipeline(self.pipeline)
        return lambda pixels, rng: photometry.jitter_colours(pixels, self.jitter, rng)


@dataclass(frozen=True)
class TrainingBatch:
    """Training crops with their boxes and priors."""

    pixels: Tensor  # [B, H, W, 3] uint8
    targets: list[Boxes]
    priors: Tensor  # [B, H / PRIOR_STRIDE, W / PRIOR_STRIDE] in 0..1
    valid: Tensor  # like `priors`, false on padding
    weak: Tensor | None = None  # like `pixels`

    def pin_memory(self, device: torch.device) -> Self:
        return self._map_tensors(lambda tensor: pin_memory(tensor, device))

    def to(self, device: torch.device) -> Self:
        return self._map_tensors(lambda tensor: upload(tensor, device))

    def _map_tensors(self, transfer: Callable[[Tensor], Tensor]) -> Self:
        targets = [type(boxes)(*map(transfer, boxes.get_columns())) for boxes in self.targets]
        weak = None if self.weak is None else transfer(self.weak)
        return type(self)(transfer(self.pixels), targets, transfer(self.priors), transfer(self.valid), weak)


@dataclass(frozen=True)
class _Crop:
    pixels: Pixels
    boxes: Boxes
    prior: Mask
    valid: Mask
    image_size: float  # the longer side of the whole image at this scale

    def rotate(self, quarter_turns: int) -> "_Crop":
        """Return the crop rotated anticlockwise by `quarter_turns` * 90 degrees. Other angles enlarge the boxes."""
        if not quarter_turns:
            return self
        (left, top, right, bottom), width = self.boxes.xyxy.T, self.pixels.shape[1]
        boxes = replace(self.boxes, xyxy=torch.stack([top, width - right, bottom, width - left], dim=1))
        pixels = cv2.rotate(self.pixels, cv2.ROTATE_90_COUNTERCLOCKWISE)
        return _Crop(pixels, boxes, np.rot90(self.prior), np.rot90(self.valid), self.image_size).rotate(
            quarter_turns - 1
        )


def choose_canvas_size(examples: Sequence[Example], image_cache: ImageCache) -> Size:
    """Return the smallest canvas whose crops fit most objects. Smaller crops give more steps for the same compute."""
    sizes, extents = [], [torch.zeros(0)]
    for example in examples[:: max(len(examples) // 64, 1)]:
        if decoded := image_cache.load(example.image):
            sizes.append(image_cache.rule.fit(decoded.original))
            extents.append(example.boxes.sizes.amax(1) * max(sizes[-1]) / max(decoded.original))
    if not sizes:
        raise SfodkitError("none of the training images could be read")
    object_extents = torch.cat(extents)
    return compute_canvas_size(
        np.median(sizes, axis=0), float(object_extents.quantile(0.75)) if len(object_extents) else 0, image_cache.rule
    )


def compute_canvas_size(size: Mask, extent: float, rule: InputRule) -> Size:
    """Return the canvas size for two crops of an image of `size`, whose objects are mostly smaller than `extent`."""
    height, width = size
    tile_size = max(0.3 * max(height, width), 1.5 * extent, 128)
    whole_size = rule.bounds if rule.pad_to_bounds else size
    canvas_size = (
        whole_size if rule.whole_canvas else [min(tile_size, height), CANVAS_ASPECT_RATIO * min(tile_size, width)]
    )
    canvas_size = np.maximum(canvas_size, MIN_CELLS * rule.stride)
    return rule.round_up(canvas_size[0]), rule.round_up(canvas_size[1])


class Mosaics:
    """Builds batches of strong views. A batch depends only on its seed, so threads may build them in any order."""

    def __init__(
        self, examples: Sequence[Example], image_cache: ImageCache, canvas: Size, augmentation: Augmentation
    ) -> None:
        self.examples, self.image_cache, self.canvas, self.augmentation = examples, image_cache, canvas, augmentation
        self._colour_transform = augmentation.build_colour_transform()
        labels = torch.cat([example.boxes.labels for example in examples])
        # The index of each example's first object in `labels`.
        self._object_offsets = np.cumsum([0, *(len(example.boxes) for example in examples)])
        object_weights = torch.cat([example.boxes.scores for example in examples]).double().square()
        class_counts = labels.bincount(object_weights)[labels] + CLASS_COUNT_SMOOTHING
        self._cumulative_weights = (object_weights * class_counts**-augmentation.balance).cumsum(0).numpy()

    @classmethod
    def from_examples(
        cls, examples: Sequence[Example], image_cache: ImageCache, augmentation: Augmentation, crop: int | None
    ) -> Self:
        """Return mosaics with crops of size `crop`, or else with a canvas chosen from the object sizes."""
        if crop:
            canvas = image_cache.rule.round_up(crop), image_cache.rule.round_up(CANVAS_ASPECT_RATIO * crop)
            return cls(examples, image_cache, canvas, replace(augmentation, batch_fraction=1))
        return cls(
            examples, image_cache, augmentation.canvas or choose_canvas_size(examples, image_cache), augmentation
        )

    def build_batch(self, batch_size: int, seed: Sequence[int]) -> TrainingBatch:
        rng, augmentation = np.random.default_rng(seed), self.augmentation
        batch_size = max(round(batch_size * augmentation.batch_fraction), 1)
        pixels = np.empty((batch_size, *self.canvas, 3), np.uint8)
        if self.image_cache.rule.pad_to_bounds:
            pixels[:] = np.rint(255 * np.array(self.image_cache.rule.fill))
        weak = pixels.copy() if augmentation.with_weak else None
        priors = np.zeros((batch_size, *(-(-length // PRIOR_STRIDE) for length in self.canvas)), np.float32)
        valid = np.zeros(priors.shape, bool)
        targets = []
        for index in range(batch_size):
            crop_boxes = []
            for (top, bottom), (left, right) in self._sample_tiles(self._sample_filled_size(rng), rng):
                crop = self._sample_crop((bottom - top, right - left), rng)
                window = np.s_[index, top:bottom, left:right]
                (row, column), (rows, columns) = (top // PRIOR_STRIDE, left // PRIOR_STRIDE), crop.valid.shape
                prior_window = np.s_[index, row : row + rows, column : column + columns]
                kind = CROP_PREPROCESSINGS[rng.integers(2)] if rng.random() < augmentation.restored else "plain"
                enhanced = apply_preprocessing(kind, crop.pixels, crop.image_size)
                pixels[window] = self._colour_transform(enhanced, rng)
                priors[prior_window], valid[prior_window] = crop.prior, crop.valid
                if weak is not None:
                    weak[window] = crop.pixels
                crop_boxes.append(crop.boxes.transform((1, 1), (left, top)))
            targets.append(crop_boxes[0].join(crop_boxes))
            if augmentation.erase:
                photometry.erase_rectangles(pixels[index], rng)
        weak_pixels = None if weak is None else torch.from_numpy(weak)
        return TrainingBatch(
            torch.from_numpy(pixels), targets, torch.from_numpy(priors), torch.from_numpy(valid), weak_pixels
        )

    def _sample_filled_size(self, rng: np.random.Generator) -> Size:
        """Sample the size of the canvas region that the crops cover.

        A detector that pads every image to a fixed shape must see that padding in training too. Otherwise it predicts
        false positives there, and the global averages of its squeeze-and-excitation layers shift.
        """
        rule = self.image_cache.rule
        if not rule.pad_to_bounds:
            return self.canvas
        fractions = np.divide(rule.fit(self._sample_example(rng)[1].original), rule.bounds)
        fractions = (1 - (1 - fractions) * rng.uniform(0, MAX_PADDING_RATIO)).clip(min=MIN_FILLED_FRACTION)
        height, width = (fractions * self.canvas // PRIOR_STRIDE * PRIOR_STRIDE).astype(int).tolist()
        return height, width

    def _sample_tiles(self, filled_size: Size, rng: np.random.Generator) -> Iterator[tuple[tuple[int, int], ...]]:
        spans = []
        for length, count in zip(filled_size, self.augmentation.grid):
            cuts = (np.arange(1, count) + rng.uniform(-0.3, 0.3, count - 1)) * length / count
            spans.append(pairwise([0, *(cuts // PRIOR_STRIDE * PRIOR_STRIDE).astype(int).tolist(), length]))
        return product(*spans)

    def _sample_example(self, rng: np.random.Generator) -> tuple[Example, DecodedImage, int | None]:
        """Sample a readable example, its decoded image, and the index of the object to crop around, if any."""
        index, target = int(rng.integers(len(self.examples))), None
        if len(self._cumulative_weights) and rng.random() < OBJECT_CROP_PROBABILITY:
            if self.augmentation.balance:
                object_index = int(self._cumulative_weights.searchsorted(rng.random() * self._cumulative_weights[-1]))
                index = int(self._object_offsets.searchsorted(object_index, "right")) - 1
                target = object_index - int(self._object_offsets[index])
            elif count := len(self.examples[index].boxes):
                target = int(rng.integers(count))
        example, decoded = load_first_readable(self.examples, self.image_cache, index)
        return example, decoded, target if example is self.examples[index] else None

    def _sample_crop(self, size: Size, rng: np.random.Generator) -> _Crop:
        example, decoded, target = self._sample_example(rng)
        quarter_turns = (
            int(rng.integers(1, 4)) if self.augmentation.turned and rng.random() < self.augmentation.turned else 0
        )
        size = size[::-1] if quarter_turns % 2 else size
        extent = np.array(
            self.image_cache.rule.fit(decoded.original, rng.uniform(*self.augmentation.zooms))[::-1], float
        )
        window, scale_factor = np.array(size[::-1], float), extent / decoded.original[::-1]
        slack = extent - window
        corner = slack * rng.random(2)
        if target is not None:
            centre = example.boxes.xyxy[target].numpy().reshape(2, 2).mean(0) * scale_factor
            corner = np.clip(centre - window * rng.uniform(0.15, 0.85, 2), slack.clip(max=0), slack.clip(min=0))
        span, shift = extent.copy(), -corner.round()
        if rng.random() < 0.5:
            span[0], shift[0] = -span[0], window[0] - shift[0]

        def warp(values: Mask, stride: int) -> Mask:
            scale = span / values.shape[1::-1] / stride
            offset = shift / stride + scale / 2 - 0.5  # OpenCV counts from the centre of a pixel, boxes from its corner
            matrix, shape = np.column_stack([np.diag(scale), offset]), [-(-length // stride) for length in size[::-1]]
            return cv2.warpAffine(values, matrix, shape, borderMode=cv2.BORDER_REPLICATE)

        boxes = _transform_boxes(example.boxes, span / decoded.original[::-1], shift, size)
        (left, right), (top, bottom) = np.sort([shift, shift + span], axis=0).T.clip(min=0).astype(int).tolist()
        pixels = warp(_mask_ignored_regions(decoded, example) if example.ignored else decoded.pixels, 1)
        # Padding of a fixed colour would dominate the batch-norm statistics of foggy or dark images.
        content = pixels[top:bottom, left:right]
        margins = top, size[0] - top - content.shape[0], left, size[1] - left - content.shape[1]
        if content.size and any(margins):
            pixels = cv2.copyMakeBorder(content, *margins, cv2.BORDER_CONSTANT, value=cv2.mean(content))
        rows, columns = (np.arange(0, length, PRIOR_STRIDE) + PRIOR_STRIDE // 2 for length in size)
        valid = np.outer((top <= rows) & (rows < bottom), (left <= columns) & (columns < right))
        prior = np.zeros(valid.shape) if example.prior is None else warp(example.prior.astype(np.float32), PRIOR_STRIDE)
        return _Crop(pixels, boxes, prior * valid, valid, float(extent.max())).rotate(quarter_turns)


def load_first_readable(
    examples: Sequence[Example], image_cache: ImageCache, start: int
) -> tuple[Example, DecodedImage]:
    """Return the first readable example from index `start`, wrapping around, with its decoded image."""
    for index in range(start, start + len(examples)):
        example = examples[index % len(examples)]
        if decoded := image_cache.load(example.image):
            return example, decoded
    raise SfodkitError("none of the training images could be read")


def _mask_ignored_regions(decoded: DecodedImage, example: Example) -> Pixels:
    """Return the pixels with ignored regions filled with their mean, except labelled objects. This suits any loss."""
    pixels, scale_factor = decoded.pixels.copy(), np.tile(decoded.scale_factor, 2)
    for boxes, is_ignored in ((example.ignored, True), (example.boxes.xyxy.numpy(), False)):
        for left, top, right, bottom in (np.reshape(boxes, (-1, 4)) * scale_factor).round().clip(min=0).astype(int):
            if (region := decoded.pixels[top:bottom, left:right]).size:
                pixels[top:bottom, left:right] = cv2.mean(region)[:3] if is_ignored else region
    return pixels


def _transform_boxes(boxes: Boxes, scale: ArrayLike, shift: ArrayLike, size: Size) -> Boxes:
    """Return `boxes` scaled, shifted and clipped to `size`, without those that are mostly cropped or too thin.

    It uses NumPy, since on a few boxes torch's dispatch overhead exceeds the cost of warping the pixels.
    """
    scale_factor, offset, limit = np.array([scale, shift, size[::-1]], np.float32)
    transformed = np.sort(boxes.xyxy.numpy().reshape(-1, 2, 2) * scale_factor + offset, axis=1)
    clipped = np.minimum(np.maximum(transformed, 0), limit)
    box_sizes = clipped[:, 1] - clipped[:, 0]
    full_areas = (transformed[:, 1] - transformed[:, 0]).prod(1)
    keep = (box_sizes.prod(1) >= MIN_VISIBLE_FRACTION * full_areas) & (box_sizes.min(1) >= MIN_BOX_SIZE)
    columns = clipped.reshape(-1, 4), *(column.numpy() for column in boxes.get_columns()[1:])
    return type(boxes)(*(torch.from_numpy(column[keep]) for column in columns))
