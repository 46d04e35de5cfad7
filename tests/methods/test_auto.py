from dataclasses import replace
from pathlib import Path

import families
import layouts
import numpy as np
import pytest
import torch
from runs import have_equal_weights, read_losses, read_results
from study_data import write_static_clip

from sfodkit import Adapter, Callback, adapt, evaluate
from sfodkit.data import list_images, scenes
from sfodkit.data.dataset import subsample_evenly
from sfodkit.data.io.images import write_image
from sfodkit.engine.trainer import Trainer
from sfodkit.selection.calibration import shift_class_biases

pytestmark = pytest.mark.slow
FAST_OPTIONS = {"synthesis_steps": 2, "trial_images": 4}


def test_auto_gains_in_fog_and_reports_selection(tiny, streets, monkeypatch):
    monkeypatch.setattr("sfodkit.selection.calibration.MIN_BOXES", 1)  # the source has few detections in fog
    result = adapt(tiny, streets / "foggy", val=streets / "foggy", steps=160, keep_candidates=True)
    results = read_results(result)
    selected_name = results["selection"]["chosen"]
    assert result.changed
    assert result.after.map50 > result.before.map50 + 0.2
    assert f"Selected {selected_name} without labels" in result.summary
    candidate = Adapter.load(result.folder / f"weights/candidates/{selected_name}.pt")
    before, after = results["at_usual_conf"].values()
    assert have_equal_weights(shift_class_biases(candidate, [0, 1], results["precision"]["shift"]), result.adapter)
    assert after["recall"] > before["recall"]
    names = [entry["candidate"] for entry in results["selection"]["candidates"]]
    assert names == ["source", "average-25", "average-50", "step-160"]
    low, high = results["change_intervals"]["mean"]
    assert 0 < low < result.after.map50 - result.before.map50 < high
    assert results["teacher"]["after"]["miss_rate"] < results["teacher"]["before"]["miss_rate"]
    html = (result.folder / "report.html").read_text()
    for text in (
        "Model selection",
        "Channel-mean maps",
        "95% confidence interval",
        "Box-only",
        "box deviation",
        "Pseudo-labels",
    ):
        assert text in html


def test_auto_gains_with_hard_labels(tiny, streets):
    model = tiny.copy()
    model.facts = replace(model.facts, soft_targets=False)
    result = adapt(model, streets / "foggy", val=streets / "foggy", steps=80, method_options=FAST_OPTIONS)
    assert result.after.map50 > result.before.map50 + 0.1


@pytest.mark.parametrize("family", ["yolo11n", "frcnn-r18", "frcnn-vgg16", "effdet-d0"])
def test_auto_applies_class_distillation_and_replay_losses(family, few, monkeypatch):
    monkeypatch.setattr("sfodkit.selection.profile.MIN_PRESENT_OBJECT_COUNT", 1e9)  # every class is absent
    model = Adapter.wrap(families.build(family), imgsz=128)
    if family.startswith("frcnn"):
        model.model.roi_heads.fg_bg_sampler.batch_size_per_image = 16
        model.model.rpn._post_nms_top_n = {"training": 16, "testing": 16}
    options = {"synthesis_steps": 1, "replay_side": 64, "zooms": [0.7, 1], "max_views": 2, "replay_batch": 1}
    settings = {"steps": 2, "batch": 2, "threshold": 0.01, "select": False, "bn": "freeze", "precision": "fp32"}
    result = adapt(model, list_images(few)[:2], method_options=options, **settings)
    first, second = read_losses(result)
    assert first["replay"] == pytest.approx(0, abs=1e-3)  # the student is still the source
    assert second["replay"] > first["replay"]
    assert first["class"] > 0
    assert second["anchor"] > 0
    if family.startswith("frcnn"):  # EfficientDet has stochastic depth, and a random YOLO's scores saturate
        assert first["anchor"] == pytest.approx(0, abs=1e-6)
    assert all(map(torch.equal, result.adapter.buffers(), model.buffers()))


def test_teacher_and_result_keep_accuracy_without_shift(tiny, streets):
    result = adapt(
        tiny, streets / "clear", val=streets / "clear", steps=40, method_options=FAST_OPTIONS, keep_candidates=True
    )
    teacher = Adapter.load(result.folder / "weights/candidates/step-40.pt")
    assert not have_equal_weights(teacher, tiny)
    assert evaluate(teacher, streets / "clear").map50 > result.before.map50 - 0.03
    assert result.after.map50 > result.before.map50 - 0.01


def test_selector_rejects_degraded_teacher(tiny, streets):
    options = {"steps": 6, "lr": 1, "method_options": FAST_OPTIONS, "keep_candidates": True}
    result = adapt(tiny, streets / "clear", val=streets / "clear", **options)
    teacher_scores = evaluate(result.folder / "weights/candidates/step-6.pt", streets / "clear")
    assert teacher_scores.map50 < result.before.map50 - 0.1
    assert have_equal_weights(result.adapter, tiny)


@pytest.mark.parametrize("count", [1, 3, 20])
def test_auto_keeps_accuracy_with_few_images(tiny, streets, count):
    result = adapt(
        tiny, list_images(streets / "foggy")[:count], val=streets / "foggy", batch=4, method_options=FAST_OPTIONS
    )
    assert result.after.map50 >= result.before.map50 - 0.01
    assert ("scene(s)" in result.summary) == have_equal_weights(result.adapter, tiny) == (count < 8)


