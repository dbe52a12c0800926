"""Records the bookkeeping in a loss, such as `log.append(loss.item())`, to run after each step.

During a capture, a value that Python would only pass around is a `Deferred`, and what is done with
it goes on a tape. The step returns the numbers that the tape reads, and the caller replays it.
"""

import math
import operator
import re
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn

import torch
from torch import SymFloat, SymInt, Tensor

from tugline._base.torch_private import FakeTensor, tree_leaves, tree_map_only
from tugline.hf._inputs import SET_BY_THE_LOOP, Formula, NotDeferrable, TrainerInputs, is_number

_ARITHMETIC = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow")
_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")
# These torch functions take a 0-d tensor wherever they take a number.
_TAKES_TENSORS = re.compile(rf"_*[ri]?({'|'.join((*_ARITHMETIC, *_COMPARISONS, 'div'))})_*")
# A formatted value leaves its index in the string, between two private-use characters.
_FIELD = re.compile("\ue000([0-9]+)\ue001")


@dataclass(frozen=True)
class _Result:
    """Refers to the result of an earlier call. The first result is the numbers from the step."""

    index: int


class Call(NamedTuple):
    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


def replay(calls: Sequence[Call], numbers: Sequence[float]) -> None:
    results: list[Any] = [numbers]

    def resolved(leaf: _Result | str) -> Any:
        if isinstance(leaf, str):
            return _FIELD.sub(lambda field: results[int(field[1])], leaf)
        return results[leaf.index]

    for function, *arguments in calls:
        args, kwargs = tree_map_only((_Result, str), resolved, arguments)
        results.append(function(*args, **kwargs))


