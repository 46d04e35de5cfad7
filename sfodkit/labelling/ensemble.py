"""A test-time augmentation (TTA) ensemble: detectors run on several views of an image, and their boxes are fused."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch

from sfodkit.adapter import Adapter
from sfodkit.data.transforms.preprocessing import Preprocessing, apply_preprocessing
from sfodkit.inputs import PreparedImage
from sfodkit.labelling.fusion import SAME_OBJECT_IOU, fuse_soft, fuse_views
from sfodkit.structures import Boxes, Pixels, SoftBoxes

Predictor = Callable[[Sequence[Pixels]], Sequence[Boxes]]
PreprocessedImages = dict[Preprocessing, PreparedImage]  # one image in each preprocessing that a member uses


@dataclass(frozen=True)
class View:
    """One test-time augmentation. `zoom` multiplies the detector's default input size, and `mirrored` flips it."""

    zoom: float = 1.0
    mirrored: bool = False
    preprocessing: Preprocessing = "plain"

    def __str__(self) -> str:
        return f"{self.preprocessing} at {self.zoom:g}x{', mirrored' * self.mirrored}"


@dataclass(frozen=True)
class Member:
    """A detector and its TTA view."""

    adapter: Adapter
    view: View


def build_members(adapter: Adapter, views: Sequence[View]) -> list[Member]:
    """Return a member for each of `views`. All use one inference copy of `adapter`."""
    inference_model = adapter.for_inference()
    return [Member(inference_model, view) for view in views]


@dataclass(frozen=True)
class Ensemble:
    """Called with RGB images, returns the fused boxes of each. `floor` is each member's confidence threshold."""

    members: Sequence[Member]
    floor: float = 0.05

    def __call__(self, images: Sequence[Pixels | PreprocessedImages]) -> list[Boxes]:
        """Return each image's fused boxes, with one class and the mean score over the members."""
        return [fuse_views(views) for views in self.detect(images)]

    def soft(self, images: Sequence[Pixels | PreprocessedImages], power: float = 2.0) -> list[SoftBoxes]:
        """Return each image's fused boxes with all class scores: the members' power mean, on the common scale."""
        scales = [member.adapter.facts.score_scale for member in self.members]
        return [
            fuse_soft(
                [
                    SoftBoxes.from_class_scores(boxes.xyxy, scale.to_common(boxes.class_scores))
                    for boxes, scale in zip(views, scales)
                ],
                power,
            )
            for views in self.detect(images)
        ]

    def prepare(self, pixels: Pixels) -> PreprocessedImages:
        """Apply the members' preprocessing to `pixels` on the host. Thread-safe."""
        kinds = {member.view.preprocessing for member in self.members}
        return {kind: PreparedImage.from_pixels(apply_preprocessing(kind, pixels), self._device) for kind in kinds}

    def detect(self, images: Sequence[Pixels | PreprocessedImages]) -> list[tuple[SoftBoxes, ...]]:
        """Return each member's detections for each of `images`. Flipping and scaling run on the device."""
        preprocessed = [image if isinstance(image, dict) else self.prepare(image) for image in images]
        uploaded = [{kind: prepared.to(self._device) for kind, prepared in image.items()} for image in preprocessed]
        member_detections = (
            self._detect_member(member, [image[member.view.preprocessing] for image in uploaded])
            for member in self.members
        )
        return list(zip(*member_detections))

    @property
    def _device(self) -> torch.device:
        return self.members[0].adapter.device

    def _detect_member(self, member: Member, images: Sequence[PreparedImage]) -> list[SoftBoxes]:
        adapter, view = member.adapter, member.view
        rule = replace(adapter.facts.nms, conf=self.floor, iou=SAME_OBJECT_IOU, best_class_only=True)
        if not view.mirrored:
            return adapter.predict_soft(images, rule, view.zoom)
        detections = adapter.predict_soft([image.flip() for image in images], rule, view.zoom)
        return [boxes.transform((-1, 1), (image.original[1], 0)) for boxes, image in zip(detections, images)]
