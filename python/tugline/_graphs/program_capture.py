"""Captures a whole step, or a plain function, as a program whose variables users know by name."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from tugline._base.errors import CaptureError
from tugline._base.native import core
from tugline._base.source import printable
from tugline._capture.batch import Batch, check_dense
from tugline._capture.dependencies import DependencyTracker
from tugline._capture.placeholders import copied_to_host
from tugline._capture.side_effects import seed_from_torch
from tugline._capture.step import Capture, LossFn, Subject, capture
from tugline._capture.variables import refuse_shared_memory
from tugline._graphs.optimizer import NativeOptimizer


class Names:
    """A tensor's first key in the model's `state_dict`, or else the path that leads to it."""

    def __init__(self, model: nn.Module, found: Mapping[str, Tensor], prefix: str = "") -> None:
        self.keyed: dict[str, Tensor] = {}
        self.synonyms: list[dict[str, str]] = []
        self._prefix = prefix
        self._names: dict[int, str] = {}
        for key, tensor in model.state_dict(keep_vars=True).items():
            if not isinstance(tensor, Tensor) or nn.parameter.is_lazy(tensor):
                continue
            check_dense(key, tensor)
            name = printable(prefix + key)
            if (first := self._names.setdefault(id(tensor), name)) == name:
                self.keyed[name] = tensor
            else:
                self.synonyms.append({"name": name, "same_as": first})
        for path, tensor in found.items():
            self._names.setdefault(id(tensor), printable(prefix + path))

    def give(self, tensor: Tensor, name: str) -> None:
        self._names[id(tensor)] = name

    def __call__(self, tensor: Tensor) -> str:
        return self._names.setdefault(id(tensor), f"{self._prefix}<tensor {len(self._names)}>")

    def complete(self, captured: Capture) -> tuple[dict[str, Any], dict[str, Tensor]]:
        """The program's message and its initial state."""
        variables = captured.program["variables"]
        changed = [variables[i] for op in captured.program["ops"] for i in op["writes"]]
        owners = [variables[v.get("parameter", v["storage"])] for v in changed]
        refuse_shared_memory(captured.state, {owner.get("name") for owner in owners})
        program = {**captured.program, "seed": seed_from_torch(), "synonyms": self.synonyms}
        return program, {name: t.cpu() for name, t in (self.keyed | captured.state).items()}


def _capture_for_the_cpu(subject: Subject) -> Capture:
    """Each run of a program says anew on which device."""
    with copied_to_host(subject.scan().tensors.values()) as target:
        return capture(dataclasses.replace(subject, target=target))


def capture_step(
    model: nn.Module, loss_fn: LossFn, batch: Any, optimizer: Optimizer | None
) -> core.Program:
    parts = Batch(batch)
    native = None if optimizer is None else NativeOptimizer(optimizer)
    tracker = DependencyTracker(model, loss_fn)
    names = Names(model, tracker.scan(parts.other_leaves).tensors)
    subject = Subject(
        model,
        loss_fn,
        parts,
        trained=None if native is None else [p for group in native.groups() for p in group],
        scan=lambda: tracker.scan(parts.other_leaves),
        name_of=names,
        is_micro_batch=False,
    )
    program, state = names.complete(_capture_for_the_cpu(subject))
    if native is None:
        return core.step_program(program, None, state)

    state[core.HYPERPARAMETERS] = native.hyperparameters()
    for parameter in subject.trained or []:
        state |= {n: t.cpu() for n, t in native.state_of(names(parameter), parameter).items()}
    groups = [{"names": [names(parameter) for parameter in group]} for group in native.groups()]
    return core.step_program(program, native.fields() | {"groups": groups}, state)


def capture_function(
    fn: Callable[..., Any], inputs: dict[str, Tensor], prefix: str
) -> core.Program:
    model = fn if isinstance(fn, nn.Module) else nn.Module()
    outputs: list[str] = []

    def call(_: nn.Module, tensors: dict[str, Tensor]) -> list[Tensor]:
        results = fn(**tensors)
        if not isinstance(results, Mapping) or not all(
            isinstance(name, str) and isinstance(value, Tensor) for name, value in results.items()
        ):
            raise CaptureError(
                f"{getattr(fn, '__name__', 'fn')} must return a dict of tensors by name, and "
                f"returns a {type(results).__name__}"
            )
        outputs[:] = results
        return list(results.values())

    parts = Batch({name: tensor.detach().contiguous() for name, tensor in inputs.items()})
    tracker = DependencyTracker(model, fn)
    found = tracker.scan({}).tensors
    names = Names(model, {path.removeprefix("loss_fn."): t for path, t in found.items()}, prefix)
    subject = Subject(
        model,
        call,
        parts,
        trained=None,
        scan=lambda: tracker.scan({}),
        name_of=names,
        is_micro_batch=False,
        is_function=True,
    )
    program, state = names.complete(_capture_for_the_cpu(subject))
    for index, name in zip(program["feeds"], inputs, strict=True):
        if name in state:
            raise CaptureError(f"the input {name!r} has the name of a tensor that fn uses")
        program["variables"][index]["name"] = name
    return core.function_program(program, outputs, state)
