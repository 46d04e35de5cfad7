"""Inputs that are deleted during a run, are resumed from another directory, or have no file."""

import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import yaml
from runs import QUICK, Crash, crash_at_step, have_equal_weights

from sfodkit import SfodkitError, adapt, label, open_dataset, train
from sfodkit.data import ImageRef, list_images
from sfodkit.data.cache import ImageCache
from sfodkit.data.transforms.mosaics import compute_canvas_size
from sfodkit.inputs import InputRule
from sfodkit.runs.input_paths import rebase_input_paths

FAST_AUTO = {"steps": 2, "rounds": 2, "batch": 2, "method_options": {"synthesis_steps": 1, "trial_images": 4}}


@pytest.fixture
def dataset(streets):
    """A dataset whose image files may be deleted."""
    dataset = open_dataset(streets / "clear", "train").subsample_evenly(30)
    paths = [Path(shutil.copy(sample.image.path, ".")) for sample in dataset.samples]
    return replace(dataset, samples=[replace(s, image=ImageRef(path)) for s, path in zip(dataset.samples, paths)])


def delete_images_during_run(monkeypatch, images, load_interval):
    """Bypass the image cache, and delete every `load_interval`-th loaded image. Returns the list of deleted paths."""
    original_load, deleted_paths, loaded_images = ImageCache.load, [], []

    def load(store, image, *arguments):
        store._cache.clear()
        decoded = original_load(store, image, *arguments)
        loaded_images.append(image)
        if len(loaded_images) % load_interval == 0 and image in images and image.path.exists():
            image.path.unlink()
            deleted_paths.append(image.path)
        return decoded

    monkeypatch.setattr(ImageCache, "load", load)
    return deleted_paths


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["auto", "labelled", "focus", "source-map", "train"])
def test_run_survives_images_deleted_in_every_phase(tiny, dataset, monkeypatch, mode):
    images = list_images(dataset)
    deleted_paths = delete_images_during_run(monkeypatch, images, {"auto": 13, "labelled": 13}.get(mode, 11))
    if mode == "train":
        result = train(tiny, dataset, steps=8, batch=2)
    elif mode in ("auto", "labelled"):
        result = adapt(tiny, images, labelled=dataset.subsample_evenly(8) if mode == "labelled" else None, **FAST_AUTO)
    else:
        result = adapt(
            tiny, images, **QUICK | {"select": True, "bn": "freeze"}, prior=None if mode == "focus" else mode
        )
    assert len(deleted_paths) > 3
    assert result.weights.is_file() and (result.folder / "report.html").is_file()
    assert result.skipped
    assert {Path(message.split()[0]) for message in result.skipped} <= set(deleted_paths)


@pytest.mark.parametrize("pick", [None, 30])
@pytest.mark.slow
def test_label_exports_remaining_images(tiny, dataset, monkeypatch, pick):
    images = list_images(dataset)
    deleted_paths = delete_images_during_run(monkeypatch, images, 31)
    labels = label(tiny, images, pick=pick, out="export")
    assert deleted_paths
    assert {image.path for image in labels.boxes} == {image.path for image in images} - set(deleted_paths)
    assert len(open_dataset("export", "train")) == len(labels.boxes)


def test_run_survives_deletion_of_all_val_images(tiny, few, dataset, monkeypatch):
    val = replace(dataset, samples=dataset.samples[-2:])
    original_load = ImageCache.load

    def load(*arguments):
        for sample in val.samples:
            sample.image.path.unlink(missing_ok=True)
        return original_load(*arguments)

    monkeypatch.setattr(ImageCache, "load", load)
    result = adapt(tiny, few, val=val, val_every=2, **QUICK)
    assert result.after is None
    assert (result.folder / "report.html").is_file()


@pytest.mark.parametrize("output_directory", ["runs/adapt", "../results"])
def test_resume_from_another_directory_after_project_move(tiny, few, monkeypatch, output_directory):
    shutil.copytree(few, "old/project/images")
    tiny.save("old/project/w.pt")
    with monkeypatch.context() as patch:
        patch.chdir("old/project")
        expected = adapt("w.pt", "images", method="adabn", select=False, imgsz=64, out=output_directory)
    Path("old").rename("new")
    Path("images").mkdir()  # must not be mistaken for the run's input
    actual = adapt(out=Path("new/project", output_directory), resume=True)
    assert have_equal_weights(actual.adapter, expected.adapter)
    assert "--source new/project/images" in actual.next_command


def test_stopped_run_without_stored_working_directory_resumes_from_another_directory(tiny, few, monkeypatch):
    shutil.copytree(few, "project/images")
    with monkeypatch.context() as patch, pytest.raises(Crash):
        patch.chdir("project")
        crash_at_step(patch, 3)
        adapt(tiny, "images", **QUICK)
    config_path = Path("project/runs/adapt/config.yaml")
    config = yaml.safe_load(config_path.read_text())
    del config["working_directory"]
    config_path.write_text(yaml.safe_dump(config))
    assert have_equal_weights(
        adapt(tiny, out=config_path.parent, resume=True).adapter, adapt(tiny, few, **QUICK).adapter
    )


def test_rebasing_keeps_options_and_names_and_finds_default_datasets_directory():
    for name in ("run", "datasets", "boxes", "clips"):
        Path("project", name).mkdir(parents=True)
    Path("project/large.pt").touch()
    names = {"weights": "facebook/detr-resnet-50", "val": "kitti", "prior": "boxes", "working_directory": ".."}
    actual = rebase_input_paths(names | {"tgt": "clips:stride=2", "assistant": "large.pt"}, Path("project/run"))
    paths = {"tgt": "project/clips:stride=2", "assistant": "project/large.pt", "datasets": "project/datasets"}
    assert actual == names | paths


def test_fixed_canvas_model_trains_on_full_canvas():
    rule = InputRule((160, 160), pad_to_bounds=True, whole_canvas=True)
    assert compute_canvas_size(np.array([90, 160]), 0, rule) == (160, 160)


def test_array_lists_raise_sfodkit_error(tiny, few):
    arrays = [image.read() for image in list_images(few)]
    for inputs in ({"tgt": arrays}, {"tgt": few, "val": arrays[0]}, {"tgt": few, "labelled": arrays}):
        with pytest.raises(SfodkitError):
            adapt(tiny, **inputs)
    with pytest.raises(SfodkitError):
        train(tiny, arrays)
