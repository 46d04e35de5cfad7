"""The contract that every adapter must satisfy, parametrised over all families."""

import copy
from functools import partial

import families
import pytest
import torch
from families import assert_same_detections, render_street

from sfodkit import Adapter, adapt, evaluate, predict, probe, train
from sfodkit.adapters.queries import CLASS_COST
from sfodkit.config import LossWeights
from sfodkit.data import scenes
from sfodkit.data.transforms.mosaics import TrainingBatch
from sfodkit.detector import hooks
from sfodkit.engine.objective import Objective, compute_clean_term
from sfodkit.inputs import Batch
from sfodkit.losses import activation_map, binary_cross_entropy, clean_loss
from sfodkit.runtime.precision import autocast
from sfodkit.selection.calibration import shift_class_biases
from sfodkit.structures import Boxes

TARGETS = [
    Boxes.from_annotations([[10, 8, 60, 40], [70, 20, 90, 60], [30, 30, 100, 62]], [0, 1, 2]),
    Boxes.from_annotations([[40, 10, 80, 50]], [2]),
]
NO_TARGETS = Boxes.from_annotations([], [])
CONF = 0.02
QUICK_FAMILIES = ("yolo11n", "own-rcnn", "detr", "tiny")


@pytest.fixture(
    scope="module",
    params=[pytest.param(name, marks=() if name in QUICK_FAMILIES else pytest.mark.slow) for name in families.ALL],
)
def family(request):
    with families.use_narrow_torchvision_models():
        yield request.param


@pytest.fixture
def adapter(family):
    adapter = families.build(family)
    torch.manual_seed(0)  # the RNG state must not depend on a cache hit in `build`
    return adapter


def build_training_batch(adapter):
    size = (256, 256) if adapter.facts.arch == "effdet-d0" else (64, 128)
    return Batch.from_pixels(torch.rand(2, 3, *size))


def skip_without_library(family):
    if family not in families.WITH_LIBRARY:
        pytest.skip("no stock library to compare with")


def test_predictions_match_stock_library(family, adapter):
    skip_without_library(family)
    # Ultralytics and effdet scale boxes back by one factor for both axes, which is exact only for some image sizes.
    image = render_street() if hasattr(adapter.model, "transform") else render_street()[:75].copy()
    expected = families.predict_with_stock_library(adapter, image, CONF)
    assert_same_detections(adapter.predict([image], CONF)[0], expected)


def test_losses_match_stock_library(family, adapter):
    skip_without_library(family)
    batch = build_training_batch(adapter)
    expected = families.compute_stock_loss(adapter, batch, TARGETS)
    student = copy.deepcopy(adapter).train()
    torch.manual_seed(0)
    assert sum(student(batch, TARGETS).losses.values()).item() == pytest.approx(expected.item(), rel=1e-4)


@torch.no_grad()
def test_class_loss_is_reproducible_from_class_targets(family, adapter):
    if adapter.facts.score_kind == "varifocal":
        pytest.skip("the varifocal loss also depends on the IoU of each match")
    student, targets = adapter.copy().train(), TARGETS
    if family in families.DENSE:  # these normalise each image by its target count, and have a background logit
        head, targets = student.model.head.classification_head, [TARGETS[0]] * 2
        head.cls_logits.bias.view(head.num_anchors, -1)[:, 0] = -50
    if family == "retinanet-r50":
        student.model.proposal_matcher.low_threshold = 0.5  # so that it ignores no anchor
    if family == "detr":
        student.model.config.class_cost = int(CLASS_COST)
    result = student(build_training_batch(adapter), targets)
    assert compute_class_loss(family, result.classes) == pytest.approx(result.losses["class"].item(), rel=1e-4)
    assert set(result.classes.labels.tolist()) == {0, 1, 2, 3}


