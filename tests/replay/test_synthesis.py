import pytest
import torch

from sfodkit.methods import LossInputs
from sfodkit.methods.auto.losses import ReplayLoss
from sfodkit.replay import synthesis
from sfodkit.selection.calibration import shift_class_biases

CONFIG = synthesis.ReplayConfig()


@pytest.mark.slow
def test_replay_images_cover_classes_are_cached_and_restore_lost_class(tiny, monkeypatch):
    images = synthesis.get_replay_images(tiny, 8, CONFIG, "fp32")
    assert {
        label
        for detections in tiny.predict(list(images.numpy()), 0.5, zoom=0.75)
        for label in detections.labels.tolist()
    } == {0, 1}
    monkeypatch.setattr(synthesis, "synthesise_images", lambda *_: pytest.fail("the images were not cached"))
    renamed_and_resized = tiny.copy().configure(["van", "rider"], 320)
    assert torch.equal(synthesis.get_replay_images(renamed_and_resized, 8, CONFIG, "fp32"), images)
    student, replay = shift_class_biases(tiny, [1], -2), ReplayLoss(tiny, images, 2, 1.0)
    optimiser = torch.optim.Adam([student.model.head.bias], 0.1)
    for _ in range(60):
        optimiser.zero_grad()
        replay(LossInputs(None, None, student, student, "fp32"))["replay"].backward()
        optimiser.step()
    torch.testing.assert_close(student.model.head.bias, tiny.model.head.bias, atol=0.2, rtol=0)
