"""Maximum mean discrepancy between two sets of feature vectors."""

import numpy as np
from scipy.spatial.distance import cdist, pdist

from sfodkit.probes.records import Array

KERNELS = ("multiscale", "rbf")
MULTISCALE_WIDTHS = (0.2, 0.5, 0.9, 1.3)
RBF_VARIANCES = (0.5, 0.75, 1.0, 2.5)  # the standard 10, 15, 20 and 50, divided by 20 for the median heuristic


def compute_median_scale(points: Array) -> float:
    """Return the median squared distance of `points`. With absolute bandwidths, MMD reflects only sample sizes."""
    return float(np.median(pdist(points, "sqeuclidean"))) or 1.0


def compute_mmd(x: Array, y: Array, kernel: str = "multiscale", scale: float | None = None) -> float:
    """Return the biased squared MMD between `x` [N, C] and `y` [M, C], with squared distances divided by `scale`."""
    scale = scale or compute_median_scale(np.concatenate([x, y]))

    def compute_kernel_mean(a: Array, b: Array) -> float:
        distances = cdist(a, b, "sqeuclidean") / scale
        if kernel == "multiscale":
            return sum((width**2 / (width**2 + distances)).mean() for width in MULTISCALE_WIDTHS)
        return sum(np.exp(-distances / (2 * variance)).mean() for variance in RBF_VARIANCES)

    return float(compute_kernel_mean(x, x) + compute_kernel_mean(y, y) - 2 * compute_kernel_mean(x, y))
