"""Runs identify inputs by content, score only held-out images, and do not share output directories."""

import json
import os
import shutil
from dataclasses import replace
from pathlib import Path

import layouts
import numpy as np
import pytest
import yaml
from layouts import write

from sfodkit import SfodkitError, adapt, evaluate, open_dataset, predict, train
from sfodkit.data import ImageRef
from sfodkit.data.cache import ImageCache
from sfodkit.data.transforms.mosaics import Augmentation, Mosaics
from sfodkit.data.transforms.photometry import MILD
from sfodkit.engine.stages import FixedLabels
from sfodkit.runs import source_models
from sfodkit.runs.cache import load_or_compute_array
from sfodkit.runs.directory import create_output_directory

SHORT_RUN = {"steps": 1, "batch": 2, "device": "cpu"}


def test_training_images_are_never_scored_as_held_out(tiny, streets, notices):
    dataset = open_dataset(streets / "clear", "train").subsample_evenly(10)
    result = train(tiny, dataset, val=dataset, **SHORT_RUN)
    assert (result.after.images, result.after.seen_images) == (2, 0)
    assert "on 8 images" in result.summary
    assert "on 7 images" in train(tiny, dataset, val=replace(dataset, samples=dataset.samples[:3]), **SHORT_RUN).summary
    scores = evaluate(tiny, dataset)
    assert f"split 'train': 10 images and {dataset.count_objects().total()} objects" in str(scores)
    assert "not a held-out split" in str(scores)
    assert "had seen 10 of these" in str(adapt(tiny, dataset, val=dataset, method="adabn", select=False))


def test_train_counts_images_without_labels(tiny, notices):
    layouts.yolo(Path("set"))
    layouts.image("set/images/train/2.jpg")
    train(tiny, "set", **SHORT_RUN)
    assert "Noted in the train split: 1 images with no label file, which count as empty" in notices


def test_ignored_regions_are_masked_except_labelled_objects(tiny, monkeypatch):
    layouts.kitti(Path("set"))
    pixels, examples = np.zeros((48, 96, 3), np.uint8), []
    pixels[8:30, 10:40, 0], pixels[4:12, 50:58, 1] = 255, 255  # a labelled car, and one in a DontCare region
    write("set/training/image_2/000000.png", pixels)
    write(
        "set/training/label_2/000000.txt", "Car 0 0 0 10 8 40 30" + " 0" * 7 + "\nDontCare 0 0 0 0 0 70 40" + " 0" * 7
    )
    monkeypatch.setattr(
        "sfodkit.api.train.FixedLabels",
        lambda training_examples: examples.extend(training_examples) or FixedLabels(training_examples),
    )
    train(tiny, "set", **SHORT_RUN)
    monkeypatch.setattr("sfodkit.data.transforms.photometry.jitter_colours", lambda pixels, *_: pixels)
    batch = Mosaics(examples, ImageCache(tiny.facts.input), (256, 256), Augmentation((1, 1), MILD)).build_batch(8, [0])
    assert batch.pixels[..., 0].max() == 255
    assert batch.pixels[..., 1].max() < 20


@pytest.mark.parametrize("edited", ["images/a.bmp", "masks/a.bmp"])
def test_resume_detects_edit_with_same_name_size_and_mtime(tiny, streets, edited):
    pixels = open_dataset(streets / "clear").samples[0].image.read()
    for name in ("images/a.bmp", "masks/a.bmp"):
        write(name, pixels)
    adapt(tiny, "images", out="run", prior="masks", method="focus", select=False, **SHORT_RUN)
    file_status = Path(edited).stat()
    pixels[60, 60] ^= 255
    os.utime(write(edited, pixels), ns=(file_status.st_atime_ns, file_status.st_mtime_ns))
    with pytest.raises(SfodkitError, match="has changed"):
        adapt(tiny, out="run", resume=True)


def test_source_model_cache_tracks_labels_and_recovers_from_corruption(monkeypatch):
    layouts.image("set/train/images/1.jpg")
    labels = write("set/train/labels/1.txt", "0 .5 .5 .2 .2")
    write("set/data.yaml", "train: ../train/images\nnames: [car]\n")
    settings, trained = source_models.TrainSettings(steps=1), []

    def mock_train(_model, _data, out, **_):
        trained.append(out)
        (
            write(out / "weights/trained.pt", "valid"),
            write(out / "resume.pt", ""),
            write(out / "config.yaml", "sfodkit: 1"),
        )

    def load(path):
        if path.read_text() != "valid":
            raise SfodkitError("damaged")

    def get_weights():
        return source_models.get_source_weights("set/data.yaml", settings, None, False, mock_train)

    monkeypatch.setattr(source_models.Adapter, "load", load)
    first = get_weights()
    assert (get_weights(), len(trained)) == (first, 1)
    for count, (file, text) in enumerate(
        [(first, "truncated"), (first.parents[1] / "config.yaml", "sfodkit: 0.2.0")], 2
    ):
        write(file, text)
        assert (get_weights(), len(trained)) == (first, count)
    file_status = labels.stat()
    os.utime(write(labels, "0 .5 .5 .2 .3"), ns=(file_status.st_atime_ns, file_status.st_mtime_ns))
    assert get_weights() != first
    monkeypatch.setenv("SFODKIT_CACHE", str(write("not-a-directory", "")))
    monkeypatch.setattr(source_models, "mkdtemp", lambda prefix: "elsewhere")
    assert get_weights().read_text() == "valid"


def test_corrupt_or_unwritable_cache_entry_is_recomputed():
    values, file = np.arange(999), Path("entry.npz")
    load_or_compute_array(file, lambda: values)
    assert np.array_equal(load_or_compute_array(file, pytest.fail), values)
    data = bytearray(file.read_bytes())
    data[4000] ^= 1
    file.write_bytes(data)
    for path in (file, file / "under-a-file.npz"):
        assert load_or_compute_array(path, lambda: -values)[1] == -1


def test_predictions_have_unique_ids_and_exclusive_directory(tiny, few):
    first = next(few.iterdir())
    for name in ("cam1/1.png", "cam2/1.png", "cam2/01.png"):
        shutil.copy(first, write(f"set/{name}", ""))
    result = predict(tiny, "set", conf=0.001, out="set/output")
    assert len({entry["image_id"] for entry in json.loads((result.folder / "predictions.json").read_text())}) == 3
    assert list(predict(tiny, "set").detections) == list(result.detections)
    with create_output_directory("busy", "predict"), pytest.raises(SfodkitError, match="another run"):
        predict(tiny, [ImageRef(first)], out="busy")


def test_class_without_detections_scores_zero(tiny, streets):
    dataset = open_dataset(streets / "clear").subsample_evenly(4)
    file = predict(tiny, dataset).folder / "predictions.json"
    write(file, [entry for entry in yaml.safe_load(file.read_text()) if entry["category_name"] == "car"])
    for path in (file, shutil.copy(file, "alone.json")):
        assert evaluate(data=dataset, predictions=path).classes["person"].ap50 == 0
