"""Records the operators that are not ATen's, and says where a node finds them."""

import functools
import os
import sys
import sysconfig
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

from tugline._base.errors import UnsupportedError
from tugline._base.native import loaded_op_libraries
from tugline._capture import kernels, patches
from tugline._capture.blocks import Message, inner_ops
from tugline._capture.callback import GPU_OP_TYPE, OP_TYPE
from tugline._capture.python_calls import Outcome, PythonCall, callback_device, tensors_in
from tugline._capture.recorder import Recorder
from tugline._capture.schemas import bind, written_by


def record(recorder: Recorder, op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    if not kernels.is_written_in_python(op):
        return recorder.record(op, args, kwargs, lambda *a, **k: _infer(recorder, op, a, k))

    device = callback_device(recorder)
    if recorder.target.is_cuda and not kernels.serves(op, device):
        device = "cpu" if device == "cuda" else "cuda"
    with _disable_current_modes(), patches.suspended():
        if (kernel := kernels.kernel_of(op, device)) is None:
            raise UnsupportedError(f"the kernel of {op} is built in; wrap it in a Python function")
        recorder.follow(op.name(), functools.partial(kernels.code_behind, op.name()))
    if torch.Tag.nondeterministic_seeded in op.tags:
        recorder.refuse_drawing_in_backward()
    declared = _declared_outcome(
        op, *tree_map_only(Tensor, recorder.table.stand_in, (args, kwargs))
    )
    call = PythonCall(op.name(), kernel, args, kwargs, device=device)
    with _callers_autocast(device):
        return call.record(recorder, declared)


def _callers_autocast(device: str) -> Any:
    """A dispatch mode runs with autocast off, and a kernel does not."""
    with torch._C._RestorePythonTLSSnapshot():  # type: ignore[attr-defined]
        enabled = torch.is_autocast_enabled(device)
    key = getattr(torch.DispatchKey, f"Autocast{device.upper()}")
    return torch._C._SetExcludeDispatchKeyGuard(key, not enabled)


def _declared_outcome(
    op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]
) -> Outcome | None:
    """By the operator's fake kernel, if it has one that needs no data."""
    try:
        result = op(*args, **kwargs)
    except Exception:
        return None
    return Outcome(result, written_by(op, bind(op, args, kwargs)))


def _infer(recorder: Recorder, op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    if (declared := _declared_outcome(op, args, kwargs)) is not None:
        return declared.result

    def run(values: list[Tensor]) -> Any:
        has_cuda = torch._C._dispatch_has_computed_kernel_for_dispatch_key(op.name(), "CUDA")
        copies = (value.to(value.device if has_cuda else "cpu", copy=True) for value in values)
        real_args, real_kwargs = tree_map_only(Tensor, lambda _: next(copies), (args, kwargs))
        return op(*real_args, **real_kwargs)

    result = recorder.examples.run(run, tensors_in((args, kwargs)))
    aliases = any(returned.alias_info for returned in op._schema.returns)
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
        found["libraries"] = loaded_op_libraries()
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
    # A build that was moved, as uv's are, may still name the folder that it was made for.
    paths = Path(sysconfig.get_config_var("LIBDIR"), name), Path(sys.base_prefix, "lib", name)
    return next((path for path in paths if path.exists()), paths[0])
