import json
import os
import threading
from pathlib import Path
from unittest.mock import Mock

import peft
import pytest
import torch
import transformers
from families import NAMES, assert_same_detections
from hugging_face_models import build_model, generate_image, predict_stock, save_model
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file

from sfodkit import Adapter, SfodkitError
from sfodkit.inputs import Batch
from sfodkit.labelling.hub import HubDetector
from sfodkit.structures import Boxes

pytestmark = pytest.mark.slow

IMAGE = generate_image()


def update_json(path, **values):
    Path(path).write_text(json.dumps(json.loads(Path(path).read_text()) | values))


def assert_stock_detections(adapter, model, processor):
    assert_same_detections(adapter.predict([IMAGE], 0.0)[0], predict_stock(model, processor, IMAGE))


def save_lora(class_count=3, modules_to_save=("class_labels_classifier", "bbox_predictor")):
    """Save the directories "base" and "lora", and return the PEFT model and the processor."""
    processor = save_model(build_model(), "base")
    model = transformers.AutoModelForObjectDetection.from_pretrained(
        "base", id2label={index: str(index) for index in range(class_count)}, ignore_mismatched_sizes=True
    )
    config = peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"], modules_to_save=list(modules_to_save))
    model = peft.get_peft_model(model, config).eval()
    for parameter in model.parameters():
        parameter.data += 0.3 * torch.randn_like(parameter) * parameter.requires_grad
    model.save_pretrained("lora")
    return model, processor


@pytest.mark.parametrize(
    ("id2label", "expected_names"),
    [
        ({1: "car", 2: "person", 3: "bus"}, ("LABEL_0", "car", "person")),
        ({0: "car", 2: "person", 7: "bus"}, ("car", "LABEL_1", "person")),
    ],
)
def test_id2label_ids_are_output_indices(id2label, expected_names, notices):
    processor = save_model(model := build_model(id2label=id2label))
    adapter = Adapter.load("model")
    assert adapter.names == expected_names
    assert any("(bus)" in notice and "--names" in notice for notice in notices)
    assert_stock_detections(adapter, model, processor)
    adapter.save("saved")
    assert transformers.AutoConfig.from_pretrained("saved").id2label == dict(enumerate(expected_names))
    adapter.with_classes([2, expected_names.index("car")]).save("pruned")
    pruned = transformers.AutoModelForObjectDetection.from_pretrained("pruned")
    assert pruned.config.label2id == {"person": 0, "car": 1}
    assert torch.equal(pruned.class_labels_classifier.weight[0], model.class_labels_classifier.weight[2])


def test_sparse_id2label_keeps_head():
    model = build_model(id2label=dict.fromkeys(range(4), "unused"))
    model.config.id2label = {1: "car", 3: "bus"}
    processor = save_model(model)
    for adapter in (Adapter.load("model"), Adapter.wrap(model, imgsz=160)):
        assert adapter.names == ("LABEL_0", "car", "LABEL_2", "bus")
        assert adapter.model.config.num_labels == 4
    assert_stock_detections(Adapter.load("model"), model, processor)
    update_json("model/config.json", id2label={"0": "car"}, label2id={"car": 0})
    with pytest.raises(SfodkitError, match=r"class_labels_classifier.bias has shape \[5\], expected \[2\]"):
        Adapter.load("model")


@pytest.mark.parametrize("form", ["directory", "peft-model", "injected-layers", "merged", "with-full-weights"])
def test_lora_model_predicts_trains_and_saves_as_full_model(form):
    model, processor = save_lora()
    expected = predict_stock(model, processor, IMAGE)
    if form == "with-full-weights":
        save_model(build_model(), "lora")
    adapter = {
        "peft-model": lambda: Adapter.wrap(model),
        "injected-layers": lambda: Adapter.wrap(transformers.AutoModelForObjectDetection.from_pretrained("lora")),
        "merged": lambda: Adapter.wrap(model.merge_and_unload()),
    }.get(form, lambda: Adapter.load("lora"))()
    assert_same_detections(adapter.predict([IMAGE], 0.0)[0], expected)
    losses = adapter.train()(
        Batch.from_pixels(torch.rand(1, 3, 64, 64)), [Boxes.from_annotations([[8, 8, 40, 40]], [0])]
    ).losses
    sum(losses.values()).backward()
    assert [name for name, parameter in adapter.named_parameters() if parameter.grad is None] == []
    adapter.save("saved")
    assert not Path("saved/adapter_config.json").exists()
    saved_model = transformers.AutoModelForObjectDetection.from_pretrained("saved")
    assert_same_detections(predict_stock(saved_model, processor, IMAGE), expected)


def test_lora_head_may_have_another_class_count_than_its_base():
    model, processor = save_lora(class_count=2)
    adapter = Adapter.load("lora")
    assert adapter.names == ("LABEL_0", "LABEL_1")
    assert_stock_detections(adapter, model, processor)
    model.config.id2label = {0: "cat", 1: "dog"}
    model.config.save_pretrained("lora")
    adapter = Adapter.load("lora")
    assert adapter.names == ("cat", "dog")
    assert_stock_detections(adapter, model, processor)


