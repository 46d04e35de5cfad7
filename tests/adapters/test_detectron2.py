"""Compare the Detectron2 adapter with an independent forward pass that uses Detectron2's conventions and key names."""

import math
import pickle
from pathlib import Path

import families
import numpy as np
import pytest
import torch
from families import assert_same_detections
from torch.nn import functional
from torchvision.ops import batched_nms, roi_align

from sfodkit import Adapter, SfodkitError
from sfodkit.data import scenes
from sfodkit.structures import Boxes

pytestmark = pytest.mark.slow

CLASS_COUNT, PROPOSAL_COUNT = 3, 30
BLOCK_COUNTS = {2: 3, 3: 4, 4: 6, 5: 3}
DEVIATIONS = ["stride", "bgr", "background", "aligned", "sampling", "anchor shapes", "anchor stride"]


@pytest.fixture(scope="module")
def state():
    generator, weights = torch.Generator().manual_seed(0), {}

    def add_layer(name, *shape, gain=1.4, norm=False):
        weights[f"{name}.weight"] = torch.randn(shape, generator=generator) * gain / math.prod(shape[1:]) ** 0.5
        for part in ("norm.weight", "norm.bias", "norm.running_mean", "norm.running_var") if norm else ("bias",):
            weights[f"{name}.{part}"] = torch.rand(shape[0], generator=generator) * 0.1 + part.endswith(
                ("weight", "var")
            )

    add_layer("backbone.bottom_up.stem.conv1", 64, 3, 7, 7, gain=0.02, norm=True)
    for part, gain in (("running_var", 4), ("weight", 2)):  # the statistics of pixels in 0..255
        weights[f"backbone.bottom_up.stem.conv1.norm.{part}"] *= gain
    inputs = 64
    for stage, count in BLOCK_COUNTS.items():
        width = 16 * 2**stage
        for block in range(count):
            name = f"backbone.bottom_up.res{stage}.{block}"
            if block == 0:
                add_layer(f"{name}.shortcut", 4 * width, inputs, 1, 1, gain=0.8, norm=True)
            add_layer(f"{name}.conv1", width, inputs, 1, 1, norm=True)
            add_layer(f"{name}.conv2", width, width, 3, 3, norm=True)
            add_layer(f"{name}.conv3", inputs := 4 * width, width, 1, 1, gain=0.4, norm=True)
        add_layer(f"backbone.fpn_lateral{stage}", 256, inputs, 1, 1, gain=0.5)
        add_layer(f"backbone.fpn_output{stage}", 256, 256, 3, 3, gain=1)
    add_layer("proposal_generator.rpn_head.conv", 256, 256, 3, 3)
    add_layer("proposal_generator.rpn_head.objectness_logits", 3, 256, 1, 1)
    add_layer("proposal_generator.rpn_head.anchor_deltas", 12, 256, 1, 1, gain=0.1)
    add_layer("roi_heads.box_head.fc1", 1024, 256 * 49)
    add_layer("roi_heads.box_head.fc2", 1024, 1024)
    add_layer("roi_heads.box_predictor.cls_score", CLASS_COUNT + 1, 1024, gain=0.5)
    add_layer("roi_heads.box_predictor.bbox_pred", 4 * CLASS_COUNT, 1024, gain=0.5)
    return weights


