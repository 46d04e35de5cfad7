"""The public Python API: names, signatures, reprs and accepted input types."""

import inspect
import pydoc
import runpy
from typing import get_args

import cv2
import numpy as np
import pytest
import torch
from families import assert_same_detections, render_street
from layouts import write
from manual import ROOT
from PIL import Image

import sfodkit
from sfodkit import SfodkitError, config, evaluate, predict

COMMAND_SETTINGS = {
    "adapt": config.AdaptSettings,
    "train": config.TrainSettings,
    "label": config.LabelSettings,
    "evaluate": config.ValSettings,
    "predict": config.PredictSettings,
    "probe": config.ProbeSettings,
    "write_priors": config.PriorSettings,
}


@pytest.mark.parametrize("name", COMMAND_SETTINGS)
def test_signature_and_docstring_list_every_option(name):
    command, fields = getattr(sfodkit, name), COMMAND_SETTINGS[name].model_fields
    assert get_args(command.__annotations__["options"])[0].__annotations__.keys() == fields.keys()
    assert fields.keys() <= inspect.signature(command).parameters.keys()
    help_text = pydoc.plain(pydoc.render_doc(command))
    assert [
        option for option in inspect.signature(command).parameters if f"    {option}: " not in command.__doc__
    ] == []
    assert fields["batch"].description in help_text


def test_dir_lists_only_public_names():
    assert dir(sfodkit) == sorted([*sfodkit.__all__, "__version__"])
    assert all(getattr(sfodkit, name).__name__ == name for name in sfodkit.__all__)


def test_api_reference_is_up_to_date():
    assert runpy.run_path(ROOT / "scripts/api_reference.py")["build_reference"]() == (ROOT / "docs/api.md").read_text()


@pytest.mark.slow
def test_result_reprs_fit_on_one_line(tiny, streets, few):
    result = sfodkit.adapt(tiny, few, val=streets / "foggy", method="adabn", select=False)
    scores = f"map50_before={result.before.map50:.3f}, map50_after={result.after.map50:.3f}"
    assert repr(result) == f"Result(changed=True, weights='runs/adapt/weights/adapted.pt', {scores})"
    other_results = result.after, predict(tiny, few), sfodkit.probe(tiny, streets / "clear", images=1, trials=2)
    assert all(len(repr(other)) < 80 for other in other_results)


IMAGE_CONVERTERS = {
    "array": lambda image: cv2.cvtColor(image, cv2.COLOR_RGB2BGR),
    "reversed view": lambda image: image[..., ::-1],
    "with alpha": lambda image: cv2.cvtColor(image, cv2.COLOR_RGB2BGRA),
    "PIL": Image.fromarray,
    "float batch": lambda image: torch.from_numpy(image).permute(2, 0, 1)[None] / 255,
    "byte tensor": lambda image: torch.from_numpy(image).permute(2, 0, 1),
    "glob": lambda image: write("in/a/[1].png", image) and write("in/a/notes.txt", "x") and "in/**/*",
    "name like a glob": lambda image: str(write("in/[1].png", image)),
}


@pytest.mark.parametrize("form", IMAGE_CONVERTERS)
def test_image_input_types_give_same_detections(tiny, form):
    (actual,) = predict(tiny, IMAGE_CONVERTERS[form](render_street(3)), conf=0.02).detections.values()
    assert_same_detections(actual, tiny.predict([render_street(3)], 0.02)[0])


def test_mixed_input_list_keeps_order(tiny):
    result = predict(tiny, [render_street(1), write("b.png", render_street(2)), torch.rand(2, 3, 64, 64)])
    assert [image.path.name for image in result.detections] == ["image0.jpg", "b.png", "image2.jpg", "image3.jpg"]
    assert len(list(result.folder.glob("images/*"))) == 4


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (np.zeros((9, 9, 3)), "uint8"),
        (torch.zeros(9, 9, 3), "a tensor must be"),
        (-torch.ones(3, 9, 9), "leave normalising"),
        (3.5, "a float is no source"),
        ("no/*.jpg", "no image or video matches"),
        ([], "found no images"),
    ],
)
def test_invalid_source_is_rejected(tiny, source, message):
    with pytest.raises(SfodkitError, match=message):
        predict(tiny, source)


def test_classes_accepts_names_and_indices(tiny, streets):
    def predict_labels(classes):
        return set(
            next(iter(predict(tiny, render_street(3), conf=0.001, classes=classes).detections.values())).labels.tolist()
        )

    assert [predict_labels(classes) for classes in (None, 1, [0], "1", "Pedestrian")] == [{0, 1}, {1}, {0}, {1}, {1}]
    assert list(evaluate(tiny, streets / "clear", classes=[1]).classes) == ["person"]
    with pytest.raises(SfodkitError, match="indices run from 0 to 1"):
        predict_labels([2])
