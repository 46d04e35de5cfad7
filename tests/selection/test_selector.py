import pytest
import torch
from runs import make_soft_boxes

from sfodkit import evaluate
from sfodkit.data import list_images
from sfodkit.data.cache import ImageCache
from sfodkit.labelling import Labeller
from sfodkit.labelling.rescoring import SoftLabeller
from sfodkit.selection.agreement import Reference
from sfodkit.selection.calibration import shift_class_biases
from sfodkit.selection.holdout import split_images
from sfodkit.selection.profile import profile_target
from sfodkit.selection.retention import RetentionMeter
from sfodkit.selection.selector import Assessment, ModelSelector, SelectionConfig, select_candidate

CONFIG = SelectionConfig(trial_images=6, synthesis_steps=20)


def build_selector(model, images):
    labeller = SoftLabeller(Labeller(ImageCache(model.facts.input), model.device), model, [0, 1], model, CONFIG)
    split = split_images(images, labeller.labeller.store, CONFIG, seed=0)
    return ModelSelector(profile_target(labeller, split, CONFIG), labeller, CONFIG)


def test_agreement_downweights_rare_class_and_counts_false_negatives():
    cars = [[10 * n, 0, 10 * n + 9, 9, 0.9, 0] for n in range(10)]
    reference = Reference([make_soft_boxes(*cars, [0, 20, 9, 29, 0, 0.6])])

    def compute_agreement(rows):
        detections = make_soft_boxes(*rows)
        return reference.compute_agreement([detections]).compute_mean()

    assert 0.95 < compute_agreement(cars) < 1
    assert compute_agreement([*cars, [0, 20, 9, 29, 0, 0.6]]) == pytest.approx(1)
    assert compute_agreement(cars[:3]) == pytest.approx(0.3, abs=0.02)


def test_selector_ranks_like_ground_truth_and_rejects_collapse(tiny, streets):
    damaged = tiny.copy()
    damaged.model.stages[2][0].weight.data[:24] = 0
    selection = build_selector(tiny, list_images(streets / "clear")[:50]).select_model(
        {"a": damaged, "b": shift_class_biases(tiny, [0, 1], -9)}
    )
    source, first, second = selection.assessments.values()
    assert evaluate(damaged, streets / "clear").map50 < evaluate(tiny, streets / "clear").map50
    assert source.agreement > first.agreement
    assert source.agreement > 1.4 * second.agreement
    assert selection.selected_name == "source"


@pytest.mark.parametrize("count", [20, 100])
def test_teacher_joins_reference_only_with_enough_images(tiny, streets, count):
    selector, teacher = build_selector(tiny, list_images(streets / "clear")[:count]), shift_class_biases(tiny, [0], 2)
    assessment = selector.select_model({"teacher": teacher}, teacher).assessments["teacher"]
    assert (assessment.score == assessment.agreement) == (count == 20)


def test_selection_requires_significant_gain_and_penalises_forgetting():
    def select_name(*rows, **fields):
        return select_candidate(
            [Assessment(*row, {}, **fields) for row in [("source", 0.8, 0.5, 0, 1), *rows]], CONFIG, "teacher"
        )

    assert select_name(("deviating", 0.5, 0.9, 0.3, 1)) == "source"
    assert select_name(("insignificant", 0.8, 0.9, -0.05, 1)) == "source"
    assert select_name(("imbalanced", 0.8, 0.9, 0.3, 1), class_shares={"car": 0.6, "person": 9}) == "source"
    assert select_name(("average", 0.8, 0.797, 0.2, 1), ("teacher", 0.8, 0.8, 0.2, 1)) == "average"
    assert select_name(("marginal", 0.8, 0.53, 0.02, 0.75)) == "source"
    assert select_name(("low-retention", 0.8, 0.9, 0.3, 0.4)) == "source"
    assert select_name(("a", 0.8, 0.6, 0.05, 1), ("b", 0.8, 0.8, 0.2, 0.9)) == "b"
    assert select_name(("a", 0.8, 0.795, 0.2, 1), ("b", 0.8, 0.8, 0.2, 0.8)) == "a"


def test_retention_counts_only_absent_classes(tiny):
    meter = RetentionMeter(tiny, torch.tensor([False, True]), CONFIG, "fp32")
    actual = [meter.measure_retention(shift_class_biases(tiny, [label], -20)) for label in (0, 1)]
    assert actual == pytest.approx([1, 0.5], abs=0.01)
