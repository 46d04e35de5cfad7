"""The public datasets that are known by name: their directory names, expected layout and download URL."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class CatalogEntry:
    directory_names: tuple[str, ...]  # the first that exists is used
    layout: str
    url: str
    options: dict[str, str] = field(default_factory=dict)


_CITYSCAPES_URL = "https://www.cityscapes-dataset.com/downloads"
_GT_FINE_LAYOUT = "gtFine/{train,val}/CITY/*_gtFine_instanceIds.png"
_KITTI_URL = "https://www.cvlibs.net/datasets/kitti"
_VKITTI_URL = "https://europe.naverlabs.com/research/proxy-virtual-worlds"
_VOC_LAYOUT = "JPEGImages/*.jpg, Annotations/*.xml"
_FLIR_URL = "https://oem.flir.com/adas-dataset"

CATALOG = {
    "cityscapes": CatalogEntry(
        ("cityscapes",),
        f"leftImg8bit/{{train,val}}/CITY/*.png, {_GT_FINE_LAYOUT}",
        _CITYSCAPES_URL,
        {"weather": "clear"},
    ),
    "foggy_cityscapes": CatalogEntry(
        ("foggy_cityscapes", "cityscapes"),
        f"leftImg8bit_foggy/{{train,val}}/CITY/*_foggy_beta_*.png, {_GT_FINE_LAYOUT}",
        _CITYSCAPES_URL,
        {"weather": "fog"},
    ),
    "rainy_cityscapes": CatalogEntry(
        ("rainy_cityscapes", "cityscapes"),
        f"leftImg8bit_rain/{{train,val}}/CITY/*_rain_alpha_*.png, {_GT_FINE_LAYOUT}",
        _CITYSCAPES_URL,
        {"weather": "rain"},
    ),
    "kitti": CatalogEntry(
        ("kitti",), "training/image_2/*.png, training/label_2/*.txt", f"{_KITTI_URL}/eval_object.php"
    ),
    "kitti_semantics": CatalogEntry(
        ("kitti_semantics",), "training/image_2/*.png, training/instance/*.png", f"{_KITTI_URL}/eval_semantics.php"
    ),
    "sim10k": CatalogEntry(("sim10k",), _VOC_LAYOUT, "https://fcav.engin.umich.edu/projects/driving-in-the-matrix"),
    "bdd100k": CatalogEntry(
        ("bdd100k",),
        "images/100k/{train,val}/*.jpg, labels/det_20/det_{train,val}.json",
        "https://bdd-data.berkeley.edu",
    ),
    "vkitti": CatalogEntry(("vkitti",), "vkitti_1.3.1_rgb/SCENE/WEATHER/*.png, vkitti_1.3.1_motgt/*.txt", _VKITTI_URL),
    "vkitti2": CatalogEntry(
        ("vkitti2",), "SceneNN/WEATHER/frames/rgb/Camera_0/*.jpg, SceneNN/WEATHER/{bbox,info}.txt", _VKITTI_URL
    ),
    "voc": CatalogEntry(
        ("voc", "VOCdevkit"),
        f"VOC2007/ and VOC2012/, each with {_VOC_LAYOUT}, ImageSets/Main/*.txt",
        "http://host.robots.ox.ac.uk/pascal/VOC",
    ),
    "clipart": CatalogEntry(
        ("clipart",), f"{_VOC_LAYOUT}, ImageSets/Main/*.txt", "https://github.com/naoto0804/cross-domain-detection"
    ),
    "flir_visible": CatalogEntry(
        ("flir", "FLIR_ADAS_v2"), "images_rgb_{train,val}/{data/*.jpg,coco.json}", _FLIR_URL, {"band": "visible"}
    ),
    "flir_infrared": CatalogEntry(
        ("flir", "FLIR_ADAS_v2"), "images_thermal_{train,val}/{data/*.jpg,coco.json}", _FLIR_URL, {"band": "infrared"}
    ),
    "coco": CatalogEntry(
        ("coco",), "{train,val}2017/*.jpg, annotations/instances_{train,val}2017.json", "https://cocodataset.org"
    ),
}
