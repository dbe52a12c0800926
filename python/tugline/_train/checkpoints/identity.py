"""Describes an experiment, so that a job does not resume another's checkpoint.

A description must stay the same from one run of a script to the next, and on another host. So it
leaves out comments, lines, paths, devices and the code of libraries.
"""

import dis
import functools
import inspect
import sys
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from types import CodeType, FunctionType, MethodType
from typing import Any

from torch import Tensor, nn

from tugline._base.errors import CheckpointError
from tugline._base.source import is_library, names_read_by
from tugline._storage.files import checksum_of

# This maps each subject, such as a module, to its aspects. An aspect that only one side has is
# ignored, since another release of Python or of a library may not have it.
Identity = dict[str, dict[str, str]]

_CODE = f"code (Python {sys.version_info.major}.{sys.version_info.minor})"
_DEVICES = ("cpu", "cuda", "meta")
_FILLERS = ("NOP", "EXTENDED_ARG")
_MAX_NAMED = 5


def describe(
    model: nn.Module, loss_fn: object = None, args: Mapping[str, Any] | None = None
) -> Identity:
    identity = {
        f"the module {path}" if path else "the model": _of_module(module)
        for path, module in model.named_modules()
    }
    if loss_fn is not None:
        identity["the loss"] = _Description(set(map(id, model.modules()))).of(loss_fn)
    return identity | {f"[args] {key}": {"": repr(value)} for key, value in (args or {}).items()}


def differences(saved: list[Identity], now: Identity) -> str:
    """Describes the differences, or returns "". A value may match any identity in `saved`."""
    found = []
    for subject in saved[0] | now if saved else ():
        before = [each.get(subject) for each in saved]
        if subject not in now:
            found += [f"{subject} is gone"] * (None not in before)
        elif not any(before):
            found.append(f"{subject} is new")
        else:
            found += _changes(subject, [each for each in before if each], now[subject])[:1]
    more = f", and {len(found) - _MAX_NAMED} more" if len(found) > _MAX_NAMED else ""
    return "; ".join(found[:_MAX_NAMED]) + more


def other_experiment(folder: Path, changes: str, is_job: bool) -> CheckpointError:
    return CheckpointError(
        f"{folder} is of another experiment: {changes}. Name another folder to start anew, or "
        f"{how_to_accept(is_job)} to go on from it"
    )


def how_to_accept(is_job: bool) -> str:
    if is_job:
        return "set accept_changes = true in [checkpoint]"
    return "pass Recovery(accept_changes=True)"


def _changes(subject: str, before: list[dict[str, str]], now: dict[str, str]) -> list[str]:
    changes = []
    for aspect, value in now.items():
        known = [each[aspect] for each in before if aspect in each]
        if known and value not in known:
            member = aspect.removesuffix(_CODE).strip()
            name = f"{member} of {subject}" if member else subject
            if aspect.endswith(_CODE):
                changes.append(f"the code of {name} has changed")
            else:
                changes.append(f"{name} is {value:.60} and was {known[0]:.60}")
    return changes


def _of_module(module: nn.Module) -> dict[str, str]:
    description = _Description(set())
    description.add_object("", module)
    return description.aspects


class _Description:
    """Describes an object, following the user's functions into those that they name."""

    def __init__(self, seen: set[int]) -> None:
        self.aspects: dict[str, str] = {}
        self._seen = seen

    def of(self, value: object) -> dict[str, str]:
        self._add("", value)
        return self.aspects

    def add_object(self, name: str, value: object) -> None:
        kind = type(value)
        self.aspects[name] = f"a {kind.__name__}"
        for method in ("forward", "__call__"):
            if _is_users(function := inspect.getattr_static(kind, method, None)):
                self._add(_joined(name, method), function)
        for key, member in getattr(value, "__dict__", {}).items():
            is_setting = not key.startswith("_") and key not in ("training", "forward")
            if is_setting and (_is_plain(member) or inspect.isroutine(member)):
                self._add(_joined(name, key), member)

    def _add(self, name: str, value: object) -> None:
        if _is_plain(value):
            self.aspects[name] = repr(value)
        elif isinstance(value, functools.partial):
            self._add(name, value.func)
            for key, argument in (*enumerate(value.args), *value.keywords.items()):
                self._add(_joined(name, key), argument)
        elif isinstance(value, MethodType) and _is_users(value.__func__):
            self._add_function(name, value.__func__, value.__self__)
        elif _is_users(value):
            self._add_function(name, value)
        elif inspect.isroutine(value) or isinstance(value, type):
            self.aspects[name] = getattr(value, "__name__", "a function")
        elif callable(value) and self._is_new(value):
            modules = value.named_modules(prefix=name) if isinstance(value, nn.Module) else None
            for path, each in modules or [(name, value)]:
                self.add_object(path, each)

    def _add_function(self, name: str, given: Any, owner: object = None) -> None:
        function = inspect.unwrap(given, stop=_is_users_code)
        code = function.__code__
        self.aspects.setdefault(name, "a function")
        self.aspects[f"{name} {_CODE}".strip()] = _digest(code)
        if not self._is_new(function):
            return
        keywords = function.__kwdefaults__ or {}
        for key, default in (*enumerate(function.__defaults__ or ()), *keywords.items()):
            self._add(_joined(name, f"default {key}"), default)
        global_names, attributes = names_read_by(code)
        read = {key: function.__globals__.get(key) for key in global_names} | {"self": owner}
        for key, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            with suppress(ValueError):  # The cell is not assigned yet.
                read[key] = cell.cell_contents
        for key, value in list(read.items()):
            # This covers reads such as `args.weight`, or a method of `self`.
            if not isinstance(value, nn.Module | Tensor) and not _is_plain(value):
                for member in sorted(attributes):
                    read[f"{key}.{member}"] = inspect.getattr_static(value, member, None)
        for key, value in read.items():
            # An int here is as likely to count epochs as to be a hyperparameter.
            if value is not None and type(value) is not int:
                self._add(_joined(name, key), value)

    def _is_new(self, value: object) -> bool:
        is_new = id(value) not in self._seen
        self._seen.add(id(value))
        return is_new


def _joined(name: str, key: object) -> str:
    return f"{name}.{key}" if name else str(key)


def _is_users(function: object) -> bool:
    """Whether it is the user's function, even behind a library's decorator."""
    return isinstance(function, FunctionType) and _is_users_code(
        inspect.unwrap(function, stop=_is_users_code)
    )


def _is_users_code(function: object) -> bool:
    return isinstance(function, FunctionType) and not is_library(function.__code__.co_filename)


def _is_plain(value: object) -> bool:
    if type(value) is tuple:
        return all(map(_is_plain, value))
    if type(value) is str:
        return value.isidentifier() and value not in _DEVICES
    return value is None or type(value) in (bool, int, float)


@functools.lru_cache(maxsize=1024)
def _digest(code: CodeType) -> str:
    """Hashes the instructions, without the names of local variables and the lengths of jumps."""
    parts = []
    for instruction in dis.get_instructions(code):
        argument = instruction.argval
        if isinstance(argument, CodeType):
            argument = _digest(argument)
        elif isinstance(argument, frozenset):
            argument = sorted(map(repr, argument))
        elif instruction.opcode in dis.haslocal:
            argument = instruction.arg
        elif instruction.opcode in dis.hasjrel:
            argument = None
        elif instruction.opname == "KW_NAMES":
            argument = code.co_consts[instruction.arg or 0]
        if instruction.opname not in _FILLERS:
            parts.append((instruction.opname, argument))
    return checksum_of(ascii(parts).encode())
