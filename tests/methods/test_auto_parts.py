from dataclasses import replace

import numpy as np
import pytest
import torch
from effdet.loss import new_focal_loss
from runs import make_boxes, make_soft_boxes

from sfodkit import Adapter
from sfodkit.data import list_images, scenes
from sfodkit.data.transforms.mosaics import TrainingBatch
from sfodkit.detector.scores import SCORE_SCALES
from sfodkit.engine.optimiser import build_adamw
from sfodkit.inputs import Batch, InputRule
from sfodkit.labelling import ImageDetections, View
from sfodkit.methods import LossInputs
from sfodkit.methods.auto.config import AutoConfig
from sfodkit.methods.auto.losses import TargetLoss, assign_soft_targets, compute_soft_class_loss
from sfodkit.methods.auto.schedule import build_augmentation
from sfodkit.methods.auto.targets import Calibration
from sfodkit.methods.step_sizes import compute_lr_scales, compute_preconditioners
from sfodkit.structures import ClassTargets

INPUT_RULE = InputRule((640, 640))


def test_batch_pixel_count_is_independent_of_object_size():
    def count_pixels(size):
        augmentation = build_augmentation(
            [ImageDetections(None, (480, 640), make_boxes([0, 0, size, size, 0, 1]))], [View()], INPUT_RULE
        )
        assert min(augmentation.canvas) >= 0.9 * size
        return round(8 * augmentation.batch_fraction) * np.prod(augmentation.canvas)

    assert [count_pixels(size) / count_pixels(20) for size in (150, 250, 450)] == pytest.approx([1, 1, 1], abs=0.2)


def test_calibration_keeps_first_round_targets_and_restores_decayed_class():
    def build_detections(cars, people):
        return [make_soft_boxes(*([0, 0, 9, 9, s, 0] for s in cars), *([0, 0, 9, 9, 0, s] for s in people))]

    config = AutoConfig()
    first = build_detections([0.4] * 4 + [0.2, 0.01], [0.4] * 4)
    calibration = Calibration.fit(first, config, 0.06, power=1)
    assert calibration.apply(first, config)[0].scores.tolist() == pytest.approx([0.8] * 4 + [0.4] + [0.8] * 4)
    (later,) = calibration.apply(build_detections([0.1] * 5 + [0.001], [0.05] * 4), config)
    assert len(later) == 9
    assert later.class_scores[:, 1].square().sum() >= calibration.class_evidence[1] - 1e-5


@pytest.mark.parametrize("kind", SCORE_SCALES)
def test_soft_class_loss_has_minimum_at_targets(kind):
    logits = torch.zeros(2, 3 if "softmax" in kind else 2, requires_grad=True)
    quality = None if "softmax" in kind else torch.tensor([1.0, 0])
    classes = ClassTargets(logits, torch.tensor([0, 2]), 1, quality, assigned=torch.tensor([1, 7]))
    targets = assign_soft_targets(classes, torch.tensor([[0.9, 0.0], [0.3, 0.2]]))
    optimiser = torch.optim.Adam([logits], 0.1)
    for _ in range(300):
        optimiser.zero_grad()
        compute_soft_class_loss(classes, targets, kind).backward()
        optimiser.step()
    scores = logits.softmax(1)[:, :2] if "softmax" in kind else logits.sigmoid()
    assert scores[0].tolist() == pytest.approx([0.3, 0.2], abs=0.02)
    assert scores[1].max() < 0.06


def test_focal_scale_maps_to_sigmoid_probabilities():
    logits, plain, focal = torch.linspace(-4, 4, 2001), SCORE_SCALES["sigmoid"], SCORE_SCALES["focal"]
    present, absent = (
        new_focal_loss(logits, torch.full_like(logits, target), 0.25, 1.5, 1.0, 0.0) for target in (1, 0)
    )
    for probability in (plain.very_low_confidence, plain.low_confidence, plain.high_confidence):
        fitted_scores = logits[(probability * present + (1 - probability) * absent).argmin()].sigmoid()
        assert float(focal.to_common(fitted_scores)) == pytest.approx(probability, abs=0.02)
        assert focal.from_common(probability) == pytest.approx(float(fitted_scores), abs=0.01)


