"""Tiny datasets in each native layout. Every image has one car at BOX, in that layout's convention."""

import json
from pathlib import Path

import numpy as np
from PIL import Image

HEIGHT, WIDTH = 48, 96
BOX = (10, 8, 40, 30)
VOC_CLASSES = (
    "aeroplane bicycle bird boat bottle bus car cat chair cow diningtable dog horse motorbike person pottedplant "
    "sheep sofa train tvmonitor"
)


def write(path, content):
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    if isinstance(content, np.ndarray):
        Image.fromarray(content).save(path)
    else:
        path.write_text(content if isinstance(content, str) else json.dumps(content), encoding="utf-8")
    return path


def image(path):
    return write(path, np.random.default_rng(0).integers(0, 255, (HEIGHT, WIDTH, 3), np.uint8))


def mask(car, road, dtype=np.uint16):
    values = np.full((HEIGHT, WIDTH, *np.shape(road)), road, dtype)
    values[8:30, 10:40] = car
    return values


def cityscapes(root):
    ids = mask(26000, 7)
    ids[32:40, 50:70], ids[32:40, 80:90] = 24, 29001  # a group of people, and a caravan, which is not scored
    for split in ("train", "val"):
        stem = f"{split}/ulm/ulm_000000_000019"
        write(root / f"gtFine/{stem}_gtFine_instanceIds.png", ids)
        image(root / f"leftImg8bit/{stem}_leftImg8bit.png")
        image(root / f"leftImg8bit_rain/{stem}_leftImg8bit_rain_alpha_0.01_beta_0.005_dropsize_0.01_pattern_1.png")
        for beta in ("0.005", "0.01", "0.02"):
            image(root / f"leftImg8bit_foggy/{stem}_leftImg8bit_foggy_beta_{beta}.png")


def kitti(root):
    rows = {"Car": "10.00 8.00 40.00 30.00", "Van": "50 8 70 30", "DontCare": "80 2 90 12"}
    image(root / "training/image_2/000000.png")
    image(root / "testing/image_2/000000.png")
    lines = (f"{name} 0.00 0 -1.57 {box} 1.5 1.6 3.9 1.8 1.4 8.4 0.01\n" for name, box in rows.items())
    write(root / "training/label_2/000000.txt", "".join(lines))


def kitti_semantics(root):
    image(root / "training/image_2/000000_10.png")
    write(root / "training/instance/000000_10.png", mask(26 * 256 + 1, 7 * 256))


def build_voc_xml(others=()):
    def format_object(name, box, difficult):
        coordinates = "".join(f"<{key}>{value}</{key}>" for key, value in zip(("xmin", "ymin", "xmax", "ymax"), box))
        return (
            f"<object>\n<name>{name}</name><difficult>{difficult}</difficult><bndbox>{coordinates}</bndbox></object>\n"
        )

    objects = format_object("car", (11, 9.0, 40, 30), 0) + "".join(
        format_object(name, (51, 9, 70, 30), 1) for name in others
    )
    return f"<annotation>\n<size><width>{WIDTH}</width><height>{HEIGHT}</height></size>\n{objects}</annotation>\n"


def write_voc_directory(root, splits, others=()):
    for stem in ("a", "b"):
        image(root / f"JPEGImages/{stem}.jpg")
        write(root / f"Annotations/{stem}.xml", build_voc_xml(others))
    for split, stems in splits.items():
        write(root / f"ImageSets/Main/{split}.txt", "".join(f"{stem}\n" for stem in stems))


def voc(root):
    for year in ("VOC2007", "VOC2012"):
        splits = {"train": "a", "val": "b", "trainval": "ab", "car_val": ["b  1"]}
        write_voc_directory(root / "VOCdevkit" / year, splits, VOC_CLASSES.split())


def clipart(root):
    write_voc_directory(root, {"train": "a", "test": "b"}, VOC_CLASSES.split())


def sim10k(root):
    write_voc_directory(root / "VOC2012", {})


def build_bdd_frame(name, time="daytime"):
    car = {"category": "car", "box2d": dict(zip(("x1", "y1", "x2", "y2"), BOX))}
    lane = {"category": "lane", "poly2d": [[1, 2, "L"]]}
    return {"name": name, "attributes": {"timeofday": time}, "labels": [car, lane]}


def bdd100k(root, file="det_20/det_{}.json"):
    for split in ("train", "val"):
        frames = [build_bdd_frame("day.jpg"), build_bdd_frame("night.jpg", "night")]
        for frame in frames:
            image(root / f"images/100k/{split}/{frame['name']}")
        write(root / "labels" / file.format(split), frames)


def bdd100k_2018(root):
    bdd100k(root, "bdd100k_labels_images_{}.json")


def bdd100k_per_image(root):
    image(root / "images/100k/val/day.jpg")
    write(root / "labels/100k/val/day.json", {"name": "day", "frames": [{"objects": build_bdd_frame("")["labels"]}]})


def coco_json(file_name, names=("person", "bike", "car")):
    polygon = [[10, 8, 40, 8, 40, 30, 10, 30]]
    car = {"id": 0, "image_id": 0, "category_id": 20, "bbox": [10, 8, 30, 22], "iscrowd": 0, "segmentation": polygon}
    return {
        "images": [{"id": 0, "file_name": file_name, "height": HEIGHT, "width": WIDTH}],
        "categories": [{"id": 10 * index, "name": name} for index, name in enumerate(names)],
        "annotations": [car],
    }


