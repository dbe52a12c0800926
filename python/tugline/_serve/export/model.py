"""The forward pass that is exported, and its runs in plain PyTorch."""

import copy
import dataclasses
import inspect
import threading
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.backends import mha

from tugline._base.errors import CaptureError, ConfigError, Error, UnsupportedError
from tugline._base.source import printable
from tugline._base.torch_private import TorchDispatchMode, storage_id, version_of
from tugline._capture import cond, patches
from tugline._capture.dependencies import Dependencies, DependencyTracker
from tugline._capture.placeholders import copied_to_host, placeholders_on
from tugline._capture.python_randomness import python_randomness_put_back
from tugline._capture.python_state import PythonState
from tugline._capture.schemas import bind, map_only, written_by
from tugline._capture.step import explain
from tugline._capture.target import CPU, Target
from tugline._graphs.program_capture import Names
from tugline._serve.export.media import media_of
from tugline._storage.weights.weights import Weights

Tensors = dict[str, Tensor]
Result = TypeVar("Result")

CHANGES_STATE = (
    "it changes {} in eval mode, and a served model has no state that requests share. Change it "
    "only if self.training"
)


@contextmanager
def prepared(model: nn.Module, weights: Weights) -> Iterator[Target]:
    """Puts the model in eval mode on the CPU, with contiguous tensors as the files will have."""
    with ExitStack() as stack:
        stack.enter_context(torch.inference_mode(False))
        for module in model.modules():
            stack.callback(setattr, module, "training", module.training)
        model.eval()
        # The fast path of torch.nn's transformers builds nested tensors from the values of a mask.
        stack.callback(mha.set_fastpath_enabled, mha.get_fastpath_enabled())
        mha.set_fastpath_enabled(False)
        tensors = DependencyTracker(model, None).scan({}).tensors
        target = stack.enter_context(copied_to_host(tensors.values()))
        for name, tensor in tensors.items():
            if nn.parameter.is_lazy(tensor):
                raise ConfigError(f"{name} is of a lazy module; call the model once to make it")
            if tensor.layout == torch.strided and not tensor.is_contiguous():
                stack.callback(setattr, tensor, "data", tensor.data)
                tensor.data = tensor.data.contiguous()
        stack.enter_context(placeholders_on(weights.empty_tensors(), CPU))
        yield target


class Forward:
    def __init__(
        self,
        model: nn.Module,
        inputs: Mapping[str, Any],
        fn: Callable[..., Any] | None,
        weights: Weights,
        target: Target,
    ) -> None:
        self.model = model
        self.target = target
        self.weights = weights
        self.example = {k: v.detach().cpu() for k, v in inputs.items() if isinstance(v, Tensor)}
        self.baked = {k: v for k, v in inputs.items() if k not in self.example}
        self.media = media_of(model, self.example)
        self.warnings: list[str] = []
        # If it is set, only the outputs with these names are kept.
        self.kept_outputs: set[str] | None = None
        # The inputs that the model changes in place.
        self.overwritten: set[str] = set()
        # Where an error points if it has no better place.
        self.entry = fn or model.forward
        self._fn = fn
        self._takes_dict = fn is not None and _takes_dict(fn, inputs)
        self._watcher = DependencyTracker(model, fn)
        self._context = self.look()
        found = {path.removeprefix("loss_fn."): t for path, t in self._context.tensors.items()}
        self.names = Names(model, found)

    @property
    def is_plain(self) -> bool:
        """Whether it is the model's own forward pass, and no function of the model."""
        return self._fn is None

    def part(self, example: Tensors, function: Callable[[Tensors], Tensors]) -> "Forward":
        """Returns the pass that `function` makes through a part of the model."""
        part = copy.copy(self)
        part.example, part.baked, part.overwritten, part.kept_outputs = example, {}, set(), None
        part._fn, part._takes_dict = lambda _, inputs: function(inputs), True
        return part

    def look(self) -> Dependencies:
        return self._watcher.scan({})

    def __call__(self, tensors: Tensors) -> Tensors:
        inputs = tensors | self.baked
        if self._fn is None:
            result = self.model(**inputs)
        elif self._takes_dict:
            result = self._fn(self.model, inputs)
        else:
            result = self._fn(self.model, **inputs)
        is_named = _fields(result) is not None and not _is_plain_sequence(result)
        outputs: Tensors = {}
        for name, tensor in _tensors_in(result, "" if is_named else "output"):
            if outputs.setdefault(printable(name), tensor) is not tensor:
                raise CaptureError(f"two of the model's outputs have the name {name!r}")
        if not outputs:
            raise CaptureError(
                f"the model returns a {type(result).__name__} with no tensor in it; pass an fn "
                "that returns a tensor, or a dict or tuple of them"
            )
        return {name: t for name, t in outputs.items() if name in (self.kept_outputs or outputs)}

    def eagerly(self, function: Callable[[], Result]) -> Result:
        """Leaves the model and the random numbers as they were. Raises CaptureError."""
        python_state = PythonState(self._context)
        try:
            with (
                patches.undone_afterwards(),
                self.target.running_eagerly(),
                warnings.catch_warnings(action="ignore"),
                torch.no_grad(),
                torch.random.fork_rng(devices=[]),
                python_randomness_put_back(),
                _ReadOnlyWeights(self._context.tensors, self.weights),
            ):
                thread = threading.get_ident()
                cond.intercept(lambda: _branch if threading.get_ident() == thread else None)
                return function()
        except Error:
            raise
        except Exception as error:
            raise explain(error, self.entry) from error
        finally:
            python_state.restore()

    def run(self, tensors: Tensors) -> Tensors:
        copies = {name: tensor.clone() for name, tensor in tensors.items()}
        outputs = self.eagerly(lambda: self(copies))
        self.overwritten |= {name for name, tensor in copies.items() if version_of(tensor)}
        return {name: self.weights.initial_value(tensor) for name, tensor in outputs.items()}

    def attempt(self, tensors: Tensors) -> Tensors | None:
        """Returns None if the model rejects those inputs."""
        try:
            return self.run(tensors)
        except CaptureError:
            return None


