"""Deduplication of the target images, and a holdout split that keeps clusters of similar images together."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain

import cv2
import numpy as np
import torch
from numpy.typing import NDArray
from pydantic import Field, NonNegativeFloat, PositiveInt
from scipy.ndimage import gaussian_filter
from scipy.sparse.csgraph import connected_components

from sfodkit.config import Constants
from sfodkit.data import ImageRef
from sfodkit.data.cache import ImageCache
from sfodkit.data.dataset import subsample_evenly
from sfodkit.errors import UnreadableImage
from sfodkit.runtime import distributed
from sfodkit.runtime.logging import track_progress

THUMBNAIL_SIZE = (48, 36)
MIN_STD = 8  # in uint8 values; standardising a flatter image would only amplify its noise
MIN_PIXEL_CHANGE = 0.5  # in standard deviations
LOW_PASS_SIGMA = 4  # in thumbnail pixels; lower frequencies are lighting and weather, which clusters share
type Cluster = list[ImageRef]


class HoldoutConfig(Constants):
    """Constants of deduplication and of the holdout split."""

    max_images: PositiveInt = Field(2400, description="Maximum number of target images used, sampled evenly.")
    duplicate_change: float = Field(0.01, ge=0, le=1, description="Maximum changed fraction of a near-duplicate.")
    scene_distance: NonNegativeFloat = Field(0.75, description="Thumbnail distance below which images form a cluster.")
    scene_length: PositiveInt = Field(16, description="Larger clusters are split into parts of this many images.")
    min_scenes: PositiveInt = Field(8, description="Minimum number of clusters for model selection.")
    held_out_share: float = Field(0.2, ge=0, le=1, description="Fraction of the distinct images that is held out.")
    min_held_out: PositiveInt = Field(10, description="Minimum number of held-out images, up to half of all images.")
    max_held_out: PositiveInt = Field(64, description="Maximum number of held-out images.")


@dataclass(frozen=True)
class HoldoutSplit:
    """The distinct images. No held-out image has a near-duplicate in either part."""

    training_images: list[ImageRef]
    holdout_clusters: list[Cluster]
    cluster_count: int

    @property
    def holdout_images(self) -> list[ImageRef]:
        return list(chain.from_iterable(self.holdout_clusters))

    @property
    def images(self) -> list[ImageRef]:
        return [*self.training_images, *self.holdout_images]


def split_images(images: Sequence[ImageRef], store: ImageCache, config: HoldoutConfig, seed: int) -> HoldoutSplit:
    """Deduplicate `images`, which are in file and frame order, and hold out random clusters."""
    clusters, rng = _cluster_images(images, store, config), np.random.default_rng(seed)
    clusters = [clusters[index] for index in rng.permutation(len(clusters))]
    image_count = sum(map(len, clusters))
    min_holdout_size = min(image_count // 2, config.min_held_out)
    holdout_size = min(max(round(config.held_out_share * image_count), min_holdout_size), config.max_held_out)
    boundary = int(np.searchsorted(np.cumsum([0, *map(len, clusters)]), holdout_size))
    boundary = max(min(boundary, len(clusters) - 1), 0)
    training_images = list(chain.from_iterable(clusters[boundary:]))
    training_images = [training_images[index] for index in rng.permutation(len(training_images))]
    return HoldoutSplit(training_images, clusters[:boundary], len(clusters))


def _cluster_images(images: Sequence[ImageRef], store: ImageCache, config: HoldoutConfig) -> list[Cluster]:
    """Cluster the distinct `images`. The single cluster of a fixed camera is split into time intervals."""
    entries = distributed.map_sharded(
        lambda shard: _load_thumbnails(shard, store), subsample_evenly(images, config.max_images)
    )
    if not entries:
        return []
    thumbnails, kept_indices = torch.from_numpy(np.stack([thumbnail for _, thumbnail in entries])), [0]
    kept_thumbnails = thumbnails.clone()
    for index in range(1, len(entries)):
        differences = (kept_thumbnails[: len(kept_indices)] - thumbnails[index]).abs_()
        if differences.gt_(MIN_PIXEL_CHANGE).mean(1).min() > config.duplicate_change:
            kept_thumbnails[len(kept_indices)] = thumbnails[index]
            kept_indices.append(index)
    descriptors = _compute_descriptors(thumbnails[kept_indices].numpy())
    adjacency = torch.cdist(descriptors, descriptors) < config.scene_distance
    component_count, component_ids = connected_components(adjacency.numpy())
    components = (np.array(kept_indices)[component_ids == component] for component in range(component_count))
    return [
        [entries[index][0] for index in part]
        for indices in components
        for part in np.array_split(indices, max(len(indices) // config.scene_length, 1))
    ]


def _compute_descriptors(thumbnails: NDArray[np.float32]) -> torch.Tensor:
    """Return the high-pass filtered `thumbnails` as unit vectors. Those of unrelated images are about 1.4 apart."""
    pixels = thumbnails.reshape(-1, *THUMBNAIL_SIZE[::-1])
    high_pass = pixels - gaussian_filter(pixels, (0, LOW_PASS_SIGMA, LOW_PASS_SIGMA))
    return torch.nn.functional.normalize(torch.from_numpy(high_pass).flatten(1))


def _load_thumbnails(images: Sequence[ImageRef], store: ImageCache) -> list[tuple[ImageRef, NDArray[np.float32]]]:
    """Return the readable `images` with flat greyscale thumbnails, standardised to be invariant to exposure."""
    entries = []
    for image in track_progress(images, "Comparing images"):
        try:
            pixels = image.read(1 / 4)
        except UnreadableImage as error:
            store.skip(image, error)
            continue
        thumbnail = cv2.resize(pixels, THUMBNAIL_SIZE, interpolation=cv2.INTER_AREA).mean(2, dtype=np.float32).ravel()
        entries.append((image, (thumbnail - thumbnail.mean()) / max(thumbnail.std(), np.float32(MIN_STD))))
    return entries
