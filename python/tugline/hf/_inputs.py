"""Finds what `compute_loss` reads from its trainer, so that only those values key a capture.

A trainer reaches the optimiser, the logs and the step count, which all change in every step. If the
dependency scan saw the trainer itself, every step would need a new capture.
"""

import dis
import inspect
import itertools
from collections import deque
from collections.abc import Callable, Iterator
from numbers import Real
from types import CodeType, FunctionType, MethodType
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor, nn

from tugline._capture.dependencies import DependencyTracker
from tugline._capture.python_state import MISSING, PythonState

# The scan covers the model anyway, and one process's accelerator does not affect a loss.
_UNTRACKED = frozenset({"model", "model_wrapped", "accelerator", "log"})
# The loop changes these between steps, so the loss gets their numbers as tensors.
SET_BY_THE_LOOP = frozenset({"state", "current_gradient_accumulation_steps"})


class Restart(BaseException):
    """The capture has revealed an input, and must begin again. No `except Exception` stops this."""


class NotDeferrable(BaseException):
    """`compute_loss` does something that cannot wait for the step, or that a tape cannot hold."""


class Formula(NamedTuple):
    """A pure function of the trainer's attributes. An operand may be another formula."""

    function: Callable[..., Any]
    operands: tuple[Any, ...]

    def evaluate(self) -> Any:
        return self.function(
            *(x.evaluate() if isinstance(x, Formula) else x for x in self.operands)
        )


class TrainerInputs:
    def __init__(self, trainer: Any) -> None:
        self.trainer = trainer
        # The dependency scan walks this in place of the trainer.
        self.scanned: dict[str, Any] = {}
        # These are the attributes that `compute_loss` assigns, and those that it changes in place.
        self.written: set[str] = set()
        # The loss depends on the contents of these, so their changes cannot wait for the step.
        self._needed: set[str] = set()
        self._names: dict[str, None] = {}
        self._functions: list[FunctionType] = []
        self._constants: dict[Formula, None] = {}
        self._feeds: dict[Formula, Tensor | None] = {}
        self._follow("compute_loss")

    def refresh(self) -> None:
        self.scanned.update({f"self.{name}": value for name, value in self._attributes().items()})
        self.scanned["code"] = self._functions
        self.scanned["conditions"] = [formula.evaluate() for formula in self._constants]
        # These are made anew, because a number such as `state.epoch` begins as an integer.
        self._feeds = {
            formula: torch.as_tensor(formula.evaluate()).clone() for formula in self._feeds
        }
        self.scanned["feeds"] = list(self._feeds.values())

    def used_names(self) -> set[str]:
        """The attributes that the code may use, also as in `getattr(self, "name")`."""
        codes = [inspect.unwrap(function).__code__ for function in self._functions]
        strings = {each for code in codes for each in code.co_consts if isinstance(each, str)}
        return {*self._names, *self.written, *strings, "model"} - {"accelerator", "log"}

    def defers(self, name: str) -> bool:
        """Whether operations on that attribute are recorded, to run after the step."""
        if name == "log" or name in SET_BY_THE_LOOP:
            return True
        if name not in self.written or name in self._needed:
            return False
        value = getattr(self.trainer, name, None)
        if isinstance(value, Tensor):
            return value.dim() == 0
        is_object = hasattr(value, "__dict__") and not callable(value)
        return is_number(value) or is_object or isinstance(value, list | dict | set | deque)

    def require_read(self, name: str) -> None:
        if name not in self._names and name not in _UNTRACKED:
            self._follow(name)
            raise Restart

    def require_written(self, names: set[str]) -> None:
        if names - self.written:
            self.written |= names
            raise Restart

    def require_contents(self, names: frozenset[str]) -> NoReturn:
        if not names - self._needed - SET_BY_THE_LOOP - {"log"}:
            raise NotDeferrable
        self._needed |= names
        raise Restart

    def constant(self, formula: Formula) -> Any:
        """Returns the formula's value. Another value will need another capture."""
        if formula not in self._constants:
            self._constants[formula] = None
            raise Restart
        return formula.evaluate()

    def feed(self, formula: Formula) -> Tensor:
        """Returns a 0-d tensor that has the formula's value in every step."""
        if (feed := self._feeds.get(formula)) is None:
            self._feeds[formula] = None
            raise Restart
        return feed

    def snapshots(self) -> tuple[PythonState, dict[str, PythonState]]:
        """Copies what the code reaches by itself, and what it reaches through each attribute."""

        def snapshot(value: object) -> PythonState:
            return PythonState(DependencyTracker(nn.Module(), (self._functions, value)).scan({}))

        holders = {
            name: value
            for name, value in self._attributes().items()
            if hasattr(value, "__dict__") or isinstance(value, list | dict | set | deque)
            if not isinstance(value, nn.Module | Tensor) and value not in self._functions
        }
        return snapshot(None), {name: snapshot(value) for name, value in holders.items()}

    def _attributes(self) -> dict[str, Any]:
        def value_of(name: str) -> Any:
            value: Any = "deferred" if self.defers(name) else getattr(self.trainer, name, MISSING)
            return value.__func__ if is_method_of(self.trainer, value) else value

        return {name: value_of(name) for name in self._names}

    def _follow(self, name: str) -> None:
        """Reads ahead in the methods of that name, which saves most restarts."""
        if name in self._names or name in _UNTRACKED:
            return
        self._names[name] = None
        own = vars(self.trainer).get(name)
        members = [vars(base).get(name) for base in type(self.trainer).__mro__]
        for member in [own.__func__ if is_method_of(self.trainer, own) else None, *members]:
            if isinstance(member, FunctionType):
                self._functions.append(member)
                for attribute, is_assigned in _attributes_of_self(inspect.unwrap(member).__code__):
                    if is_assigned:
                        self.written.add(attribute)
                    else:
                        self._follow(attribute)


def is_number(value: object) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool)


def is_method_of(owner: object, value: Any) -> bool:
    return isinstance(value, MethodType) and value.__self__ is owner


def _attributes_of_self(code: CodeType) -> Iterator[tuple[str, bool]]:
    """Yields the name in each `self.name`, and whether it is assigned there."""
    for load, use in itertools.pairwise(dis.get_instructions(code)):
        if load.argval != "self" or not load.opname.startswith("LOAD_"):
            continue
        if use.opname in ("LOAD_ATTR", "LOAD_METHOD", "STORE_ATTR"):
            yield use.argval, use.opname == "STORE_ATTR"