def compute_class_loss(family, class_targets):
    if class_targets.quality is None:
        class_weights = torch.tensor([1, 1, 1, 0.1 if family == "detr" else 1.0])
        mean = torch.nn.functional.cross_entropy(class_targets.logits, class_targets.labels, class_weights)
        return float(mean * len(class_targets.labels) * class_targets.scale)
    targets = torch.nn.functional.one_hot(class_targets.labels, 4)[:, :3] * class_targets.quality[:, None]
    losses = (class_targets.binary_loss or binary_cross_entropy)(class_targets.logits, targets).sum(1)
    # Each of YOLO26's two heads has its own divisor, and `scale` holds that of the first.
    shape = (2, 2 if family == "yolo26n" else 1, -1)
    head_losses, divisors = (values.view(shape).sum((0, 2)) for values in (losses, class_targets.quality))
    return float((head_losses * divisors[0].clamp(min=1) / divisors.clamp(min=1)).sum() * class_targets.scale)


@pytest.mark.parametrize(
    "targets", [[NO_TARGETS, NO_TARGETS], [Boxes.from_annotations([[9, 9, 9, 30]], [0]), TARGETS[1]]]
)
def test_empty_and_zero_area_targets_give_finite_losses_and_gradients(adapter, targets):
    student = adapter.copy().train()
    total = sum(student(build_training_batch(adapter), targets).losses.values())
    total.backward()
    assert total.isfinite()
    gradients = {name: weight.grad for name, weight in student.named_parameters() if weight.requires_grad}
    if not any(map(len, targets)):  # denoising queries are made from targets
        gradients = {name: gradient for name, gradient in gradients.items() if "denoising" not in name}
    assert [name for name, gradient in gradients.items() if gradient is None or not gradient.isfinite().all()] == []


@torch.no_grad()
def test_low_confidence_targets_barely_affect_one_stage_box_loss(family, adapter):
    skip_without_library(family)
    if adapter.facts.region_width:
        pytest.skip("a softmax head gives few low-confidence boxes")
    batch, student, second_targets = build_training_batch(adapter), adapter.copy().train(), TARGETS[1]
    low_confidence = Boxes(second_targets.xyxy, second_targets.labels, second_targets.scores * 1e-4)

    def compute_box_loss(extra_targets):
        torch.manual_seed(0)  # for stochastic depth
        losses = student(batch, [TARGETS[0], extra_targets]).losses
        return losses["box_and_auxiliary" if family in families.DETRS else "box"].item()

    without_targets, with_low_confidence, with_high_confidence = map(
        compute_box_loss, (NO_TARGETS, low_confidence, second_targets)
    )
    assert abs(with_low_confidence - without_targets) < 0.1 * abs(with_high_confidence - without_targets)


@torch.no_grad()
def test_foreground_rows_index_their_assigned_targets(adapter):
    targets = [Boxes.join([Boxes.from_annotations([[9, 9, 9, 30]], [1]), TARGETS[0]]), TARGETS[1]]
    class_targets = adapter.copy().train()(build_training_batch(adapter), targets).classes
    foreground = class_targets.labels < 3
    assert torch.equal(Boxes.join(targets).labels[class_targets.assigned[foreground]], class_targets.labels[foreground])
    assert set(class_targets.assigned[foreground].tolist()) >= {1, 2, 3, 4}


