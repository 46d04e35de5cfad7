"""Methods in their published form."""

import math
from collections import Counter
from types import SimpleNamespace

import families
import numpy as np
import pytest
import torch
import yaml
from families import assert_same_detections, render_street
from runs import Crash, crash_at_step, have_equal_weights, read_losses, read_results
from timm.models import VisionTransformer

from sfodkit import Adapter, Callback, SfodkitError, adapt, evaluate, probe
from sfodkit.data import list_images
from sfodkit.data.cache import ImageCache
from sfodkit.data.transforms.mosaics import Example
from sfodkit.data.transforms.whole_images import WholeImages
from sfodkit.methods.pets import compute_pets_losses
from sfodkit.methods.published import PublishedMethod
from sfodkit.priors import build_box_prior
from sfodkit.structures import Boxes, ClassTargets

PUBLISHED = {"as_published": True, "select": False, "threshold": 0.05}


class WeightRecorder(Callback):
    """Records one weight of the student and of the teacher at the start of each stage and after each step."""

    def __init__(self):
        self.starts, self.students, self.teachers = {}, [], []

    def on_train_start(self, progress):
        self.on_step_end(progress)

    def on_stage_start(self, progress):
        self.starts[progress.step] = get_last_weight(progress.student)

    def on_step_end(self, progress):
        self.students.append(get_last_weight(progress.student))
        self.teachers.append(get_last_weight(progress.teacher))


def get_last_weight(adapter):
    return list(adapter.parameters())[-1][-1].item()


def read_config(result):
    return yaml.safe_load((result.folder / "config.yaml").read_text())


@pytest.mark.slow
def test_focus_labels_whole_images_and_updates_ema_per_epoch(few, monkeypatch):
    canvases, predict = [], PublishedMethod.predict_pseudo_labels
    monkeypatch.setattr(
        PublishedMethod, "predict_pseudo_labels", lambda *args: canvases.append(args[1].size) or predict(*args)
    )
    options = PUBLISHED | {
        "method": "focus",
        "epochs": 2,
        "short_side": 64,
        "callbacks": [recorder := WeightRecorder()],
    }
    result = adapt(families.build("own-rcnn"), few, **options)
    assert canvases == [result.adapter.facts.input.get_canvas_size(list_images(few)[0].size())] * 12
    assert canvases[0][0] == 64
    assert {row["lr"] for row in read_losses(result)} == {1e-3}
    assert read_losses(result)[0].keys() >= {"clean", "distillation", "graph", "contrast"}
    assert len(set(recorder.teachers[:6])) == len(set(recorder.teachers[6:12])) == 1
    assert recorder.teachers[6] - recorder.teachers[0] == pytest.approx(
        0.1 * (recorder.students[6] - recorder.students[0]), rel=0.02
    )


def test_pets_exchanges_weights_and_decays_lr_after_warm_up(tiny, few):
    result = adapt(
        tiny,
        few,
        method="pets",
        batch=3,
        epochs=4,
        short_side=96,
        callbacks=[recorder := WeightRecorder()],
        **PUBLISHED,
    )
    assert [recorder.starts[step] for step in (2, 4, 6)] == [recorder.students[step] for step in (2, 0, 4)]
    assert [row["lr"] / 8e-4 for row in read_losses(result)] == pytest.approx([0.25, 0.5, 0.75, 1, 0.1, 0.1, 0.1, 0.1])


def test_pets_losses_match_closed_form():
    classes = ClassTargets(torch.tensor([[0.25, 0.75]]).log(), torch.tensor([0]), 1.0)
    output = SimpleNamespace(classes=classes, losses=dict.fromkeys(("class", "box", "rpn_objectness"), torch.ones(())))
    expected = {"class": 2 * 0.75**1.5 * math.log(4), "rpn_objectness": 2}
    assert compute_pets_losses(SimpleNamespace(output=output)) == pytest.approx(expected)


@pytest.mark.parametrize("method", ["pets", "simple-sfod"])
@pytest.mark.slow
def test_resumed_run_matches_uninterrupted_run(tiny, few, method, eager_saves):
    options = PUBLISHED | {"method": method, "batch": 2, "steps": 9, "lr": 0.1, "clean": True, "short_side": 96}
    with pytest.MonkeyPatch.context() as patch, pytest.raises(Crash):
        crash_at_step(patch, 7)
        adapt(tiny, few, out="stopped", **options)
    resumed = adapt(tiny, out="stopped", resume=True).adapter
    assert have_equal_weights(resumed, adapt(tiny, few, **options).adapter)
    assert not have_equal_weights(resumed, tiny)


