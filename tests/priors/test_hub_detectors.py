from types import SimpleNamespace

import pytest
import torch
import transformers
from hugging_face_models import build_model, generate_image, predict_stock, save_model
from torchvision.ops import box_iou

from sfodkit.labelling.hub import HubDetector

IMAGE = generate_image(40, 80)
TOKENS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", ".", "-", "car", "police", "t", "shirt", "st", "bernard", "##s"]


def load_detector(prompts=()):
    return HubDetector("model", prompts, torch.device("cpu"), "fp32")


def assert_same_top_box(actual, expected):
    assert actual.scores[0].item() == pytest.approx(expected.scores[0].item(), abs=1e-5)
    assert box_iou(actual.xyxy[:1], expected.xyxy[:1]).item() > 0.99


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_assistant_runs_in_float32(dtype):
    processor = save_model(model := build_model().to(dtype))
    assert_same_top_box(load_detector().detect(IMAGE), predict_stock(model.float(), processor, IMAGE))


@pytest.mark.parametrize(("label", "expected_name"), [(0, "LABEL_0"), (1, "car"), (2, "person")])
def test_assistant_with_id2label_from_one(label, expected_name):
    model = build_model(id2label={1: "car", 2: "person", 3: "bus"})
    model.class_labels_classifier.bias.data[label] += 20
    save_model(model)
    detector = load_detector()
    assert {detector.names[index] for index in detector.detect(IMAGE).labels} == {expected_name}


def test_padded_rt_detr_assistant_boxes_are_relative_to_padded_input():
    settings = {
        "size": {"max_height": 128, "max_width": 128},
        "do_pad": True,
        "pad_size": {"height": 128, "width": 128},
    }
    processor = save_model(model := build_model("rt_detr"), **settings)
    actual, expected = load_detector().detect(IMAGE), predict_stock(model, processor, IMAGE, target_size=(80, 80))
    torch.testing.assert_close(actual.xyxy[0], expected.xyxy[0])


def test_cache_key_depends_on_processor():
    save_model(build_model())
    first_identity = load_detector().get_cache_key()
    save_model(build_model(), do_resize=False)
    assert load_detector().get_cache_key() != first_identity


@pytest.mark.parametrize("max_text_len", [256, 8])
def test_grounding_dino_tokens_map_to_their_classes(max_text_len, monkeypatch):
    tokenizer = transformers.BertTokenizer(vocab={token: index for index, token in enumerate(TOKENS)})
    image_processor = transformers.GroundingDinoImageProcessor(size={"shortest_edge": 128, "longest_edge": 256})
    transformers.GroundingDinoProcessor(image_processor, tokenizer).save_pretrained("model")
    text_options = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}
    config = transformers.GroundingDinoConfig(
        backbone_config=transformers.SwinConfig(embed_dim=8, depths=[1] * 4, num_heads=[1] * 4, out_indices=[2, 3, 4]),
        text_config=transformers.BertConfig(vocab_size=len(TOKENS), **text_options),
        **{"d_model": 32, "encoder_layers": 1, "decoder_layers": 2, "encoder_ffn_dim": 32, "decoder_ffn_dim": 32},
        num_queries=4,
        max_text_len=max_text_len,
    )
    transformers.GroundingDinoForObjectDetection(config).save_pretrained("model")
    detector = load_detector(["Police_Car", "T-Shirt", "St. Bernard", "CARS"])
    assert set(detector.detect(IMAGE).labels.tolist()) <= {0, 1, 2, 3}  # the real forward pass accepts the inputs

    def mock_forward(input_ids, **_):
        """Query i responds to one token. The last score is below the processor's `text_threshold`."""
        logits = torch.full((1, 4, max_text_len), -9.0)
        for query_index, (token, logit) in enumerate({"bernard": 3, "police": 2, "shirt": 1, "##s": -2}.items()):
            logits[0, query_index, (input_ids[0, :max_text_len] == TOKENS.index(token)).nonzero()] = logit
        return SimpleNamespace(logits=logits, pred_boxes=torch.tensor([[[x / 5, 0.5, 0.1, 0.5] for x in range(1, 5)]]))

    monkeypatch.setattr(detector._model, "forward", mock_forward)
    boxes = detector.detect(IMAGE)
    assert boxes.labels.tolist() == [2, 0, 1, 3]
    torch.testing.assert_close(boxes.scores, torch.tensor([3.0, 2, 1, -2]).sigmoid())
    torch.testing.assert_close(boxes.xyxy[0], torch.tensor([12.0, 10, 20, 30]))
