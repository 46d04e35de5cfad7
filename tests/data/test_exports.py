"""Datasets exported by labelling tools give the correct boxes per image, or an error."""

import json
from pathlib import Path

import layouts
import numpy as np
import pytest
from layouts import BOX, build_voc_xml, coco_json, image, write

from sfodkit import SfodkitError, open_dataset
from sfodkit.data import list_images

NAMES = ["car", "Car", "van"]
ROW = f"0 {25 / 96} {19 / 48} {30 / 96} {22 / 48}"
KITTI_ROW = "Car 0 0 0 10 8 40 30 0 0 0 0 0 0 0"
CVAT_BOX = 'xtl="10" ytl="8" xbr="40" ybr="30"'
REGION = {"x": 1000 / 96, "y": 800 / 48, "width": 3000 / 96, "height": 2200 / 48, "rectanglelabels": ["car"]}
TASK = {"id": 1, "annotations": [{"result": [{"value": REGION}]}], "data": {"image": "/data/upload/3/a%20b.jpg"}}
TRACK = f'<track label="car"><box frame="1" outside="0" {CVAT_BOX}/><box frame="1" outside="1" {CVAT_BOX}/></track>'


def write_files(files):
    for name, content in files.items():
        image(f"set/{name}") if content is None else write(f"set/{name}", content)
    return "set"


def list_image_paths(data):
    return [
        sample.image.path.absolute().relative_to(Path.cwd() / "set").as_posix() for sample in open_dataset(data).samples
    ]


def build_roboflow_json():
    categories = [
        {"id": 0, "name": "street", "supercategory": "none"},
        {"id": 20, "name": "car", "supercategory": "street"},
    ]
    return coco_json("a.jpg") | {"categories": categories}


EXPORTS = {
    "labelImg": {"a.jpg": None, "a.xml": build_voc_xml(), "not-done.jpg": None},
    "labelImg YOLO": {"a.jpg": None, "a.txt": ROW, "classes.txt": "car\n"},
    "images beside annotations": {"images/a.jpg": None, "annotations/a.xml": build_voc_xml()},
    "Label Studio VOC": {"images/a.jpg": None, "Annotations/a.xml": build_voc_xml()},
    "Label Studio COCO": {"images/a.jpg": None, "result.json": coco_json("images\\a.jpg")},
    "Label Studio COCO, server paths": {"images/a.jpg": None, "result.json": coco_json("../../media/upload/3/a.jpg")},
    "Label Studio YOLO": {
        "images/a.jpg": None,
        "labels/a.txt": ROW,
        "classes.txt": "car",
        "notes.json": {"categories": []},
    },
    "Label Studio JSON": {"images/a b.jpg": None, "project-3.json": [TASK, TASK | {"annotations": []}]},
    "supervision": {"images/a.jpg": None, "labels/a.txt": ROW, "data.yaml": "names:\n- car\nnc: 1"},
    "supervision, annotations": {"images/a.jpg": None, "annotations/a.txt": ROW, "data.yaml": "names: [car]"},
    "FiftyOne COCO": {"data/a.jpg": None, "labels.json": coco_json("a.jpg")},
    "FiftyOne VOC": {"data/a.jpg": None, "labels/a.xml": build_voc_xml()},
    "TAO": {"images/a.png": None, "labels/a.txt": KITTI_ROW},
    "Roboflow COCO": {"valid/a.jpg": None, "valid/_annotations.coco.json": build_roboflow_json()},
    "Roboflow VOC": {
        "valid/a.jpg": None,
        "valid/a.xml": build_voc_xml(),
        "train/a.jpg": None,
        "train/a.xml": build_voc_xml("x"),
    },
    "CVAT COCO": {"images/default/a.jpg": None, "annotations/instances_default.json": coco_json("a.jpg")},
    "CVAT YOLO 1.1": {"obj_train_data/a.jpg": None, "obj_train_data/a.txt": ROW, "obj.names": "car", "train.txt": "x"},
    "CVAT Ultralytics, tracks": {
        "images/Validation/a.jpg": None,
        "labels/Validation/a.txt": f"{ROW} 7",
        "Validation.txt": "data/images/Validation/a.jpg",
        "data.yaml": "Train: gone.txt\nValidation: Validation.txt\npath: .\nnames: [car]",
    },
    "CVAT images": {
        "images/a.jpg": None,
        "annotations.xml": f'<annotations><image name="a.jpg"><box label="car" {CVAT_BOX}/></image></annotations>',
    },
    "CVAT project": {
        "images/Train/a.jpg": None,
        "images/Validation/a.jpg": None,
        "annotations.xml": '<annotations><image name="a.jpg" subset="Train"/><image name="a.jpg" subset="Validation">'
        f'<box label="car" {CVAT_BOX}/></image></annotations>',
    },
    "CVAT video": {"images/frame_000001.PNG": None, "annotations.xml": f"<annotations>{TRACK}</annotations>"},
    "pose": {"a.jpg": None, "a.txt": f"{ROW} .2 .3 .3 .4", "data.yaml": "val: .\nkpt_shape: [2, 2]\nnames: [car]"},
    "ids from a table": {"a.jpg": None, "a.json": json.dumps(coco_json("a.jpg")).replace('y_id": 20', 'y_id": 20.0')},
}


