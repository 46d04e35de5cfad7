"""Small Hugging Face detectors with random weights, and transformers' detections as the reference."""

import numpy as np
import torch
import transformers
from families import NAMES
from PIL import Image

from sfodkit.structures import Boxes

DETR_TYPES = ("detr", "conditional_detr", "deformable_detr")
SMALL_SIZE = {"shortest_edge": 96, "longest_edge": 160}


def build_model(model_type="detr", id2label=None):
    torch.manual_seed(0)
    options = {"d_model": 32, "encoder_layers": 1, "decoder_layers": 2, "encoder_ffn_dim": 32, "decoder_ffn_dim": 32}
    stages = {"embedding_size": 8, "hidden_sizes": [8, 16, 32, 32], "depths": [1] * 4, "layer_type": "basic"}
    if model_type in DETR_TYPES:
        out_indices = [2, 3, 4] if model_type == "deformable_detr" else [4]
        options["backbone_config"] = transformers.ResNetConfig(**stages, out_indices=out_indices)
    else:
        options["backbone_config"] = transformers.RTDetrResNetConfig(**stages, out_indices=[2, 3, 4])
        options |= {"encoder_in_channels": [16, 32, 32], "encoder_hidden_dim": 32, "decoder_in_channels": [32] * 3}
        options |= {"anchor_image_size": [128, 128], "num_denoising": 8}
    id2label = id2label or dict(enumerate(NAMES))
    config = transformers.AutoConfig.for_model(model_type, id2label=id2label, num_queries=12, **options)
    model = transformers.AutoModelForObjectDetection.from_config(config).eval()
    for parameter in model.parameters():  # otherwise all queries have nearly the same output
        parameter.data += 0.1 * torch.randn_like(parameter)
    return model


def save_model(model, directory="model", **processor_settings):
    """Save `model` with a processor of its type, and return that processor."""
    processor_class = "DetrImageProcessor" if model.config.model_type == "detr" else "RTDetrImageProcessor"
    processor = getattr(transformers, processor_class)(**{"size": SMALL_SIZE} | processor_settings)
    model.save_pretrained(directory)
    processor.save_pretrained(directory)
    return processor


def generate_image(height=75, width=131):
    return np.random.default_rng(1).integers(0, 256, (height, width, 3), dtype=np.uint8)


@torch.no_grad()
def predict_stock(model, processor, image, target_size=None):
    inputs = processor(Image.fromarray(image), return_tensors="pt")
    outputs = model(inputs["pixel_values"].float(), inputs.get("pixel_mask"))
    (result,) = processor.post_process_object_detection(outputs, 0.0, [target_size or image.shape[:2]])
    boxes = Boxes(result["boxes"], result["labels"], result["scores"]).clip(image.shape[:2])
    return boxes[boxes.scores.argsort(descending=True)]
