"""The source models of a plan's studies."""

import os
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock
from plan import Study

from sfodkit import Adapter, train
from sfodkit.adapters.backbones import create_timm_model
from sfodkit.runs.digests import hash_json
from sfodkit.runs.recipe import find_recipe

SMALL_RT_DETR = "rt-detr-r18"  # an `arch` that only plans accept


def get_source_weights(study: Study, work_directory: Path) -> Path:
    """Return `study.weights`, or else the checkpoint of `study.arch` on `study.src`, which is trained once."""
    if study.weights:
        local_path = Path(os.environ.get("SFODKIT_DATASETS", "datasets"), study.weights)
        return local_path if local_path.suffix else Path(study.weights)  # no suffix: a Hugging Face Hub name
    settings = find_recipe(study.recipe).settings("train") | study.settings | study.train
    run_directory = work_directory / "sources" / f"{study.arch}-{hash_json([study.src, settings, study.regions])}"
    run_directory.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{run_directory}.lock"):
        if not (run_directory / "results.json").exists():
            settings |= {"protocol": None, "out": run_directory, "resume": True}
            settings |= {"imgsz": None} if settings.get("short_side") else {}
            settings |= {"epochs": None} if settings.get("steps") else {}
            if study.regions or study.arch == SMALL_RT_DETR:
                build_model = _build_faster_rcnn if study.regions else _build_rt_detr
                torch.manual_seed(0)
                model = build_model(study, settings["classes"])
                train(model, study.src, **{"lr": model.facts.training_rate} | settings)
            else:
                train(None, study.src, arch=study.arch, **settings)
    return next((run_directory / "weights").glob("trained*"))


def _build_faster_rcnn(study: Study, classes: list[str]) -> Adapter:
    """Build `study.arch` with `study.regions` proposals per image."""
    adapter = Adapter.create(str(study.arch), classes)
    model: Any = adapter.model
    model.rpn._pre_nms_top_n = {"training": 300, "testing": 300}
    model.rpn._post_nms_top_n = {"training": study.regions, "testing": study.regions}
    model.roi_heads.fg_bg_sampler.batch_size_per_image = study.regions
    return adapter


def _build_rt_detr(_: Study, classes: list[str]) -> Adapter:
    """Build Hugging Face's RT-DETR on an ImageNet ResNet-18, narrow enough to train on a CPU."""
    import transformers

    width = 64
    config = transformers.RTDetrConfig(
        id2label=dict(enumerate(classes)),
        backbone_config=transformers.TimmBackboneConfig(backbone="resnet18", out_indices=[2, 3, 4]),
        freeze_backbone_batch_norms=False,
        encoder_in_channels=[128, 256, 512],
        decoder_in_channels=[width] * 3,
        **dict.fromkeys(("encoder_hidden_dim", "d_model"), width),
        **dict.fromkeys(("encoder_ffn_dim", "decoder_ffn_dim"), 4 * width),
        **dict.fromkeys(("encoder_attention_heads", "decoder_attention_heads"), 4),
        decoder_layers=3,
        num_queries=60,
        num_denoising=30,
    )
    model = transformers.RTDetrForObjectDetection(config)
    backbone = model.model.backbone.model._backbone
    backbone.load_state_dict(create_timm_model("resnet18.a1_in1k").state_dict(), strict=False)
    processor = transformers.RTDetrImageProcessor(size={"height": 192, "width": 448}, do_normalize=True)
    return Adapter.wrap(transformers.pipeline("object-detection", model, image_processor=processor, device="cpu"))
