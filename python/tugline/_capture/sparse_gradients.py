"""Captures an embedding's sparse gradient as a dense one, which fake tensors support, and then
restores the sparse kernels.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from tugline._capture import blocks
from tugline._capture.blocks import Message
from tugline._capture.recorder import Recorder

_LOOKUP = "aten::embedding_dense_backward"
_BAG = "aten::_embedding_bag_backward"
_BAG_SPARSE_ARGUMENT = 9
_SUM, _ACCUMULATE, _DETACH = "aten::add.Tensor", "aten::add_.Tensor", "aten::detach"


class SparseEmbeddings(TorchFunctionMode):
    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self._recorder = recorder
        # These are the positions of the forward ops, which their backward ops share.
        self._positions: set[int] = set()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func not in (functional.embedding, functional.embedding_bag) or not kwargs.get("sparse"):
            return func(*args, **kwargs)
        before = len(self._recorder.ops)
        result = func(*args, **{**kwargs, "sparse": False})
        # torch has no sparse kernel for these two.
        if not kwargs.get("scale_grad_by_freq") and kwargs.get("mode") != "max":
            self._positions.update(op["position"] for op in self._recorder.ops[before:])
        return result

    def restore(self, is_wanted: Callable[[Tensor], bool]) -> None:
        """Restores the wanted parameters' sparse kernels, where autograd only sums the gradient."""
        recorder = self._recorder
        sparse: set[int] = set()
        for index, op in enumerate(recorder.ops):
            if op["type"] in (_LOOKUP, _BAG) and op["position"] in self._positions:
                parameter = _destination(recorder, index)
                if parameter is not None and is_wanted(recorder.state[parameter]):
                    _use_sparse_kernel(op)
                    sparse.add(_result(op))
            elif op["type"] in (_SUM, _DETACH) and op["arguments"][0].get("variable") in sparse:
                if op["type"] == _SUM:
                    # Autograd adds in this order, and the order decides the bits.
                    op["arguments"][:2] = op["arguments"][1::-1]
                if op["arguments"][0]["variable"] in sparse:
                    sparse.add(_result(op))
        for variable in sparse:
            recorder.variables[variable]["sparse"] = True
        for index, gradient in enumerate(recorder.variables):
            if sparse and "parameter" in gradient and _is_sum_of(recorder.ops, index, sparse):
                parameter_fields = recorder.variables[gradient["parameter"]]
                parameter_fields["has_sparse_gradient"] = True
                gradient.update(sparse=True, name=f"{parameter_fields['name']}@SPARSE_GRAD")


def _result(op: Message) -> int:
    return int(op["results"][0]["variable"])


def _use_sparse_kernel(op: Message) -> None:
    if op["type"] == _LOOKUP:
        op["type"] = "aten::embedding_sparse_backward"
    else:
        op["arguments"][_BAG_SPARSE_ARGUMENT] = {"boolean": True}


def _destination(recorder: Recorder, index: int) -> int | None:
    """The parameter to whose gradient that op's result is added, if nothing else reads it."""
    carriers, parameter = {_result(recorder.ops[index])}, None
    for op in recorder.ops[index + 1 :]:
        if not carriers & blocks.read_by([op]):
            continue
        if op["type"] in (_SUM, _DETACH):
            carriers.add(_result(op))
        elif op["type"] == _ACCUMULATE and "parameter" in recorder.variables[op["writes"][0]]:
            parameter = int(recorder.variables[op["writes"][0]]["parameter"])
        else:
            return None
    return parameter


def _is_sum_of(ops: list[Message], gradient: int, terms: set[int]) -> bool:
    users = [op for op in ops if gradient in blocks.read_by([op])]
    return bool(users) and all(
        op["type"] == _ACCUMULATE and op["arguments"][1].get("variable") in terms for op in users
    )
