import json
from dataclasses import replace
from pathlib import Path

import layouts
import numpy as np
import pytest
import torch
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from sfodkit import SfodkitError, evaluate, open_dataset, predict
from sfodkit.config import ValSettings
from sfodkit.data import ImageRef, Object, Sample
from sfodkit.data.names import match_classes
from sfodkit.metrics.comparison import average_over_classes, bootstrap_ap_changes, compute_teacher_terms
from sfodkit.metrics.evaluation import detect_dataset, get_scoring_nms_rule
from sfodkit.metrics.matching import GroundTruth
from sfodkit.metrics.precision import build_rankings, compute_average_precision
from sfodkit.metrics.scores import compute_scores
from sfodkit.metrics.thresholds import compute_confusion_matrix
from sfodkit.structures import Boxes

MATCH = match_classes(["car", "person"], ["car", "person"])
A, B, C, UNMATCHED_BOX = (0, 0, 10, 10), (20, 0, 30, 10), (40, 0, 80, 40), (90, 90, 99, 99)
parametrize_protocols = pytest.mark.parametrize("protocol", ["coco", "voc", "voc07"])


def score_boxes(objects, boxes, protocol="coco", labels=None):
    detections = Boxes.from_annotations(boxes, labels or [0] * len(boxes))
    detections = replace(detections, scores=torch.linspace(0.9, 0.5, len(boxes)))
    return compute_scores([GroundTruth.from_sample(Sample(None, objects), MATCH)], [detections], MATCH, protocol)


@pytest.mark.parametrize(
    ("protocol", "expected"), [("coco", (51 + 50 * 2 / 3) / 101), ("voc", 0.5 + 1 / 3), ("voc07", (6 + 5 * 2 / 3) / 11)]
)
def test_ap_with_duplicate_detection_matches_manual_value(protocol, expected):
    scores = score_boxes([Object("car", A), Object("car", B)], [A, A, B], protocol)
    assert scores.map50 == pytest.approx(expected)
    assert scores.left_out == {"person": "no objects in this split"}


@parametrize_protocols
@pytest.mark.parametrize("ignored", [Object("car", C, "crowd"), Object(None, C, "crowd")])
def test_detections_inside_crowd_are_ignored(protocol, ignored):
    assert score_boxes(
        [Object("car", A), ignored], [(45, 5, 55, 15), (60, 5, 70, 15), A], protocol
    ).map50 == pytest.approx(1)


@parametrize_protocols
def test_difficult_object_is_optional_and_absorbs_no_inner_box(protocol):
    objects = [Object("car", A), Object("car", C, "difficult")]
    values = [score_boxes(objects, boxes, protocol).map50 for boxes in ([A], [C, A], [(45, 5, 55, 15), A], [])]
    assert values == pytest.approx([1, 1, 0.5, 0])


def test_class_only_and_box_only_ap_separate_error_types():
    objects = [Object("car", A), Object("person", B)]
    swapped = score_boxes(objects, [A, B], labels=[1, 0])
    assert (swapped.map50, swapped.class_only_ap50, swapped.box_only_ap50) == pytest.approx((0, 0, 1))
    # The first box has its highest IoU with the car, so it is snapped to the car and becomes a false positive.
    objects = [Object("car", (0, 0, 10, 10)), Object("person", (0, 0, 10, 14))]
    confused = score_boxes(objects, [(0, 0, 10, 9), (0, 0, 10, 10)], labels=[1, 0])
    assert confused.class_only_ap50 == confused.map50 == pytest.approx(1)
    objects[1] = Object("person", (0, 3, 10, 15))
    shifted = score_boxes(objects, [(0, 1, 10, 12), (0, 0, 10, 10)], labels=[1, 0])
    assert (shifted.map50, shifted.class_only_ap50) == pytest.approx((1, 0.5))


