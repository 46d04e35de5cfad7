"""The training loop. Supervised training and self-training differ only in their `LabelSource`."""

import math
import warnings
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, closing, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial, reduce
from itertools import islice
from operator import or_
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim.lr_scheduler import LambdaLR

from sfodkit.adapter import Adapter
from sfodkit.config import TrainerSettings
from sfodkit.data.cache import ImageCache
from sfodkit.data.transforms.mosaics import Augmentation, Example, Mosaics, TrainingBatch
from sfodkit.data.transforms.whole_images import WholeImages
from sfodkit.detector import hooks
from sfodkit.engine.batches import iterate_batches
from sfodkit.engine.batchnorm import get_batch_norm_layers, get_running_statistics
from sfodkit.engine.callbacks import Callback, Progress, Request
from sfodkit.engine.ema import ModelEma
from sfodkit.engine.objective import LossTerm, Objective
from sfodkit.engine.optimiser import Preconditioner, Sgd, build_adamw, compute_lr_factor
from sfodkit.engine.stages import LabelSource, Stage, State
from sfodkit.errors import SfodkitError
from sfodkit.runtime import distributed
from sfodkit.runtime.logging import log
from sfodkit.runtime.precision import resolve_dtype
from sfodkit.runtime.transfers import upload_constant

MAX_GRADIENT_NORM = 10.0
MAX_SKIPPED_STEPS = 10  # consecutive
INITIAL_LOSS_SCALE = 1024.0  # for fp16; low enough that the scaler converges within MAX_SKIPPED_STEPS
MIN_BN_BATCH_SIZE = 4
MIN_BN_MOMENTUM = 0.03  # with a lower one, as in EfficientDet, statistics lag the weights in a short run
MAX_COMPILED_SHAPES = 64
NO_REQUEST = Request(0)


@dataclass(frozen=True)
class TrainConfig:
    """The hyperparameters of a `Trainer`.

    Attributes:
        steps: The number of optimiser steps.
        rate: The peak learning rate.
        ema: The time constant of the teacher's EMA, as a fraction of `steps`.
        terms: Loss terms in addition to the detector's native ones, by name.
        augmentation: The augmentation of training crops.
        update_bn_statistics: Whether training batches update the batch-norm running statistics.
        lr_scales: The learning rate scale of the student's parameters, by name; 1 by default.
        preconditioners: The preconditioners of the student's convolution weights, by parameter name.
        sgd: The optimiser and schedule that replace AdamW's.
        ema_period: The number of steps between EMA updates. The last step always updates.
        relabel: Maps a batch on the device and the teacher to the batch to train on.
    """

    steps: int
    rate: float
    ema: float
    terms: Mapping[str, LossTerm] = field(default_factory=dict)
    augmentation: Augmentation = field(default_factory=Augmentation)
    update_bn_statistics: bool = True
    lr_scales: Mapping[str, float] = field(default_factory=dict)
    preconditioners: Mapping[str, Preconditioner] = field(default_factory=dict)
    sgd: Sgd | None = None
    ema_period: int = 1
    relabel: Callable[[TrainingBatch, Adapter], TrainingBatch] = lambda batch, _teacher: batch


