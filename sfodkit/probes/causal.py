"""Causal discovery on the records of the CAM intervention, with causal-learn's PC algorithm."""

from collections.abc import Mapping
from importlib.util import find_spec
from itertools import combinations
from typing import Any

import numpy as np
from scipy.stats import rankdata

from sfodkit.probes import statistics
from sfodkit.probes.records import Array, Records, Row, find_cam_rows

MIN_OBJECTS = 30
SIZE, OUTCOME = "F (size of the object)", "Y (detected)"
TIERS = {SIZE: 0, OUTCOME: 2}  # no edge points to a lower tier; all other variables have tier 1


def discover_causal_graph(records: Records) -> dict[str, Any]:
    """Return the graph's edges. Each object contributes one random bin, since its ten bins are correlated."""
    table = records.read_table("cam_hit", "cam_dropped", "cam_kept_share", "cam_ratios")
    if (count := len(table.get("image", ()))) < MIN_OBJECTS:
        return {
            "causal_graph": [],
            "no_graph": f"only {count} objects have a CAM, and at least {MIN_OBJECTS} are required",
        }
    if not find_spec("causallearn"):
        return {"causal_graph": [], "no_graph": "it needs the package causal-learn, which the extra 'causal' installs"}
    all_hits = records.read_table("area")
    sampled_bins = np.arange(count), np.random.default_rng(0).integers(table["cam_dropped"].shape[1], size=count)
    variables = {
        SIZE: all_hits["area"][find_cam_rows(all_hits, table)],
        "A (background that its CAM marks)": table["cam_ratios"][:, -1, 1],
        "B (background that is kept)": table["cam_kept_share"][sampled_bins],
        OUTCOME: ~table["cam_dropped"][sampled_bins],
    }
    return {"causal_graph": find_edges(variables)}


def find_edges(variables: Mapping[str, Array]) -> list[Row]:
    """Return the edges that the PC algorithm finds among `variables`, with Fisher's z-test on ranks."""
    from causallearn.search.ConstraintBased.PC import pc

    names = [name for name, values in variables.items() if len(np.unique(values)) > 1]
    if len(names) < 2:
        return []
    ranks = np.column_stack([rankdata(variables[name]) for name in names])
    endpoints, edges = pc(ranks, statistics.ALPHA, "fisherz", show_progress=False).G.graph, []
    for first, second in combinations(range(len(names)), 2):
        if endpoints[first, second]:  # 1 is an arrowhead at the row's variable, and -1 a tail
            tier_difference = TIERS.get(names[second], 1) - TIERS.get(names[first], 1)
            direction = tier_difference or endpoints[second, first] - endpoints[first, second]
            cause, effect = (second, first) if direction < 0 else (first, second)
            edges.append({"from": names[cause], "to": names[effect], "directed": bool(direction)})
    return edges
