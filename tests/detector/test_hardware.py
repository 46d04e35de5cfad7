"""Device and precision selection, with mock GPUs."""

import pytest
import torch

from sfodkit import SfodkitError
from sfodkit.detector import hooks
from sfodkit.runtime.device import select_device


@pytest.fixture
def mock_gpus(monkeypatch):
    """Mock a V100 and an A100 under a torch build for sm_75 and later. Return the arguments of `set_device`."""
    selected_devices = []
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda **_: torch.device("cuda"))
    monkeypatch.setattr(torch.accelerator, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ["sm_75", "sm_90a", "compute_120"])
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (7 + (device.index or 0), 0))
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "Tesla V100")
    monkeypatch.setattr(torch.cuda, "set_device", selected_devices.append)
    return selected_devices


def test_selected_gpu_becomes_current_device(mock_gpus):
    assert [select_device("1")] == mock_gpus == [torch.device("cuda:1")]


def test_unsupported_gpu_error_names_compatible_build(mock_gpus):
    with pytest.raises(SfodkitError, match=r"Tesla V100.*torch 2\.14 for CUDA 12\.6"):
        select_device("auto")


def test_auto_precision_falls_back_to_fp32_on_non_finite_fp16(tiny, monkeypatch):
    for module in ("sfodkit.adapter", "sfodkit.runtime.precision"):
        monkeypatch.setattr(f"{module}.resolve_dtype", lambda *_: torch.float16)
    assert tiny.resolve_precision("auto") == "auto"
    with hooks.edit_output(
        tiny.model.head, lambda output: output * torch.nan if output.dtype == torch.float16 else output
    ):
        assert [tiny.resolve_precision(precision) for precision in ("auto", "fp16")] == ["fp32", "fp16"]
