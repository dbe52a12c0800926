"""The only package that may use private or undocumented names of torch.

Each name here has a canary in tests/python/test_torch_private.py, so a new torch fails there first.
Nothing falls back when a name is missing. Where supported releases differ, the version is tested.
"""

import importlib.util
import inspect
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch._C import DisableTorchFunction, DisableTorchFunctionSubclass, DispatchKey, DispatchKeySet
from torch._C import _current_autograd_node as current_autograd_node
from torch._C import _current_graph_task_id as current_backward_id
from torch._C._autograd import _get_sequence_nr as next_sequence_number
from torch._dispatch.python import enable_pre_dispatch, enable_python_dispatcher
from torch._functorch import config as _functorch_config
from torch._higher_order_ops import utils as _control_flow
from torch._ops import OpOverload, OpOverloadPacket
from torch._subclasses.fake_tensor import (
    DataDependentOutputException,
    DynamicOutputShapeException,
    FakeTensor,
    FakeTensorMode,
)
from torch.autograd.function import FunctionCtx, FunctionMeta
from torch.autograd.graph import GradientEdge
from torch.nn._reduction import get_enum as reduction_number
from torch.optim import Optimizer
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._python_dispatch import _disable_current_modes as disable_dispatch_modes
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack as dispatch_mode_stack
from torch.utils._python_dispatch import _pop_mode_temporarily as without_top_dispatch_mode
from torch.utils._pytree import TreeSpec, tree_flatten, tree_leaves, tree_map_only, tree_unflatten

from tugline._base.errors import UnsupportedError

# Attributes of every nn.Module: its dicts of tensors, of children, and of hooks.
MODULE_TENSORS = ("_parameters", "_buffers")
MODULE_CHILDREN = "_modules"
MODULE_HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
# Properties of a tensor that hold its gradient and its hooks.
GRADIENT_PROPERTIES = ("_grad", "_backward_hooks", "_post_accumulate_grad_hooks")
# The owner and the name of the namespace in which nn.LSTM and its siblings look up their op.
RNN_FUNCTIONS = (nn.modules.rnn, "_VF")
# The function of `torch` through which a library checks that all of a tensor is true.
TENSOR_CHECK = "_check_tensor_all_with"

_COND_CALLS_COMPILE = torch.__version__ < "2.12"
_CONTROL_FLOW = f"{_control_flow.__package__}."
# Finding the package proves its name without the second that its import takes.
_DYNAMO: str = importlib.util.find_spec("torch._dynamo").name  # type: ignore[union-attr]


def schema_of(op: OpOverload) -> torch.FunctionSchema:
    return op._schema


def version_of(tensor: Tensor) -> int:
    """The count of in-place writes. An inference tensor keeps none."""
    return 0 if tensor.is_inference() else tensor._version


def storage_id(tensor: Tensor) -> int:
    return int(tensor.untyped_storage()._cdata)


def count_storage_users(tensor: Tensor) -> int:
    """The number of tensors on its memory, not counting the Python storage object."""
    return int(torch._C._storage_Use_Count(storage_id(tensor))) - 1


def copy_conj_and_neg_bits(source: Tensor, target: Tensor) -> None:
    torch._C._set_conj(target, source.is_conj())
    torch._C._set_neg(target, source.is_neg())


def backward_hooks_of(tensor: Tensor) -> dict[int, Callable[..., Any]] | None:
    return tensor._backward_hooks


@contextmanager
def swapped(tensor: Tensor, other: Tensor) -> Iterator[None]:
    """The two Python objects exchange their C++ tensors. `tensor` keeps its hooks."""
    other.requires_grad_(tensor.requires_grad)
    # `torch.utils.swap_tensors` would refuse a tensor that an autograd graph still holds.
    torch._C._swap_tensor_impl(tensor, other)
    try:
        for name in GRADIENT_PROPERTIES[1:]:
            if hooks := getattr(tensor, name):
                setattr(tensor, name, hooks)  # This registers them with the new C++ tensor.
        yield
    finally:
        torch._C._swap_tensor_impl(tensor, other)


def new_fake_mode() -> FakeTensorMode:
    """Its tensors refuse `data_ptr()`, which would hand ctypes and extensions a null pointer."""
    with _functorch_config.patch(fake_tensor_allow_unsafe_data_ptr_access=False):
        mode: FakeTensorMode = FakeTensorMode()
    return mode


def is_read_of_missing_data(error: Exception) -> bool:
    """Whether C++ code has asked a fake tensor for its memory. torch has no class for that."""
    signs = ("Cannot access data pointer", "its data is not allocated yet")
    return isinstance(error, RuntimeError) and any(sign in str(error) for sign in signs)


def fake_mode_of(fake: FakeTensor) -> FakeTensorMode:
    return fake.fake_mode


def device_of(tensor: Tensor) -> torch.device:
    """A fake tensor's `device` is "meta" while any thread runs a kernel of its mode."""
    return tensor.fake_device if isinstance(tensor, FakeTensor) else tensor.device


def has_known_value(tensor: Tensor) -> bool:
    """A fake tensor remembers the value of a small literal."""
    return isinstance(tensor, FakeTensor) and tensor.constant is not None


def forget_known_value(fake: Any) -> None:
    if has_known_value(fake):
        fake.constant = None


def has_symbolic_sizes(tensor: Tensor) -> bool:
    return tensor._has_symbolic_sizes_strides


