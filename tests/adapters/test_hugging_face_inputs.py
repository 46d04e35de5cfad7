import numpy as np
import pytest
import torch
import transformers
from families import assert_same_detections
from hugging_face_models import SMALL_SIZE, build_model, generate_image, predict_stock, save_model
from PIL import Image

from sfodkit import Adapter, SfodkitError
from sfodkit.adapters.parity import capture_inputs
from sfodkit.structures import Boxes

pytestmark = pytest.mark.slow

IMAGE = generate_image()
GUIDE_SETTINGS = {
    "size": {"max_height": 160, "max_width": 160},
    "do_pad": True,
    "pad_size": {"height": 160, "width": 160},
}
PROCESSOR_SETTINGS = {
    "edges": {},
    "equal-edges": {"size": {"shortest_edge": 100, "longest_edge": 100}},
    "max-size": {"size": {"max_height": 70, "max_width": 150}},
    "fine-tuning-guide": GUIDE_SETTINGS,
    "pad-size": {"pad_size": {"height": 170, "width": 200}},
    "pad-size-without-do-pad": {"do_pad": False, "pad_size": {"height": 170, "width": 200}},
    "fixed-size": {"size": {"height": 100, "width": 150}},
    "no-resize": {"do_resize": False},
    "no-resize-padded": {"do_resize": False, "pad_size": {"height": 200, "width": 200}},
    "no-rescale": GUIDE_SETTINGS | {"do_rescale": False},
    "rescale-factor": GUIDE_SETTINGS | {"rescale_factor": 1 / 127.5, "image_mean": 1.0, "image_std": 0.5},
    "no-normalize": GUIDE_SETTINGS | {"do_normalize": False},
    "raw-pixels": {"do_normalize": False, "do_rescale": False},
    "nearest": {"resample": Image.Resampling.NEAREST},
    "bicubic": {"resample": Image.Resampling.BICUBIC},
    "ignored-size-divisor": {"size_divisor": 32},
}


def build_pipeline(model, processor):
    return transformers.pipeline("object-detection", model=model, image_processor=processor, device="cpu")


def build_rt_detr():
    model = build_model("rt_detr")
    model.config.anchor_image_size = None
    return model


def assert_same_inputs(adapter, processor):
    for size in [(75, 131), (133, 67), (90, 90), (96, 120), (31, 199)]:
        image = generate_image(*size)
        actual = capture_inputs(adapter.model, lambda image=image: adapter.predict([image]))
        expected = processor(Image.fromarray(image), return_tensors="pt")
        torch.testing.assert_close(actual[0], expected["pixel_values"].float(), atol=1e-4, rtol=1e-5)
        assert torch.equal(actual[1], expected.get("pixel_mask", torch.ones_like(actual[1])))


@pytest.mark.parametrize("name", PROCESSOR_SETTINGS)
def test_inputs_and_detections_match_processor_before_and_after_saving(name):
    processor = save_model(model := build_model(), **PROCESSOR_SETTINGS[name])
    adapter = Adapter.load("model")
    assert_same_inputs(adapter, processor)
    assert_same_detections(adapter.predict([IMAGE], 0.0)[0], predict_stock(model, processor, IMAGE))
    adapter.save("saved")
    assert_same_inputs(adapter, transformers.AutoImageProcessor.from_pretrained("saved"))


def test_pipeline_pil_backend_is_used():
    processor = transformers.DetrImageProcessorPil(size=SMALL_SIZE, resample=Image.Resampling.HAMMING)
    assert_same_inputs(Adapter.wrap(build_pipeline(build_model(), processor)), processor)


@pytest.mark.parametrize(
    ("name", "size_option", "expected_canvas"),
    [
        ("fine-tuning-guide", {"imgsz": 200}, (200, 200)),
        ("pad-size", {"imgsz": 250}, (250, 250)),
        ("fixed-size", {"imgsz": 120}, (120, 120)),
        ("no-resize", {"imgsz": 262}, (150, 262)),
        ("fine-tuning-guide", {"short_side": 150}, (150, 262)),
    ],
)
def test_saved_processor_follows_new_input_size(name, size_option, expected_canvas):
    save_model(build_model(), **PROCESSOR_SETTINGS[name])
    adapter = Adapter.load("model").configure(**size_option)
    adapter.save("saved")
    assert adapter.preprocess([IMAGE]).size == expected_canvas
    assert_same_inputs(adapter, transformers.AutoImageProcessor.from_pretrained("saved"))
    assert Adapter.load("saved").facts.input == adapter.facts.input


