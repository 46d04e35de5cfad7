"""Conversion between the score scales of different classification heads."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
import torch
from torch import Tensor

# "focal" is a sigmoid trained with a focal loss. DETR's "weighted-softmax" gives the background a tenth of the weight.
# FCOS's "centred-focal" is the geometric mean of a focal score and a centre-ness. RT-DETR's "varifocal" loss
# barely penalises low scores on the background.
type ScoreKind = Literal["softmax", "weighted-softmax", "sigmoid", "focal", "centred-focal", "varifocal"]
VERY_LOW_CONFIDENCE, LOW_CONFIDENCE, HIGH_CONFIDENCE = 0.06, 0.2, 0.5  # on the common (sigmoid) scale
COMMON_KNOTS = 0, VERY_LOW_CONFIDENCE, LOW_CONFIDENCE, HIGH_CONFIDENCE, 1


@dataclass(frozen=True)
class ScoreScale:
    """The scores at which a kind of head reaches fixed precisions. Methods take a scalar, [N] or [N, K] scores."""

    very_low_confidence: float  # the score at which precision is about 0.06
    low_confidence: float  # the score at which precision is about 0.2
    high_confidence: float  # the score at which precision is about 0.5
    default_threshold: float  # the mean teacher's pseudo-label threshold
    published_threshold: float | None  # replaces a threshold that a paper tuned on a softmax head
    background_weight: float = 1.0  # in the class loss
    power: float = 1.0  # `score ** power` is proportional to the classification head's score

    def to_common(self, scores: Tensor) -> Tensor:
        """Map `scores` to the common scale, which is that of a sigmoid head."""
        if self.background_weight != 1:
            return _reweight_background(scores, 1 / self.background_weight)
        return scores.new_tensor(np.interp(scores.cpu().numpy() ** self.power, self._knots, COMMON_KNOTS))

    def from_common[Scores: (float, Tensor)](self, scores: Scores) -> Scores:
        """Map `scores` from the common scale to this one: the inverse of `to_common`."""
        if not isinstance(scores, Tensor):
            return float(self.from_common(torch.tensor(scores, dtype=torch.float64)))
        if self.background_weight != 1:
            return _reweight_background(scores, self.background_weight)
        return scores.new_tensor(np.interp(scores.numpy(), COMMON_KNOTS, self._knots) ** (1 / self.power))

    @property
    def _knots(self) -> tuple[float, ...]:
        return tuple(
            knot**self.power for knot in (0, self.very_low_confidence, self.low_confidence, self.high_confidence, 1)
        )


def _reweight_background(scores: Tensor, weight: float) -> Tensor:
    """Return `scores` renormalised after the background probability is multiplied by `weight`."""
    foreground = scores.sum(1, keepdim=True) if scores.ndim == 2 else scores
    return scores / (foreground + weight * (1 - foreground).clamp(min=0))


# A softmax head scores most detections near 1. A focal loss compresses the range of scores.
SCORE_SCALES: dict[ScoreKind, ScoreScale] = {
    "sigmoid": ScoreScale(VERY_LOW_CONFIDENCE, LOW_CONFIDENCE, HIGH_CONFIDENCE, 0.3, published_threshold=0.4),
    "focal": ScoreScale(0.15, 0.25, 0.38, 0.3, published_threshold=0.4),
    "centred-focal": ScoreScale(0.36, 0.47, 0.57, 0.5, published_threshold=0.6, power=2),
    "varifocal": ScoreScale(0.29, 0.41, 0.53, 0.45, published_threshold=0.5),
    "softmax": ScoreScale(0.135, 0.45, 0.66, 0.6, published_threshold=None),
    "weighted-softmax": ScoreScale(0.39, 0.71, 0.91, 0.85, published_threshold=None, background_weight=0.1),
}
