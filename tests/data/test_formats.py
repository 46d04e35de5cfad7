import json
import shutil
from pathlib import Path

import layouts
import numpy as np
import pytest
from layouts import BOX, write

from sfodkit import SfodkitError, open_dataset
from sfodkit.data import list_images
from sfodkit.data.catalog import CATALOG
from sfodkit.data.formats.cityscapes import STUFF, THINGS

every_layout = pytest.mark.parametrize("layout", layouts.NAMED + layouts.VARIANTS, ids=lambda f: f.__name__)
WITH_BACKGROUNDS = ["cityscapes", "kitti_semantics", "coco_panoptic", "vkitti", "vkitti2"]
TEXT_SUFFIXES = (".txt", ".json", ".xml", ".yaml")


def write_layout(layout, name="données 数据"):
    layout(Path(name))
    return Path(name)


def describe_dataset(dataset):
    return dataset.names, [(s.size, [(o.name, o.box, o.kind) for o in s.objects]) for s in dataset.samples]


def list_object_kinds(data):
    return [(item.name, item.kind) for item in open_dataset(data).samples[0].objects]


@every_layout
def test_every_layout_gives_expected_box_and_size(layout):
    for sample in open_dataset(write_layout(layout)).samples:
        (car,) = [item for item in sample.objects if (item.name, item.kind) == ("car", "object")]
        assert car.box == pytest.approx(BOX)
        assert sample.size == (layouts.HEIGHT, layouts.WIDTH)


@pytest.mark.parametrize("name", [*WITH_BACKGROUNDS, "coco", "yolo_polygons"])
def test_instance_and_background_masks_are_read(name):
    dataset = open_dataset(write_layout(getattr(layouts, name)))
    sample = dataset.samples[0]
    car = next(item for item in sample.objects if item.name == "car")
    assert ((sample.instances() == car.instance) != layouts.mask(True, False, bool)).sum() <= 60 * ("yolo" in name)
    if name in WITH_BACKGROUNDS:
        assert dataset.background_names[sample.backgrounds()[0, 0]] == "road"
        assert sample.backgrounds()[20, 20] == -1


@every_layout
def test_windows_and_macos_artefacts_do_not_change_labels(layout):
    root = write_layout(layout)
    expected = describe_dataset(open_dataset(root))
    for file in [file for file in root.rglob("*") if file.is_file()]:
        if file.suffix in TEXT_SUFFIXES:
            file.write_bytes(b"\xef\xbb\xbf" + (file.read_bytes() + b"\n\n").replace(b"\n", b" \r\n"))
        elif file.suffix in (".jpg", ".jpeg"):
            file.rename(file.with_suffix(file.suffix.upper()))
        for metadata_name in (f"._{file.name}", ".DS_Store"):
            file.with_name(metadata_name).write_bytes(b"\0\5\26\7")
    write(root / "val.txt", "./images/val/1.JPG\r\n")
    assert describe_dataset(open_dataset(root)) == expected


@every_layout
def test_listing_images_opens_no_label_and_reading_writes_nothing(layout, opened_files):
    root = write_layout(layout)
    files = set(root.rglob("*"))
    opened_files.clear()
    images = list_images(root, "val")
    indexes = ("data.yaml", "val.txt", "test.txt", "align_validation.txt")
    assert [path for path in opened_files if root.name in path and not path.endswith(indexes)] == []
    assert [image.path.resolve() for image in images] == [s.image.path.resolve() for s in open_dataset(root).samples]
    assert set(root.rglob("*")) == files


def test_cityscapes_label_ids_match_official_table():
    from cityscapesscripts.helpers.labels import labels

    scored = [label for label in labels if not label.ignoreInEval]
    assert {label.id: label.name for label in scored if label.hasInstances} == THINGS
    assert {label.id: label.name for label in scored if not label.hasInstances} == STUFF


def test_cityscapes_reads_crowds_fog_and_rain():
    write_layout(layouts.cityscapes, "datasets/cityscapes")
    assert list_object_kinds("cityscapes") == [("person", "crowd"), ("car", "object")]
    assert [image.path.stem[-4:] for image in list_images("foggy_cityscapes")] == ["0.02"]
    assert len(open_dataset("foggy_cityscapes:beta=all")) == 3
    assert "rain" in open_dataset("rainy_cityscapes").samples[0].image.path.name
    with pytest.raises(SfodkitError, match=r"0\.005, 0\.01, 0\.02"):
        list_images("foggy_cityscapes:beta=0.3")


