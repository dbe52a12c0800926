"""Finds the program whose guards a batch passes, after another's have failed."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

from tugline._capture.blocks import Message
from tugline._capture.stacks import Stack

# By the place of a read, these are the values that Python is given there, in order.
Answers = dict[Hashable, list[Any]]


@dataclass(frozen=True)
class Guard:
    # The text with which it fails. No other guard of its program has that.
    complaint: str
    place: str
    stack: Stack
    # The place of the read, as in `Answers`, and its value as a list and as bytes. A guard on a
    # size has no read.
    key: Hashable = None
    value: Any = None
    data: bytes = b""
    # It checks a count, which may have any number of other values.
    is_open_ended: bool = False

    @property
    def outcome(self) -> tuple[str, bytes]:
        return self.complaint, self.data


def path_of(guards: Sequence[Guard]) -> tuple[tuple[str, bytes], ...]:
    return tuple(guard.outcome for guard in guards)


def add_skipped_calls(program: Message, split: Sequence[str]) -> None:
    """A branch may skip a module that begins a stage. The stage then begins with the next one."""
    calls = program["calls"]
    index, position = len(calls), 1 + max(op["position"] for op in program["ops"])
    for module in reversed(split):
        own = (i for i, call in enumerate(calls) if f"{call['module']}.".startswith(f"{module}."))
        if (first := next(own, None)) is None:
            calls.insert(index, {"module": module, "position": position})
        else:
            index, position = first, calls[first]["position"]


class BranchSearch:
    """Lasts for one step. A step that is tried again draws the same random numbers, so the guards
    before the failed one will hold again, and a failed condition has the opposite value.
    """

    def __init__(self) -> None:
        self._failed: list[tuple[tuple[str, bytes], ...]] = []
        self._held: tuple[tuple[str, bytes], ...] = ()
        self.answers: Answers = {}

    @property
    def has_failed(self) -> bool:
        return bool(self._failed)

    def refute(self, guards: Sequence[Guard], failed: Guard, is_sure: bool) -> bool:
        """Returns False if that guard has failed in this step before.

        Unless it `is_sure` which batch failed, a new capture reads all values from its example.
        """
        path = path_of(guards[: guards.index(failed) + 1])
        if path in self._failed:
            return False
        self._failed.append(path)
        if is_sure:
            self._held, self.answers = path[:-1], defaultdict(list)
            for guard in guards[: len(path) - 1]:
                self.answers[guard.key].append((guard.value, guard.data))
            if isinstance(failed.value, bool):
                self.answers[failed.key].append((not failed.value, bytes([not failed.value])))
        return True

    def admits(self, guards: Sequence[Guard]) -> bool:
        if not self._failed:
            return True
        path = path_of(guards)
        is_refuted = any(path[: len(each)] == each for each in self._failed)
        return not is_refuted and path[: len(self._held)] == self._held
