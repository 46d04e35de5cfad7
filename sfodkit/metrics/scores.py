"""A detector's scores on a dataset."""

import os
from collections.abc import Sequence
from dataclasses import asdict, astuple, dataclass, field, replace
from typing import Any

import numpy as np
import torch
from tabulate import tabulate
from torchvision.ops import box_iou

from sfodkit.adapter import Adapter
from sfodkit.data.names import ClassMatch
from sfodkit.data.splits import WHOLE_SPLIT, get_split_role
from sfodkit.errors import format_names
from sfodkit.metrics.matching import MAX_DETECTIONS, GroundTruth, compute_max_detections
from sfodkit.metrics.precision import compute_average_precision
from sfodkit.metrics.thresholds import THRESHOLDS, Curves
from sfodkit.structures import Boxes

NEAR_ZERO_AP = 0.01


@dataclass(frozen=True)
class ClassScores:
    objects: int
    ap50: float
    ap50_95: float
    precision: float
    recall: float
    f1: float


@dataclass(frozen=True, repr=False)
class Scores:
    """What `evaluate` returns. Scores are in 0..1, and means are over `classes`.

    Attributes:
        map50: The mean average precision at IoU 0.5.
        map50_95: Its mean over IoU thresholds from 0.5 to 0.95.
        class_only_ap50: mAP50 after each box is snapped to the object with the highest IoU.
        box_only_ap50: AP50 with all classes merged into one.
        classes: Each scored class's `objects`, `ap50`, `ap50_95`, `precision`, `recall` and `f1`.
        left_out: Why each other class was not scored.
        images: The number of images.
        protocol: How average precision was computed.
        split: The part of the dataset that was scored, by the dataset's own name for it.
        objects: The number of objects of the scored classes.
        seen_images: How many of the scored images the model was adapted to or trained on.
        conf: The score threshold with the best mean F1.
        precision: The mean precision at that threshold.
        recall: The mean recall at that threshold.
        f1: The mean F1 at that threshold.
        compared: With `compare`, that `model`, its `map50`, its `change` from this one's, a 95% `interval` of that,
            its `ap50` by class, its `missing_classes`, its `nms_limit` and the `default_imgsz` of its checkpoint.
        report: The path of the report with curves and the confusion matrix, if one was written.
        model: The checkpoint or predictions file that `evaluate` scored.
        imgsz: The longer side to which images were resized, for both models of a comparison.
        max_detections: The coco protocol's cap on detections per image and class: 100, or more on a dense dataset.
        nms_limit: The model's cap on detections per image.
        score_cutoff: The lowest score in a predictions file that was cut at a confidence threshold.
        missing_classes: The classes that only the compared model has. They score 0.
        skipped: Why each unreadable image was not scored.
        excluded_images: How many images were not scored because the model was trained on them or on copies of them.
        detections: The number of detections of the matched classes.
    """

    map50: float
    map50_95: float
    class_only_ap50: float
    box_only_ap50: float
    classes: dict[str, ClassScores]
    left_out: dict[str, str]
    images: int
    protocol: str
    split: str = WHOLE_SPLIT
    objects: int = 0
    seen_images: int = 0
    conf: float = 0.0
    precision: float = 0.0
    recall: float = 0.0
    f1: float = 0.0
    compared: dict[str, Any] | None = None
    report: str | None = None
    model: str | None = field(default=None, compare=False)
    imgsz: int | None = None
    max_detections: int | None = None
    nms_limit: int | None = None
    score_cutoff: float | None = None
    missing_classes: list[str] = field(default_factory=list)
    skipped: list[str] = field(default_factory=list)
    excluded_images: int = 0
    detections: int | None = None

    def to_dict(self) -> dict[str, Any]:
        """Return the object that `sfodkit val --json` prints."""
        return asdict(self)

    def __repr__(self) -> str:
        sizes = f"classes={len(self.classes)}, images={self.images}"
        return f"Scores(map50={self.map50:.3f}, map50_95={self.map50_95:.3f}, {sizes})"

    def __str__(self) -> str:
        lines = [
            tabulate(self.to_rows(), "keys", floatfmt=".1f", disable_numparse=[0]),
            f"Class-only AP50 {100 * self.class_only_ap50:.1f}, Box-only AP50 {100 * self.box_only_ap50:.1f}",
            self.format_scope(),
            self.format_best_threshold(),
            self.format_comparison(),
        ]
        if self.map50 < NEAR_ZERO_AP and not self._has_empty_predictions():
            lines.append(
                "Objects are detected with the wrong class: check the order of the class names."
                if self.box_only_ap50 > 5 * NEAR_ZERO_AP
                else "Almost nothing is detected: the shift is extreme, or the weights, --arch or --imgsz are wrong."
            )
        return "\n".join(
            filter(None, [*lines, *self.format_unscored_classes(), self.report and f"Report: {self.report}"])
        )

    def to_rows(self) -> list[dict[str, Any]]:
        """Return a table row for each class and one for the means, in percent."""
        mean = ClassScores(self.objects, self.map50, self.map50_95, self.precision, self.recall, self.f1)
        titles = "AP50", "AP50-95", "precision", "recall", "F1"
        rows = [
            {"class": name, "objects": row.objects}
            | {title: 100 * value for title, value in zip(titles, astuple(row)[1:])}
            for name, row in [*self.classes.items(), ("mean", mean)]
        ]
        if self.compared:
            for row, ap50 in zip(rows, [*map(self.compared["ap50"].get, self.classes), self.compared["map50"]]):
                row["compared AP50"] = 100 * ap50
        return rows

    def format_best_threshold(self) -> str:
        """Return a sentence on the confidence threshold with the highest mean F1."""
        return (
            f"The mean F1 is highest at conf {self.conf:g}, with a mean precision of {self.precision:.0%} and a mean "
            f"recall of {self.recall:.0%}."
        )

    def format_comparison(self) -> str:
        """Return how the compared model differs, or "" without a comparison."""
        if not self.compared:
            return ""
        low, high = (100 * bound for bound in self.compared["interval"])
        compared = self.compared
        verdict = "better" if low > 0 else "worse" if high < 0 else "not significantly different"
        size = f"both at imgsz {self.imgsz}" if self.nms_limit else f"the model at imgsz {self.imgsz}"
        sentences = [
            f"The compared model is {verdict}: {compared['model']} has mAP50 {100 * compared['map50']:.1f} and "
            f"{self.model} has {100 * self.map50:.1f}, {size}. The change is {100 * compared['change']:+.1f} "
            f"(95% confidence interval {low:+.1f} to {high:+.1f})."
        ]
        if compared["default_imgsz"] != self.imgsz:
            sentences.append(
                f"The default imgsz of {compared['model']} is {compared['default_imgsz']}; --imgsz sets both."
            )
        if self.score_cutoff is not None:
            sentences.append(f"The detections of {compared['model']} were cut at {self.score_cutoff:.3g} too.")
        missing = [(self.model, self.missing_classes), (compared["model"], compared["missing_classes"])]
        sentences += [
            f"{model} has no class {format_names(names)}, which counts as AP 0." for model, names in missing if names
        ]
        shared_classes = [name for name in self.classes if not any(name in names for _, names in missing)]
        if 0 < len(shared_classes) < len(self.classes):
            change = np.mean([compared["ap50"][name] - self.classes[name].ap50 for name in shared_classes])
            sentences.append(f"On the classes that both have, the change is {100 * change:+.1f}.")
        return " ".join(sentences)

    def format_limits(self) -> list[str]:
        """Return a sentence each on the detection caps, a predictions file's score cutoff and unscored images."""
        caps = [f"{self.max_detections} detections per image and class"] if self.max_detections else []
        caps += [f"{self.nms_limit} detections per image from the model"] if self.nms_limit else []
        sentences = [f"Caps: {', and '.join(caps)}."] if caps else []
        if (self.max_detections or 0) > MAX_DETECTIONS:
            sentences.append(f"The dataset is dense, so pycocotools agrees only with maxDets={self.max_detections}.")
        if self.score_cutoff is not None:
            sentences.append(
                f"The predictions were cut at a confidence threshold (their lowest score is {self.score_cutoff:.3g}), "
                "so AP and recall are lower bounds; write them with --conf 0.001 for the model's full AP."
            )
        if self._has_empty_predictions():
            sentences.append(
                "The predictions have no detection of these classes. If they were cut at a confidence threshold, "
                "write them with --conf 0.001 for the model's full AP."
            )
        if self.excluded_images:
            sentences.append(f"Excluded {self.excluded_images} training image(s), or copies of them, from the scores.")
        if self.skipped:
            sentences.append(f"Skipped {len(self.skipped)} unreadable image(s): {format_names(self.skipped, 1)}.")
        return sentences

    def _has_empty_predictions(self) -> bool:
        return self.detections == 0 and self.nms_limit is None

    def format_scope(self) -> str:
        """Return what was scored and under which limits, with a warning if the data is not held out."""
        sizes = f"{self.images} images and {self.objects} objects, by the {self.protocol} protocol"
        sizes += f", at imgsz {self.imgsz}" if self.imgsz else ""
        if self.seen_images:
            warning = f" It is not held out: the model had seen {self.seen_images} of these images."
        elif self.split == WHOLE_SPLIT or get_split_role(self.split) in ("train", "trainval"):
            warning = " It is not a held-out split, so a model that was trained on it scores too high."
        else:
            warning = ""
        return " ".join([f"Scored on the split '{self.split}': {sizes}.{warning}", *self.format_limits()])

    def format_unscored_classes(self) -> list[str]:
        """Return a line for each reason why classes were not scored."""
        return [
            f"Not scored, {reason}: {format_names(name for name in self.left_out if self.left_out[name] == reason)}"
            for reason in dict.fromkeys(self.left_out.values())
        ]


