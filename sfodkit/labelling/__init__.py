"""Pseudo-labelling with test-time augmentation (TTA). It is independent of the trainer."""

from sfodkit.labelling.ensemble import Ensemble, Member, View
from sfodkit.labelling.labeller import ImageDetections, Labeller

__all__ = ["Ensemble", "ImageDetections", "Labeller", "Member", "View"]
