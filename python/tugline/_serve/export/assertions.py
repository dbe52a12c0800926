"""Turns a model's checks of its inputs' values into guards, which refuse with the model's words."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tugline._base.torch_private import TENSOR_CHECK, FakeTensor
from tugline._capture import patches
from tugline._capture.recorder import Recorder

INPUTS_REFUSED = "the model refuses these inputs: "


def require(condition: Tensor, message: str) -> None:
    """Has the program that is being captured, if there is one, fail unless all of it holds."""
    if recorder := Recorder.current():
        recorder.append_guard(condition.all(), b"\1", "", recorder.place())
        recorder.ops[-1]["arguments"][2] = {"text": INPUTS_REFUSED + message}


def intercept(hides_values: bool) -> None:
    """With `hides_values`, a number that is formatted for a message is shown as "?". To read it
    would tie the program to the example's.
    """
    check = getattr(torch, TENSOR_CHECK)
    format_tensor: Callable[[Tensor, str], str] = Tensor.__format__

    def guard(kind: Any, condition: Tensor, message: Callable[[], str] | None = None) -> None:
        recorder = Recorder.current()
        if recorder and recorder.is_unconditional():
            require(condition, str(message()) if message else "a check has failed")
        else:
            check(kind, condition, message)

    def hide(tensor: Tensor, form: str) -> str:
        is_ours = isinstance(tensor, FakeTensor) and Recorder.current()
        return "?" if is_ours else format_tensor(tensor, form)

    patches.replace(torch, TENSOR_CHECK, guard)
    if hides_values:
        patches.replace(Tensor, "__format__", hide)
