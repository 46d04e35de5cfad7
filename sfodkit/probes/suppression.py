"""Suppression: one background class at a time is zeroed in the shallow layer, or blacked out in the image."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from sfodkit.probes import statistics
from sfodkit.probes.drops import DropOutcome
from sfodkit.probes.image import ProbedImage
from sfodkit.probes.records import Record, Records, Row

CONTROL_PATCHES = 12  # along the longer side
MAX_INFORMATION_LOSS = 2.0  # the value of an undetected object
AREA_BINS = 5


def get_class_cells(probed: ProbedImage) -> dict[int, Tensor]:
    """Return, for each background class, the mask of the shallow layer's cells that it covers by over half."""
    labels = [label for label in probed.backgrounds.unique().tolist() if label >= 0]
    cells = {label: probed.compute_coverage(probed.backgrounds == label) > 0.5 for label in labels}
    return {label: mask for label, mask in cells.items() if mask.any()}


def sample_control_cells(cells: Tensor, background: Tensor, rng: np.random.Generator) -> Tensor:
    """Return an area-matched control for `cells`: random patches of the other `background`, then of `cells`."""
    grid = [max(round(CONTROL_PATCHES * length / max(cells.shape)), 2) for length in cells.shape]
    noise_field = functional.interpolate(torch.from_numpy(rng.random(grid))[None, None], cells.shape, mode="bilinear")
    priority = noise_field[0, 0].float().to(cells.device) + 2 * cells + 4 * (background & ~cells)
    control = torch.zeros_like(cells)
    control.view(-1)[priority.flatten().topk(int(cells.sum())).indices] = True
    return control


def measure_image(probed: ProbedImage, seed: Sequence[int]) -> Record:
    """Suppress each background class in the image. Feature suppression is skipped without true positives."""
    cells, record = get_class_cells(probed), {}
    if len(probed.hits):
        background = probed.compute_coverage(probed.valid & (probed.foreground == 0)) > 0.5
        controls = (
            sample_control_cells(mask, background, np.random.default_rng([*seed, label]))
            for label, mask in cells.items()
        )
        for label, candidates in zip(cells, probed.forward_zeroed(cells.values())):
            record[f"zeroed_{label}"], record[f"iou_{label}"] = (
                part.numpy() for part in probed.classify_outcomes(candidates)
            )
            record[f"share_{label}"] = np.full(
                len(probed.hits), float(cells[label].sum() / probed.compute_coverage(probed.valid).sum())
            )
        for label, candidates in zip(cells, probed.forward_zeroed(controls)):
            record[f"control_{label}"] = probed.classify_outcomes(candidates)[0].numpy()
    canvases = (probed.batch.pixels[0] * (probed.backgrounds != label) for label in cells)
    for label, candidates in zip(cells, probed.forward_canvases(canvases)):
        record[f"blacked_{label}"] = probed.classify_outcomes(candidates)[0].numpy()
        record[f"scored_{label}"] = probed.get_scoring_detections(candidates)
    return record


def summarise_records(records: Records) -> dict[str, Any]:
    pairs: list[Row] = []
    image_space, losses = [], []
    clean_map50, areas = records.compute_map50(), records.read_table("area")["area"]
    edges = np.quantile(areas, np.linspace(0, 1, AREA_BINS + 1)) if len(areas) else np.zeros(0)
    for label, background in enumerate(records.dataset.background_names):
        if image_count := sum(1 for _ in records.iter_records(f"blacked_{label}")):
            map50 = records.compute_map50(f"scored_{label}")
            image_space.append(
                {"background": background, "images": image_count, "map50": map50, "change": map50 - clean_map50}
            )
        kinds = ("zeroed", "control", "blacked", "iou", "share")
        if table := records.read_table("label", "area", "iou", *(f"{kind}_{label}" for kind in kinds)):
            table["clean_iou"] = table["iou"]
            table |= {kind: table[f"{kind}_{label}"] for kind in kinds}
            losses += [{"background": background} | row for row in _summarise_information_loss(table, edges)]
            for index in np.unique(table["label"]):
                rows = {key: values[table["label"] == index] for key, values in table.items()}
                pairs.append({"class": records.match.names[index], "background": background} | _summarise_pair(rows))
    tested = [pair for pair in pairs if pair["p"] is not None]
    for pair, adjusted in zip(tested, statistics.adjust_holm([pair["p"] for pair in tested])):
        pair["p_holm"] = adjusted
        pair["verdict"] = "significant" if adjusted < statistics.ALPHA else "not significant"
    pairs.sort(key=lambda pair: (pair["p"] is None, pair["verdict"] != "significant", -pair["excess"]))
    return {"pairs": pairs, "image_space": image_space, "information_loss": losses}


def _summarise_pair(rows: Record) -> Row:
    images = rows["image"]
    dropped, control = (rows[kind] != DropOutcome.KEPT for kind in ("zeroed", "control"))
    excess = dropped.astype(int) - control
    return {
        "objects": len(images),
        "images": len(np.unique(images)),
        "area_share": float(rows["share"].mean()),
        **statistics.compute_mean_with_interval("drop_rate", dropped, images),
        "control_rate": float(control.mean()),
        **statistics.compute_mean_with_interval("excess", excess, images),
        **{rule.name.lower(): int((rows["zeroed"] == rule).sum()) for rule in DropOutcome if rule != DropOutcome.KEPT},
        "image_space_drop_rate": float((rows["blacked"] != DropOutcome.KEPT).mean()),
        "p": statistics.compute_wilcoxon_p(statistics.sum_by_image(excess, images))
        if statistics.is_measurable(images)
        else None,
        "p_holm": None,
        "verdict": statistics.NOT_MEASURABLE,
    }


def compute_information_loss(iou: Any) -> Any:
    return -np.log10(np.maximum(iou, 10**-MAX_INFORMATION_LOSS))


def _summarise_information_loss(table: Record, edges: Any) -> list[Row]:
    bins = np.digitize(table["area"], edges[1:-1])
    return [
        {
            "box_area": float(np.median(table["area"][rows])),
            "objects": int(rows.sum()),
            "clean_loss": float(compute_information_loss(table["clean_iou"][rows]).mean()),
            **statistics.compute_mean_with_interval(
                "loss", compute_information_loss(table["iou"][rows]), table["image"][rows]
            ),
        }
        for rows in (bins == index for index in np.unique(bins))
    ]
