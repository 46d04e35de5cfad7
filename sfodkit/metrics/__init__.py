"""Average precision, computed one way for every detector."""

from sfodkit.metrics.scores import Scores

__all__ = ["Scores"]
