"""torchvision detectors with modified transforms, without a background label, or with frozen parameters."""

import copy
from functools import partial

import pytest
import torch
from families import NAMES, assert_same_detections, render_street
from torch import nn
from torch.nn import functional
from torchvision.models.detection import FCOS, FasterRCNN, RetinaNet
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.models.detection.transform import GeneralizedRCNNTransform
from torchvision.transforms.functional import to_tensor

from sfodkit import Adapter, SfodkitError
from sfodkit.adapters import torchvision_dense
from sfodkit.inputs import Batch
from sfodkit.structures import Boxes

IMAGE = render_street()
TARGET = Boxes.from_annotations([[8, 8, 28, 28], [30, 30, 50, 50]], [0, 2])


def build_model(model_class, output_count=4):
    backbone = nn.Sequential(*(nn.Conv2d(channel_count, 32, 3, 2, 1) for channel_count in (3, 32, 32)))
    backbone.out_channels = 32
    anchors = AnchorGenerator(((16,),), ((1.0,),))
    options = {"anchor_generator": anchors, "score_thresh": 0.0, "detections_per_img": 20}
    if model_class is FasterRCNN:
        options = {"rpn_anchor_generator": anchors, "rpn_post_nms_top_n_test": 10}
    model = model_class(backbone, output_count, min_size=64, max_size=128, **options).eval()
    for name, parameter in model.named_parameters():
        if parameter.ndim > 1 and "bbox" not in name:  # the default initialisation gives tied scores
            nn.init.kaiming_normal_(parameter, nonlinearity="linear")
    return model


@torch.no_grad()
def predict_with_torchvision(model, first_label=1):
    (output,) = model([to_tensor(IMAGE)])
    return Boxes(output["boxes"], output["labels"] - first_label, output["scores"])[output["labels"] >= first_label]


class UnnormalizedTransform(GeneralizedRCNNTransform):
    def normalize(self, image):
        return image


def resize_to_fixed_size(image, target):
    return functional.interpolate(image[None], (48, 80), mode="bilinear")[0], target


TRANSFORM_ATTRIBUTES = {
    "identity_normalize": {"normalize": lambda image: image},
    "affine_normalize": {"normalize": lambda image: image * 4 - 1},
    "identity_resize": {"resize": lambda image, target: (image, target)},
    "fixed_resize": {"resize": resize_to_fixed_size},
    "tensor_statistics": {"image_mean": torch.tensor([0.3, 0.4, 0.5]), "image_std": torch.tensor([0.2, 0.25, 0.3])},
    "single_value_statistics": {"image_mean": [0.5], "image_std": [0.25]},
    "fixed_size": {"fixed_size": (100, 60)},
    "size_divisible_1": {"size_divisible": 1},
    "size_divisible_24": {"size_divisible": 24},
    "subclass": {"__class__": UnnormalizedTransform},
}


@pytest.mark.parametrize("model_class", [FasterRCNN, RetinaNet])
@pytest.mark.parametrize("modification", TRANSFORM_ATTRIBUTES)
def test_modified_transform_predicts_like_torchvision(model_class, modification):
    model = build_model(model_class)
    for name, value in TRANSFORM_ATTRIBUTES[modification].items():
        setattr(model.transform, name, value)
    actual = Adapter.wrap(model, NAMES).predict([IMAGE])[0]
    assert_same_detections(actual, predict_with_torchvision(model), count=3, score=1e-5)


@pytest.fixture
def small_architectures(monkeypatch):
    """Let `Adapter.load` build this module's RetinaNet and FCOS."""
    for arch, model_class in (("retinanet-custom", RetinaNet), ("fcos-custom", FCOS)):
        builder = partial(lambda model_class, num_classes: build_model(model_class, num_classes), model_class)
        monkeypatch.setitem(torchvision_dense.BUILDERS, arch, builder)


