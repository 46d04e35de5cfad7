"""Matching of detections to ground truth, by the COCO and VOC protocols.

Both take each image's detections in descending score order, and return outcomes as [IoU thresholds, all detections].
"""

import io
import math
from collections.abc import Sequence
from contextlib import redirect_stdout
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from torch import Tensor
from torchvision.ops import box_convert, box_iou

from sfodkit.data.dataset import Sample
from sfodkit.data.names import ClassMatch
from sfodkit.structures import Boxes

TRUE_POSITIVE, FALSE_POSITIVE, IGNORED = 1, 0, -1
MAX_DETECTIONS = 100  # per image and class, in the COCO protocol
DETECTIONS_PER_OBJECT = 3  # the cap for a dense dataset, relative to its largest object count
IOU_TOLERANCE = 1e-3  # pycocotools computes IoU in fp64


@dataclass(frozen=True)
class GroundTruth(Boxes):
    """One image's annotated boxes, unclipped. A missed `difficult` or `crowd` box is not a false negative."""

    difficult: Tensor
    crowd: Tensor

    @staticmethod
    def from_sample(sample: Sample, match: ClassMatch) -> "GroundTruth":
        """Return the objects of `sample` in the classes of `match`. A DontCare region repeats for every class."""
        rows = []
        for item in sample.objects:
            if item.name is None:
                rows += [(item, label) for label in range(len(match.names))]
            elif item.name in match.index_by_dataset_name:
                rows.append((item, match.index_by_dataset_name[item.name]))
        boxes = Boxes.from_annotations(
            [item.unclipped_box or item.box for item, _ in rows], [label for _, label in rows]
        )
        kinds = np.array([item.kind for item, _ in rows], dtype=str)
        return GroundTruth(
            boxes.xyxy, boxes.labels, boxes.scores, *(torch.tensor(kinds == k) for k in ("difficult", "crowd"))
        )

    @property
    def required(self) -> Tensor:
        return ~(self.difficult | self.crowd)


def compute_intersection_over_area(boxes: Boxes, regions: Boxes) -> Tensor:
    """Return the fraction of each of `boxes` that lies inside each of `regions`."""
    intersection_sizes = boxes.xyxy[:, None, 2:].minimum(regions.xyxy[:, 2:]) - boxes.xyxy[:, None, :2].maximum(
        regions.xyxy[:, :2]
    )
    return (intersection_sizes.clamp(min=0).prod(2) / boxes.sizes.prod(1, keepdim=True)).nan_to_num()


def compute_detection_cap(object_count: int) -> int:
    """Return COCO's cap of 100 detections, or a multiple of it if `object_count` objects would not fit under it."""
    if object_count <= MAX_DETECTIONS:
        return MAX_DETECTIONS
    return MAX_DETECTIONS * math.ceil(DETECTIONS_PER_OBJECT * object_count / MAX_DETECTIONS)


def compute_max_detections(ground_truths: Sequence[GroundTruth]) -> int:
    """Return the COCO protocol's `maxDets` for these images: the cap on detections per image and class."""
    counts = (
        int(ground_truth.labels[~ground_truth.crowd].bincount(minlength=1).max()) for ground_truth in ground_truths
    )
    return compute_detection_cap(max(counts, default=0))


def match_coco(
    ground_truths: Sequence[GroundTruth], detections: Sequence[Boxes], thresholds: NDArray[Any]
) -> NDArray[Any]:
    """Return each detection's outcome at each of the IoU `thresholds`, by pycocotools.

    Its time is quadratic in the boxes of an image, so it receives only the detections that can match an object, and
    each independent group of boxes as a separate image.
    """
    outcomes = np.full((len(thresholds), sum(map(len, detections))), FALSE_POSITIVE, np.int8)
    objects: list[dict[str, Any]] = []
    results: list[dict[str, Any]] = []
    groups: dict[tuple[int, int], int] = {}
    offset, max_detections = 0, compute_max_detections(ground_truths)
    for image_index, (ground_truth, boxes) in enumerate(zip(ground_truths, detections)):
        within_cap = rank_within_class(boxes) <= max_detections
        outcomes[:, offset : offset + len(boxes)][:, ~within_cap.numpy()] = IGNORED
        ious = compute_match_ious(boxes, ground_truth) * (boxes.labels[:, None] == ground_truth.labels)
        matchable = (ious >= thresholds.min() - IOU_TOLERANCE) & within_cap[:, None]
        (candidate_indices,) = matchable.any(1).nonzero(as_tuple=True)
        detection_keys, object_keys = _group_boxes(boxes[candidate_indices], ground_truth, matchable[candidate_indices])
        for index, key, (box, score) in zip(
            candidate_indices.tolist(), detection_keys, _to_xywh_and_scores(boxes[candidate_indices])
        ):
            group = groups.setdefault((image_index, key), len(groups))
            results.append({"id": offset + index + 1, "image_id": group, "bbox": box, "score": score, "area": 0})
        flags = ground_truth.difficult.tolist(), ground_truth.crowd.tolist()
        for key, (box, _), difficult, crowd in zip(object_keys, _to_xywh_and_scores(ground_truth), *flags):
            if (image_index, key) in groups:  # pycocotools ignores an object whose area is outside `areaRng`
                entry = {"id": len(objects) + 1, "image_id": groups[image_index, key], "bbox": box}
                objects.append(entry | {"iscrowd": crowd, "area": -difficult})
        offset += len(boxes)
    with redirect_stdout(io.StringIO()):  # pycocotools reports its progress there
        evaluator = COCOeval(_build_coco_index(objects, len(groups)), _build_coco_index(results, len(groups)), "bbox")
        params = evaluator.params
        params.iouThrs, params.maxDets = thresholds, [max_detections]
        params.areaRng, params.areaRngLbl = [[0, np.inf]], ["all"]
        evaluator.evaluate()
    for entry in evaluator.evalImgs:
        outcomes[:, np.subtract(entry["dtIds"], 1)] = np.where(entry["dtIgnore"], IGNORED, entry["dtMatches"] > 0)
    return outcomes


