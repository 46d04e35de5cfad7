"""Loading of checkpoints in the layouts that training scripts write, and rejection of other files."""

import argparse
import copy
import pickle
import subprocess
import sys
import types
import zipfile
from itertools import product
from pathlib import Path

import families
import pytest
import torch
from safetensors.torch import save_file
from torchvision.models import detection
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.ops import FrozenBatchNorm2d

from sfodkit import Adapter, SfodkitError
from sfodkit.adapters._torchvision import rcnn_models

LAYOUTS = {
    "bare": lambda state: state,
    "under model": lambda state: {"model": state, "epoch": 3, "args": argparse.Namespace(out=Path("x"))},
    "under state_dict": lambda state: {"state_dict": {f"model.{name}": value for name, value in state.items()}},
    "under any key": lambda state: {"net": {f"det.{name}": value for name, value in state.items()}, "best": 0.5},
    "compiled in part": lambda state: {name.replace(".", "._orig_mod.", 1): value for name, value in state.items()},
    "teacher and student": lambda state: {
        f"model{role}.{name}": value + (role == "Student")
        for role in ("Student", "Teacher")
        for name, value in state.items()
    },
    "from DDP": lambda state: {f"module.{name}": value for name, value in state.items()},
}


def have_equal_weights(first, second):
    return all(torch.equal(value, second.state_dict()[name]) for name, value in first.state_dict().items())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arch", "layout"),
    [*product(["yolo11n"], [*LAYOUTS, "safetensors"]), *product(["frcnn-r18", "effdet-d0"], list(LAYOUTS)[2:5])],
)
def test_state_dicts_load(arch, layout):
    model = families.build(arch).model
    if layout == "safetensors":
        save_file({name: value.contiguous() for name, value in model.state_dict().items()}, path := "w.safetensors")
    else:
        torch.save(LAYOUTS[layout](model.state_dict()), path := "w.pth")
    loaded = Adapter.load(path, arch, families.NAMES)
    assert have_equal_weights(model, loaded.model)
    assert loaded.names == families.NAMES


def test_unfinished_ultralytics_checkpoint_loads_ema_weights():
    model = copy.deepcopy(families.build("yolo11n").model).half()
    torch.save({"epoch": 3, "model": None, "ema": model, "train_args": {"imgsz": 320}}, "it's last.PT")
    loaded = Adapter.load("it's last.PT")
    assert have_equal_weights(model.float(), loaded.model)
    assert loaded.facts.input.bounds == (320, 320)


def test_mismatch_error_names_weights():
    state = families.build("frcnn-r18").model.state_dict()
    torch.save(state, "complete.pt")
    del state["rpn.head.cls_logits.bias"]
    torch.save(state | {"extra.weight": torch.ones(1), "backbone.body.conv1.weight": torch.ones(2)}, "w.pt")
    with pytest.raises(SfodkitError, match=r"missing: rpn.head.cls_logits.bias; unexpected: extra.weight; wrong shape"):
        Adapter.load("w.pt")
    with pytest.raises(SfodkitError, match="does not fit frcnn-r50"):
        Adapter.load("complete.pt", "frcnn-r50")
    with pytest.raises(SfodkitError, match="does not fit yolo11n"):
        Adapter.load("complete.pt", "yolo11")


@pytest.mark.slow
def test_norm_type_anchors_and_preprocessing_are_restored():
    anchors = detection.anchor_utils.AnchorGenerator(((8, 12),) * 5, ((1.0, 3.0),) * 5)
    backbone = detection.backbone_utils.resnet_fpn_backbone(backbone_name="resnet18", weights=None)
    model = detection.FasterRCNN(backbone, 3, 96, 160, [0.5] * 3, [0.25] * 3, rpn_anchor_generator=anchors)
    model.backbone.body.bn1.eps = 0.0
    Adapter.wrap(model, ["a", "b"]).save("w.pt")
    loaded = Adapter.load("w.pt")
    assert rcnn_models.get_settings(loaded.model) == rcnn_models.get_settings(model)
    assert isinstance(loaded.model.backbone.body.bn1, FrozenBatchNorm2d)
    assert not loaded.model.backbone.body.conv1.weight.requires_grad


