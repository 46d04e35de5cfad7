"""Fine-tuning on a dataset that has objects of only some of the model's classes."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch

from sfodkit.adapter import Adapter
from sfodkit.data import ImageRef
from sfodkit.data.cache import ImageCache
from sfodkit.data.transforms.mosaics import Example
from sfodkit.engine.ema import interpolate_weights
from sfodkit.engine.trainer import TrainConfig
from sfodkit.errors import SfodkitError, format_names
from sfodkit.methods.auto.config import AutoConfig
from sfodkit.methods.step_sizes import limit_step_sizes
from sfodkit.runtime.logging import log

MAX_SOURCE_WEIGHT = 0.5
SMALL_DATASET_SIZE = 100  # images; above it, regularisation weakens with the square root of the size


def prune_unlabelled_classes(student: Adapter, examples: list[Example]) -> tuple[Adapter, list[Example]]:
    """Remove the classes without objects in `examples`: training would teach the model never to detect them."""
    labels = torch.cat([example.boxes.labels for example in examples]).unique()
    pruned_names = [name for label, name in enumerate(student.names) if label not in labels]
    if not pruned_names:
        return student, examples
    message = (
        f"{len(pruned_names)} of the model's classes have no objects to train on ({format_names(pruned_names, 4)})"
    )
    if type(student).prune_head is Adapter.prune_head:
        raise SfodkitError(f"{message}, and its adapter has no `prune_head` to remove them; use `adapt --labelled`")
    log.warning(f"{message}, so they are removed from the result; `sfodkit adapt --labelled` keeps them")
    renumbered_examples = [
        replace(example, boxes=replace(example.boxes, labels=torch.searchsorted(labels, example.boxes.labels)))
        for example in examples
    ]
    return student.with_classes(labels.tolist()), renumbered_examples


@dataclass(frozen=True)
class SourceRegulariser:
    """Keeps a model close to `source`. Without it, a narrow dataset destroys even the classes that it labels."""

    source: Adapter
    images: Sequence[ImageRef]

    def constrain_training(self, config: TrainConfig, store: ImageCache) -> TrainConfig:
        """Return `config` with frozen batch-norm statistics and the default method's per-layer step sizes."""
        constants, lr = AutoConfig(), self.source.facts.learning_rate
        max_logit_change = constants.max_logit_change / self._strength
        config = limit_step_sizes(
            config, self.source, self.images, store, constants.damping_softness, lr, max_logit_change
        )
        return replace(config, update_bn_statistics=False)

    def average_with_source(self, trained: Adapter) -> None:
        """Interpolate the weights of `trained` towards those of `source`, in place."""
        trained.load_state_dict(interpolate_weights(trained, self.source, MAX_SOURCE_WEIGHT * self._strength))

    @property
    def _strength(self) -> float:
        return min(SMALL_DATASET_SIZE / len(self.images), 1) ** 0.5