@pytest.mark.parametrize(("gamma", "alpha"), [(2, 0.75), (1.5, 0.25)])  # Hugging Face's and Ultralytics'
def test_varifocal_scale_maps_to_sigmoid_probabilities(gamma, alpha):
    scale, plain, iou = SCORE_SCALES["varifocal"], SCORE_SCALES["sigmoid"], 0.7
    scores = torch.linspace(0.01, 0.99, 981, requires_grad=True)
    weights = alpha * (scores.detach() if gamma == 2 else scores) ** gamma
    present = iou * torch.nn.functional.binary_cross_entropy(scores, scores.detach() * 0 + iou, reduction="sum")
    absent = -(weights * (-scores).log1p()).sum()
    for probability in (plain.very_low_confidence, plain.low_confidence, plain.high_confidence):
        (gradients,) = torch.autograd.grad(
            probability * present + (1 - probability) * absent, scores, retain_graph=True
        )
        assert scale.from_common(probability) == pytest.approx(scores[gradients.abs().argmin()].item(), abs=0.04)


def test_fcos_has_separate_detection_and_head_scales():
    facts = Adapter.create("fcos-r18", ["car"], pretrained=False).facts
    head_scores = torch.tensor([0.02, 0.15, 0.25, 0.38])
    detected = (head_scores * 0.87).sqrt()  # with the centre-ness of a well-centred box
    common = facts.score_scale.to_common(detected)
    torch.testing.assert_close(facts.head_scale.from_common(common), head_scores, atol=0.01, rtol=0)
    torch.testing.assert_close(facts.score_scale.from_common(common), detected)


def test_weighted_softmax_scale_maps_to_probabilities():
    scale, probabilities = (
        SCORE_SCALES["weighted-softmax"],
        torch.tensor([[0.2, 0, 0.8], [0.5, 0, 0.5], [0.5, 0.45, 0.05]]),
    )
    logits = torch.zeros(3, 3, requires_grad=True)
    optimiser = torch.optim.Adam([logits], 0.1)
    for _ in range(500):
        optimiser.zero_grad()
        torch.nn.functional.cross_entropy(logits, probabilities, torch.tensor([1, 1, 0.1])).backward()
        optimiser.step()
    fitted_scores = logits.detach().softmax(1)[:, :2]
    torch.testing.assert_close(scale.to_common(fitted_scores), probabilities[:, :2], atol=0.01, rtol=0)
    torch.testing.assert_close(scale.from_common(probabilities[:, :2]), fitted_scores, atol=0.01, rtol=0)
    assert fitted_scores[:2, 0].tolist() == pytest.approx([scale.low_confidence, scale.high_confidence], abs=0.01)


def test_sensitive_layer_gets_lower_lr_scale(tiny, streets):
    def get_lr_scale(adapter):
        batches = [adapter.preprocess([list_images(streets / "clear")[0].read()])]
        return compute_lr_scales(adapter, batches, {}, 1, 1e-3)["model.stages.1.0.weight"]

    sensitive = tiny.copy()  # the same function, with smaller weights before a batch norm
    convolution, norm, _ = sensitive.model.stages[1]
    convolution.weight.data /= 8
    norm.running_mean /= 8
    norm.weight.data *= 8
    assert get_lr_scale(sensitive) == pytest.approx(get_lr_scale(tiny) / 8)


def test_preconditioner_attenuates_input_mean_direction(tiny, streets):
    batch, name = tiny.preprocess([list_images(streets / "clear")[0].read()]), "model.head.weight"
    preconditioner = compute_preconditioners(tiny, [batch], 0.3)[name]
    with torch.no_grad():
        mean = tiny.model.stages(batch.pixels).mean((0, 2, 3))

    def measure_output_shift(is_preconditioned):
        weight = torch.zeros(1, len(mean), 1, 1, requires_grad=True)
        weight.grad = mean.view_as(weight).clone()
        build_adamw([weight], 1, {}, dict.fromkeys([weight] * is_preconditioned, preconditioner)).step()
        return -float(weight.detach().flatten() @ mean)

    assert 0 < measure_output_shift(True) < 0.4 * measure_output_shift(False)


@pytest.mark.parametrize("frozen_classes", [[False, True], [False, False]])
def test_frozen_class_gets_no_class_gradient(frozen_classes, tiny):
    source = tiny.copy()
    source.facts = replace(source.facts, score_kind="focal")
    term, student = TargetLoss(source, 0.0, 0.06, True, torch.tensor(frozen_classes)), source.copy()
    targets = make_soft_boxes([0, 0, 9, 9, 0.9, 0], [20, 20, 40, 40, 0, 0.4])
    batch = TrainingBatch(torch.from_numpy(scenes.render(0).pixels[None, :64, :128]), [targets], None, None)
    output = student(Batch.from_uint8(batch.pixels), batch.targets)
    loss = term(LossInputs(output, batch, student, student, "fp32"))["class"]
    (gradients,) = torch.autograd.grad(loss, output.classes.logits)
    assert (gradients.abs().amax(0) < 1e-6).tolist() == frozen_classes
