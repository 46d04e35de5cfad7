"""The fraction of the channel-mean activation on the background, which CLEAN should lower."""

import numpy as np
from torch import Tensor

from sfodkit.losses import activation_map
from sfodkit.probes import statistics
from sfodkit.probes.image import ProbedImage
from sfodkit.probes.records import Record, Records, Row


def compute_channel_mean(probed: ProbedImage) -> Tensor:
    return activation_map(probed.feature_maps[probed.adapter.facts.layers.last], probed.batch.size, probed.valid[None])[
        0
    ]


def measure_image(probed: ProbedImage) -> Record:
    """Return the background's fractions of activation and of area, or {} without objects or activation."""
    heatmap, background = compute_channel_mean(probed), (1 - probed.foreground) * probed.valid
    if not probed.foreground.any() or not heatmap.any():
        return {}
    return {
        "activation_share": np.array([float((heatmap * background).sum() / heatmap.sum())]),
        "area_share": np.array([float(background.sum() / probed.valid.sum())]),
    }


def summarise_records(records: Records) -> Row:
    if not (table := records.read_table("activation_share", "area_share")):
        return {"skipped": f"{statistics.NOT_MEASURABLE}: the map is constant in every image that has objects"}
    return {
        "images": len(table["image"]),
        **statistics.compute_mean_with_interval("background_share", table["activation_share"], table["image"]),
        "background_area": float(table["area_share"].mean()),
    }


def compute_change(before: Records, after: Records) -> Row:
    """Return the mean change in the background's fraction of activation, paired by image."""
    before_table, after_table = before.read_table("activation_share"), after.read_table("activation_share")
    images, before_rows, after_rows = np.intersect1d(
        before_table.get("image", []), after_table.get("image", []), return_indices=True
    )
    if not len(images):
        return {}
    differences = after_table["activation_share"][after_rows] - before_table["activation_share"][before_rows]
    return {"images": len(images)} | statistics.compute_mean_with_interval(
        "background_share_change", differences, images
    )
