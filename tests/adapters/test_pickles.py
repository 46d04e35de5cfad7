"""Pickle protocols and `torch.save` formats that torch's restricted unpickler does not read by itself."""

import argparse
import pickle
from collections import OrderedDict
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

from sfodkit import Adapter, SfodkitError
from sfodkit.adapters import checkpoints

SAVE_OPTIONS = [
    {"pickle_protocol": protocol, "_use_new_zipfile_serialization": is_zip}
    for protocol, is_zip in ((2, True), (3, True), (4, True), (5, True), (2, False), (5, False))
]


class CustomModule(nn.Module):
    pass


class FileCreator:
    def __reduce__(self):
        return Path.touch, (Path("created"),)


@pytest.mark.parametrize("protocol", [2, 4, 5])
def test_pickled_arrays_are_read(protocol):
    expected = np.arange(6, dtype="f4").reshape(2, 3)
    Path("model.pkl").write_bytes(pickle.dumps({"model": {"weight": expected, "transposed": expected.T}}, protocol))
    actual = checkpoints.read(Path("model.pkl")).state
    assert (actual["weight"].tolist(), actual["transposed"].tolist()) == (expected.tolist(), expected.T.tolist())


@pytest.mark.parametrize("options", SAVE_OPTIONS)
@pytest.mark.parametrize("filename", ["model.pth", "model.pkl"])
def test_torch_file_is_read(options, filename):
    weight = torch.rand(4, 3)
    expected = OrderedDict(weight=weight, view=weight[1:].T, half=weight.half(), count=torch.tensor(7))
    metadata = {"args": argparse.Namespace(tags={"a", "b"}), "history": np.ones(3), "best": np.float64(0.5)}
    torch.save({"model": expected, **metadata}, filename, **options)
    torch.testing.assert_close(checkpoints.read(Path(filename)).state, dict(expected), rtol=0, atol=0)


@pytest.mark.parametrize("options", SAVE_OPTIONS)
def test_pickled_code_is_not_run(options):
    torch.save({"model": {}, "extra": FileCreator()}, "model.pt", **options)
    with pytest.raises(SfodkitError, match="would run code"):
        Adapter.load("model.pt")
    assert not Path("created").exists()


@pytest.mark.parametrize("options", SAVE_OPTIONS)
def test_pickled_custom_module_points_to_wrap(options):
    torch.save(CustomModule(), "model.pt", **options)
    with pytest.raises(SfodkitError, match=r"CustomModule.*Adapter\.wrap"):
        Adapter.load("model.pt")


@pytest.mark.parametrize("options", SAVE_OPTIONS)
def test_truncated_file_is_rejected(options):
    torch.save({"weight": torch.rand(1000)}, "model.pt", **options)
    Path("model.pt").write_bytes(Path("model.pt").read_bytes()[:-2000])
    with pytest.raises(SfodkitError, match="damaged"):
        Adapter.load("model.pt")
