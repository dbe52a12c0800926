"""Captures the methods of a gradient that the user wrote: traced if possible, else as callbacks.

The methods are the attributes `forward`, `setup_context` and `backward` of some owner, such as a
subclass of torch.autograd.Function.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from tugline._base.errors import CaptureError, Error, NeedsPythonError, UnsupportedError
from tugline._base.torch_private import CallbackContext, tree_leaves
from tugline._base.torch_private.library import CTX_PREFIX
from tugline._capture.callback import retain, retained
from tugline._capture.guards import InterceptReads
from tugline._capture.python_calls import PythonCall
from tugline._capture.python_randomness import (
    DRAWS_IN_PYTHON,
    RandomStates,
    python_randomness_put_back,
)
from tugline._capture.pytrees import tensors_in
from tugline._capture.recorder import Recorder

# Attributes of autograd's ctx with these prefixes are not the user's.
_NOT_THE_USERS = ("_tugline_", CTX_PREFIX)


class ContextProxy:
    """Forwards every attribute to autograd's `ctx`, except those in `own`."""

    def __init__(self, ctx: Any, **own: object) -> None:
        vars(self).update(own, _ctx=ctx)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._ctx, name)

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self._ctx, name, value)


class Method:
    def __init__(self, recorder: Recorder, label: str, owner: object, name: str) -> None:
        # Autograd cannot differentiate through a callback.
        self.may_call_back = not torch.is_grad_enabled()
        self._recorder = recorder
        self._label = label
        self._owner = owner
        self._name = name

    def without_context(self, trace: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        return self._traced_or(
            lambda: trace(*args, **kwargs), lambda: self._call(_plainly, args, kwargs)
        )

    def filling(self, trace: Callable[..., Any], ctx: Any, args: Any, kwargs: Any) -> Any:
        """Captures a `forward` or a `setup_context` that fills in `ctx`."""

        def call_back() -> Any:
            result, handle = self._call(_fill, ctx.needs_input_grad, args, kwargs)
            ctx._tugline_handle = handle
            # The context lives in one process, so no cut may part it from the backward callback.
            self._recorder.keep_on_one_stage(ctx)
            self._tell_autograd(ctx, handle, tree_leaves((args, kwargs, result)))
            return result

        return self._traced_or(lambda: trace(ctx, *args, **kwargs), call_back)

    def backward(self, trace: Callable[..., Any], ctx: Any, gradients: Sequence[Any]) -> Any:
        # Activation checkpointing lets the saved tensors be unpacked only once.
        unpacked = ContextProxy(ctx, saved_tensors=ctx.saved_tensors)

        def call_back(context: object) -> Any:
            # Naming the saved tensors tells the planner that the call reads them.
            saved = unpacked.saved_tensors
            return self._call(_backward, context, ctx.needs_input_grad, gradients, saved)

        def call_back_with_a_copy() -> Any:
            copy = CallbackContext(unpacked.saved_tensors)
            vars(copy).update(x for x in vars(ctx).items() if not x[0].startswith(_NOT_THE_USERS))
            return call_back(copy)

        if not hasattr(ctx, "_tugline_handle"):
            return self._traced_or(lambda: trace(unpacked, *gradients), call_back_with_a_copy)
        if not self.may_call_back:
            raise NeedsPythonError(
                f"{self._label} runs as a callback, and has no second derivative"
            )
        return call_back(ctx._tugline_handle)

    def _traced_or(self, trace: Callable[[], Any], call_back: Callable[[], Any]) -> Any:
        recorder = self._recorder
        try:
            with (
                recorder.undone_on_failure(),
                # A callback is right for every value, and a guard only for one.
                recorder.without_guards(),
                python_randomness_put_back(),
                InterceptReads(recorder),
            ):
                before = RandomStates()
                result = trace()
                if before.have_changed():
                    raise UnsupportedError(DRAWS_IN_PYTHON)
                return result
        except Exception as error:
            is_misuse = isinstance(error, UnsupportedError) and error.kind is not CaptureError
            if is_misuse or isinstance(error, Error) or not self.may_call_back:
                raise
        # An ordinary bug in the user's code fails again here, on real tensors.
        return call_back()

    def _call(self, how: Callable[..., Any], *args: Any) -> Any:
        # All methods share one function, so a node has one copy of the owner's globals.
        function = functools.partial(_on_owner, self._owner)
        call = PythonCall(self._label, function, (self._name, how, *args))
        if how is _backward:
            call.gives_gradients, call.gradients = True, tensors_in(args[2])
        return call.record(self._recorder)

    def _tell_autograd(self, ctx: Any, handle: Tensor, leaves: list[Any]) -> None:
        """Repeats on autograd's `ctx` what the trial run did to its own."""
        tried = self._recorder.examples.run(lambda values: retained(values[0]), [handle])
        saved, dirty, constant = ([leaves[i] for i in group] for group in tried._tugline_marks)
        ctx.save_for_backward(*saved)
        ctx.mark_dirty(*dirty)
        ctx.mark_non_differentiable(*constant)
        ctx.set_materialize_grads(tried.materialize_grads)


def _on_owner(owner: object, name: str, how: Callable[..., Any], *args: Any) -> Any:
    return how(getattr(owner, name), *args)


def _plainly(method: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    return method(*args, **kwargs)


def _fill(method: Callable[..., Any], needs_input_grad: Any, args: Any, kwargs: Any) -> Any:
    ctx: Any = CallbackContext()
    ctx.needs_input_grad = needs_input_grad
    result = method(ctx, *args, **kwargs)
    # Dirty tensors count as written, even if the example's values left them unchanged.
    torch.autograd.graph.increment_version(tensors_in(ctx.dirty_tensors))
    places = {id(leaf): i for i, leaf in enumerate(tree_leaves((args, kwargs, result)))}
    ctx._tugline_marks = [
        [places[id(tensor)] for tensor in tensors_in(group) if id(tensor) in places]
        for group in (ctx.to_save, ctx.dirty_tensors, ctx.non_differentiable)
    ]
    return result, retain(ctx)


def _backward(
    method: Callable[..., Any], context: Any, needs_input_grad: Any, gradients: Any, _saved: Any
) -> Any:
    ctx = retained(context) if isinstance(context, Tensor) else context
    ctx.needs_input_grad = needs_input_grad
    return method(ctx, *gradients)
