"""`probe` and `priors` skip an image that is deleted while they run."""

import shutil
from dataclasses import replace
from pathlib import Path

import pytest

from sfodkit import SfodkitError, open_dataset, probe, write_priors
from sfodkit.data import ImageRef, list_images
from sfodkit.data.cache import ImageCache
from sfodkit.probes.backgrounds import Backgrounds
from sfodkit.probes.run import ProbeRun


def test_probe_compares_both_models_on_remaining_images(tiny, streets, monkeypatch):
    samples = open_dataset(streets / "clear").samples[:4]
    dataset = replace(open_dataset(streets / "clear"), samples=samples)
    expected = probe(tiny, replace(dataset, samples=samples[1:]), probes="activation").results["models"]["model"]
    deleted = ImageRef(shutil.copyfile(samples[0].image.path, Path("deleted.png")))
    measure_images = ProbeRun.measure_images

    def measure_then_delete(*arguments):
        measure_images(*arguments)
        deleted.path.unlink(missing_ok=True)

    monkeypatch.setattr(ProbeRun, "measure_images", measure_then_delete)
    dataset = replace(dataset, samples=[replace(samples[0], image=deleted), *samples[1:]])
    result = probe(tiny, dataset, compare=tiny, probes="activation")
    for model in result.results["models"].values():
        assert model["domains"]["source"] == expected["domains"]["source"] | {"skipped_images": [str(deleted)]}
    assert "Skipped 1 unreadable image" in str(result)


def test_priors_skips_image_deleted_after_loading(tiny, few, monkeypatch):
    first, *others = list_images(few)

    def load_then_delete(store, image, *arguments):
        decoded = load(store, image, *arguments)
        first.path.unlink(missing_ok=True)
        return decoded

    load = ImageCache.load
    monkeypatch.setattr(ImageCache, "load", load_then_delete)
    masks = write_priors(tiny, few) / "masks"
    assert sorted(path.stem for path in masks.iterdir()) == [image.path.name for image in others]


def test_backgrounds_raise_when_all_images_are_deleted(few):
    backgrounds = Backgrounds(str(few), 0)
    shutil.rmtree(few)
    with pytest.raises(SfodkitError, match="none of the 6 images"):
        backgrounds.generate(0, 0, (8, 8))