@pytest.mark.parametrize("tool", EXPORTS)
def test_tool_export_opens_unmodified(tool):
    dataset = open_dataset(write_files(EXPORTS[tool]))
    ((item,),) = [sample.objects for sample in dataset.samples]
    assert (item.name, item.box) == ("car", pytest.approx(BOX))
    assert "street" not in dataset.names
    assert "Train" not in dataset.samples[0].image.path.parts


def test_listing_partly_labelled_directory_opens_no_label_file(opened_files):
    write_files(
        {
            "a.jpg": None,
            "a.xml": build_voc_xml(),
            "b.jpg": None,
            "metadata.json": coco_json("a.jpg"),
            "train_config.json": {},
        }
    )
    opened_files.clear()
    assert len(list_images("set:stride=2")) == 2
    assert not [path for path in opened_files if path.endswith((".xml", ".json"))]


@pytest.mark.parametrize(
    "file", ["val.json", "valid.json", "val_annotations.json", "annotations/instances_Val2020.json"]
)
def test_label_file_uses_only_images_of_its_split(file):
    write_files({"train/a.jpg": None, "train.json": coco_json("a.jpg"), file: coco_json("a.jpg")})
    with pytest.raises(SfodkitError, match="images=DIRECTORY"):
        open_dataset(f"set/{file}")
    image("set/Validation/a.jpg")
    assert list_image_paths(f"set/{file}") == list_image_paths("set") == ["Validation/a.jpg"]


def test_missing_image_is_not_paired_with_same_name_elsewhere():
    labels = coco_json("cam1/a.jpg")
    write_files({"images/cam2/a.jpg": None, "labels.json": labels})
    with pytest.raises(SfodkitError, match="none of the images"):
        open_dataset("set")
    labels["images"].append({"id": 1, "file_name": "cam2/a.jpg"})
    dataset = open_dataset(write_files({"labels.json": labels}))
    assert (len(dataset), dataset.count_objects(), dataset.left_out.total()) == (1, {}, 1)


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"east/a.jpg": None, "west/a.jpg": None, "labels.json": coco_json("a.jpg")}, "several directories"),
        ({"images/1/a.jpg": None, "images/2/a.jpg": None, "annotations/a.xml": build_voc_xml()}, "the same name"),
        ({"images/1/a.jpg": None, "annotations/2/a.xml": build_voc_xml()}, "no label files"),
        ({"a.jpg": None, "a.png": None, "a.txt": ROW, "data.yaml": "val: .\nnames: [car]"}, "the same name"),
        ({"a.jpg": None, "a.txt": f"{ROW} .2 .3 2 .3 .4 2", "classes.txt": "car"}, "kpt_shape"),
        ({"a.jpg": None, "a.txt": f"{ROW} .9 1", "classes.txt": "car"}, "a score and a track id"),
        (
            {"a.jpg": None, "a.json": json.dumps(coco_json("a.jpg")).replace("10, 8, 30, 22", "0.1, 0.2, 0.3, 0.4")},
            "fractions",
        ),
    ],
)
def test_ambiguous_dataset_raises_specific_error(files, message):
    with pytest.raises(SfodkitError, match=message):
        open_dataset(write_files(files))


