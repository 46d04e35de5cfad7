"""The interface between a detector family and the engines."""

import copy
import os
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from importlib import import_module
from typing import Any, ClassVar, Self

import numpy as np
import torch
from torch import Tensor, nn

from sfodkit.config import Settings
from sfodkit.detector import hooks
from sfodkit.detector.scores import SCORE_SCALES, ScoreKind, ScoreScale
from sfodkit.errors import SfodkitError
from sfodkit.inputs import Batch, InputRule, LetterboxTransform, PreparedImage
from sfodkit.losses import activation_map
from sfodkit.nms import NmsRule, apply_nms, select_pre_nms_topk
from sfodkit.registry import load_plugins
from sfodkit.runtime.device import memory_format
from sfodkit.runtime.files import PathLike, write_buffered
from sfodkit.runtime.precision import autocast, resolve_dtype
from sfodkit.structures import Boxes, Candidates, Detections, Mask, Pixels, Regions, Size, SoftBoxes, TrainingPass

CHECKPOINT_FORMAT = 1
FP16_SCORE_TOLERANCE = 0.1


@dataclass(frozen=True)
class Layers:
    """Dotted names of layers inside `Adapter.model`."""

    shallow: str  # the layer at which probes suppress backgrounds; the network is sequential up to it
    stages: tuple[str, ...]  # four backbone feature maps, shallow to deep
    last: str  # the last backbone feature map, to which CLEAN applies
    neck: tuple[str, ...] = ()  # the head's inputs, which the replay loss compares; by default the later stages
    side: tuple[str, ...] = ()  # mask or keypoint layers, which have no labels and are distilled


@dataclass(frozen=True)
class Facts:
    """The metadata of a detector that the engines use."""

    arch: str
    names: tuple[str, ...]
    input: InputRule
    nms: NmsRule
    layers: Layers
    score_kind: ScoreKind
    learning_rate: float  # AdamW's learning rate for adaptation
    training_rate: float  # AdamW's learning rate for supervised training
    cam_by_default: bool = True
    region_width: int | None = None  # the length of a region's feature vector, for detectors that have one
    clean_gain: float = 1.0  # multiplies the CLEAN loss
    soft_targets: bool = False  # whether the training pass fills `ClassTargets.assigned`
    untraceable: bool = False  # whether a candidate row can correspond to different objects in different passes
    predict_nms: NmsRule | None = None  # for `predict`, where the library predicts and validates with other defaults

    @property
    def score_scale(self) -> ScoreScale:
        """The scale of the scores of detections."""
        return SCORE_SCALES[self.score_kind]

    @property
    def head_kind(self) -> ScoreKind:
        """The score kind of the classification head, which applies to training targets and `Candidates.held`."""
        return "focal" if self.score_kind == "centred-focal" else self.score_kind

    @property
    def head_scale(self) -> ScoreScale:
        return SCORE_SCALES[self.head_kind]


@dataclass(frozen=True)
class StockPipeline:
    """The stock library's preprocessing and forward pass for `Adapter.model`: the reference of the parity check."""

    preprocessor_name: str  # for error messages, such as "the image processor"
    input_module: nn.Module  # its first tensor argument is the network input [1, C, H, W]; `candidates` must call it
    preprocess: Callable[[Pixels], Sequence[Tensor]]  # from an RGB image to that input, and optionally to its mask
    compute_scores: Callable[[Tensor], Tensor]  # from an unpadded input to [N, K] scores; 0 means not reported
    score_size: int = 128  # the height and width at which scores are compared, rounded up to `InputRule.stride`


