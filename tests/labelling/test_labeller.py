from pathlib import Path

import layouts
import numpy as np
import torch

from sfodkit.data import ImageRef
from sfodkit.data.cache import ImageCache
from sfodkit.inputs import InputRule
from sfodkit.labelling import Labeller
from sfodkit.structures import Boxes


def test_labeller_batches_equal_aspect_ratios_and_preserves_order():
    sizes, batch_shapes = [(32, 64), (64, 32), (24, 48), (48, 24)], []
    images = [
        ImageRef(layouts.write(f"{index}.png", np.zeros((*size, 3), np.uint8))) for index, size in enumerate(sizes)
    ]
    Path("broken.png").write_text("no image")
    Path("empty.png").touch()

    def predict_full_image_box(inputs):
        batch_shapes.append([pixels.shape[:2] for pixels in inputs])
        return [Boxes.from_annotations([[0, 0, *pixels.shape[1::-1]]], [0]) for pixels in inputs]

    labeller = Labeller(ImageCache(InputRule((64, 64))), torch.device("cpu"), batch=2)
    actual = labeller(predict_full_image_box, [*images, ImageRef(Path("broken.png")), ImageRef(Path("empty.png"))])
    assert [shapes for shapes in batch_shapes if shapes] == [sizes[::2], sizes[1::2]]
    assert [item.image for item in actual] == images
    assert [tuple(item.boxes.sizes[0].flip(0).tolist()) for item in actual] == sizes
