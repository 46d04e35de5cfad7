"""The default method's gain and retention on a real detector and real images, at a reduced size."""

import os

import pytest
import torch
from runs import read_losses

from sfodkit import Adapter, adapt, evaluate
from sfodkit.data import list_images
from sfodkit.methods.auto.method import Auto

pytestmark = pytest.mark.slow
ablation = pytest.mark.skipif(not os.environ.get("SFODKIT_LONG_TESTS"), reason="SFODKIT_LONG_TESTS is not set")

IMAGE_SIZE, STEPS = 256, 60
REDUCED_OPTIONS = {"synthesis_steps": 20, "trial_images": 8, "max_views": 4}
MIN_GAIN, MIN_MAP_RETENTION, MIN_CANDIDATE_RETENTION = 0.03, 0.9, 0.77


@torch.no_grad()
def find_confident_candidates(adapter, images):
    """Return whether each pair of an anchor and a class in `images` scores above the model's default threshold."""
    model = adapter.for_inference()
    scores = torch.cat([model.candidates(model.preprocess([image.read()]))[0].scores for image in images])
    return scores > model.facts.nms.conf


def check_gain_and_retention(real_data, **method_options):
    """Adapt the COCO YOLO11n to `dawn_fog`, and compare it with the source there and on `coco_val`.

    In so few steps, forgetting lowers the teacher's scores on COCO but not yet its mAP50, so both are checked.
    """
    source = Adapter.load(real_data / "../models/yolo11n-coco.pt", imgsz=IMAGE_SIZE)
    target, coco = real_data / "dawn_fog", real_data / "coco_val"
    options = {"steps": STEPS, "precision": "fp32", "method_options": REDUCED_OPTIONS | method_options}
    result = adapt(source, target, val=target, keep_candidates=True, **options)
    assert read_losses(result)[0]["anchor"] == pytest.approx(0, abs=1e-3)  # the student starts as the source

    gain = result.after.map50 - result.before.map50
    map_retention = evaluate(result.adapter, coco).map50 / evaluate(source, coco).map50
    teacher = Adapter.load(result.folder / f"weights/candidates/step-{STEPS}.pt")
    expected, actual = (find_confident_candidates(model, list_images(coco, "val")) for model in (source, teacher))
    candidate_retention = actual[expected].float().mean().item()
    print(f"gain {gain:.3f}, mAP50 retention {map_retention:.3f}, candidate retention {candidate_retention:.3f}")
    assert gain >= MIN_GAIN, "the gain is lost"
    assert map_retention >= MIN_MAP_RETENTION, "the retention is lost"
    assert candidate_retention >= MIN_CANDIDATE_RETENTION, "the retention is lost"


def test_default_gains_in_fog_and_retains_coco(real_data):
    check_gain_and_retention(real_data)


@ablation
def test_check_fails_without_replay(real_data):
    with pytest.raises(AssertionError, match="the retention is lost"):
        check_gain_and_retention(real_data, replay_weight=0)


@ablation
def test_check_fails_with_zero_learning_rate(real_data, monkeypatch):
    monkeypatch.setattr(Auto, "rate", 0.0)
    with pytest.raises(AssertionError, match="the gain is lost"):
        check_gain_and_retention(real_data)
