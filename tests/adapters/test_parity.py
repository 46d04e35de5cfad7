"""The comparison with the stock library that `Adapter.wrap` and `Adapter.load` run."""

import copy
import random

import cv2
import numpy as np
import pytest
import torch
from families import NAMES, build_custom_rcnn
from torch.nn import functional
from ultralytics.nn.tasks import DetectionModel

from sfodkit import Adapter, SfodkitError
from sfodkit.adapters import parity, yolo


@pytest.fixture(scope="module")
def yolo_model():
    return DetectionModel("yolov8n.yaml", nc=3, verbose=False)


@pytest.mark.parametrize(
    ("method", "replacement", "message"),
    [
        ("normalize", lambda image: image.flip(0), "channel order"),
        ("normalize", lambda image: image.sqrt(), "normalisation"),
        ("resize", lambda image, target: (image[:, ::2, ::2], target), r"shape .* expected \[1, 3, 32, 64\]"),
        ("resize", lambda image, target: (functional.interpolate(image[None], (63, 128))[0], target), "resampling"),
        ("resize", lambda image, target: 1 / 0, "ZeroDivisionError"),
    ],
)
def test_unreproducible_transform_is_rejected(method, replacement, message):
    model = build_custom_rcnn()
    setattr(model.transform, method, replacement)
    with pytest.raises(SfodkitError, match=f"model.transform.*{message}"):
        Adapter.wrap(model)


def test_modified_scores_are_rejected():
    model = build_custom_rcnn()
    model.register_forward_hook(lambda _, __, outputs: [out | {"scores": out["scores"] / 2} for out in outputs])
    with pytest.raises(SfodkitError, match="maximum score of label 0"):
        Adapter.wrap(model)


def test_load_rejects_an_input_mismatch(yolo_model, monkeypatch):
    torch.save({"model": yolo_model}, "model.pt")
    monkeypatch.setattr(yolo, "convert_channels", lambda pixels, _: pixels.flip(1))
    with pytest.raises(SfodkitError, match="the channel order differs"):
        Adapter.load("model.pt")


@pytest.mark.parametrize("family", ["yolo", "faster_rcnn"])
def test_half_precision_model_in_train_mode_passes_without_side_effects(family, yolo_model):
    model = (copy.deepcopy(yolo_model) if family == "yolo" else build_custom_rcnn()).half().train()
    expected_weights = copy.deepcopy(model.state_dict())

    def get_process_state():
        generators = torch.get_rng_state().tolist(), np.random.get_state()[1].tolist(), random.getstate()
        return generators, torch.get_num_threads(), cv2.getNumThreads()

    expected_state = get_process_state()
    with torch.autocast("cpu", torch.bfloat16):
        adapter = Adapter.wrap(model, NAMES)
    assert get_process_state() == expected_state
    assert all(module.training for module in model.modules())
    torch.testing.assert_close(model.state_dict(), expected_weights, rtol=0, atol=0)
    torch.testing.assert_close(adapter.model.state_dict(), expected_weights, rtol=0, atol=0, check_dtype=False)
    if family == "faster_rcnn":
        assert adapter.model.rpn._post_nms_top_n == model.rpn._post_nms_top_n
        assert adapter.model.roi_heads.score_thresh == model.roi_heads.score_thresh


def test_check_runs_once_per_load_and_never_for_copies(yolo_model, monkeypatch):
    torch.save({"model": yolo_model}, "model.pt")
    checked_adapters = []
    monkeypatch.setattr(parity, "check_parity", checked_adapters.append)
    adapter = Adapter.load("model.pt")
    Adapter.wrap(adapter).with_classes([1]).for_inference()
    assert checked_adapters == [adapter]
