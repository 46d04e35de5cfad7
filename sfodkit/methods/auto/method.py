"""`auto`: self-training on the soft labels of a TTA ensemble, regularised by distillation from the source model."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from sfodkit.adapter import Adapter
from sfodkit.config import AdaptSettings, NormPolicy
from sfodkit.data import ImageRef
from sfodkit.data.transforms.mosaics import Example
from sfodkit.engine.batchnorm import get_batch_norm_layers
from sfodkit.engine.callbacks import Progress
from sfodkit.engine.ema import interpolate_weights
from sfodkit.engine.objective import LossTerm
from sfodkit.engine.stages import Stage, State
from sfodkit.engine.trainer import TrainConfig
from sfodkit.errors import SfodkitError
from sfodkit.labelling import ImageDetections, Member
from sfodkit.labelling.ensemble import build_members
from sfodkit.labelling.labeller import get_boxes, pack_detections, unpack_detections
from sfodkit.methods.auto.config import AutoConfig
from sfodkit.methods.auto.losses import ReplayLoss, TargetLoss
from sfodkit.methods.auto.schedule import Schedule, build_schedule
from sfodkit.methods.auto.targets import Calibration
from sfodkit.methods.base import Method, NothingToLearn, Task, TooFewImages
from sfodkit.methods.self_training import slice_cyclically, to_hard_labels
from sfodkit.methods.step_sizes import limit_step_sizes
from sfodkit.registry import register_method
from sfodkit.replay.synthesis import get_replay_images
from sfodkit.runtime import distributed
from sfodkit.runtime.logging import log
from sfodkit.selection.profile import TargetProfile, contains_objects, profile_target
from sfodkit.selection.selector import ModelSelector
from sfodkit.structures import SoftBoxes

HARD_LABEL_THRESHOLD = 0.4  # the minimum target of a box in a prior or among hard labels


@register_method("auto")
class Auto(Method):
    """`start` computes `split`, `profile` and `schedule`, which are then constant. Each stage is one round."""

    Config = AutoConfig
    config: AutoConfig
    rate = 2.0
    bn: NormPolicy = "freeze"

    def __init__(self, task: Task) -> None:
        super().__init__(task)
        self.soft_labeller = task.build_soft_labeller(self.config)
        self.uses_soft_targets = self.source.facts.soft_targets and not self.paerl  # PAERL needs one class per box
        self.pseudo_labels: list[ImageDetections] = []
        self.calibration: Calibration | None = None
        self.records: list[dict[str, Any]] = []  # one per round
        self.checkpoints: dict[int, State] = {}  # the latest stable teacher, by step
        self.stage_end = 0

    @classmethod
    def switches(cls, settings: AdaptSettings) -> tuple[bool, bool]:
        """Return whether CLEAN and PAERL are enabled. A non-default `settings.prior` implies CLEAN."""
        clean, paerl = super().switches(settings)
        return clean or (settings.clean is None and settings.prior != "boxes"), paerl

    @classmethod
    def get_few_shot_class(cls) -> type[Method] | None:
        from sfodkit.methods.auto.labelled import LabelledAuto  # it subclasses `Auto`

        return LabelledAuto if cls is Auto else None  # it would drop the overrides of a subclass

    def start(self) -> Adapter:
        self.split = self.task.split_images(self.config)
        self.profile = self.build_profile()
        self.schedule = self.build_schedule()
        self.selector = ModelSelector(self.profile, self.soft_labeller, self.config)
        self.steps, self.augmentation = self.schedule.rounds.ends[-1], self.schedule.augmentation
        if self.profile.uses_adabn:
            self.bn = "adapt"
        return super().start()

    def build_profile(self) -> TargetProfile:
        """Profile the target. Raise `NothingToLearn` if model selection is enabled but would be impossible."""
        split, config = self.split, self.config
        if self.settings.select and split.cluster_count < config.min_scenes:
            raise TooFewImages(
                f"The {len(split.images)} distinct image(s) show only {split.cluster_count} scene(s), and it takes "
                f"{config.min_scenes} scenes to tell a better model from an overfit one"
            )
        profile = profile_target(self.soft_labeller, split, config)
        if self.settings.select and profile.expected_object_count < config.min_evidence:
            holdout_count = len(profile.holdout_predictions)
            raise NothingToLearn(f"The {holdout_count} held-out images contain too few objects for model selection")
        if self.settings.select and not contains_objects(profile, config):
            raise NothingToLearn(
                "The few detections have low confidence and differ between TTA views, as on images without objects"
            )
        return self._profile_with_adabn(profile) or profile

    def build_schedule(self) -> Schedule:
        """Return the schedule for `self.profile`."""
        image_count, world_size = len(self.task.images), distributed.get_world_size()
        return build_schedule(self.profile, self.config, self.settings, self.source.facts, image_count, world_size)

    def train_config(self) -> TrainConfig:
        return limit_step_sizes(
            super().train_config(),
            self.source,
            self.split.training_images,
            self.task.labeller.store,
            self.config.damping_softness,
            self.rate * self.source.facts.learning_rate,
            self.schedule.max_logit_change,
        )

    def loss_terms(self) -> dict[str, LossTerm]:
        config, schedule, source = self.config, self.schedule, self.source.for_inference(keep_all_heads=True)
        max_background_score = self.source.facts.head_scale.from_common(config.min_score)
        frozen_classes = schedule.frozen_classes.to(source.device)
        terms: dict[str, LossTerm] = {
            "target": TargetLoss(
                source, schedule.distillation_weight, max_background_score, self.uses_soft_targets, frozen_classes
            )
        }
        if schedule.replay_weight:
            images = get_replay_images(self.source, schedule.replay_image_count, config, self.settings.precision)
            terms["replay"] = ReplayLoss(source, images, config.replay_batch, schedule.replay_weight)
        return terms | super().loss_terms()

    def next_stage(self, progress: Progress) -> Stage | None:
        round_index, rollback, divergence = len(self.records), None, None
        if not round_index:
            self._label_round(build_members(self.profile.teacher, self.profile.views.labelling_views))
        elif self.settings.select and (divergence := self.check_teacher(progress)):
            if self._has_rolled_back:
                log.warning(f"Stopped at step {progress.step}: the teacher diverged after a rollback ({divergence})")
                return None
            log.warning(f"Rolled back at step {progress.step}, and halved the learning rate: {divergence}")
            rollback = self.checkpoints[max(self.checkpoints)] if self.checkpoints else self.source.state_dict()
        else:
            self._label_round(self.build_round_members(progress.teacher, round_index))
        boxes = SoftBoxes.join(get_boxes(self.pseudo_labels))
        counts = boxes.labels[boxes.scores >= HARD_LABEL_THRESHOLD].bincount(minlength=len(self.source.names))
        record = {"boxes_per_image": dict(zip(self.source.names, (counts / len(self.pseudo_labels)).tolist()))}
        self.records.append(record | ({"rolled_back": divergence} if divergence else {}))
        self.stage_end = self.schedule.rounds.ends[round_index]
        return Stage(self.stage_end, rollback=rollback)

    def check_teacher(self, progress: Progress) -> str | None:
        """Return why the teacher counts as diverged. If it is stable, checkpoint it and return None."""
        divergence = self.selector.diagnose_collapse(self.selector.assess_model("teacher", progress.teacher))
        if not divergence:
            weights = {name: tensor.to("cpu", copy=True) for name, tensor in progress.teacher.state_dict().items()}
            self.checkpoints = {progress.step: weights}
        return divergence

    def build_round_members(self, teacher: Adapter, round_index: int) -> list[Member]:
        """Return `teacher` in all views and the first teacher in one, which limits confirmation bias."""
        views, first_teacher = self.profile.views.labelling_views, self.profile.teacher.with_classes(self.task.labels)
        return build_members(teacher, views) + build_members(first_teacher, [views[(round_index - 1) % len(views)]])

    def compute_targets(self, detections: Sequence[SoftBoxes]) -> list[SoftBoxes]:
        """Convert a round's `detections` to soft targets. The first call fits the calibration."""
        if self.calibration is None:
            self.calibration = Calibration.fit(detections, self.config, self.min_score, self.profile.score_power)
        if not (len(self.calibration.by_rank) or self.task.labelled):
            raise NothingToLearn("The detector finds no objects in the target images to learn from")
        return self.calibration.apply(detections, self.config)

    def examples(self) -> Sequence[Example]:
        return self.build_examples(self.pseudo_labels)

    def build_examples(self, items: Sequence[ImageDetections]) -> list[Example]:
        """Convert `items` to examples with priors, and with hard labels or soft targets on the head's scale."""
        scale, image_boxes = self.source.facts.head_scale, get_boxes(items)
        hard_labels = [to_hard_labels(boxes[boxes.scores >= HARD_LABEL_THRESHOLD]) for boxes in image_boxes]
        soft_labels = (
            SoftBoxes.from_class_scores(boxes.xyxy, scale.from_common(boxes.class_scores)) for boxes in image_boxes
        )
        masks = self.priors(items, hard_labels) if self.priors else [None] * len(items)
        targets = soft_labels if self.uses_soft_targets else hard_labels
        return [Example(item.image, boxes, mask) for item, boxes, mask in zip(items, targets, masks)]

    def get_training_images(self) -> Sequence[ImageRef]:
        return self.split.training_images

    def candidates(self, trained: Adapter) -> dict[str, Adapter]:
        """Return `trained`, its weight averages with the source and, after a rollback, the last stable teacher."""
        weights = {f"step-{step}": state for step, state in self.checkpoints.items() if self._has_rolled_back}
        for source_weight in self.schedule.source_weights:
            weights[f"average-{100 * source_weight:g}"] = interpolate_weights(trained, self.source, source_weight)
        candidates = {name: trained.copy() for name in weights}
        for name, adapter in candidates.items():
            adapter.load_state_dict(weights[name])
        return candidates | {f"step-{self.stage_end}": trained}

    def get_selector(self) -> ModelSelector:
        return self.selector

    def details(self) -> Mapping[str, Any]:
        split = self.split
        counts = {"scenes": split.cluster_count, "training": len(split.training_images)}
        counts["held_out"] = len(split.holdout_images)
        return {"rounds": self.records, "distinct_images": counts, "bn": self.bn}

    def state_dict(self) -> State:
        return {
            "pool": pack_detections(self.pseudo_labels, self.split.training_images),
            "calibration": self.calibration and vars(self.calibration),
            "records": self.records,
            "checkpoints": self.checkpoints,
            "step": self.stage_end,
        }

    def load_state_dict(self, state: State) -> None:
        self.pseudo_labels = unpack_detections(state["pool"], self.split.training_images, SoftBoxes)
        self.calibration = state["calibration"] and Calibration(**state["calibration"])
        self.records, self.checkpoints, self.stage_end = state["records"], state["checkpoints"], state["step"]

    @property
    def min_score(self) -> float:
        return self.soft_labeller.min_score if self.schedule.min_score is None else self.schedule.min_score

    @property
    def _has_rolled_back(self) -> bool:
        return any("rolled_back" in record for record in self.records)

    def _profile_with_adabn(self, profile: TargetProfile) -> TargetProfile | None:
        """Return the profile of an AdaBN teacher if it is clearly better than an under-confident `profile`.

        AdaBN can help a detector of few classes. In one of many classes it causes false positives so confident that
        this comparison would favour it.
        """
        is_eligible = profile.is_underconfident and profile.has_few_classes and self.settings.bn is None
        if not (is_eligible and get_batch_norm_layers(self.source)):
            return None
        teacher = self.task.apply_adabn(self.task.original)
        views = self.soft_labeller.search_views(teacher, self.split.training_images)
        if not views.best_quality > self.config.adabn_margin * profile.views.best_quality:
            return None
        adabn_profile = profile_target(self.soft_labeller, self.split, self.config, teacher, views)
        return adabn_profile if adabn_profile.source_agreement >= self.config.adabn_agreement else None

    def _label_round(self, members: Sequence[Member]) -> None:
        """Label the next pool with `members`, or all training images if none of the pool is readable."""
        images, pool_size = self.split.training_images, self.schedule.rounds.pool_size
        pool = slice_cyclically(images, len(self.records) * pool_size, pool_size)
        items = self.soft_labeller.label_images(members, pool, self.min_score)
        if items := items or self.soft_labeller.label_images(members, images, self.min_score):
            targets = self.compute_targets(get_boxes(items))
            self.pseudo_labels = [replace(item, boxes=boxes) for item, boxes in zip(items, targets)]
        elif not self.pseudo_labels:
            raise SfodkitError(f"none of the {len(images)} training images could be read")
