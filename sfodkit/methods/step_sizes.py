"""Per-layer learning rates and preconditioners, from the sensitivity of the detector's scores to each layer.

Adam moves every weight by about the learning rate. In a well-trained detector with frozen batch norms, such a step
shifts the logits by 10 in one layer and by 0.001 in another, so a single learning rate either diverges or has no
effect. A weak detector is far less sensitive, and its layers keep most of the learning rate.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import Any

import torch
from more_itertools import flatten
from torch import Tensor, nn

from sfodkit.adapter import Adapter
from sfodkit.data import ImageRef
from sfodkit.data.cache import ImageCache
from sfodkit.engine.optimiser import Preconditioner
from sfodkit.engine.trainer import TrainConfig
from sfodkit.inputs import Batch
from sfodkit.methods.auto.losses import ReplayLoss, compute_log_odds
from sfodkit.runtime import distributed
from sfodkit.selection.retention import concatenate_scores

TOP_K = 50
PRECONDITIONER_RANK = 32
SAMPLES_PER_FEATURE_MAP = 2000
SENSITIVITY_IMAGE_COUNT, SENSITIVITY_ZOOM = 8, 0.6
AUXILIARY_LR_SCALE = 0.125  # for mask and keypoint layers, on which no score depends


def limit_step_sizes(
    config: TrainConfig,
    source: Adapter,
    images: Sequence[ImageRef],
    store: ImageCache,
    softness: float,
    lr: float,
    max_logit_change: float,
) -> TrainConfig:
    """Return `config` with preconditioners and learning rate scales measured on the first readable `images`."""

    def measure_layers() -> dict[str, Any]:
        decoded_images = islice(store.iter_readable(images), SENSITIVITY_IMAGE_COUNT)
        batches = [source.preprocess([decoded.pixels], SENSITIVITY_ZOOM) for decoded in decoded_images]
        replay_chunks = [term.images.split(8) for term in config.terms.values() if isinstance(term, ReplayLoss)]
        replay_batches = [Batch.from_uint8(chunk).to(source.device) for chunk in flatten(replay_chunks)]
        preconditioners = compute_preconditioners(source, [*batches, *replay_batches], softness)
        lr_scales = compute_lr_scales(source, batches, preconditioners, lr, max_logit_change)
        lr_scales |= {name: AUXILIARY_LR_SCALE for name in lr_scales if name.startswith(source.facts.layers.side)}
        return {"preconditioners": preconditioners, "lr_scales": lr_scales}

    return replace(config, **distributed.run_on_main_process(measure_layers))


@torch.no_grad()
def compute_preconditioners(adapter: Adapter, batches: Sequence[Batch], softness: float) -> dict[str, Preconditioner]:
    """Return, by convolution weight, a preconditioner that attenuates the principal directions of the layer's input.

    An update along those directions, above all along the input mean, shifts all outputs together and learns little.
    """
    moments: dict[str, Tensor] = defaultdict(lambda: torch.zeros((), device=adapter.device))

    def accumulate_moment(name: str, _layer: nn.Module, inputs: tuple[Tensor]) -> None:
        samples = inputs[0].movedim(1, -1).flatten(0, -2)
        samples = samples[:: len(samples) // SAMPLES_PER_FEATURE_MAP | 1]  # an odd stride covers all columns
        moments[f"{name}.weight"] = moments[f"{name}.weight"] + samples.T @ samples / len(samples)

    with ExitStack() as stack:
        for name, layer in adapter.named_modules():
            if isinstance(layer, nn.Conv2d) and layer.groups == 1 and layer.weight.requires_grad:
                stack.enter_context(layer.register_forward_pre_hook(partial(accumulate_moment, name)))
        for batch in batches:
            adapter.candidates(batch)
    preconditioners = {}
    for name, moment in moments.items():
        eigenvalues, eigenvectors = torch.linalg.eigh(moment.cpu().double())
        knee = softness * eigenvalues.mean() + 1e-12
        attenuations = 1 - (knee / (eigenvalues.clamp(min=0) + knee)).sqrt()
        principal = slice(-PRECONDITIONER_RANK, None)
        preconditioners[name] = Preconditioner(eigenvectors[:, principal].float(), attenuations[principal].float())
    return preconditioners


@torch.enable_grad()
def compute_lr_scales(
    adapter: Adapter,
    batches: Sequence[Batch],
    preconditioners: Mapping[str, Preconditioner],
    lr: float,
    max_logit_change: float,
) -> dict[str, float]:
    """Return, by weight, the scale of `lr` at which a step changes the top logits by at most `max_logit_change`."""
    names, weights = zip(*((name, weight) for name, weight in adapter.named_parameters() if weight.requires_grad))
    sensitivities = torch.zeros(len(weights))
    for batch in batches:
        (candidates,) = adapter.candidates(batch)
        head_scores = (scores.flatten() for scores in concatenate_scores([candidates]).split(len(candidates.scores)))
        top_logits = torch.cat(
            [compute_log_odds(scores.topk(min(TOP_K, len(scores))).values) for scores in head_scores]
        )
        gradients = torch.autograd.grad(top_logits.sum() / TOP_K, weights, materialize_grads=True)
        updates = (
            preconditioners[name](gradient.cpu()) if name in preconditioners else gradient.cpu()
            for name, gradient in zip(names, gradients)
        )
        sensitivities += torch.stack([update.abs().sum() for update in updates]) / len(batches)
    scales = (max_logit_change / (lr * sensitivities)).clamp(max=1)
    # Rounding to half octaves keeps the number of parameter groups small.
    return dict(zip(names, (2 ** ((2 * scales.log2()).round() / 2)).tolist()))
