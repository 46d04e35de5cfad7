"""Assistant detectors and SAM from Hugging Face, through `transformers`."""

from collections.abc import Sequence
from importlib import import_module
from typing import Any

import numpy as np
import torch
from more_itertools import constrained_batches, flatten
from PIL import Image
from torchvision.ops import batched_nms, box_convert

from sfodkit.errors import SfodkitError, require_package
from sfodkit.labelling.fusion import SAME_OBJECT_IOU
from sfodkit.runs.digests import hash_weights
from sfodkit.runtime.precision import autocast, resolve_dtype
from sfodkit.structures import Boxes, Mask, Pixels

SCORE_FLOOR = 0.05
BOXES_PER_PASS = 16  # SAM's decoder holds a copy of the image's embedding for each box


class HubModel:
    """A model named by its hub id or by a `save_pretrained` directory. Remote code is never run."""

    _model: Any
    _processor: Any

    def __init__(self, name: str, device: torch.device, precision: str) -> None:
        self.name, self.device, self.precision = name, device, precision
        require_package("transformers", name)
        self.library: Any = import_module("transformers")
        self._pretrained: Any = import_module("sfodkit.detector.pretrained")
        self._source = self._pretrained.PretrainedSource(name)
        self.config = self._source.config

    def get_cache_key(self) -> list[Any]:
        """Return everything that the model's outputs depend on, as a cache key."""
        image_processor = getattr(self._processor, "image_processor", self._processor)
        settings = self.config.to_json_string(), image_processor.to_json_string()
        return [self.name, hash_weights(self._model, (settings, str(resolve_dtype(self.device, self.precision))))]

    def _load(self, model_class: Any, processor_class: Any) -> None:
        self._processor = self._source.load_processor(processor_class)
        self._model = self._source.load_model(model_class).to(self.device)


