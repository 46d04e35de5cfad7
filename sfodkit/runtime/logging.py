"""The logger and progress bars. Both write to stderr, so that stdout contains only results."""

import logging
import sys
from collections.abc import Iterable

from tqdm import tqdm


class _TqdmHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        tqdm.write(self.format(record), file=sys.stderr)


log = logging.getLogger("sfodkit")
log.addHandler(_TqdmHandler())
log.propagate = False
if log.level == logging.NOTSET:
    log.setLevel(logging.INFO)


def track_progress[Item](
    items: Iterable[Item], description: str, total: int | None = None, unit: str = "image"
) -> "tqdm[Item]":
    """Wrap `items` in a progress bar, which is disabled if the "sfodkit" logger's level is above INFO."""
    return tqdm(
        items,
        description,
        total,
        leave=False,
        unit=unit,
        smoothing=0,  # steps alternate with labelling, so the ETA uses the overall mean rate
        mininterval=0.2 if sys.stderr.isatty() else 20,
        delay=0.5 if sys.stderr.isatty() else 20,
        disable=not log.isEnabledFor(logging.INFO),
    )