def compute_scores(
    ground_truths: Sequence[GroundTruth],
    detections: Sequence[Boxes],
    match: ClassMatch,
    protocol: str,
    split: str = WHOLE_SPLIT,
    score_cutoff: float | None = None,
) -> Scores:
    """Return the scores of `detections` against `ground_truths`. The labels of both index `match.names`."""
    class_count = len(match.names)
    ap = compute_average_precision(ground_truths, detections, class_count, protocol)
    object_counts = (
        torch.cat([ground_truth.labels[ground_truth.required] for ground_truth in ground_truths])
        .bincount(minlength=class_count)
        .tolist()
    )
    curves = Curves.from_detections(ground_truths, detections, class_count, score_cutoff or 0.0)
    best_f1_metrics = np.stack([curves.precision, curves.recall, curves.f1], axis=1)[..., curves.best_index]
    classes = {
        name: ClassScores(object_count, float(row[0]), float(row.mean()), *metrics.tolist())
        for name, object_count, row, metrics in zip(match.names, object_counts, ap, best_f1_metrics)
        if object_count
    }
    snapped = [_snap_to_ground_truth(boxes, ground_truth) for boxes, ground_truth in zip(detections, ground_truths)]
    class_agnostic = [
        [replace(boxes, labels=boxes.labels * 0) for boxes in box_lists] for box_lists in (ground_truths, detections)
    ]
    return Scores(
        map50=float(np.nanmean(ap[:, 0])),
        map50_95=float(np.nanmean(ap)),
        class_only_ap50=float(
            np.nanmean(compute_average_precision(ground_truths, snapped, class_count, protocol, [0.5]))
        ),
        box_only_ap50=float(compute_average_precision(class_agnostic[0], class_agnostic[1], 1, protocol, [0.5])[0, 0]),  # type: ignore[arg-type]
        classes=classes,
        left_out=match.left_out | {name: "no objects in this split" for name in match.names if name not in classes},
        images=len(ground_truths),
        protocol=protocol,
        split=split,
        objects=sum(object_counts),
        max_detections=compute_max_detections(ground_truths) if protocol == "coco" else None,
        score_cutoff=score_cutoff,
        detections=sum(map(len, detections)),
        conf=float(THRESHOLDS[curves.best_index]),
        **dict(zip(("precision", "recall", "f1"), np.nanmean(best_f1_metrics, axis=0).tolist())),
    )


