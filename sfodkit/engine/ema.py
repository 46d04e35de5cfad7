"""The exponential moving average (EMA) of the student, and weight interpolation."""

import torch

from sfodkit.adapter import Adapter


class ModelEma:
    """An EMA of `student` with decay `1 - 1 / time_constant`, where `time_constant` is a number of steps.

    timm's `ModelEmaV3` is not used: importing it imports all of timm's models, and it builds both state dicts on every
    update.
    """

    def __init__(self, student: Adapter, time_constant: float) -> None:
        self.adapter = student.copy().eval()
        self.update_weight = 1 / max(time_constant, 1)
        pairs = list(zip(self.adapter.state_dict().values(), student.state_dict().values()))
        self._floats = [list(group) for group in zip(*(pair for pair in pairs if pair[0].is_floating_point()))]
        self._integers = [list(group) for group in zip(*(pair for pair in pairs if not pair[0].is_floating_point()))]

    @torch.no_grad()
    def update(self) -> None:
        """Average the floating-point parameters and buffers, and copy the integer buffers."""
        torch._foreach_lerp_(self._floats[0], self._floats[1], self.update_weight)
        if self._integers:
            torch._foreach_copy_(self._integers[0], self._integers[1])


def interpolate_weights(start: Adapter, end: Adapter, weight: float) -> dict[str, torch.Tensor]:
    """Return the state dict `start + weight * (end - start)`. Integer buffers are those of `start`."""
    pairs = zip(start.state_dict().items(), end.state_dict().values())
    return {name: first.lerp(second, weight) if first.is_floating_point() else first for (name, first), second in pairs}
