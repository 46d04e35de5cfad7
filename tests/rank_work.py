"""The work of each process in test_ranks.py. Spawned workers import it by name, so it is a separate module."""

import os

import psutil
import pytest
from runs import FAST_AUTO_OPTIONS, QUICK, Crash, crash_at_step

from sfodkit import adapt, evaluate, probe, train
from sfodkit.data import list_images
from sfodkit.data.transforms.mosaics import Mosaics
from sfodkit.engine import checkpointing
from sfodkit.runtime import distributed
from sfodkit.runtime.launcher import launch_distributed

FIXED_BN_OPTIONS = QUICK | {"bn": "fixed", "precision": "fp32"}
AUTO_OPTIONS = {"steps": 4, "rounds": 2, "batch": 2, "method_options": FAST_AUTO_OPTIONS}
PROBE_OPTIONS = {"images": 7, "cam_conf": 0.3, "cam_objects": 4, "trials": 2}


def drop_labels_on_rank_one(original):
    def build_batch(*arguments):
        batch = original(*arguments)
        batch.targets[:] = [boxes[: 0 if distributed.get_rank() else None] for boxes in batch.targets]
        return batch

    return build_batch


@launch_distributed
def run_all_commands(tiny, rcnn, streets, directory, device):
    foggy = list_images(streets / "foggy")
    results = {
        "scores": evaluate(tiny, streets / "foggy"),
        "probe": probe(tiny, streets / "clear", out=directory / "probe", **PROBE_OPTIONS).results,
        "frozen": adapt(tiny, foggy[:6], out=directory / "frozen", **FIXED_BN_OPTIONS),
        "auto": adapt(
            tiny, foggy[:24], out=directory / "auto", prior="source-map", val=streets / "foggy", **AUTO_OPTIONS
        ),
        "train": train(tiny, streets / "clear", out=directory / "train", steps=3, batch=2, accumulate=2),
    }
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Mosaics, "build_batch", drop_labels_on_rank_one(Mosaics.build_batch))
        results["no-labels"] = adapt(
            rcnn, foggy[:1], out=directory / "no-labels", **QUICK | {"method": "irg", "threshold": 0.05}
        )
    with pytest.MonkeyPatch.context() as patch, pytest.raises(Crash):
        patch.setattr(checkpointing, "SAVE_INTERVAL_SECONDS", 0)
        crash_at_step(patch, 3)
        adapt(tiny, foggy[:6], out=directory / "resumed", **FIXED_BN_OPTIONS)
    results["resumed"] = adapt(tiny, foggy[:6], out=directory / "resumed", resume=True)
    results["listen_addresses"] = list_listen_addresses()
    results["socket_interfaces"] = {os.environ[f"{backend}_SOCKET_IFNAME"] for backend in ("GLOO", "NCCL")}
    return distributed.run_and_gather(lambda: results)


def list_listen_addresses():
    """Return the IP addresses on which this worker and its launcher listen."""
    connections = psutil.Process().net_connections() + psutil.Process().parent().net_connections()
    return {connection.laddr.ip for connection in connections if connection.status == psutil.CONN_LISTEN}