@pytest.mark.parametrize(
    ("size", "expected_canvas"),
    [({"height": 124, "width": 156}, (124, 156)), ({"height": 100, "width": 100}, (128, 128)), (SMALL_SIZE, (92, 160))],
)
def test_rt_detr_size_is_rounded_only_if_unsupported(size, expected_canvas):
    save_model(build_rt_detr(), size=size)
    adapter = Adapter.load("model")
    assert adapter.preprocess([IMAGE]).size == expected_canvas
    assert len(adapter.predict([generate_image(70, 160)], 0.0)[0]) == 12


def test_padded_rt_detr_boxes_are_relative_to_padded_input():
    processor = save_model(model := build_rt_detr(), **GUIDE_SETTINGS)
    image = generate_image(40, 80)
    expected = predict_stock(model, processor, image, target_size=(80, 80))
    assert_same_detections(Adapter.load("model").predict([image], 0.0)[0], expected)


@pytest.mark.parametrize(("build", "expected_box"), [(build_model, [0.5] * 4), (build_rt_detr, [0.5, 0.25, 0.5, 0.25])])
def test_training_targets_are_normalised_like_predictions(build, expected_box):
    save_model(build(), **GUIDE_SETTINGS)
    adapter, calls = Adapter.load("model"), []
    with adapter.model.register_forward_pre_hook(lambda _, args, kwargs: calls.append(kwargs), with_kwargs=True):
        adapter(adapter.preprocess([generate_image(80, 160)]), [Boxes.from_annotations([[40, 20, 120, 60]], [0])])
    assert calls[0]["labels"][0]["boxes"].tolist() == [expected_box]


def test_missing_processor_is_rejected():
    transformers.DetrImageProcessor().save_pretrained("models")
    build_model().save_pretrained("models/first")
    with pytest.raises(SfodkitError, match=r"models/first has no preprocessor_config\.json"):
        Adapter.load("models/first")
    with pytest.raises(SfodkitError, match=r"models/first has no preprocessor_config\.json"):
        Adapter.wrap(transformers.AutoModelForObjectDetection.from_pretrained("models/first"))


def test_trainer_checkpoint_uses_output_directory_processor():
    (processor := transformers.DetrImageProcessor(size=SMALL_SIZE)).save_pretrained("run")
    build_model().save_pretrained("run/checkpoint-500")
    assert_same_inputs(Adapter.load("run/checkpoint-500"), processor)


def test_default_processor_is_reported(notices):
    Adapter.wrap(build_model())
    assert any("default DetrImageProcessor" in notice for notice in notices)


def test_size_that_transformers_cannot_use_is_rejected():
    save_model(build_model(), size={"longest_edge": 100})
    with pytest.raises(SfodkitError, match=r"has size \{'longest_edge': 100\}"):
        Adapter.load("model")


def test_parity_check_rejects_custom_preprocessing():
    class BgrProcessor(transformers.DetrImageProcessor):
        def preprocess(self, images, *args, **kwargs):
            return super().preprocess(np.array(images)[..., ::-1].copy(), *args, **kwargs)

    with pytest.raises(SfodkitError, match="cannot reproduce the image processor BgrProcessor"):
        Adapter.wrap(build_pipeline(build_model(), BgrProcessor(size=SMALL_SIZE)))


def test_parity_check_rejects_custom_postprocessing():
    class TemperatureProcessor(transformers.DetrImageProcessor):
        def post_process_object_detection(self, outputs, **kwargs):
            outputs.logits = outputs.logits * 3
            return super().post_process_object_detection(outputs, **kwargs)

    with pytest.raises(SfodkitError, match="cannot reproduce the scores"):
        Adapter.wrap(build_pipeline(build_model(), TemperatureProcessor(size=SMALL_SIZE)))
