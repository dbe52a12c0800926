"""Records a call of code that cannot be traced, as an op that calls it back on its node."""

import pickle
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from tugline._base.errors import NeedsPythonError, UnsupportedError
from tugline._base.torch_private import (
    DisableTorchFunction,
    forget_known_value,
    tree_flatten,
    tree_unflatten,
    version_of,
)
from tugline._capture import callback, patches
from tugline._capture.blocks import list_of
from tugline._capture.callback import Input, Layout, Signature
from tugline._capture.pickling import FunctionPickler, LoadedFunction
from tugline._capture.python_randomness import python_randomness_put_back
from tugline._capture.recorder import Recorder


@dataclass
class CallEffects:
    """What a call returns, and the tensors that it changes."""

    result: Any
    written: Sequence[Tensor] = ()


@dataclass
class PythonCall:
    name: str
    function: Callable[..., Any]
    args: Sequence[Any]
    kwargs: dict[str, Any] = field(default_factory=dict)
    gives_gradients: bool = False
    # The type of device that the function is written for. By default it is the script's.
    device: str | None = None

    def record(self, recorder: Recorder, declared: CallEffects | None = None) -> Any:
        """Returns fake results. Unless they are `declared`, a trial run on copies finds them."""
        with patches.suspended(), DisableTorchFunction():
            return _Recording(recorder, self).finish(declared)


def callback_device(recorder: Recorder) -> str:
    return "cuda" if recorder.target.is_cuda_script else "cpu"


class _Recording:
    def __init__(self, recorder: Recorder, call: PythonCall) -> None:
        self._recorder = recorder
        device = call.device or callback_device(recorder)
        pickler = FunctionPickler(device)
        try:
            self._function = pickler.dump_function(call.function)
            function_has_tensors = bool(pickler.tensors)
            self._arguments = pickler.dump_arguments(call.args, call.kwargs)
        except Exception as error:
            raise UnsupportedError(
                f"{call.name} cannot be traced, so a node must be sent a copy of it and of all "
                f"that it refers to, and that fails: {error}. Make that object inside the function"
            ) from error
        self._tensors = pickler.tensors
        self._inputs = [recorder.table.fake_of(tensor) for tensor in self._tensors]
        self._variables = [recorder.table.variable(tensor) for tensor in self._inputs]
        autocasts = torch.is_autocast_enabled(device)
        self._signature = Signature(
            call.name,
            requires_grad=[tensor.requires_grad for tensor in self._tensors],
            autocast=torch.get_autocast_dtype(device) if autocasts else None,
            gives_gradients=call.gives_gradients,
            function_has_tensors=function_has_tensors,
            written=[],
            results=[],
            device=device,
            on_host=tuple(i for i, t in enumerate(self._inputs) if t.is_cpu or device == "cpu"),
        )

    def finish(self, declared: CallEffects | None) -> Any:
        recorder, signature = self._recorder, self._signature
        if declared is None:
            with python_randomness_put_back():
                effects, inputs = recorder.examples.run(self._try_out, self._inputs)
        else:
            effects, inputs = declared, self._inputs

        written = {id(tensor) for tensor in effects.written}
        signature.written = [i for i, tensor in enumerate(inputs) if id(tensor) in written]
        changed = {id(inputs[index]): Input(index) for index in signature.written}
        leaves, tree = tree_flatten(effects.result)
        signature.results = [changed.get(id(leaf)) or self._expect(leaf) for leaf in leaves]
        results = [self._fake_result(*each) for each in zip(signature.results, leaves, strict=True)]
        made = [r for r, e in zip(results, signature.results, strict=True) if isinstance(e, Layout)]
        self._append(made)

        if declared is None:
            recorder.examples.know(results, leaves)
        else:
            recorder.examples.calls.append((self._run, (self._inputs,), {}, results))
        return tree_unflatten(results, tree)

    def _run(self, values: list[Tensor]) -> Any:
        tensors = callback.detached(values, self._signature)
        result = self._invoke(tensors)
        callback.write_back(values, tensors, self._signature.written)
        return result

    def _invoke(self, tensors: list[Tensor]) -> Any:
        function = LoadedFunction(self._function, tensors)
        return callback.invoke(function, self._arguments, tensors, self._signature)

    def _try_out(self, values: list[Tensor]) -> tuple[CallEffects, list[Tensor]]:
        """Returns the effects, and the tensors that the call got."""
        tensors = callback.detached(values, self._signature)
        before = [_bits(tensor) for tensor in tensors]
        result = self._invoke(tensors)
        leaves = (t for t, f in zip(tensors, self._tensors, strict=True) if f.is_leaf)
        if any(tensor.grad is not None for tensor in leaves):
            raise NeedsPythonError(
                f"{self._signature.name} runs as a callback, and adds to a parameter's .grad by "
                "itself. Pass the parameter as an input, and return its gradient"
            )
        # A write through NumPy does not bump the version counter.
        written = [
            index
            for index, (tensor, bits) in enumerate(zip(tensors, before, strict=True))
            if version_of(tensor) or not torch.equal(_bits(tensor), bits)
        ]
        callback.write_back(values, tensors, written)
        return CallEffects(result, [tensors[index] for index in written]), tensors

    def _expect(self, leaf: object) -> object:
        if isinstance(leaf, Tensor) and leaf.layout == torch.strided and not leaf.is_meta:
            with self._recorder.unrecorded():
                like = self._recorder.table.fake_like(leaf)
                strides = torch.empty_like(like).stride()
            return Layout(tuple(leaf.shape), strides, leaf.dtype)
        if leaf is None or isinstance(leaf, bool | int | float | complex | str):
            return leaf
        raise UnsupportedError(
            f"{self._signature.name} runs as a callback, so it must return dense tensors "
            f"or plain values, and it returns a {type(leaf).__name__}"
        )

    def _fake_result(self, expected: object, leaf: Any) -> Any:
        if isinstance(expected, Input):
            return self._tensors[expected.index]
        if not isinstance(expected, Layout):
            return expected
        device = self._recorder.target.place(leaf.device)
        with self._recorder.unrecorded():
            return torch.empty_strided(
                expected.shape, expected.strides, dtype=expected.dtype, device=device
            )

    def _append(self, results: list[Tensor]) -> None:
        recorder = self._recorder
        for index in self._signature.written:
            forget_known_value(self._inputs[index])
        pickles = self._function, self._arguments, pickle.dumps(self._signature)
        is_on_host = self._signature.device == "cpu"
        recorder.append(
            {
                "type": callback.OP_TYPE if is_on_host else callback.GPU_OP_TYPE,
                "arguments": [*map(recorder.table.constant, pickles), list_of(self._variables)],
                "writes": [self._variables[index] for index in self._signature.written],
                "results": [{"list": {"items": [recorder.table.result(r) for r in results]}}],
                "random_ordinal": recorder.random_ordinals.next(),
            }
        )


def _bits(tensor: Tensor) -> Tensor:
    copy = tensor.detach().clone(memory_format=torch.contiguous_format)
    return copy.reshape(-1).view(torch.uint8)
