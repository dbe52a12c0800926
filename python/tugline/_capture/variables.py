"""The variables of a capture, the stand-in tensors behind them, and the values that ops take."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any

import torch
from torch import SymBool, SymFloat, SymInt, Tensor
from torch._subclasses.fake_tensor import FakeTensor
from torch.utils._pytree import tree_map_only

from tugline._base.errors import UnsupportedError
from tugline._capture.blocks import Message
from tugline._capture.examples import Examples
from tugline._capture.target import CPU, Target

if TYPE_CHECKING:
    from tugline._capture.sizes import Sizes

_SYMBOLIC = (SymInt, SymFloat, SymBool)


class VariableTable:
    def __init__(
        self,
        name_of: Callable[[Tensor], str],
        examples: Examples,
        unrecorded: Callable[[], AbstractContextManager[object]],
        target: Target,
    ) -> None:
        self.variables: list[Message] = []
        # Their stand-ins.
        self.tensors: list[Tensor] = []
        # The real tensors that ops have touched, by variable.
        self.state: dict[int, Tensor] = {}
        # Variables that have no value here, such as those inside a branch that has ended.
        self.out_of_scope: set[int] = set()
        # From the first size that is a symbol.
        self.sizes: Sizes | None = None
        self._name_of = name_of
        self._examples = examples
        self._unrecorded = unrecorded
        self._target = target
        self._constants: dict[bytes, int] = {}
        # All by id, with the tensor held so that no id is used twice.
        self._variable_of: dict[int, tuple[int, Tensor]] = {}
        self._stand_ins: dict[int, tuple[Tensor, Tensor]] = {}
        self._gradient_of: dict[int, Tensor] = {}
        self._storages: dict[int, int] = {}

    def new_feed(
        self, name: str, example: Tensor, stand_in: Tensor | None = None
    ) -> tuple[int, Tensor]:
        feed = self.fake_like(example) if stand_in is None else stand_in
        self._examples.starts_as(feed, lambda: example)
        return self.declare(feed, name=name, kind="FEED"), feed

    def new_gradient(self, parameter: Tensor) -> Tensor:
        """A stand-in for `parameter.grad`, into which autograd then adds."""
        gradient = self.fake_like(parameter)
        self._gradient_of[id(gradient)] = parameter
        self._stand_ins[id(gradient)] = gradient, gradient
        return gradient

    def variable(self, tensor: Tensor) -> int:
        tensor = self.stand_in(tensor)
        if id(tensor) in self._variable_of:
            if (index := self._variable_of[id(tensor)][0]) in self.out_of_scope:
                raise UnsupportedError(
                    "it uses a tensor that was kept aside by a branch of torch.cond, or by code "
                    "that runs as a callback. Return the tensor from there"
                )
            return index
        if id(tensor) not in self._gradient_of:
            raise UnsupportedError("it uses a tensor that an earlier forward pass left behind")
        parameter = self.variable(self._gradient_of[id(tensor)])
        name = f"{self.variables[parameter]['name']}@GRAD"
        return self.declare(tensor, name=name, kind="GRADIENT", parameter=parameter)

    def known_variable(self, tensor: Tensor) -> int | None:
        stand_in = self._stand_ins.get(id(tensor), (tensor,))[0]
        return self._variable_of.get(id(stand_in), (None,))[0]

    def storage(self, variable: int) -> int:
        return int(self.variables[variable]["storage"])

    def constant(self, data: bytes) -> Message:
        """Those bytes as a tensor, which ops share and must not change."""
        if data not in self._constants:
            with self._unrecorded():
                fake = torch.empty(len(data), dtype=torch.uint8, device="cpu")
            self._constants[data] = self.declare(fake, kind="CONSTANT", data=data)
        return {"variable": self._constants[data]}

    def result(self, stand_in: Tensor) -> Message:
        return {"variable": self.declare(stand_in)}

    def double(self, tensor: Tensor) -> Tensor:
        """Another stand-in for the same variable, without autograd's history."""
        original = self.stand_in(tensor)
        with self._unrecorded():
            double = original.detach()
        self._variable_of[id(double)] = self.variable(original), double
        self._examples.calls.append((Tensor.detach, (original,), {}, double))
        return double

    def on_example(self, nest: Any) -> Any:
        return tree_map_only(_SYMBOLIC, self.sizes.example, nest) if self.sizes else nest

    def fake_like(self, like: Tensor) -> Tensor:
        """A stand-in whose making is not recorded."""
        device = self._target.device if like.is_meta else self._target.place(like.device)
        with self._unrecorded():
            fake = torch.empty_strided(like.shape, like.stride(), dtype=like.dtype, device=device)
        torch._C._set_conj(fake, like.is_conj())
        torch._C._set_neg(fake, like.is_neg())
        return fake

    def stand_in(self, tensor: Tensor) -> Tensor:
        if isinstance(tensor, FakeTensor):
            return tensor
        if id(tensor) not in self._stand_ins:
            name = self._name_of(tensor)
            fake = self.fake_like(tensor)
            self._stand_ins[id(tensor)] = fake, tensor
            self.state[self.declare(fake, name=name, kind="STATE")] = tensor
            self._examples.starts_as(fake, lambda: tensor)
        return self._stand_ins[id(tensor)][0]

    def declare(self, tensor: Tensor, **fields: Any) -> int:
        if tensor.layout != torch.strided or not (tensor.is_cpu or tensor.is_cuda):
            raise UnsupportedError(
                f"it makes a {_name(tensor.layout)} tensor on {tensor.device}, and only dense "
                "tensors on the CPU or a CUDA GPU are supported"
            )
        index = len(self.variables)
        storage = self._storages.setdefault(tensor.untyped_storage()._cdata, index)
        sizes, strides, offset = geometry(tensor)
        if self.sizes and any(isinstance(n, SymInt) for n in (*sizes, *strides, offset)):
            # Without strides, no rewrite takes the sizes for certain.
            sizes, strides, offset = self.on_example(list(sizes)), (), 0
        layout = {"sizes": sizes, "strides": strides, "offset": offset, "storage": storage}
        if self._target.is_cuda and tensor.is_cuda:
            fields["device"] = "CUDA"
        self.variables.append({"dtype": _name(tensor.dtype), **layout, **fields})
        self.tensors.append(tensor)
        self._variable_of[id(tensor)] = index, tensor
        return index

    def outcome(self, value: Any, written: dict[int, Any]) -> Message:
        """Declares an op's result. `written` has, by id, the geometry of what the op changes."""
        if isinstance(value, list | tuple):
            return {"list": {"items": [self.outcome(item, written) for item in value]}}
        if not isinstance(value, Tensor) or written.get(id(value)) == geometry(value):
            return {}
        if id(value) in written and self.variable(value) in self.state:
            raise UnsupportedError("it changes the shape of a parameter or buffer in place")
        return {"variable": self.declare(value)}

    def argument(self, value: Any) -> Message:
        """A list of one tells a number that a variable holds from a tensor."""
        return self.value([value] if isinstance(value, _SYMBOLIC) else value)

    def value(self, value: Any) -> Message:
        if value is None:
            return {}
        if self.sizes and isinstance(value, _SYMBOLIC):
            return self.sizes.variable(value)
        if isinstance(value, Tensor):
            return {"variable": self.variable(value)}
        if isinstance(value, list | tuple):
            return {"list": {"items": [self.value(item) for item in value]}}
        if isinstance(value, complex):
            return {"complex": {"real": value.real, "imag": value.imag}}
        for kind, field in ((bool, "boolean"), (int, "integer"), (float, "real"), (str, "text")):
            if isinstance(value, kind):
                return {field: value}
        if isinstance(value, torch.device) and value.type == "cuda":
            value = CPU  # In a program it stands for the device of the rank.
        if isinstance(value, torch.dtype | torch.device | torch.layout | torch.memory_format):
            return {type(value).__name__: _name(value)}
        raise UnsupportedError(
            f"it passes a {type(value).__name__} to an operator, and a node cannot be sent one"
        )


def laid_out(value: Tensor, strides: Sequence[int], device: torch.device | str) -> Tensor:
    """A copy with those strides."""
    copy = torch.empty_strided(value.shape, strides, dtype=value.dtype, device=device)
    # Where it is expanded, one element stands for all.
    first = tuple(slice(None) if step else slice(1) for step in strides)
    copy[first] = value[first]
    return copy


def bytes_of(tensor: Tensor) -> bytes:
    """Of a real tensor, in row-major order."""
    dense = tensor.detach().cpu().resolve_conj().resolve_neg().reshape(-1)
    dense = dense.clone(memory_format=torch.contiguous_format)
    return dense.view(torch.uint8).numpy().tobytes() if dense.numel() else b""


def _name(value: object) -> str:
    return str(value).removeprefix("torch.")


def geometry(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.shape, tensor.stride(), tensor.storage_offset()
