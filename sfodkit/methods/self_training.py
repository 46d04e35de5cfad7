"""Self-training in rounds: the teacher labels a pool of target images, and the student trains on those labels."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from sfodkit.adapter import Adapter
from sfodkit.data.transforms.mosaics import Example
from sfodkit.engine.callbacks import Progress
from sfodkit.engine.stages import Stage, State
from sfodkit.labelling import Ensemble, ImageDetections, View
from sfodkit.labelling.ensemble import Predictor, build_members
from sfodkit.labelling.labeller import get_boxes, pack_detections, unpack_detections
from sfodkit.labelling.thresholds import compute_count_thresholds, count_boxes_per_image
from sfodkit.methods.base import Method, NothingToLearn, Task
from sfodkit.runtime import distributed
from sfodkit.structures import Boxes

MIN_POOL_SIZE, MAX_POOL_SIZE = 48, 256  # images labelled per round and process
SAMPLES_PER_POOL_IMAGE = 4  # per round; with fewer, a short run would spend most of its time on labelling
SAMPLES_PER_ROUND = 1120
MIN_ROUNDS = 4
INITIAL_POOL_SIZE = 16  # the first pool doubles from this size, so that training starts early


@dataclass(frozen=True)
class RoundSchedule:
    """The last step of each round, and the number of images that all processes together label per round."""

    ends: Sequence[int]
    pool_size: int


def schedule_rounds(
    steps: int, round_count: int, round_samples: int, max_pool_size: int, image_count: int, world_size: int
) -> RoundSchedule:
    """Divide `steps` evenly into `round_count` rounds. `round_samples` and `max_pool_size` are per process."""
    pool_size = min(max(round_samples // SAMPLES_PER_POOL_IMAGE, MIN_POOL_SIZE), max_pool_size)
    ends = [steps * (index + 1) // round_count for index in range(round_count)]
    return RoundSchedule(ends, min(image_count, pool_size * world_size))


def slice_cyclically[Item](items: Sequence[Item], start: int, count: int) -> list[Item]:
    """Return `count` consecutive `items` from the index `start`, wrapping around at the end."""
    return [items[index % len(items)] for index in range(start, start + count)]


def to_hard_labels(boxes: Boxes) -> Boxes:
    """Return `boxes` with scores of 1, so that an adapter weights them equally."""
    return replace(boxes, scores=torch.ones_like(boxes.scores))


class SelfTraining(Method):
    """Base class of the methods whose pseudo-labels are the boxes above a threshold. Round indices start at 0."""

    views: Sequence[View] = (View(),)  # the teacher's TTA views
    softmax_threshold: float | None = None  # from the method's paper; None uses the default of the score scale
    steady_counts: bool = False  # adjust the thresholds to keep each class's boxes per image as in the first round

    def __init__(self, task: Task) -> None:
        super().__init__(task)
        settings, scale, world_size = self.settings, self.source.facts.score_scale, distributed.get_world_size()
        published_threshold = self.softmax_threshold and (scale.published_threshold or self.softmax_threshold)
        self.threshold = settings.threshold or published_threshold or scale.default_threshold
        steps = settings.get_total_steps(len(task.images), self.steps, world_size)
        sample_count = steps * settings.batch * settings.accumulate
        round_count = min(settings.rounds or max(MIN_ROUNDS, math.ceil(sample_count / SAMPLES_PER_ROUND)), steps)
        self.round_schedule = schedule_rounds(
            steps, round_count, sample_count // round_count, MAX_POOL_SIZE, len(task.images), world_size
        )
        self.next_image_index = 0
        self.pool: list[ImageDetections] = []
        self.thresholds = torch.full((len(self.source.names),), self.threshold)
        self.records: list[dict[str, Any]] = []  # one per round whose pool is complete

    def start(self) -> Adapter:
        student = super().start()
        self.first_predictor = self.ensemble(student)  # labels the first pool in parts, interleaved with training
        return student

    def predictor(self, progress: Progress) -> Predictor:
        """Return the predictor that labels each round after the first."""
        return self.ensemble(progress.teacher)

    def student_weights(self, round_index: int, progress: Progress) -> State | None:
        """Return weights to load into the student before the round `round_index`, which is at least 1, or None."""
        return None

    def ensemble(self, adapter: Adapter) -> Ensemble:
        """Return an ensemble of a frozen copy of `adapter` in each of `views`."""
        return Ensemble(build_members(adapter, self.views), min(Ensemble.floor, self.threshold / 5))

    def next_stage(self, progress: Progress) -> Stage:
        if not (round_index := len(self.records)):
            return Stage(self._extend_first_pool())
        student_weights = self.student_weights(round_index, progress)
        self.pool = self._label_images(self.predictor(progress), self.round_schedule.pool_size) or self.pool
        if self.steady_counts:
            box_counts, initial_thresholds = (torch.tensor(self.records[0][key]) for key in ("rates", "thresholds"))
            self.thresholds = compute_count_thresholds(get_boxes(self.pool), box_counts, initial_thresholds)
        self._record_round()
        return Stage(self.round_schedule.ends[round_index], student_weights)

    def examples(self) -> list[Example]:
        targets = [
            to_hard_labels(boxes[boxes.scores >= self.thresholds[boxes.labels]]) for boxes in get_boxes(self.pool)
        ]
        masks = self.priors(self.pool, targets) if self.priors else [None] * len(targets)
        return [Example(item.image, boxes, mask) for item, boxes, mask in zip(self.pool, targets, masks)]

    def details(self) -> Mapping[str, Any]:
        names = self.source.names
        rounds = [
            {"thresholds": dict(zip(names, record["thresholds"])), "boxes_per_image": dict(zip(names, record["rates"]))}
            for record in self.records
        ]
        return {"rounds": rounds}

    def state_dict(self) -> State:
        pool = pack_detections(self.pool, self.task.images)
        return {"pool": pool, "taken": self.next_image_index, "thresholds": self.thresholds, "records": self.records}

    def load_state_dict(self, state: State) -> None:
        self.pool = unpack_detections(state["pool"], self.task.images, Boxes)
        self.next_image_index, self.thresholds, self.records = state["taken"], state["thresholds"], state["records"]

    def _extend_first_pool(self) -> int:
        """Label more images of the first pool, and return the step until which to train on them."""
        pool_size, labelled_count = self.round_schedule.pool_size, self.next_image_index
        count = min(max(labelled_count, INITIAL_POOL_SIZE * distributed.get_world_size()), pool_size - labelled_count)
        self.pool += self._label_images(self.first_predictor, count)
        has_boxes = any((boxes.scores >= self.threshold).any() for boxes in get_boxes(self.pool))
        if self.next_image_index == pool_size:
            if not has_boxes:  # training on empty targets would suppress all detections
                raise NothingToLearn("The detector finds no objects in the target images to learn from")
            self._record_round()
        return self.round_schedule.ends[0] * self.next_image_index // pool_size if has_boxes else 0

    def _label_images(self, predictor: Predictor, count: int) -> list[ImageDetections]:
        images = slice_cyclically(self.task.images, self.next_image_index, count)
        self.next_image_index += count
        return self.task.labeller(predictor, images)

    def _record_round(self) -> None:
        box_counts = count_boxes_per_image(get_boxes(self.pool), self.thresholds)
        self.records.append({"thresholds": self.thresholds.tolist(), "rates": box_counts.tolist()})
