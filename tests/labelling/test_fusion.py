import pytest
import torch
from families import render_street
from runs import make_boxes, make_soft_boxes

from sfodkit.labelling import Ensemble, Member
from sfodkit.labelling.fusion import fuse_soft, fuse_views
from sfodkit.labelling.thresholds import compute_count_thresholds, count_boxes_per_image
from sfodkit.methods.mean_teacher import MeanTeacher


def test_fuse_views_averages_scores():
    fused = fuse_views(
        [make_boxes([0, 0, 10, 10, 0, 0.9], [50, 0, 60, 10, 1, 0.6]), make_boxes([0, 0, 10, 14, 0, 0.3]), make_boxes()]
    )
    assert fused.scores.tolist() == pytest.approx([0.4, 0.2])
    torch.testing.assert_close(fused.xyxy, torch.tensor([[0.0, 0, 10, 11], [50, 0, 60, 10]]))


def test_fuse_views_keeps_one_class_per_object():
    assert fuse_views([make_boxes([0, 0, 10, 10, 0, 0.4], [0, 0, 10, 10, 1, 0.6])]).labels.tolist() == [1]


def test_ensemble_maps_flipped_views_back_to_image_coordinates(tiny):
    image = render_street(3)
    fused, expected = (
        Ensemble([Member(tiny, view) for view in MeanTeacher.views])([image])[0],
        tiny.predict([image])[0],
    )
    assert fused.scores[0] > 0.34  # above the maximum that a single view can contribute
    assert (fused.xyxy[0] - expected.xyxy).abs().amax(1).min() < 5


def test_thresholds_keep_box_count_per_class():
    detections = [
        make_boxes(*([0, 0, 9, 9, label, score] for label in (0, 1, 2) for score in (0.9, 0.6, 0.2, 0.06)))
    ] * 2
    target_counts = torch.tensor([1.0, 3.0, 4.0, 0.0])
    thresholds = compute_count_thresholds(detections, target_counts, torch.full((4,), 0.3))
    assert thresholds.tolist() == pytest.approx([0.9, 0.2, 0.1, 0.3])
    assert count_boxes_per_image(detections, thresholds).tolist() == [1, 3, 3, 0]


def test_unanimous_fusion_keeps_only_boxes_with_same_class_in_all_views():
    first = make_boxes([0, 0, 10, 10, 0, 0.9], [50, 0, 60, 10, 1, 0.9], [80, 0, 90, 10, 0, 0.9])
    second = make_boxes([0, 0, 10, 14, 0, 0.3], [50, 0, 60, 10, 0, 0.9])
    fused = fuse_views([first, second], unanimous=True)
    assert (fused.xyxy.tolist(), fused.scores.tolist()) == ([[0, 0, 10, 11]], [pytest.approx(0.6)])


def test_soft_fusion_keeps_scores_of_all_classes_when_views_disagree():
    first = make_soft_boxes([0, 0, 10, 10, 0.6, 0.0], [50, 0, 60, 10, 0.2, 0.0], [70, 0, 70, 10, 0.9, 0.0])
    second = make_soft_boxes([0, 0, 10, 13, 0.0, 0.3])
    fused = fuse_soft([first, second, second[:0], second[:0]], power=2)
    torch.testing.assert_close(fused.class_scores, torch.tensor([[0.3, 0.15], [0.1, 0]]))
    torch.testing.assert_close(fused.xyxy, torch.tensor([[0.0, 0, 10, 11], [50, 0, 60, 10]]))
    assert len(fuse_soft([second[:0]] * 2, power=2)) == 0