@pytest.mark.parametrize("modification", ["affine_normalize", "identity_resize", "fixed_resize", "tensor_statistics"])
def test_modified_transform_is_restored_from_checkpoint(modification, small_architectures):
    model = build_model(RetinaNet)
    vars(model.transform).update(TRANSFORM_ATTRIBUTES[modification])
    Adapter.wrap(model, NAMES).save("model.pt")
    actual = Adapter.load("model.pt").predict([IMAGE])[0]
    assert_same_detections(actual, predict_with_torchvision(model), count=3, score=1e-5)


def test_imgsz_overrides_identity_resize():
    model = build_model(RetinaNet)
    vars(model.transform).update(TRANSFORM_ATTRIBUTES["identity_resize"])
    assert Adapter.wrap(model, NAMES, imgsz=100).preprocess([IMAGE]).letterboxes[0].resized == (45, 100)


def test_transform_of_another_class_is_rejected():
    model = build_model(RetinaNet)
    model.transform = nn.Identity()
    with pytest.raises(SfodkitError, match=r"model.transform\) is a Identity"):
        Adapter.wrap(model)


@pytest.mark.parametrize("model_class", [RetinaNet, FCOS])
def test_label_zero_is_foreground_when_every_output_is_named(model_class, small_architectures):
    model = build_model(model_class, 3)
    model.head.classification_head.cls_logits.bias.data[0] += 1
    expected = predict_with_torchvision(model, first_label=0)
    assert 0 in expected.labels[:5]
    adapter = Adapter.wrap(model, NAMES)
    adapter.save("model.pt")
    for restored in (adapter, Adapter.load("model.pt")):
        assert restored.names == NAMES
        assert_same_detections(restored.predict([IMAGE])[0], expected, count=5, score=1e-5)

    batch = Batch.from_pixels(torch.rand(1, 3, 64, 64))
    expected_losses = copy.deepcopy(model).train()(
        list(batch.pixels), [{"boxes": TARGET.xyxy, "labels": TARGET.labels}]
    )
    actual_losses = adapter.copy().train()(batch, [TARGET]).losses
    torch.testing.assert_close(actual_losses["class"], expected_losses["classification"])
    pruned_scores = adapter.with_classes([2, 0]).candidates(batch)[0].scores
    torch.testing.assert_close(pruned_scores, adapter.candidates(batch)[0].scores[:, [2, 0]])
    with pytest.raises(SfodkitError, match="has 3 classes"):
        Adapter.wrap(adapter, NAMES[:2])


@pytest.mark.parametrize(("output_count", "bias", "class_count"), [(1, -9, 1), (3, 3, 3), (3, -9, 2)])
def test_class_count_without_names(output_count, bias, class_count):
    model = build_model(RetinaNet, output_count)
    model.head.classification_head.cls_logits.bias.data[0] = bias
    assert len(Adapter.wrap(model).names) == class_count


def test_detection_of_assumed_background_is_rejected():
    adapter = Adapter.wrap(build_model(RetinaNet, 3))
    adapter.predict([IMAGE])
    adapter.model.head.classification_head.cls_logits.bias.data[0] = 3  # as on an image that contains class 0
    with pytest.raises(SfodkitError, match="give all 3 class names"):
        adapter.predict([IMAGE])


def test_fully_frozen_model_trains_and_partly_frozen_model_stays_so():
    model = build_model(RetinaNet).requires_grad_(False)
    adapter = Adapter.wrap(model, NAMES)
    for student in (adapter, Adapter.wrap(adapter.copy().requires_grad_(False))):
        sum(student.train()(Batch.from_pixels(torch.rand(1, 3, 64, 64)), [TARGET]).losses.values()).backward()
        assert all(parameter.grad.any() for parameter in student.parameters())
    assert not any(parameter.requires_grad for parameter in model.parameters())
    model.head.requires_grad_(True)
    assert not any(parameter.requires_grad for parameter in Adapter.wrap(model).model.backbone.parameters())
