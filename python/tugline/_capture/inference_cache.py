"""Caches the metadata of ops' fake results, so that a repeated layer skips shape inference.

The Python of each layer still runs and each op is still recorded, so layers need not be alike. A
FakeTensorMode has such a cache too, but a hit there costs several times all else that an op does.
"""

import functools
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import SymBool, SymFloat, SymInt, Tensor

from tugline._base.native import core
from tugline._base.torch_private import (
    FakeTensorMode,
    OpOverload,
    device_of,
    has_known_value,
    schema_of,
    storage_id,
)
from tugline._base.torch_private.fakes import (
    FakeFactory,
    count_symbols,
    is_ordinary_fake,
    number_key,
)

# An entry takes about a kilobyte, and a language model's step has about 300.
_MAX_ENTRIES = 16384
_PLAIN = {type(None), bool, float, complex, str}
_PLAIN |= {torch.dtype, torch.device, torch.layout, torch.memory_format}
_SEQUENCES = {list, tuple, torch.Size}
_SYMBOLIC = {SymInt, SymFloat, SymBool}


class _Result(NamedTuple):
    # A meta tensor with the result's metadata.
    like: Tensor
    device: torch.device
    # The index of the argument tensor whose storage it shares, if it is a view.
    base: int | None


# An entry has the structure of an op's results. Each tensor in it is a `_Result`, or else the
# index of the argument tensor that the op returns.
_Entry = _Result | int | Sequence["_Entry"] | None

# Entries without symbolic shapes belong to no mode, so they serve all captures of the process.
_static_entries: dict[Hashable, _Entry] = {}


class _UncacheableError(Exception):
    pass


class InferenceCache:
    """Serves one FakeTensorMode."""

    def __init__(self, mode: FakeTensorMode) -> None:
        self._mode = mode
        self._factory = FakeFactory(mode)
        # A hit skips the guards that inference would add. Only this mode is known to have them.
        self._symbolic_entries: dict[Hashable, _Entry] = {}

    def call(
        self, op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any], infer: Callable[[], Any]
    ) -> Any:
        """Returns what `infer` would, which must call the op on the fake mode. Autograd does not
        see a hit, so above autograd this is only for ops that make a new tensor from constants.
        """
        if not _depends_only_on_metadata(op):
            return infer()
        symbols = count_symbols(self._mode)
        entries = _static_entries if symbols is None else self._symbolic_entries
        try:
            key, tensors = self._key(op, args, kwargs)
        except _UncacheableError:
            key = None
        if key is None:
            return infer()
        if (entry := entries.get(key)) is not None:
            return self._rebuild(entry, tensors)

        result = infer()
        # Each call of an op such as `x[mask]` needs a symbol of its own.
        if count_symbols(self._mode) != symbols:
            return result
        try:
            # An `out=` argument may have been resized.
            if not schema_of(op).is_mutable or self._key(op, args, kwargs)[0] == key:
                if len(entries) >= _MAX_ENTRIES:
                    entries.clear()
                entries[key] = self._entry(result, tensors, set())
        except _UncacheableError:
            pass
        return result

    def _key(
        self, op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]
    ) -> tuple[Hashable, list[Tensor]]:
        """Also returns the tensors among the arguments."""
        key: list[object] = [op, core.dispatch_settings(), *kwargs]
        tensors: list[Tensor] = []
        symbolic: list[Any] = []
        self._describe((*args, *kwargs.values()), key, tensors, symbolic)
        return (*key, *map(number_key, symbolic)), tensors

    def _describe(
        self, values: Iterable[Any], key: list[object], tensors: list[Tensor], symbolic: list[Any]
    ) -> None:
        for value in values:
            kind = type(value)
            if kind is int:
                key.append(value)
            elif kind in _PLAIN:
                # 1, 1.0 and True are equal, but they promote differently.
                key += kind, value
            elif kind in _SEQUENCES:
                key += list, len(value)
                self._describe(value, key, tensors, symbolic)
            elif kind in _SYMBOLIC:
                key.append(kind)
                symbolic.append(value)
            else:
                key += self._metadata(value, symbolic), device_of(value)
                if has_known_value(value):
                    # torch computes with the values of small literals. An empty one has none, and
                    # is how each layer's KV cache begins.
                    if value.numel():
                        raise _UncacheableError
                    key.append(Tensor)
                tensors.append(value)

    def _metadata(self, value: Any, symbolic: list[Any]) -> bytes:
        if is_ordinary_fake(value, self._mode) and (found := core.metadata_key(value, symbolic)):
            return found
        raise _UncacheableError

    def _entry(self, result: Any, tensors: list[Tensor], new_storages: set[int]) -> _Entry:
        if result is None:
            return None
        if type(result) in (list, tuple):
            items: _Entry = type(result)(self._entry(x, tensors, new_storages) for x in result)
            return items
        self._metadata(result, [])
        storage = storage_id(result)
        bases = [index for index, tensor in enumerate(tensors) if storage_id(tensor) == storage]
        # The key does not tell which arguments share a storage, nor an entry which results do.
        if len(bases) > 1 or storage in new_storages:
            raise _UncacheableError
        if bases and tensors[bases[0]] is result:
            return bases[0]
        if result.requires_grad or has_known_value(result):
            raise _UncacheableError
        if not bases:
            new_storages.add(storage)
        return _Result(core.meta_like(result, None), device_of(result), next(iter(bases), None))

    def _rebuild(self, entry: _Entry, tensors: list[Tensor]) -> Any:
        if isinstance(entry, _Result):
            base = None if entry.base is None else tensors[entry.base]
            return self._factory.wrap(core.meta_like(entry.like, base), entry.device)
        if entry is None or isinstance(entry, int):
            return None if entry is None else tensors[entry]
        items = [self._rebuild(item, tensors) for item in entry]
        return tuple(items) if isinstance(entry, tuple) else items


@functools.lru_cache(maxsize=4096)
def _depends_only_on_metadata(op: OpOverload) -> bool:
    """Only torch's own kernels are known not to read other state. The tags mark the ops that read
    values, or that change the metadata of an argument.
    """
    tags = {torch.Tag.data_dependent_output, torch.Tag.inplace_view}
    if op is not torch.ops.aten.index.Tensor:
        tags.add(torch.Tag.dynamic_output_shape)
    return op.namespace == "aten" and tags.isdisjoint(op.tags)
