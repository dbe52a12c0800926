"""What `sizes` needs from the `Recorder` that owns it."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol

from torch import Tensor

from tugline._base.torch_private import OpOverload
from tugline._capture.blocks import Message
from tugline._capture.examples import Examples


class Variables(Protocol):
    def variable(self, tensor: Tensor) -> int: ...
    def result(self, fake: Tensor) -> Message: ...


class OpRecorder(Protocol):
    examples: Examples

    @property
    def table(self) -> Variables: ...
    def place(self) -> str: ...
    def unrecorded(self) -> AbstractContextManager[object]: ...
    def append(self, record: Message) -> None: ...
    def append_guard(
        self, tensor: Tensor, expected: bytes, reason: str, place: str, **about: Any
    ) -> None: ...
    def record(
        self, op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any], infer: Callable[..., Any]
    ) -> Any: ...
