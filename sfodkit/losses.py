"""PAERL and CLEAN, the two losses of FOCUS-SFOD, as functions of tensors that work in any training loop.

The defaults are the paper's best hyperparameters. All losses are computed in fp32.
"""

import math
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

EPSILON = 1e-6
binary_cross_entropy = partial(functional.binary_cross_entropy_with_logits, reduction="none")


def compute_peak_adjusted_loss(
    logits: Tensor, labels: Tensor, m: float = 1e4, alpha: float = 0.5, beta: float = 0.1
) -> Tensor:
    """Return the per-row term of Eq. 3-4, alpha * -log p' + beta * (1 - p), for `logits` [N, C] and `labels` [N]."""
    log_p = logits.float().log_softmax(1).gather(1, labels[:, None])[:, 0]
    p = log_p.exp()
    # Two closed forms of -log p', since p / (1 + m) underflows and (p + m) / (1 + m) rounds to 1.
    on_agreement = torch.log1p((1 - p) / (p + m))
    on_disagreement = math.log1p(m) - log_p
    return alpha * torch.where(logits.argmax(1) == labels, on_agreement, on_disagreement) + beta * (1 - p)


def compute_class_balance_loss(log_probabilities: Tensor) -> Tensor:
    """Return the KL term of Eq. 4: the divergence of the pooled foreground `log_probabilities` [N, K] from uniform."""
    row_count, class_count = log_probabilities.shape
    if row_count == 0:
        return log_probabilities.sum()
    log_distribution = log_probabilities.logsumexp(0).log_softmax(0)
    return math.log(class_count) + (log_distribution.exp() * log_distribution).sum()


def paerl_loss(
    logits: Tensor,
    labels: Tensor,
    *,
    scale: Tensor | float | None = None,
    w_fg: float = 2.0,
    w_bg: float = 1.0,
    m: float = 1e4,
    alpha: float = 0.5,
    beta: float = 0.1,
    gamma: float = 0.01,
) -> Tensor:
    """Return PAERL (Eq. 3-4) for a softmax head.

    Args:
        logits: [N, K + 1], the background last.
        labels: [N], K for the background.
        scale: Multiplies the sum over rows. 1 gives the paper's sum; the default, 1 / N, gives the mean, which
            has the same order of magnitude as a detector's other losses.
    """
    background_label = logits.shape[1] - 1
    weights = torch.where(labels == background_label, w_bg, w_fg)
    total = (weights * compute_peak_adjusted_loss(logits, labels, m, alpha, beta)).sum()
    balance_loss = compute_class_balance_loss(logits.float().log_softmax(1)[:, :background_label])
    return total * (1 / max(len(labels), 1) if scale is None else scale) + gamma * balance_loss


def sigmoid_paerl_loss(
    logits: Tensor,
    labels: Tensor,
    quality: Tensor,
    *,
    binary_loss: Callable[[Tensor, Tensor], Tensor] = binary_cross_entropy,
    scale: Tensor | float | None = None,
    w_fg: float = 2.0,
    m: float = 1e4,
    alpha: float = 0.5,
    beta: float = 0.1,
    gamma: float = 0.01,
) -> Tensor:
    """Return PAERL for a head of K sigmoids, which the paper does not define.

    Objectness is trained by `binary_loss` on the log-sum-exp of `logits`, and only classification by PAERL. With an
    added background logit and PAERL for both, scores have no gradient once the top class matches the label, and they
    drift upwards until false positives pass the threshold.

    Args:
        logits: [N, K].
        labels: [N], K for the background.
        quality: [N] target scores, 0 on the background.
        binary_loss: The head's loss per (logit, target score).
        scale: Multiplies the sum over rows. The default is 1 over the sum of `quality`, at most 1.
    """
    logits = logits.float()
    (indices,) = (labels < logits.shape[1]).nonzero(as_tuple=True)  # each boolean index would synchronise a GPU
    foreground_logits = logits[indices]
    objectness = binary_loss(logits.logsumexp(1), quality).sum()
    classification = (
        quality[indices] * compute_peak_adjusted_loss(foreground_logits, labels[indices], m, alpha, beta)
    ).sum()
    balance = compute_class_balance_loss(foreground_logits.log_softmax(1))
    return (objectness + w_fg * classification) * (
        1 / quality.sum().clamp(min=1) if scale is None else scale
    ) + gamma * balance


def activation_map(features: Tensor, size: tuple[int, int] | None = None, valid: Tensor | None = None) -> Tensor:
    """Return the channel mean of `features` [B, C, H, W], as [B, *size] in 0..1.

    The paper specifies the range but not the normalisation. Channels are rectified, so that signed ones do not cancel,
    and each image is min-max scaled over its `valid` [B, *size] pixels. Other pixels are 0.
    """
    mean = features.relu().mean(1, keepdim=True, dtype=torch.float32)
    mean = (mean if size is None else functional.interpolate(mean, size, mode="bilinear"))[:, 0]
    padding = torch.zeros_like(mean, dtype=torch.bool) if valid is None else ~valid
    maximum = mean.masked_fill(padding, 0).amax((1, 2), keepdim=True)
    minimum = torch.where(padding, maximum, mean).amin((1, 2), keepdim=True)
    return ((mean - minimum) / (maximum - minimum + EPSILON)).masked_fill(padding, 0)


def clean_loss(
    activation: Tensor, prior: Tensor, valid: Tensor | None = None, *, l1_weight: float = 2.0, dice_weight: float = 4.0
) -> Tensor:
    """Return CLEAN (Eq. 5), averaged over images. `activation` (see `activation_map`), `prior`, `valid`: [B, H, W]."""
    mask = torch.ones_like(activation) if valid is None else valid
    activation, prior = activation.float() * mask, prior.float() * mask
    l1 = (activation - prior).abs().sum((1, 2)) / mask.sum((1, 2)).clamp(min=1)
    dice = 1 - 2 * (activation * prior).sum((1, 2)) / ((activation + prior).sum((1, 2)) + EPSILON)
    return (l1_weight * l1 + dice_weight * dice).mean()
