"""LabelMe's shapes, groups and embedded images."""

import base64
import shutil
from pathlib import Path

import numpy as np
import pytest
from layouts import BOX, HEIGHT, WIDTH, image, write

from sfodkit import SfodkitError, open_dataset
from sfodkit.data import ImageRef, list_images


def build_shape(shape_type="rectangle", points=((40, 30), (10, 8)), label="car", **fields):
    return {"label": label, "points": points, "group_id": None, "shape_type": shape_type} | fields


def write_labelme(path, shapes, **fields):
    content = {"version": "5.4.1", "shapes": shapes, "imagePath": f"{Path(path).stem}.png", "imageData": None}
    return write(path, content | {"imageHeight": HEIGHT, "imageWidth": WIDTH} | fields)


def get_objects(data, split="val"):
    return [(item.name, item.box) for sample in open_dataset(data, split).samples for item in sample.objects]


@pytest.mark.parametrize(
    ("shape", "expected"),
    [
        (build_shape(), BOX),
        (build_shape(points=[[10, 8], [40, 8], [40, 30], [10, 30]]), BOX),
        (build_shape("polygon", [[10, 8], [40, 20], [20, 30]]), BOX),
        (build_shape(None, [[10, 8], [40, 20], [20, 30]]), BOX),
        (build_shape("circle", [[30, 20], [36, 28]]), (20, 10, 40, 30)),
    ],
)
def test_shape_converts_to_bounding_box(shape, expected):
    image("set/a.png")
    file = write_labelme("set/a.json", [shape, build_shape("point", [[1, 1]]), build_shape(label="_background_")])
    assert get_objects("set") == get_objects(file) == [("car", pytest.approx(expected))]
    assert open_dataset("set").left_out == {"shapes of type point, which have no area": 1}


def test_shapes_with_same_label_and_group_id_merge():
    def build_square(left, **fields):
        return build_shape("polygon", [[left, 0], [left + 10, 0], [left + 10, 10], [left, 10]], **fields)

    image("set/a.png")
    shapes = [build_square(0, group_id=0), build_square(40), build_square(20, group_id=0)]
    write_labelme("set/a.json", [*shapes, build_square(60, group_id=0, label="__ignore__")])
    assert get_objects("set") == [("car", (0, 0, 30, 10)), ("car", (40, 0, 50, 10)), (None, (60, 0, 70, 10))]
    assert open_dataset("set").samples[0].instances()[5, 5:75:10].tolist() == [1, 0, 1, 0, 2, 0, 3]


def test_embedded_image_is_read_without_writing_to_dataset():
    original = image("original.png")
    file = write_labelme("set/a.json", [build_shape()], imageData=base64.b64encode(original.read_bytes()).decode())
    assert get_objects("set") == [("car", BOX)]
    (actual,) = list_images("set")
    assert np.array_equal(actual.read(), ImageRef(original).read())
    assert list(Path("set").iterdir()) == [file]


def test_splits_label_directories_and_image_paths_resolve():
    for split in ("train", "val"):
        image(f"set/{split}/images/image.png")
        write_labelme(f"set/{split}/annotations/image.json", [build_shape(label=split)])
    assert [get_objects("set", split) for split in ("train", "val")] == [[("train", BOX)], [("val", BOX)]]
    shutil.copytree("set", "wrapper/set")
    assert get_objects("wrapper") == [("val", BOX)]
    assert list_images("set") == [ImageRef(Path("set/train/images/image.png"))]
    write_labelme("labels/renamed.json", [build_shape()], imagePath="..\\set\\val\\images\\image.png")
    assert open_dataset("labels").samples[0].image.path.samefile("set/val/images/image.png")


@pytest.mark.parametrize("points", [[[1, 2]], [[1, 2], [3]], [[1, 2], [3, "x"]], [[1, 2], [3, 1e12]]])
def test_malformed_shape_error_names_location(points):
    image("set/a.png")
    write_labelme("set/a.json", [build_shape(), build_shape(points=points)])
    with pytest.raises(SfodkitError, match=r"a\.json, shape 2"):
        open_dataset("set")


def test_truncated_label_file_raises_and_unrelated_json_is_ignored():
    image("set/a.png"), image("set/b.png"), write_labelme("set/a.json", [build_shape()]), write("set/info.json", {})
    assert get_objects("set") == [("car", BOX)]
    write("set/b.json", "")
    with pytest.raises(SfodkitError, match=r"b\.json: Expecting value"):
        open_dataset("set")
