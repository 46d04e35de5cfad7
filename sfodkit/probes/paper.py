"""The context-bias paper's statistics, from the same records. They have no control and no p-value correction."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import product
from typing import Any

import numpy as np

from sfodkit.probes import association, cam, statistics
from sfodkit.probes.association import Pair
from sfodkit.probes.causal import discover_causal_graph
from sfodkit.probes.drops import DropOutcome
from sfodkit.probes.records import Records, Row

MIN_DROP_RATE = 0.08
SEED_COUNT = 6  # random balanced samples of associated and other objects
SCALES = {"multiscale": 1.0, "rbf": 20.0}  # these reproduce the standard absolute bandwidths


def summarise_records(records: Records, layers: Sequence[str]) -> dict[str, Any]:
    """Return the paper's Tables 5 and 6 and Figure 6."""
    pairs = list(run_pair_tests(records))
    return {
        "reported_pairs": sum(pair["reported"] for pair in pairs),
        "possible_pairs": len(records.match.names) * len(records.dataset.background_names),
        "pairs": sorted(pairs, key=lambda pair: (not pair["reported"], -pair["drop_rate"])),
        "hit_ratios": cam.summarise_hit_ratios(records, "cam_whole_ratios", layers),
        **discover_causal_graph(records),
    }


def run_pair_tests(records: Records) -> Iterator[Row]:
    """Yield, for each class and background, Wilcoxon's test on the true positives dropped per image."""
    for label, background in enumerate(records.dataset.background_names):
        table = records.read_table("label", f"zeroed_{label}")
        for index in np.unique(table.get("label", [])):
            rows = table["label"] == index
            dropped = table[f"zeroed_{label}"][rows] != DropOutcome.KEPT
            drop_counts = statistics.sum_by_image(dropped, table["image"][rows])
            p = statistics.compute_wilcoxon_p(drop_counts, "two-sided")
            drop_rate, significant = float(dropped.mean()), p < statistics.ALPHA
            subject = {"class": records.match.names[index], "background": background, "objects": len(dropped)}
            flags = {"significant": significant, "reported": significant and drop_rate >= MIN_DROP_RATE}
            yield subject | {"drop_rate": drop_rate, "p": p} | flags


def compare_domains(domains: Mapping[str, Records], layers: Sequence[str]) -> dict[str, Any]:
    """Return Tables 8 and 9, for the pairs that Table 5 reports in both domains. A replicate is a seed and layer."""
    source, target = (association.read_pairs(records, len(layers)) for records in domains.values())
    source_keys, target_keys = (
        {(pair["class"], pair["background"]) for pair in run_pair_tests(records) if pair["reported"]}
        for records in domains.values()
    )
    rows = []
    for key, (kernel, scale) in product(sorted(source_keys & target_keys), SCALES.items()):
        pairs = source.get(key), target.get(key)
        valid_pairs = [pair for pair in pairs if pair and pair.group_size >= association.MIN_GROUP_SIZE]
        replicates = product(range(len(layers)), range(SEED_COUNT)) if len(valid_pairs) == 2 else ()
        values = [_compute_replicate(valid_pairs, layer, kernel, scale, seed) for layer, seed in replicates]
        for index, comparison in enumerate(association.COMPARISONS):
            row = {"comparison": comparison, "kernel": kernel, "class": key[0], "background": key[1]}
            row |= association.compare_replicates([replicate[index] for replicate in values])
            rows.append(row if (p := row["p"]) is None else row | {"case": association.classify_case(row, float(p))})
    return {"paper_comparisons": rows, "paper_cases": association.count_cases(rows)}


def _compute_replicate(
    pairs: Sequence[Pair], layer: int, kernel: str, scale: float, seed: int
) -> tuple[Sequence[Any], ...]:
    gradients = [
        association.compute_gradient_from_distances(
            pair, [association.compute_distances(pair, layer, kernel, scale, seed)]
        )
        for pair in pairs
    ]
    return gradients, association.compute_layer_sums(pairs[0], pairs[1], layer, kernel, scale, seed)