@pytest.mark.parametrize("name", ["Val", "valid", "VALIDATION", "val_list", "valSet", "test"])
@pytest.mark.parametrize("lists", ["ImageSets", "ImageSets/Main"])
def test_val_split_synonyms_are_recognised(name, lists):
    layouts.write_voc_directory(Path("set"), {})
    write_files({f"{lists}/train_list.txt": "a", f"{lists}/{name}.txt": "b"})
    assert (list_image_paths("set"), list_images("set")[0].path.name) == (["JPEGImages/b.jpg"], "a.jpg")
    write_files({"data.yaml": f"train: JPEGImages\n{name}: more\nnames: [car]", "more/c.jpg": None, "more/c.txt": ROW})
    assert list_image_paths("set/data.yaml") == ["more/c.jpg"]


@pytest.mark.parametrize("names", [("cam1", "cam2"), ("val1", "val2"), ("val_day", "val_night")])
def test_ambiguous_split_error_lists_subsets(names):
    for name in names:
        write_files({f"images/{name}/a.jpg": None, f"annotations/instances_{name}.json": coco_json("a.jpg")})
    with pytest.raises(SfodkitError, match=", ".join(names)):
        open_dataset("set")
    assert [list_image_paths(f"set:split={name}") for name in names] == [[f"images/{name}/a.jpg"] for name in names]


def test_val_split_equal_to_train_is_named_train():
    assert (
        open_dataset(write_files({"a.jpg": None, "a.txt": ROW, "data.yaml": "train: .\nval: .\nnames: [car]"})).split
        == "train"
    )


def write_coco(split, ground_truth):
    images = [{"id": index, "file_name": name} for index, name in enumerate(ground_truth)]
    boxes = [
        {"image_id": index, "category_id": NAMES.index(name), "bbox": [x, y, right - x, bottom - y]}
        for index, objects in enumerate(ground_truth.values())
        for name, (x, y, right, bottom) in objects
    ]
    categories = [{"id": index, "name": name} for index, name in enumerate(NAMES)]
    write(f"set/annotations/{split}.json", {"images": images, "annotations": boxes, "categories": categories})


def write_cvat(split, ground_truth):
    box = '<box label="{}" xtl="{}" ytl="{}" xbr="{}" ybr="{}"/>'.format
    images = (
        f'<image name="{k}">{"".join(box(n, *b) for n, b in objects)}</image>' for k, objects in ground_truth.items()
    )
    write(f"set/{split}.xml", f"<annotations>{''.join(images)}</annotations>")


def write_label_studio(split, ground_truth):
    def build_region(name, x, y, right, bottom):
        coordinates = {"x": x / 0.96, "y": y / 0.48, "width": (right - x) / 0.96, "height": (bottom - y) / 0.48}
        return {"value": coordinates | {"rectanglelabels": [name]}}

    tasks = [
        {"annotations": [{"result": [build_region(name, *box) for name, box in objects]}], "data": {"image": path}}
        for path, objects in ground_truth.items()
    ]
    write(f"set/{split}.json", tasks)


def write_bdd(split, ground_truth):
    frames = [
        {"name": path, "labels": [{"category": n, "box2d": dict(zip(("x1", "y1", "x2", "y2"), b))} for n, b in objects]}
        for path, objects in ground_truth.items()
    ]
    write(f"set/labels/det_20/det_{split}.json", frames)


def build_sidecar_writer(suffix, row, template="{}"):
    def write_split(split, ground_truth):
        for path, objects in ground_truth.items():
            text = template.format("\n".join(row(name, *box) for name, box in objects))
            write(Path("set/labels", split, path).with_suffix(suffix), text)

    return write_split


def format_yolo_row(name, x, y, right, bottom):
    return f"{NAMES.index(name)} {(x + right) / 192} {(y + bottom) / 96} {(right - x) / 96} {(bottom - y) / 48}"


def format_voc_row(name, x, y, right, bottom):
    coordinates = f"<xmin>{x + 1}</xmin><ymin>{y + 1}</ymin><xmax>{right}</xmax><ymax>{bottom}</ymax>"
    return f"<object><name>{name}</name><bndbox>{coordinates}</bndbox></object>"


