"""Records the ATen ops that PyTorch dispatches, as the `Program` of messages/program.proto."""

import bisect
import functools
import itertools
import sys
import traceback
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge

from tugline._base.errors import UnsupportedError
from tugline._base.source import quote, running_line
from tugline._base.torch_private import (
    DisableTorchFunction,
    DynamicOutputShapeException,
    FakeTensor,
    FakeTensorMode,
    OpOverload,
    TorchDispatchMode,
    current_autograd_node,
    disable_dispatch_modes,
    dispatch_mode_stack,
    edge_of,
    fake_mode_of,
    next_sequence_number,
    sequence_number_of,
    tree_leaves,
    without_top_dispatch_mode,
)
from tugline._base.torch_private.fakes import DEVICE_QUERY, answer_device_query
from tugline._capture import blocks, progress
from tugline._capture.blocks import Message
from tugline._capture.branches import Guard
from tugline._capture.examples import Examples
from tugline._capture.inference_cache import InferenceCache
from tugline._capture.random_ordinals import RandomOrdinals
from tugline._capture.schemas import (
    bind,
    has_results,
    is_random,
    map_only,
    reads_values,
    tensors_among,
    without_unused,
    written_by,
)
from tugline._capture.stacks import Stack, stack_of
from tugline._capture.target import Target
from tugline._capture.variables import VariableTable, bytes_of, geometry

if TYPE_CHECKING:
    from tugline._capture.sizes import Sizes

# It takes a path, and a function that returns the code which is there now.
Follow = Callable[[str, Callable[[], object]], None]
OpHandler = Callable[["Recorder", OpOverload, Sequence[Any], dict[str, Any]], Any]
Result = TypeVar("Result")

_BACKWARD_PASSES = id(torch.autograd.backward.__code__), id(torch.autograd.grad.__code__)


class ForwardOp(NamedTuple):
    op: Message
    # Autograd's next sequence number at the time.
    number: int
    call: int


