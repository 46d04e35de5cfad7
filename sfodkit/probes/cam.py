"""CAM intervention: zero all cells but an object's and those of the background where its CAM reaches a threshold."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from sfodkit.probes import maps, statistics
from sfodkit.probes.drops import DropOutcome
from sfodkit.probes.image import ProbedImage
from sfodkit.probes.records import Array, Record, Records, Row, find_cam_rows

THRESHOLDS = (0.9, 0.8, 0.7, 0.6, 0.5, 0.4, 0.3, 0.2, 0.1, 1e-9)  # bins 1 to 10
CONTEXT_THRESHOLD = 0.5  # for hit ratios and for the features of the association probe
RATIO_THRESHOLDS = {"ratios": CONTEXT_THRESHOLD, "whole_ratios": THRESHOLDS[-1]}  # the paper uses the second
SIZE_STRATA = 3


def measure_image(probed: ProbedImage, conf: float, limit: int, seed: Sequence[int]) -> Record:
    """Measure at most `limit` true positives whose score is at least `conf`."""
    selected = (probed.detections.scores[probed.hits.detections] >= conf).nonzero()[:limit, 0]
    if not len(selected):
        return {}
    cams = maps.compute_smooth_grad_cams(probed, probed.hits.detections[selected], maps.sample_noise(probed, seed))
    rows = [_measure_object(probed, hit_index, object_cams) for hit_index, object_cams in zip(selected.tolist(), cams)]
    return {f"cam_{key}": np.stack([row[key] for row in rows]) for key in rows[0]}


def _measure_object(probed: ProbedImage, hit_index: int, cams: dict[str, Tensor]) -> dict[str, Any]:
    mask = probed.build_mask([probed.objects[probed.hits.objects[hit_index]]])
    removable = (probed.compute_coverage(mask) == 0) & (probed.compute_coverage(probed.valid) > 0.5)
    deepest_cam = functional.interpolate([*cams.values()][-1][None, None], removable.shape, mode="bilinear")[0, 0]
    zeroed = [removable & (deepest_cam < threshold) for threshold in THRESHOLDS]
    row = {
        "hit": hit_index,
        "dropped": [
            bool(probed.classify_outcomes(candidates)[0][hit_index] != DropOutcome.KEPT)
            for candidates in probed.forward_zeroed(zeroed)
        ],
        "kept_share": [1 - float(zeroed_cells.sum() / removable.sum().clamp(min=1)) for zeroed_cells in zeroed],
    }
    ratios: dict[str, list[list[float]]] = {key: [] for key in RATIO_THRESHOLDS}
    for stage, (layer, cam) in enumerate(cams.items()):
        inside = probed.compute_coverage(mask, layer)
        outside = (probed.compute_coverage(probed.valid, layer) - inside).clamp(min=0)
        for key, threshold in RATIO_THRESHOLDS.items():
            areas = torch.stack([inside, outside])[:, cam >= threshold].sum(1)
            ratios[key].append((areas / inside.sum().clamp(min=1e-6)).tolist())
        context = (cam >= CONTEXT_THRESHOLD) * outside
        row[f"features_{stage}"] = pool_features(probed.feature_maps[layer][0], inside, context).cpu().numpy()
    return row | ratios


def pool_features(activation: Tensor, inside: Tensor, context: Tensor) -> Tensor:
    """Return the mean unit feature vectors of the object and its context as [2, C], NaN for an empty region."""
    weights = torch.stack([inside, context]).flatten(1)
    return weights @ functional.normalize(activation.flatten(1), dim=0).T / weights.sum(1, keepdim=True)


def summarise_records(records: Records, layers: Sequence[str]) -> dict[str, Any]:
    table = records.read_table("cam_hit", "cam_dropped", "cam_kept_share", "cam_ratios")
    if not table or not statistics.is_measurable(table["image"]):
        count = len(table.get("image", ()))
        return {"skipped": f"{statistics.NOT_MEASURABLE}: only {count} true positives reach the score --cam-conf"}
    images, dropped = table["image"], table["cam_dropped"]
    bins = [
        {"bin": index + 1, "threshold": threshold, "background_kept": float(table["cam_kept_share"][:, index].mean())}
        | statistics.compute_mean_with_interval("drop_rate", dropped[:, index], images)
        for index, threshold in enumerate(THRESHOLDS)
    ]
    counts = {"objects": len(images), "images": len(np.unique(images))}
    return (
        counts
        | _estimate_effect(records, table)
        | {"bins": bins, "hit_ratios": summarise_hit_ratios(records, "cam_ratios", layers)}
    )


def summarise_hit_ratios(records: Records, key: str, layers: Sequence[str]) -> list[Row]:
    """Return the mean hit ratios under `key` by layer and group. Associated objects drop in the first bin."""
    if not (table := records.read_table("cam_dropped", key)):
        return []
    groups = {"associated": table["cam_dropped"][:, 0], "not associated": ~table["cam_dropped"][:, 0]}
    return [
        {"layer": layer, "group": group, "objects": int(rows.sum())}
        | dict(zip(("fg_mean", "bg_mean"), table[key][rows, stage].mean(0).tolist()))
        for stage, layer in enumerate(layers)
        for group, rows in groups.items()
        if rows.any()
    ]


def _estimate_effect(records: Records, table: Record) -> Row:
    """Return the difference in detection rate between the last bin and the first, backdoor-adjusted."""
    all_hits = records.read_table("label", "area")
    edges = np.quantile(all_hits["area"], np.linspace(0, 1, SIZE_STRATA + 1)[1:-1])
    strata = all_hits["label"] * SIZE_STRATA + np.digitize(all_hits["area"], edges)
    cam_strata = strata[find_cam_rows(all_hits, table)]
    effects = table["cam_dropped"][:, 0].astype(int) - table["cam_dropped"][:, -1]
    return compute_backdoor_effect(effects, cam_strata, table["image"], np.bincount(strata) / len(strata))


def compute_backdoor_effect(effects: Array, strata: Array, images: Array, population: Array) -> Row:
    """Return the sum over `strata` F (class and size) of P(F) * E[`effects` | F], where P(F) is `population`.

    Objects with a CAM are the high-confidence ones and mostly large, so their unweighted mean would be biased.
    """
    one_hot_strata = np.eye(len(population))[strata]
    sums = statistics.sum_by_image(np.stack([one_hot_strata * effects[:, None], one_hot_strata], axis=1), images)

    def compute_adjusted_effect(total: Array) -> float:
        is_observed = total[1] > 0
        return float(np.average(total[0, is_observed] / total[1, is_observed], weights=population[is_observed]))

    low, high = statistics.compute_bootstrap_interval(sums, compute_adjusted_effect)
    coverage = float(population[np.unique(strata)].sum())
    return {
        "effect": compute_adjusted_effect(sums.sum(0)),
        "effect_low": low,
        "effect_high": high,
        "strata_coverage": coverage,
    }
