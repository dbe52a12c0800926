"""Redirects the calls of a Python function, under whatever names its callers know it."""

import functools
import gc
import inspect
from collections.abc import Callable
from types import CodeType, FunctionType
from typing import Any

from tugline._capture import patches

# It gets the original function, and the positional and the keyword arguments.
Target = Callable[[FunctionType, tuple[Any, ...], dict[str, Any]], Any]

_RESUMABLE = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
_PLACEHOLDER = "the target"


def functions_of(code: CodeType) -> list[FunctionType]:
    """Returns the functions with that code, or none if it is unfit to be redirected."""
    if code.co_flags & _RESUMABLE or ".0" in code.co_varnames:  # That name marks a comprehension.
        return []
    found = [each for each in gc.get_referrers(code) if isinstance(each, FunctionType)]
    # A decorator's wrapper has the same code for all that it decorates.
    return [] if any(hasattr(each, "__wrapped__") for each in found) else found


def redirect(function: FunctionType, target: Target) -> None:
    """Gives the function other code while the patches last."""
    code = function.__code__

    def enter(closure: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        original = FunctionType(code, closure.__globals__, closure=closure.__closure__)
        return target(original, args, kwargs)

    template = _trampoline_for(code)
    constants = tuple(enter if each == _PLACEHOLDER else each for each in template.co_consts)
    patches.replace_code(function, template.replace(co_consts=constants))


@functools.lru_cache(maxsize=256)
def _trampoline_for(code: CodeType) -> CodeType:
    """It has the same parameters and as many cells, so defaults and signatures stay right."""
    positional, variadic, keywords = inspect.getargs(code)
    positional, named = positional[: code.co_argcount], positional[code.co_argcount :]
    parameters = [*positional, *([f"*{variadic}"] if variadic else ["*"] * bool(named)), *named]
    parameters += [f"**{keywords}"] * bool(keywords)
    if code.co_posonlyargcount:
        parameters.insert(code.co_posonlyargcount, "/")
    args = [*positional, *[f"*{variadic}"] * bool(variadic)]
    kwargs = [*(f"{name!r}: {name}" for name in named), *[f"**{keywords}"] * bool(keywords)]
    # The compiler sorts cells by name.
    cells = ", ".join(f"_tugline_cell_{index:05}" for index in range(len(code.co_freevars)))
    source = (
        f"def outer({cells}):\n"
        f" def trampoline({', '.join(parameters)}):\n"
        f"  return {_PLACEHOLDER!r}.__call__(\n"
        f"   lambda: [{cells}], (*[{', '.join(args)}],), {{{', '.join(kwargs)}}})"
    )
    found = compile(source, __file__, "exec")
    for _ in ("outer", "trampoline"):
        found = next(each for each in found.co_consts if isinstance(each, CodeType))
    return found