class Recorder(TorchDispatchMode):
    """Sits below autograd and above a FakeTensorMode, so it sees the backward pass too and nothing
    is computed. Autograd works on the model's own tensors, which are swapped for fake ones here.
    """

    def __init__(
        self,
        name_of: Callable[[Tensor], str],
        follow: Follow,
        on_custom_op: OpHandler,
        on_read: OpHandler,
        target: Target,
        fake_mode: FakeTensorMode,
    ) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        # These are the ops of the program, or of the innermost open block.
        self.ops: list[Message] = []
        self.calls: list[Message] = []
        self.target = target
        # These serve the ops for which torch has no fake kernel.
        self.fake_kernels: dict[OpOverload, Callable[..., Any]] = {}
        self.examples = Examples(target.device)
        self._cache = InferenceCache(fake_mode)
        self.table = VariableTable(name_of, self.examples, self.unrecorded, target, self._cache)
        self.variables, self.state = self.table.variables, self.table.state
        # This reports code that the capture depends on, and that only torch can reach.
        self.follow = follow
        self._on_custom_op = on_custom_op
        self._on_read = on_read
        self.may_guard = True
        self._enclosing: list[list[Message]] = []
        self._modules = [""]
        self.in_backward = False
        self.random_ordinals = RandomOrdinals()
        self.guards: list[Guard] = []
        # For each line, the stack on which it first called an op.
        self.stacks: dict[str, Stack] = {}
        # This includes the ops in blocks.
        self.forward_ops: list[ForwardOp] = []
        # The backward ops that the user's code has called.
        self.own_gradient_ops: list[Message] = []
        # The index of the running call in a `CallLog`.
        self.call = 0
        # This maps a storage to the gradient edge of its first tensor, before any op wrote to it.
        self.first_edges: dict[int, GradientEdge | None] = {}
        # By place, these are the values that Python read from tensors, and those it must be given.
        self.reads: dict[Hashable, list[Any]] = defaultdict(list)
        self.answers: Mapping[Hashable, list[Any]] = {}
        # This is the forward op whose gradient is being recorded.
        self._origin: Message = {"position": 0, "module": "", "source": ""}

    @staticmethod
    def current() -> "Recorder | None":
        """Returns the recorder of this thread's ops, if there is one."""
        return next((m for m in dispatch_mode_stack() if type(m) is Recorder), None)

    @property
    def module(self) -> str:
        return self._modules[-1]

    def key_of(self, kind: Hashable) -> Hashable:
        return kind, self.module, self.place()

    def read(self, kind: Hashable, compute: Callable[[], Result]) -> Result:
        """A micro-batch must take the branches that the whole batch has taken."""
        key = self.key_of(kind)
        earlier, answers = self.reads[key], self.answers.get(key, ())
        value: Result = answers[len(earlier)] if len(earlier) < len(answers) else compute()
        earlier.append(value)
        return value

    def enter_module(self, path: str) -> None:
        self._modules.append(path)
        if not self.in_backward:
            self.calls.append({"module": path, "position": self._next_position()})

    def note_use_of(self, parameter: Tensor) -> None:
        """The next op stands for a call of the parameter's module, which `split` may name."""
        module = self.variables[self.table.variable(parameter)]["name"].rpartition(".")[0]
        if not self.in_backward:
            self.calls.append({"module": module, "position": self._next_position()})

    def leave_module(self) -> None:
        self._modules.pop()

    def varying(self) -> set[int]:
        """Returns the variables that depend on the batch, trained weights or random numbers."""
        return self.following({i for i, tensor in self.state.items() if tensor.requires_grad})

    def reading_inputs(self) -> set[int]:
        """Returns the varying variables, and those that depend on any other state."""
        return self.following(set(self.state))

    def following(self, state: set[int]) -> set[int]:
        """Returns the variables that depend on the batch, on random numbers or on that state."""
        varying = state | {i for i, v in enumerate(self.variables) if v.get("kind") == "FEED"}
        for op in itertools.chain(*self._enclosing, self.ops):
            if blocks.draws_random_numbers(op) or varying & blocks.read_by([op]):
                varying.update(blocks.variables_in(op["results"]), op["writes"])
        return varying

    @staticmethod
    def unrecorded() -> AbstractContextManager[object]:
        """This is static, or the table would form a cycle that keeps the examples' values alive."""
        modes = dispatch_mode_stack()
        return (
            without_top_dispatch_mode() if modes and type(modes[-1]) is Recorder else nullcontext()
        )

    @contextmanager
    def block(self, ops: list[Message]) -> Iterator[None]:
        """Records into `ops`. Until `append_blocks` has taken them, record nothing outside."""
        if len(self._enclosing) == blocks.MAX_DEPTH:
            raise UnsupportedError(
                f"cond and static_pylayer are nested deeper than the limit of {blocks.MAX_DEPTH}"
            )
        self._enclosing.append(self.ops)
        self.ops = ops
        try:
            yield
        finally:
            self.ops = self._enclosing.pop()

    def append_blocks(self, kind: str, bodies: list[list[Message]], *leading: Tensor) -> None:
        record = {
            "type": kind,
            "arguments": [*(self.table.value(tensor) for tensor in leading), {}],
            "blocks": [{"ops": ops} for ops in bodies],
        }
        blocks.summarise(record, self.variables)
        self.append(record)

    @contextmanager
    def without_guards(self) -> Iterator[None]:
        before, self.may_guard = self.may_guard, False
        try:
            yield
        finally:
            self.may_guard = before

    @contextmanager
    def undone_on_failure(self) -> Iterator[None]:
        logs: list[list[Any]] = [self.ops, self.calls, self.forward_ops, self.own_gradient_ops]
        lengths = [len(log) for log in logs]
        calls, forget_draws = len(self.examples.calls), self.random_ordinals.checkpoint()
        try:
            yield
        except Exception:
            self.table.out_of_scope |= blocks.defined_by(self.ops[lengths[0] :])
            for log, length in zip(logs, lengths, strict=True):
                del log[length:]
            self.examples.forget_calls_from(calls)
            forget_draws()
            torch.clear_autocast_cache()
            raise

    def __torch_dispatch__(
        self, op: OpOverload, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        # torch asks for a fake tensor's device several times for each op.
        if op is DEVICE_QUERY:
            return answer_device_query(args[0])
        kwargs = kwargs or {}
        if op.namespace in ("prim", "profiler"):
            return op(*args, **kwargs)
        kwargs = self.target.placed(kwargs)
        self.guard_assumed_sizes()
        if op is torch.ops.aten.lift_fresh.default and not isinstance(args[0], FakeTensor):
            return self._literal(args[0])
        if op.namespace != "aten":
            return self._on_custom_op(self, op, args, kwargs)
        if reads_values(op):
            return self._on_read(self, op, args, kwargs)
        return self.record(op, args, kwargs, self.fake_kernels.get(op, op))

    def record(
        self, op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any], infer: Callable[..., Any]
    ) -> Any:
        """Records a call of an operator that nodes have. `infer` gives its fake results."""
        args, kwargs = map_only(Tensor, self.table.fake_of, (args, kwargs))
        arguments = without_unused(op, bind(op, args, kwargs))
        written = written_by(op, arguments)
        record: Message = {
            "type": op.name(),
            "arguments": [self.table.argument(value) for value in arguments.values()],
            "writes": [self.table.variable(tensor) for tensor in written],
        }
        for storage in map(self.table.storage, record["writes"]):
            if storage not in self.first_edges and not self.in_backward:
                self.first_edges[storage] = edge_of(self.table.tensors[storage])
        if self.table.sizes:
            self.table.sizes.settle_rank(op, arguments)
        geometries = {id(tensor): geometry(tensor) for tensor in written}
        uncached = functools.partial(self._infer, lambda: infer(*args, **kwargs), (args, kwargs))
        result = self._cache.call(op, args, kwargs, uncached) if infer is op else uncached()

        results = () if not has_results(op) else result if isinstance(result, tuple) else [result]
        if results and not tensors_among(results):
            return result  # The op only reads sizes or literals, so its answer is baked in.
        self.examples.calls.append(
            (op, self.table.on_example(args), self.table.on_example(kwargs), result)
        )
        new_sizes = self.table.sizes.learn(results) if self.table.sizes else []
        record["results"] = [self.table.declare_result(value, geometries) for value in results]
        if is_random(op, arguments):
            record["random_ordinal"] = self.random_ordinals.next()
        if not new_sizes:
            # The op itself may rely on a size, as `unbind` does for the number of its results.
            self.guard_assumed_sizes()
        self.append(record)
        for size in new_sizes:
            assert self.table.sizes
            self.table.sizes.measure(*size)
        return result

    def guard_assumed_sizes(self) -> None:
        """torch keeps assumptions made in a block or a failed attempt, so we guard them later."""
        if self.table.sizes and self.is_unconditional():
            self.table.sizes.guard_assumptions()

    def is_unconditional(self) -> bool:
        return self.may_guard and not self._enclosing

    def _infer(self, infer: Callable[[], Any], arguments: Any) -> Any:
        if self.table.sizes:
            infer = functools.partial(self.table.sizes.with_dynamic_dims, infer)
        try:
            return infer()
        except DynamicOutputShapeException:
            if not self.is_unconditional():
                raise
        except Exception:
            # The running autograd node will be unknown by the time that the error is explained.
            self._origin = self._backward_origin() if self.in_backward else self._origin
            raise
        fake = next(leaf for leaf in tree_leaves(arguments) if isinstance(leaf, FakeTensor))
        return self.sizes(fake_mode_of(fake)).with_new_symbols(infer)

    def sizes(self, fake_mode: FakeTensorMode) -> "Sizes":
        if self.table.sizes is None:
            # This import is late, because it loads sympy.
            from tugline._capture.sizes import Sizes

            self.table.sizes = Sizes(self, fake_mode)
        return self.table.sizes

    def append(self, record: Message) -> None:
        """Adds an op, and fills in where it comes from."""
        if self.in_backward:
            self._origin = self._backward_origin()
            record.update({key: self._origin[key] for key in ("position", "module")})
            own_place = self._place_of_own_gradient()
            record.update(role="BACKWARD", source=own_place or self._origin["source"])
            if own_place:
                self.own_gradient_ops.append(record)
        else:
            record.update(role="FORWARD", position=self._next_position(), module=self._modules[-1])
            record["source"] = place = self.place()
            if place not in self.stacks:
                self.stacks[place] = self.stack()
            self.forward_ops.append(ForwardOp(record, next_sequence_number(), self.call))
            self._origin = record
        self.ops.append(record)
        progress.advance(self.in_backward, record["module"])

    def append_guard(
        self, tensor: Tensor, expected: bytes, reason: str, place: str, **about: Any
    ) -> None:
        """Adds an op that fails the step unless the tensor has those bytes.

        `about` has further fields of its `Guard`.
        """
        text = f"cannot go on from {place or 'loss_fn'}: {reason}"
        number = 1 + sum(guard.place == place for guard in self.guards)
        complaint = f"{text} (check {number} of this line){quote(place)}"
        stack = self.stack() if place == self.place() else self.stacks.get(place, self.stack())
        self.guards.append(
            Guard(complaint, place, stack + self.stack_of_origin(), data=expected, **about)
        )
        arguments = [self.table.value(tensor), self.table.constant(expected), {"text": complaint}]
        self.append({"type": "tugline::guard", "arguments": arguments, "results": [], "writes": []})

    def place(self) -> str:
        """The user's "file:line" that is running, or whose gradient is."""
        if not self.in_backward:
            return running_line()
        return self._place_of_own_gradient() or str(self._backward_origin()["source"])

    def stack(self) -> Stack:
        return stack_of(traceback.walk_stack(sys._getframe()))

    def stack_of_origin(self) -> Stack:
        """In the backward pass, the stack of the forward op whose gradient is being recorded."""
        return self.stacks.get(self._backward_origin()["source"], ()) if self.in_backward else ()

    def _place_of_own_gradient(self) -> str:
        """Returns the running line of a gradient that the user wrote, or "" if none is running."""
        return running_line(stop_at=_BACKWARD_PASSES)

    def _next_position(self) -> int:
        """The ops of a block have the position of the op that holds them."""
        ops = self._enclosing[0] if self._enclosing else self.ops
        return int(ops[-1]["position"]) + 1 if ops else 0

    def keep_on_one_stage(self, node: Any) -> None:
        """Gives the forward ops of an autograd node the one position of its backward ops."""
        if self.in_backward:
            return
        ops = [each.op for each in self.forward_ops[self._after(node) :]]
        for each in ops + self.calls:
            each["position"] = min(each["position"], ops[0]["position"])

    def _after(self, node: Any) -> int:
        """The index of the first forward op after the autograd node was made."""
        return bisect.bisect_right(
            self.forward_ops, sequence_number_of(node), key=lambda op: op.number
        )

    def _backward_origin(self) -> Message:
        """Returns the first forward op after the running autograd node was made. The position never
        rises, so accumulation and activation checkpointing stay with the preceding op.
        """
        if (node := current_autograd_node()) is None:
            return self._origin
        if (index := self._after(node)) == len(self.forward_ops):
            return self._origin
        return min(self.forward_ops[index].op, self._origin, key=lambda op: op["position"])

    def _literal(self, tensor: Tensor) -> Tensor:
        """Records a `torch.tensor(...)` literal. It is cloned, since later ops may write to it."""
        # `torch.from_numpy` is not a torch function, so the function modes are still on.
        with disable_dispatch_modes(), DisableTorchFunction():
            device = self.target.place(tensor.device)
            tensor = tensor.to(device, copy=True, memory_format=torch.contiguous_format)
            data = bytes_of(tensor)
        constant = self.table.declare(self.table.fake_like(tensor), kind="CONSTANT", data=data)
        result: Tensor = torch.ops.aten.lift_fresh.default(tensor)
        self.examples.starts_as(result, lambda: tensor)
        self.append(
            {
                "type": "aten::clone",
                "arguments": [{"variable": constant}, {}],
                "results": [{"variable": self.table.declare(result)}],
                "writes": [],
            }
        )
        return result