def test_epoch_samples_each_image_once_with_boxes_and_prior(tiny, few):
    boxes, images = Boxes.from_annotations([[8, 8, 72, 40]], [0]), list_images(few)
    examples = [Example(image, boxes, build_box_prior(boxes, image.size())) for image in images]
    sampler = WholeImages(examples, ImageCache(tiny.facts.input), PublishedMethod.augmentation)
    batches = [sampler.build_batch(2, (0, index)) for index in (4, 5, 6)]
    assert Counter(int(pixels.sum()) for b in batches for pixels in b.weak) == Counter(
        int(i.read().sum()) for i in images
    )
    assert not any(torch.equal(batch.pixels, batch.weak) for batch in batches)
    targets = [
        (prior, image_boxes.xyxy[0]) for batch in batches for prior, image_boxes in zip(batch.priors, batch.targets)
    ]
    assert len({float(box[0]) for _, box in targets}) == 2
    for prior, box in targets:
        rows, columns = np.nonzero(prior.numpy() > 0.5)
        assert 4 * np.array([columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]) == pytest.approx(box, abs=4)


def test_paper_recipe_defaults_to_published_form(tiny, few):
    options = {"recipe": "cityscapes-to-foggy", "method": "simple-sfod", "steps": 1, "imgsz": 256, "threshold": 0.01}
    published, default = (read_config(adapt(tiny, few, as_published=flag, **options)) for flag in (None, False))
    keys = "as_published", "batch", "lr", "prior"
    assert [published[key] for key in keys] == [True, 4, 0.0025, "grounded-sam"]
    assert [default[key] for key in keys] == [False, 8, None, "boxes"]
    for unused_options in (
        {"as_published": True},
        {"method": "pets", "as_published": True, "rounds": 2},
        {"val_every": 2},
    ):
        with pytest.raises(SfodkitError, match="would have no effect"):
            adapt(tiny, few, **unused_options)
    with pytest.raises(SfodkitError, match="--short-side would have no effect"):
        adapt(families.build("yolo11n"), few, short_side=600)


@pytest.mark.slow
def test_val_every_survives_resume_and_keeps_weights(tiny, streets, few, eager_saves):
    options, val = {"method": "mean-teacher", "steps": 5, "batch": 2, "select": False}, streets / "foggy"
    with pytest.MonkeyPatch.context() as patch, pytest.raises(Crash):
        crash_at_step(patch, 3)
        adapt(tiny, few, val=val, val_every=2, out="watched", **options)
    resumed = adapt(tiny, out="watched", resume=True)
    curve = read_results(resumed)["val_curve"]
    assert [row["step"] for row in curve] == [0, 2, 4, 5]
    assert curve[-1]["map50"] == pytest.approx(evaluate(resumed.weights, val).map50)
    assert have_equal_weights(resumed.adapter, adapt(tiny, few, **options).adapter)


@pytest.mark.parametrize(("arch", "stride"), [("frcnn-r50-c4", 16), ("frcnn-vgg16-bn-s32", 32), ("frcnn-vitdet", 16)])
@pytest.mark.slow
def test_paper_architecture_predicts_adapts_and_reloads(arch, stride, few, streets, monkeypatch):
    monkeypatch.setattr("sfodkit.adapters._torchvision.vitdet.WIDTH", 48)
    adapter = families.build(arch)
    adapter.model.roi_heads.fg_bg_sampler.batch_size_per_image = 16
    adapter.model.rpn._post_nms_top_n = {"training": 16, "testing": 16}
    with adapter.capture([adapter.facts.layers.last]) as feature_maps:
        (actual,) = adapter.predict([render_street()], 0.02)
    assert [level.shape[-1] for level in feature_maps.values()] == [128 // stride]
    assert_same_detections(actual, families.predict_with_stock_library(adapter, render_street(), 0.02))
    result = adapt(adapter, few, method="irg", steps=1, imgsz=128, **PUBLISHED)
    assert Adapter.load(result.weights).facts.arch == Adapter.wrap(adapter.model).facts.arch == arch
    assert not have_equal_weights(result.adapter, adapter)
    if arch == "frcnn-r50-c4":
        assert have_equal_weights(result.adapter.model.backbone.layer1, adapter.model.backbone.layer1)
    if arch == "frcnn-vitdet":
        assert (
            probe(adapter, streets / "clear", images=1, probes="swap", trials=2).results["overview"][0]["images"] == 1
        )


def test_vitdet_loads_plain_vit_weights(monkeypatch):
    plain = VisionTransformer(embed_dim=48, num_classes=0)
    monkeypatch.setattr("sfodkit.adapters._torchvision.vitdet.WIDTH", 48)
    monkeypatch.setattr("sfodkit.adapters._torchvision.vitdet.create_timm_model", lambda _: plain)
    body = Adapter.create("frcnn-vitdet", ["car"]).model.backbone.body
    assert torch.equal(body.stage4[2].attn.qkv.weight, plain.blocks[11].attn.qkv.weight)
    assert torch.equal(body.patches.projection.weight, plain.patch_embed.proj.weight)
    assert torch.cosine_similarity(body.patches.positions[0, 0, 0], plain.pos_embed[0, 1], dim=0) > 0.9
