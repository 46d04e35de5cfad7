import copy

import pytest
import timm
import torch
import torchvision
from torch import nn
from torchvision.ops import FrozenBatchNorm2d

from sfodkit.detector.folding import fold_batch_norms


class NormFirst(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(3, 3, 3), nn.BatchNorm2d(3)

    def forward(self, pixels):
        return self.conv(self.norm(pixels))


NETWORKS = {  # builder and expected number of unfolded norms
    "frozen": (lambda: torchvision.models.resnet18(norm_layer=FrozenBatchNorm2d), 0),
    "with activations": (lambda: timm.create_model("tf_efficientnet_lite0"), 0),
    "standardised weights": (lambda: nn.Sequential(timm.layers.StdConv2d(3, 3, 3), nn.BatchNorm2d(3)), 1),
    "norm before convolution": (NormFirst, 1),
}


@pytest.mark.parametrize(("build", "expected_norm_count"), NETWORKS.values(), ids=NETWORKS)
@torch.no_grad()
def test_batch_norm_folding_preserves_outputs(build, expected_norm_count):
    torch.manual_seed(0)
    network, pixels = build().eval(), torch.rand(1, 3, 32, 32)
    for name, statistic in network.named_buffers():
        if "running" in name:
            statistic += 0.2 * torch.rand_like(statistic)
    folded = copy.deepcopy(network)
    fold_batch_norms(folded)
    assert sum(name.endswith("running_var") for name, _ in folded.named_buffers()) == expected_norm_count
    torch.testing.assert_close(folded(pixels), network(pixels), atol=1e-4, rtol=1e-4)
