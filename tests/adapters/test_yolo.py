import families
import numpy as np
import pytest
import torch
from runs import QUICK
from ultralytics import YOLO

from sfodkit import Adapter, adapt


@pytest.fixture
def adapted(few, monkeypatch):
    families.build("yolo11n").save("w.pt")
    monkeypatch.setattr(
        YOLO, "train", lambda *_, **__: pytest.fail("YOLO.train would start an Ultralytics training run")
    )
    return adapt(Adapter.wrap(YOLO("w.pt")), few, threshold=0.01, **QUICK)


def test_adapted_model_exports_to_onnx_with_stock_ultralytics(adapted):
    exported = YOLO(YOLO(adapted.weights).export(format="onnx", simplify=False))
    image = np.ascontiguousarray(np.tile(families.render_street(), (2, 1, 1))[:128, :128])
    expected = exported.predict(image[..., ::-1].copy(), conf=0.02, device="cpu")[0]
    actual = adapted.adapter.predict([image], 0.02)[0]
    assert tuple(expected.names.values()) == families.NAMES
    assert len(actual) > 5
    torch.testing.assert_close(expected.boxes.conf[:5], actual.scores[:5], atol=1e-3, rtol=0)
    torch.testing.assert_close(expected.boxes.xyxy[0], actual.xyxy[0], atol=0.1, rtol=0)
