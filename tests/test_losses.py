import math

import manual
import pytest
import torch

from sfodkit import losses


def build_logits(*rows):
    return torch.tensor(rows).log().requires_grad_()


def test_paerl_matches_closed_form():
    logits, labels = build_logits([0.7, 0.2, 0.1], [0.5, 0.25, 0.25]), torch.tensor([0, 2])
    agreeing_object = 2 * (0.5 * -math.log(10000.7 / 10001) + 0.1 * 0.3)
    disagreeing_background = 1 * (0.5 * -math.log(0.25 / 10001) + 0.1 * 0.75)
    first, second = 1.2 / 1.65, 0.45 / 1.65
    balance = 0.01 * (first * math.log(2 * first) + second * math.log(2 * second))
    total = agreeing_object + disagreeing_background
    assert losses.paerl_loss(logits, labels, scale=1).item() == pytest.approx(total + balance, rel=1e-6)
    assert losses.paerl_loss(logits, labels).item() == pytest.approx(total / 2 + balance, rel=1e-6)


@pytest.mark.parametrize(("label", "factor"), [(0, 0.6 / (0.6 + 1e4)), (1, 1.0), (2, 1.0)])
def test_peak_adjusted_gradient_is_attenuated_only_on_agreement(label, factor):
    logits, labels = build_logits([0.6, 0.4 - 1e-7, 1e-7]), torch.tensor([label])
    (actual,) = torch.autograd.grad(losses.compute_peak_adjusted_loss(logits, labels, alpha=1, beta=0).sum(), logits)
    (cross_entropy_gradient,) = torch.autograd.grad(torch.nn.functional.cross_entropy(logits, labels), logits)
    torch.testing.assert_close(actual, factor * cross_entropy_gradient, rtol=1e-3, atol=0)


def test_paerl_is_finite_for_extreme_half_precision_logits_and_for_no_rows():
    logits = torch.tensor([[200.0, -200, 0], [-200, 200, 0]], dtype=torch.float16, requires_grad=True)
    losses.paerl_loss(logits, torch.tensor([1, 1])).backward()
    assert logits.grad.isfinite().all()
    assert losses.paerl_loss(torch.zeros(0, 3), torch.zeros(0, dtype=torch.long)) == 0


def test_class_balance_loss_is_zero_for_single_class():
    assert losses.compute_class_balance_loss(torch.randn(5, 1)).item() == pytest.approx(0)


def test_sigmoid_paerl_matches_closed_form():
    logits = build_logits([3.0, 1.0], [0.125, 0.125])  # odds of 4 and of a quarter that there is an object
    objectness = -(0.5 * math.log(0.8) + 0.5 * math.log(0.2)) - math.log(0.8)
    classification = 2 * 0.5 * (0.5 * -math.log(10000.75 / 10001) + 0.1 * 0.25)
    balance = 0.01 * (0.75 * math.log(1.5) + 0.25 * math.log(0.5))
    actual = losses.sigmoid_paerl_loss(logits, torch.tensor([0, 2]), torch.tensor([0.5, 0.0]))
    assert actual.item() == pytest.approx(objectness + classification + balance, rel=1e-6)


def test_sigmoid_paerl_keeps_scores_calibrated():
    logits = torch.tensor([[4.0, -2.0]], requires_grad=True)
    optimiser = torch.optim.SGD([logits], 1.0)
    for _ in range(200):
        optimiser.zero_grad()
        losses.sigmoid_paerl_loss(logits, torch.tensor([0]), torch.tensor([0.4])).backward()
        optimiser.step()
    assert logits.sigmoid()[0, 0].item() == pytest.approx(0.4, abs=0.03)


def test_documented_example_runs():
    exec(manual.read_python_blocks("docs/methods.md")[0], namespace := {})
    assert namespace["loss"] > 0


def test_clean_matches_closed_form():
    activation, prior = torch.tensor([[[1.0, 0.5], [0.25, 0.0]]]), torch.tensor([[[1.0, 1.0], [0.0, 0.0]]])
    assert losses.clean_loss(activation, prior).item() == pytest.approx(2 * 0.75 / 4 + 4 * (1 - 3 / 3.75), rel=1e-5)
    assert losses.clean_loss(prior, prior).item() == pytest.approx(0, abs=1e-5)


def test_activation_map_is_rectified_scaled_and_ignores_padding():
    features = torch.tensor([[[[2.0, 4, 8, 99]], [[-2.0, 0, 2, 99]]]])
    valid = torch.tensor([[[True, True, True, False]]])
    activation = losses.activation_map(features, valid=valid)
    assert activation.flatten().tolist() == pytest.approx([0, 0.25, 1, 0], abs=1e-5)
    prior = torch.tensor([[[0.0, 0, 1, 1]]])
    assert losses.clean_loss(activation, prior, valid) == losses.clean_loss(activation[..., :3], prior[..., :3])
