"""Numbers a capture's random ops, which a rank seeds by those numbers.

Code that restores torch's generator, as activation checkpointing does, expects the same draws
again. So a saved state stands for a place in the numbering, and restoring it goes back there.
"""

import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tugline._base.native import core
from tugline._base.torch_private import disable_dispatch_modes
from tugline._capture import patches
from tugline._capture.blocks import Message, inner_ops


class RandomOrdinals:
    def __init__(self) -> None:
        # The ordinals of all draws so far, in the order in which the generator would make them.
        self.drawn: list[int] = []
        self.count = 0
        self._cursor = 0
        # Each entry holds its state, so that no id is reused.
        self._saved: dict[int, tuple[Tensor, list[int], int]] = {}
        self._seeded: dict[int, list[int]] = {}

    def next(self) -> int:
        """A draw that repeats an earlier one has the negative of its ordinal."""
        self._cursor += 1
        if self._cursor <= len(self.drawn):
            return -self.drawn[self._cursor - 1]
        self.count += 1
        self.drawn.append(self.count)
        return self.count

    def checkpoint(self) -> Callable[[], None]:
        """Returns a function that forgets the draws from now on."""
        drawn, length, count, cursor = self.drawn, len(self.drawn), self.count, self._cursor

        def go_back() -> None:
            del drawn[length:]
            self.drawn, self.count, self._cursor = drawn, count, cursor

        return go_back

    def intercept(self) -> None:
        thread = threading.get_ident()

        def replace(name: str, replacement: Callable[..., Any]) -> None:
            original = getattr(torch, name)

            def patched(*args: Any, **kwargs: Any) -> Any:
                if threading.get_ident() != thread:
                    return original(*args, **kwargs)
                with disable_dispatch_modes():
                    return replacement(original, *args, **kwargs)

            patches.replace(torch, name, patched)
            patches.replace(torch.random, name, patched)

        replace("get_rng_state", self._get_state)
        replace("set_rng_state", self._set_state)
        replace("manual_seed", self._seed)

    def _get_state(self, original: Callable[[], Tensor]) -> Tensor:
        state = original()
        self._saved[id(state)] = state, self.drawn, self._cursor
        return state

    def _set_state(self, original: Callable[[Tensor], None], new_state: Tensor) -> None:
        original(new_state)
        if id(new_state) in self._saved:
            _, self.drawn, self._cursor = self._saved[id(new_state)]

    def _seed(self, original: Callable[[int], object], seed: int) -> object:
        self.drawn, self._cursor = self._seeded.setdefault(int(seed), []), 0
        return original(seed)


def repeat_draws_made_once(ops: list[Message]) -> None:
    """If an op draws once a step, so must each op that repeats it."""
    random = [op for op in _with_inner(ops) if "random_ordinal" in op]
    once = {op["random_ordinal"] - core.ONCE_A_STEP for op in random}
    for op in random:
        if op["random_ordinal"] < 0 and -op["random_ordinal"] in once:
            op["random_ordinal"] -= core.ONCE_A_STEP


def _with_inner(ops: list[Message]) -> list[Message]:
    return [each for op in ops for each in (op, *_with_inner(inner_ops(op)))]
