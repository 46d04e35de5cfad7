import shutil
from pathlib import Path
from types import SimpleNamespace

import layouts
import numpy as np
import pytest
import torch
from click.testing import CliRunner
from PIL import Image
from runs import QUICK, have_equal_weights, make_boxes, make_soft_boxes, read_results
from torchvision.ops import box_iou

from sfodkit import Adapter, SfodkitError, adapt, open_dataset, write_priors
from sfodkit.cli import commands
from sfodkit.config import PriorSettings
from sfodkit.data import ImageRef
from sfodkit.data.formats.mask_directory import MaskDirectory
from sfodkit.data.formats.masks import read_foreground
from sfodkit.labelling import assistant, hub
from sfodkit.priors import Priors, build_box_prior
from sfodkit.structures import Boxes

DETR, OWL = "facebook/detr-resnet-50", "google/owlvit-base-patch32"
MASK = layouts.mask(1, 0, np.uint8)
MASK_ENCODINGS = {
    "ones.png": lambda: Image.fromarray(MASK),
    "white.png": lambda: Image.fromarray(MASK * 255),
    "bits.png": lambda: Image.fromarray(MASK > 0),
    "ids.png": lambda: Image.fromarray(MASK.astype(np.uint16) * 26001),
    "blue.png": lambda: Image.fromarray(MASK[..., None] * np.array([0, 0, 142], np.uint8)),
    "opaque.png": lambda: Image.fromarray(MASK * 255).convert("RGBA"),
    "cut-out.png": lambda: Image.fromarray(np.dstack([MASK * 0 + 255] * 3 + [MASK * 255])),
    "palette.png": lambda: Image.fromarray(MASK * 255).convert("RGB").quantize(2),
    "lossy.jpg": lambda: Image.fromarray(MASK * 255),
    "soft.png": lambda: Image.fromarray((MASK * 200 + np.arange(96) % 56).astype(np.uint8)),
    "probabilities.tif": lambda: Image.fromarray((MASK * 0.8 + 0.1).astype(np.float32)),
}


class MockDetector:
    """A mock hub detector that detects a car, a person and a dog in any image."""

    name, names, score_range = "mock", ("dog", "person", "car"), (0.5, 1.0)

    def __init__(self, *_):
        pass

    def get_cache_key(self):
        return []

    def detect(self, pixels):
        return make_boxes([0, 0, 10, 10, 2, 1.0], [20, 0, 30, 10, 1, 0.4], [40, 0, 50, 10, 0, 1.0])


@pytest.mark.parametrize("name", MASK_ENCODINGS)
def test_mask_encodings_decode_to_same_mask(name):
    MASK_ENCODINGS[name]().save(name)
    assert np.array_equal(read_foreground(Path(name)), MASK > 0)


def test_masks_are_paired_by_name_and_directory():
    images = [ImageRef(layouts.image(f"images/{name}")) for name in ("a/1.jpg", "b/1.jpg", "b/2.v1.jpg", "b/3.jpg")]
    masks = [layouts.write(f"masks/{name}", MASK) for name in ("a/1.png", "b/1.png", "2.v1.png", "b/3.jpg.png")]
    assert list(MaskDirectory(Path("masks"), images).files.values()) == masks
    layouts.write("flat/1.png", MASK)
    with pytest.raises(SfodkitError, match="matches both"):
        MaskDirectory(Path("flat"), images[:2])
    with pytest.raises(SfodkitError, match="several masks match"):
        MaskDirectory(Path("masks"), [ImageRef(layouts.image("elsewhere/1.jpg"))])
    layouts.write("transposed/3.png", MASK.T)
    with pytest.raises(SfodkitError, match="not the shape"):
        MaskDirectory(Path("transposed"), images[3:]).read(images[3])


def test_deleted_image_gets_box_prior_but_corrupt_mask_raises():
    image = ImageRef(layouts.image("images/1.jpg"))
    mask_path = layouts.write("masks/1.png", MASK)
    priors = Priors(None, [image], PriorSettings(prior="masks"))
    pseudo_labels, kept = [SimpleNamespace(image=image, size=MASK.shape)], [Boxes.from_annotations([[0, 0, 9, 9]], [0])]
    mask_path.write_bytes(b"corrupt")
    with pytest.raises(SfodkitError, match="cannot read the mask"):
        priors(pseudo_labels, kept)
    image.path.unlink()
    assert np.array_equal(priors(pseudo_labels, kept)[0], build_box_prior(kept[0], MASK.shape))


@pytest.mark.slow
def test_written_priors_give_same_weights_as_computed_priors(tiny, few):
    output_directory = write_priors(tiny, few, prior="source-map")
    assert len(list(output_directory.glob("overlays/*.jpg"))) == 6
    from_files = adapt(tiny, few, prior=output_directory / "masks", **QUICK).adapter
    assert have_equal_weights(from_files, adapt(tiny, few, prior="source-map", **QUICK).adapter)
    assert not have_equal_weights(from_files, adapt(tiny, few, **QUICK).adapter)