class Adapter(nn.Module, ABC):
    """A uniform interface to a detector: RGB images in, xyxy pixel boxes and labels 0..K-1 out.

    Construct one with `wrap`, `load` or `create`. Subclasses supply `facts`, `candidates`, `forward` and `checkpoint`.
    """

    suffix: ClassVar[str] = ".pt"  # of the path that `save` writes; empty for a directory
    _subclasses: ClassVar[list[type["Adapter"]]] = []
    training_record: str = ""  # encoded hashes of the images that `adapt` and `train` have trained these weights on

    def __init__(self, model: nn.Module, facts: Facts) -> None:
        super().__init__()
        self.model = model
        self.facts = facts
        self.eval()
        self.unfreeze_if_frozen()

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        Adapter._subclasses.insert(0, cls)  # newest first, so a user's subclass overrides a built-in one

    @staticmethod
    def wrap(model: Any, names: Sequence[str] | None = None, imgsz: int | None = None) -> "Adapter":
        """Return an adapter for a copy of `model`, and check that its input and scores match the stock library's.

        Args:
            model: A detector of Ultralytics, torchvision, effdet or Hugging Face, or an adapter.
            names: Class names in the model's order, without the background. For a RetinaNet or FCOS, a name for
                every output means that label 0 is a class.
            imgsz: The longer side to which images are scaled. The default is the model's input size.
        """
        if isinstance(model, Adapter):
            return model.copy().unfreeze_if_frozen().configure(names, imgsz)
        if isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
            model = model.module
        return _check_and_configure(find_adapter_class(model).from_model(model), names, imgsz)

    @staticmethod
    def load(
        path: PathLike,
        arch: str | None = None,
        names: Sequence[str] | None = None,
        imgsz: int | None = None,
        config: PathLike | None = None,
    ) -> "Adapter":
        """Load the checkpoint, Hugging Face directory or Hub name `path`, strictly and without running code from it.

        `arch` is for files that do not identify their architecture. `config` is the YAML file of a Detectron2 model.
        """
        return _check_and_configure(import_module("sfodkit.adapters").load(path, arch, names, config), names, imgsz)

    @staticmethod
    def create(arch: str, names: Sequence[str], imgsz: int | None = None, pretrained: bool = True) -> "Adapter":
        """Create an untrained `arch`. With `pretrained`, timm downloads ImageNet backbone weights (not for YOLO)."""
        return import_module("sfodkit.adapters").create(arch, len(names), pretrained).configure(names, imgsz)

    # Methods that a family implements

    @classmethod
    def accepts(cls, model: Any) -> bool:
        """Return whether `wrap` should pass `model` to this class's `from_model`."""
        return False

    @classmethod
    def from_model(cls, model: Any) -> "Adapter":
        """Return an adapter for a deep copy of `model`."""
        build: Callable[[Any], Adapter] = cls
        return build(copy.deepcopy(model))

    @classmethod
    def build(cls, arch: str, class_count: int) -> "Adapter":
        """Build an untrained `arch` with `class_count` classes. Plugins need this for `--arch` and `--weights`."""
        raise SfodkitError(f"the adapter of {arch} has no `build`, so its models must be wrapped in Python")

    @abstractmethod
    def candidates(self, batch: Batch, proposals: Sequence[Tensor] | None = None) -> list[Candidates]:
        """Return each image's predictions before NMS. With an earlier pass's `proposals`, rows match that pass's."""

    @abstractmethod
    def forward(self, batch: Batch, targets: Sequence[Boxes]) -> TrainingPass:
        """Run a training forward pass on `batch` with `targets` in canvas pixels."""

    @abstractmethod
    def checkpoint(self) -> dict[str, Any]:
        """Return the content that `save` writes, in the stock library's format. It is called on a CPU copy."""

    def postprocess(self, candidates: Candidates, rule: NmsRule) -> Detections:
        """Convert an image's top-k `candidates` to detections, on the CPU. A detector without NMS overrides this."""
        return apply_nms(candidates, rule)

    def open_stock_pipeline(self) -> AbstractContextManager[StockPipeline | None]:
        """Yield the reference that `wrap` and `load` compare this adapter with. With None, there is no comparison."""
        return nullcontext()

    def prune_head(self, labels: Sequence[int]) -> None:
        """Reduce the classification head to `labels`, in that order and in place. `--classes` needs this."""
        raise SfodkitError(f"the adapter of {self.facts.arch} has no `prune_head`, so it cannot take --classes")

    def class_biases(self) -> list[Tensor]:
        """Return views [..., K] of the biases of the class logits. Without them, scores are not recalibrated."""
        return []

    def fuse(self) -> None:
        """Fuse layers in place for faster inference, if the family supports it."""

    def fuse_all_heads(self) -> None:
        """Fuse layers and keep every head. A family whose `fuse` removes a head overrides this."""
        self.fuse()

    def regions(self, batch: Batch) -> Regions:
        """Return the detector's proposals for `batch` and their features. Needed only with `Facts.region_width`."""
        raise NotImplementedError

    def classify_regions(self, features: Tensor) -> Tensor:
        """Return logits [N, K + 1] for region `features`, background last. Needed only with `Facts.region_width`."""
        raise NotImplementedError

    # Methods shared by all families

    @property
    def names(self) -> tuple[str, ...]:
        return self.facts.names

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    def configure(
        self, names: Sequence[str] | None = None, imgsz: int | None = None, short_side: int | None = None
    ) -> Self:
        """Set the class `names` or the input size, in place. `short_side`, where supported, overrides `imgsz`."""
        if names is not None:
            if len(names) != len(self.names):
                raise SfodkitError(
                    f"the model has {len(self.names)} classes, not counting the background, "
                    f"but {len(names)} names were given"
                )
            self.facts = replace(self.facts, names=tuple(map(str, names)))
        if short_side is not None and self.facts.input.takes_short_side:
            self.facts = replace(self.facts, input=self.facts.input.with_short_side(short_side))
        elif imgsz is not None:
            self.facts = replace(self.facts, input=self.facts.input.with_imgsz(imgsz))
        return self

    def unfreeze_if_frozen(self) -> Self:
        """Make the parameters trainable if none is, in place. A partly frozen model is left as it is."""
        if not any(parameter.requires_grad for parameter in self.parameters()):
            for parameter in self.parameters():
                parameter.requires_grad_(parameter.is_floating_point())
        return self

    def copy(self, device: torch.device | None = None) -> Self:
        """Return a deep copy on `device`, in that device's preferred memory format."""
        device = device or self.device
        return copy.deepcopy(self).to(device, memory_format=memory_format(device))  # type: ignore[call-overload]

    def with_classes(self, labels: Sequence[int]) -> Self:
        """Return a copy that has only the classes `labels`, numbered in that order."""
        pruned = self.copy()
        if list(labels) != list(range(len(self.names))):
            pruned.prune_head(labels)
            pruned.facts = replace(self.facts, names=tuple(self.names[label] for label in labels))
        return pruned

    def for_inference(self, device: torch.device | None = None, keep_all_heads: bool = False) -> Self:
        """Return a fused copy that cannot be trained or saved. Unless `keep_all_heads`, it may lack some heads."""
        fused = self.copy(device).eval().requires_grad_(False)
        (fused.fuse_all_heads if keep_all_heads else fused.fuse)()
        return fused.to(memory_format=memory_format(fused.device))

    def preprocess(self, images: Sequence[Pixels | PreparedImage], zoom: float = 1.0) -> Batch:
        """Resize and pad RGB `images` as the stock library does, at `zoom` times the default input size."""
        return self.facts.input.batch(images, zoom, self.device)

    def predict(
        self,
        images: Sequence[Pixels | PreparedImage],
        conf: float | None = None,
        *,
        nms: NmsRule | None = None,
        zoom: float = 1.0,
    ) -> list[Detections]:
        """Detect objects in [H, W, 3] uint8 RGB images. Boxes are in each image's pixels, on the CPU."""
        rule = nms or self.facts.predict_nms or self.facts.nms
        rule = rule if conf is None else replace(rule, conf=conf)
        return [boxes for boxes, _ in self.postprocess_batch(*self._predict_candidates(images, zoom), rule)]

    def predict_soft(
        self, images: Sequence[Pixels | PreparedImage], nms: NmsRule, zoom: float = 1.0
    ) -> list[SoftBoxes]:
        """Detect objects as `predict` does, and return each detection with its scores for all classes."""
        detections = self.postprocess_batch(*self._predict_candidates(images, zoom), nms)
        return [SoftBoxes(boxes.xyxy, boxes.labels, boxes.scores, scores) for boxes, scores in detections]

    def postprocess_batch(
        self, candidates: Sequence[Candidates], letterboxes: Sequence[LetterboxTransform], rule: NmsRule
    ) -> list[tuple[Detections, Tensor]]:
        """Return each image's detections in image pixels, and their scores for all classes, on the CPU."""
        results = []
        for (topk, indices), letterbox in zip(select_pre_nms_topk(candidates, rule.conf), letterboxes):
            boxes = letterbox.to_image(self.postprocess(topk, rule))
            results.append((replace(boxes, candidates=indices[boxes.candidates]), topk.scores[boxes.candidates]))
        return results

    @torch.no_grad()
    def _predict_candidates(
        self, images: Sequence[Pixels | PreparedImage], zoom: float
    ) -> tuple[list[Candidates], list[LetterboxTransform]]:
        """Run one forward pass per canvas size, so that no image's candidates depend on the other `images`."""
        indices_by_canvas: dict[Size, list[int]] = defaultdict(list)
        for index, image in enumerate(images):
            if isinstance(image, PreparedImage):
                size = image.original
            elif isinstance(image, np.ndarray) and image.dtype == np.uint8 and image.shape[2:] == (3,):
                size = image.shape[:2]
            else:
                actual = type(image).__name__
                if isinstance(image, np.ndarray):
                    actual = f"{image.dtype} with shape {list(image.shape)}"
                raise SfodkitError(f"expected images[{index}] to be a uint8 RGB array of shape [H, W, 3], got {actual}")
            indices_by_canvas[self.facts.input.get_canvas_size(size, zoom)].append(index)
        candidates: dict[int, Candidates] = {}
        letterboxes: dict[int, LetterboxTransform] = {}
        with hooks.use_eval_mode(self):
            for indices in indices_by_canvas.values():
                batch = self.preprocess([images[index] for index in indices], zoom)
                candidates.update(zip(indices, self.candidates(batch)))
                letterboxes.update(zip(indices, batch.letterboxes))
        return [candidates[index] for index in sorted(candidates)], [letterboxes[index] for index in sorted(candidates)]

    @torch.no_grad()
    def resolve_precision(self, precision: str) -> str:
        """Return "fp32" if `precision` is "auto" and fp16 changes the scores, as on GTX 16xx GPUs; else `precision`."""
        if precision != "auto" or resolve_dtype(self.device, precision) != torch.float16:
            return precision
        gradient_image = np.indices((256, 256, 3)).prod(0).astype(np.uint8)
        with hooks.use_eval_mode(self):
            (fp32_output,) = self.candidates(batch := self.preprocess([gradient_image]))
            with autocast(self.device, precision):
                (fp16_output,) = self.candidates(batch)
        scores_match = torch.allclose(fp16_output.scores.amax(0), fp32_output.scores.amax(0), atol=FP16_SCORE_TOLERANCE)
        return precision if scores_match and fp16_output.boxes.isfinite().all() else "fp32"

    @torch.no_grad()
    def compute_activation_map(self, image: Pixels) -> Mask:
        """Return the activation map of `image` that CLEAN uses, in 0..1, at the resized size without padding."""
        batch = self.preprocess([image])
        with hooks.use_eval_mode(self), self.capture([self.facts.layers.last]) as feature_maps:
            self.candidates(batch)
        activation = activation_map(feature_maps[self.facts.layers.last], batch.size, batch.get_valid_mask())[0]
        return activation[batch.letterboxes[0].window].cpu().numpy()

    def capture(self, layers: Iterable[str]) -> AbstractContextManager[dict[str, Any]]:
        """Return a context manager that yields a dict with the latest output of each of `layers`."""
        return hooks.capture_outputs(self.model, layers)

    def intervene(self, layer: str, edit: Callable[[Tensor], Tensor]) -> AbstractContextManager[None]:
        """Return a context manager in which the output of `layer` is replaced by `edit(output)`, a new tensor."""
        return hooks.edit_output(self.model.get_submodule(layer), edit)

    def copy_to_cpu(self) -> Self:
        """Return a deep copy on the CPU, in eval mode and contiguous memory format."""
        return copy.deepcopy(self).eval().to("cpu", memory_format=torch.contiguous_format)  # type: ignore[call-overload]

    def save(self, path: PathLike) -> None:
        """Write a checkpoint to `path` that the stock library loads without sfodkit."""
        content = self.copy_to_cpu().checkpoint()
        header = {"format": CHECKPOINT_FORMAT, "arch": self.facts.arch, "names": list(self.names)}
        rule = self.facts.input
        if rule.resizes and rule == rule.with_imgsz(imgsz := max(rule.bounds)):
            header["imgsz"] = imgsz
        if self.training_record:
            header["training_record"] = self.training_record
        content["sfodkit"] = header | content.get("sfodkit", {})
        with write_buffered(path) as file:
            torch.save(content, file)


