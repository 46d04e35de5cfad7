"""`evaluate` and `predict` on comparisons, dense images, border boxes, cut predictions and deleted files."""

import json
from dataclasses import replace
from fractions import Fraction
from pathlib import Path

import layouts
import numpy as np
import pytest
import torch
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from sfodkit import SfodkitError, evaluate, open_dataset, predict
from sfodkit.config import ValSettings
from sfodkit.data import ImageRef
from sfodkit.data.fingerprints import TrainingRecord
from sfodkit.data.io.video_writer import open_video_writer
from sfodkit.data.names import match_classes
from sfodkit.inputs import NO_RESIZE
from sfodkit.metrics.evaluation import merge_class_matches
from sfodkit.metrics.input_size import align_input_sizes
from sfodkit.metrics.validation import validate
from sfodkit.structures import Candidates


@pytest.fixture(scope="module")
def dataset(streets):
    return open_dataset(streets / "clear", "val").subsample_evenly(12)


def write_labels(boxes, size=(256, 256), crowd_indices=()):
    """Write one image and labels.json, which has a car for each xywh box."""
    layouts.write("1.png", np.zeros((*size, 3), np.uint8))
    annotations = [
        {"id": index + 1, "image_id": 1, "category_id": 1, "bbox": box, "area": 9, "iscrowd": index in crowd_indices}
        for index, box in enumerate(boxes)
    ]
    images, categories = [{"id": 1, "file_name": "1.png"}], [{"id": 1, "name": "car"}]
    return layouts.write("labels.json", {"images": images, "annotations": annotations, "categories": categories})


def write_predictions(boxes, scores):
    entries = [{"image_id": 1, "category_id": 1, "bbox": box, "score": score} for box, score in zip(boxes, scores)]
    return layouts.write("predictions.json", entries)


