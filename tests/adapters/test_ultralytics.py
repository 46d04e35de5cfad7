"""Other Ultralytics models: their predictions match the stock library's, and they keep masks and keypoints."""

import copy
from pathlib import Path

import families
import numpy as np
import pytest
import torch
from families import NAMES, assert_same_detections, render_street
from runs import QUICK, read_losses
from ultralytics import RTDETR, YOLO
from ultralytics.nn import tasks

from sfodkit import Adapter, adapt
from sfodkit.inputs import Batch
from sfodkit.structures import Boxes

pytestmark = pytest.mark.slow

IMAGE = render_street()[:75].copy()
TARGET = Boxes.from_annotations([[8, 8, 40, 40]], [1])
MODEL_CLASSES = {"seg": tasks.SegmentationModel, "pose": tasks.PoseModel}


def build_adapter(name):
    torch.manual_seed(0)
    if name == "rtdetr":
        model = families.build_ultralytics_rtdetr()
    else:
        model = MODEL_CLASSES.get(name.rpartition("-")[2], tasks.DetectionModel)(f"{name}.yaml", nc=3, verbose=False)
    adapter = Adapter.wrap(model, NAMES, 128)
    families.spread_scores(adapter)
    return adapter


def predict_stock(path, library=YOLO):
    return library(path).predict(IMAGE[..., ::-1].copy(), conf=0.005, device="cpu")[0]


def get_boxes(result):
    return Boxes(result.boxes.xyxy.clone(), result.boxes.cls.long(), result.boxes.conf.clone()).clip(IMAGE.shape[:2])


@pytest.mark.parametrize(
    ("name", "arch"),
    [
        *((name, name) for name in ("yolov10n", "yolo12n", "yolo11n-seg", "yolo26n-seg", "yolo26n-pose", "rtdetr")),
        ("yolov5n", "yolov5nu"),
        ("yolov9t", "yolov9"),
    ],
)
def test_adapted_model_predicts_like_stock(name, arch, few):
    source = build_adapter(name).with_classes([2, 0])
    result = adapt(
        source,
        next(few.iterdir()),
        threshold=0.004,
        **QUICK | {"steps": 1, "rounds": 1, "bn": "freeze", "lr": 1e-6, "crop": 64},
    )
    expected = predict_stock(result.weights, RTDETR if name == "rtdetr" else YOLO)
    assert Adapter.load(result.weights).facts.arch == arch
    assert len(read_losses(result)) == 1
    assert_same_detections(
        result.adapter.for_inference().predict([IMAGE], 0.005)[0], get_boxes(expected), count=5, pixels=0.2
    )
    assert (expected.masks is not None, expected.keypoints is not None) == ("seg" in name, "pose" in name)


@pytest.mark.parametrize("name", ["yolo26n", "yolov10n", "yolo11n-seg", "yolo26n-pose", "rtdetr"])
def test_saved_model_exports_to_onnx_with_equal_scores(name):
    build_adapter(name).with_classes([2, 0]).save("pruned.pt")
    library, square = RTDETR if name == "rtdetr" else YOLO, np.tile(render_street(), (2, 1, 1))[:128, :128].copy()
    exported = library("pruned.pt").export(format="onnx", simplify=False)
    expected, actual = (
        library(file).predict(square, conf=0.005, device="cpu")[0].boxes for file in ("pruned.pt", exported)
    )
    assert actual.conf[:3].tolist() == pytest.approx(expected.conf[:3].tolist(), abs=1e-3)
    assert len(expected) >= 3


def test_both_heads_train_and_each_works_after_fusing():
    student = build_adapter("yolo26n").train()
    sum(student(Batch.from_pixels(torch.rand(2, 3, 64, 64)), [TARGET] * 2).losses.values()).backward()
    head = student.model.model[-1]
    assert all(branch[0][-1].weight.grad.any() for branch in (head.cv2, head.cv3, head.one2one_cv2, head.one2one_cv3))
    for is_end2end in (False, True):
        model = copy.deepcopy(student.model).eval()
        model.end2end = is_end2end
        fused = Adapter.wrap(model.fuse(verbose=False))
        fused.save("fused.pt")
        assert_same_detections(
            fused.predict([IMAGE], 0.005)[0], get_boxes(predict_stock("fused.pt")), count=1, pixels=0.2
        )
        sum(fused.train()(Batch.from_pixels(torch.rand(1, 3, 64, 64)), [TARGET]).losses.values()).backward()
        assert fused.model.model[0].conv.weight.grad.any()


def test_distillation_reduces_mask_drift(few, monkeypatch):
    source, errors = build_adapter("yolo11n-seg"), []
    options = QUICK | {"steps": 12, "rounds": 1, "bn": "freeze", "lr": 1e-5, "clean": False, "precision": "fp32"}
    options["crop"] = 64
    for weight in (500.0, 1e-6):
        monkeypatch.setattr("sfodkit.engine.side_outputs.AUXILIARY_LOSS_WEIGHT", weight)
        losses = read_losses(adapt(source, few, threshold=0.02, **options))
        errors.append(sum(row["masks_or_keypoints"] for row in losses[-4:]) / weight)
    assert errors[0] < errors[1]


def test_checkpoint_loss_weights_and_class_weights_are_saved_and_applied():
    adapter, targets = build_adapter("yolo11n").train(), [TARGET] * 2
    batch = Batch.from_pixels(torch.rand(2, 3, 64, 64))
    default_losses = adapter(batch, targets).losses
    adapter.model.args, adapter.model.class_weights = {"box": 15.0}, torch.full((3,), 3.0)
    adapter.save("custom.pt")
    custom_losses = Adapter.load("custom.pt").train()(batch, targets).losses
    assert [(custom_losses[name] / default_losses[name]).item() for name in ("box", "class", "dfl")] == pytest.approx(
        [2, 3, 1], rel=1e-3
    )


def test_second_checkpoint_works_as_assistant(tiny, streets):
    tiny.save("large.pt")
    images = sorted((streets / "clear/leftImg8bit/train/rendered").iterdir())[:8]
    low_recall_model = tiny.copy()
    low_recall_model.model.head.bias.data[:2] -= 30
    options = QUICK | {"method": "mean-teacher", "threshold": 0.2, "bn": "freeze"}
    assert not adapt(low_recall_model, images, **options).changed
    assert (
        "outside knowledge of car, person from large.pt"
        in adapt(low_recall_model, images, assistant=Path("large.pt"), **options).summary
    )
