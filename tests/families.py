"""A small random model of every family, and reference outputs from the stock libraries."""

import copy
from contextlib import contextmanager
from functools import lru_cache
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from manual import TinyDetector
from torch import nn
from torchvision.models import mobilenet_v2, resnet, vgg
from torchvision.models.detection import FasterRCNN, faster_rcnn
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.ops import box_convert, box_iou

from sfodkit import Adapter
from sfodkit.adapters._torchvision import rcnn_models
from sfodkit.data import scenes
from sfodkit.structures import Boxes

NAMES = ("car", "person", "bus")
YOLOS = ["yolo11n", "yolov8n", "yolo26n"]
DENSE = ["retinanet-r50", "fcos-r50"]
RCNNS = ["frcnn-r18", "frcnn-r50", "frcnn-r50-v2", "frcnn-vgg16", "frcnn-vgg16-bn", "frcnn-effb0", "frcnn-mobilenet"]
HUGGING_FACE = ["detr", "rt-detr"]
DETRS = [*HUGGING_FACE, "rtdetr"]  # the last is Ultralytics'
WITH_LIBRARY = [*YOLOS, *RCNNS, *DENSE, *DETRS, "own-rcnn", "effdet-d0"]
ALL = [*WITH_LIBRARY, "detectron2-r50", "tiny"]


def render_street(seed=0):
    return scenes.render(seed).pixels[:90, :200].copy()


def build_custom_rcnn():
    backbone = mobilenet_v2(width_mult=0.25).features[:14]
    backbone.out_channels = 24
    anchors = AnchorGenerator(((16, 48),), ((0.5, 1.5),))
    return FasterRCNN(backbone, 4, min_size=64, max_size=128, rpn_anchor_generator=anchors)


def build_ultralytics_rtdetr():
    from ultralytics.nn import tasks

    config = tasks.yaml_model_load("yolov8n-rtdetr.yaml")
    config["head"][-1][3] = ["nc", 32, 20, 2, 4, 2, 64]
    return tasks.RTDETRDetectionModel(config, nc=3, verbose=False)


def build_hugging_face_model(family):
    from hugging_face_models import build_model

    return build_model(family.replace("-", "_"))


@lru_cache(maxsize=1)
def build(family):
    torch.manual_seed(0)
    if family in ("tiny", "own-rcnn"):
        adapter = Adapter.wrap(TinyDetector(3) if family == "tiny" else build_custom_rcnn(), NAMES)
    elif family in DETRS:
        model = build_ultralytics_rtdetr() if family == "rtdetr" else build_hugging_face_model(family)
        adapter = Adapter.wrap(model, NAMES, 128)
    else:
        adapter = Adapter.create(family, NAMES, 256 if family == "effdet-d0" else 128, pretrained=False)
    if isinstance(adapter.model, FasterRCNN):
        adapter.model.rpn._post_nms_top_n = {"training": 20, "testing": 20}
        adapter.model.roi_heads.fg_bg_sampler.batch_size_per_image = 16
        adapter.model.transform.min_size = (adapter.facts.input.short_side or 128,)
        adapter.model.transform.max_size = 128
    if family in DENSE:
        adapter.model.transform.min_size, adapter.model.transform.max_size = (128,), 128
    spread_scores(adapter)
    return adapter


@contextmanager
def use_narrow_torchvision_models():
    """Build and load ResNet-50, VGG16 and R-CNN heads with all their layers but few channels.

    At the stock widths, copying and saving the weights takes most of a test's time.
    """
    init_resnet, width = resnet.ResNet.__init__, 64
    mlp_head, conv_head, predictor = (
        faster_rcnn.TwoMLPHead,
        faster_rcnn.FastRCNNConvFCHead,
        faster_rcnn.FastRCNNPredictor,
    )

    def init_narrow_resnet(model, block, *args, **options):
        init_resnet(model, block, *args, **options | ({"width_per_group": 8} if block is resnet.Bottleneck else {}))

    def build_conv_head(input_size, *_, **options):
        return conv_head(input_size, [16] * 4, [width], **options)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(resnet.ResNet, "__init__", init_narrow_resnet)
        patch.setitem(vgg.cfgs, "D", [*(layer if layer == "M" else 32 for layer in vgg.cfgs["D"][:-2]), 512, "M"])
        patch.setattr(rcnn_models, "STOCK_WIDTHS", rcnn_models.Widths(pyramid=32, head=width))
        patch.setattr(faster_rcnn, "TwoMLPHead", lambda in_channels, _: mlp_head(in_channels, width))
        patch.setattr(faster_rcnn, "FastRCNNConvFCHead", build_conv_head)
        patch.setattr(faster_rcnn, "FastRCNNPredictor", lambda _, output_count: predictor(width, output_count))
        build.cache_clear()
        yield
    build.cache_clear()


@torch.no_grad()
def spread_scores(adapter):
    """Set biases and batch norm statistics so that scores differ. Tied scores would hide ordering errors."""
    batch_norms = [layer for layer in adapter.modules() if isinstance(layer, nn.BatchNorm2d)]
    for name, weight in adapter.model.named_parameters():
        if name.endswith(
            (
                "cv3.0.2.bias",
                "cv3.1.2.bias",
                "cv3.2.2.bias",
                "class_net.predict.conv_pw.bias",
                "classification_head.cls_logits.bias",
            )
        ):
            weight.fill_(-3)
        elif name.endswith(("bn3.weight", "conv3.norm.weight")):
            weight.fill_(0.2)
    if adapter.facts.arch == "detectron2-r50":  # its frozen norms do not rescale pixels in 0..255
        for name, buffer in adapter.model.backbone.named_buffers():
            if name.endswith(("body.bn1.weight", "bn3.weight")):
                buffer.fill_(0.02 if "body.bn1" in name else 0.2)
    momenta = [layer.momentum for layer in batch_norms]
    for layer in batch_norms:
        layer.train().momentum = 1.0
    adapter.candidates(adapter.preprocess([render_street(seed) for seed in range(4)]))
    for layer, momentum in zip(batch_norms, momenta):
        layer.eval().momentum = momentum