@torch.no_grad()
def test_pruned_model_keeps_scores_and_reloads(family, adapter):
    if adapter.facts.untraceable:  # the queries are selected by all classes, so the dropped one must select none
        adapter = shift_class_biases(adapter, [1], -30.0)
    pruned, batch = adapter.with_classes([2, 0]), adapter.preprocess([render_street()])
    before, after = adapter.candidates(batch)[0], pruned.candidates(batch)[0]
    assert (pruned.names, adapter.names) == (("bus", "car"), families.NAMES)
    expected = before.scores[:, [2, 0]]
    if "softmax" in adapter.facts.score_kind:  # the remaining probabilities are renormalised
        expected = expected / (1 - before.scores[:, 1:2])
    is_valid = (before.scores > 0).all(1)
    torch.testing.assert_close(after.scores[is_valid], expected[is_valid], atol=1e-4, rtol=1e-3)
    torch.testing.assert_close(
        after.boxes.expand(-1, 2, 4), before.boxes.expand(-1, 3, 4)[:, [2, 0]], atol=0.01, rtol=0
    )
    assert sum(
        pruned.copy().train()(build_training_batch(pruned), [TARGETS[0][:2], NO_TARGETS]).losses.values()
    ).isfinite()
    if family != "own-rcnn":
        pruned.save(path := f"pruned{pruned.suffix}")
        assert Adapter.load(path).names == ("bus", "car")
    if family in families.YOLOS:
        assert_same_detections(
            pruned.predict([render_street()[:75].copy()], CONF)[0],
            families.predict_with_stock_library(pruned, render_street()[:75].copy(), CONF),
        )


@torch.no_grad()
def test_duplicated_class_accepts_logit_shift(family, adapter):
    if family == "fcos-r50":
        pytest.skip("its score is not a function of a single logit")
    extended = shift_class_biases(adapter.with_classes([0, 1, 2, 1]), [3], -1.0)
    scores = extended.candidates(adapter.preprocess([render_street()]))[0].scores.double()
    logits = scores.log() if "softmax" in adapter.facts.score_kind else scores.logit()
    assert (logits[:, 3] - logits[:, 1]).nanmedian().item() == pytest.approx(-1, abs=1e-3)


def test_boxes_stay_fp32_under_bf16(adapter):
    with torch.no_grad(), autocast(adapter.device, "bf16"):
        candidates = adapter.candidates(adapter.preprocess([render_street()[:40]]))[0]
    assert candidates.boxes.dtype == candidates.scores.dtype == torch.float32


@torch.no_grad()
def test_losses_stay_fp32_under_bf16(adapter):
    student = adapter.copy().train()
    with autocast(adapter.device, "bf16"):
        result = student(build_training_batch(adapter), TARGETS)
    assert {tensor.dtype for tensor in (*result.losses.values(), result.classes.logits)} == {torch.float32}
    assert sum(result.losses.values()).isfinite()


