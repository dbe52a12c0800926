"""Moves a click-through trainer's dense state to files and back."""

import torch
from torch import Tensor

from tugline._base.errors import ConfigError, Error
from tugline._base.native import core
from tugline._ctr.capture import CALIBRATION, LOSS_SCALE, Captured, optimizer_state_of

Tensors = dict[str, Tensor]


def fetch_state(trainer: core.Trainer, model: Captured) -> Tensors:
    """Weights, the optimiser's state, and worker 0's buffers."""
    names = list(dict.fromkeys([*model.state, *optimizer_state_of(model.parameters)]))
    tensors = model.state | _those_set(names, trainer.fetch(names))
    for name in model.parameters:
        if not tensors[name].isfinite().all():
            raise Error(f"{name} is no longer finite; lower lr in [train] or in [table]")
    return tensors


def fetch_differences(
    trainer: core.Trainer, worker: int, names: list[str], common: Tensors
) -> Tensors:
    own = _those_set(names, trainer.fetch_from_worker(worker, names)) if names else {}
    return {name: t for name, t in own.items() if not torch.equal(t, common[name])}


def with_captured_strides(model: Captured, saved: Tensors, subject: str) -> Tensors:
    """Returns the saved values with the captured strides, which the programs rely on."""
    # Models up to version 3 have neither.
    saved = {CALIBRATION: torch.zeros(1), LOSS_SCALE: torch.ones(1)} | saved
    for name, tensor in model.state.items():
        if name not in saved:
            raise ConfigError(f"{subject} does not fit: it lacks the model's {name}")
        if (saved[name].shape, saved[name].dtype) != (tensor.shape, tensor.dtype):
            raise ConfigError(
                f"{subject} does not fit: {name} is {tensor.dtype} {list(tensor.shape)} and was "
                f"{saved[name].dtype} {list(saved[name].shape)}"
            )
    if lost := sorted(set(saved) - set(model.state) - set(optimizer_state_of(model.state))):
        raise ConfigError(f"{subject} does not fit: the model lacks its {lost[0]}")
    state = {name: tensor.clone().copy_(saved[name]) for name, tensor in model.state.items()}
    for parameter in model.parameters:
        like = state[parameter]
        for name in saved.keys() & optimizer_state_of([parameter]):
            value = saved[name]
            state[name] = (
                like.clone().copy_(value) if value.dim() and value.shape == like.shape else value
            )
    return state


def under(prefix: str, tensors: Tensors) -> Tensors:
    return {key.removeprefix(prefix): t for key, t in tensors.items() if key.startswith(prefix)}


def _those_set(names: list[str], fetched: list[Tensor | None]) -> Tensors:
    return {n: t for n, t in zip(names, fetched, strict=True) if t is not None and t.numel()}
