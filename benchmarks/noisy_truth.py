"""An experimental method whose pseudo-labels are the target's ground truth with symmetric label noise.

That is the teacher of PAERL's theorem. It reads target labels, so it is an upper bound, not a source-free method.
"""

from dataclasses import replace

import numpy as np
import torch

from sfodkit import open_dataset, register_method
from sfodkit.config import Constants
from sfodkit.data.examples import build_examples
from sfodkit.data.names import match_classes
from sfodkit.data.transforms.mosaics import Example
from sfodkit.engine.callbacks import Progress
from sfodkit.engine.stages import Stage
from sfodkit.methods import Method


class NoiseConfig(Constants):
    noise: float = 0.3  # the probability that a box gets a uniformly sampled other class


@register_method("noisy-truth")
class NoisyTruth(Method):
    Config = NoiseConfig
    bn = "freeze"

    def next_stage(self, progress: Progress) -> Stage:
        return Stage(progress.steps)

    def examples(self) -> list[Example]:
        images, class_count = self.task.images, len(self.source.names)
        dataset = open_dataset(images[0].path.parents[2], "train")  # as in the layouts of KITTI and YOLO
        ground_truth = {
            example.image: example
            for example in build_examples(dataset, match_classes(self.source.names, dataset.names))
        }
        masks = self.priors.compute_masks(images, self.task.labeller.store) if self.priors else {}
        rng, examples = np.random.default_rng(self.settings.seed), []
        for image in images:
            boxes = ground_truth[image].boxes
            shifts = rng.integers(1, class_count, len(boxes)) * (rng.random(len(boxes)) < self.config.noise)
            labels = (boxes.labels + torch.from_numpy(shifts)) % class_count
            examples.append(replace(ground_truth[image], boxes=replace(boxes, labels=labels), prior=masks.get(image)))
        return examples