class Trainer:
    """Trains `student` in place. The result is `teacher`, its exponential moving average.

    Each step is seeded from `settings.seed` and its index, so a checkpoint needs no random generator state.
    """

    def __init__(
        self, student: Adapter, labels: LabelSource, store: ImageCache, config: TrainConfig, settings: TrainerSettings
    ) -> None:
        self.student, self.labels, self.store, self.config, self.settings = student, labels, store, config, settings
        self.ema = ModelEma(student, config.ema * config.steps / config.ema_period)
        self.teacher = self.ema.adapter
        self.objective = Objective(student, self.teacher, config.terms, settings.precision).to(student.device)
        self.parameters = [parameter for parameter in self.objective.parameters() if parameter.requires_grad]
        named_parameters = dict(student.named_parameters())
        lr_scales = {named_parameters[name]: scale for name, scale in config.lr_scales.items()}
        preconditioners = {
            named_parameters[name]: preconditioner.to(student.device)
            for name, preconditioner in config.preconditioners.items()
        }
        build = (
            config.sgd.build_optimiser
            if config.sgd
            else partial(build_adamw, lr_scales=lr_scales, preconditioners=preconditioners)
        )
        self.optimiser: torch.optim.Optimizer = build(self.parameters, config.rate)
        is_fp16 = resolve_dtype(student.device, settings.precision) == torch.float16
        self.scaler = torch.amp.GradScaler(student.device.type, INITIAL_LOSS_SCALE, enabled=is_fp16)
        self.step = self.stage_end = self.skipped_steps = 0
        self.history: list[dict[str, float]] = []
        self._reset_scheduler(config.rate)
        self._bn_statistics = get_running_statistics(student) if config.update_bn_statistics else []
        self._module: nn.Module = self.objective
        self._compiled_forwards = (
            hooks.compile_block_forwards(student.model, student.facts.layers.last) if settings.compile else {}
        )

    def fit(self, callbacks: Sequence[Callback] = ()) -> Adapter:
        """Train until the last step or until the label source returns no stage, and return the teacher."""
        self.prepare()
        gpus = [self.student.device] if self.student.device.type == "cuda" else []
        with torch.random.fork_rng(gpus), ExitStack() as exit_stack:
            for callback in callbacks:
                callback.on_train_start(self.get_progress())
                exit_stack.callback(self._dispatch_event, [callback], "on_train_end")
            while self.step < self.config.steps:
                if self.step < self.stage_end:
                    self._run_stage(callbacks)
                elif stage := self.labels.next_stage(self.get_progress()):
                    self._start_stage(stage)
                else:
                    break
        return self.teacher

    def get_progress(self, requests: Request = NO_REQUEST) -> Progress:
        steps = self.config.steps
        return Progress(self.step, steps, self.student, self.teacher, self.history, self.state_dict, requests)

    def prepare(self) -> None:
        """Set the training mode of the modules, and wrap the objective in DDP if there are several processes."""
        self.objective.train()
        for layer in get_batch_norm_layers(self.student):
            layer.train(self.config.update_bn_statistics)
            layer.momentum = max(layer.momentum or 0, MIN_BN_MOMENTUM)
        if self._bn_statistics and self.settings.batch < MIN_BN_BATCH_SIZE:
            log.warning(
                f"Batch-norm statistics from {self.settings.batch} image(s) per batch are noisy; increase --batch"
            )
        if distributed.get_world_size() > 1:
            self._module = DistributedDataParallel(self.objective, find_unused_parameters=True)

    def iterate_batches(self, examples: Sequence[Example], until: int) -> Generator[TrainingBatch]:
        augmentation = replace(
            self.config.augmentation, pipeline=self.settings.augment or self.config.augmentation.pipeline
        )
        arguments = examples, self.store, augmentation
        builder = (
            WholeImages(*arguments) if augmentation.whole else Mosaics.from_examples(*arguments, self.settings.crop)
        )
        return iterate_batches(builder, range(self.step, until), self.settings, self.student.device)

    def run_step(self, step_batches: Iterable[TrainingBatch], request: Request = NO_REQUEST) -> Request:
        """Run one optimiser step. Return the union of all processes' `request`, which is reduced with the losses."""
        _seed_torch(self.student.device, self.settings.seed, self.step, distributed.get_rank())
        with hooks.replace_forwards(self._compiled_forwards), self._raise_recompile_limit():
            names, losses = self._backward(step_batches)
        self.scaler.unscale_(self.optimiser)
        gradient_norm = nn.utils.clip_grad_norm_(self.parameters, math.inf if self.config.sgd else MAX_GRADIENT_NORM)
        flags = upload_constant([flag in request for flag in Request], gradient_norm)
        step_metrics = torch.cat([losses, gradient_norm[None], flags])
        distributed.all_reduce_mean(
            [step_metrics, *self._bn_statistics]
        )  # DDP broadcasts buffers only after the EMA update
        values = step_metrics.tolist()  # the loop's only host synchronisation
        self.step += 1
        if math.isfinite(sum(values)):
            self.scaler.step(self.optimiser)
            terms, lr = dict(zip(names, values)), float(max(self.scheduler.get_last_lr()))
            self.history.append({"step": self.step, "lr": lr, "loss": sum(terms.values()), **terms})
            self.skipped_steps = 0
        else:
            self._skip_step()
        if self._should_update_ema():
            self.ema.update()
        self.scaler.update()
        self.optimiser.zero_grad()
        with warnings.catch_warnings(action="ignore"):  # LambdaLR warns if the first optimiser step was skipped
            self.scheduler.step()
        return reduce(or_, (flag for flag, value in zip(Request, values[len(names) + 1 :]) if value), NO_REQUEST)

    def state_dict(self) -> State:
        return {
            "objective": self.objective.state_dict(),
            "teacher": self.teacher.state_dict(),
            "optimiser": self.optimiser.state_dict(),
            "scaler": self.scaler.state_dict(),
            "labels": self.labels.state_dict(),
            "step": self.step,
            "stage_end": self.stage_end,
            "rate": self.peak_lr,
            "bad_steps": self.skipped_steps,
            "history": self.history,
        }

    def load_state_dict(self, state: State) -> None:
        """Restore a saved `state`. If it contains only weights, training starts from them at step 0."""
        self.objective.load_state_dict(state["objective"])
        self.teacher.load_state_dict(state["teacher"])
        if "step" not in state:
            return
        self.optimiser.load_state_dict(state["optimiser"])
        for parameter, moments in self.optimiser.state.items():  # fused AdamW requires the parameter's memory layout
            moments |= {
                name: torch.empty_like(parameter).copy_(moment) for name, moment in moments.items() if name != "step"
            }
        if state["scaler"]:  # empty unless the precision is fp16
            self.scaler.load_state_dict(state["scaler"])
        self.labels.load_state_dict(state["labels"])
        self.step = state["step"]
        # A label source that saves no examples starts a new stage.
        self.stage_end = state["stage_end"] if self.labels.examples() else self.step
        self.skipped_steps, self.history = state["bad_steps"], state["history"]
        self._reset_scheduler(state["rate"])

    def _should_update_ema(self) -> bool:
        """Return whether to update the EMA. With an `ema_period` of 1, skipped steps do not update it."""
        if (period := self.config.ema_period) == 1:
            return not self.skipped_steps
        return self.step % period == 0 or self.step == self.config.steps

    def _start_stage(self, stage: Stage) -> None:
        self.stage_end = min(stage.until, self.config.steps)
        if stage.student:
            self.student.load_state_dict(stage.student)
        if stage.rollback:
            self.student.load_state_dict(stage.rollback)
            self.teacher.load_state_dict(stage.rollback)
            self.optimiser.state.clear()
            self._reset_scheduler(self.peak_lr / 2)

    def _run_stage(self, callbacks: Sequence[Callback]) -> None:
        with closing(self.iterate_batches(self.labels.examples(), self.stage_end)) as stream:
            self._dispatch_event(callbacks, "on_stage_start")
            while self.step < self.stage_end:
                request = reduce(or_, (callback.request() for callback in callbacks), NO_REQUEST)
                requests = self.run_step(islice(stream, self.settings.accumulate), request)
                self._dispatch_event(callbacks, "on_step_end", requests)
        self._dispatch_event(callbacks, "on_stage_end")

    def _dispatch_event(self, callbacks: Sequence[Callback], event: str, requests: Request = NO_REQUEST) -> None:
        progress = self.get_progress(requests)
        for callback in callbacks:
            getattr(callback, event)(progress)

    def _reset_scheduler(self, peak_lr: float) -> None:
        """Rebuild the scheduler with `peak_lr`, starting at the current step."""
        for group in self.optimiser.param_groups:
            group["initial_lr"] = peak_lr * group.get("share", 1)
        self.peak_lr, lr_factor = peak_lr, self.config.sgd.compute_lr_factor if self.config.sgd else compute_lr_factor
        self.scheduler = LambdaLR(self.optimiser, lambda step: lr_factor(step, self.config.steps), self.step - 1)

    def _backward(self, step_batches: Iterable[TrainingBatch]) -> tuple[list[str], Tensor]:
        """Accumulate the gradients of `step_batches`. Return the loss names and their means over the batches."""
        batch_losses = []
        for batch_count, batch in enumerate(step_batches, 1):
            skip_sync = isinstance(self._module, DistributedDataParallel) and batch_count < self.settings.accumulate
            with self._module.no_sync() if skip_sync else nullcontext():  # type: ignore[operator]
                terms = self._module(self.config.relabel(batch.to(self.student.device), self.teacher))
                scaled_losses = torch.stack(list(terms.values())) / self.settings.accumulate
                self.scaler.scale(scaled_losses.sum()).backward()
            batch_losses.append(scaled_losses.detach())
        return list(terms), torch.stack(batch_losses).sum(0)

    def _raise_recompile_limit(self) -> AbstractContextManager[Any]:
        """Return a context with a higher recompile limit: blocks of one class share torch's default of 8 shapes."""
        return (
            torch._dynamo.config.patch(recompile_limit=MAX_COMPILED_SHAPES)
            if self._compiled_forwards
            else nullcontext()
        )

    def _skip_step(self) -> None:
        """Count a non-finite step, and restore the student's buffers, which its forward pass may have corrupted."""
        self.skipped_steps += 1
        if self.skipped_steps >= min(MAX_SKIPPED_STEPS, self.config.steps):
            raise SfodkitError(f"the loss is not finite at step {self.step}; lower --lr, or try --precision fp32")
        for buffer, teacher_buffer in zip(self.student.buffers(), self.teacher.buffers()):
            buffer.copy_(teacher_buffer)


def _seed_torch(device: torch.device, *entropy: int) -> None:
    """Seed the CPU generator and that of `device` from `entropy`. `Trainer.fit` restores their states."""
    seed = int(np.random.SeedSequence(entropy).generate_state(1)[0])
    torch.default_generator.manual_seed(seed)
    if device.type != "cpu":
        torch.get_device_module(device).manual_seed(seed)
