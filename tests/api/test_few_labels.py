"""From footage to a deployed model: `label`, `adapt --labelled`, thresholds and verdicts."""

import re
import shlex
from dataclasses import replace
from fractions import Fraction
from pathlib import Path

import families
import numpy as np
import pytest
import torch
from click.testing import CliRunner
from manual import ROOT
from runs import make_soft_boxes, read_results

from sfodkit import Adapter, adapt, label, open_dataset, predict, train
from sfodkit.api.tasks import make_task
from sfodkit.cli import commands
from sfodkit.config import AdaptSettings
from sfodkit.data import list_images, scenes
from sfodkit.data.dataset import subsample_evenly
from sfodkit.data.examples import build_examples
from sfodkit.data.io.video_writer import open_video_writer
from sfodkit.data.names import match_classes
from sfodkit.labelling.picking import pick_images
from sfodkit.methods.auto.labelled import LabelledAuto, compute_class_transfer, measure_rotation_invariance
from sfodkit.report.verdict import build_verdict
from sfodkit.selection.agreement import Reference
from sfodkit.selection.calibration import measure_drift

FAST_OPTIONS = {"synthesis_steps": 2, "trial_images": 4}


def write_video(name, seeds, repeats=1):
    with open_video_writer(Path(name), Fraction(10)) as write_frame:
        for seed in np.repeat(seeds, repeats):
            write_frame(scenes.render(int(seed)).pixels)
    return name


def rename_classes(dataset, names):
    """Return `dataset` with only the classes in the keys of `names`, renamed to its values."""
    samples = [
        replace(sample, objects=[replace(item, name=names[item.name]) for item in sample.objects if item.name in names])
        for sample in dataset.samples
    ]
    return replace(dataset, names=tuple(names.values()), samples=samples)


