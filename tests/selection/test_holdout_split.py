import layouts
import numpy as np

from sfodkit.data import ImageRef, list_images
from sfodkit.data.cache import ImageCache
from sfodkit.inputs import InputRule
from sfodkit.selection.holdout import HoldoutConfig, split_images

CONFIG = HoldoutConfig()
INPUT_RULE = InputRule((640, 640))


def generate_noise(seed):
    return np.random.default_rng(seed).integers(256, size=(18, 24, 3), dtype=np.uint8).repeat(4, 0).repeat(4, 1)


def test_split_deduplicates_and_keeps_clusters_together():
    images = []
    for scene in range(30):
        for frame in range(4):
            pixels = generate_noise(scene)
            pixels[:16, :16] = generate_noise(100 + frame // 2)[:16, :16]
            pixels //= 1 + frame % 2  # odd frames repeat the previous one, darker
            images.append(ImageRef(layouts.write(f"{scene}/{frame}.png", pixels)))
    split = split_images(images, ImageCache(INPUT_RULE), CONFIG, seed=0)
    assert (split.cluster_count, len(split.training_images), len(split.holdout_images)) == (30, 48, 12)
    assert not {image.path.parent for image in split.training_images} & {i.path.parent for i in split.holdout_images}


def test_fog_does_not_merge_distinct_scenes(streets):
    assert split_images(list_images(streets / "foggy"), ImageCache(INPUT_RULE), CONFIG, seed=0).cluster_count > 95


def test_fixed_camera_is_held_out_in_time_intervals():
    images = []
    for frame in range(160):
        pixels = generate_noise(0)
        pixels[:16, :24] = generate_noise(frame + 1)[:16, :24]
        images.append(ImageRef(layouts.write(f"{frame:03}.png", pixels)))
    split = split_images(images, ImageCache(INPUT_RULE), CONFIG, seed=0)
    assert [np.ptp([int(image.path.stem) for image in scene]) for scene in split.holdout_clusters] == [15, 15]
