"""Notices draws from Python's and NumPy's generators, which a program would repeat every step."""

import random
import sys
import threading
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from types import FrameType
from typing import Any

import numpy as np
import torch

from tugline._base.errors import NeedsPythonError
from tugline._base.source import is_framework, names_read_by
from tugline._base.torch_private import disable_dispatch_modes

DRAWS_IN_PYTHON = "it draws from Python's or NumPy's random numbers"
GENERATORS = (random.Random, np.random.RandomState, np.random.Generator, torch.Generator)
# These two modules are the interfaces of the global generators.
GLOBAL = (random, np.random)
_DRAWING_NAMES = frozenset((*random.__all__, *np.random.__all__, "integers", "rvs"))


def state_of(generator: Any) -> Any:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    if isinstance(generator, torch.Generator):
        with disable_dispatch_modes():
            return generator.get_state().numpy()
    is_pythons = generator is random or isinstance(generator, random.Random)
    return generator.getstate() if is_pythons else generator.get_state(legacy=False)


def set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif isinstance(generator, torch.Generator):
        with disable_dispatch_modes():
            generator.set_state(torch.from_numpy(state))
    elif generator is random or isinstance(generator, random.Random):
        generator.setstate(state)
    else:
        generator.set_state(state)


def comparable(state: Any) -> Any:
    if isinstance(state, dict):
        return [comparable(value) for value in state.values()]
    return state.tobytes() if isinstance(state, np.ndarray) else state


class RandomStates:
    """The states that some generators have now."""

    def __init__(self, generators: Sequence[Any] = GLOBAL) -> None:
        self._generators = generators
        self._states = [*map(state_of, generators)]

    def have_changed(self) -> bool:
        pairs = zip(self._generators, self._states, strict=True)
        return any(comparable(state_of(each)) != comparable(state) for each, state in pairs)

    def put_back(self) -> None:
        for generator, state in zip(self._generators, self._states, strict=True):
            set_state(generator, state)


def generators_among(objects: Iterable[Any]) -> list[Any]:
    """Returns the global generators and the user's own. torch's are seen by the recorder."""
    own = (each for each in objects if isinstance(each, GENERATORS))
    unseen = (torch.Generator, random.SystemRandom)
    return [*GLOBAL, *(each for each in own if not isinstance(each, unseen))]


@contextmanager
def python_randomness_put_back() -> Iterator[None]:
    before = RandomStates()
    try:
        yield
    finally:
        before.put_back()


@contextmanager
def refusing_draws(generators: Sequence[Any]) -> Iterator[None]:
    before = RandomStates(generators)
    yield
    if not before.have_changed():
        return
    if threading.active_count() == 1:
        raise NeedsPythonError(DRAWS_IN_PYTHON)
    warnings.warn(
        f"unless another thread drew them, {DRAWS_IN_PYTHON}, and each run gets the same draw",
        stacklevel=2,
    )


@contextmanager
def stopping_at_a_draw(generators: Sequence[Any]) -> Iterator[None]:
    """Raises on the line that draws. It slows Python down, so use it only once a draw is known."""
    states = RandomStates(generators)
    is_alone = threading.active_count() == 1

    def check(frame: FrameType | None) -> None:
        nonlocal states
        if not states.have_changed():
            return
        while frame is not None and is_framework(frame.f_code.co_filename):
            frame = frame.f_back
        # Another thread, such as a data loader's, may have drawn.
        if frame is not None and (is_alone or _may_draw(frame)):
            states.put_back()
            raise DrawError(frame)
        states = RandomStates(generators)

    def trace(frame: FrameType, event: str, _: object) -> Callable[..., Any] | None:
        if is_framework(frame.f_code.co_filename):
            return None
        check(frame.f_back if event == "call" else frame)
        lines[id(frame)] = frame.f_lineno
        return trace

    lines: dict[int, int] = {}
    earlier = sys.gettrace()
    sys.settrace(trace)
    try:
        yield
    except DrawError as error:
        # The draw is noticed only when the next line begins.
        error.line = lines.get(id(error.frame), error.frame.f_lineno)
        error.place = f"{error.frame.f_code.co_filename}:{error.line}"
        raise
    finally:
        sys.settrace(earlier)


class DrawError(NeedsPythonError):
    def __init__(self, frame: FrameType) -> None:
        super().__init__(DRAWS_IN_PYTHON)
        self.frame, self.line = frame, frame.f_lineno


def _may_draw(frame: FrameType) -> bool:
    return any(not _DRAWING_NAMES.isdisjoint(names) for names in names_read_by(frame.f_code))
