"""Hugging Face's DETR, Conditional DETR, Deformable DETR, RT-DETR and D-FINE."""

import copy
import errno
import math
import re
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from itertools import product
from pathlib import Path
from typing import Any, cast

import transformers
from PIL import Image
from safetensors import SafetensorError
from torch import Tensor, nn

from sfodkit.adapter import CHECKPOINT_FORMAT, Adapter, Facts, Layers, StockPipeline
from sfodkit.adapters.hugging_face_inputs import ProcessorRule, read_input_rule
from sfodkit.adapters.parity import scatter_scores
from sfodkit.adapters.queries import QueryAdapter
from sfodkit.detector import pretrained
from sfodkit.detector.folding import fold_batch_norms
from sfodkit.detector.hooks import autocast_only
from sfodkit.detector.scores import ScoreKind
from sfodkit.errors import SfodkitError, format_names
from sfodkit.inputs import Batch
from sfodkit.nms import NmsRule
from sfodkit.runtime.files import PathLike, write_directory_atomically
from sfodkit.runtime.logging import log
from sfodkit.runtime.transfers import normalise_pixels
from sfodkit.structures import Boxes, Pixels, Size

# The score kind and the image processor class of each model type.
MODEL_TYPES: dict[str, tuple[ScoreKind, str]] = {
    "detr": ("weighted-softmax", "DetrImageProcessor"),
    "conditional_detr": ("focal", "ConditionalDetrImageProcessor"),
    "deformable_detr": ("focal", "DeformableDetrImageProcessor"),
    "rt_detr": ("varifocal", "RTDetrImageProcessor"),
    "rt_detr_v2": ("varifocal", "RTDetrImageProcessor"),
    "d_fine": ("varifocal", "RTDetrImageProcessor"),
}
STAGE_PATTERN = re.compile(r"model\.backbone\.model\.((_backbone\.)?layer\d|(encoder\.)?stages[._]\d)")
FIXED_SIZE_ATTRIBUTES = ("anchor_image_size", "eval_size")  # with these set, a model takes one input size only
CONSTANT_PARAMETERS = ("decoder.reg_scale", "decoder.up")  # of D-FINE
CELLS_PER_TILE = 21  # in 32 x 32 pixels, over the strides 8, 16 and 32


