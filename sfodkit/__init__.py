"""Adapt an object detector to new images without labels or source data."""

import importlib
import typing

from sfodkit.runtime.installation import explain_opencv_import_error

if typing.TYPE_CHECKING:
    from sfodkit.adapter import Adapter as Adapter
    from sfodkit.api.adapt import adapt as adapt
    from sfodkit.api.evaluate import evaluate as evaluate
    from sfodkit.api.label import Labels as Labels
    from sfodkit.api.label import label as label
    from sfodkit.api.predict import Predictions as Predictions
    from sfodkit.api.predict import predict as predict
    from sfodkit.api.priors import write_priors as write_priors
    from sfodkit.api.probe import ProbeResult as ProbeResult
    from sfodkit.api.probe import probe as probe
    from sfodkit.api.results import Result as Result
    from sfodkit.api.train import train as train
    from sfodkit.data import open_dataset as open_dataset
    from sfodkit.engine.callbacks import Callback as Callback
    from sfodkit.engine.callbacks import Progress as Progress
    from sfodkit.errors import CollapseError as CollapseError
    from sfodkit.errors import SfodkitError as SfodkitError
    from sfodkit.metrics import Scores as Scores
    from sfodkit.registry import register_adapter as register_adapter
    from sfodkit.registry import register_loss as register_loss
    from sfodkit.registry import register_method as register_method

__version__ = "0.4.0"

# Imported lazily, so that `import sfodkit` and `sfodkit --help` do not import torch.
_MODULES = {
    "adapt": "api.adapt",
    "train": "api.train",
    "label": "api.label",
    "evaluate": "api.evaluate",
    "predict": "api.predict",
    "probe": "api.probe",
    "write_priors": "api.priors",
    "open_dataset": "data",
    "Adapter": "adapter",
    "Result": "api.results",
    "Scores": "metrics",
    "Predictions": "api.predict",
    "Labels": "api.label",
    "ProbeResult": "api.probe",
    "Callback": "engine.callbacks",
    "Progress": "engine.callbacks",
    "register_method": "registry",
    "register_loss": "registry",
    "register_adapter": "registry",
    "SfodkitError": "errors",
    "CollapseError": "errors",
}
__all__ = list(_MODULES)


def __getattr__(name: str) -> typing.Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'sfodkit' has no attribute {name!r}")
    with explain_opencv_import_error():
        return getattr(importlib.import_module(f"sfodkit.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return [*_MODULES, "__version__"]
