"""A function with a gradient of the user's own."""

import inspect
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import Function

from tugline._base.errors import CaptureError, UnsupportedError
from tugline._base.source import location
from tugline._base.torch_private import (
    CallbackContext,
    tree_flatten,
    tree_leaves,
    tree_map_only,
    tree_unflatten,
)
from tugline._capture.blocks import Message
from tugline._capture.cond import as_seen_here
from tugline._capture.gradients import ContextProxy, Method
from tugline._capture.pytrees import tensors_in
from tugline._capture.recorder import Recorder


class PyLayerValueError(CaptureError, ValueError):
    pass


class PyLayerTypeError(CaptureError, TypeError):
    pass


class PyLayerCountError(CaptureError, AssertionError):
    pass


def static_pylayer(
    forward_fn: Callable[..., Any],
    inputs: Sequence[Any],
    backward_fn: Callable[..., Any] | None = None,
    name: str | None = None,
) -> Any:
    """Return ``forward_fn(*inputs)``, with ``backward_fn`` in place of its gradient.

    ``forward_fn`` returns a tensor, a tree of tensors or nothing. ``backward_fn`` takes one
    gradient for each of those tensors, and returns one for each tensor in ``inputs``; None stands
    for zeros. If the first parameter of either is called ``ctx``, it gets an object with
    ``save_for_backward(*tensors)`` and ``saved_tensor()``. In a captured model this is one op, with
    a block for each function. ``name`` appears in errors.

    Raises:
        ValueError: A gradient is wanted and ``backward_fn`` is None, or one has the wrong shape.
        TypeError: ``backward_fn`` does not take one gradient for each output.
        AssertionError: It does not return one for each tensor input.

        Each is also a ``tugline.CaptureError``.
    """
    layer = _Layer(
        forward_fn, backward_fn, f"static_pylayer {name!r}" if name else "static_pylayer"
    )
    if Recorder.current():
        layer.place = location(traceback.walk_stack(sys._getframe()))
    layer.check_arguments(inputs)
    if backward_fn is None:
        return _without_backward(layer, inputs)
    leaves, tree = tree_flatten(list(inputs))
    call = _Call(layer, tree)
    outputs = _WithBackward.apply(call, *map(as_seen_here, leaves))
    return tree_unflatten(outputs, call.outputs)


@dataclass
class _Layer:
    forward_fn: Callable[..., Any]
    backward_fn: Any
    label: str
    # The user's "file:line", which a backward pass no longer has on its stack.
    place: str = ""

    def forward(self, ctx: Any, *inputs: Any) -> Any:
        return self.forward_fn(*_context_for(self.forward_fn, ctx), *inputs)

    def backward(self, ctx: Any, *gradients: Tensor) -> Any:
        return self.backward_fn(*_context_for(self.backward_fn, ctx), *gradients)

    def error(self, kind: type[CaptureError], problem: str) -> Exception:
        reason = f"{self.label}: {problem}"
        return UnsupportedError(reason, self.place, kind) if Recorder.current() else kind(reason)

    def check_arguments(self, inputs: object) -> None:
        if not callable(self.forward_fn) or not (
            self.backward_fn is None or callable(self.backward_fn)
        ):
            raise self.error(PyLayerTypeError, "forward_fn and backward_fn must be functions")
        if not isinstance(inputs, list | tuple):
            raise self.error(
                PyLayerTypeError, f"inputs must be a list, as in [x], not a {type(inputs).__name__}"
            )

    def check_parameters(self, outputs: int) -> None:
        if (signature := _signature(self.backward_fn)) is None:
            return
        try:
            signature.bind(*_context_for(self.backward_fn, None), *range(outputs))
        except TypeError:
            raise self.error(
                PyLayerTypeError,
                f"backward_fn{signature} must take one gradient for each output tensor, and "
                f"forward_fn returns {outputs}",
            ) from None

    def check_gradients(self, gradients: list[Any], shapes: list[torch.Size]) -> None:
        if len(gradients) != len(shapes):
            raise self.error(
                PyLayerCountError,
                f"backward_fn must return one gradient for each of the {len(shapes)} input "
                f"tensors, and returns {len(gradients)}",
            )
        for index, (gradient, shape) in enumerate(zip(gradients, shapes, strict=True)):
            if not isinstance(gradient, Tensor | None):
                problem = f"gradient {index} is a {type(gradient).__name__}, not a tensor or None"
                raise self.error(PyLayerTypeError, problem)
            if gradient is not None and gradient.shape != shape:
                raise self.error(
                    PyLayerValueError,
                    f"gradient {index} has shape {tuple(gradient.shape)}, and its input "
                    f"{tuple(shape)}",
                )


