"""`tugline.Program`, and the functions that make and cut one."""

import enum
import functools
import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from tugline._base import checks
from tugline._base.errors import ConfigError
from tugline._base.native import core
from tugline._base.torch_private.library import loaded_op_libraries
from tugline._capture.step import LossFn
from tugline._cluster.handles import StrPath
from tugline._graphs.program_capture import capture_function, capture_step
from tugline._graphs.scope import Scope, named_tensors, native_scope


class Role(enum.StrEnum):
    """`int(role)` is PaddlePaddle's number."""

    FORWARD = "forward"
    BACKWARD = "backward"
    OPTIMIZE = "optimize"
    LR = "lr"

    def __int__(self) -> int:
        return {"forward": 0, "backward": 1, "optimize": 2, "lr": 16}[self]


@dataclass(frozen=True, eq=False, repr=False)
class Op:
    """What an op changes in place is among both its inputs and its outputs."""

    type: str
    role: Role
    inputs: list[str]
    outputs: list[str]
    # The path of its module or, for the roles lr and optimize, of its parameter.
    module: str
    _place: tuple[core.Program, int] = field(kw_only=True)

    def __repr__(self) -> str:
        program, index = self._place
        return f"<{self.role} op {program.op_listing(index)}>"


class Program:
    """A list of ops over named variables, with the state that it starts from. It never changes.

    `tugline.capture`, `tugline.split_program`, `Program.from_function` and `Program.load` make one.
    """

    __module__ = "tugline"

    def __init__(self, native: core.Program) -> None:
        if not isinstance(native, core.Program):
            raise ConfigError("make a program with tugline.capture or Program.from_function")
        self._core = native

    @classmethod
    def from_function(
        cls,
        fn: Callable[..., Mapping[str, Tensor]],
        inputs: Mapping[str, Tensor] | None = None,
        *,
        prefix: str = "",
    ) -> "Program":
        """Captures `fn(**inputs)`, which returns a dict of tensors, with no backward pass.

        The keys of both dicts name variables; an output may replace the input of its name. Other
        tensors that `fn` uses become state, with `prefix` before their names.
        """
        if not callable(fn):
            raise ConfigError(f"fn must be callable, not a {type(fn).__name__}")
        return cls(capture_function(fn, named_tensors("inputs", inputs or {}), prefix))

    @classmethod
    def load(cls, path: StrPath) -> "Program":
        """Opens what `save` wrote. Raises ConfigError for a file that is damaged or too new."""
        libraries = loaded_op_libraries()
        return cls(core.load_program(os.fsencode(path), {"libraries": libraries}))

    def save(self, path: StrPath) -> None:
        """Writes the ops and the initial state to one file, which it replaces in one step."""
        self._core.save(os.fsencode(path))

    @property
    def ops(self) -> list[Op]:
        return list(self._ops)

    @property
    def feeds(self) -> list[str]:
        """The names of the batch's tensors, in order."""
        return self._core.feeds()

    def new_scope(self) -> Scope:
        """A copy of the initial state, under the keys of the model's `state_dict`."""
        scope = Scope()
        self._core.initialise(scope._core)
        return scope

    def run(
        self,
        scope: Scope,
        feed: Mapping[str, Tensor] | None = None,
        fetch: Iterable[str] | None = None,
        *,
        device: str | torch.device = "cpu",
    ) -> list[Tensor]:
        """Runs the ops with exact numerics and the GIL released, and returns what `fetch` names.

        It changes the state in `scope`, and never a tensor of `feed`. The state that it uses moves
        to `device` and stays there, and the results are there too.

        Raises:
            ConfigError: A name is unknown, an input is missing, or a tensor does not fit.
            OpError: A kernel failed.
        """
        tensors = named_tensors("feed", {} if feed is None else feed)
        names, gpu = checks.names("fetch", fetch), checks.gpu_index("device", device)
        return self._core.run(native_scope("scope", scope), tensors, names, gpu)

    @functools.cached_property
    def _ops(self) -> list[Op]:
        return [
            Op(kind, Role(role), inputs, outputs, module, _place=(self._core, index))
            for index, (kind, role, inputs, outputs, module) in enumerate(self._core.ops())
        ]

    def __str__(self) -> str:
        return self._core.listing()

    def __repr__(self) -> str:
        return f"<tugline.Program of {len(self._ops)} ops>"


def capture(
    model: nn.Module, loss_fn: LossFn, batch: Any, optimizer: Optimizer | None = None
) -> Program:
    """One whole training step for batches like `batch`. The model is left as it was.

    The loss is the variable "loss". Without an optimizer, the step ends with each gradient in the
    scope, under its parameter's name and "@GRAD".

    Raises:
        ConfigError: An argument cannot be used.
        CaptureError: The model or the loss cannot be recorded.
    """
    if not isinstance(model, nn.Module):
        raise ConfigError(f"model must be a torch.nn.Module, not a {type(model).__name__}")
    if not callable(loss_fn):
        raise ConfigError(f"loss_fn must be callable, not a {type(loss_fn).__name__}")
    return Program(capture_step(model, loss_fn, batch, optimizer))


def split_program(
    program: Program, op_indices: Iterable[int]
) -> tuple[list[Program], list[list[str]], list[list[str]]]:
    """Cuts before each of `op_indices`; a negative one counts from the end.

    Returns the parts; for each, the names that it reads before it writes them; and for each, the
    names that later parts take from it, or for the last, all that it writes.
    """
    if not isinstance(op_indices, Iterable):
        raise ConfigError(f"op_indices must be a list of numbers, not {op_indices!r}")
    indices = [checks.int32("each of op_indices", index) for index in op_indices]
    parts, inputs, outputs = core.split_program(native_program(program), indices)
    return [Program(part) for part in parts], inputs, outputs


def native_program(program: object) -> core.Program:
    if not isinstance(program, Program):
        raise ConfigError(f"program must be a tugline.Program, not a {type(program).__name__}")
    return program._core
