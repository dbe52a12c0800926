"""Records the operators that are not ATen's, and says where a node finds them."""

import functools
import os
import sys
import sysconfig
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from torch import Tensor

from tugline._base.errors import UnsupportedError
from tugline._base.torch_private import (
    OpOverload,
    callers_autocast,
    disable_dispatch_modes,
    library,
    schema_of,
    tree_leaves,
    tree_map_only,
)
from tugline._capture import patches
from tugline._capture.blocks import Message, inner_ops
from tugline._capture.callback import GPU_OP_TYPE, OP_TYPE
from tugline._capture.python_calls import CallEffects, PythonCall, callback_device
from tugline._capture.pytrees import tensors_in
from tugline._capture.recorder import Recorder
from tugline._capture.schemas import bind, written_by


def record(recorder: Recorder, op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    if not library.has_python_kernel(op):
        return recorder.record(op, args, kwargs, lambda *a, **k: _infer(recorder, op, a, k))

    device = callback_device(recorder)
    if recorder.target.is_cuda and not library.has_python_kernel(op, [device]):
        device = "cpu" if device == "cuda" else "cuda"
    with disable_dispatch_modes(), patches.suspended():
        if (kernel := library.kernel_of(op, device)) is None:
            raise UnsupportedError(f"the kernel of {op} is built in; wrap it in a Python function")
        recorder.follow(op.name(), functools.partial(library.code_behind, op.name()))
    declared = _declared_effects(op, *tree_map_only(Tensor, recorder.table.fake_of, (args, kwargs)))
    call = PythonCall(op.name(), kernel, args, kwargs, device=device)
    with callers_autocast(device):
        return call.record(recorder, declared)


def _declared_effects(
    op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]
) -> CallEffects | None:
    """Runs the operator's fake kernel. Returns None if there is none, or if it needs data."""
    try:
        result = op(*args, **kwargs)
    except Exception:
        return None
    return CallEffects(result, written_by(op, bind(op, args, kwargs)))


def _infer(recorder: Recorder, op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    if (declared := _declared_effects(op, args, kwargs)) is not None:
        return declared.result

    def run(values: list[Tensor]) -> Any:
        has_cuda = library.has_cuda_kernel(op)
        copies = (value.to(value.device if has_cuda else "cpu", copy=True) for value in values)
        real_args, real_kwargs = tree_map_only(Tensor, lambda _: next(copies), (args, kwargs))
        return op(*real_args, **real_kwargs)

    result = recorder.examples.run(run, tensors_in((args, kwargs)))
    aliases = any(returned.alias_info for returned in schema_of(op).returns)
    if aliases or not all(isinstance(leaf, Tensor | None) for leaf in tree_leaves(result)):
        raise UnsupportedError(
            f"{op} returns more than new tensors, and has no fake kernel that says what; give it "
            "one with torch.library.register_fake"
        )
    return tree_map_only(Tensor, recorder.table.fake_like, result)


def extensions(ops: list[Message]) -> Message:
    """The `Extensions` of a program with those ops."""
    return extensions_for(_kinds(ops))


def extensions_for(kinds: set[str]) -> Message:
    found: Message = {}
    if any(not kind.startswith(("aten::", "tugline::")) for kind in kinds):
        found["libraries"] = library.loaded_op_libraries()
        found["python_library"] = os.fsencode(python_library())
    if kinds & {OP_TYPE, GPU_OP_TYPE}:
        found["python_executable"] = os.fsencode(sys.executable)
        found["python_path"] = [os.fsencode(Path(entry).absolute()) for entry in sys.path]
    return found


def _kinds(ops: list[Message]) -> set[str]:
    return {kind for op in ops for kind in (op["type"], *_kinds(inner_ops(op)))}


def python_library() -> Path:
    """Where this interpreter's shared library is, or ought to be."""
    name = f"libpython{sysconfig.get_config_var('LDVERSION')}.so.1.0"
    # A relocated build, such as uv's, may still name the folder that it was built for.
    paths = Path(sysconfig.get_config_var("LIBDIR"), name), Path(sys.base_prefix, "lib", name)
    return next((path for path in paths if path.exists()), paths[0])