@pytest.mark.slow
def test_effdet_benches_are_unwrapped():
    from effdet import create_model

    for name, task in (("efficientdet_d0", "train"), ("tf_efficientdet_d0", "predict")):
        bench = create_model(name, task, num_classes=2, pretrained_backbone=False)
        assert have_equal_weights(bench.model, Adapter.wrap(bench).model)
        torch.save(bench.state_dict(), "bench.pt")
        assert Adapter.load("bench.pt").model.config.name == name


class Payload:
    def __reduce__(self):
        return Path.touch, (Path("ran"),)


@pytest.mark.parametrize("with_yolo", [False, True])
def test_checkpoint_cannot_run_code(with_yolo):
    torch.save({"model": families.build("yolo11n").model if with_yolo else {}, "x": Payload()}, "w.pt")
    with pytest.raises(SfodkitError, match="code"):
        Adapter.load("w.pt")
    assert not Path("ran").exists()


@pytest.mark.parametrize("content", [b"", b"not a checkpoint", b"PK\x03\x04broken"])
def test_non_checkpoint_file_is_rejected(content):
    Path("w.pt").write_bytes(content)
    with pytest.raises(SfodkitError, match="not a checkpoint"):
        Adapter.load("w.pt")


@pytest.mark.parametrize(
    ("name", "content", "description"),
    [
        ("best.onnx", b"\x08\x09\x12\x07other", "an ONNX export"),
        ("best.pt", b"\x08\x09\x12\x07pytorch", "an ONNX export"),
        ("best.engine", b"ftrt", "a TensorRT export"),
        ("best.pt", b"version https://git-lfs.github.com/spec/v1", "a Git LFS pointer"),
        ("best.pt", b"\n<!DOCTYPE html>", "a web page"),
        ("best.pt", "best/constants.pkl", "a TorchScript export"),
        ("best.pt", "weights/best.pt", "an archive"),
    ],
)
def test_rejection_names_file_type(name, content, description):
    if isinstance(content, str):
        with zipfile.ZipFile(name, "w") as archive:
            archive.writestr(content, "")
    else:
        Path(name).write_bytes(content)
    with pytest.raises(SfodkitError, match=f"{name} is {description}"):
        Adapter.load(name)


def test_ambiguous_networks_are_rejected():
    state = families.build("yolo11n").model.state_dict()
    torch.save({"first": state, "second": state}, "w.pt")
    with pytest.raises(SfodkitError, match=r"several networks \(first., second.\)"):
        Adapter.load("w.pt", "yolo11n")


@pytest.mark.parametrize("pickled_global", [b"pathlib\nWindowsPath\n", b"pathlib._local\nPosixPath\n"])
def test_checkpoint_with_foreign_path_class_loads_with_numbered_names(pickled_global):
    torch.save({"model": families.build("yolo11n").model.state_dict(), "out": Path("runs")}, "original.pt")
    with zipfile.ZipFile("original.pt") as original, zipfile.ZipFile("modified.pt", "w") as modified:
        for name in original.namelist():
            modified.writestr(
                name, original.read(name).replace(f"{Path.__module__}\nPosixPath\n".encode(), pickled_global)
            )
    assert pickled_global in Path("modified.pt").read_bytes()
    assert Adapter.load("modified.pt", "yolo11n").names == ("class0", "class1", "class2")


def test_dill_checkpoint_with_string_name_keys_loads(monkeypatch):
    dill = types.ModuleType("dill._dill")
    exec("def _load_type(name): raise AssertionError", vars(dill))
    monkeypatch.setitem(sys.modules, "dill", dill), monkeypatch.setitem(sys.modules, "dill._dill", dill)

    class Pickler(pickle._Pickler):
        def reducer_override(self, value):
            return (dill._load_type, ("set",)) if value is set else NotImplemented

    dill.Pickler, model = Pickler, copy.deepcopy(families.build("yolo11n").model)
    model.names = {"2": "c", "0": "a", "1": "b"}
    torch.save({"model": model}, "w.pt", pickle_module=dill)
    assert b"_load_type" in Path("w.pt").read_bytes()
    assert Adapter.load("w.pt").names == ("a", "b", "c")


