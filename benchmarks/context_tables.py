"""The context-bias paper's Tables 3 to 9, from the probes of each study's source model."""

from collections.abc import Mapping
from typing import Any

Row = dict[str, Any]


def build_context_tables(cells: Mapping[str, Mapping[str, Any]]) -> list[list[Row]]:
    """Return the non-empty tables of domains (3, 4, 5 and 7), hit ratios (6) and cases (8 and 9) from `cells`."""
    domains: list[Row] = []
    hit_ratios: list[Row] = []
    cases: list[Row] = []
    for study, cell in cells.items():
        for recipe, probe_results in cell.get("context", {}).items():
            pair = {"study": study, "pair": recipe.removeprefix("context-")}
            cases += [pair | row for row in probe_results["association"].get("paper_cases", ())]
            for domain, run in probe_results["domains"].items():
                domain_columns = pair | {"domain": domain}
                domains.append(domain_columns | _summarize_domain(run))
                for row in run["paper"]["hit_ratios"]:
                    hit_ratios.append(domain_columns | row | {key: f"{row[key]:.2f}" for key in ("fg_mean", "bg_mean")})
    return [table for table in (domains, hit_ratios, cases) if table]


def _summarize_domain(run: Mapping[str, Any]) -> Row:
    swap, paper = run["swap"], run["paper"]
    return {
        "mAP50": f"{100 * run['map50']:.1f}",
        "swapped": f"{100 * swap['map50']:.1f} ± {100 * swap['deviation']:.1f}" if "map50" in swap else None,
        "pairs": f"{paper['reported_pairs']}/{paper['possible_pairs']}",
        **{f"B{row['bin']}": f"{row['drop_rate']:.2f}" for row in run["cam"].get("bins", [])[::2]},
    }
