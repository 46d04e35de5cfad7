"""Bootstrap resampling over images. The objects of one image are correlated, so the image is the sampling unit."""

import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray


def resample(statistic: Callable[[NDArray[Any]], Any], image_count: int, resample_count: int) -> NDArray[np.float64]:
    """Return `statistic` of each resample, as rows. It receives the number of times that each image was drawn."""
    from scipy import stats  # a top-level import would slow a short `predict` by 10%

    if image_count < 2:  # scipy rejects such a sample, and every resample would equal it
        return np.array([statistic(np.ones(image_count))])
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # they concern scipy's unused interval
        result = stats.bootstrap(
            (np.arange(image_count),),
            lambda indices: statistic(np.bincount(indices, minlength=image_count)),
            n_resamples=resample_count,
            vectorized=False,
            method="percentile",
            rng=0,
        )
    return result.bootstrap_distribution.T