def test_clean_weight_is_reduced_only_without_fpn(family, adapter):
    size = build_training_batch(adapter).size
    priors = torch.ones(2, size[0] // 4, size[1] // 4)
    training_data = TrainingBatch(torch.randint(256, (2, *size, 3), dtype=torch.uint8), TARGETS, priors, priors.bool())
    student, terms = adapter.copy().train(), {"clean": partial(compute_clean_term, weights=LossWeights())}
    with torch.no_grad():
        torch.manual_seed(0)
        features = student(Batch.from_uint8(training_data.pixels), TARGETS).features
        unweighted = clean_loss(activation_map(features, priors.shape[1:]), priors)
        torch.manual_seed(0)
        actual = Objective(student, student, terms, "fp32")(training_data)["clean"]
    expected_weight = 0.02 if family in ("frcnn-vgg16", "frcnn-vgg16-bn", "own-rcnn") else 1
    assert actual.item() == pytest.approx(expected_weight * unweighted.item(), rel=1e-4)


def test_hooks_are_removed_after_exception(adapter):
    layers = adapter.facts.layers
    with (
        pytest.raises(ZeroDivisionError),
        adapter.capture([*layers.stages, layers.last]),
        adapter.intervene(layers.shallow, lambda _: 1 / 0),
    ):
        adapter.predict([render_street()])
    assert not any(module._forward_hooks for module in adapter.modules())


@torch.no_grad()
def test_resuming_at_shallow_layer_matches_intervention(adapter):
    fused = adapter.for_inference()
    batch, layers = fused.preprocess([render_street()]), fused.facts.layers
    with fused.capture({layers.shallow, *layers.stages}) as feature_maps:
        unedited = fused.candidates(batch)[0]
    assert len(layers.stages) == 4
    assert all(feature_maps[layer].ndim == 4 for layer in layers.stages)
    edited = feature_maps[layers.shallow].flip(3)
    with fused.intervene(layers.shallow, lambda _: edited):
        expected = fused.candidates(batch)[0]
    with hooks.resume_forward(fused.model, layers.shallow, edited):
        torch.testing.assert_close(fused.candidates(batch)[0].scores, expected.scores)
    assert not torch.equal(expected.scores, unedited.scores)
    assert torch.equal(fused.candidates(batch)[0].scores, unedited.scores)


@pytest.mark.parametrize("size", [(37, 201), (201, 37), (375, 1242)])
def test_boxes_round_trip_between_image_and_canvas(adapter, size):
    image = torch.zeros(*size, 3, dtype=torch.uint8).numpy()
    box = Boxes.from_annotations([[size[1] // 2, size[0] // 2, size[1], size[0]]], [0])
    image[size[0] // 2 :, size[1] // 2 :] = 255
    batch = adapter.preprocess([image])
    on_canvas = batch.letterboxes[0].to_canvas(box)
    rows, columns = (batch.pixels[0, 0] > 0.6).nonzero(as_tuple=True)
    assert [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1] == pytest.approx(on_canvas.xyxy[0], abs=1.01)
    torch.testing.assert_close(batch.letterboxes[0].to_image(on_canvas).xyxy, box.xyxy)


def test_prediction_is_independent_of_other_images(adapter):
    batched = adapter.predict([render_street(1).transpose(1, 0, 2), render_street(), render_street(2)], CONF)
    assert_same_detections(batched[1], adapter.predict([render_street()], CONF)[0])


def test_every_command_runs_without_modifying_input_model(family, adapter, tmp_path):
    for split in ("train", "val"):
        scenes.write_scenes(tmp_path / "data", split, [scenes.render(seed) for seed in range(2)])
    model = adapter if family == "detectron2-r50" else adapter.model
    before = copy.deepcopy(model.state_dict())
    expected_flags = [w.requires_grad for w in model.parameters()], [m.training for m in model.modules()]
    wrapped, options = Adapter.wrap(model, families.NAMES, 128), {"steps": 1, "batch": 2, "crop": 64, "device": "cpu"}
    for result in (
        adapt(wrapped, "data", method="focus", threshold=0.01, select=False, **options),
        train(wrapped, "data", **options),
    ):
        assert (result.folder / "results.csv").read_text().count("\n") == 2
        assert any(not torch.equal(a, b) for a, b in zip(result.adapter.parameters(), wrapped.parameters()))
    assert set(evaluate(wrapped, "data").classes) == {"car", "person"}
    assert len(predict(wrapped, "data").detections) == 2
    assert probe(wrapped, "data", images=1, trials=2, cam=True).results["overview"][0]["images"] == 1
    for untouched in (model, wrapped if model is adapter else wrapped.model):
        assert all(torch.equal(value, before[name]) for name, value in untouched.state_dict().items())
    assert expected_flags == ([w.requires_grad for w in model.parameters()], [m.training for m in model.modules()])


def test_saved_adapter_round_trips(family, adapter):
    if family == "own-rcnn":
        pytest.skip("a custom architecture cannot be rebuilt from its checkpoint")
    adapter.save(path := f"saved{adapter.suffix}")
    loaded = Adapter.load(path)
    assert (loaded.facts.arch, loaded.names, loaded.facts.layers) == (family, families.NAMES, adapter.facts.layers)
    assert [type(part) for part in loaded.modules()] == [type(part) for part in adapter.modules()]
    if family == "detectron2-r50":  # its format does not store the proposal count
        loaded.model.rpn._post_nms_top_n = adapter.model.rpn._post_nms_top_n
    assert_same_detections(loaded.predict([render_street()], CONF)[0], adapter.predict([render_street()], CONF)[0])