@dataclass
class _Call:
    """Autograd takes and gives flat tuples, so these say how they nest."""

    layer: _Layer
    inputs: Any
    outputs: Any = None


class _WithBackward(Function):
    @staticmethod
    def forward(ctx: Any, call: _Call, *leaves: Any) -> tuple[Any, ...]:
        layer, inputs = call.layer, tree_unflatten(leaves, call.inputs)
        with _block("tugline::pylayer") as recorder:
            result = _forward(recorder, layer, ctx, inputs)
        outputs, call.outputs = tree_flatten(result)
        layer.check_parameters(len(tensors_in(outputs)))
        ctx._tugline_layer = layer
        ctx._tugline_is_tensor = [isinstance(output, Tensor) for output in outputs]
        ctx._tugline_inputs = {
            1 + i: (x.shape, x.dtype, x.device)
            for i, x in enumerate(leaves)
            if isinstance(x, Tensor)
        }
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *flat: Any) -> tuple[Tensor | None, ...]:
        layer, inputs = ctx._tugline_layer, ctx._tugline_inputs
        incoming = [
            g for g, is_tensor in zip(flat, ctx._tugline_is_tensor, strict=True) if is_tensor
        ]
        by_position: list[Tensor | None] = [None] * len(ctx.needs_input_grad)
        with _block("tugline::pylayer_grad") as recorder:
            if recorder is None:
                result = layer.backward(ctx, *incoming)
            else:
                method = Method(recorder, f"the backward_fn of {layer.label}", layer, "backward")
                result = method.backward(layer.backward, ctx, incoming)
            gradients = tree_leaves(result)
            layer.check_gradients(gradients, [shape for shape, *_ in inputs.values()])
            for gradient, (i, (shape, dtype, device)) in zip(
                gradients, inputs.items(), strict=True
            ):
                if ctx.needs_input_grad[i] and gradient is None:
                    by_position[i] = torch.zeros(shape, dtype=dtype, device=device)
                elif ctx.needs_input_grad[i]:
                    by_position[i] = gradient
        return tuple(by_position)


def _without_backward(layer: _Layer, inputs: Sequence[Any]) -> Any:
    for index, value in enumerate(inputs):
        if torch.is_grad_enabled() and any(x.requires_grad for x in tensors_in(value)):
            raise layer.error(
                PyLayerValueError,
                f"inputs[{index}]{_parameter_name(layer.forward_fn, index)} requires grad, and "
                "there is no backward_fn. Give one, or detach the input",
            )
    with _block("tugline::pylayer") as recorder:
        result = _forward(recorder, layer, CallbackContext(), inputs)

    def refuse(_: object) -> None:
        raise layer.error(
            PyLayerValueError,
            "a gradient is wanted for what forward_fn uses, and there is no backward_fn. Give one, "
            "or detach the result",
        )

    def guarded(output: Tensor) -> Tensor:
        if output.requires_grad and (node := (output := output.clone()).grad_fn):
            node.register_prehook(refuse)
        return output

    return tree_map_only(Tensor, guarded, result)


def _forward(recorder: Recorder | None, layer: _Layer, ctx: Any, inputs: Sequence[Any]) -> Any:
    if recorder is None:
        return layer.forward(ctx, *inputs)
    method = Method(recorder, f"the forward_fn of {layer.label}", layer, "forward")
    method.may_call_back = True
    return method.filling(layer.forward, ctx, inputs, {})


@contextmanager
def _block(kind: str) -> Iterator[Recorder | None]:
    if (recorder := Recorder.current()) is None:
        yield None
        return
    ops: list[Message] = []
    with recorder.block(ops):
        yield recorder
    recorder.append_blocks(kind, [ops])


def _signature(function: Callable[..., Any]) -> inspect.Signature | None:
    try:
        return inspect.signature(function.forward if isinstance(function, nn.Module) else function)
    except ValueError:  # As for torch.tanh.
        return None


def _parameter_names(function: Callable[..., Any]) -> list[str]:
    return list(signature.parameters) if (signature := _signature(function)) else []


def _context_for(function: Callable[..., Any], ctx: Any) -> list[ContextProxy]:
    if _parameter_names(function)[:1] != ["ctx"]:
        return []
    return [ContextProxy(ctx, saved_tensor=lambda: tuple(ctx.saved_tensors))]


def _parameter_name(function: Callable[..., Any], index: int) -> str:
    names = _parameter_names(function)[len(_context_for(function, None)) :]
    return f" ({names[index]})" if index < len(names) else ""
