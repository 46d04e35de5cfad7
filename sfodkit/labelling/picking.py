"""Active learning: selection of the most informative images to annotate."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from sfodkit.adapter import Adapter
from sfodkit.structures import Pixels, SoftBoxes

MIN_PRESENCE_SCORE = 0.7  # the minimum score at which a class counts as present in an image
NEW_CLASS_BONUS = 1.0


@torch.no_grad()
def describe_image(adapter: Adapter, pixels: Pixels) -> Tensor:
    """Return an image descriptor: the channel means of the backbone's stages."""
    with adapter.capture(adapter.facts.layers.stages) as feature_maps:
        adapter.candidates(adapter.preprocess([pixels], zoom=0.5))
    return torch.cat([feature_map[0].float().mean((1, 2)) for feature_map in feature_maps.values()]).cpu()


def pick_images(detections: Sequence[SoftBoxes], descriptors: Tensor, count: int) -> list[int]:
    """Return the indices of `count` images, by greedy facility location on `descriptors`.

    An image's gain in coverage is weighted by its number of `detections`, including low-confidence ones, and by
    `NEW_CLASS_BONUS` if it has a class that no selected image has.
    """
    class_presence = torch.stack([(boxes.class_scores >= MIN_PRESENCE_SCORE).any(0) for boxes in detections])
    standardised = (descriptors - descriptors.mean(0)) / (descriptors.std(0, correction=0) + 1e-6)
    unit_vectors, box_weights = (
        functional.normalize(standardised),
        torch.tensor([len(boxes) + 1.0 for boxes in detections]),
    )
    similarity, coverage = (unit_vectors @ unit_vectors.T).clamp(min=0), torch.zeros(len(detections))
    selected: list[int] = []
    for _ in range(min(count, len(detections))):
        has_new_class = (class_presence & ~class_presence[selected].any(0)).any(1)
        utility = (similarity - coverage).clamp(min=0).sum(1) * box_weights * (1 + NEW_CLASS_BONUS * has_new_class)
        utility[selected] = -1
        selected.append(best_index := int(utility.argmax()))
        coverage = coverage.maximum(similarity[best_index])
    return sorted(selected)
