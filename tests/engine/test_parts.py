from dataclasses import replace

import torch
from families import render_street
from layouts import write
from manual import TinyDetector

from sfodkit import Adapter
from sfodkit.data import ImageRef
from sfodkit.data.cache import ImageCache
from sfodkit.engine.batchnorm import estimate_statistics, get_batch_norm_layers
from sfodkit.engine.ema import ModelEma


def test_ema_averages_floats_and_copies_integers():
    student = Adapter.wrap(TinyDetector(1))
    ema = ModelEma(student, time_constant=4)
    student_layer, ema_layer = get_batch_norm_layers(student)[0], get_batch_norm_layers(ema.adapter)[0]
    student_layer.running_mean += 8
    student_layer.num_batches_tracked += 7
    student_layer.bias.data += 4
    ema.update()
    assert (ema_layer.running_mean[0], ema_layer.bias[0], ema_layer.num_batches_tracked) == (2, 1, 7)


def test_adabn_weights_images_equally():
    adapter = Adapter.wrap(TinyDetector(1), imgsz=200)
    pixels = [render_street(seed)[:88] // (seed + 1) for seed in range(5)]
    images = [ImageRef(write(f"{index}.png", image)) for index, image in enumerate(pixels)]
    estimate_statistics(adapter, images, ImageCache(adapter.facts.input), batch_size=2)
    convolution, norm, _ = adapter.model.stages[0]
    torch.testing.assert_close(norm.running_mean, convolution(adapter.preprocess(pixels).pixels).mean((0, 2, 3)))
    assert (norm.momentum, norm.training) == (0.1, False)


def test_adabn_includes_padding_of_fixed_canvas():
    adapter = Adapter.wrap(TinyDetector(1), imgsz=200)
    adapter.facts = replace(adapter.facts, input=replace(adapter.facts.input, pad_to_bounds=True))
    pixels = [render_street(seed)[:88] for seed in range(2)]
    images = [ImageRef(write(f"{index}.png", image)) for index, image in enumerate(pixels)]
    estimate_statistics(adapter, images, ImageCache(adapter.facts.input), batch_size=2)
    convolution, norm, _ = adapter.model.stages[0]
    padded_batch = adapter.preprocess(pixels).pixels
    assert padded_batch.shape[2] == padded_batch.shape[3]
    torch.testing.assert_close(norm.running_mean, convolution(padded_batch).mean((0, 2, 3)))
