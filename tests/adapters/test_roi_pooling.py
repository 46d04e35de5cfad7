import pytest
import torch
from torchvision.ops import MultiScaleRoIAlign

from sfodkit.adapters._torchvision.roi_pooling import pool_regions

CANVAS = (96, 160)


def build_pyramid(strides):
    return {
        str(index): torch.randn(3, 5, *(length // stride for length in CANVAS), requires_grad=True)
        for index, stride in enumerate(strides)
    }


@pytest.mark.parametrize(
    ("strides", "names", "size", "sampling_ratio"),
    [((4, 8, 16, 32), "0123", 7, 2), ((16,), "0", 7, 2), ((4, 8, 16, 32), "12", (3, 5), 3), ((8, 16), "01", 4, 0)],
)
def test_values_and_gradients_match_torchvision(strides, names, size, sampling_ratio):
    torch.manual_seed(0)
    features, corners = build_pyramid(strides), torch.rand(200, 2) * 200 - 30
    boxes = torch.cat([corners, corners + torch.rand(200, 2) ** 3 * 600], 1).split([120, 0, 80])  # some exceed CANVAS
    pool = MultiScaleRoIAlign(list(names), size, sampling_ratio, canonical_scale=100)
    actual, expected = pool_regions(pool, features, boxes, CANVAS), pool(features, list(boxes), [CANVAS])
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)
    inputs, output_gradient = [features[name] for name in names], torch.randn_like(expected)
    gradients = [torch.autograd.grad(pooled, inputs, output_gradient) for pooled in (actual, expected)]
    torch.testing.assert_close(*gradients, atol=1e-3, rtol=0)


def test_empty_regions_give_empty_output_and_zero_gradient():
    features = build_pyramid((4, 8))
    pooled = pool_regions(MultiScaleRoIAlign(["0", "1"], 7, 2), features, [torch.zeros(0, 4)] * 3, CANVAS)
    pooled.sum().backward()
    assert pooled.shape == (0, 5, 7, 7)
    assert not features["0"].grad.any()