def convolve(state, name, x, stride=1):
    weight = state[f"{name}.weight"]
    x = functional.conv2d(x, weight, state.get(f"{name}.bias"), stride, weight.shape[-1] // 2)
    if f"{name}.norm.weight" not in state:
        return x
    return functional.batch_norm(
        x, *(state[f"{name}.norm.{name_suffix}"] for name_suffix in ("running_mean", "running_var", "weight", "bias"))
    )


def compute_pyramid(state, image, deviation):
    pixels = torch.from_numpy(image).permute(2, 0, 1)[None].float()
    x = (pixels if deviation == "bgr" else pixels.flip(1)) - torch.tensor([103.53, 116.28, 123.675])[:, None, None]
    x = functional.pad(x, (0, -x.shape[3] % 32, 0, -x.shape[2] % 32))
    x, feature_maps = functional.max_pool2d(convolve(state, "backbone.bottom_up.stem.conv1", x, 2).relu(), 3, 2, 1), {}
    for stage, count in BLOCK_COUNTS.items():
        for block in range(count):
            name, stride = f"backbone.bottom_up.res{stage}.{block}", 2 if block == 0 and stage > 2 else 1
            first, second = (1, stride) if deviation == "stride" else (stride, 1)
            y = convolve(state, f"{name}.conv2", convolve(state, f"{name}.conv1", x, first).relu(), second).relu()
            skip = convolve(state, f"{name}.shortcut", x, stride) if block == 0 else x
            x = (convolve(state, f"{name}.conv3", y) + skip).relu()
        feature_maps[stage] = x
    levels, coarser = {}, None
    for stage in (5, 4, 3, 2):
        lateral = convolve(state, f"backbone.fpn_lateral{stage}", feature_maps[stage])
        coarser = lateral if coarser is None else lateral + functional.interpolate(coarser, scale_factor=2)
        levels[stage] = convolve(state, f"backbone.fpn_output{stage}", coarser)
    return levels | {6: levels[5][..., ::2, ::2]}


def decode_boxes(boxes, deltas, size):
    sizes, centres = boxes[..., 2:] - boxes[..., :2], (boxes[..., 2:] + boxes[..., :2]) / 2
    centres, sizes = centres + deltas[..., :2] * sizes, sizes * deltas[..., 2:].exp()
    return torch.cat([centres - sizes / 2, centres + sizes / 2], -1).clamp(min=0).minimum(torch.tensor(size[::-1] * 2))


def generate_proposals(state, levels, size, deviation):
    level_boxes = []
    for level, features in levels.items():
        hidden, (rows, columns) = (
            convolve(state, "proposal_generator.rpn_head.conv", features).relu(),
            features.shape[2:],
        )
        logits = convolve(state, "proposal_generator.rpn_head.objectness_logits", hidden)[0].permute(1, 2, 0).flatten()
        deltas = convolve(state, "proposal_generator.rpn_head.anchor_deltas", hidden)[0].permute(1, 2, 0).reshape(-1, 4)
        widths = [math.sqrt((8 * 2**level) ** 2 / ratio) for ratio in (0.5, 1, 2)]
        shapes = torch.tensor(
            [
                [-width / 2, -width * ratio / 2, width / 2, width * ratio / 2]
                for width, ratio in zip(widths, (0.5, 1, 2))
            ]
        )
        shapes = shapes.round() if deviation == "anchor shapes" else shapes
        padded = [side * 4 for side in levels[2].shape[2:]]
        stride_y, stride_x = (
            (padded[0] // rows, padded[1] // columns) if deviation == "anchor stride" else (2**level,) * 2
        )
        corners = torch.tensor([[x * stride_x, y * stride_y] * 2 for y in range(rows) for x in range(columns)])
        boxes = decode_boxes((corners[:, None] + shapes).reshape(-1, 4), deltas, size)
        level_boxes.append(
            Boxes(boxes, torch.full((len(boxes),), level), logits)[logits.argsort(descending=True)[:1000]]
        )
    proposals = Boxes.join(level_boxes)
    proposals = proposals[(proposals.sizes > 0).all(1)]
    return proposals.xyxy[batched_nms(proposals.xyxy, proposals.scores, proposals.labels, 0.7)]


def predict_reference(state, image, deviation=None):
    """Return the proposals, and the detections from the top ones. `deviation` selects a torchvision convention."""
    levels = compute_pyramid(state, image, deviation)
    proposals, pooled = generate_proposals(state, levels, image.shape[:2], deviation), []
    for box in (top_proposals := proposals[:PROPOSAL_COUNT]):
        level = min(max(math.floor(4 + math.log2((box[2:] - box[:2]).prod().sqrt() / 224)), 2), 5)
        sampling = 2 if deviation == "sampling" else 0
        pooled.append(roi_align(levels[level], [box[None]], 7, 2**-level, sampling, aligned=deviation != "aligned"))

    def apply_linear(name, x):
        return functional.linear(x, state[f"roi_heads.{name}.weight"], state[f"roi_heads.{name}.bias"])

    hidden = apply_linear("box_head.fc2", apply_linear("box_head.fc1", torch.cat(pooled).flatten(1)).relu()).relu()
    scores = apply_linear("box_predictor.cls_score", hidden).softmax(1)
    scores = scores[:, 1:] if deviation == "background" else scores[:, :-1]
    deltas = apply_linear("box_predictor.bbox_pred", hidden).reshape(-1, CLASS_COUNT, 4) / torch.tensor([10, 10, 5, 5])
    boxes = decode_boxes(top_proposals[:, None], deltas, image.shape[:2])
    detections = Boxes(boxes.flatten(0, 1), torch.arange(CLASS_COUNT).repeat(len(top_proposals)), scores.flatten())
    return proposals, detections[batched_nms(detections.xyxy, detections.scores, detections.labels, 0.5)]


@pytest.fixture(scope="module")
def image():
    """The width is padded to 544, which is not a multiple of 64."""
    return np.hstack([scenes.render(seed).pixels for seed in range(3)])[40:100, :536].copy()


@pytest.fixture(scope="module")
def adapter_outputs(state, image, tmp_path_factory):
    torch.save({"model": state}, path := tmp_path_factory.mktemp("detectron2") / "model.pth")
    adapter = Adapter.load(path, imgsz=536)
    adapter.model.rpn._post_nms_top_n["testing"] = PROPOSAL_COUNT
    detections = adapter.predict([image], 0.0)[0]
    adapter.model.rpn._post_nms_top_n["testing"] = 1000
    images, features = adapter._extract_features(adapter.preprocess([image]))
    return adapter._generate_proposals(images, features, None)[0][0], detections


def assert_same_outputs(actual, expected):
    assert len(actual[0]) == len(expected[0])
    assert torch.cdist(actual[0], expected[0], p=math.inf).amin(1).max() < 0.01
    assert_same_detections(actual[1], expected[1], pixels=0.01, score=1e-4)


def test_adapter_matches_reference(state, image, adapter_outputs):
    assert_same_outputs(adapter_outputs, predict_reference(state, image))


@pytest.mark.parametrize("deviation", DEVIATIONS)
def test_comparison_detects_each_deviation(state, image, adapter_outputs, deviation):
    with pytest.raises(AssertionError):
        assert_same_outputs(adapter_outputs, predict_reference(state, image, deviation))


def test_aldi_ema_weights_and_input_size_load_and_round_trip(state):
    student = {name: value + 1 for name, value in state.items()}
    torch.save({"model": student, "ema": {f"model.{name}": value for name, value in state.items()}}, "aldi.pth")
    adapter = Adapter.load("aldi.pth")
    assert adapter.facts.input.fit((512, 1024)) == (1024, 2048)
    adapter.save("back.pth")
    saved = torch.load("back.pth")["model"]
    assert saved.keys() == state.keys()
    assert all(torch.equal(saved[name], state[name]) for name in state)


CONFIG = """
_BASE_: base.yaml
INPUT: {FORMAT: RGB}
MODEL:
  PIXEL_MEAN: [103.53, 116.28, 123.675]
  PIXEL_STD: (50, 50, 50)
"""


def test_non_default_conventions_require_config_and_are_saved(state, image):
    stem = "backbone.bottom_up.stem.conv1.weight"
    torch.save({"model": state | {stem: state[stem] * 50}}, "normalised.pth")
    with pytest.raises(SfodkitError, match="--weights-config"):
        Adapter.load("normalised.pth")
    Path("config.yaml").write_text(CONFIG)
    Path("base.yaml").write_text("MODEL: {RESNETS: {STRIDE_IN_1X1: False}}")
    Adapter.load("normalised.pth", imgsz=536).save("saved/again.pth")
    adapter = Adapter.load("saved/again.pth")
    adapter.model.rpn._post_nms_top_n["testing"] = PROPOSAL_COUNT
    expected = predict_reference(state, image[..., ::-1].copy(), "stride")[1]
    assert_same_detections(adapter.predict([image], 0.0)[0], expected, pixels=0.01, score=1e-4)


def test_zoo_pickle_loads_without_mask_head(state):
    arrays = {name: value.numpy() for name, value in state.items()} | {"roi_heads.mask_head.deconv.bias": np.ones(2)}
    Path("zoo.pkl").write_bytes(pickle.dumps({"model": arrays, "__author__": "zoo"}, protocol=2))
    assert Adapter.load("zoo.pkl").facts.input.fit((400, 500)) == (800, 1000)


@pytest.mark.parametrize("channel_order", ["L", "YUV"])
def test_unsupported_input_format_is_rejected(channel_order):
    families.build("detectron2-r50").save("model.pth")
    Path("custom.yaml").write_text(f"MODEL: {{PIXEL_STD: [1, 1, 1]}}\nINPUT: {{FORMAT: {channel_order}}}\n")
    with pytest.raises(SfodkitError, match=f"INPUT.FORMAT is {channel_order}"):
        Adapter.load("model.pth", config="custom.yaml")