def coco(root):
    for split in ("train2017", "val2017"):
        image(root / split / "1.jpg")
        write(root / f"annotations/instances_{split}.json", coco_json("1.jpg"))


def coco_panoptic(root):
    image(root / "val2017/1.jpg")
    write(root / "annotations/panoptic_val2017/1.png", mask((1, 2, 3), (9, 0, 0), np.uint8))
    segments = [
        {"id": 1 + 2 * 256 + 3 * 65536, "category_id": 3, "bbox": [10, 8, 30, 22]},
        {"id": 9, "category_id": 99},
    ]
    content = coco_json("1.jpg") | {
        "categories": [{"id": 3, "name": "car", "isthing": 1}, {"id": 99, "name": "road", "isthing": "0"}],
        "annotations": [{"image_id": 0, "file_name": "1.png", "segments_info": segments}],
    }
    write(root / "annotations/panoptic_val2017.json", content)


def roboflow_coco(root):
    image(root / "valid/1.jpg")
    write(root / "valid/_annotations.coco.json", coco_json("1.jpg"))


def flir(root):
    for directory in ("rgb_train", "rgb_val", "thermal_train", "thermal_val"):
        image(root / f"images_{directory}/data/1.jpg")
        write(root / f"images_{directory}/coco.json", coco_json("data/1.jpg"))


def flir_1_3(root):
    image(root / "val/thermal_8_bit/FLIR_1.jpeg")
    write(root / "val/thermal_annotations.json", coco_json("thermal_8_bit/FLIR_1.jpeg"))


def flir_aligned(root):
    image(root / "JPEGImages/FLIR_1_PreviewData.jpeg")
    image(root / "JPEGImages/FLIR_1_RGB.jpg")
    write(root / "Annotations/FLIR_1_PreviewData.xml", build_voc_xml())
    write(root / "align_validation.txt", "FLIR_1_PreviewData\n")


def yolo(root, line=f"1 {25 / 96} {19 / 48} {30 / 96} {22 / 48}"):
    for split in ("train", "val"):
        image(root / f"images/{split}/1.jpg")
        write(root / f"labels/{split}/1.txt", line + "\n")
    write(root / "data.yaml", "path: /elsewhere\ntrain: images/train\nval: images/val\nnames: {0: no, 1: car}\n")


def yolo_polygons(root):
    yolo(root, " ".join(map(str, [1, *(np.array([[10, 8], [40, 8], [40, 30], [10, 30]]) / (96, 48)).flat])))
    write(root / "val.txt", "./images/val/1.jpg\n")
    write(root / "data.yaml", "train: [../images/train]\nval: val.txt\nnc: 2\nnames: [bus, car]\n")


def vkitti(root):
    header = "frame tid label truncated occluded alpha l t r b orig_label\n"
    rows = "0 4 Car 0 0 0 10 8 39 29 Car\n0 5 DontCare 0 2 0 50 8 69 29 Van\n"
    for scene in ("0001", "0002"):
        for weather in ("clone", "fog", "morning", "overcast", "rain", "sunset"):
            image(root / f"vkitti_1.3.1_rgb/{scene}/{weather}/00000.png")
            write(root / f"vkitti_1.3.1_motgt/{scene}_{weather}.txt", header + rows)
            write(root / f"vkitti_1.3.1_scenegt/{scene}/{weather}/00000.png", mask((9, 8, 7), (100, 60, 100), np.uint8))
            legend = "Category(:id) r g b\nRoad 100 60 100\nCar:4 9 8 7\nVan:5 1 2 3\n"
            write(root / f"vkitti_1.3.1_scenegt/{scene}_{weather}_scenegt_rgb_encoding.txt", legend)


def vkitti2(root):
    for directory in (root / scene / weather for scene in ("Scene01", "Scene02") for weather in ("clone", "fog")):
        image(directory / "frames/rgb/Camera_0/rgb_00000.jpg")
        write(directory / "frames/instanceSegmentation/Camera_0/instancegt_00000.png", mask(5, 0, np.uint8))
        write(
            directory / "frames/classSegmentation/Camera_0/classgt_00000.png", mask((9, 8, 7), (100, 60, 100), np.uint8)
        )
        write(directory / "colors.txt", "Category r g b\nRoad 100 60 100\nCar 9 8 7\n")
        write(directory / "info.txt", "trackID label model color\n4 Car Sedan Black\n5 Van Van White\n")
        rows = "0 0 4 10 39 8 29\n0 1 4 1 5 1 5\n0 0 5 50 69 8 29\n"
        write(directory / "bbox.txt", "frame cameraID trackID left right top bottom\n" + rows)


NAMED = [cityscapes, kitti, kitti_semantics, voc, clipart, sim10k, bdd100k, coco, flir, vkitti, vkitti2]
VARIANTS = [bdd100k_2018, bdd100k_per_image, coco_panoptic, roboflow_coco, flir_1_3, flir_aligned, yolo, yolo_polygons]