def test_lora_base_is_resolved_in_adapter_parent_directory(monkeypatch):
    save_lora()
    Path("elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    assert Adapter.load("../lora").names == NAMES


def test_unusable_lora_is_rejected():
    model, _ = save_lora(class_count=2, modules_to_save=())
    model.config.save_pretrained("lora")
    with pytest.raises(SfodkitError, match=r"class_labels_classifier\.bias has shape"):
        Adapter.load("lora")
    Path("lora/config.json").unlink()
    save_file(dict(list(load_file(path := "lora/adapter_model.safetensors").items())[1:]), path)
    with pytest.raises(SfodkitError, match="missing adapter keys"):
        Adapter.load("lora")
    update_json("lora/adapter_config.json", base_model_name_or_path="/removed/base")
    with pytest.raises(SfodkitError, match="base model '/removed/base' of the PEFT adapter lora was not found"):
        Adapter.load("lora")


def test_d_fine_constants_stay_frozen():
    adapter = Adapter.wrap(build_model("d_fine").requires_grad_(False))
    frozen_names = {name for name, parameter in adapter.model.named_parameters() if not parameter.requires_grad}
    assert frozen_names == {"model.decoder.reg_scale", "model.decoder.up"}


@pytest.mark.parametrize(
    ("filename", "settings", "expected_message"),
    [
        ("base/config.json", {"auto_map": {"AutoModelForObjectDetection": "custom.Model"}}, r"Adapter\.wrap"),
        ("base/config.json", {"model_type": "custom", "auto_map": {"AutoConfig": "custom.Config"}}, r"Adapter\.wrap"),
        ("lora/adapter_config.json", {"megatron_config": {"size": 1}, "megatron_core": "custom"}, "megatron_config"),
    ],
)
def test_custom_code_is_not_run(filename, settings, expected_message, monkeypatch):
    save_lora()
    Path("base/custom.py").write_text("open('imported', 'w').close()")
    monkeypatch.syspath_prepend("base")
    update_json(filename, **settings)
    with pytest.raises(SfodkitError, match=expected_message):
        Adapter.load(Path(filename).parent)
    assert not Path("imported").exists()


def test_hub_kernel_in_config_is_not_loaded(monkeypatch):
    save_model(build_model())
    update_json("model/config.json", attn_implementation="kernels-community/flash-attn")
    monkeypatch.setattr("transformers.modeling_utils.lazy_import_flash_attention", import_kernel := Mock())
    assert Adapter.load("model").model.config._attn_implementation == "sdpa"
    import_kernel.assert_not_called()


def test_unknown_state_dict_points_to_wrap():
    torch.save(torch.nn.Linear(2, 2).state_dict(), "weights.pt")
    with pytest.raises(SfodkitError, match=r"Adapter\.wrap"):
        Adapter.load("weights.pt")


def test_truncated_weights_are_rejected():
    save_model(build_model())
    os.truncate("model/model.safetensors", 100)
    with pytest.raises(SfodkitError, match="cannot load model"):
        Adapter.load("model")


def test_merged_model_is_not_saved_over_its_adapter():
    save_lora()
    with pytest.raises(SfodkitError, match=r"would apply its adapter_config\.json"):
        Adapter.load("lora").save("lora")
    assert not Path("lora/config.json").exists()


def test_write_error_leaves_no_directory(monkeypatch):
    save_model(build_model())
    monkeypatch.setattr("transformers.modeling_utils.safe_save_file", Mock(side_effect=SafetensorError("disk full")))
    with pytest.raises((OSError, SfodkitError), match="disk full"):
        Adapter.load("model").save("saved")
    assert not Path("saved").exists()


def test_training_record_is_saved():
    save_model(build_model())
    adapter = Adapter.load("model")
    adapter.training_record = "cmVjb3Jk"
    adapter.save("saved")
    assert Adapter.load("saved").training_record == "cmVjb3Jk"


@pytest.mark.parametrize("load", [Adapter.load, lambda name: HubDetector(name, [], torch.device("cpu"), "fp32")])
def test_bin_hub_model_triggers_no_conversion(load, monkeypatch):
    """The weights are resolved as for a Hub repository, against a mock that serves a local directory."""
    save_model(model := build_model())
    Path("model/model.safetensors").unlink()
    torch.save(model.state_dict(), "model/pytorch_model.bin")
    modeling_utils = transformers.modeling_utils
    resolve_files = modeling_utils._get_resolved_checkpoint_files

    def resolve_hub_files(**options):
        return resolve_files(**options | {"pretrained_model_name_or_path": "owner/model"})

    def get_cached_file(_repository, filename, **_options):
        return str(path) if (path := Path("model", filename)).exists() else None

    monkeypatch.delenv("DISABLE_SAFETENSORS_CONVERSION", raising=False)
    monkeypatch.setattr(modeling_utils, "_get_resolved_checkpoint_files", resolve_hub_files)
    monkeypatch.setattr(modeling_utils, "cached_file", get_cached_file)
    monkeypatch.setattr(modeling_utils, "has_file", Mock(return_value=False))
    monkeypatch.setattr(modeling_utils, "is_offline_mode", Mock(return_value=False))
    monkeypatch.setattr(modeling_utils, "Thread", thread_class := Mock(spec=threading.Thread))
    assert load("model").names == NAMES
    thread_class.assert_not_called()
    transformers.AutoModelForObjectDetection.from_pretrained("model")  # the control: transformers' default requests it
    assert thread_class.call_args.kwargs["target"] is modeling_utils.auto_conversion
