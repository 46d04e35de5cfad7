"""Adaptation methods. Importing this package registers the built-in ones."""

from sfodkit.engine.callbacks import Progress
from sfodkit.engine.objective import LossInputs
from sfodkit.engine.stages import Stage
from sfodkit.methods import adabn, irg, mean_teacher, pets, sf_yolo, simple_sfod  # noqa: F401
from sfodkit.methods.auto import method  # noqa: F401
from sfodkit.methods.base import Method, Task
from sfodkit.methods.self_training import SelfTraining

__all__ = ["LossInputs", "Method", "Progress", "SelfTraining", "Stage", "Task"]
