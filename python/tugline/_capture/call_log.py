"""Notes the torch functions that a forward pass calls, so that two captures can be compared.

Below those functions, torch chooses its ops by sizes and strides.
"""

from dataclasses import dataclass, field
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode

from tugline._base.torch_private import tree_leaves
from tugline._capture.recorder import Recorder


@dataclass
class Call:
    # The function's name, the module and the user's line.
    key: tuple[str, str, str]
    numbers: list[Any] = field(default_factory=list)
    # The variables that it returns. None stands for a tensor that no op has used.
    results: list[int | None] = field(default_factory=list)


class CallLog(TorchFunctionMode):
    """An op's `call` is an index into `calls`. The ops between two functions count as a call."""

    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self._recorder = recorder
        self.calls = [Call(("", "", ""))]

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        recorder, kwargs = self._recorder, kwargs or {}
        between, ops = recorder.call, len(recorder.forward_ops)
        recorder.call = len(self.calls)
        try:
            result = func(*args, **kwargs)
        except BaseException:
            self.calls.append(Call(("failed", "", "")))
            recorder.call = between
            raise
        tensors = [leaf for leaf in tree_leaves(result) if isinstance(leaf, Tensor)]
        if not tensors and len(recorder.forward_ops) == ops:
            recorder.call = between
            return result
        key = getattr(func, "__name__", ""), recorder.module, recorder.place()
        numbers = [x for x in tree_leaves((args, kwargs)) if type(x) in (bool, int, float, str)]
        self.calls.append(Call(key, numbers, [*map(recorder.table.known_variable, tensors)]))
        self.calls.append(Call((f"after {key[0]}", *key[1:])))
        recorder.call = len(self.calls) - 1
        return result
