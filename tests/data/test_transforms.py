import numpy as np
import pytest
import torch
from layouts import write
from runs import have_equal_weights

from sfodkit import SfodkitError, train
from sfodkit.data import ImageRef, scenes
from sfodkit.data.cache import ImageCache
from sfodkit.data.transforms import mosaics, photometry
from sfodkit.data.transforms.pipelines import Pipeline
from sfodkit.data.transforms.preprocessing import apply_preprocessing
from sfodkit.inputs import InputRule
from sfodkit.priors import build_box_prior
from sfodkit.structures import Boxes

RULE = InputRule((256, 256))


@pytest.fixture
def example():
    pixels, boxes = np.zeros((300, 800, 3), np.uint8), Boxes.from_annotations([[100, 90, 220, 180]], [1])
    pixels[90:180, 100:220] = 255
    return mosaics.Example(ImageRef(write("a.png", pixels)), boxes, build_box_prior(boxes, (300, 800)))


@pytest.mark.parametrize("rotation_probability", [0, 1])
@pytest.mark.parametrize("grid", [(1, 1), (1, 2), (2, 2)], ids=str)
def test_boxes_and_priors_align_with_pixels(example, monkeypatch, grid, rotation_probability):
    monkeypatch.setattr(mosaics, "MIN_VISIBLE_FRACTION", 0)
    augmentation = mosaics.Augmentation(grid, with_weak=True, turned=rotation_probability)
    batch = mosaics.Mosaics([example], ImageCache(RULE), (96, 192), augmentation).build_batch(32, [0])
    assert sum(map(len, batch.targets)) > 16 * np.prod(grid)
    ratios = torch.div(*Boxes.join(batch.targets).sizes.T)
    assert (torch.isclose(ratios, torch.tensor(3 / 4), atol=0.01).sum() > 2) == rotation_probability
    for pixels, boxes, prior, valid in zip(batch.weak, batch.targets, batch.priors, batch.valid):
        bright, box_mask = (pixels[2::4, 2::4, 0] > 127) & valid, torch.zeros(96, 192, dtype=torch.bool)
        for left, top, right, bottom in boxes.xyxy.round().int().tolist():
            box_mask[top:bottom, left:right] = True
        tolerance = boxes.sizes.sum() / 4 + 12  # half the outline, and slivers too thin to be boxes
        assert (bright != box_mask[2::4, 2::4]).sum() <= tolerance
        assert (bright != (prior > 0.5)).sum() <= 2 * tolerance
        assert not (prior * ~valid).any()


def test_batch_depends_only_on_seed(example):
    sampler = mosaics.Mosaics([example], ImageCache(RULE), (96, 192), mosaics.Augmentation(erase=True, restored=0.5))
    first, other, repeated = (sampler.build_batch(4, [0, step]).pixels for step in (1, 2, 1))
    assert torch.equal(first, repeated)
    assert not torch.equal(first, other)


def test_thin_boxes_are_dropped(example):
    thin = mosaics.Example(example.image, Boxes.from_annotations([[100, 90, 102, 180], [300, 90, 420, 180]], [0, 1]))
    kept = Boxes.join(
        mosaics.Mosaics([thin], ImageCache(RULE), (96, 192), mosaics.Augmentation()).build_batch(32, [0]).targets
    )
    assert (set(kept.labels.tolist()), bool(kept.sizes.min() >= mosaics.MIN_BOX_SIZE)) == ({1}, True)


def test_balance_oversamples_rare_class(example):
    rare = mosaics.Example(example.image, Boxes.from_annotations(example.boxes.xyxy, [0]))

    def measure_rare_fraction(balance):
        sampler = mosaics.Mosaics(
            [rare, *[example] * 24], ImageCache(RULE), (96, 192), mosaics.Augmentation(balance=balance)
        )
        return (Boxes.join(sampler.build_batch(200, [0]).targets).labels == 0).float().mean()

    assert measure_rare_fraction(0) < 0.06 < measure_rare_fraction(0.5) < 0.15 < measure_rare_fraction(1)


