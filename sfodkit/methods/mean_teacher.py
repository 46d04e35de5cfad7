"""The mean teacher, and FOCUS-SFOD as an extension of it."""

from sfodkit.labelling import View
from sfodkit.methods.self_training import SelfTraining
from sfodkit.registry import register_method


@register_method("mean-teacher")
class MeanTeacher(SelfTraining):
    """The student's exponential moving average (EMA) labels every round, in three TTA views."""

    views = (View(), View(1.4, mirrored=True), View(0.7, mirrored=True))
    steady_counts = True


@register_method("focus")
class Focus(MeanTeacher):
    """The mean teacher with CLEAN and PAERL."""

    clean = True
    paerl = True