def test_newer_format_is_rejected():
    torch.save({"model": families.build("frcnn-r18").model.state_dict(), "sfodkit": {"format": 99}}, "w.pt")
    with pytest.raises(SfodkitError, match="newer sfodkit"):
        Adapter.load("w.pt")


def test_unsupported_models_are_rejected():
    from ultralytics.nn.tasks import ClassificationModel, OBBModel

    models_by_message = {
        "its boxes are rotated": OBBModel("yolo11n-obb.yaml", verbose=False),
        "it predicts no boxes": ClassificationModel("yolo11n-cls.yaml", verbose=False),
        "mask or keypoint": detection.maskrcnn_resnet50_fpn(weights_backbone=None),
        "cannot wrap a Linear": torch.nn.Linear(1, 1),
    }
    for message, model in models_by_message.items():
        with pytest.raises(SfodkitError, match=message):
            Adapter.wrap(model)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arch", "source"),
    [
        ("frcnn-r18", "resnet18.a1_in1k"),
        ("frcnn-effb0", "efficientnet_b0.ra_in1k"),
        ("frcnn-vgg16-bn", "vgg16_bn.tv_in1k"),
    ],
)
def test_new_backbone_loads_timm_weights(arch, source, monkeypatch):
    import timm

    create_model, created_models = timm.create_model, {}

    def create_offline(name, pretrained, **options):
        created_models[name, pretrained] = create_model(name, **options)
        return created_models[name, pretrained]

    monkeypatch.setattr(timm, "create_model", create_offline)
    backbone = Adapter.create(arch, ["car"]).model.backbone
    assert torch.equal(next(backbone.parameters()), next(created_models[source, True].parameters()))


@pytest.mark.parametrize("arch", ["retinanet-r18", "fcos-r18"])
def test_light_one_stage_architecture_is_inferred_from_weights(arch):
    expected = Adapter.create(arch, families.NAMES, pretrained=False)
    torch.save(expected.model.state_dict(), "bare.pt")
    actual = Adapter.load("bare.pt", names=families.NAMES)
    assert (actual.facts.arch, actual.facts, have_equal_weights(actual, expected)) == (arch, expected.facts, True)


@pytest.mark.parametrize("model_class", [detection.RetinaNet, detection.FCOS])
def test_one_stage_model_with_custom_backbone_is_not_identified_as_resnet(model_class):
    anchors = AnchorGenerator(((16,),), ((1.0,),))
    backbone = torch.nn.Sequential(*(torch.nn.Conv2d(3 if first else 32, 32, 3, 2, 1) for first in (1, 0, 0, 0)))
    backbone.out_channels = 32
    adapter = Adapter.wrap(model_class(backbone, 4, anchor_generator=anchors))
    assert adapter.facts.arch == f"{model_class.__name__.lower()}-custom"
    adapter.save("custom.pt")
    with pytest.raises(SfodkitError, match="custom backbone"):
        Adapter.load("custom.pt")


@pytest.mark.slow
def test_stock_libraries_load_checkpoints_without_sfodkit():
    for family in ("yolo11n", "frcnn-r50", "effdet-d0"):
        families.build(family).save(f"{family}.pt")
    script = """
import sys
sys.modules["sfodkit"] = None
import torch, torchvision, ultralytics
torch.jit.script = lambda definition: definition  # effdet needs it, and torch 2.16 lacks it
import effdet
assert ultralytics.YOLO("yolo11n.pt").names == {0: "car", 1: "person", 2: "bus"}
rcnn = torchvision.models.detection.fasterrcnn_resnet50_fpn(weights_backbone=None, num_classes=4)
rcnn.load_state_dict(torch.load("frcnn-r50.pt")["model"])
effdet.create_model("efficientdet_d0", num_classes=3, checkpoint_path="effdet-d0.pt", pretrained_backbone=False)
"""
    process = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
