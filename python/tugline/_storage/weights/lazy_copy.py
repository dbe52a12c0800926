"""A copy of a model on the CPU, on which its libraries' own initialisation can run."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from tugline._base.torch_private import TorchDispatchMode, schema_of, storage_id, tree_leaves
from tugline._storage.weights.module_copies import with_tensors


class LazyCopy(TorchDispatchMode):
    """A parameter is read when an op uses it, and dropped when another is read, unless written.

    `value_of` returns a tensor's values, or a meta tensor if it has none.
    """

    def __init__(self, model: nn.Module, value_of: Callable[[Tensor], Tensor]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._value_of = value_of
        # The memory of each parameter's copy and the parameter, by the id of that storage.
        self._lazy: dict[int, tuple[Tensor, Tensor]] = {}
        self._read: set[int] = set()
        self._written: set[int] = set()
        self.model = with_tensors(model, self._copy_of)

    @contextmanager
    def running(self) -> Iterator[None]:
        """The copy's parameters have their values only in here."""
        with torch.device("cpu"), self:
            yield

    def is_unchanged(self, copied: Tensor, original: Tensor) -> bool:
        _, source = self._lazy.get(storage_id(copied), (None, None))
        return source is original and storage_id(copied) not in self._written

    def kept(self, tensor: Tensor) -> Tensor:
        """A tensor that keeps its values after `running`, unlike a view of a parameter's copy."""
        may_be_dropped = (key := storage_id(tensor)) in self._lazy and key not in self._written
        return tensor.detach().clone() if may_be_dropped else tensor.detach()

    def _copy_of(self, tensor: Tensor) -> Tensor:
        if not isinstance(tensor, nn.Parameter):
            return self._value_of(tensor).detach().clone()
        # Pages that nothing touches take no memory.
        memory = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
        self._lazy[storage_id(memory)] = memory, tensor
        return memory

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if used := self._storages_in((args, kwargs)):
            for key in self._read - used - self._written:
                storage = self._lazy[key][0].untyped_storage()
                size = storage.nbytes()
                storage.resize_(0)
                storage.resize_(size)
            for key in used - self._read:
                memory, original = self._lazy[key]
                memory.copy_(self._value_of(original).detach())
            self._read = used | self._written
            for place, argument in enumerate(schema_of(op).arguments):
                if argument.alias_info is not None and argument.alias_info.is_write:
                    given = args[place] if place < len(args) else kwargs.get(argument.name)
                    self._written |= self._storages_in(given)
        return op(*args, **kwargs)

    def _storages_in(self, tree: object) -> set[int]:
        tensors = (leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor))
        return self._lazy.keys() & {storage_id(t) for t in tensors if t.layout == torch.strided}


def agreed(first: dict[int, Tensor], second: dict[int, Tensor]) -> dict[int, Tensor]:
    """The values that two runs agree on. A run that began from other memory betrays what it left
    uninitialised, and one with other random numbers betrays what it drew.
    """
    return {
        key: value
        for key, value in first.items()
        if key in second
        and not value.is_meta
        and value.shape == second[key].shape
        and bool(((value == second[key]) | (value.isnan() & second[key].isnan())).all())
    }