@contextmanager
def autograd_dispatch() -> Iterator[None]:
    """Turns autograd back on inside a kernel that was called from below it."""
    excluded = torch._C._dispatch_tls_local_exclude_set()
    for key in (
        "AutogradFunctionality",
        "AutogradOther",
        "AutogradNestedTensor",
        "ADInplaceOrView",
    ):
        excluded = excluded - DispatchKeySet(getattr(DispatchKey, key))
    with torch._C._ForceDispatchKeyGuard(torch._C._dispatch_tls_local_include_set(), excluded):
        yield


def callers_autocast(device: str) -> AbstractContextManager[object]:
    """A dispatch mode runs with autocast off. This restores the setting of the op's caller."""
    with torch._C._RestorePythonTLSSnapshot():  # type: ignore[attr-defined]
        enabled = torch.is_autocast_enabled(device)
    key = getattr(DispatchKey, f"Autocast{device.upper()}")
    return torch._C._SetExcludeDispatchKeyGuard(key, not enabled)


def sequence_number_of(node: Any) -> int:
    return int(node._sequence_nr())


def edge_of(tensor: Tensor) -> GradientEdge | None:
    """None without a `grad_fn`. Unlike `get_gradient_edge`, this dispatches no op."""
    return None if tensor.grad_fn is None else GradientEdge(tensor.grad_fn, tensor.output_nr)


def leaf_of(node: Any) -> Tensor | None:
    """The tensor into whose `grad` an autograd node accumulates, if it is such a node."""
    return node.variable if isinstance(node, torch._C._functions.AccumulateGrad) else None


def has_saved_tensors_hooks() -> bool:
    return torch._C._autograd._top_saved_tensors_default_hooks(False) is not None


def is_in_a_functions_forward() -> bool:
    """Whether the `forward` of an autograd.Function is running, which turns forward mode off."""
    return not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())


def call_after_backward(callback: Callable[[], None]) -> None:
    """Calls it when the running backward pass has succeeded."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


class CallbackContext(FunctionCtx):
    """A `ctx` that works without an autograd graph. The base class fills in the attributes."""

    def __init__(self, saved: Sequence[Tensor | None] = ()) -> None:
        self.to_save: Any = tuple(saved)
        self.dirty_tensors = self.non_differentiable = ()
        self.materialize_grads = True
        self.needs_input_grad: Sequence[Any] = ()

    @property
    def saved_tensors(self) -> tuple[Tensor | None, ...]:
        return tuple(self.to_save)


def cond_patch(substitute: Callable[[], Callable[..., Any] | None]) -> tuple[object, str, object]:
    """The owner, name and replacement of the function by which `torch.cond` calls the compiler.

    `substitute()` returns None, or the function to call with `torch.cond`'s arguments instead.
    """
    compile_ = torch.compile

    def if_cond(operator: Callable[..., Any], instead: Callable[..., Any]) -> Callable[..., Any]:
        if operator.__name__ != "_cond_op_wrapper":
            raise UnsupportedError("of torch's control-flow operators only torch.cond is supported")
        return instead

    def compile_or_substitute(model: Any = None, **options: Any) -> Any:
        is_torchs = inspect.isfunction(model) and str(model.__module__).startswith(_CONTROL_FLOW)
        if not is_torchs or (instead := substitute()) is None:
            return compile_(model, **options)
        return if_cond(model, instead)

    if _COND_CALLS_COMPILE:
        return torch, "compile", compile_or_substitute
    compile_and_call: Any = _control_flow._hop_compile_and_call

    def call_or_substitute(operator: Callable[..., Any], args: Any, kwargs: Any = None) -> Any:
        if (instead := substitute()) is None:
            return compile_and_call(operator, args, kwargs)
        return if_cond(operator, instead)(*args)

    return _control_flow, "_hop_compile_and_call", call_or_substitute


def children_of(module: nn.Module) -> dict[str, nn.Module | None]:
    """The module's own dict. Unlike `named_children`, it lists a shared child under each name."""
    return module._modules


def intercept_calls(module: nn.Module, call: Callable[..., Any] | None) -> None:
    """Has `call(module, original, args, kwargs)` replace each call of the module, with its hooks.

    None undoes it.
    """

    def intercepted(*args: Any, **kwargs: Any) -> Any:
        assert call is not None
        return call(module, module._call_impl, args, kwargs)

    vars(module)["_compiled_call_impl"] = call and intercepted


def is_persistent(module: nn.Module, buffer_name: str) -> bool:
    return buffer_name not in module._non_persistent_buffers_set


def uncompiled(module: nn.Module) -> nn.Module | None:
    """The module that `torch.compile` has wrapped, if this is such a wrapper."""
    if _DYNAMO not in sys.modules:
        return None
    from torch._dynamo import OptimizedModule

    return module._orig_mod if isinstance(module, OptimizedModule) else None


def has_step_hooks(optimizer: Optimizer, but_for: object = None) -> bool:
    hooks = optimizer._optimizer_step_pre_hooks, optimizer._optimizer_step_post_hooks
    return any(hook is not but_for for each in hooks for hook in each.values())


def mark_stepped(optimizer: Optimizer) -> None:
    """Keeps schedulers from warning that `optimizer.step()` was never called."""
    optimizer._opt_called = True  # type: ignore[attr-defined]


def optimizer_attributes(optimizer: Optimizer) -> dict[str, Any]:
    """Its attributes, without its state, its groups and what torch and schedulers add."""
    return {
        name: value
        for name, value in vars(optimizer).items()
        if name not in ("state", "param_groups", "step", "_opt_called", "_zero_grad_profile_name")
        and not (name.startswith("_optimizer_") and name.endswith("_hooks"))
    }
