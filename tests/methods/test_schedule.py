from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from runs import make_soft_boxes

from sfodkit.config import AdaptSettings
from sfodkit.inputs import InputRule
from sfodkit.labelling import ImageDetections, View
from sfodkit.labelling.view_search import ViewSelection
from sfodkit.methods.auto.config import AutoConfig
from sfodkit.methods.auto.schedule import build_schedule
from sfodkit.methods.self_training import RoundSchedule, schedule_rounds, slice_cyclically
from sfodkit.selection.holdout import HoldoutSplit
from sfodkit.selection.profile import TargetProfile

CONFIG = AutoConfig()
PROFILE = TargetProfile(
    split=HoldoutSplit([], [], 0),
    teacher=None,
    views=ViewSelection([View()], [View(mirrored=True)], {View(): 1.0}),
    holdout_predictions=[
        ImageDetections(None, (480, 640), make_soft_boxes([0, 0, 9, 9, 0.9, 0], [20, 20, 40, 40, 0, 0.4]))
    ],
    reference=None,
    source_detections=[],
    source_agreement=0.6,
    source_class_agreements=np.array([0.6, 0.6]),
    expected_object_count=20.0,
    absent_classes=torch.tensor([False, False]),
    is_underconfident=False,
    has_few_classes=True,
    has_pruned_classes=False,
    uses_adabn=False,
    score_power=1.7,
)


def build_test_schedule(image_count=100, options=None, head_kind="sigmoid", **profile_fields):
    profile = replace(PROFILE, split=HoldoutSplit([None] * image_count, [], image_count), **profile_fields)
    facts = SimpleNamespace(input=InputRule((640, 640)), head_kind=head_kind)
    return build_schedule(profile, CONFIG, AdaptSettings.from_layers({"batch": 8}, options or {}), facts, image_count)


@pytest.mark.parametrize(
    ("image_count", "expected"),
    [
        (4, RoundSchedule([80], 4)),
        (100, RoundSchedule([220, 440, 660], 100)),
        (400, RoundSchedule([220, 440, 660, 880, 1100, 1320], 320)),
    ],
)
def test_rounds_grow_with_square_root_of_image_count(image_count, expected):
    assert build_test_schedule(image_count).rounds == expected


def test_steps_are_capped_unless_set_by_user():
    assert build_test_schedule(2000).rounds.ends[-1] == CONFIG.max_steps
    assert build_test_schedule(options={"steps": 2000, "rounds": 2}).rounds.ends == [1000, 2000]
    assert build_test_schedule(options={"steps": 2, "rounds": 5}).rounds.ends == [1, 2]


def test_absent_classes_trade_steps_for_replay():
    schedule = build_test_schedule(absent_classes=torch.tensor([False, True]))
    assert (schedule.rounds.ends[-1], schedule.replay_image_count) == (550, 4)
    assert schedule.replay_weight == pytest.approx(CONFIG.replay_weight * 0.5**2)


@pytest.mark.parametrize(
    ("has_few_classes", "has_pruned_classes", "agreement", "expected_demand"),
    [(False, True, 0.6, 0.6), (False, True, 0.4, 0), (False, False, 0.6, 0), (True, True, 0.6, 0)],
)
def test_loss_weights_follow_source_agreement(has_few_classes, has_pruned_classes, agreement, expected_demand):
    schedule = build_test_schedule(
        has_few_classes=has_few_classes, has_pruned_classes=has_pruned_classes, source_agreement=agreement
    )
    assert schedule.replay_weight == pytest.approx(CONFIG.replay_weight * expected_demand**2)
    assert schedule.distillation_weight == pytest.approx(CONFIG.anchor_weight * agreement**2)


def test_min_score_follows_confidence_and_adabn_unless_threshold_is_set():
    assert build_test_schedule().min_score is None
    assert build_test_schedule(is_underconfident=True).min_score == CONFIG.faint_min_score
    assert build_test_schedule(uses_adabn=True).min_score == CONFIG.adabn_min_score
    assert build_test_schedule(options={"threshold": 0.3}, uses_adabn=True).min_score is None


@pytest.mark.parametrize(
    ("head_kind", "profile_fields", "expected"),
    [
        ("focal", {}, [False, True]),
        ("focal", {"is_underconfident": True}, [False, False]),
        ("focal", {"has_few_classes": False}, [False, False]),
        ("sigmoid", {}, [False, False]),
    ],
)
def test_focal_head_freezes_class_without_confident_box(head_kind, profile_fields, expected):
    assert build_test_schedule(head_kind=head_kind, **profile_fields).frozen_classes.tolist() == expected


def test_pool_size_is_bounded_per_process():
    actual = [schedule_rounds(10, 3, samples, 256, 1000, world_size=2) for samples in (8, 400, 8000)]
    assert actual == [RoundSchedule([3, 6, 10], pool_size) for pool_size in (96, 200, 512)]


def test_slice_cyclically_wraps_around():
    assert slice_cyclically("abc", 5, 4) == ["c", "a", "b", "c"]
