"""The input size at which a model is scored. It changes AP by itself, so compared models must share one."""

from collections.abc import Iterable, Sequence
from statistics import median_low

from sfodkit.adapter import Adapter
from sfodkit.data import Sample


def get_input_size(adapter: Adapter, samples: Iterable[Sample]) -> int:
    """Return the longer side of the resized images: `imgsz`, or its median for a rule such as shorter-side scaling."""
    rule = adapter.facts.input
    imgsz = max(rule.bounds)
    if rule.resizes and rule == rule.with_imgsz(imgsz):
        return imgsz
    return median_low([max(rule.fit(sample.size)) for sample in samples if all(sample.size)] or [imgsz])


def align_input_sizes(adapters: Sequence[Adapter], samples: Sequence[Sample]) -> int:
    """Give all `adapters` the input size of the first, in place, and return it.

    The size is rounded up where a family accepts only multiples of its stride. Equal sizes are left unchanged.
    """
    imgsz, *other_sizes = (get_input_size(adapter, samples) for adapter in adapters)
    if any(size != imgsz for size in other_sizes):
        imgsz = max(max(adapter.facts.input.with_imgsz(imgsz).bounds) for adapter in adapters)
        for adapter in adapters:
            adapter.configure(imgsz=imgsz)
    return imgsz