@pytest.mark.parametrize("format", ["yolo", "coco"])
def test_label_export_round_trips_without_duplicate_frames(tiny, format):
    result = label(tiny, write_video("clip.mp4", range(6), repeats=5), pick=8, format=format, out="set")
    dataset = open_dataset("set", "train")
    assert sorted(image.frame // 5 for image in result.boxes) == list(range(6))
    assert (len(dataset), dataset.names) == (6, tiny.names)
    assert dataset.count_objects().total() > 10
    for image, boxes in result.boxes.items():
        (sample,) = [sample for sample in dataset.samples if sample.image.path.stem.endswith(f"{image.frame:06}")]
        assert np.array([item.box for item in sample.objects]).reshape(-1, 4) == pytest.approx(boxes.xyxy, abs=0.02)
        assert np.abs(sample.image.read().astype(int) - image.read()).mean() < 4
    assert (
        "Model-labelled"
        in next(file for file in Path("set").rglob("*.*") if file.suffix in (".yaml", ".json")).read_text()
    )
    if format == "yolo":
        from ultralytics.data import YOLODataset
        from ultralytics.data.utils import check_det_dataset

        data = check_det_dataset("set/data.yaml")
        assert (
            sum(len(entry["cls"]) for entry in YOLODataset(data["train"], data=data).labels)
            == dataset.count_objects().total()
        )


def test_pick_prefers_rare_classes_and_distinct_scenes():
    def build_boxes(common, rare):
        return make_soft_boxes(*[[0, 0, 9, 9, 1, 0]] * common, *[[0, 0, 9, 9, 0, 1]] * rare)

    detections = [build_boxes(*counts) for counts in ((6, 0), (6, 0), (5, 0), (1, 0), (0, 2))]
    assert pick_images(detections, torch.eye(4)[[0, 0, 1, 2, 3]], 3) == [0, 2, 4]


@pytest.mark.slow
def test_few_labels_add_class_and_retain_unlabelled_class(tiny, streets):
    """People are labelled as a class that the model lacks, and cars are not labelled at all."""
    cars, names = tiny.with_classes([0]), {"person": "walker"}
    labelled = rename_classes(open_dataset(streets / "clear", "train").subsample_evenly(10), names)
    val = rename_classes(open_dataset(streets / "clear"), names | {"car": "car"})
    result = adapt(cars, streets / "clear", labelled=labelled, val=val, steps=150, batch=4, method_options=FAST_OPTIONS)
    assert result.adapter.names == ("car", "walker")
    assert result.after.classes["walker"].ap50 > 0.4 > 0.05 > result.before.classes["walker"].ap50
    assert result.after.classes["car"].ap50 > result.before.classes["car"].ap50 - 0.05
    assert read_results(result)["labelled"]["classes"] == ["walker"]


def test_supervised_teacher_scores_are_not_calibrated(tiny, streets):
    data = open_dataset(streets / "clear", "train").subsample_evenly(4)
    labelled = build_examples(data, match_classes(tiny.names, data.names))
    swapped_model, settings = (
        tiny.with_classes([1, 0]).configure(tiny.names),
        AdaptSettings.from_layers({"method_options": FAST_OPTIONS}),
    )
    method = LabelledAuto(
        replace(make_task(swapped_model, list_images(streets / "clear")[:20], settings), labelled=labelled)
    )
    method.start()
    detections = [make_soft_boxes([0, 0, 9, 9, 0.9, 0], [20, 0, 29, 9, 0.2, 0], [40, 0, 49, 9, 0.03, 0])]
    method.records.append({})  # the first round is over
    assert method.compute_targets(detections)[0].scores.tolist() == pytest.approx([1, 0.24])


@pytest.mark.slow
def test_rotation_invariance_separates_aerial_from_street_images(real_data):
    model = Adapter.load(real_data.parent / "models/yolo11n-coco.pt")
    drone, street = (
        measure_rotation_invariance(
            model, [image.read() for image in subsample_evenly(list_images(real_data / name), 10)]
        )
        for name in ("drone_ir", "dawn_fog")
    )
    assert street < 0.1 < 0.25 < drone


def test_class_transfer_maps_class_to_matched_label():
    """The classes are car, boat and bird. Only cars are labelled."""
    detections = make_soft_boxes([0, 0, 9, 9, 0, 0.9, 0], [20, 0, 29, 9, 0.2, 0.9, 0], [50, 0, 59, 9, 0, 0, 0.9])
    cars = make_soft_boxes([0, 0, 9, 9, 1, 0, 0], [20, 0, 29, 9, 1, 0, 0])
    transfer = compute_class_transfer(
        [detections, detections[2:]], [cars, cars[:0]], torch.tensor([True, False, False])
    )
    assert transfer.flatten().tolist() == pytest.approx([1, 0, 0, 1.62 / 1.92, 0.3 / 1.92, 0, 0, 0, 1])


def test_drift_shift_undoes_inflated_scores():
    probabilities, xyxy = (
        torch.linspace(0.06, 0.95, 200),
        torch.arange(200.0)[:, None] * 10 + torch.tensor([0, 0, 9, 9]),
    )
    ground_truth = make_soft_boxes(*torch.column_stack([xyxy, probabilities]).tolist())
    inflated = replace(ground_truth, scores=(ground_truth.scores.logit() + 1).sigmoid())
    drift = measure_drift(Reference([ground_truth]), [ground_truth], [inflated])
    assert drift.shift == pytest.approx(-1, abs=0.05)
    assert drift.adapted < drift.source == pytest.approx(drift.recalibrated, abs=0.005)
    assert measure_drift(Reference([ground_truth]), [ground_truth], [ground_truth]).shift == 0


def test_train_reports_accuracy_loss(tiny, streets):
    result = train(tiny, streets / "clear", val=streets / "clear", steps=3, lr=0.3)
    html = (result.folder / "report.html").read_text()
    assert result.after.map50 < result.before.map50
    assert "WORSE" in str(result)
    assert all(part in html for part in ('class="lead bad"', 'class="loss"', "Keep your former model"))


def test_unchanged_result_reports_cause_and_next_command(tiny, streets, few):
    result = adapt(tiny, few, val=streets / "foggy")
    assert "too few different images" in result.verdict
    assert result.next_command == "sfodkit label --weights MODEL --source few --pick 10 --out to_label"
    assert "AP50 before" not in str(result) + (result.folder / "report.html").read_text()
    config = {"weights": "my best.pt; rm x", "tgt": "a"}
    assert config["weights"] in shlex.split(build_verdict(read_results(result), config, Path("w.pt")).command)


@pytest.mark.slow
def test_verdict_recommends_larger_input_size_for_small_objects(tiny, streets):
    small, options = tiny.copy().configure(imgsz=128), {"steps": 1, "method_options": FAST_OPTIONS}
    images = list_images(streets / "clear")[:50]
    assert "input size of 184" in adapt(small, images, **options).verdict
    assert "input size" not in adapt(tiny, images, **options).verdict


def test_predict_writes_video_and_text_labels(tiny):
    result = predict(tiny, f"{write_video('clip.mp4', range(6))}:stride=2", save_conf=True)
    assert len(list_images(result.folder / "videos/clip.mp4")) == 3
    image, boxes = list(result.detections.items())[1]
    rows = np.loadtxt(result.folder / "labels/clip.mp4/000002.txt", ndmin=2)
    assert rows[:, 5] == pytest.approx(boxes.scores, abs=1e-5)
    assert rows[:, 3] * image.size()[1] == pytest.approx(boxes.sizes[:, 0], abs=1e-2)


@pytest.mark.slow
def test_tutorial_exports_onnx_from_video():
    from ultralytics.cfg import entrypoint

    families.build("yolo11n").save("yolo11n.pt")
    write_video("camera.mp4", range(12))
    blocks = re.findall(r"```sh\n(.*?)```", (ROOT / "docs/tutorial.md").read_text(), re.DOTALL)
    for program, *arguments in map(shlex.split, "".join(blocks).splitlines()):
        if program == "yolo":
            entrypoint(" ".join([program, *arguments, "simplify=False"]))
        elif program == "sfodkit":
            fast_options = {
                "adapt": ["steps=3", "method_options=synthesis_steps=1,replay_side=64,trial_images=2,max_views=2"]
            }.get(arguments[0], [])
            invocation = CliRunner().invoke(commands, [*arguments, *fast_options], catch_exceptions=False)
            assert invocation.exit_code == 0, invocation.stderr
            if arguments[0] == "label":  # stands for manual correction
                directory = Path(arguments[-1])
                directory.rename({"to_label": "corrected", "to_check": "checked"}[directory.name])
    assert Path("runs/adapt/weights/adapted.onnx").is_file()
    assert Path("runs/predict/videos/camera.mp4").is_file()
