"""Training images are identified by content, and are never scored or picked as held out."""

import shutil
from dataclasses import replace
from fractions import Fraction
from pathlib import Path

import families
import layouts
import numpy as np
import pytest
from PIL import Image
from runs import QUICK, read_results

from sfodkit import Adapter, SfodkitError, adapt, label, open_dataset, train
from sfodkit.data import ImageRef, list_images, scenes
from sfodkit.data.fingerprints import Overlap, TrainingRecord
from sfodkit.data.io.video_writer import open_video_writer

ONE_STEP = {"steps": 1, "batch": 2, "device": "cpu"}


def copy_samples(samples, suffix=".png"):
    """Return `samples` with each image saved to a new file."""
    paths = [layouts.write(f"copies/{index}{suffix}", sample.image.read()) for index, sample in enumerate(samples)]
    return [replace(sample, image=ImageRef(path)) for sample, path in zip(samples, paths)]


def write_video(path, frames):
    with open_video_writer(Path(path), Fraction(30)) as add_frame:
        for frame in frames:
            add_frame(np.ascontiguousarray(frame))
    return list_images(path)


@pytest.fixture
def dataset(streets):
    return open_dataset(streets / "clear", "train").subsample_evenly(10)


def test_record_matches_copied_reencoded_and_resized_images(dataset):
    images = [sample.image for sample in dataset.samples]
    record = TrainingRecord.decode(TrainingRecord.from_images(images[:3]).encode())
    shutil.copy(images[0].path, "copied.png")
    Image.fromarray(images[1].read()).save("reencoded.jpg", quality=85)
    Image.fromarray(images[2].read()).resize((416, 416)).save("resized.png")
    copies = [ImageRef(Path(name)) for name in ("copied.png", "reencoded.jpg", "resized.png")]
    assert record.match_images([*copies, *images[3:]]) == dict.fromkeys(copies, Overlap.DUPLICATE)


def test_near_identical_stills_match_only_identical_files():
    images = []
    for index in range(8):
        pixels = scenes.render(0).pixels.copy()
        pixels[9, 9 + 20 * index] ^= 128
        images.append(ImageRef(layouts.write(f"{index}.png", pixels)))
    assert set(TrainingRecord.from_images(images[:6]).match_images(images)) == set(images[:6])


def test_record_matches_adjacent_frames_up_to_scene_cut():
    panning = [np.roll(scenes.render(0).pixels, offset // 2, axis=1) for offset in range(25)]
    frames = write_video("clip.mp4", [*panning, scenes.render(1).pixels])
    overlaps = TrainingRecord.from_images([frames[20]]).match_images(frames)
    assert sorted(image.frame for image in overlaps) == list(range(5, 25))
    assert overlaps[frames[5]] == Overlap.ADJACENT_FRAME


def test_corrupt_record_raises_sfodkit_error():
    with pytest.raises(SfodkitError, match="training_record is corrupt"):
        TrainingRecord.decode("AAAA")


@pytest.mark.parametrize(("copy_count", "train_count", "val_count"), [(10, 8, 2), (3, 7, 3)])
@pytest.mark.slow
def test_train_holds_out_copies_in_val(tiny, dataset, copy_count, train_count, val_count):
    val = replace(dataset, samples=copy_samples(dataset.samples[:copy_count], ".jpg"))
    result = train(tiny, dataset, val=val, **ONE_STEP)
    assert f"on {train_count} images" in result.summary
    assert (result.after.images, result.after.seen_images) == (val_count, 0)


def test_adapt_excludes_target_copies_from_scores_and_val_curve(tiny, dataset):
    val = replace(dataset, samples=[*copy_samples(dataset.samples[:4]), *dataset.samples[4:]])
    result = adapt(tiny, replace(dataset, samples=dataset.samples[:4]), val=val, val_every=4, **QUICK)
    assert (result.after.images, result.after.excluded_images, result.after.seen_images) == (6, 4, 0)
    assert read_results(result)["val_curve"][-1]["map50"] == pytest.approx(result.after.map50)


def test_verdict_does_not_generalise_from_training_images(tiny, dataset):
    result = adapt(tiny, dataset, val=replace(dataset, samples=copy_samples(dataset.samples)), **QUICK)
    assert result.after.seen_images == 10
    assert "10 training image(s)" in result.verdict
    assert "images like these" not in result.verdict


@pytest.mark.slow
def test_checkpoint_accumulates_training_images_without_paths(dataset):
    images, options = [sample.image for sample in dataset.samples], {"method": "adabn", "select": False, "imgsz": 64}
    first = adapt(families.build("yolo11n"), images[:2], **options)
    second = adapt(first.weights, images[2:4], **options)
    adapt(first.weights, images[2:4], out=second.folder, resume=True)  # rewrites the checkpoint from resume.pt
    record = TrainingRecord.decode(Adapter.load(second.weights).training_record)
    assert set(record.match_images(images)) == set(images[:4])
    assert images[0].path.stem.encode() not in second.weights.read_bytes()


@pytest.mark.slow
def test_label_picks_only_frames_that_adapt_held_out(tiny):
    write_video("camera.mp4", [scenes.render(seed).pixels for seed in range(24)])
    options = {"steps": 2, "batch": 2, "select": False, "method_options": {"synthesis_steps": 1, "trial_images": 2}}
    first = label(tiny, "camera.mp4", pick=4, out="corrected")
    result = adapt(tiny, "camera.mp4", labelled="corrected", **options)
    second = label(result.adapter, "camera.mp4", pick=24)
    trained_frames = set(TrainingRecord.decode(result.adapter.training_record).fingerprints["frame"]) - {-1}
    assert len(trained_frames) == read_results(result)["distinct_images"]["training"]
    held_out_frames = set(range(24)) - trained_frames - {image.frame for image in first.boxes}
    picked_frames = {image.frame for image in second.boxes}
    assert picked_frames <= held_out_frames
    assert len(picked_frames) > len(held_out_frames) / 2  # some resemble an adjacent training frame


def test_label_falls_back_to_images_trained_on_without_labels(tiny, few):
    images, model = list_images(few), tiny.copy()
    model.training_record = TrainingRecord.from_images(images, labelled=images[:4]).encode()
    assert set(label(model, few, pick=6).boxes) == set(images[4:])
    assert set(label(model, few).boxes) == set(images)
    with pytest.raises(SfodkitError, match="trained on labels for all 4"):
        label(model, images[:4], pick=1)
