"""Ultralytics checkpoints other than a finished RGB YOLO: each predicts like stock, trains, and saves for stock."""

import copy
from pathlib import Path

import cv2
import pytest
import torch
from families import assert_same_detections, render_street
from torch import nn
from ultralytics import RTDETR, YOLO
from ultralytics.cfg import get_cfg
from ultralytics.nn import tasks
from ultralytics.nn.distill_model import DistillationModel
from ultralytics.utils.metrics import DetMetrics

from sfodkit import Adapter, SfodkitError
from sfodkit.detector import hooks
from sfodkit.inputs import Batch
from sfodkit.structures import Boxes

IMAGE = render_street()[:64, :128].copy()
BACKBONE = [[-1, 1, "Conv", [16, 3, 2]] for _ in range(5)]
HEAD = [[[2, 3, 4], 1, "Detect", ["nc"]]]
RTDETR_HEAD = [[[2, 3, 4], 1, "RTDETRDecoder", ["nc", 32, 20, 2, 4, 2, 64]]]
TORCHVISION_BACKBONE = [
    [-1, 1, "TorchVision", [576, "mobilenet_v3_small", None, True, 2, True]],
    *([0, 1, "Index", arguments] for arguments in ([16, 2], [24, 4], [48, 9], [576, 13])),
]


class CustomBlock(nn.Identity):
    pass


@torch.no_grad()
def build_network(backbone=BACKBONE, head=HEAD, channel_count=3):
    network = tasks.DetectionModel({"nc": 2, "backbone": backbone, "head": head}, ch=channel_count, verbose=False)
    for module in network.modules():
        if isinstance(module, nn.BatchNorm2d):
            module.momentum = 1.0
    network.train()(torch.tensor(IMAGE).permute(2, 0, 1)[None, :channel_count] / 255)  # so that scores are not tied
    network.args = get_cfg(overrides={"imgsz": 128})
    return network.eval()


def save_network(network, **options):
    torch.save({"model": network, "train_args": {"imgsz": 128}}, "model.pt", **options)


def save_yolo_object():
    save_network(build_network())
    model = YOLO("model.pt")
    model.metrics = DetMetrics()  # as after validation
    torch.save(model, "model.pt")


def save_distillation_checkpoint():
    model = DistillationModel(build_network(), build_network()).eval()
    torch.save({"model": None, "ema": copy.deepcopy(model), "train_args": {"imgsz": 128}}, "model.pt")


SAVE_FUNCTIONS = {
    "rtdetr_as_detection_model": lambda: save_network(build_network(head=RTDETR_HEAD)),
    "greyscale": lambda: save_network(build_network(channel_count=1)),
    "torchvision_backbone": lambda: save_network(build_network(TORCHVISION_BACKBONE)),
    "yolo_object": save_yolo_object,
    "distillation": save_distillation_checkpoint,
    "protocol_5": lambda: save_network(build_network(), pickle_protocol=5),
}


def assert_predicts_like_stock(adapter, path, variant):
    image = IMAGE[..., [1, 1, 1]] if variant == "greyscale" else IMAGE  # stock rounds converted colours to uint8
    cv2.imwrite("image.png", image[..., ::-1])
    stock_class = RTDETR if "rtdetr" in variant else YOLO
    boxes = stock_class(path).predict("image.png", conf=1e-5, imgsz=128, device="cpu")[0].boxes
    expected = Boxes(boxes.xyxy.clone(), boxes.cls.long(), boxes.conf.clone())
    actual = adapter.for_inference().predict([image], 1e-5)[0]
    assert_same_detections(actual, expected, count=3, pixels=0.5, score=1e-3 * expected.scores[0])


@pytest.mark.parametrize("variant", SAVE_FUNCTIONS)
def test_checkpoint_predicts_trains_and_saves(variant, monkeypatch):
    SAVE_FUNCTIONS[variant]()
    adapter = Adapter.load("model.pt")
    assert_predicts_like_stock(adapter, "model.pt", variant)
    assert not any(module._forward_hooks for module in adapter.modules())

    student = adapter.copy().train()
    result = student(Batch.from_pixels(torch.rand(2, 3, 64, 64)), [Boxes.from_annotations([[8, 8, 40, 40]], [1])] * 2)
    sum(result.losses.values()).backward()
    assert result.features.shape[2:] == (2, 2)
    assert next(student.parameters()).grad.any()

    adapter.training_record = "record"
    adapter.save("saved.pt")
    assert b"sfodkit.adapters" not in Path("saved.pt").read_bytes()
    assert_predicts_like_stock(adapter, "saved.pt", variant)
    assert Adapter.load("saved.pt").training_record == Adapter.wrap(YOLO("saved.pt")).training_record == "record"


@torch.no_grad()
def test_torchvision_backbone_has_four_stages_and_resumes_at_first():
    adapter = Adapter.wrap(build_network(TORCHVISION_BACKBONE))
    layers, batch = adapter.facts.layers, adapter.preprocess([IMAGE])
    with adapter.capture(layers.stages) as feature_maps:
        expected = adapter.candidates(batch)[0].scores
    assert [feature_maps[name].shape[3] for name in layers.stages] == [32, 16, 8, 4]
    with hooks.resume_forward(adapter.model, layers.shallow, feature_maps[layers.shallow]):
        actual = adapter.candidates(Batch.from_pixels(torch.zeros_like(batch.pixels)))[0].scores
    torch.testing.assert_close(actual, expected)


def test_wrapped_distillation_model_keeps_its_hooks():
    model = DistillationModel(build_network(), build_network())
    torch.testing.assert_close(Adapter.wrap(model).model.state_dict(), model.student_model.state_dict())
    assert model.student_model.model[-1]._forward_hooks


def test_custom_block_points_to_wrap():
    network = build_network()
    network.model[0].act = CustomBlock()
    save_network(network)
    with pytest.raises(SfodkitError, match=r"code \(\S*CustomBlock\).*Adapter\.wrap"):
        Adapter.load("model.pt")


def test_multispectral_model_is_rejected():
    network = tasks.DetectionModel({"nc": 2, "backbone": BACKBONE, "head": HEAD}, ch=4, verbose=False)
    with pytest.raises(SfodkitError, match="takes 4 channels"):
        Adapter.wrap(network)


def test_prediction_uses_higher_max_det_from_checkpoint():
    torch.save({"model": build_network(), "train_args": {"imgsz": 128, "max_det": 2000}}, "model.pt")
    Adapter.load("model.pt").save("saved.pt")
    facts = Adapter.load("saved.pt").facts
    assert (facts.predict_nms.limit, facts.nms.limit) == (2000, 300)
