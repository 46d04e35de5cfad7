"""The CSV tables of a probe."""

from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from sfodkit.runtime.files import write_csv


def write_tables(output_directory: Path, results: Mapping[str, Any]) -> None:
    """Write each list of rows in `results` to tables/PROBE_TABLE.csv, with model and domain columns first."""
    tables: dict[str, list[Any]] = defaultdict(list)
    for model, entry in results["models"].items():
        parts = [({"model": model}, "association", entry["association"])]
        for domain, run in entry["domains"].items():
            key_columns = {"model": model, "domain": domain}
            parts += [(key_columns, probe, summary) for probe, summary in run.items() if isinstance(summary, dict)]
        for key_columns, probe, summary in parts:
            for name, rows in summary.items():
                if isinstance(rows, list):
                    tables[f"{probe}_{name}"] += [key_columns | row for row in rows]
    for name, rows in (tables | {"overview": results["overview"]}).items():
        if rows:
            write_csv(output_directory / "tables" / f"{name}.csv", rows)
