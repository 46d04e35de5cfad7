"""Data structures shared by all packages: RGB images, xyxy pixel boxes, labels 0..K-1, background last."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

type Pixels = NDArray[Any]  # [H, W, 3] uint8, RGB
type Mask = NDArray[Any]  # [H, W]
type Size = tuple[int, int]  # height, width


@dataclass(frozen=True)
class Boxes:
    """The objects of one image: `xyxy` [N, 4] in pixels, `labels` [N] and `scores` [N]."""

    xyxy: Tensor
    labels: Tensor
    scores: Tensor

    @staticmethod
    def from_annotations(xyxy: Any, labels: Any) -> "Boxes":
        """Return boxes with score 1. `xyxy` and `labels` may be lists, arrays or tensors."""
        label_tensor = torch.as_tensor(np.asarray(labels), dtype=torch.long)
        coordinates = torch.as_tensor(np.asarray(xyxy), dtype=torch.float32).reshape(-1, 4)
        return Boxes(coordinates, label_tensor, torch.ones(len(label_tensor)))

    @staticmethod
    def join(parts: Sequence["Boxes"]) -> "Boxes":
        """Concatenate `parts` in order."""
        return Boxes(*(torch.cat([getattr(part, column.name) for part in parts]) for column in fields(Boxes)))

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: Tensor | slice | list[int]) -> Self:
        return type(self)(*(column[index] for column in self.get_columns()))

    def to(self, device: torch.device | str) -> Self:
        return type(self)(*(column.to(device) for column in self.get_columns()))

    def get_columns(self) -> tuple[Tensor, ...]:
        """Return the tensors in the order that the constructor takes them."""
        return tuple(getattr(self, column.name) for column in fields(self))

    @property
    def sizes(self) -> Tensor:
        """Width and height, [N, 2]."""
        return self.xyxy[:, 2:] - self.xyxy[:, :2]

    def transform(self, scale: tuple[float, float], shift: tuple[float, float] = (0, 0)) -> Self:
        """Return the boxes with each (x, y) multiplied by `scale` and offset by `shift`. A negative scale flips."""
        corners = self.xyxy.reshape(-1, 2, 2) * self.xyxy.new_tensor(scale) + self.xyxy.new_tensor(shift)
        return replace(self, xyxy=torch.cat([corners.amin(1), corners.amax(1)], dim=1))

    def clip(self, size: Size) -> Self:
        """Return the boxes clipped to an image of `size`."""
        height, width = size
        return replace(self, xyxy=self.xyxy.clamp(min=0).minimum(self.xyxy.new_tensor([width, height] * 2)))


@dataclass(frozen=True)
class Detections(Boxes):
    """NMS output by descending score. `candidates` [N] holds each detection's row index in `Candidates`."""

    candidates: Tensor


@dataclass(frozen=True)
class SoftBoxes(Boxes):
    """Boxes with `class_scores` [N, K]. `labels` and `scores` are those of the highest-scoring class."""

    class_scores: Tensor

    @staticmethod
    def from_class_scores(xyxy: Tensor, class_scores: Tensor) -> "SoftBoxes":
        scores, labels = class_scores.max(1)
        return SoftBoxes(xyxy, labels, scores, class_scores)

    @staticmethod
    def join(parts: Sequence[Any]) -> "SoftBoxes":
        return SoftBoxes(*(torch.cat([getattr(part, column.name) for part in parts]) for column in fields(SoftBoxes)))


@dataclass(frozen=True)
class Candidates:
    """One image's differentiable predictions before NMS, in canvas pixels."""

    scores: Tensor  # [N, K] probabilities, without the background
    boxes: Tensor  # [N, K, 4], or [N, 1, 4] where the classes share a box
    proposals: Tensor | None = None  # [N, 4], from two-stage detectors
    held: Tensor | None = None  # [M, K] the scores to distil, if they differ from `scores`
    side: Mapping[str, Tensor] = field(default_factory=dict)  # mask or keypoint outputs: [M, D] or [C, H, W]


@dataclass(frozen=True)
class ClassTargets:
    """The inputs of a classification loss, over all anchors or regions of a batch."""

    logits: Tensor  # [N, K + 1] with the background last for softmax heads, [N, K] for sigmoid heads
    labels: Tensor  # [N], K for the background
    scale: Tensor | float  # loss weight / normaliser: converts a sum over rows to the family's class loss
    quality: Tensor | None = None  # sigmoid heads: [N] target score, 0 on the background
    binary_loss: Callable[[Tensor, Tensor], Tensor] | None = None  # sigmoid heads: per (logit, target score)
    assigned: Tensor | None = None  # [N] each foreground row's index into the batch's concatenated targets


@dataclass(frozen=True)
class Regions:
    """A two-stage detector's proposals and their box-head features."""

    proposals: Sequence[Tensor]  # [N, 4] for each image
    features: Tensor  # [sum of N, Facts.region_width]


@dataclass(frozen=True)
class TrainingPass:
    """The outputs of a training forward pass. The native loss is the sum of `losses`; "class" can be replaced."""

    losses: dict[str, Tensor]
    classes: ClassTargets
    features: Tensor  # the last backbone feature map, [B, C, H, W]
    describe: Callable[[Sequence[Tensor]], Regions] | None = None  # two-stage detectors: features of other proposals
    side: Mapping[str, Tensor] = field(default_factory=dict)  # as in `Candidates`, for the whole batch
