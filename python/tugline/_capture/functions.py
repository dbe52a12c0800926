"""Steps into each torch.autograd.Function and `register_autograd` formula during a capture."""

import functools
import inspect
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

from torch.autograd.function import Function, FunctionCtx

from tugline._base.source import is_framework
from tugline._base.torch_private import FunctionMeta
from tugline._base.torch_private.library import FORMULA_METHODS, formula_behind
from tugline._capture import patches
from tugline._capture.gradients import Method
from tugline._capture.recorder import Recorder

_METHODS = ("forward", "setup_context", "backward", "vjp")


def intercept() -> None:
    """The methods are replaced and not `apply`, which is often bound to a name long before."""
    for function in _subclasses(Function):
        _intercept_class(function)
    initialise: Any = FunctionMeta.__init__

    def initialise_and_intercept(function: type, *args: Any, **kwargs: Any) -> None:
        initialise(function, *args, **kwargs)
        if Recorder.current() is not None:
            _intercept_class(function)

    patches.replace(FunctionMeta, "__init__", initialise_and_intercept)


def _subclasses(base: type[object]) -> Iterator[type]:
    for subclass in base.__subclasses__():
        yield subclass
        yield from _subclasses(subclass)


def _intercept_class(function: type) -> None:
    if generated := formula_behind(function):
        _intercept_formula(*generated)
        return
    for name in _METHODS:
        if name in vars(function) and not isinstance(vars(function)[name], _Interceptor):
            code = getattr(inspect.unwrap(getattr(function, name)), "__code__", None)
            if code is None or not is_framework(code.co_filename):
                patches.replace(function, name, _Interceptor(name, vars(function)[name]))


class _Interceptor:
    """Takes the place of a method, and learns from each lookup which subclass it is for."""

    def __init__(self, name: str, original: Any) -> None:
        self._name = name
        self._original = original

    def __get__(self, instance: object, function: type) -> Any:
        bind = getattr(self._original, "__get__", None)
        original = bind(instance, function) if bind else self._original
        recorder = Recorder.current()
        if recorder is None or inspect.getattr_static(function, self._name) is not self:
            return original
        method = Method(recorder, f"{function.__name__}.{self._name}", function, self._name)

        @functools.wraps(original)
        def intercepted(*args: Any, **kwargs: Any) -> Any:
            ctx = args[0] if args else None
            if getattr(ctx, "_tugline_is_busy", False) is True:
                return original(*args, **kwargs)  # One method calls another, or a parent's.
            if not isinstance(ctx, FunctionCtx):
                return method.without_context(original, args, kwargs)
            vars(ctx)["_tugline_is_busy"] = True
            try:
                if self._name in ("backward", "vjp"):
                    return method.backward(original, ctx, args[1:])
                return method.filling(original, ctx, args[1:], kwargs)
            finally:
                del vars(ctx)["_tugline_is_busy"]

        return intercepted


def _intercept_formula(operator: str, formula: object) -> None:
    owner = SimpleNamespace(**{name: getattr(formula, at) for name, at in FORMULA_METHODS.items()})
    if owner.backward is None:
        return
    label = f"the gradient of {operator}"

    def method(recorder: Recorder, name: str) -> Method:
        with patches.suspended():
            recorder.follow(label, lambda: owner)
        return Method(recorder, label, owner, name)

    def setup_context(ctx: Any, **kwargs: Any) -> Any:
        if (recorder := Recorder.current()) is None:
            return owner.setup_context(ctx=ctx, **kwargs)
        return method(recorder, "setup_context").filling(owner.setup_context, ctx, (), kwargs)

    def backward(ctx: Any, *gradients: Any) -> Any:
        if (recorder := Recorder.current()) is None:
            return owner.backward(ctx, *gradients)
        return method(recorder, "backward").backward(owner.backward, ctx, gradients)

    patches.replace(formula, FORMULA_METHODS["backward"], backward)
    if owner.setup_context is not None:
        patches.replace(formula, FORMULA_METHODS["setup_context"], setup_context)