WRITERS = {
    "coco": write_coco,
    "cvat": write_cvat,
    "label studio": write_label_studio,
    "bdd": write_bdd,
    "yolo": build_sidecar_writer(".txt", format_yolo_row),
    "darknet": build_sidecar_writer(".txt", format_yolo_row),
    "voc": build_sidecar_writer(".xml", format_voc_row, "<annotation>{}</annotation>"),
    "kitti": build_sidecar_writer(".txt", lambda name, *box: f"{name} 0 0 0 {' '.join(map(str, box))} 0 0 0 0 0 0 0"),
}


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("format", WRITERS)
def test_random_datasets_with_colliding_names_round_trip(format, seed):
    rng, expected = np.random.default_rng(seed), {}
    splits = {"train": rng.choice(["train", "Training"]), "val": rng.choice(["val", "Valid", "validation"])}
    relative_paths = [
        f"{directory}{stem}.jpg" for directory in ("", "cam1/", "cam2/", "cam2/é x/") for stem in ("0", "a.b")
    ]
    for role, split in splits.items():
        ground_truth, directory = {}, Path("set/images", "100k" if format == "bdd" else "", split)
        for relative_path in rng.choice(relative_paths, 6, replace=False).tolist():
            corners = np.sort([rng.choice(48, 2, replace=False) for _ in range(2 * rng.integers(1, 4))])
            boxes = corners.reshape(-1, 2, 2).transpose(0, 2, 1).reshape(-1, 4).tolist()
            ground_truth[relative_path] = [
                (str(rng.choice(NAMES[:: 1 + (format == "kitti")])), tuple(box)) for box in boxes
            ]
        WRITERS[format](split, ground_truth)
        # One image is missing.
        expected[role] = {
            image(directory / relative_path).resolve(): ground_truth[relative_path]
            for relative_path in list(ground_truth)[1:]
        }
    if format == "yolo":
        write("set/data.yaml", "".join(f"{split}: images/{split}\n" for split in splits.values()) + f"names: {NAMES}")
    if format == "darknet":
        write("set/classes.txt", "\n".join(NAMES))
    for role, ground_truth in expected.items():
        samples = open_dataset("set:van=keep" if format == "kitti" else "set", role).samples
        actual = {
            s.image.path.resolve(): [(o.name, tuple(round(v, 6) for v in o.box)) for o in s.objects] for s in samples
        }
        assert actual == ground_truth
        assert {item.path.resolve() for item in list_images("set", role)} == ground_truth.keys()


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ("0 0 0 0.25 0 0.25 0.5 0 0.5 0 0", (0, 0, 24, 24)),
        ("0 0.5 0.5 0.9 0.5 1 0.8 1 1 0.5 1", (48, 24, 96, 48)),
        ("0 0.25 0.25 0.75 0.25 0.5 1", (24, 12, 72, 48)),
    ],
)
@pytest.mark.parametrize("names", [{"data.yaml": "val: .\nnames: [car]"}, {"classes.txt": "car"}])
def test_polygon_on_border_is_read(row, expected, names):
    assert open_dataset(write_files({"a.jpg": None, "a.txt": row} | names)).samples[0].objects[0].box == expected


def test_data_yaml_resolves_ambiguous_row_as_triangle():
    write_files({"a.jpg": None, "a.txt": "0 0.5 0.5 0.25 0.25 0.5 1", "data.yaml": "val: .\nnames: [car]"})
    assert open_dataset("set").samples[0].objects[0].box == (24, 12, 48, 48)


@pytest.mark.parametrize("data_yamls", [["data.yaml"], ["train/data.yaml", "test/data.yaml"]])
def test_supervision_export_with_two_splits_opens(data_yamls):
    write_files(
        {"train/images/a.jpg": None, "train/labels/a.txt": ROW, "test/images/b.jpg": None, "test/labels/b.txt": ROW}
    )
    write_files(dict.fromkeys(data_yamls, "names:\n- car\nnc: 1"))
    assert (list_image_paths("set"), open_dataset("set").count_objects()) == (["test/images/b.jpg"], {"car": 1})
    assert [item.path.name for item in list_images("set")] == ["a.jpg"]


def test_cvat_label_map_declares_classes_without_objects():
    label_map = "# label:color_rgb:parts:actions\nbackground:0,0,0::\nperson:1,2,3::\ncar:4,5,6::"
    write_files({"JPEGImages/a.jpg": None, "Annotations/a.xml": build_voc_xml(), "labelmap.txt": label_map})
    assert open_dataset("set").names == ("person", "car")