def build_grid(object_count):
    return [[index % 20 * 12, index // 20 * 12, 10, 10] for index in range(object_count)]


def compute_pycocotools_ap(max_detections):
    """Return mAP50 and mAP50-95 of predictions.json on labels.json."""
    ground_truth = COCO("labels.json")
    evaluation = COCOeval(ground_truth, ground_truth.loadRes("predictions.json"), "bbox")
    evaluation.params.maxDets, evaluation.params.areaRng = [max_detections], [[0, 1e10]]
    evaluation.evaluate()
    evaluation.accumulate()
    return evaluation.eval["precision"][0].mean(), evaluation.eval["precision"].mean()


@pytest.mark.parametrize(("prediction_height", "expected_map50"), [(150, 1), (40, 0)])
def test_box_that_crosses_border_is_scored_unclipped(prediction_height, expected_map50):
    labels = write_labels([[-5, 60, 40, 150]], size=(100, 200))
    scores = evaluate(data=labels, predictions=write_predictions([[-5, 60, 40, prediction_height]], [0.9]))
    assert scores.map50 == pytest.approx(expected_map50)
    assert (scores.map50, scores.map50_95) == pytest.approx(compute_pycocotools_ap(100))


@pytest.mark.parametrize(("object_count", "expected_cap"), [(100, 100), (150, 500)])
def test_detection_cap_follows_density_and_agrees_with_pycocotools(object_count, expected_cap):
    generator = np.random.default_rng(0)
    boxes = np.hstack([generator.uniform(0, 120, (object_count, 2)), generator.uniform(15, 25, (object_count, 2))])
    labels = write_labels([*boxes.tolist(), [0, 0, 40, 40]], crowd_indices=[object_count])
    noisy_boxes = np.tile(boxes, (2, 1)) + generator.normal(0, 2, (2 * object_count, 4))
    predictions = write_predictions(noisy_boxes.tolist(), generator.random(len(noisy_boxes)))
    scores = evaluate(data=labels, predictions=predictions)
    assert scores.max_detections == expected_cap
    assert f"{expected_cap} detections per image and class" in str(scores)
    assert (scores.map50, scores.map50_95) == pytest.approx(compute_pycocotools_ap(expected_cap), abs=1e-6)


def test_nms_limit_does_not_bind_on_dense_image(tiny, monkeypatch):
    boxes = torch.tensor(build_grid(350)).float()
    boxes[:, 2:] += boxes[:, :2]
    candidates = Candidates(torch.tensor([[0.9, 0.0]] * len(boxes)), boxes[:, None])
    monkeypatch.setattr(type(tiny), "candidates", lambda self, batch: [candidates])
    scores = evaluate(tiny, write_labels(build_grid(350)))
    assert (scores.map50, scores.box_only_ap50, scores.nms_limit) == pytest.approx((1, 1, 1100))
    assert evaluate(tiny, write_labels(build_grid(100))).nms_limit == tiny.facts.nms.limit


@pytest.mark.parametrize(("min_score", "expected_cutoff"), [(0.6, 0.6), (0.05, 0.05), (0.0012, None)])
def test_predictions_cut_at_threshold_are_reported(min_score, expected_cutoff):
    boxes = build_grid(2)
    scores = evaluate(data=write_labels(boxes), predictions=write_predictions(boxes, [0.9, min_score]))
    assert scores.score_cutoff == expected_cutoff
    assert ("cut at a confidence threshold" in str(scores)) == (expected_cutoff is not None)
    assert min_score - 0.011 < scores.conf <= min_score


def test_empty_predictions_are_reported():
    scores = evaluate(data=write_labels(build_grid(2)), predictions=write_predictions([], []))
    assert (scores.map50, scores.detections) == (0, 0)
    assert "The predictions have no detection" in str(scores)


def test_model_does_not_beat_its_own_cut_predictions(tiny, dataset):
    detections = tiny.predict([sample.image.read() for sample in dataset.samples])
    median_score = round(float(torch.cat([boxes.scores for boxes in detections]).median()), 3)
    predictions = predict(tiny, dataset, conf=median_score).folder / "predictions.json"
    scores = evaluate(data=dataset, predictions=predictions, compare=tiny)
    assert scores.map50 < evaluate(tiny, dataset).map50 - 0.05
    assert scores.compared["change"] == pytest.approx(0, abs=1e-3)


@pytest.mark.parametrize(("imgsz", "expected_imgsz"), [(None, 256), (192, 192)])
def test_compare_uses_one_input_size_and_names_both_files(tiny, dataset, imgsz, expected_imgsz):
    tiny.save("large.pt")
    tiny.copy().configure(imgsz=64).save("small.pt")
    scores = evaluate("large.pt", dataset, compare="small.pt", imgsz=imgsz)
    assert (scores.imgsz, scores.compared["change"]) == (expected_imgsz, 0)
    assert scores.map50 == evaluate("large.pt", dataset, imgsz=imgsz).map50
    assert all(
        text in scores.format_comparison() for text in ("large.pt", "small.pt", f"both at imgsz {expected_imgsz}")
    )


def test_input_sizes_align_across_resize_rules(tiny, dataset):
    adapters = [tiny.copy().configure(short_side=50), tiny.copy()]
    adapters[1].facts = replace(tiny.facts, input=replace(tiny.facts.input, centred=True, stride=32))
    samples = [replace(dataset.samples[0], size=(100, 200))]
    assert align_input_sizes(adapters, samples) == 128
    assert [adapter.facts.input.fit((100, 200)) for adapter in adapters] == [(64, 128)] * 2


def test_input_size_of_model_that_does_not_resize_is_image_size(tiny, dataset):
    adapter = tiny.copy()
    adapter.facts = replace(tiny.facts, input=replace(tiny.facts.input, bounds=NO_RESIZE))
    assert align_input_sizes([adapter, tiny.copy()], [replace(dataset.samples[0], size=(100, 200))]) == 200


def test_compare_keeps_class_that_only_one_model_has(tiny, dataset):
    car_only, expected = tiny.with_classes([0]), evaluate(tiny, dataset)
    expected_change = expected.classes["person"].ap50 / 2
    class_removed = evaluate(tiny, dataset, compare=car_only, out="report")
    class_added = evaluate(car_only, dataset, compare=tiny)
    assert class_removed.classes == expected.classes
    assert class_removed.compared["missing_classes"] == class_added.missing_classes == ["person"]
    assert (class_added.compared["change"], -class_removed.compared["change"]) == pytest.approx([expected_change] * 2)
    assert "person" not in class_added.left_out
    low, high = class_removed.compared["interval"]
    assert low <= class_removed.compared["change"] <= high < 0
    assert "The compared model is worse" in Path(class_removed.report).read_text()


def test_scores_equality_ignores_model_name(tiny, dataset):
    actual = evaluate(tiny, dataset)
    assert actual.model == "the in-memory tiny passed as `model`"
    assert actual == validate({"after": tiny}, dataset, ValSettings())[0]["after"]


def test_compare_resolves_class_indices_with_first_model(tiny, dataset):
    scores = evaluate(tiny, dataset, compare=tiny.with_classes([1, 0]), classes=[0])
    assert (list(scores.classes), scores.compared["change"]) == (["car"], pytest.approx(0, abs=1e-6))


def test_compare_rejects_models_that_group_classes_differently():
    matches = [match_classes([name], ["car", "vehicle"]) for name in ("car", "automobile")]
    with pytest.raises(SfodkitError, match="class 'car' counts as 'car' for one model and as 'vehicle'"):
        merge_class_matches(*matches)


def copy_dataset(dataset):
    paths = [layouts.write(f"images/{index}.png", sample.image.read()) for index, sample in enumerate(dataset.samples)]
    return replace(
        dataset, samples=[replace(sample, image=ImageRef(path)) for sample, path in zip(dataset.samples, paths)]
    )


def copy_with_training_record(adapter, samples):
    trained = adapter.copy()
    trained.training_record = TrainingRecord.from_images(sample.image for sample in samples).encode()
    return trained


def test_copies_of_either_models_training_images_are_excluded(tiny, dataset):
    first, second = (copy_with_training_record(tiny, dataset.samples[start : start + 2]) for start in (0, 2))
    copies = copy_dataset(dataset)
    scores = evaluate(first, copies, compare=second)
    assert (scores.images, scores.excluded_images, scores.seen_images) == (8, 4, 0)
    assert scores.classes == evaluate(tiny, replace(dataset, samples=dataset.samples[4:])).classes
    predictions = predict(tiny, copies, conf=0.001).folder / "predictions.json"
    scores = evaluate(data=copies, predictions=predictions, compare=second)
    assert (scores.images, scores.compared["change"]) == (10, pytest.approx(0, abs=1e-3))


@pytest.mark.parametrize(("split", "seen_count"), [("val", 12), ("train", 2)])
def test_scored_training_images_are_not_presented_as_held_out(tiny, dataset, split, seen_count):
    trained = copy_with_training_record(tiny, dataset.samples[:seen_count])
    scores = evaluate(trained, replace(copy_dataset(dataset), split=split))
    assert (scores.images, scores.seen_images) == (12, seen_count)
    assert "not held out" in str(scores)


def delete_after_forward_pass(monkeypatch, adapter, path):
    get_candidates = type(adapter).candidates

    def get_candidates_and_delete(self, batch):
        Path(path).unlink(missing_ok=True)
        return get_candidates(self, batch)

    monkeypatch.setattr(type(adapter), "candidates", get_candidates_and_delete)


@pytest.mark.parametrize("index", [0, 11], ids=["before the second model reads it", "before either model reads it"])
def test_deleted_image_is_skipped_for_both_models(tiny, dataset, monkeypatch, index):
    dataset = copy_dataset(dataset)
    expected = evaluate(tiny, replace(dataset, samples=dataset.samples[:index] + dataset.samples[index + 1 :]), batch=1)
    first, second = tiny.copy(), tiny.copy()
    for_inference = type(tiny).for_inference

    def prepare_and_delete(self, *arguments):
        prepared.append(self)
        if len(prepared) == (1 if index else 2):
            Path(f"images/{index}.png").unlink()
        return for_inference(self, *arguments)

    prepared = []
    monkeypatch.setattr(type(tiny), "for_inference", prepare_and_delete)
    scores = evaluate(first, dataset, compare=second, batch=1)
    assert (scores.images, scores.classes, scores.compared["change"]) == (11, expected.classes, 0)
    assert f"Skipped 1 unreadable image(s): images/{index}.png" in str(scores)
    assert (
        validate({"before": first, "after": second}, dataset, ValSettings(batch=1))[0]["after"].classes
        == scores.classes
    )


def test_evaluate_rejects_dataset_whose_images_are_all_deleted(tiny):
    dataset = open_dataset(write_labels(build_grid(1)))
    Path("1.png").unlink()
    with pytest.raises(SfodkitError, match="1 of 1 images are unreadable"):
        evaluate(tiny, dataset)


@pytest.mark.parametrize("deleted_name", ["z.png", "z.mp4"])
def test_predict_skips_file_that_is_deleted_during_run(tiny, dataset, monkeypatch, deleted_name):
    copy_dataset(dataset)
    pixels = dataset.samples[0].image.read()
    layouts.write("z.png", pixels)
    with open_video_writer(Path("z.mp4"), Fraction(10)) as add_frame:
        add_frame(pixels)
    delete_after_forward_pass(monkeypatch, tiny, deleted_name)
    result = predict(tiny, ["images", deleted_name], batch=1)
    assert len(result.detections) == len(list(result.folder.glob("images/images/*"))) == 12
    assert [deleted_name in message for message in result.skipped] == [True]
    assert json.loads((result.folder / "predictions.json").read_text())


@pytest.mark.parametrize("parameter", ["model", "data", "predictions", "compare"])
def test_evaluate_rejects_list_of_arrays(tiny, dataset, parameter):
    arguments = {"model": None if parameter == "predictions" else tiny, "data": dataset}
    with pytest.raises(SfodkitError, match="list"):
        evaluate(**arguments | {parameter: [np.zeros((8, 8, 3), np.uint8)] * 2})