@pytest.mark.parametrize(
    ("option", "van"), [("", ("car", "difficult")), (":van=car", ("car", "object")), (":van=keep", ("van", "object"))]
)
def test_kitti_van_option_sets_name_and_kind(option, van):
    assert list_object_kinds(f"{write_layout(layouts.kitti)}{option}") == [("car", "object"), van, (None, "crowd")]


def test_foggy_cityscapes_uses_sibling_labels():
    root = write_layout(layouts.cityscapes, "datasets/cityscapes")
    shutil.move(root / "leftImg8bit_foggy", "datasets/foggy_cityscapes/leftImg8bit_foggy")
    assert list_object_kinds("foggy_cityscapes") == list_object_kinds("cityscapes")


def test_image_directory_overrides_catalog_name():
    layouts.image("cityscapes/1.jpg")
    assert len(list_images("cityscapes")) == 1


def test_bdd_timeofday_filters_images():
    data = f"{write_layout(layouts.bdd100k)}:timeofday=night"
    assert [image.path.name for image in list_images(data)] == ["night.jpg"]
    assert open_dataset(data).left_out["images from another time of day"] == 1


def test_voc_reads_years_and_difficult_objects():
    root = write_layout(layouts.voc)
    assert [len(open_dataset(f"{root}:{options}")) for options in ("split=trainval", "year=2007")] == [4, 1]
    assert ("sofa", "difficult") in list_object_kinds(root)


def test_vkitti_splits_by_scene():
    root = write_layout(layouts.vkitti)
    assert [list_images(root, split)[0].path.parts[-3] for split in ("train", "val")] == ["0001", "0002"]
    assert list_object_kinds(f"{root}:weather=rain") == [("car", "object"), ("van", "difficult")]


def test_coco_accepts_string_ids_and_clips_boxes():
    labels = layouts.coco_json("1.jpg")
    labels["images"] = [{"id": "x", "file_name": "1.jpg"}, {"id": 7, "file_name": "2.jpg"}]
    labels["annotations"][0] |= {"image_id": "x", "category_id": "20", "bbox": [-1.5, 8, 99, 22]}
    layouts.image("images/1.jpg"), layouts.image("images/2.jpg")
    _, samples = describe_dataset(open_dataset(write("labels.json", labels)))
    assert [objects for _, objects in samples] == [[("car", (0, 8, 96, 30), "object")], []]


def test_similar_class_names_stay_distinct():
    root = write_layout(layouts.yolo)
    write(root / "data.yaml", 'val: images/val\nnames: [K, k, "-", _, 1-1, "11"]\n')
    write(root / "labels/val/1.txt", "".join(f"{label} .5 .5 .2 .2\n" for label in range(6)))
    assert open_dataset(root).count_objects() == dict.fromkeys(["K", "k", "-", "_", "1-1", "11"], 1)


def test_yaml_class_named_no_stays_string():
    assert open_dataset(write_layout(layouts.yolo)).names == ("no", "car")


@pytest.mark.parametrize(
    ("layout", "file", "old", "new", "message"),
    [
        (layouts.kitti, "training/label_2/000000.txt", "50 8", "50 x", r"000000.txt, line 2: could not convert"),
        (layouts.kitti, "training/label_2/000000.txt", "50 8", "75 8", "line 2: .* negative width"),
        (layouts.kitti, "training/label_2/000000.txt", "50 8", "nan 8", "line 2: expected finite"),
        (layouts.kitti, "training/label_2/000000.txt", "50 8", "50", "line 2: expected 15 fields"),
        (layouts.kitti, "training/label_2/000000.txt", "50 8 70", "500 8 700", "wholly outside"),
        (layouts.yolo, "labels/val/1.txt", "1 0.26", "2 0.26", r"1.txt, line 1: class 2 is not among"),
        (layouts.yolo, "labels/val/1.txt", "1 0.26", "1 26.0", "line 1: .* not pixels"),
        (layouts.yolo, "data.yaml", "names:", "names: [", "not valid YAML .*line"),
        (layouts.clipart, "Annotations/b.xml", "</size>", "", r"b.xml: not valid XML .*line"),
        (layouts.clipart, "Annotations/b.xml", "<xmin>11</xmin>", "", "object 1: 'bndbox/xmin' is missing"),
        (layouts.clipart, "Annotations/b.xml", "<width>96", "<width>192", "its labels are for 192x48"),
        (layouts.clipart, "ImageSets/Main/test.txt", "b", "c", "test.txt, line 1: no image c"),
        (layouts.coco, "annotations/instances_val2017.json", '"category_id": 20', '"category_id": 5', "annotation 1"),
        (layouts.coco, "annotations/instances_val2017.json", '"image_id": 0', '"image_id": 5', "annotation 1"),
        (layouts.coco, "annotations/instances_val2017.json", "]}]}", "", "line 1 column"),
        (layouts.bdd100k, "labels/det_20/det_val.json", '"x2"', '"x"', "image day: 'x2' is missing"),
        (layouts.bdd100k, "labels/det_20/det_val.json", '"car"', "null", "image day: a class has no name"),
        (layouts.coco, "annotations/instances_val2017.json", '"car"', '""', "categories: a class has no name"),
        (layouts.clipart, "ImageSets/Main/test.txt", "b", "", "test.txt lists no images"),
        (layouts.vkitti2, "Scene02/clone/bbox.txt", "0 0 5", "0 0 6", "line 4: track 6"),
    ],
)
def test_malformed_label_error_names_location(layout, file, old, new, message):
    path = write_layout(layout) / file
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))
    with pytest.raises(SfodkitError, match=message):
        open_dataset("données 数据")


