"""The three variants of Simple-SFOD."""

from typing import ClassVar

from sfodkit.data.transforms.mosaics import Augmentation
from sfodkit.engine.callbacks import Progress
from sfodkit.engine.optimiser import Sgd
from sfodkit.labelling.ensemble import Predictor
from sfodkit.methods.published import SHORT_SIDE, PublishedMethod, register_published_method
from sfodkit.methods.self_training import SelfTraining
from sfodkit.registry import register_method


@register_method("simple-sfod")
class SimpleSfod(SelfTraining):
    """A mean teacher with a slow EMA, after AdaBN."""

    softmax_threshold = 0.8
    ema = 0.6
    augmentation = Augmentation((1, 1), erase=True)


@register_method("simple-sfod-fixed")
class SimpleSfodFixed(SimpleSfod):
    """The AdaBN model labels every round, so the pseudo-labels cannot collapse with the student."""

    ema = 0.03

    def predictor(self, progress: Progress) -> Predictor:
        return self.first_predictor


@register_method("simple-sfod-mosaic")
class SimpleSfodMosaic(SimpleSfodFixed):
    augmentation = Augmentation((2, 2), erase=True)


@register_published_method("simple-sfod")
class PublishedSimpleSfod(PublishedMethod):
    """The variant that its paper calls SF-UT."""

    published_settings: ClassVar = {"short_side": SHORT_SIDE, "batch": 4, "lr": 0.0025, "steps": 4000}
    softmax_threshold = 0.8
    decay = 0.9996

    def build_sgd_config(self) -> Sgd:
        return Sgd(warmup_steps=1000)
