"""AdaBN: re-estimate the batch-norm statistics on the target, without training."""

from sfodkit.engine.batchnorm import get_batch_norm_layers
from sfodkit.errors import SfodkitError
from sfodkit.methods.base import Method, Task
from sfodkit.registry import register_method


@register_method("adabn")
class AdaBN(Method):
    steps = 0

    def __init__(self, task: Task) -> None:
        super().__init__(task)
        if not get_batch_norm_layers(self.source) or self.bn not in ("adapt", "fixed"):
            raise SfodkitError(
                "adabn would change nothing: it needs unfrozen batch-norm layers, and bn set to adapt or fixed"
            )