def test_results_file_scores_match_pycocotools():
    rng, labels = np.random.default_rng(0), layouts.coco_json("")
    labels["images"] = [
        {"id": image_id, "file_name": layouts.image(f"{image_id}.jpg").name} for image_id in (3, 50, 51)
    ]
    labels["annotations"], results = [], []
    for annotation_id in range(1, 60):
        box = [*rng.uniform(3, 20, 2), *rng.uniform(8, 25, 2)]
        entry = {"image_id": int(rng.choice([3, 50, 51])), "category_id": 10 * (annotation_id % 3), "bbox": box}
        labels["annotations"].append(entry | {"id": annotation_id, "area": 9, "iscrowd": int(annotation_id % 10 == 0)})
        results.append(entry | {"bbox": (box + rng.normal(0, 1.5, 4)).tolist(), "score": rng.random()})
    ground_truth = COCO(layouts.write("labels.json", labels))
    expected = COCOeval(ground_truth, ground_truth.loadRes(str(layouts.write("results.json", results))), "bbox")
    expected.evaluate(), expected.accumulate(), expected.summarize()
    actual = evaluate(data="labels.json", predictions="results.json")
    assert (actual.map50_95, actual.map50) == pytest.approx(tuple(expected.stats[:2]), abs=1e-6)
    assert evaluate(data="labels.json", predictions=layouts.write("none.json", [])).map50 == 0
    with pytest.raises(SfodkitError, match="entry 1: image '4' is not in the dataset"):
        evaluate(data="labels.json", predictions=layouts.write("wrong.json", [results[0] | {"image_id": 4}]))


def test_predictions_file_scores_equal_model_scores(tiny, streets):
    result = predict(tiny, streets / "clear", conf=0.001)
    assert len(list(Path(result.folder, "images").iterdir())) == 48
    file = result.folder / "predictions.json"
    assert {"image_id", "category_id", "bbox", "score"} <= json.loads(file.read_text())[0].keys()
    expected = evaluate(tiny, streets / "clear")
    assert expected.map50 > 0.6
    assert evaluate(data=streets / "clear", predictions=file).map50 == pytest.approx(expected.map50, abs=1e-3)


@pytest.mark.slow
def test_kitti_checkpoint_reaches_reference_ap_on_bdd100k(real_data):
    scores = evaluate(real_data.parent / "models/yolo11n-kitti.pt", "bdd100k", datasets=real_data)
    assert scores.classes["car"].ap50 == pytest.approx(0.156, abs=0.01)
    assert scores.left_out["cyclist"] == "not in the dataset"


def generate_random_detections(count=12):
    generator = torch.Generator().manual_seed(0)
    ground_truths, detections = [], []
    for _ in range(count):
        objects = [Object("car", A), Object("person", B), Object("car", C, "crowd")]
        ground_truths.append(
            GroundTruth.from_sample(Sample(None, objects[: int(torch.randint(4, (), generator=generator))]), MATCH)
        )
        corners = torch.tensor([A, A, B, C, UNMATCHED_BOX]) + torch.rand(5, 4, generator=generator) * 3
        detections.append(
            Boxes(corners, torch.randint(2, (5,), generator=generator), torch.rand(5, generator=generator))
        )
    return ground_truths, detections


@parametrize_protocols
def test_weighted_ap_equals_ap_of_repeated_images(protocol):
    ground_truths, detections = generate_random_detections()
    repeats = np.array([1, 0, 3, 1, 2, 0, 1, 1, 0, 2, 1, 0])
    repeated = (
        [box_lists[index] for index in np.repeat(range(12), repeats)] for box_lists in (ground_truths, detections)
    )
    expected = compute_average_precision(*repeated, 2, protocol, [0.5])[:, 0]
    assert 0 < expected.min() < 1
    assert [
        ranking.compute_ap(repeats) for ranking in build_rankings(ground_truths, detections, 2, protocol)
    ] == pytest.approx(expected)


