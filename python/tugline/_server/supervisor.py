"""Keeps a `DistModel` open, and opens it again when a rank is lost."""

import threading
import time
from abc import ABC, abstractmethod
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

from tugline._base.errors import Error, NodeError
from tugline._base.native import core
from tugline._serve.config import DistModelConfig
from tugline._serve.dist_model import DistModel
from tugline._server.log import say
from tugline._server.responses import ApiError

# The server ends after so many failures with neither progress nor a quiet time between them.
MAX_FAILURES = 5
_QUIET_S = 60.0
# A call that itself brings ranks down must fail before the server does.
_MAX_FAILURES_OF_A_CALL = 3
_POLL_S = 0.5


class Call(ABC):
    """One use of the model. After a restart it is run again, and continues where it was."""

    is_cancelled = False
    # It grows whenever the model has given the call something.
    progress = 0

    @abstractmethod
    def run(self, model: DistModel) -> None: ...

    def interrupt(self) -> None:  # noqa: B027
        """Makes `run` return soon, once `is_cancelled` is set. It may block."""


class Supervisor:
    """`open`, `watch` and `close` are for the main thread, since ranks die with their starter."""

    def __init__(self) -> None:
        self.restarts = 0
        self._changed = threading.Condition()
        self._model: DistModel | None = None
        self._loss: NodeError | None = None
        self._failures = 0
        self._is_closed = False

    @property
    def is_ready(self) -> bool:
        return self._model is not None and self._loss is None

    def open(self, config: DistModelConfig) -> DistModel:
        self._config = config
        self._program = self._read_program()
        return self._start()

    def watch(self) -> NoReturn:
        """Raises the last failure when it gives up."""
        while True:
            began = time.monotonic()
            while self._loss is None:
                self.stats()
                with self._changed:
                    self._changed.wait_for(lambda: self._loss, _POLL_S)
            if time.monotonic() - began > _QUIET_S:
                self._failures = 0
            self._restart(self._loss)

    def close(self) -> None:
        """Fails all calls, those that wait for a restart included."""
        self._is_closed = True
        self._stop()

    def stats(self) -> dict[str, int] | None:
        """Returns None while there is no model. Asking shows an idle model's lost ranks."""
        if (model := self._model) is not None:
            try:
                return model.stats
            except Error as error:
                if not self._is_lost(model, error):
                    raise
        return None

    def run(self, call: Call) -> None:
        """Blocks until the call has ended or is cancelled, through any restarts."""
        failures = 0
        while (model := self._await_model(call)) is not None:
            progress = call.progress
            try:
                call.run(model)
                if not call.is_cancelled:
                    self._failures = 0
                return
            except Error as error:
                if not self._is_lost(model, error):
                    raise
            if call.progress > progress:
                failures = self._failures = 0
            failures += 1
            if failures == _MAX_FAILURES_OF_A_CALL:
                raise ApiError(503, f"a rank was lost {failures} times during this request")

    def _await_model(self, call: Call) -> DistModel | None:
        with self._changed:
            while not call.is_cancelled:
                if self._is_closed:
                    raise ApiError(503, "the server is stopping")
                if self.is_ready:
                    return self._model
                self._changed.wait(_POLL_S)
        return None

    def _is_lost(self, model: DistModel, error: Error) -> bool:
        """Also reports the loss. A model that has since been closed may raise any error."""
        with self._changed:
            if model is self._model and isinstance(error, NodeError):
                self._loss = self._loss or error
                self._changed.notify_all()
            return model is not self._model or self._loss is not None

    def _restart(self, failure: Error) -> None:
        self._stop()
        while True:
            self._failures += 1
            if (failures := self._failures) >= MAX_FAILURES:
                raise Error(f"giving up after {failures} failures in a row: {failure}")
            say(f"restarting the ranks: {failure}")
            time.sleep(0.25 * max(failures - 1, 0))
            if self._read_program() != self._program:
                raise Error(f"{self._config.model_dir} has changed, so no sequence can continue")
            try:
                self._start()
            except Error as error:
                failure = error
            else:
                self.restarts += 1
                say("the ranks are back")
                return

    def _start(self) -> DistModel:
        model = DistModel(self._config)
        model.init()
        with self._changed:
            self._model, self._loss = model, None
            self._changed.notify_all()
        return model

    def _stop(self) -> None:
        with self._changed:
            model, self._model = self._model, None
            self._changed.notify_all()
        if model is not None:
            with suppress(Error):
                model.close()

    def _read_program(self) -> bytes | None:
        with suppress(OSError):
            return Path(self._config.model_dir, core.EXPORT_FILE_NAME).read_bytes()
        return None