class HuggingFaceAdapter(QueryAdapter):
    suffix = ""

    def __init__(self, model: Any, processor: Any) -> None:
        config, stages = model.config, [name for name, _ in model.named_modules() if STAGE_PATTERN.fullmatch(name)]
        _check_supported(config)
        if len(stages) < 4 or not isinstance(model, transformers.MODEL_FOR_OBJECT_DETECTION_MAPPING[type(config)]):
            raise SfodkitError(
                f"this {type(model).__name__} is not a detector with a backbone of four convolutional stages"
            )
        score_kind, _ = MODEL_TYPES[config.model_type]
        for module in model.modules():
            for owner, name in product((module, config), FIXED_SIZE_ATTRIBUTES):
                if getattr(owner, name, None):
                    setattr(owner, name, None)
        for name, parameter in model.float().named_parameters():  # PEFT leaves all but `modules_to_save` frozen
            if not name.endswith(CONSTANT_PARAMETERS):
                parameter.requires_grad_(True)
        class_head = next(layer for layer in _find_class_layers(model) if isinstance(layer, nn.Linear))
        names = pretrained.get_class_names(config, class_head.out_features - ("softmax" in score_kind))
        pretrained.set_class_names(config, names)
        selects_queries = score_kind == "varifocal" or getattr(config, "two_stage", False)  # separately for each image
        facts = Facts(
            arch=config.model_type.replace("_", "-"),
            names=names,
            input=read_input_rule(processor, config),
            nms=NmsRule(conf=0.5, iou=1.0, limit=config.num_queries, best_class_only="softmax" in score_kind),
            layers=Layers(stages[-4], tuple(stages[-4:]), stages[-1]),
            score_kind=score_kind,
            learning_rate=2e-5,
            training_rate=1e-4,
            untraceable=selects_queries,
        )
        super().__init__(model, facts)
        self.processor = processor
        self.training_record = getattr(config, "sfodkit", {}).get("training_record", "")

    @classmethod
    def accepts(cls, model: Any) -> bool:
        if hasattr(model, "peft_config") and hasattr(model, "get_base_model"):
            model = model.get_base_model()
        return isinstance(model, transformers.PreTrainedModel | transformers.Pipeline)

    @classmethod
    def from_model(cls, model: Any) -> Adapter:
        """Use a pipeline's processor, or else the one saved at the model's `name_or_path`."""
        processor = None
        if isinstance(model, transformers.Pipeline):
            model, processor = model.model, copy.deepcopy(model.image_processor)
        _check_supported(model.config)
        if processor is None and model.name_or_path:
            processor = pretrained.load_processor(transformers.AutoImageProcessor, model.name_or_path)
        elif processor is None:
            processor = _get_processor_class(model.config)()
            log.warning(
                f"The model has no image processor, so it gets the default {type(processor).__name__}. To use another, "
                'pass pipeline("object-detection", model=model, image_processor=processor) as the model.'
            )
        return cls(pretrained.merge_peft_layers(copy.deepcopy(model)), processor)

    @property
    def input_rule(self) -> ProcessorRule:
        return cast(ProcessorRule, self.facts.input)

    def open_stock_pipeline(self) -> AbstractContextManager[StockPipeline]:
        # A model that selects its queries needs at least `num_queries` feature cells.
        score_size = max(128, 32 * math.ceil(math.sqrt(self.model.config.num_queries / CELLS_PER_TILE)))
        name = f"the image processor {type(self.processor).__name__}"
        return nullcontext(
            StockPipeline(name, self.model, self._preprocess_stock, self._compute_stock_scores, score_size)
        )

    def get_box_frames(self, batch: Batch) -> list[Size]:
        if self.model.config.model_type in pretrained.UNMASKED_MODEL_TYPES:
            return [batch.size] * len(batch.letterboxes)
        return super().get_box_frames(batch)

    def predict_queries(self, batch: Batch) -> tuple[Tensor, Tensor]:
        outputs = self._run_model(batch)
        return outputs.logits, outputs.pred_boxes

    def compute_native_loss(self, batch: Batch, targets: Sequence[Boxes]) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        outputs = self._run_model(
            batch, labels=[{"class_labels": boxes.labels, "boxes": boxes.xyxy} for boxes in targets]
        )
        object_queries = slice(-self.model.config.num_queries, None)  # denoising queries come first
        classification = outputs.loss_dict.get("loss_vfl", outputs.loss_dict.get("loss_ce"))
        return outputs.logits[:, object_queries], outputs.pred_boxes[:, object_queries], classification, outputs.loss

    def get_class_layers(self) -> list[nn.Module]:
        return _find_class_layers(self.model)

    def prune_head(self, labels: Sequence[int]) -> None:
        super().prune_head(labels)
        pretrained.set_class_names(self.model.config, [self.names[label] for label in labels])

    def fuse(self) -> None:
        fold_batch_norms(self.model)

    def checkpoint(self) -> dict[str, Any]:
        return {"model": self.model.state_dict()}

    def save(self, path: PathLike) -> None:
        """Write a directory that `from_pretrained` and `pipeline` open."""
        for filename in (pretrained.PEFT_CONFIG_FILE, "processor_config.json"):
            if Path(path, filename).exists():
                raise SfodkitError(f"cannot save to {path}: transformers would apply its {filename} to the saved model")
        model = self.copy_to_cpu().model
        pretrained.set_class_names(model.config, self.names)
        model.config.sfodkit = {"format": CHECKPOINT_FORMAT, "training_record": self.training_record}
        settings = self.processor.to_dict() | self.input_rule.get_size_settings()
        settings |= {"resample": int(self.input_rule.resample)}
        with write_directory_atomically(path) as temporary_path:
            try:
                model.save_pretrained(temporary_path)
            except SafetensorError as error:  # safetensors reports write errors, such as a full disk, with this type
                raise OSError(errno.EIO, str(error)) from error
            _get_processor_class(model.config).from_dict(settings).save_pretrained(temporary_path)

    def _preprocess_stock(self, image: Pixels) -> list[Tensor]:
        """Run the processor. Its sizes are overridden only if the model or `pad_size` cannot take its output."""
        rule, pil_image = self.input_rule, Image.fromarray(image)
        height, width = self.processor(pil_image, do_pad=False, return_tensors="pt")["pixel_values"].shape[2:]
        padded_size = rule.pad_size or (height, width)
        overrides: dict[str, Any] = {}
        if (
            height > padded_size[0]
            or width > padded_size[1]
            or padded_size != tuple(map(rule.align_length, padded_size))
        ):
            pad_size = dict(zip(("height", "width"), rule.get_canvas_size(image.shape[:2])))
            overrides = rule.get_size_settings() | {"do_pad": True, "pad_size": pad_size}
        inputs = self.processor(pil_image, return_tensors="pt", **overrides)
        return [inputs[key] for key in ("pixel_values", "pixel_mask") if key in inputs]

    def _compute_stock_scores(self, pixel_values: Tensor) -> Tensor:
        """A processor of another model type would post-process wrongly, so it is replaced, as in `save`."""
        processor_class = _get_processor_class(self.model.config)
        processor = self.processor if isinstance(self.processor, processor_class) else processor_class()
        (detections,) = processor.post_process_object_detection(self.model(pixel_values=pixel_values), threshold=0.0)
        return scatter_scores(detections["labels"], detections["scores"], len(self.names))

    def _run_model(self, batch: Batch, **model_inputs: Any) -> Any:
        pixels = normalise_pixels(batch.pixels, self.input_rule.fill, self.input_rule.std)
        with autocast_only(self.model.model.backbone, self.device):
            return self.model(pixel_values=pixels, pixel_mask=batch.get_valid_mask().long(), **model_inputs)


def load_pretrained(name: str) -> HuggingFaceAdapter:
    """Load a full model or a PEFT adapter from the directory or Hub repository `name`."""
    source = pretrained.PretrainedSource(name)
    _check_supported(source.config)
    if getattr(source.config, "sfodkit", {}).get("format", 0) > CHECKPOINT_FORMAT:
        raise SfodkitError(f"{name} has a checkpoint format that needs a newer sfodkit")
    processor = source.load_processor(transformers.AutoImageProcessor)
    return HuggingFaceAdapter(source.load_model(transformers.AutoModelForObjectDetection), processor)


def _find_class_layers(model: nn.Module) -> list[nn.Module]:
    layers = (module for name, module in model.named_modules() if pretrained.CLASS_WEIGHT.search(f"{name}.weight"))
    return [layer for layer in layers if isinstance(layer, nn.Linear | nn.Embedding)]


def _get_processor_class(config: Any) -> Any:
    return getattr(transformers, MODEL_TYPES[config.model_type][1])


def _check_supported(config: Any) -> None:
    if config.model_type not in MODEL_TYPES:
        raise SfodkitError(
            f"Hugging Face's {config.model_type} models are not supported, only {format_names(MODEL_TYPES)}"
        )