def test_bootstrap_ap_changes_are_paired():
    ground_truths, detections = generate_random_detections()
    baseline, perfect = (
        build_rankings(ground_truths, detections, 2, "voc"),
        build_rankings(ground_truths, ground_truths, 2, "voc"),
    )
    assert not average_over_classes(bootstrap_ap_changes(baseline, baseline)).any()
    low, high = np.quantile(average_over_classes(bootstrap_ap_changes(baseline, perfect)), [0.025, 0.975])
    assert 0 < low < 1 - np.mean([ranking.compute_ap() for ranking in baseline]) < high


def test_teacher_terms_match_manual_values():
    ground_truth = GroundTruth.from_sample(
        Sample(None, [Object("car", A), Object("car", B), Object("person", C), Object("car", UNMATCHED_BOX)]), MATCH
    )
    detections = Boxes.from_annotations([(0, 0, 12, 10), B, (40, 0, 80, 45)], [0, 1, 1])
    terms = compute_teacher_terms([ground_truth], [detections], [(50, 100)], MATCH.names)
    assert terms["class_hit_rates"] == pytest.approx({"car": 1 / 3, "person": 1})
    expected = 1 / 3, 1 / 4, (2 / 100 + 5 / 50) / 4
    assert (terms["hit_rate"], terms["miss_rate"], terms["box_deviation"]) == pytest.approx(expected)


@pytest.mark.parametrize(("box", "label", "hint"), [(A, 1, "wrong class"), (B, 0, "Almost nothing"), (A, 0, None)])
def test_near_zero_score_prints_hint(box, label, hint):
    text = str(score_boxes([Object("car", A)], [box], labels=[label]))
    assert hint in text if hint else "wrong class" not in text and "Almost" not in text


def test_precision_recall_and_confusion_matrix_match_manual_values():
    objects = [Object("car", A), Object("car", B), Object("person", C)]
    detections = replace(
        Boxes.from_annotations([A, UNMATCHED_BOX, B, C, UNMATCHED_BOX], [0] * 5),
        scores=torch.tensor([0.9, 0.8, 0.6, 0.2, 0.1]),
    )
    ground_truths = [GroundTruth.from_sample(Sample(None, objects), MATCH)]
    scores = compute_scores(ground_truths, [detections], MATCH, "coco")
    assert 0.2 < scores.conf <= 0.6
    assert (scores.classes["car"].precision, scores.classes["car"].recall) == pytest.approx((2 / 3, 1))
    assert (scores.recall, scores.f1) == pytest.approx((0.5, 0.4))
    assert compute_confusion_matrix(ground_truths, [detections], 2, 0.15).tolist() == [[2, 0, 0], [1, 0, 0], [1, 0, 0]]
    assert compute_confusion_matrix(ground_truths, [detections], 2, 0.7).tolist() == [[1, 0, 1], [0, 0, 1], [1, 0, 0]]


def test_detect_dataset_batches_equal_shapes_and_preserves_order(tiny, streets, monkeypatch):
    dataset, batches, get_candidates = open_dataset(streets / "clear", "val"), [], type(tiny).candidates
    samples = list(dataset.samples[:4])
    for index in (0, 2):
        portrait = samples[index].image.read()[:, :64]
        samples[index] = Sample(ImageRef(layouts.write(f"{index}.png", portrait)), [], portrait.shape[:2])
    unbatched = [tiny.predict([sample.image.read()], nms=get_scoring_nms_rule(tiny))[0] for sample in samples]
    monkeypatch.setattr(
        type(tiny), "candidates", lambda self, batch: batches.append(batch) or get_candidates(self, batch)
    )
    detections = detect_dataset(tiny, replace(dataset, samples=samples), MATCH, ValSettings(), batch_size=2)
    assert [len(batch.pixels) for batch in batches] == [2, 2]
    for actual, expected in zip(detections, unbatched, strict=True):
        assert torch.allclose(actual.xyxy[0], expected.xyxy[0], atol=0.01)