def test_missing_label_file_raises_in_fully_labelled_layout():
    layouts.image(write_layout(layouts.kitti) / "training/image_2/000001.png")
    with pytest.raises(SfodkitError, match=r"000001\.png has no label file"):
        open_dataset("données 数据")


@pytest.mark.parametrize("name", CATALOG)
def test_missing_catalog_dataset_error_names_layout_and_url(name):
    with pytest.raises(SfodkitError, match=r"expected datasets/.* with .*; get it from http"):
        list_images(name)


def test_unknown_option_error_suggests_closest():
    with pytest.raises(SfodkitError, match="did you mean 'timeofday'"):
        open_dataset(f"{write_layout(layouts.bdd100k)}:timeofdy=night")


@pytest.mark.parametrize(
    ("name", "split", "images", "counts"),
    [
        ("kitti:van=keep", "train", 1141, {"car": 4016, "van": 379, "pedestrian": 1579, "cyclist": 1627}),
        ("kitti_semantics", "val", 200, {"car": 1678, "truck": 101, "person": 100}),
        ("bdd100k", "val", 100, {"car": 988, "pedestrian": 155}),
        ("dawn_fog", "val", 100, {"car": 436, "person": 43}),
        ("carla", "val", 249, {"vehicle": 203}),
    ],
)
def test_real_datasets_have_expected_counts(real_data, name, split, images, counts):
    dataset = open_dataset(name, split, real_data)
    actual = dataset.count_objects() + dataset.count_objects("difficult")
    assert (len(dataset), {name: actual[name] for name in counts}) == (images, counts)


@pytest.mark.parametrize(
    "sample",
    [
        "kitti_object",
        "voc",
        "bdd100k_det20/labels/annotation.json",
        "bdd100k_2018/devkit_2020_variant.json",
        "coco_instances",
        "coco_panoptic/panoptic_examples.json",
    ],
)
def test_native_samples_have_masks_consistent_with_boxes(real_data, sample):
    dataset = open_dataset(real_data / "formats" / sample)
    assert dataset.count_objects().total() >= 2
    for image in (image for image in dataset.samples if image.instances):
        for item in image.objects:
            rows, columns = np.nonzero(image.instances() == item.instance)
            if "panoptic" in sample:
                assert (columns.min(), rows.min(), columns.max() + 1, rows.max() + 1) == item.box
            elif len(rows):
                assert item.box[0] - 2 <= columns.mean() <= item.box[2] + 2


def test_official_vkitti_and_bdd_rows_parse(real_data):
    formats = real_data / "formats"
    frame = np.zeros((375, 1242, 3), np.uint8)
    write("one/vkitti_1.3.1_rgb/0001/clone/00000.png", frame)
    shutil.copytree(formats / "vkitti1", "one", dirs_exist_ok=True)
    write("two/Scene01/clone/frames/rgb/Camera_0/rgb_00000.jpg", frame)
    shutil.copytree(formats / "vkitti2", "two/Scene01/clone", dirs_exist_ok=True)
    assert open_dataset("one", "train").samples[0].objects[0].box == (774, 169, 1242, 375)
    assert open_dataset("two", "train").samples[0].objects[0].box == (988, 159, 1242, 375)
    for file in (formats / "bdd100k_2018").glob("excerpt_*"):
        first = labels[0] if isinstance(labels := json.loads(file.read_text()), list) else labels
        write(f"{file.stem}/images/{Path(first['name']).stem}.jpg", np.zeros((720, 1280, 3), np.uint8))
        assert open_dataset(write(f"{file.stem}/labels.json", labels)).count_objects()
