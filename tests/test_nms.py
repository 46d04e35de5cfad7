import pytest
import torch
from torchvision.ops import batched_nms

from sfodkit.nms import NmsRule, apply_nms
from sfodkit.structures import Candidates


@pytest.mark.parametrize("spread", [1, 30, 1000])
@pytest.mark.parametrize("limit", [1, 20, 5000])
def test_early_exit_matches_full_nms(spread, limit):
    corners, scores = torch.rand(900, 1, 2) * spread, torch.rand(900, 2)
    boxes = torch.cat([corners, corners + 20], 2)
    expected = batched_nms(boxes.expand(-1, 2, 4).flatten(0, 1), scores.flatten(), torch.arange(1800) % 2, 0.5)[:limit]
    actual = apply_nms(Candidates(scores, boxes), NmsRule(0, 0.5, limit))
    assert (2 * actual.candidates + actual.labels).tolist() == expected.tolist()
