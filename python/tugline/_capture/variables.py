"""The variables of a capture, the fake tensors behind them, and the values that ops take."""

import functools
from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any

import torch
from torch import SymBool, SymFloat, SymInt, Tensor

from tugline._base.errors import ConfigError, NeedsPythonError, UnsupportedError
from tugline._base.torch_private import FakeTensor, copy_conj_and_neg_bits, device_of, storage_id
from tugline._base.torch_private.fakes import number_key
from tugline._capture.blocks import Message
from tugline._capture.examples import Examples
from tugline._capture.inference_cache import InferenceCache
from tugline._capture.schemas import map_only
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
        cache: InferenceCache,
    ) -> None:
        self.variables: list[Message] = []
        # This has the fake tensor of each variable.
        self.tensors: list[Tensor] = []
        # The real tensors that ops have touched, by variable.
        self.state: dict[int, Tensor] = {}
        # Variables that have no value here, such as those inside a branch that has ended.
        self.out_of_scope: set[int] = set()
        # This is None until the first symbolic size appears.
        self.sizes: Sizes | None = None
        self._name_of = name_of
        self._examples = examples
        self._unrecorded = unrecorded
        self._target = target
        self._cache = cache
        # sympy is slow to print and to evaluate, and each layer has the same few expressions.
        self._texts: dict[Hashable, str] = {}
        self._example_values: dict[Hashable, Any] = {}
        self._constants: dict[bytes, int] = {}
        # These are keyed by id, and hold their tensors so that no id is reused.
        self._variable_of: dict[int, tuple[int, Tensor]] = {}
        self._fakes: dict[int, tuple[Tensor, Tensor]] = {}
        self._gradient_of: dict[int, Tensor] = {}
        self._storages: dict[int, int] = {}

    def new_feed(
        self, name: str, example: Tensor, fake: Tensor | None = None
    ) -> tuple[int, Tensor]:
        feed = self.fake_like(example) if fake is None else fake
        self._examples.starts_as(feed, lambda: example)
        return self.declare(feed, name=name, kind="FEED"), feed

    def new_gradient(self, parameter: Tensor) -> Tensor:
        """Returns a fake tensor for `parameter.grad`, into which autograd then accumulates."""
        gradient = self.fake_like(parameter)
        self._gradient_of[id(gradient)] = parameter
        self._fakes[id(gradient)] = gradient, gradient
        return gradient

    def variable(self, tensor: Tensor) -> int:
        tensor = self.fake_of(tensor)
        if id(tensor) in self._variable_of:
            if (index := self._variable_of[id(tensor)][0]) in self.out_of_scope:
                raise NeedsPythonError(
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
        fake = self._fakes.get(id(tensor), (tensor,))[0]
        return self._variable_of.get(id(fake), (None,))[0]

    def storage(self, variable: int) -> int:
        return int(self.variables[variable]["storage"])

    def constant(self, data: bytes) -> Message:
        """Declares those bytes as a tensor, which ops share and must not change."""
        if data not in self._constants:
            with self._unrecorded():
                fake = torch.empty(len(data), dtype=torch.uint8, device="cpu")
            self._constants[data] = self.declare(fake, kind="CONSTANT", data=data)
        return {"variable": self._constants[data]}

    def result(self, fake: Tensor) -> Message:
        return {"variable": self.declare(fake)}

    def alias(self, tensor: Tensor) -> Tensor:
        """Returns another fake tensor for the same variable, without autograd's history."""
        original = self.fake_of(tensor)
        with self._unrecorded():
            alias = original.detach()
        self._variable_of[id(alias)] = self.variable(original), alias
        self._examples.calls.append((Tensor.detach, (original,), {}, alias))
        return alias

    def on_example(self, tree: Any) -> Any:
        return map_only(_SYMBOLIC, self._example_value, tree) if self.sizes else tree

    def _example_value(self, number: SymInt | SymFloat | SymBool) -> Any:
        if (value := self._example_values.get(key := number_key(number))) is None:
            assert self.sizes
            value = self._example_values[key] = self.sizes.example(number)
        return value

    def _text(self, size: int | SymInt) -> str:
        if isinstance(size, int):
            return str(size)
        if (text := self._texts.get(key := number_key(size))) is None:
            text = self._texts[key] = str(size)
        return text

    def fake_like(self, like: Tensor) -> Tensor:
        """Makes a fake tensor without recording an op."""
        device = self._target.device if like.is_meta else self._target.place(like.device)
        args, kwargs = (like.shape, like.stride()), {"dtype": like.dtype, "device": device}

        def make() -> Tensor:
            with self._unrecorded():
                return torch.empty_strided(*args, dtype=like.dtype, device=device)

        fake: Tensor = self._cache.call(torch.ops.aten.empty_strided.default, args, kwargs, make)
        copy_conj_and_neg_bits(like, fake)
        return fake

    def fake_of(self, tensor: Tensor) -> Tensor:
        if isinstance(tensor, FakeTensor):
            return tensor
        if id(tensor) not in self._fakes:
            name = self._name_of(tensor)
            fake = self.fake_like(tensor)
            self._fakes[id(tensor)] = fake, tensor
            self.state[self.declare(fake, name=name, kind="STATE")] = tensor
            self._examples.starts_as(fake, lambda: tensor)
        return self._fakes[id(tensor)][0]

    def declare(self, tensor: Tensor, **fields: Any) -> int:
        # `is_cpu` and `is_cuda` would each ask the dispatch modes.
        device = device_of(tensor).type
        if tensor.layout != torch.strided or device not in ("cpu", "cuda"):
            raise NeedsPythonError(
                f"it makes a {_name(tensor.layout)} tensor on {tensor.device}, and only dense "
                "tensors on the CPU or a CUDA GPU are supported"
            )
        index = len(self.variables)
        storage = self._storages.setdefault(storage_id(tensor), index)
        sizes, strides, offset = geometry(tensor)
        if self.sizes and any(isinstance(n, SymInt) for n in (*sizes, *strides, offset)):
            fields["symbolic_sizes"] = [self._text(size) for size in sizes]
            fields["example_strides"] = self.on_example(list(strides))
            # Empty strides tell the compiler's passes that these sizes are only an example.
            sizes, strides, offset = self.on_example(list(sizes)), (), 0
        layout = {"sizes": sizes, "strides": strides, "offset": offset, "storage": storage}
        if device == "cuda" and self._target.is_cuda:
            fields["device"] = "CUDA"
        self.variables.append({"dtype": _name(tensor.dtype), **layout, **fields})
        self.tensors.append(tensor)
        self._variable_of[id(tensor)] = index, tensor
        return index

    def declare_result(self, value: Any, written: dict[int, Any]) -> Message:
        """Declares an op's result. `written` has, by id, the geometry of what the op changes."""
        if isinstance(value, list | tuple):
            return {"list": {"items": [self.declare_result(item, written) for item in value]}}
        if not isinstance(value, Tensor):
            return {}
        if id(value) in written:
            if written[id(value)] == geometry(value):
                return {}
            if self.variable(value) in self.state:
                raise UnsupportedError("it changes the shape of a parameter or buffer in place")
        return {"variable": self.declare(value)}

    def argument(self, value: Any) -> Message:
        """Wraps a symbolic number in a list of one, to tell its variable from a tensor's."""
        return self.value([value] if isinstance(value, _SYMBOLIC) else value)

    def value(self, value: Any) -> Message:
        if value is None:
            return {}
        if type(value) is int:
            return {"integer": value}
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
            value = CPU  # In a program, "cpu" means the rank's own device.
        if isinstance(value, torch.dtype | torch.device | torch.layout | torch.memory_format):
            return {type(value).__name__: _name(value)}
        raise NeedsPythonError(
            f"it passes a {type(value).__name__} to an operator, and a node cannot be sent one"
        )


def laid_out(value: Tensor, strides: Sequence[int], device: torch.device | str) -> Tensor:
    """A copy with those strides."""
    copy = torch.empty_strided(value.shape, strides, dtype=value.dtype, device=device)
    # An expanded dimension has only one element to write.
    first = tuple(slice(None) if step else slice(1) for step in strides)
    copy[first] = value[first]
    return copy


def bytes_of(tensor: Tensor) -> bytes:
    """Returns a real tensor's bytes, in row-major order."""
    dense = tensor.detach().cpu().resolve_conj().resolve_neg().reshape(-1)
    dense = dense.clone(memory_format=torch.contiguous_format)
    return dense.view(torch.uint8).numpy().tobytes() if dense.numel() else b""


@functools.lru_cache(maxsize=256)
def _name(value: object) -> str:
    return str(value).removeprefix("torch.")


def geometry(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.shape, tensor.stride(), tensor.storage_offset()


def refuse_shared_memory(tensors: dict[str, Tensor], changing: set[str]) -> None:
    """Stages copy tensors one by one, so a write to one would miss another that overlaps it."""
    ranges = []
    for name, tensor in tensors.items():
        if tensor.numel() > 0 and not tensor.is_meta:
            last = sum((n - 1) * s for n, s in zip(tensor.shape, tensor.stride(), strict=True))
            begin = tensor.data_ptr()
            ranges.append((begin, begin + (last + 1) * tensor.itemsize, name))
    open_ranges: list[tuple[int, str]] = []
    for begin, end, name in sorted(ranges):
        open_ranges = [(stop, other) for stop, other in open_ranges if stop > begin]
        for _, other in open_ranges:
            if name in changing or other in changing:
                raise ConfigError(
                    f"{other} and {name} are different tensors on the same memory, and training "
                    "changes it; tie weights by assigning one Parameter to both places"
                )
        open_ranges.append((end, name))
