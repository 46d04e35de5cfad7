"""Confidence intervals and tests. The objects of one image are correlated, so the image is the sampling unit."""

from collections.abc import Callable, Sequence

import numpy as np
from scipy import stats

from sfodkit.metrics.bootstrap import resample
from sfodkit.probes.records import Array

ALPHA = 0.05
RESAMPLE_COUNT = 1000
MIN_OBJECTS, MIN_IMAGES = 10, 5
NOT_MEASURABLE = "not measurable"


def is_measurable(image_indices: Array) -> bool:
    """Return whether there are enough objects and images for a test. `image_indices` has each object's image index."""
    return len(image_indices) >= MIN_OBJECTS and len(np.unique(image_indices)) >= MIN_IMAGES


def sum_by_image(values: Array, image_indices: Array) -> Array:
    """Return the sums of `values` [N, ...] over the rows of each image."""
    unique_indices, inverse = np.unique(image_indices, return_inverse=True)
    sums = np.zeros((len(unique_indices), *values.shape[1:]))
    np.add.at(sums, inverse, values)
    return sums


def compute_bootstrap_interval(
    per_image: Array, statistic: Callable[[Array], float]
) -> tuple[float | None, float | None]:
    """Return the 95% percentile-bootstrap interval of `statistic`, a function of the sum of `per_image`."""
    if len(per_image) < MIN_IMAGES:
        return None, None
    distribution = resample(
        lambda repeats: statistic(np.tensordot(repeats, per_image, 1)), len(per_image), RESAMPLE_COUNT
    )
    low, high = np.quantile(distribution, [ALPHA / 2, 1 - ALPHA / 2])
    return float(low), float(high)


def compute_mean_with_interval(name: str, values: Array, image_indices: Array) -> dict[str, float | None]:
    sums = sum_by_image(np.column_stack([values, np.ones(len(values))]), image_indices)
    low, high = compute_bootstrap_interval(sums, lambda total: total[0] / total[1])
    return {name: float(values.mean()), f"{name}_low": low, f"{name}_high": high}


def compute_wilcoxon_p(differences: Array, alternative: str = "greater") -> float:
    """Return the p-value of Wilcoxon's signed-rank test on `differences`, by default one-sided for a shift above 0."""
    nonzero = differences[differences != 0]
    return float(stats.wilcoxon(nonzero, alternative=alternative).pvalue) if len(nonzero) > 1 else 1.0


def run_paired_test(first: Sequence[float], second: Sequence[float]) -> dict[str, float | str | None]:
    """Run a two-sided paired t-test, or Wilcoxon's test if Shapiro-Wilk rejects normal differences."""
    differences = np.subtract(first, second)
    if np.ptp(differences) == 0:  # both tests are undefined at zero variance
        return {"shapiro_p": None, "test": "none", "p": 1.0}
    shapiro_p = float(stats.shapiro(differences).pvalue)
    test, result = (
        ("t", stats.ttest_rel(first, second)) if shapiro_p > ALPHA else ("wilcoxon", stats.wilcoxon(differences))
    )
    return {"shapiro_p": shapiro_p, "test": test, "p": float(result.pvalue)}


def compute_paired_interval(first: Sequence[float], second: Sequence[float]) -> tuple[float, float]:
    """Return the 95% t interval of the mean of `first` minus `second`."""
    differences = np.subtract(first, second)
    half_width = stats.t.ppf(1 - ALPHA / 2, len(differences) - 1) * stats.sem(differences)
    return float(differences.mean() - half_width), float(differences.mean() + half_width)


def adjust_holm(p_values: Sequence[float]) -> list[float]:
    """Return `p_values` with Holm's correction, which controls the family-wise error rate."""
    order = np.argsort(p_values)
    adjusted = np.empty(len(order))
    adjusted[order] = np.maximum.accumulate(np.sort(p_values) * np.arange(len(order), 0, -1))
    return adjusted.clip(max=1).tolist()