def format_model_name(source: Any, adapter: Adapter, parameter_name: str) -> str:
    """Return the path `source`, or for a model in memory its architecture and the parameter that it was passed as."""
    return (
        os.fspath(source)
        if isinstance(source, str | os.PathLike)
        else f"the in-memory {adapter.facts.arch} passed as `{parameter_name}`"
    )


def map_to_shared_classes(boxes: Boxes, match: ClassMatch) -> Boxes:
    """Return the `boxes` of matched classes, with labels that index `match.names`."""
    labels = torch.tensor(
        [match.index_by_model_label.get(label, -1) for label in boxes.labels.tolist()], dtype=torch.long
    )
    return Boxes(boxes.xyxy, labels, boxes.scores)[labels >= 0]


def _snap_to_ground_truth(boxes: Boxes, ground_truth: GroundTruth) -> Boxes:
    """Give each of `boxes` the corners of its best object of any class, if their IoU is at least 0.5."""
    object_boxes = ground_truth.xyxy[~ground_truth.crowd]
    if not len(object_boxes):
        return boxes
    best_iou, best_indices = box_iou(boxes.xyxy, object_boxes).max(1)
    return replace(boxes, xyxy=torch.where(best_iou[:, None] >= 0.5, object_boxes[best_indices], boxes.xyxy))
