"""Runs a pipeline's model without training it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from tugline._capture.step import LossFn
from tugline._errors import ConfigError
from tugline._pipeline.programs import Batches, Pieces, Programs, Purpose, Result


def _without_gradients(current: list[LossFn], model: nn.Module, piece: Any) -> Any:
    with torch.no_grad():
        return current[0](model, piece)


class Evaluation:
    def __init__(
        self, model: nn.Module, loss_fn: LossFn, programs_for: Callable[[LossFn, Purpose], Programs]
    ) -> None:
        self._model = model
        self._losses = programs_for(partial(_without_gradients, [loss_fn]), Purpose.LOSS)
        # One cache serves every `fn`: a change of this list's item is a change like any other.
        self._current = [loss_fn]
        self._outputs = programs_for(partial(_without_gradients, self._current), Purpose.OUTPUTS)

    def run(self, batches: Batches, fn: LossFn | None, step: Callable[[Pieces], Result]) -> Result:
        with _in_eval_mode(self._model):
            if fn is None:
                return self._losses.run(batches, step)
            self._current[0] = fn
            return self._outputs.run(batches, step)

    def nest(self, pieces: Pieces, outputs: list[Tensor]) -> Any:
        """The joined tensors, in the nest in which `fn` returns them."""
        first, *others = (self._outputs.nests[program] for program, _, _ in pieces)
        if any(other != first for other in others):
            raise ConfigError(
                "what fn returns differs from piece to piece in more than its tensors"
            )
        return first.around(outputs)


@contextmanager
def _in_eval_mode(model: nn.Module) -> Iterator[None]:
    modes = [(module, module.training) for module in model.modules()]
    try:
        model.eval()
        yield
    finally:
        for module, training in modes:
            module.training = training
