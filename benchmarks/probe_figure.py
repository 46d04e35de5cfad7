"""Draw the figure of docs/results.md from the run directories of two-domain probes."""

import json
from pathlib import Path

import click
import numpy as np
from matplotlib.figure import Figure

from sfodkit.report.findings import get_tested_pairs

BACKGROUNDS = ("road", "sidewalk", "building", "vegetation", "sky")
DOMAINS = {"source": "clear", "target": "fog"}


@click.command(help=__doc__)
@click.argument("run_directories", nargs=-1, type=click.Path(exists=True, path_type=Path))
@click.option("--out", default="docs/probes.png", show_default=True)
def main(run_directories: list[Path], out: str) -> None:
    models = [json.loads((directory / "results.json").read_text())["models"]["model"] for directory in run_directories]
    figure = Figure((5 * len(models), 3.2), layout="constrained")
    for axes, model in zip(figure.subplots(1, len(models), sharey=True, squeeze=False)[0], models):
        for offset, (domain, title) in zip((-0.2, 0.2), DOMAINS.items()):
            pairs_tested = get_tested_pairs(model["domains"][domain])
            if not (car_pairs := {pair["background"]: pair for pair in pairs_tested if pair["class"] == "car"}):
                continue
            positions, pairs = zip(
                *((index + offset, car_pairs[name]) for index, name in enumerate(BACKGROUNDS) if name in car_pairs)
            )
            drop_rates, low, high, control_rates = np.transpose(
                [
                    [pair[key] for key in ("drop_rate", "drop_rate_low", "drop_rate_high", "control_rate")]
                    for pair in pairs
                ]
            )
            axes.bar(positions, drop_rates, 0.38, alpha=0.6, label=title)
            axes.vlines(positions, low, high, "black", linewidth=1)
            axes.plot(
                positions, control_rates, "kD", markersize=4, label="area-matched control" if offset > 0 else None
            )
        axes.set(title=model["arch"], xticks=range(len(BACKGROUNDS)), xticklabels=BACKGROUNDS)
    figure.axes[0].set_ylabel("drop rate of cars")
    figure.axes[-1].legend(frameon=False)
    figure.savefig(out, dpi=90)


if __name__ == "__main__":
    main()
