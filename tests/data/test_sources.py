"""Listing the images of a path or a list."""

from pathlib import Path

import numpy as np
import pytest
import torch
from layouts import image, write
from PIL import Image

import sfodkit
from sfodkit import SfodkitError
from sfodkit.data import list_images


def write_images(names):
    for name in names.split():
        image(f"set/{name}.png")


def list_names(data="set", split="train"):
    return " ".join(item.path.relative_to("set").with_suffix("").as_posix() for item in list_images(data, split))


@pytest.mark.parametrize(
    ("train", "val", "other"),
    [
        ("train/a", "validation/b", "test/c"),
        ("Training/a", "test/b", ""),
        ("data/images/train2024/a", "data/images/valid2024/b", ""),
        ("cam1/train/a cam2/train/a", "cam1/val/b cam2/val/b", ""),
        ("train/test_track/a", "val/train/b", ""),
        ("trainval/train/a", "trainval/val/b", ""),
        ("train_1 train_2", "val_1", ""),
    ],
)
def test_unknown_layout_splits_are_not_merged(train, val, other):
    write_images(f"{train} {val} {other}")
    assert (list_names(), list_names(split="val")) == (train, val)
    assert sorted(list_names("set:split=all").split()) == sorted(f"{train} {val} {other}".split())


def test_images_outside_splits_are_kept(notices):
    write_images("highway/a test train train_station/b")
    assert list_names() == "highway/a test train train_station/b"
    write_images("val/c")
    assert list_names() == "highway/a test train train_station/b"
    assert "without 1 file(s) of other splits" in notices[-1]
    assert list_names("set:split=validation") == "val/c"


def test_missing_train_split_does_not_fall_back_to_val():
    write_images("val/a test/b")
    with pytest.raises(SfodkitError, match=r"no train split; choose one of \[test, val\]"):
        list_images("set")


def test_index_files_split_unknown_layout():
    write_images("images/a images/b")
    write("set/train.csv", "a.png,car"), write("set/val.csv", "b.png,car")
    with pytest.raises(SfodkitError, match=r"train\.csv is not a list of image paths"):
        list_images("set")
    write("set/train.txt", "images/a.png")
    assert list_names() == "images/a"


@pytest.mark.parametrize(
    ("files", "is_input"),
    [
        ({"camera/predictions.json": "[]", "camera/images/a.png": None}, True),
        ({"site/config.yaml": "", "site/report.html": "", "site/weights/a.pt": "", "site/a.png": None}, True),
        ({"site/masks/a.txt": "", "site/overlays/a.txt": "", "site/images/a.png": None}, True),
        ({"runs/segment1/a.png": None}, True),
        ({"runs/demo/a.png": None}, True),
        ({"runs/predict2/predictions.json": "[]", "runs/predict2/images/a.png": None}, False),
        ({"old/predictions.json": '[{"category_name": "car"}]', "old/images/a.png": None}, False),
        ({"old/masks/a.png": None, "old/overlays/a.png": None}, False),
    ],
)
def test_only_run_output_directories_are_skipped(files, is_input):
    write_images("b")
    for name, content in files.items():
        image(f"set/{name}") if content is None else write(f"set/{name}", content)
    assert len(list_images("set")) == 1 + is_input


PIXELS = np.zeros((32, 32, 3), np.uint8)
IN_MEMORY = {
    "arrays": [PIXELS, PIXELS],
    "batch": np.stack([PIXELS, PIXELS]),
    "PIL": [Image.fromarray(PIXELS)],
    "tensor": torch.zeros(2, 3, 32, 32),
}


@pytest.mark.parametrize("kind", IN_MEMORY)
@pytest.mark.parametrize("command", ["adapt", "evaluate", "label", "probe", "train", "write_priors"])
def test_in_memory_images_are_rejected(command, kind):
    from manual import TinyDetector

    with pytest.raises(SfodkitError, match=r"expected .*the path.* got (list|ndarray|Image|Tensor)"):
        getattr(sfodkit, command)(sfodkit.Adapter.wrap(TinyDetector(2), ["car", "person"]), IN_MEMORY[kind])
    assert not Path("runs").exists()


def test_generators_and_arrays_of_paths_are_accepted():
    write_images("a b")
    assert list_names(iter(["set/a.png", "set/b.png"])) == list_names(np.array(["set/a.png", "set/b.png"])) == "a b"
