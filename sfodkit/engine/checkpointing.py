"""Periodic checkpoints, from which an interrupted or killed run resumes."""

import signal
import threading
import time
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from sfodkit.data.cache import ImageCache
from sfodkit.engine.callbacks import Callback, Progress, Request
from sfodkit.engine.stages import State
from sfodkit.runs.state import write_state
from sfodkit.runtime import distributed
from sfodkit.runtime.logging import log

SAVE_INTERVAL_SECONDS = 120


class Checkpointer(Callback):
    """Saves the trainer's state between steps. Every process has an instance; only the main process writes.

    During a stage, the first SIGINT or SIGTERM is deferred until the current step is saved. A second is not deferred.
    """

    def __init__(self, path: Path, store: ImageCache, saved_state: Mapping[str, Any]) -> None:
        self.path, self.store = path, store
        store.outcomes |= saved_state.get("images", {})
        self._saved_at = time.monotonic()
        self._started_at = self._saved_at - saved_state.get("seconds", 0)
        self._pending_signal: int | None = None
        self._signal_handlers = ExitStack()

    @property
    def elapsed_seconds(self) -> float:
        """The elapsed time of the run, including the time before it was resumed."""
        return time.monotonic() - self._started_at

    def tried(self) -> dict[str, str | None]:
        """Return the error message, or None, of each image that any process has attempted to read."""
        return {
            image: error
            for errors in distributed.run_and_gather(self.store.get_errors)
            for image, error in errors.items()
        }

    def write(self, state: State) -> None:
        write_state(self.path, {"images": self.tried(), "seconds": self.elapsed_seconds, **state})
        self._saved_at = time.monotonic()

    def on_stage_start(self, progress: Progress) -> None:
        if threading.current_thread() is threading.main_thread():
            for signal_number in (signal.SIGINT, signal.SIGTERM):
                if signal.getsignal(signal_number) not in (signal.SIG_IGN, None):
                    self._signal_handlers.callback(
                        signal.signal, signal_number, signal.signal(signal_number, self._defer_signal)
                    )

    def request(self) -> Request:
        request = Request.SAVE if time.monotonic() - self._saved_at > SAVE_INTERVAL_SECONDS else Request(0)
        return request if self._pending_signal is None else request | Request.STOP

    def on_step_end(self, progress: Progress) -> None:
        should_stop = Request.STOP in progress.requests or (
            distributed.get_world_size() == 1 and self._pending_signal is not None
        )
        if should_stop or Request.SAVE in progress.requests:
            self.write({"trainer": progress.state_dict()})
        if should_stop:
            log.warning(f"Interrupted; the state is saved. To continue, add --resume --out {self.path.parent}")
            self._signal_handlers.close()
            signal_number, self._pending_signal = self._pending_signal or signal.SIGTERM, None
            signal.raise_signal(signal_number)

    def on_stage_end(self, progress: Progress) -> None:
        self._signal_handlers.close()  # labelling and selection take too long to defer a signal
        self.write({"trainer": progress.state_dict()})

    def on_train_end(self, progress: Progress) -> None:
        self._signal_handlers.close()

    def _defer_signal(self, signal_number: int, _frame: Any) -> None:
        self._pending_signal = signal_number
        if distributed.get_world_size() == 1:  # with a launcher, each worker receives the terminal's signal twice
            self._signal_handlers.close()