def match_voc(
    ground_truths: Sequence[GroundTruth], detections: Sequence[Boxes], thresholds: NDArray[Any]
) -> NDArray[Any]:
    """Return each detection's outcome at each of the IoU `thresholds`, by the VOC protocol."""
    return np.concatenate([_match_voc_image(*pair, thresholds) for pair in zip(ground_truths, detections)], axis=1)


def compute_match_ious(boxes: Boxes, ground_truth: GroundTruth) -> Tensor:
    """Return the IoU of `boxes` with `ground_truth`. For a crowd, the denominator is the area of the box alone."""
    ious = box_iou(boxes.xyxy, ground_truth.xyxy).nan_to_num()
    return (
        torch.where(ground_truth.crowd, compute_intersection_over_area(boxes, ground_truth), ious)
        if ground_truth.crowd.any()
        else ious
    )


def rank_within_class(boxes: Boxes) -> Tensor:
    """Return the 1-based position of each of `boxes` among those of its class."""
    labels, order = boxes.labels.sort(stable=True)
    return torch.empty_like(order).scatter_(0, order, torch.arange(len(order)) - torch.searchsorted(labels, labels) + 1)


def _group_boxes(detections: Boxes, ground_truth: GroundTruth, matchable: Tensor) -> tuple[list[int], list[int]]:
    """Return a group key for each detection and each object, such that no match can cross groups.

    The key is the class, or in a dense image the connected component of `matchable` [detections, objects].
    """
    if len(ground_truth) <= MAX_DETECTIONS:
        return detections.labels.tolist(), ground_truth.labels.tolist()
    from scipy.sparse import coo_array, csgraph  # imported here to keep the start of `predict` fast

    rows, columns = matchable.numpy().nonzero()
    node_count = len(detections) + len(ground_truth)
    graph = coo_array((np.ones(len(rows)), (rows, columns + len(detections))), shape=(node_count, node_count))
    components = csgraph.connected_components(graph, directed=False)[1].tolist()
    return components[: len(detections)], components[len(detections) :]


def _to_xywh_and_scores(boxes: Boxes) -> list[tuple[list[float], float]]:
    return list(zip(box_convert(boxes.xyxy, "xyxy", "xywh").tolist(), boxes.scores.tolist()))


def _build_coco_index(annotations: Sequence[dict[str, Any]], image_count: int) -> COCO:
    """Return a pycocotools index of `annotations`, whose ids must start at 1: id 0 means unmatched."""
    index = COCO()
    index.dataset = {
        "images": [{"id": image} for image in range(image_count)],
        "categories": [{"id": 0}],
        "annotations": [{"category_id": 0, "iscrowd": False} | entry for entry in annotations],
    }
    index.createIndex()
    return index


def _match_voc_image(ground_truth: GroundTruth, boxes: Boxes, thresholds: NDArray[Any]) -> NDArray[Any]:
    outcomes = np.full((len(thresholds), len(boxes)), FALSE_POSITIVE, np.int8)
    if len(ground_truth):
        ious = compute_match_ious(boxes, ground_truth) * (boxes.labels[:, None] == ground_truth.labels)
        outcomes[(ious * ground_truth.crowd).amax(1).numpy() >= thresholds[:, None]] = IGNORED
        best_iou, best_indices = (part.numpy() for part in (ious * ~ground_truth.crowd).max(1))
        threshold_indices, box_indices = np.nonzero(best_iou >= thresholds[:, None])
        first_matches = np.unique(threshold_indices * len(ground_truth) + best_indices[box_indices], return_index=True)[
            1
        ]
        outcomes[threshold_indices[first_matches], box_indices[first_matches]] = TRUE_POSITIVE
        difficult = ground_truth.difficult.numpy()[best_indices[box_indices]]
        outcomes[threshold_indices[difficult], box_indices[difficult]] = IGNORED
    return outcomes
