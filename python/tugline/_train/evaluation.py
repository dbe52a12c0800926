"""Runs a pipeline's model without training it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn

from tugline._base.native import core
from tugline._capture.batching.steps import Stages, StepOutput
from tugline._capture.step import LossFn
from tugline._train.programs import Programs, Purpose


def _without_gradients(current: list[LossFn], model: nn.Module, micro_batch: Any) -> Any:
    with torch.no_grad():
        return current[0](model, micro_batch)


class Evaluation:
    def __init__(
        self, model: nn.Module, loss_fn: LossFn, programs_for: Callable[[LossFn, Purpose], Programs]
    ) -> None:
        self._model = model
        self._losses = programs_for(partial(_without_gradients, [loss_fn]), Purpose.LOSS)
        # One cache serves every `fn`, because the dependency scan sees this list's item change.
        self._current = [loss_fn]
        self._outputs = programs_for(partial(_without_gradients, self._current), Purpose.OUTPUTS)

    def loss(self, batch: Any, stages: Stages) -> StepOutput:
        with _in_eval_mode(self._model):
            return self._losses.run([batch], False, stages, core.StepKind.EVALUATE)

    def outputs(self, batch: Any, fn: LossFn, stages: Stages, device: torch.device | None) -> Any:
        self._current[0] = fn
        with _in_eval_mode(self._model):
            output = self._outputs.run([batch], False, stages, core.StepKind.EVALUATE)
        tree = self._outputs.latest[0][0].tree
        assert tree is not None
        return tree.around([torch.atleast_1d(each).to(device=device) for each in output.outputs])

    def drop_all(self) -> None:
        self._losses.drop_all()
        self._outputs.drop_all()


@contextmanager
def _in_eval_mode(model: nn.Module) -> Iterator[None]:
    modes = [(module, module.training) for module in model.modules()]
    try:
        model.eval()
        yield
    finally:
        for module, training in modes:
            module.training = training
