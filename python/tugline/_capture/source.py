"""Tells the user's code from its libraries, and finds its lines and the names it reads."""

import dis
import functools
import linecache
import site
import sysconfig
from collections.abc import Iterable
from pathlib import Path
from types import CodeType, FrameType

import torch

_FRAMEWORK = (f"{Path(torch.__file__).parent}/", f"{Path(__file__).parents[1]}/")
_LIBRARIES = (
    *_FRAMEWORK,
    *(f"{sysconfig.get_path(name)}/" for name in ("stdlib", "purelib", "platlib")),
    *(f"{folder}/" for folder in (*site.getsitepackages(), site.getusersitepackages())),
    "<frozen ",
)
_STANDARD_LIBRARY = (f"{sysconfig.get_path('stdlib')}/", "<frozen ")

Frames = Iterable[tuple[FrameType, int]]


def is_library(file: str) -> bool:
    # Another environment's packages may be in reach too, by PYTHONPATH or a .pth file.
    return file.startswith(_LIBRARIES) or "/site-packages/" in file or "/dist-packages/" in file


@functools.cache
def is_framework(file: str) -> bool:
    """torch, tugline or Python itself: no model is written there, so no message points there."""
    is_python = file.startswith(_STANDARD_LIBRARY) and "-packages/" not in file
    return is_python or file.startswith(_FRAMEWORK)


def location(frames: Frames) -> str:
    """The "file:line" of the first of `frames` that belongs to the model or the loss."""
    for frame, line in frames:
        if not is_framework(frame.f_code.co_filename):
            return printable(f"{frame.f_code.co_filename}:{line}")
    return ""


def quote(place: str) -> str:
    """The source at a "file:line", on a line of its own, if it can be read."""
    file, _, line = place.rpartition(":")
    text = linecache.getline(file, int(line)).strip() if line.isdigit() else ""
    return f"\n    {text}" if text else ""


def printable(text: str) -> str:
    """Protobuf takes only UTF-8, and a file's name need not be."""
    return text.encode(errors="backslashreplace").decode()


@functools.lru_cache(maxsize=4096)
def names_read_by(code: CodeType) -> tuple[tuple[str, ...], frozenset[str]]:
    """The globals and the attributes that `code` may read, in nested functions too."""
    global_names: dict[str, None] = {}
    attributes = set()
    for instruction in dis.get_instructions(code):
        if instruction.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
            global_names[instruction.argval] = None
        elif instruction.opname in ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR"):
            attributes.add(instruction.argval)
    for constant in code.co_consts:
        if isinstance(constant, str):  # As in getattr(config, "dropout").
            attributes.add(constant)
        elif isinstance(constant, CodeType):
            nested_globals, nested_attributes = names_read_by(constant)
            global_names.update(dict.fromkeys(nested_globals))
            attributes |= nested_attributes
    return tuple(global_names), frozenset(attributes)