def test_priors_are_cached_by_content_and_settings(tiny, biased, few, monkeypatch):
    calls, compute_activation_map = [], Adapter.compute_activation_map
    monkeypatch.setattr(
        Adapter, "compute_activation_map", lambda *args: calls.append(1) or compute_activation_map(*args)
    )

    def count_computed_priors(model, images):
        calls.clear()
        write_priors(model, images, prior="source-map")
        return len(calls)

    assert [
        count_computed_priors(tiny, few),
        count_computed_priors(tiny, shutil.copytree(few, "moved")),
        count_computed_priors(biased, few),
    ] == [6, 0, 6]
    layouts.image(next(few.iterdir()))
    assert count_computed_priors(tiny, few) == 1
    for file in Path("cache").rglob("*.npz"):
        file.write_bytes(file.read_bytes()[:200])
    assert count_computed_priors(tiny, few) == 6


def test_assistant_affects_only_shared_classes():
    mock_assistant = assistant.Assistant(MockDetector(), ["cyclist", "Car", "pedestrian"], None)
    assert mock_assistant.classes == ["Car", "pedestrian"]
    teacher_boxes = make_boxes([60, 0, 70, 10, 0, 0.4], [80, 0, 90, 10, 1, 0.4])
    fused = mock_assistant.fuse(ImageRef(layouts.image("a.png")), teacher_boxes)
    assert fused.labels.tolist() == [1, 0, 1]
    assert fused.scores.tolist() == pytest.approx([0.5, 0.4, 0.2])
    with pytest.raises(SfodkitError, match="shares no class"):
        assistant.Assistant(MockDetector(), ["cell"], None)


def test_assistant_has_half_weight_in_soft_scores_of_shared_classes():
    mock_assistant = assistant.Assistant(MockDetector(), ["cyclist", "Car", "pedestrian"], None)
    fused = mock_assistant.fuse(ImageRef(layouts.image("a.png")), make_soft_boxes([0, 0, 10, 10, 0.3, 0.2, 0.1]))
    assert fused.class_scores.tolist() == [pytest.approx([0.3, 0.6, 0.05])]


@pytest.mark.slow
def test_assistant_changes_weights_and_is_reported(tiny, few, monkeypatch):
    monkeypatch.setattr("sfodkit.labelling.assistant.HubDetector", MockDetector)
    result = adapt(tiny, few, assistant="mock", **QUICK)
    assert "outside knowledge of car, person from mock" in result.summary
    assert read_results(result)["assistant"]["classes"] == ["car", "person"]
    assert not have_equal_weights(result.adapter, adapt(tiny, few, **QUICK).adapter)


@pytest.fixture
def street(real_data):
    """Return the real image with the largest total car area, and its car boxes."""
    samples = open_dataset(real_data / "kitti_semantics").samples[:40]
    cars = [[item.box for item in sample.objects if item.name == "car"] for sample in samples]
    cars = [Boxes.from_annotations(corners, [0] * len(corners)) for corners in cars]
    index = max(range(len(cars)), key=lambda index: cars[index].sizes.prod(1).sum())
    return samples[index].image, cars[index]


@pytest.mark.slow
def test_detr_and_sam_segment_real_cars(real_data, street):
    image, cars = street
    weights = real_data / "../models/yolo11n-kitti.pt"
    arguments = [
        "priors",
        "--weights",
        weights,
        "--tgt",
        image.path,
        "--prior",
        "grounded-sam",
        "--prior-detector",
        DETR,
    ]
    assert CliRunner().invoke(commands, list(map(str, arguments)), catch_exceptions=False).exit_code == 0
    mask, box_mask = read_foreground(next(Path("runs/priors/masks").iterdir())), build_box_prior(cars, image.size())
    assert 0.5 < mask[box_mask].mean() < 0.95  # the masks follow the outlines and do not fill the boxes
    assert mask[~box_mask].mean() < 0.1


@pytest.mark.slow
def test_open_vocabulary_detector_is_prompted_with_class_names(street):
    image, cars = street
    detections = assistant.CachedDetector(hub.HubDetector(OWL, ["giraffe", "car"], torch.device("cpu"), "auto"))(
        image.read()
    )
    assert detections.labels[0] == 1
    assert box_iou(detections.xyxy[:1], cars.xyxy).max() > 0.5


def test_wrong_model_type_is_rejected():
    layouts.write("bert/config.json", {"model_type": "bert"})
    with pytest.raises(SfodkitError, match="not an object detector"):
        hub.HubDetector("bert", [], torch.device("cpu"), "auto")
    with pytest.raises(SfodkitError, match="not a SAM model"):
        hub.HubSegmenter("bert", torch.device("cpu"), "auto")
