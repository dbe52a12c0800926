"""Copies of a model's module tree that cost no weights, and leave the model as it is."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from tugline._base.torch_private import children_of, uncompiled

Swap = Callable[[Tensor], Tensor]


def shallow_copy(module: nn.Module) -> Any:
    """It has the module's children and tensors, in tables of its own."""
    # Not copy.copy, whose look-ups a wrapper forwards to the module inside it.
    clone = object.__new__(type(module))
    for name, value in vars(module).items():
        vars(clone)[name] = copy.copy(value) if isinstance(value, dict | list | set) else value
    return clone


def with_modules(module: nn.Module, replace: Callable[[nn.Module], nn.Module | None]) -> Any:
    """Puts `replace(m)` in the place of each outermost `m` for which that gives a module.

    Only the modules above those are copied.
    """
    if (replacement := replace(module)) is not None:
        return replacement
    changed = {
        name: new
        for name, child in children_of(module).items()
        if child is not None and (new := with_modules(child, replace)) is not child
    }
    if not changed:
        return module
    clone = shallow_copy(module)
    children_of(clone).update(changed)
    return clone


def with_tensors(module: nn.Module, swap: Swap) -> Any:
    """A copy of every module, with `swap(tensor)` for each tensor. Ties are kept."""
    swapped: dict[int, Tensor] = {}

    def swap_once(tensor: Tensor) -> Tensor:
        if id(tensor) not in swapped:
            new = swap(tensor)
            if isinstance(tensor, nn.Parameter) and new is not tensor:
                new = nn.Parameter(new, tensor.requires_grad)
            swapped[id(tensor)] = new
        return swapped[id(tensor)]

    return _copied(module, swap_once)


def _copied(module: nn.Module, swap: Swap) -> nn.Module:
    """Not a closure, whose cycle would hold the tensors until a garbage collection."""
    clone: nn.Module = shallow_copy(module)
    for table in [vars(clone), *(v for v in vars(clone).values() if isinstance(v, dict))]:
        table.update({k: swap(v) for k, v in table.items() if isinstance(v, Tensor)})
    children = children_of(clone)
    children.update({k: _copied(m, swap) for k, m in children.items() if m is not None})
    return clone


def unwrapped(model: nn.Module) -> Any:
    """Without the wrappers of torch.compile and DataParallel, at any depth."""

    def inside(module: nn.Module) -> nn.Module | None:
        is_parallel = isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel)
        inner = module.get_submodule("module") if is_parallel else uncompiled(module)
        return None if inner is None else unwrapped(inner)

    return with_modules(model, inside)


def on_meta(tensor: Tensor) -> Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")


def named_tensors(model: nn.Module) -> dict[str, Tensor]:
    """Its parameters and buffers by their paths. A tied one is there under each."""
    named: dict[str, Tensor] = dict(model.named_parameters(remove_duplicate=False))
    named.update(model.named_buffers(remove_duplicate=False))
    return named
