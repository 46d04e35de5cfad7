"""Launching one process per device, or joining the processes that torchrun has launched."""

import functools
import logging
import os
import signal
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

from sfodkit.errors import SfodkitError
from sfodkit.registry import load_plugins
from sfodkit.runtime import distributed
from sfodkit.runtime.device import select_device
from sfodkit.runtime.files import write_buffered, write_text
from sfodkit.runtime.logging import log

STORE_PATH_VARIABLE = "SFODKIT_STORE_PATH"  # set by `_launch_workers` for its workers
LOOPBACK_INTERFACE = {"linux": "lo", "win32": "Loopback Pseudo-Interface 1"}.get(sys.platform, "lo0")
POLL_INTERVAL_SECONDS = 0.1


def launch_distributed[**Options, Value](command: Callable[Options, Value]) -> Callable[Options, Value]:
    """Decorate `command` to run under torchrun, or in one process per device if its `device` lists several."""

    @functools.wraps(command)
    def run_command(*arguments: Options.args, **options: Options.kwargs) -> Value:
        devices = [name.strip() for name in str(options.get("device") or "auto").split(",")]
        if distributed.is_launched():
            options["device"] = _join_process_group(devices)
        elif len(devices) > 1:
            return _launch_workers(functools.partial(run_command, *arguments, **options), devices)
        return command(*arguments, **options)

    return run_command


def _join_process_group(devices: Sequence[str]) -> str:
    """Join the process group, and return the name of this process's device."""
    local_rank = int(os.environ.get("LOCAL_RANK", 0))
    if len(devices) > 1 and local_rank >= len(devices):
        raise SfodkitError(f"--device lists {len(devices)} devices, but this process has LOCAL_RANK={local_rank}")
    device = select_device(devices[local_rank] if len(devices) > 1 else devices[0])
    if device.type == "cuda" and device.index is None:
        device = select_device(str(local_rank))
    if os.environ.get("LOCAL_WORLD_SIZE") == os.environ["WORLD_SIZE"]:  # single node: bind to loopback only
        os.environ.update(GLOO_SOCKET_IFNAME=LOOPBACK_INTERFACE, NCCL_SOCKET_IFNAME=LOOPBACK_INTERFACE)
    backend = "nccl" if device.type == "cuda" and torch.distributed.is_nccl_available() else "gloo"
    distributed.init_process_group(backend, os.environ.get(STORE_PATH_VARIABLE))
    if not distributed.is_main_process():
        log.setLevel(logging.ERROR)
    return str(device)


def _launch_workers[Value](task: Callable[[], Value], devices: Sequence[str]) -> Value:
    """Run `task` in one process per device, and return the main process's result.

    The task, result and error message are passed as files, because shared-memory tensors do not outlive their process.
    """
    if not torch.distributed.is_available():
        raise SfodkitError("this build of torch lacks torch.distributed; pass a single device to --device")
    from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs, SignalException, start_processes

    resolved = [select_device(name) for name in devices]
    device_types = {device.type for device in resolved}
    if device_types != {"cpu"} and (
        device_types != {"cuda"} or len({device.index or 0 for device in resolved}) < len(resolved)
    ):
        raise SfodkitError(f"device '{','.join(devices)}' must list distinct GPUs, as in 0,1")
    thread_count = max(torch.get_num_threads() // len(devices), 1)
    for logger_name in ("torch.distributed.elastic", "torch.multiprocessing.spawn"):
        logging.getLogger(logger_name).setLevel(logging.CRITICAL)
    with TemporaryDirectory() as name:
        directory = Path(name)
        _write_pickle(task, directory / "task")
        # The rendezvous uses a FileStore, because torchelastic's TCPStore listens on every interface.
        world_size = str(len(devices))
        shared_environment = {
            "WORLD_SIZE": world_size,
            "LOCAL_WORLD_SIZE": world_size,
            STORE_PATH_VARIABLE: str(directory / "store"),
        }
        environments = {
            rank: shared_environment | {"RANK": str(rank), "LOCAL_RANK": str(rank)} for rank in range(len(devices))
        }
        arguments = dict.fromkeys(environments, (directory, thread_count, log.level))
        workers = start_processes("sfodkit", _run_worker, arguments, environments, DefaultLogsSpecs(name))
        try:
            status = workers.wait(period=POLL_INTERVAL_SECONDS)
        except SignalException as error:
            workers.close(error.sigval)  # forwards the signal, and waits for the workers to save their state
            raise KeyboardInterrupt if error.sigval == signal.SIGINT else SystemExit(128 + error.sigval) from None
        finally:
            workers.close()
        if status and status.is_failed():
            if (directory / "error").exists():
                raise SfodkitError((directory / "error").read_text("utf-8"))
            rank, failure = next(iter(status.failures.items()))
            raise SfodkitError(
                f"the process of rank {rank} failed with exit code {failure.exitcode}: {failure.message}"
            )
        return torch.load(directory / "result", weights_only=False)


def _run_worker(directory: Path, thread_count: int, log_level: int) -> None:
    """Run the pickled task. On an error, exit immediately, so that the launcher terminates the blocked workers."""
    torch.set_num_threads(thread_count)
    log.setLevel(log_level)
    try:
        load_plugins()  # the pickled task may refer to their classes
        result = torch.load(directory / "task", weights_only=False)()
        if distributed.is_main_process():
            _write_pickle(result, directory / "result")
    except (SfodkitError, OSError) as error:
        write_text(directory / "error", str(error))
        os._exit(1)
    except KeyboardInterrupt:
        os._exit(1)


def _write_pickle(value: object, path: Path) -> None:
    with write_buffered(path, sync=False) as file:
        torch.save(value, file)