@pytest.mark.parametrize(
    ("corruption", "few_classes", "expected_bn"),
    [("statistics", 2, "adapt"), ("bias", 2, "freeze"), ("statistics", 1, "freeze")],
)
def test_adabn_applies_only_when_it_helps_underconfident_few_class_model(
    tiny, streets, corruption, few_classes, expected_bn
):
    model = tiny.copy()
    if corruption == "statistics":
        model.model.stages[3][1].running_var *= 30
    else:
        model.model.head.bias.data[:2] -= 5
    options = FAST_OPTIONS | {"few_classes": few_classes}  # compared with the class count before pruning
    result = adapt(
        model,
        list_images(streets / "clear")[:24],
        steps=2,
        classes="car",
        select=False,
        threshold=0.01,
        method_options=options,
    )
    assert read_results(result)["bn"] == expected_bn
    assert all(map(torch.equal, result.adapter.buffers(), model.buffers())) == (expected_bn == "freeze")


def test_empty_images_leave_model_unchanged(tiny):
    for seed in range(30):
        layouts.write(f"empty/{seed}.png", np.ascontiguousarray(scenes.render(seed).pixels[:30]))
    result = adapt(tiny, "empty", steps=20, method_options="min_scenes=1")
    assert (result.changed, read_losses(result)) == (False, [])
    assert "objects" in result.summary
    assert have_equal_weights(result.adapter, tiny)


def test_clip_with_few_scenes_leaves_model_unchanged(tiny, streets):
    rng = np.random.default_rng(0)
    for scene, image in enumerate(list_images(streets / "foggy")[:4]):
        for frame in range(25):
            pixels = np.roll(image.read(), frame // 8, axis=1) * rng.uniform(0.9, 1) + rng.normal(0, 2, (1, 256, 3))
            layouts.write(f"clip/{scene}-{frame:02}.png", pixels.clip(0, 255).astype(np.uint8))
    result = adapt(tiny, "clip")
    assert not result.changed
    assert read_results(result)["distinct_images"]["scenes"] <= 4


def test_classes_prunes_model_without_training(tiny, few):
    result = adapt(tiny, few, classes="person")
    assert (result.changed, result.trained, result.adapter.names) == (True, False, ("person",))
    assert "class ids are now 0=person" in result.verdict


@pytest.mark.parametrize(
    ("few_classes", "classes", "expected"), [(1, "car", True), (1, None, False), (2, "car", False)]
)
def test_strong_pruned_model_uses_replay(tiny, streets, few_classes, classes, expected):
    options, images = FAST_OPTIONS | {"few_classes": few_classes}, list_images(streets / "clear")[:24]
    result = adapt(tiny, images, steps=1, classes=classes, select=False, method_options=options)
    assert ("replay" in read_losses(result)[0]) == expected


def corrupt_models_at(monkeypatch, *steps):
    """Suppress all detections of student and teacher after each of `steps`."""
    original_take_step = Trainer.run_step

    def run_step(trainer, *arguments):
        requests = original_take_step(trainer, *arguments)
        if trainer.step in steps:
            for adapter in (trainer.student, trainer.teacher):
                adapter.model.head.bias.data[:2] -= 30
        return requests

    monkeypatch.setattr(Trainer, "run_step", run_step)


def test_diverged_teacher_rolls_back_to_last_checkpoint(tiny, streets, monkeypatch):
    starts = {}

    class StageStartRecorder(Callback):
        def on_stage_start(self, progress):
            starts[progress.step] = progress.student.copy(), progress.teacher.copy()

    corrupt_models_at(monkeypatch, 40)
    images = list_images(streets / "clear")[:40]
    result = adapt(
        tiny, images, steps=60, rounds=3, batch=2, callbacks=[StageStartRecorder()], method_options=FAST_OPTIONS
    )
    rounds, lrs = read_results(result)["rounds"], [row["lr"] for row in read_losses(result)]
    assert ["rolled_back" in entry for entry in rounds] == [False, False, True]
    assert "agreement with the source's ensemble fell" in rounds[2]["rolled_back"]
    assert all(have_equal_weights(model, starts[20][1]) for model in starts[40])
    assert lrs[40] / lrs[39] == pytest.approx(0.5, abs=0.04)


def test_second_divergence_stops_run(tiny, streets, monkeypatch):
    corrupt_models_at(monkeypatch, 5, 10)
    result = adapt(tiny, list_images(streets / "clear")[:40], steps=40, rounds=8, batch=2, method_options=FAST_OPTIONS)
    assert (len(read_losses(result)), result.changed) == (10, False)


def test_step_count_ignores_duplicate_images(tiny, streets):
    result = adapt(
        tiny,
        list_images(streets / "clear")[:20] * 2,
        select=False,
        batch=2,
        method_options=FAST_OPTIONS | {"steps_per_root_image": 2},
    )
    assert len(read_losses(result)) == 10


def test_static_clip_is_rejected(real_data):
    write_static_clip(list_images(real_data / "carla"), Path("clip.mp4"))
    result = adapt(real_data / "../models/yolo11n-kitti.pt", "clip.mp4")
    assert not result.changed
    assert read_results(result)["distinct_images"]["scenes"] <= 4


def test_real_images_without_objects_are_rejected(real_data):
    for index, image in enumerate(subsample_evenly(list_images(real_data / "kitti"), 200)):
        pixels = image.read()
        write_image(Path(f"sky/{index}.png"), pixels[: len(pixels) // 3])
    result = adapt(real_data / "../models/yolo11n-kitti.pt", "sky", steps=1, method_options={"trial_images": 8})
    assert "as on images without objects" in result.summary