class HubDetector(HubModel):
    """A detector. Its `names` are `prompts` if it is open-vocabulary, and otherwise its configured classes."""

    def __init__(self, name: str, prompts: Sequence[str], device: torch.device, precision: str) -> None:
        super().__init__(name, device, precision)
        self.is_open_vocabulary = type(self.config) in self.library.MODEL_FOR_ZERO_SHOT_OBJECT_DETECTION_MAPPING
        if self.is_open_vocabulary:
            self._load(self.library.AutoModelForZeroShotObjectDetection, self.library.AutoProcessor)
            self.names = tuple(prompt.replace("_", " ") for prompt in prompts)
        elif type(self.config) in self.library.MODEL_FOR_OBJECT_DETECTION_MAPPING:
            self._load(self.library.AutoModelForObjectDetection, self.library.AutoImageProcessor)
            self._output_names = self._pretrained.get_class_names(self.config, self.config.num_labels)
            self.names = tuple(dict.fromkeys(self._output_names))
        else:
            raise SfodkitError(f"{name} is not an object detector, but a {self.config.model_type} model")
        # DETR-style models score false positives at 0.5 and above, while open-vocabulary models are under-confident.
        self.score_range = (0.05, 0.35) if self.is_open_vocabulary else (0.5, 1.0)

    def get_cache_key(self) -> list[Any]:
        return [*super().get_cache_key(), self.names]

    @torch.no_grad()
    def detect(self, pixels: Pixels) -> Boxes:
        """Return the boxes that score above `SCORE_FLOOR`. Labels are indices into `names`."""
        image = Image.fromarray(pixels)
        if not self.is_open_vocabulary:
            boxes = self._detect_fixed_classes(image)
        elif isinstance(self._processor, self.library.GroundingDinoProcessor):
            boxes = self._detect_phrases(image)
        else:
            boxes = self._detect_prompts(image)
        boxes = boxes.clip(pixels.shape[:2])
        return boxes[batched_nms(boxes.xyxy, boxes.scores, boxes.labels, SAME_OBJECT_IOU)]

    def _detect_fixed_classes(self, image: Image.Image) -> Boxes:
        inputs = self._processor(images=image, return_tensors="pt").to(self.device)
        height, width = float(image.height), float(image.width)
        if self.config.model_type in self._pretrained.UNMASKED_MODEL_TYPES and "pixel_mask" in inputs:
            mask = inputs["pixel_mask"][0].float()  # extend the target size by the padding
            height, width = height / mask[:, 0].mean().item(), width / mask[0].mean().item()
        (detections,) = self._processor.post_process_object_detection(
            self._model(**inputs), threshold=SCORE_FLOOR, target_sizes=[(height, width)]
        )
        return self._to_boxes(detections, [self._output_names[label] for label in detections["labels"].tolist()])

    def _detect_prompts(self, image: Image.Image) -> Boxes:
        text = [list(self.names)]
        outputs = self._model(**self._processor(images=image, text=text, return_tensors="pt").to(self.device))
        (detections,) = self._processor.post_process_grounded_object_detection(
            outputs, text_labels=text, threshold=SCORE_FLOOR, target_sizes=[(image.height, image.width)]
        )
        return self._to_boxes(detections, detections["text_labels"])

    def _detect_phrases(self, image: Image.Image) -> Boxes:
        """Run Grounding DINO, and give each box the class of its best token.

        The processor's decoded phrases cannot be used: they are lower-cased and re-tokenised, they mix the tokens of
        several classes, and they are empty below `text_threshold`.
        """
        tokenizer = self._processor.tokenizer
        phrases = [f"{name.replace('.', ' ').strip().lower()}." for name in self.names]  # "." separates phrases
        token_counts = [len(tokenizer.tokenize(phrase)) for phrase in phrases]
        token_limit = self.config.max_text_len - tokenizer.num_special_tokens_to_add()  # the model truncates the rest
        if max(token_counts) > token_limit:
            raise SfodkitError(f"a class name has {max(token_counts)} tokens, and {self.name} takes {token_limit}")
        parts = []
        for labels in constrained_batches(range(len(phrases)), token_limit, get_len=token_counts.__getitem__):
            text = " ".join(phrases[label] for label in labels)
            outputs = self._model(**self._processor(images=image, text=text, return_tensors="pt").to(self.device))
            # The label of each token: -1 for [CLS] and for the "." that ends each phrase.
            token_labels = torch.tensor([-1, *flatten([label] * (token_counts[label] - 1) + [-1] for label in labels)])
            token_scores = outputs.logits[0, :, : len(token_labels)].sigmoid().cpu() * (token_labels >= 0)
            scores, token_indices = token_scores.max(1)
            xyxy = box_convert(outputs.pred_boxes[0].cpu(), "cxcywh", "xyxy") * torch.tensor(image.size * 2)
            parts.append(Boxes(xyxy, token_labels[token_indices], scores)[scores > SCORE_FLOOR])
        return Boxes.join(parts)

    def _to_boxes(self, detections: Any, names: Sequence[str]) -> Boxes:
        labels = torch.tensor([self.names.index(name) for name in names], dtype=torch.long)
        return Boxes(detections["boxes"].float().cpu(), labels, detections["scores"].float().cpu())


class HubSegmenter(HubModel):
    def __init__(self, name: str, device: torch.device, precision: str) -> None:
        super().__init__(name, device, precision)
        if self.config.model_type != "sam":
            raise SfodkitError(f"{name} is not a SAM model, but a {self.config.model_type} model")
        self._load(self.library.SamModel, self.library.AutoProcessor)

    @torch.no_grad()
    def segment(self, pixels: Pixels, boxes: Boxes) -> Mask:
        """Return the union of SAM's masks for the prompts `boxes`."""
        union = np.zeros(pixels.shape[:2], bool)
        if not len(boxes):
            return union
        inputs = self._processor(Image.fromarray(pixels), input_boxes=[boxes.xyxy.tolist()], return_tensors="pt")
        with autocast(self.device, self.precision):
            embedding = self._model.get_image_embeddings(inputs["pixel_values"].to(self.device)).float()
        for box_chunk in inputs["input_boxes"].float().split(BOXES_PER_PASS, dim=1):
            outputs = self._model(
                image_embeddings=embedding, input_boxes=box_chunk.to(self.device), multimask_output=False
            )
            logits = outputs.pred_masks.amax(1, keepdim=True).cpu()
            sizes = inputs["original_sizes"], inputs["reshaped_input_sizes"]
            union |= self._processor.post_process_masks(logits, *sizes)[0][0, 0].numpy()
        return union
