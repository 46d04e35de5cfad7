"""Utilities for the families that use a timm backbone."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from sfodkit.adapter import Layers
from sfodkit.errors import SfodkitError


@contextmanager
def report_download_errors(name: str) -> Iterator[None]:
    """Convert a failed download of the timm model `name` into a `SfodkitError`."""
    logger = logging.getLogger("timm.models._builder")  # it would warn that the classifier's weights go unused
    logger.addFilter(_filter_unused_weights_warning)
    try:
        yield
    except Exception as error:
        if not any(
            base_class.__module__.startswith(("huggingface_hub", "httpx", "requests"))
            for base_class in type(error).__mro__
        ):
            raise
        raise SfodkitError(
            f"could not get the ImageNet weights timm/{name} from huggingface.co ({type(error).__name__}); "
            "--no-pretrained trains from scratch"
        ) from error
    finally:
        logger.removeFilter(_filter_unused_weights_warning)


def _filter_unused_weights_warning(record: logging.LogRecord) -> bool:
    return not record.getMessage().startswith("Unexpected keys")


def create_timm_model(name: str, pretrained: bool = True, **options: Any) -> Any:
    import timm

    with report_download_errors(name):
        return timm.create_model(name, pretrained=pretrained, **options)


def get_efficientnet_layers(prefix: str, body: Any) -> Layers:
    """Return the layers of the EfficientNet `body`: the context-bias paper's blocks 0, 1, 3 and 5, over all stages."""
    stages = tuple(f"{prefix}.blocks.{stage}.0" for stage in range(4))
    return Layers(stages[0], stages, f"{prefix}.blocks.{len(body.blocks) - 1}")