@pytest.mark.parametrize("kind", ["equalised", "local-contrast", "dehazed"])
def test_preprocessing_enhances_contrast_and_accepts_any_shape(kind):
    clear = scenes.render(0).pixels
    low_contrast = clear // 5 + 180
    enhanced = apply_preprocessing(kind, low_contrast)
    assert enhanced.std() > 2 * low_contrast.std()
    assert np.corrcoef(enhanced.ravel(), clear.ravel())[0, 1] > 0.5
    for shape, intensity in (((1, 1, 3), 0), ((2, 900, 3), 255), ((40, 40, 3), 90)):
        flat = apply_preprocessing(kind, np.full(shape, intensity, np.uint8))
        assert (flat.shape, flat.dtype, np.ptp(flat) <= 2) == (shape, np.uint8, True)


def test_large_jpeg_is_downscaled_and_keeps_original_size():
    pixels = np.zeros((1201, 3001, 3), np.uint8)
    pixels[600:, 1500:] = 255
    decoded = ImageCache(RULE).load(ImageRef(write("large.jpg", pixels)))
    assert (decoded.original, decoded.pixels.shape[:2]) == ((1201, 3001), RULE.fit((1201, 3001), 1.5))
    assert (decoded.pixels[80:, 195:].min(), decoded.pixels[:73].max()) == pytest.approx((255, 0), abs=8)


def test_canvas_grows_with_object_size(example):
    image_cache = ImageCache(InputRule((800, 800)))
    large = mosaics.Example(example.image, Boxes.from_annotations([[0, 0, 400, 300]], [0]))
    assert mosaics.choose_canvas_size([example], image_cache) == (256, 480)
    assert mosaics.choose_canvas_size([large], image_cache) == (320, 1216)


def test_mild_jitter_preserves_low_contrast_objects():
    fog = np.full((16, 16, 3), 225, np.uint8)
    fog[4:12, 4:12] = 210
    rng = np.random.default_rng(0)
    assert min(np.ptp(photometry.jitter_colours(fog, photometry.MILD, rng)[..., 1]) for _ in range(200)) >= 7


def test_fixed_shape_detector_gets_padding_in_training(example):
    image_cache = ImageCache(InputRule((256, 256), 128, fill=(1, 0, 0), pad_to_bounds=True))
    canvas = mosaics.choose_canvas_size([example], image_cache)
    assert canvas == (256, 256)
    batch = mosaics.Mosaics([example], image_cache, canvas, mosaics.Augmentation()).build_batch(64, [0])
    padding = (batch.pixels == torch.tensor([255, 0, 0])).all(3)
    padding_fractions = padding.float().mean((1, 2))
    assert padding_fractions.min() < 0.1 < 1 - 300 / 800 < padding_fractions.max()
    assert not (batch.valid & padding[:, 2::4, 2::4]).any()
    assert all(
        (boxes.xyxy[:, 3] <= 256 * (1 - fraction)).all() for boxes, fraction in zip(batch.targets, padding_fractions)
    )


@pytest.mark.slow
def test_albumentations_pipeline_is_applied_deterministically(tiny, streets):
    Pipeline("published")  # which imports the library with its check for updates off
    import albumentations

    pipeline = albumentations.Compose([albumentations.RandomGamma((20, 500), p=1), albumentations.GaussNoise(p=0.5)])
    albumentations.save(pipeline, "pipeline.json")
    option_sets = [{"augment": pipeline}, {"augment": "pipeline.json", "workers": 3}, {"augment": "published"}, {}]
    first, *others = (train(tiny, streets / "clear", steps=2, batch=2, **options) for options in option_sets)
    assert [have_equal_weights(first.adapter, other.adapter) for other in others] == [True, False, False]
    assert have_equal_weights(train(tiny, out=first.folder, resume=True).adapter, first.adapter)
    with pytest.raises(SfodkitError, match="HorizontalFlip may move boxes"):
        train(tiny, streets / "clear", augment=albumentations.Compose([albumentations.HorizontalFlip()]))