class Tape:
    def __init__(self, inputs: TrainerInputs, accumulates: bool) -> None:
        """If the step `accumulates`, several batches run before any of their tapes is replayed."""
        self.calls: list[Call] = []
        # The step must return these 0-d tensors.
        self.reads: list[Tensor] = []
        self.has_effects = False
        self._inputs, self._accumulates = inputs, accumulates
        self._made: list[weakref.ref[Deferred]] = []

    def attribute(self, name: str) -> "Deferred":
        trainer = self._inputs.trainer
        value = getattr(trainer, name)
        is_pure = name == "state" or is_number(value) or isinstance(value, Tensor)
        formula = Formula(getattr, (trainer, name)) if is_pure else None
        return self._deferred(self._record(getattr, trainer, name), formula, frozenset([name]))

    def item(self, tensor: Tensor) -> "Deferred":
        result = self._record(Tensor.item, tensor)
        return self._deferred(result, Formula(Tensor.clone, (self.reads[-1],)), frozenset())

    def compute(self, function: Callable[..., Any], *operands: Any) -> "Deferred":
        """Records a call that changes nothing."""
        formulas = tuple(x._formula if isinstance(x, Deferred) else x for x in operands)
        is_pure = all(x._formula for x in operands if isinstance(x, Deferred))
        formula = Formula(function, formulas) if is_pure else None
        return self._deferred(self._record(function, *operands), formula, _sources(operands))

    def effect(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> "Deferred":
        self.has_effects = True
        result = self._record(function, *args, **kwargs)
        return self._deferred(result, None, _sources((args, kwargs)))

    def member(self, owner: "Deferred", name: str) -> Any:
        if owner._formula != Formula(getattr, (self._inputs.trainer, "state")):
            return self._deferred(self._record(getattr, owner, name), None, owner._sources)
        member = self.compute(getattr, owner, name)
        # Only a number can be deferred unnoticed: other values are tested with `is None`.
        return member if is_number(getattr(self._inputs.trainer.state, name)) else self.now(member)

    def now(self, value: "Deferred", convert: Callable[[Any], Any] = lambda same: same) -> Any:
        """Returns a value that Python needs at once. The capture holds while that is the same."""
        formula = self._formula_of(value)
        if _has_tensor(formula):
            return convert(self._traced(formula))
        return self._inputs.constant(Formula(convert, (formula,)))

    def as_tensor(self, value: "Deferred") -> Tensor:
        return self._traced(self._formula_of(value))

    def call_torch(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        takes_tensors = _TAKES_TENSORS.fullmatch(getattr(function, "__name__", ""))
        convert = self.as_tensor if takes_tensors else self.now
        args, kwargs = tree_map_only(Deferred, convert, (args, kwargs or {}))
        return function(*args, **kwargs)

    def has_live_values(self) -> bool:
        return any(each() is not None for each in self._made)

    def check_unchanged_within_step(self, names: frozenset[str]) -> None:
        """A later batch of the step would get those attributes as the first found them."""
        if self._accumulates and names & self._inputs.written:
            raise NotDeferrable

    def _formula_of(self, value: "Deferred") -> Formula:
        self.check_unchanged_within_step(value._sources)
        if value._formula is None:
            self._inputs.require_contents(value._sources)
        return value._formula

    def _traced(self, formula: Formula) -> Tensor:
        if not _has_tensor(formula):
            return self._inputs.feed(formula)
        operands = (self._traced(x) if isinstance(x, Formula) else x for x in formula.operands)
        traced: Tensor = formula.function(*operands)
        return traced

    def _deferred(
        self, result: _Result, formula: Formula | None, sources: frozenset[str]
    ) -> "Deferred":
        made = Deferred(self, result, formula, sources)
        self._made.append(weakref.ref(made))
        return made

    def _record(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> _Result:
        kinds = (Deferred, Tensor, SymInt, SymFloat)
        self.calls.append(Call(function, *tree_map_only(kinds, self._result_for, (args, kwargs))))
        return _Result(len(self.calls))

    def _result_for(self, value: Any) -> _Result:
        if isinstance(value, Deferred):
            return value._result
        if not isinstance(value, Tensor):
            dtype = torch.int64 if isinstance(value, SymInt) else torch.float64
            return self._record(Tensor.item, torch.scalar_tensor(value, dtype=dtype))
        if value.dim() and value.numel() != 1:
            raise NotDeferrable
        # The copy is safe from a later `loss += ...`.
        self.reads.append(value.detach().reshape(()).clone())
        described = len(self.reads) - 1, value.dtype, value.dim(), value.device
        return self._record(_fetched, _Result(0), *described)


def _fetched(
    numbers: Sequence[float], index: int, dtype: torch.dtype, dim: int, device: torch.device
) -> Tensor:
    number = numbers[index] if dtype.is_floating_point else round(numbers[index])
    return torch.tensor(number, dtype=dtype, device=device).view([1] * dim)


def _sources(tree: Any) -> frozenset[str]:
    return frozenset().union(*(x._sources for x in tree_leaves(tree) if isinstance(x, Deferred)))


def _has_tensor(formula: Formula) -> bool:
    operands = formula.operands
    return any(
        _has_tensor(x) if isinstance(x, Formula) else isinstance(x, Tensor) for x in operands
    )


def is_from_capture(tree: Any) -> bool:
    """Whether a pytree holds something that has no value until the step has run."""
    kinds = Deferred | FakeTensor | SymInt | SymFloat
    return any(
        isinstance(leaf, kinds) or (isinstance(leaf, str) and _FIELD.search(leaf))
        for leaf in tree_leaves(tree)
    )


class Deferred:
    """A number from `.item()`, an attribute of the trainer, or something computed from those."""

    __slots__ = ("__weakref__", "_formula", "_result", "_sources", "_tape")
    _tape: Tape
    _result: _Result
    # This computes the value during the capture, if that is possible.
    _formula: Formula | None
    # The value comes from these attributes of the trainer.
    _sources: frozenset[str]

    def __init__(self, *members: Any) -> None:
        for name, member in zip(("_tape", "_result", "_formula", "_sources"), members, strict=True):
            object.__setattr__(self, name, member)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        first = next(x for x in tree_leaves((args, kwargs)) if isinstance(x, cls))
        return first._tape.call_torch(func, args, kwargs)

    def __getattr__(self, name: str) -> Any:
        # Libraries probe for special and private names, such as `__array__` and `_fields`.
        if name.startswith("_"):
            raise AttributeError(name)
        return self._tape.member(self, name)

    def __setattr__(self, name: str, value: object) -> None:
        self._tape.effect(setattr, self, name, value)

    def __call__(self, *args: Any, **kwargs: Any) -> "Deferred":
        return self._tape.effect(operator.call, self, *args, **kwargs)

    def __getitem__(self, key: object) -> "Deferred":
        return self._tape.compute(operator.getitem, self, key)

    def __setitem__(self, key: object, value: object) -> None:
        self._tape.effect(operator.setitem, self, key, value)

    def __reduce__(self) -> NoReturn:
        raise NotDeferrable

    def __iter__(self) -> Iterator[Any]:
        yield from self._tape.now(self)

    def __format__(self, spec: str) -> str:
        return f"\ue000{self._tape.compute(format, self, spec)._result.index}\ue001"

    def __repr__(self) -> str:
        return format(self)

    def _combined(self, function: Callable[..., Any], other: Any, is_reflected: bool) -> Any:
        own: Any = self
        # A running total takes in tensors after the step. Any other number joins the computation.
        is_total = bool(self._sources - SET_BY_THE_LOOP)
        if isinstance(other, Tensor) and (other.requires_grad or other.dim() or not is_total):
            own = self._tape.as_tensor(self)
        operands = (other, own) if is_reflected else (own, other)
        return self._tape.compute(function, *operands) if own is self else function(*operands)


def _add_special_methods() -> None:
    def binary(function: Callable[..., Any], is_reflected: bool = False) -> Callable[..., Any]:
        return lambda self, other: self._combined(function, other, is_reflected)

    def deferring(function: Callable[..., Any]) -> Callable[..., Any]:
        return lambda self, *more: self._tape.compute(function, self, *more)

    def converting(function: Callable[..., Any]) -> Callable[..., Any]:
        return lambda self: self._tape.now(self, function)

    methods = {name: binary(getattr(operator, name)) for name in (*_ARITHMETIC, *_COMPARISONS)}
    methods |= {f"r{name}": binary(getattr(operator, name), True) for name in _ARITHMETIC}
    methods |= {f.__name__: deferring(f) for f in (operator.neg, abs, round, math.floor, math.ceil)}
    methods |= {f.__name__: converting(f) for f in (bool, int, float, len, hash, operator.index)}
    for name, method in methods.items():
        setattr(Deferred, f"__{name}__", method)


_add_special_methods()