def find_adapter_class(model: Any) -> type[Adapter]:
    """Return the most recently defined adapter class that accepts `model`."""
    load_plugins()
    import_module("sfodkit.adapters").import_families_for_model(model)
    for adapter_class in Adapter._subclasses:
        if adapter_class.accepts(model):
            return adapter_class
    raise SfodkitError(
        f"cannot wrap a {type(model).__name__}: expected a detector of Ultralytics, torchvision, effdet or Hugging "
        "Face (use Adapter.load for a file)"
    )


def _check_and_configure(adapter: Adapter, names: Sequence[str] | None, imgsz: int | None) -> Adapter:
    """Run the parity check before `imgsz` replaces the input size that the stock library uses."""
    import_module("sfodkit.adapters.parity").check_parity(adapter)
    return adapter.configure(names, imgsz)


def numbered_names(count: int) -> tuple[str, ...]:
    """Return `count` placeholder names, for a model that stores no class names."""
    return tuple(f"class{index}" for index in range(count))


def as_adapter(model: Any, settings: Settings) -> Adapter:
    """Return a new adapter for `model`: an adapter, a stock library's model or a checkpoint path."""
    if isinstance(model, str | os.PathLike):
        return Adapter.load(model, settings.arch, settings.names, settings.imgsz, settings.weights_config)
    return Adapter.wrap(model, settings.names, settings.imgsz)
