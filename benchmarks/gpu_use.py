"""Measure the wall time of a default `adapt` on a CUDA GPU, and the GPU utilisation in each phase."""

import threading
import time
from collections import defaultdict
from statistics import fmean
from tempfile import TemporaryDirectory

import click
import torch

from sfodkit import Callback, Progress, adapt

SAMPLE_INTERVAL_SECONDS = 0.1


class UtilizationMonitor(Callback):
    """Sample NVML's utilisation, the percentage of time in which a kernel ran, by phase."""

    def __init__(self) -> None:
        self.phase, self.samples, self.stop_event = "preparation", defaultdict(list), threading.Event()

    def sample_until_stopped(self) -> None:
        while not self.stop_event.wait(SAMPLE_INTERVAL_SECONDS):
            self.samples[self.phase].append(torch.cuda.utilization())

    def on_train_start(self, progress: Progress) -> None:
        self.phase = "labelling"

    def on_stage_start(self, progress: Progress) -> None:
        self.phase = "training"

    def on_stage_end(self, progress: Progress) -> None:
        self.phase = "labelling"

    def on_train_end(self, progress: Progress) -> None:
        self.phase = "selection"


@click.command(help=__doc__)
@click.argument("weights")
@click.argument("data")
def main(weights: str, data: str) -> None:
    monitor, start_time = UtilizationMonitor(), time.monotonic()
    if torch.cuda.is_available():
        threading.Thread(target=monitor.sample_until_stopped, daemon=True).start()
    with TemporaryDirectory() as output_directory:
        result = adapt(weights, data, val=data, out=output_directory, callbacks=[monitor])
    monitor.stop_event.set()
    device = torch.cuda.get_device_name() if monitor.samples else result.adapter.device
    click.echo(f"{result.verdict}\nOn {device}: {time.monotonic() - start_time:.0f} s")
    for phase, samples in list(monitor.samples.items()):
        click.echo(f"{phase}: {len(samples) * SAMPLE_INTERVAL_SECONDS:.0f} s, GPU utilisation {fmean(samples):.0f}%")


if __name__ == "__main__":
    main()
