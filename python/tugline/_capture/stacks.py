"""The user's functions that are running at some point of a capture."""

from collections.abc import Callable
from types import CodeType, FunctionType
from typing import NamedTuple, TypeVar

from torch import nn

from tugline._base.source import Frames, is_framework, printable

Result = TypeVar("Result")


class Frame(NamedTuple):
    code: CodeType
    # The "file:line" that it is running.
    place: str
    is_calling_a_module: bool = False


# The innermost frame comes first.
Stack = tuple[Frame, ...]


_CALL = (lambda frame, function: function()).__code__.replace(co_name="<called from>")


def outermost(function: Callable[[], Result]) -> Result:
    """Calls the user's code. A stack ends here, and so leaves out the caller of `step`."""
    return function()


def called_from(frame: Frame, function: Callable[[], Result]) -> Result:
    """Calls `function` on behalf of a frame that ran elsewhere, whose line it then seems to be."""
    file, _, line = frame.place.rpartition(":")
    code = _CALL.replace(co_filename=file, co_firstlineno=int(line or 1))
    result: Result = FunctionType(code, {})(frame, function)
    return result


def stack_of(frames: Frames) -> Stack:
    """`frames` go from the innermost outwards."""
    stack, is_calling = [], False
    for frame, line in frames:
        code = frame.f_code
        if code is outermost.__code__:
            break
        if code.co_name == _CALL.co_name:
            stack.append(frame.f_locals["frame"])
        elif not is_framework(code.co_filename):
            stack.append(Frame(code, printable(f"{code.co_filename}:{line}"), is_calling))
        else:
            is_calling |= code is nn.Module.__call__.__code__
            continue
        is_calling = False
    return tuple(stack)
