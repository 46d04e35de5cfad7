"""Fold batch norms into the preceding convolutions, for inference."""

from itertools import pairwise
from typing import Any

from torch import nn
from torch.nn.utils import fuse_conv_bn_weights

# Blocks from these modules register a convolution and its norm in execution order. A custom block may not.
ORDERED_MODULE_PREFIXES = ("torch.nn.modules.container", "torchvision.", "timm.", "effdet.", "transformers.")
FOLDABLE_CONVOLUTIONS = ("Conv2d", "Conv2dSame")  # other subclasses transform their weight in `forward`


def fold_batch_norms(network: nn.Module) -> None:
    """Fold the batch norms of `network` in place. Each is replaced by its activation, if it has one, or by identity."""
    for block in list(network.modules()):
        if type(block).__module__.startswith(ORDERED_MODULE_PREFIXES) and type(block) not in (
            nn.ModuleList,
            nn.ModuleDict,
        ):
            for (_, convolution), (name, norm) in pairwise(list(block.named_children())):
                if (
                    type(convolution).__name__ in FOLDABLE_CONVOLUTIONS
                    and getattr(norm, "running_var", None) is not None
                ):
                    _fold_into_convolution(convolution, norm)
                    setattr(block, name, getattr(norm, "act", nn.Identity()))


def get_norm_eps(norm: nn.Module) -> float:
    return getattr(norm, "eps", 1e-5)  # Hugging Face's frozen batch norms hard-code this value


def _fold_into_convolution(convolution: Any, norm: Any) -> None:
    statistics = norm.running_mean, norm.running_var, get_norm_eps(norm), norm.weight, norm.bias
    convolution.weight, convolution.bias = fuse_conv_bn_weights(convolution.weight, convolution.bias, *statistics)
    convolution.requires_grad_(False)
