"""Tells the user's code from its libraries, and finds its lines and the names it reads."""

import dis
import functools
import itertools
import linecache
import site
import sys
import sysconfig
import traceback
import warnings
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from types import CodeType, FrameType
from typing import NamedTuple

import torch

_FRAMEWORK = (f"{Path(torch.__file__).parent}/", f"{Path(__file__).parents[1]}/")
_LIBRARIES = (
    *_FRAMEWORK,
    *(f"{sysconfig.get_path(name)}/" for name in ("stdlib", "purelib", "platlib")),
    *(f"{folder}/" for folder in (*site.getsitepackages(), site.getusersitepackages())),
    "<frozen ",
)
_STANDARD_LIBRARY = (f"{sysconfig.get_path('stdlib')}/", "<frozen ")
_LOADS = ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR", "LOAD_DEREF", "LOAD_GLOBAL", "LOAD_NAME")
_LONGEST_STATEMENT = 32

Frames = Iterable[tuple[FrameType, int]]


def is_library(file: str) -> bool:
    # PYTHONPATH or a .pth file may add another environment's packages.
    return file.startswith(_LIBRARIES) or "/site-packages/" in file or "/dist-packages/" in file


@functools.cache
def is_framework(file: str) -> bool:
    """Whether the file is part of torch, tugline or Python. Messages never point into those."""
    is_python = file.startswith(_STANDARD_LIBRARY) and "-packages/" not in file
    return is_python or file.startswith(_FRAMEWORK)


def location(frames: Frames) -> str:
    """The "file:line" of the first of `frames` that belongs to the model or the loss."""
    for frame, line in frames:
        if not is_framework(frame.f_code.co_filename):
            return printable(f"{frame.f_code.co_filename}:{line}")
    return ""


def running_line(stop_at: Collection[int] = ()) -> str:
    """The `location` of the caller's stack, above any frame whose code has one of those ids."""
    frame: FrameType | None = sys._getframe(1)
    # This runs for each op, and `traceback` would compute the line of each frame that it passes.
    while frame is not None and id(code := frame.f_code) not in stop_at:
        if not is_framework(code.co_filename):
            return printable(f"{code.co_filename}:{frame.f_lineno}")
        frame = frame.f_back
    return ""


def quote(place: str) -> str:
    """The source at a "file:line", on a line of its own, if it can be read."""
    file, _, line = place.rpartition(":")
    text = linecache.getline(file, int(line)).strip() if line.isdigit() else ""
    return f"\n    {text}" if text else ""


def warn(message: str) -> None:
    """Issues a warning that points at the user's call of tugline."""
    frames = (frame.f_code.co_filename for frame, _ in traceback.walk_stack(sys._getframe()))
    warnings.warn(message, stacklevel=1 + len(list(itertools.takewhile(is_framework, frames))))


def printable(text: str) -> str:
    """Protobuf takes only UTF-8, and a file's name need not be."""
    return text.encode(errors="backslashreplace").decode()


@functools.lru_cache(maxsize=4096)
def names_read_by(code: CodeType) -> tuple[tuple[str, ...], frozenset[str]]:
    """The globals and the attributes that `code` may read, in nested functions too."""
    global_names: dict[str, None] = {}
    attributes = set()
    for instruction in dis.get_instructions(code):
        if instruction.opname in ("LOAD_GLOBAL", "LOAD_NAME", "STORE_GLOBAL"):
            global_names[instruction.argval] = None
        elif instruction.opname in ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR"):
            attributes.add(instruction.argval)
    for constant in code.co_consts:
        if isinstance(constant, str):  # This covers getattr(config, "dropout").
            attributes.add(constant)
        elif isinstance(constant, CodeType):
            nested_globals, nested_attributes = names_read_by(constant)
            global_names.update(dict.fromkeys(nested_globals))
            attributes |= nested_attributes
    return tuple(global_names), frozenset(attributes)


class Uses(NamedTuple):
    """The attributes and variables that some code names."""

    read: frozenset[str]
    # These are the names that the code assigns, appends to or increments.
    written: frozenset[str]
    added_to: frozenset[str]


@functools.lru_cache(maxsize=4096)
def uses_in(code: CodeType) -> Uses:
    """`calls += 1` and `log.append(x)` do not count as reads, since no result depends on them."""
    read: set[str] = set()
    written: set[str] = set()
    added_to: set[str] = set()
    for each in _with_nested(code):
        read |= {constant for constant in each.co_consts if isinstance(constant, str)}
        steps = [step for step in dis.get_instructions(each) if step.opname != "EXTENDED_ARG"]
        for index, step in enumerate(steps):
            if step.opname in ("STORE_ATTR", "STORE_DEREF", "STORE_GLOBAL"):
                written.add(step.argval)
            elif step.opname in _LOADS:
                (added_to if _only_adds(steps, index) else read).add(step.argval)
    return Uses(frozenset(read), frozenset(written | added_to), frozenset(added_to))


def _with_nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _with_nested(constant)


def _only_adds(steps: list[dis.Instruction], index: int) -> bool:
    load, *after = steps[index:][:_LONGEST_STATEMENT]
    if after and after[0].opname in _LOADS and after[0].argval == "append":
        return True
    # In `x.n += k`, the load of `n` and the addition both begin where the statement does.
    for step in after:
        if step.opname == "BINARY_OP" and step.argrepr in ("+=", "-="):
            own, whole = load.positions, step.positions
            is_target = own and whole and own[::2] == whole[::2]
            return bool(is_target) and after[0].opname not in ("COPY", "LOAD_ATTR", "LOAD_METHOD")
    return False
