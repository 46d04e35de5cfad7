from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from click.testing import CliRunner
from families import assert_same_detections, render_street
from hugging_face_models import build_model
from PIL import Image
from runs import read_losses

from sfodkit import Adapter, SfodkitError, adapt
from sfodkit.adapters.queries import QueryAdapter
from sfodkit.cli import commands
from sfodkit.data import scenes
from sfodkit.inputs import Batch
from sfodkit.runtime.precision import autocast
from sfodkit.structures import Boxes

MODEL_TYPES = ["detr", "conditional_detr", "deformable_detr", "rt_detr", "d_fine"]
IMAGE = np.ascontiguousarray(np.tile(render_street(), (2, 1, 1))[:128, :128])
TARGETS = [Boxes.from_annotations([[10, 8, 60, 40], [70, 20, 90, 60]], [0, 2]), Boxes.from_annotations([], [])]


def build_adapter(model_type):
    return Adapter.wrap(build_model(model_type), imgsz=128)


def predict_with_pipeline(model_directory, image, conf):
    outputs = transformers.pipeline("object-detection", str(model_directory), device="cpu")(
        Image.fromarray(image), threshold=conf
    )
    names = list(transformers.AutoConfig.from_pretrained(model_directory).id2label.values())
    boxes = Boxes.from_annotations(
        [list(entry["box"].values()) for entry in outputs], [names.index(entry["label"]) for entry in outputs]
    )
    boxes = Boxes(boxes.xyxy, boxes.labels, torch.tensor([entry["score"] for entry in outputs])).clip(image.shape[:2])
    return boxes[boxes.scores.argsort(descending=True)]


@pytest.mark.slow
@pytest.mark.parametrize("model_type", MODEL_TYPES)
def test_model_adapted_by_default_method_predicts_like_pipeline(model_type, few, monkeypatch):
    monkeypatch.setattr("sfodkit.selection.profile.MIN_PRESENT_OBJECT_COUNT", 1e9)  # so every class needs replay
    options = {"synthesis_steps": 1, "replay_side": 128, "zooms": [0.7, 1], "max_views": 2, "replay_batch": 1}
    settings = {"steps": 2, "batch": 2, "threshold": 0.01, "select": False, "bn": "freeze", "classes": "bus,car"}
    result = adapt(
        build_adapter(model_type), sorted(few.iterdir())[:2], method_options=options, paerl=True, clean=True, **settings
    )
    assert read_losses(result)[1].keys() >= {"class", "clean", "replay"}
    loaded = Adapter.load(result.weights)
    assert (result.weights.name, loaded.names, loaded.facts.input) == (
        "adapted",
        ("bus", "car"),
        result.adapter.facts.input,
    )
    assert_same_detections(
        loaded.predict([IMAGE], 0.001)[0], predict_with_pipeline(result.weights, IMAGE, 0.001), count=3, pixels=1.01
    )


@pytest.mark.slow
@pytest.mark.parametrize("method", ["auto", "mean-teacher"])
def test_training_canvas_size_equals_inference_size(method, few, monkeypatch):
    source, sizes, stock_forward = build_adapter("detr").configure(imgsz=320), set(), QueryAdapter.forward
    monkeypatch.setattr(QueryAdapter, "forward", lambda *call: sizes.add(call[1].size) or stock_forward(*call))
    options = {"replay_weight": 0, "zooms": [1], "max_views": 1} if method == "auto" else None
    settings = {"steps": 1, "batch": 2, "threshold": 0.01, "select": False, "bn": "freeze"}
    adapt(source, images := sorted(few.iterdir())[:2], method=method, method_options=options, **settings)
    assert sizes == {source.preprocess([np.asarray(Image.open(images[0]))]).size}


@pytest.mark.parametrize("model_type", MODEL_TYPES)
def test_matching_is_one_to_one_and_fp32_loss_matches_stock(model_type):
    student, batch = build_adapter(model_type).train(), Batch.from_pixels(torch.rand(2, 3, 64, 128))
    stock_losses = []
    with (
        student.model.register_forward_hook(lambda *call: stock_losses.append(call[2].loss)),
        autocast(student.device, "bf16"),
    ):
        result = student(batch, TARGETS)
    assert sorted(result.classes.labels.tolist()) == [0, 2, *[3] * 22]
    assert sum(result.losses.values()).item() == pytest.approx(stock_losses[0].item())
    assert {tensor.dtype for tensor in (*result.losses.values(), result.classes.logits)} == {torch.float32}


@pytest.mark.parametrize("model_type", MODEL_TYPES)
def test_low_confidence_target_is_matched_but_excluded_from_stock_loss(model_type):
    student, batch = build_adapter(model_type), Batch.from_pixels(torch.rand(2, 3, 64, 128))
    low_confidence = Boxes(
        torch.tensor([[9.0, 9, 9, 30], [5, 5, 30, 30]]), torch.tensor([1, 1]), torch.tensor([1, 0.1])
    )
    baseline, extended = (student(batch, [TARGETS[0], other]) for other in (TARGETS[1], low_confidence))
    assert sum(extended.losses.values()).item() == pytest.approx(sum(baseline.losses.values()).item())
    foreground = extended.classes.labels < 3
    pairs = zip(extended.classes.assigned[foreground].tolist(), extended.classes.labels[foreground].tolist())
    assert sorted(pairs) == [(0, 0), (1, 2), (3, 1)]


@pytest.mark.parametrize("model_type", MODEL_TYPES)
@torch.no_grad()
def test_inference_copy_has_no_batch_norms_and_equal_scores(model_type):
    adapter, batch = build_adapter(model_type), Batch.from_pixels(torch.rand(1, 3, 128, 128))
    fused = adapter.for_inference()
    assert [name for name, _ in fused.named_buffers() if name.endswith("running_var")] == []
    actual, expected = (variant.candidates(batch)[0].scores.sort(0).values for variant in (fused, adapter))
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize("model_type", ["detr", "rt_detr"])
def test_val_and_probe_accept_model_directory(model_type):
    build_adapter(model_type).save("model")
    scenes.write_scenes(Path("set"), "val", [scenes.render(0)])
    for command in ("val", "probe --images 1 --trials 2 --conf 0.01 --cam-conf 0"):
        arguments = [*command.split(), "--weights", "model", "--data", "set"]
        result = CliRunner().invoke(commands, arguments, catch_exceptions=False)
        assert result.exit_code == 0, result.stderr
    assert ("chooses its queries anew" in result.stdout) == (model_type == "rt_detr")


def test_unsupported_model_type_is_rejected():
    transformers.YolosConfig().save_pretrained("model")
    with pytest.raises(SfodkitError, match="yolos models are not supported"):
        Adapter.load("model")


def test_rt_detr_with_timm_backbone_has_four_stages():
    backbone = transformers.TimmBackboneConfig(backbone="resnet10t", out_indices=[2, 3, 4])
    config = transformers.RTDetrConfig(backbone_config=backbone, decoder_layers=1, num_queries=12)
    adapter = Adapter.wrap(transformers.RTDetrForObjectDetection(config), imgsz=128)
    with adapter.capture(adapter.facts.layers.stages) as feature_maps:
        adapter.predict([IMAGE])
    assert [level.shape[-1] for level in feature_maps.values()] == [32, 16, 8, 4]
