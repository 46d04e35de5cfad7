"""Instance maps equal those of full-size masks, without their memory."""

import tracemalloc
from itertools import pairwise

import cv2
import numpy as np
import pytest
from layouts import write
from pycocotools import mask as coco_mask

from sfodkit import open_dataset
from sfodkit.data.formats.masks import merge_instance_masks, rasterise_instances
from sfodkit.data.formats.rle import decode_segmentation

SIZE = (48, 96)


def merge_full_size_masks(masks):
    instances = np.zeros(SIZE, np.int32)
    for index in np.argsort([-int(mask.sum()) for mask in masks], kind="stable"):
        instances[masks[index] > 0] = index + 1
    return instances


@pytest.mark.parametrize("seed", range(10))
def test_instance_maps_match_pycocotools_and_opencv(seed):
    rng = np.random.default_rng(seed)
    polygons = [rng.uniform(0, SIZE[::-1]) + rng.normal(0, 15, (5, 2)) for _ in range(8)]
    polygons += [polygons[0], polygons[0] + 200]
    masks = [cv2.fillPoly(np.zeros(SIZE, np.uint8), [(p - 0.5).round().astype(np.int32)], 1) for p in polygons]
    assert np.array_equal(rasterise_instances([[polygon] for polygon in polygons], SIZE), merge_full_size_masks(masks))
    shapes = [[first.ravel().tolist(), second.ravel().tolist()] for first, second in pairwise(polygons)]
    masks = [coco_mask.decode(coco_mask.frPyObjects(shape, *SIZE)).any(2) for shape in shapes]
    masks += [rng.random(SIZE) < 0.1, np.ones(SIZE, bool), np.zeros(SIZE, bool)]
    encodings = [coco_mask.encode(np.asfortranarray(mask, np.uint8)) for mask in masks[len(shapes) :]]
    shapes += [encoding | {"counts": encoding["counts"].decode()} for encoding in encodings]
    assert np.array_equal(
        merge_instance_masks((decode_segmentation(shape, SIZE) for shape in shapes), SIZE), merge_full_size_masks(masks)
    )


@pytest.mark.parametrize("shape", [{"size": SIZE, "counts": [0, 10**10]}, [[0, 0, 1e9, 0, 5, 5]]])
def test_segmentation_far_outside_image_is_rejected(shape):
    with pytest.raises(ValueError, match="image"):
        decode_segmentation(shape, SIZE)


@pytest.mark.parametrize("encoding", ["polygon", "rle", "yolo"])
def test_memory_does_not_grow_with_object_count(encoding):
    size, count = 500, 100
    write("set/a.png", np.zeros((size, size), np.uint8))
    polygons = [[left, 0, size, 0, size, size, left, size] for left in range(0, 4 * count, 4)]
    if encoding == "yolo":
        write("set/a.txt", "\n".join(f"0 {' '.join(str(value / size) for value in row)}" for row in polygons))
        write("set/data.yaml", "names: [car]")
    else:
        runs = [{"size": [size, size], "counts": [left * size, (size - left) * size]} for left in range(count)]
        shapes = runs if encoding == "rle" else [[polygon] for polygon in polygons]
        annotations = [{"image_id": 0, "category_id": 1, "bbox": [0, 0, 9, 9], "segmentation": s} for s in shapes]
        header = {"images": [{"id": 0, "file_name": "a.png"}], "categories": [{"id": 1, "name": "car"}]}
        write("set/labels.json", header | {"annotations": annotations})
    (sample,) = open_dataset("set").samples
    tracemalloc.start()
    instances = sample.instances()
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert np.unique(instances).tolist() == list(range(1, count + 1))
    assert peak_bytes < 5 * instances.nbytes
