"""Sends `on_pre_optimizer_step`, which falls inside a pipeline's step.

A callback that reads gradients gets it after that step, when `.grad` shows those that were applied.
Any other gets it before, and so sees the old weights and can still change the learning rate.
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from torch import nn

from tugline._base.errors import ConfigError
from tugline._capture.dependencies import DependencyTracker
from tugline._train.fingerprint import digest_of
from tugline.hf._patching import replaced

_EVENT = "on_pre_optimizer_step"
_GRADIENT_NAMES = frozenset({"grad", "clip_grad_norm_", "clip_grad_value_"})


class PreOptimizerStep:
    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._reads_gradients: dict[type, bool] = {}

    def withheld_from_the_loop(self) -> AbstractContextManager[None]:
        handler = self._trainer.callback_handler
        return replaced(handler, _EVENT, lambda args, state, control, **_: control)

    @contextmanager
    def around_a_step(self) -> Iterator[None]:
        callbacks = self._trainer.callback_handler.callbacks
        self._send([each for each in callbacks if not self._is_late(each)])
        yield
        for callback in filter(self._is_late, callbacks):
            before = self._digest()
            self._send([callback])
            if self._digest() != before:
                raise ConfigError(
                    f"{type(callback).__name__}.{_EVENT} changes the gradients, which the stages "
                    "have already applied; use max_grad_norm, or the parameter's register_hook"
                )

    def _is_late(self, callback: object) -> bool:
        kind = type(callback)
        if kind not in self._reads_gradients:
            # The class's helpers count, but not the trainer or the model that an instance holds.
            names = DependencyTracker(nn.Module(), (getattr(kind, _EVENT), kind)).scan({}).read
            self._reads_gradients[kind] = not _GRADIENT_NAMES.isdisjoint(names)
        return self._reads_gradients[kind]

    def _send(self, callbacks: list[object]) -> None:
        trainer, handler = self._trainer, self._trainer.callback_handler
        with replaced(handler, "callbacks", callbacks):
            send = getattr(type(handler), _EVENT)
            trainer.control = send(handler, trainer.args, trainer.state, trainer.control)

    def _digest(self) -> bytes:
        gradients = (parameter.grad for parameter in self._trainer.model.parameters())
        return digest_of(each for each in gradients if each is not None)