def predict_with_stock_library(adapter, image, conf):
    model = copy.deepcopy(adapter.model).eval()
    if hasattr(model, "transform"):
        getattr(model, "roi_heads", model).score_thresh = conf
        with torch.no_grad():
            output = model([torch.from_numpy(image).permute(2, 0, 1) / 255])[0]
        return Boxes(output["boxes"], output["labels"] - 1, output["scores"])[output["labels"] > 0]
    if adapter.facts.arch in HUGGING_FACE:
        from hugging_face_models import predict_stock
        from transformers import AutoImageProcessor, AutoModelForObjectDetection

        adapter.save("stock")
        model, processor = (auto.from_pretrained("stock") for auto in (AutoModelForObjectDetection, AutoImageProcessor))
        detections = predict_stock(model, processor, image)
        return detections[detections.scores > conf]
    if adapter.facts.arch.startswith(("yolo", "rtdetr")):
        from ultralytics import RTDETR, YOLO

        adapter.save("stock.pt")
        model = (RTDETR if adapter.facts.arch == "rtdetr" else YOLO)("stock.pt")
        output = model.predict(image[..., ::-1].copy(), conf=conf, device="cpu")[0].boxes
        return Boxes(output.xyxy.clone(), output.cls.long(), output.conf.clone()).clip(image.shape[:2])
    return _predict_with_effdet(_load_stock_effdet(adapter), image, conf)


def _load_stock_effdet(adapter):
    from effdet import create_model

    adapter.save("stock.pt")
    size = adapter.facts.input.bounds
    return create_model(
        "efficientdet_d0", num_classes=3, image_size=size, checkpoint_path="stock.pt", pretrained_backbone=False
    ).eval()


def _predict_with_effdet(model, image, conf):
    from effdet import DetBenchPredict
    from effdet.data.transforms import transforms_coco_eval
    from PIL import Image

    pixels, annotations = transforms_coco_eval(model.config.image_size, use_prefetcher=True, fill_color="mean")(
        Image.fromarray(image), {}
    )
    info = {
        "img_scale": torch.tensor([annotations["img_scale"]]),
        "img_size": torch.tensor([image.shape[1::-1]]).float(),
    }
    with torch.no_grad():
        detections = DetBenchPredict(model).eval()(_normalise_pixels(torch.from_numpy(pixels)[None] / 255), info)[0]
    detections = detections[detections[:, 4] > conf]
    return Boxes(detections[:, :4], detections[:, 5].long() - 1, detections[:, 4])


def _normalise_pixels(pixels):
    mean, std = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]
    return (pixels - mean) / std


def compute_stock_loss(adapter, batch, targets):
    """Return the stock library's total loss for a `batch` that needs no resizing, sampled with seed 0."""
    model = (_load_stock_effdet(adapter) if adapter.facts.arch == "effdet-d0" else copy.deepcopy(adapter.model)).train()
    torch.manual_seed(0)
    if hasattr(model, "transform"):
        model.transform.torch_choice = lambda sizes: sizes[0]  # the stock choice would advance the RNG
        native_targets = [{"boxes": boxes.xyxy, "labels": boxes.labels + 1} for boxes in targets]
        return sum(model(list(batch.pixels), native_targets).values())
    if adapter.facts.arch == "effdet-d0":
        from effdet import DetBenchTrain

        native_targets = {
            "bbox": [boxes.xyxy[:, [1, 0, 3, 2]] for boxes in targets],
            "cls": [boxes.labels + 1.0 for boxes in targets],
        }
        return DetBenchTrain(model)(_normalise_pixels(batch.pixels), native_targets)["loss"]
    canvas_size, all_targets = torch.tensor(batch.size[::-1] * 2), Boxes.join(targets)
    if adapter.facts.arch in HUGGING_FACE:
        labels = [
            {"class_labels": boxes.labels, "boxes": box_convert(boxes.xyxy, "xyxy", "cxcywh") / canvas_size}
            for boxes in targets
        ]
        return model(
            _normalise_pixels(batch.pixels) if adapter.processor.do_normalize else batch.pixels, labels=labels
        ).loss
    model.args, model.nc = SimpleNamespace(box=7.5, cls=0.5, dfl=1.5), len(NAMES)
    model.criterion = model.init_criterion()
    model.criterion.o2m = model.criterion.o2o = 1  # Ultralytics schedules the two heads' loss weights
    labels = {
        "img": batch.pixels,
        "batch_idx": torch.from_numpy(np.repeat(range(len(targets)), [len(boxes) for boxes in targets])),
        "cls": all_targets.labels,
        "bboxes": box_convert(all_targets.xyxy, "xyxy", "cxcywh") / canvas_size,
    }
    return model.loss(labels)[0].sum() / (1 if adapter.facts.arch == "rtdetr" else len(targets))


def assert_same_detections(actual, expected, count=10, pixels=0.05, score=1e-3):
    """Assert that the top `count` detections of each side have a match on the other, within both tolerances."""
    assert min(len(actual), len(expected)) >= 3
    for first, second in ((actual, expected), (expected, actual)):
        first = first[:count]
        matches = (
            ((first.xyxy[:, None] - second.xyxy).abs().amax(2) <= pixels)
            & ((first.scores[:, None] - second.scores).abs() <= score)
            & (first.labels[:, None] == second.labels)
        )
        assert matches.any(1).all(), (first, second[:count], box_iou(first.xyxy, second.xyxy).amax(1))
