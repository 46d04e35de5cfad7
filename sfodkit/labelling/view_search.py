"""Label-free search for the test-time augmentation (TTA) views in which a detector performs best."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import cycle

import numpy as np
import torch
from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt
from torch import Tensor

from sfodkit.adapter import Adapter
from sfodkit.config import Constants
from sfodkit.data import ImageRef
from sfodkit.data.transforms.preprocessing import Preprocessing
from sfodkit.labelling import Ensemble, Labeller, Member, View
from sfodkit.labelling.fusion import align_views
from sfodkit.structures import SoftBoxes

CONTRAST_ENHANCEMENTS: tuple[Preprocessing, ...] = ("equalised", "local-contrast", "dehazed")
PLAIN: Preprocessing = "plain"
MIN_ZOOM_COUNT = 3
MAX_GREYSCALE_SPREAD = 3  # mean range of a pixel's uint8 channels in a greyscale image
MIN_VIEW_SCORE = 0.02


class ViewConfig(Constants):
    """Constants of the TTA view search."""

    trial_images: PositiveInt = Field(32, description="Number of images on which each TTA view is evaluated.")
    zooms: tuple[PositiveFloat, ...] = Field(
        (0.35, 0.5, 0.7, 1.0, 1.4, 2.0), min_length=1, description="Candidate scales of the TTA views."
    )
    min_view_quality: float = Field(0.6, ge=0, le=1, description="Minimum quality of a view, relative to the best.")
    min_trial_quality: NonNegativeFloat = Field(0.04, description="Quality per image below which a trial is ignored.")
    restoring_margin: PositiveFloat = Field(1.5, description="Quality ratio at which contrast enhancement is first.")
    max_views: PositiveInt = Field(8, description="Maximum number of views in the ensemble.")
    view_budget: PositiveFloat = Field(7.0, description="Maximum total pixels of all views, relative to a plain view.")


@dataclass(frozen=True)
class ViewSelection:
    """The result of `search_views`."""

    labelling_views: list[View]  # produce the pseudo-labels
    reference_views: list[View]  # produce the reference for model selection
    qualities: dict[View, float]  # of every evaluated view

    @property
    def best_quality(self) -> float:
        return max(self.qualities.values())


def search_views(
    model: Adapter, images: Sequence[ImageRef], labeller: Labeller, config: ViewConfig, labels: Sequence[int] = ()
) -> ViewSelection:
    """Select the TTA views of `model` for the classes `labels` (default: all).

    The preprocessings are evaluated at scale 1, and then `config.zooms` with the best of them. If recall is low in
    every view, false positives would decide the ranking, so the scales nearest to 1 are selected.
    """
    images, frozen_model = images[: config.trial_images], model.for_inference()
    labels, min_quality = list(labels or range(len(model.names))), config.min_trial_quality * len(images)
    detections: dict[View, dict[ImageRef, SoftBoxes]] = {}

    def evaluate_views(views: Sequence[View]) -> dict[View, float]:
        for view in views:
            if view not in detections:
                ensemble = Ensemble([Member(frozen_model, view)], model.facts.score_scale.from_common(MIN_VIEW_SCORE))
                items = labeller(ensemble.soft, images, False, view.zoom, ensemble.prepare)
                detections[view] = {item.image: item.boxes for item in items}
        scores = [
            align_views([detections[view][image] for view in views])[1][..., labels].amax(2)
            for image in images
            if all(image in detections[view] for view in views)
        ]
        return dict(zip(views, compute_view_qualities(torch.cat([torch.zeros(len(views), 0), *scores], dim=1))))

    qualities = evaluate_views([View(preprocessing=name) for name in (PLAIN, *CONTRAST_ENHANCEMENTS)])
    preprocessing_qualities = {view.preprocessing: quality for view, quality in qualities.items()}
    preprocessings = _select_best(preprocessing_qualities, config.min_view_quality, 1)
    prefers_enhancement = max(qualities.values()) > max(config.restoring_margin * qualities[View()], min_quality)
    best_preprocessing = next(iter(preprocessings)) if prefers_enhancement else PLAIN
    zoom_qualities = evaluate_views(
        [View(zoom, zoom != 1 and index % 2 == 0, best_preprocessing) for index, zoom in enumerate(config.zooms)]
    )
    zooms = [view.zoom for view in _select_best(zoom_qualities, config.min_view_quality, MIN_ZOOM_COUNT)]
    if has_low_recall := max(zoom_qualities.values()) < min_quality:
        zooms = sorted(config.zooms, key=lambda zoom: abs(np.log(zoom)))[:MIN_ZOOM_COUNT]
    plain_count = 0 if prefers_enhancement else len(zooms)
    if _are_greyscale(images, labeller):  # scores do not show whether a thermal camera is white-hot or black-hot
        preprocessings, plain_count = dict.fromkeys(["inverted", PLAIN, best_preprocessing], 1.0), 0
    # At low recall, plain views give the best pseudo-labels, but in a reference they would share false positives.
    reference_views = _combine_views(zooms, preprocessings, 0 if has_low_recall else plain_count, config)
    labelling_views = _combine_views(zooms, preprocessings, plain_count, config)
    return ViewSelection(labelling_views, _flip_views(reference_views), zoom_qualities | qualities)


def compute_view_qualities(scores: Tensor) -> list[float]:
    """Return the quality of each view from `scores`, of shape [views, objects].

    Quality is confidence times the squared cosine similarity to the other views. A view with low recall has no high
    scores; one with many false positives has high scores that the other views do not share.
    """
    confidence = scores.pow(3).sum(1).square() / scores.sum(1).clamp(min=1e-6)
    similarity = torch.cosine_similarity(scores, scores.sum(0) - scores) if len(scores) > 1 else torch.ones(1)
    return (confidence * similarity.square()).tolist()


def _flip_views(views: Sequence[View]) -> list[View]:
    """Return `views` flipped, so that they differ from the labelling views. The deployed view is replaced."""
    flipped_views = (replace(view, mirrored=not view.mirrored) for view in views)
    return [View(1.1) if view == View() else view for view in flipped_views]


def _select_best[Key](qualities: Mapping[Key, float], min_ratio: float, min_count: int) -> dict[Key, float]:
    """Return the entries above `min_ratio` times the best quality, at least `min_count`, in descending order."""
    ranked = sorted(qualities.items(), key=lambda entry: -entry[1])
    min_quality = min_ratio * ranked[0][1]
    return {key: quality for rank, (key, quality) in enumerate(ranked) if rank < min_count or quality > min_quality}


def _combine_views(
    zooms: Sequence[float], preprocessings: Mapping[Preprocessing, float], plain_count: int, config: ViewConfig
) -> list[View]:
    """Cycle through `zooms` until `config.view_budget` is used up.

    The first `plain_count` views are plain. The others are apportioned to `preprocessings` by quality (Sainte-Laguë).
    """
    quotients = [
        (quality / (2 * count + 1), name)
        for name, quality in preprocessings.items()
        for count in range(config.max_views)
    ]
    ranked = [name for _, name in sorted(quotients, key=lambda entry: -entry[0])]
    available = [PLAIN] * plain_count + ranked[: config.max_views - plain_count]
    views: list[View] = []
    for _, zoom in zip(range(len(zooms) * config.max_views), cycle(zooms)):
        fits_budget = sum(view.zoom**2 for view in views) + zoom**2 <= config.view_budget
        if len(views) < config.max_views and (fits_budget or not views):
            used = {view.preprocessing for view in views if view.zoom == zoom}
            view = View(zoom, len(views) % 2 == 0, min(available, key=used.__contains__))
            if view in views:
                view = replace(view, mirrored=not view.mirrored)
            if view not in views:
                views.append(view)
                available.remove(view.preprocessing)
    return views


def _are_greyscale(images: Sequence[ImageRef], labeller: Labeller) -> bool:
    spreads = [np.ptp(decoded.pixels[::8, ::8], axis=2).mean() for decoded in labeller.store.iter_readable(images)]
    return bool(spreads and np.quantile(spreads, 0.9) < MAX_GREYSCALE_SPREAD)