class _ReadOnlyWeights(TorchDispatchMode):
    """Refuses writes to the model's tensors, and loads those in files for one op at a time.

    A buffer that is overwritten before it is read holds no state. Such a write goes to a copy.
    """

    def __init__(self, state: Tensors, weights: Weights) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._weights = weights
        dense = {name: t for name, t in state.items() if t.layout == torch.strided}
        self._names = {_memory(tensor): name for name, tensor in dense.items()}
        self._unread = {id(t) for t in dense.values() if not isinstance(t, nn.Parameter)}
        self._copies: dict[int, Tensor] = {}

    def _value(self, tensor: Tensor) -> Tensor:
        self._unread.discard(id(tensor))
        return self._weights.initial_value(self._copies.get(id(tensor), tensor))

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if op is torch.ops.aten.copy_.default and id(args[0]) in self._unread:
            self._copies[id(args[0])] = self._value(args[0]).clone()
        for tensor in written_by(op, bind(op, args, kwargs)):
            if id(tensor) not in self._copies and (name := self._names.get(_memory(tensor))):
                raise UnsupportedError(CHANGES_STATE.format(name))
        args, kwargs = map_only(Tensor, self._value, (args, kwargs))
        return op(*args, **kwargs)


def _branch(predicate: Tensor, true_fn: Any, false_fn: Any, operands: Any) -> Any:
    return (true_fn if predicate else false_fn)(*operands)


def _memory(tensor: Tensor) -> int:
    return storage_id(tensor)


def _takes_dict(fn: Callable[..., Any], inputs: Mapping[str, Any]) -> bool:
    """Whether `fn` is written like a loss_fn, as `fn(model, batch)`."""
    try:
        parameters = list(inspect.signature(fn).parameters.values())
    except ValueError:
        return False
    return (
        len(parameters) == 2
        and parameters[1].kind <= inspect.Parameter.POSITIONAL_OR_KEYWORD
        and parameters[1].name not in inputs
    )


def _is_plain_sequence(value: object) -> bool:
    return isinstance(value, tuple | list) and not hasattr(value, "_fields")


def _fields(value: Any) -> Mapping[Any, Any] | None:
    if isinstance(value, Mapping):
        return value
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, tuple | list):
        return dict(zip(getattr(value, "_fields", range(len(value))), value, strict=True))
    return None


def _tensors_in(value: Any, path: str) -> Iterator[tuple[str, Tensor]]:
    if isinstance(value, Tensor):
        yield path, value
        return
    for key, item in (_fields(value) or {}).items():
        yield from _tensors_in(item, f"{path}.{key}" if path else str(key))
