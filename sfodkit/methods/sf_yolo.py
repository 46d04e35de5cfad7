"""SF-YOLO, without its style network."""

from sfodkit.data.transforms.mosaics import Augmentation
from sfodkit.engine.callbacks import Progress
from sfodkit.engine.ema import interpolate_weights
from sfodkit.engine.stages import State
from sfodkit.methods.self_training import SelfTraining
from sfodkit.registry import register_method

TEACHER_WEIGHT = 0.5


@register_method("sf-yolo")
class SfYolo(SelfTraining):
    """Before each round, the student's weights are interpolated towards the teacher's."""

    softmax_threshold = 0.8
    ema = 0.35
    bn = "live"
    augmentation = Augmentation((2, 2))

    def student_weights(self, round_index: int, progress: Progress) -> State:
        return interpolate_weights(progress.student, progress.teacher, TEACHER_WEIGHT)
