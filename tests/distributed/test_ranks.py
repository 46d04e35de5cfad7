"""Two CPU processes on loopback. Launching them is slow, so several tests share one launch."""

import subprocess
import sys
from ipaddress import ip_address
from pathlib import Path

import families
import layouts
import pytest
import torch
from manual import read_python_blocks
from rank_failure import fail_on_rank_one
from rank_work import FIXED_BN_OPTIONS, PROBE_OPTIONS, run_all_commands
from runs import have_equal_weights

from sfodkit import SfodkitError, adapt, evaluate, probe
from sfodkit.data import list_images

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def rank_results(tiny, streets, tmp_path_factory):
    directory = tmp_path_factory.mktemp("ranks")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SFODKIT_CACHE", str(directory / "cache"))
        patch.setenv("GLOO_SOCKET_IFNAME", "cluster0")  # a site-wide setting, which a single-node run must override
        return run_all_commands(tiny, families.build("own-rcnn"), streets, directory, device="cpu,cpu")


@pytest.mark.parametrize("run", ["frozen", "auto", "train", "no-labels"])
def test_ranks_end_with_identical_weights(rank_results, run):
    first, second = (results[run] for results in rank_results)
    assert have_equal_weights(first.adapter, second.adapter)
    assert len((first.folder / "results.csv").read_text().splitlines()) > 3


def test_two_ranks_match_gradient_accumulation(rank_results, tiny, streets):
    expected = adapt(tiny, list_images(streets / "foggy")[:6], accumulate=2, **FIXED_BN_OPTIONS)
    assert not have_equal_weights(expected.adapter, tiny)
    torch.testing.assert_close(
        rank_results[0]["frozen"].adapter.state_dict(), expected.adapter.state_dict(), atol=2e-4, rtol=1e-3
    )
    assert rank_results[0]["frozen"].summary == expected.summary


def test_launcher_and_workers_listen_on_loopback_only(rank_results):
    for worker in rank_results:
        assert {ip_address(address).is_loopback for address in worker["listen_addresses"]} == {True}
        assert worker["socket_interfaces"] in ({"lo"}, {"lo0"})


def test_two_ranks_resume_to_identical_weights(rank_results):
    assert have_equal_weights(rank_results[1]["resumed"].adapter, rank_results[0]["frozen"].adapter)


def test_sharded_scores_and_probes_match_single_process(rank_results, tiny, streets):
    assert rank_results[1]["scores"] == evaluate(tiny, streets / "foggy")
    assert rank_results[1]["probe"] == probe(tiny, streets / "clear", **PROBE_OPTIONS).results


def test_error_on_one_rank_terminates_others_and_is_raised():
    with pytest.raises(SfodkitError, match=r"^error on rank 1$"):
        fail_on_rank_one(device="cpu,cpu")


def test_existing_process_group_is_not_joined(monkeypatch, tiny, streets):
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setenv("RANK", "0")
    monkeypatch.setattr(torch.distributed, "is_initialized", lambda: True)
    assert evaluate(tiny, streets / "foggy").images == 48


def test_torchrun_runs_command_line():
    layouts.write("plugin.py", read_python_blocks("docs/adapters.md")[0])
    layouts.kitti(Path("kitti"))
    launcher = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--nproc-per-node",
        "2",
        "--standalone",
        "--local-addr",
        "127.0.0.1",
    ]
    arguments = [
        "train",
        "--plugin=plugin.py",
        "--arch=tiny",
        "--data=kitti",
        "--steps=2",
        "--imgsz=64",
        "--device=cpu",
    ]
    completed = subprocess.run([*launcher, "-m", "sfodkit", *arguments], capture_output=True, text=True)
    assert completed.returncode == 0, completed.stderr
    assert completed.stdout.count("Trained tiny") == 1
    assert [directory.name for directory in Path("runs").iterdir()] == ["train"]


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA GPUs")
def test_two_gpus_improve_map50(tiny, streets):
    result = adapt(tiny, streets / "foggy", val=streets / "foggy", steps=160, device="0,1")
    assert result.after.map50 > result.before.map50 + 0.2
