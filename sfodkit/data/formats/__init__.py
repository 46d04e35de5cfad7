"""One reader per dataset format."""

from sfodkit.data.formats.base import Format
from sfodkit.data.formats.bdd100k import Bdd100k
from sfodkit.data.formats.cityscapes import Cityscapes, KittiSemantics
from sfodkit.data.formats.coco import Coco
from sfodkit.data.formats.cvat import Cvat
from sfodkit.data.formats.directory import Unlabelled
from sfodkit.data.formats.flir import AlignedFlir, Flir
from sfodkit.data.formats.kitti import KittiObject
from sfodkit.data.formats.label_studio import LabelStudio
from sfodkit.data.formats.labelme import LabelMe
from sfodkit.data.formats.vkitti import VirtualKitti1, VirtualKitti2
from sfodkit.data.formats.voc import Voc
from sfodkit.data.formats.yolo import Darknet, Yolo

# In order of precedence: the first format whose `matches_path` accepts a path reads it.
FORMATS: tuple[type[Format], ...] = (
    Cityscapes,
    KittiObject,
    KittiSemantics,
    VirtualKitti1,
    VirtualKitti2,
    Flir,
    AlignedFlir,
    Cvat,
    Voc,
    Yolo,
    Darknet,
    LabelMe,
    LabelStudio,
    Bdd100k,
    Coco,
    Unlabelled,
)
