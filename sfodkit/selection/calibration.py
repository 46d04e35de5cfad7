"""Score recalibration: training on rescaled targets would change the precision at the user's threshold."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from scipy.special import logit

from sfodkit.adapter import Adapter
from sfodkit.metrics.thresholds import DEFAULT_CONF
from sfodkit.selection.agreement import Reference
from sfodkit.structures import Boxes

THRESHOLDS = np.linspace(0.05, 0.8, 76)
MIN_BOXES = 10  # for a meaningful precision
MIN_LOGIT_SHIFT = 0.15


@dataclass(frozen=True)
class Drift:
    """Precisions at the default threshold, estimated against the reference. results.json stores the field names."""

    source: float
    adapted: float
    recalibrated: float
    shift: float  # of the logits


def measure_drift(reference: Reference, source: Sequence[Boxes], adapted: Sequence[Boxes]) -> Drift | None:
    """Find the logit shift that gives the detections `adapted` the precision of `source` at the default threshold."""
    default_index = int(np.abs(THRESHOLDS - DEFAULT_CONF).argmin())
    precisions = reference.compute_precisions(adapted, THRESHOLDS, MIN_BOXES)
    source_precision = reference.compute_precisions(source, THRESHOLDS, MIN_BOXES)[default_index]
    if np.isnan([precisions[default_index], source_precision]).any():
        return None
    matched_index = int(np.nanargmin(np.abs(precisions - source_precision)))
    if abs(shift := float(logit(DEFAULT_CONF) - logit(THRESHOLDS[matched_index]))) < MIN_LOGIT_SHIFT:
        matched_index, shift = default_index, 0.0
    return Drift(float(source_precision), float(precisions[default_index]), float(precisions[matched_index]), shift)


@torch.no_grad()
def shift_class_biases(adapter: Adapter, labels: Sequence[int], shift: float) -> Adapter:
    """Return a copy of `adapter` with `shift` added to the logits of `labels`. Rankings within a class are kept."""
    copy = adapter.copy()
    for biases in copy.class_biases():
        biases[..., list(labels)] += shift
    return copy
