"""Records torch.cond as an op with a block for each branch, and its gradient as another."""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import Function
from torch.overrides import TorchFunctionMode, handle_torch_function, has_torch_function

from tugline._base.errors import UnsupportedError
from tugline._base.torch_private import (
    DisableTorchFunction,
    FakeTensor,
    cond_patch,
    has_saved_tensors_hooks,
    leaf_of,
    next_sequence_number,
    sequence_number_of,
    tree_flatten,
    tree_map_only,
    tree_unflatten,
)
from tugline._capture import blocks, patches
from tugline._capture.blocks import Message
from tugline._capture.callback import describe
from tugline._capture.pytrees import tensors_in
from tugline._capture.recorder import Recorder


def _recording() -> Callable[..., Any] | None:
    recorder = Recorder.current()
    return None if recorder is None else functools.partial(_record, recorder)


def intercept(substitute: Callable[[], Callable[..., Any] | None] = _recording) -> None:
    """torch.cond would hand its branches to the compiler, whose kernels we cannot record.

    `substitute` gives what the calling thread runs in its place, if anything.
    """
    patches.replace(*cond_patch(substitute))


def as_seen_here(value: Any) -> Any:
    """Inside a branch, what stands for an outer tensor. Torch functions do this by themselves."""
    if isinstance(value, Tensor) and Recorder.current() and has_torch_function((value,)):
        return handle_torch_function(as_seen_here, (value,), value)
    return value


def _record(
    recorder: Recorder, predicate: Tensor, true_fn: Any, false_fn: Any, operands: Sequence[Any]
) -> Any:
    predicate = predicate if predicate.dtype == torch.bool else predicate != 0
    branches = _Branch(recorder, true_fn, operands), _Branch(recorder, false_fn, operands)
    _check_agreement(*branches)
    inputs = list({id(x): x for branch in branches for x, _ in branch.inputs}.values())
    cond = _Cond(recorder, predicate, branches, inputs)
    results = iter(_Differentiated.apply(cond, *map(as_seen_here, inputs)))
    leaves = [next(results) if isinstance(x, Tensor) else x for x in branches[0].leaves]
    return tree_unflatten(leaves, branches[0].tree)


class _Branch(TorchFunctionMode):
    """One branch, recorded with an autograd graph of its own.

    The graph starts at detached doubles of the outer tensors, be they operands or in a closure.
    """

    # A nested branch has a higher one than those around it.
    _numbers = itertools.count()

    def __init__(self, recorder: Recorder, function: Any, operands: Sequence[Any]) -> None:
        super().__init__()
        self.ops: list[Message] = []
        self._recorder = recorder
        self._number = next(self._numbers)
        self._first_variable = len(recorder.variables)
        self._first_node = next_sequence_number()
        self._wants_gradients = torch.is_grad_enabled()
        self._aliases: dict[int, tuple[Tensor, Tensor]] = {}

        with recorder.block(self.ops), _saving_its_own_tensors(), self:
            result = function(*tree_map_only(Tensor, as_seen_here, operands))
            self.leaves, self.tree = tree_flatten(tree_map_only(Tensor, as_seen_here, result))
        self.outputs = tensors_in(self.leaves)
        if self._wants_gradients and blocks.outer_writes(self.ops, recorder.variables):
            writer = next(
                op
                for count, op in enumerate(self.ops, 1)
                if blocks.outer_writes(self.ops[:count], recorder.variables)
            )
            raise UnsupportedError(
                "a branch of torch.cond changes a tensor from outside in place, which torch allows "
                "only under no_grad. Clone it first, or change it outside",
                writer["source"],
            )
        used = blocks.read_by(self.ops) | set(map(recorder.table.variable, self.outputs))
        # Each outer tensor that wants a gradient, with the leaf at which the graph has it.
        self.inputs = [x for x in self._aliases.values() if recorder.table.variable(x[1]) in used]
        self.inputs += [(leaf, leaf) for leaf in self._leaves_without_aliases()]

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = tree_map_only(Tensor, self._alias, (args, kwargs or {}))
        return func(*args, **kwargs)

    def _is_outer(self, tensor: Tensor) -> bool:
        if (branch := getattr(tensor, "_tugline_branch", None)) is not None:
            return bool(branch < self._number)
        is_state = not isinstance(tensor, FakeTensor)
        return is_state or self._recorder.table.variable(tensor) < self._first_variable

    def _alias(self, tensor: Tensor) -> Tensor:
        with DisableTorchFunction():
            if id(tensor) not in self._aliases:
                if not (self._wants_gradients and tensor.requires_grad and self._is_outer(tensor)):
                    return tensor
                alias = self._recorder.table.alias(tensor).requires_grad_()
                vars(alias)["_tugline_branch"] = self._number
                self._aliases[id(tensor)] = tensor, alias
        return self._aliases[id(tensor)][1]

    def _leaves_without_aliases(self) -> list[Tensor]:
        """`Function.apply` is no torch function, so it takes outer tensors as they are."""
        leaves, seen = [], set()
        nodes: list[Any] = [output.grad_fn for output in self.outputs if self._wants_gradients]
        while nodes:
            if (node := nodes.pop()) is None or node in seen:
                continue
            seen.add(node)
            if (leaf := leaf_of(node)) is not None:
                if self._is_outer(leaf):
                    leaves.append(leaf)
            elif sequence_number_of(node) < self._first_node:
                raise UnsupportedError(
                    "a branch of torch.cond gives a tensor from its closure straight to an "
                    "autograd.Function. Pass that tensor as an operand"
                )
            nodes.extend(following for following, _ in node.next_functions)
        return leaves

    def gradients(self, inputs: list[Tensor], incoming: Sequence[Tensor]) -> list[Tensor | None]:
        pairs = [(y, dy) for y, dy in zip(self.outputs, incoming, strict=True) if y.requires_grad]
        sums: dict[int, Tensor] = {}
        if pairs and self.inputs:
            outputs, weights = zip(*pairs, strict=True)
            leaves = [leaf for _, leaf in self.inputs]
            found = torch.autograd.grad(
                outputs, leaves, weights, retain_graph=True, allow_unused=True
            )
            for (outer, _), gradient in zip(self.inputs, found, strict=True):
                if gradient is not None:
                    sums[id(outer)] = sums[id(outer)] + gradient if id(outer) in sums else gradient
        return [sums.get(id(x)) for x in inputs]


def _saving_its_own_tensors() -> AbstractContextManager[object]:
    """Or torch.utils.checkpoint would repeat its whole region inside one branch's gradient."""
    if not has_saved_tensors_hooks():
        return nullcontext()
    return torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda tensor: tensor)


def _check_agreement(first: _Branch, second: _Branch) -> None:
    described = [(list(map(describe, b.leaves)), b.tree) for b in (first, second)]
    if described[0] != described[1]:
        returned = [tree_unflatten(*each) for each in described]
        raise UnsupportedError(
            "the branches of torch.cond must return the same shapes and types, and return "
            f"{returned[0]} and {returned[1]}"
        )


class _Cond:
    def __init__(
        self,
        recorder: Recorder,
        predicate: Tensor,
        branches: Sequence[_Branch],
        inputs: list[Tensor],
    ) -> None:
        self._recorder = recorder
        self._predicate = predicate
        self._branches = branches
        self._inputs = inputs
        # What only the branch that ran has made, so that only its gradient may read it.
        self._private: set[int] = set()

    def forward(self) -> tuple[Tensor, ...]:
        first, second = self._branches
        self._private = blocks.defined_by([*first.ops, *second.ops])
        for variable in self._private:
            self._recorder.variables[variable]["lazy"] = True
        hidden = self._private & self._recorder.table.out_of_scope
        results = self._join(
            [first.ops, second.ops], [first.outputs, second.outputs], first.outputs
        )
        self._recorder.table.out_of_scope |= self._private
        self._private -= hidden
        return results

    def backward(self, incoming: Sequence[Tensor]) -> tuple[Tensor, ...]:
        if torch.is_grad_enabled():
            raise UnsupportedError("torch.cond has no second derivative")
        bodies: list[list[Message]] = [[], []]
        gradients = []
        with self._reopened():
            for branch, ops in zip(self._branches, bodies, strict=True):
                with self._recorder.block(ops):
                    gradients.append(branch.gradients(self._inputs, incoming))
            found = zip(*gradients, self._inputs, strict=True)
            layouts = [next(x for x in candidates if x is not None) for candidates in found]
            return self._join(bodies, gradients, layouts)

    @contextmanager
    def _reopened(self) -> Iterator[None]:
        self._recorder.table.out_of_scope -= self._private
        try:
            yield
        finally:
            self._recorder.table.out_of_scope |= self._private

    def _join(
        self,
        bodies: list[list[Message]],
        values: Sequence[Sequence[Tensor | None]],
        layouts: Sequence[Tensor],
    ) -> tuple[Tensor, ...]:
        """Ends both blocks by giving their values to the same new variables, and adds the op."""
        recorder = self._recorder
        with DisableTorchFunction():
            with recorder.unrecorded():
                results = [torch.empty_like(recorder.table.fake_like(layout)) for layout in layouts]
            variables = {"list": {"items": [recorder.table.result(result) for result in results]}}
            copies = []
            for ops, tensors in zip(bodies, values, strict=True):
                with recorder.block(ops):
                    copies.append([_copy(*pair) for pair in zip(tensors, results, strict=True)])
                    sources = blocks.list_of(map(recorder.table.variable, copies[-1]))
                    assign = {"arguments": [sources], "results": [variables], "writes": []}
                    recorder.append({"type": "tugline::assign", **assign})
            recorder.append_blocks("tugline::cond", bodies, self._predicate)
        choice = recorder.table.fake_of(self._predicate), *copies
        recorder.examples.calls.append((lambda which, a, b: a if which else b, choice, {}, results))
        return tuple(results)


def _copy(value: Tensor | None, like: Tensor) -> Tensor:
    """Later ops count on the same strides from either branch, and on memory of their own."""
    if value is not None and value.stride() == like.stride():
        return value.clone()
    copy = torch.empty_strided(like.shape, like.stride(), dtype=like.dtype, device=like.device)
    return copy.zero_() if value is None else copy.copy_(value)


class _Differentiated(Function):
    @staticmethod
    def forward(ctx: Any, cond: _Cond, *inputs: Tensor) -> tuple[Tensor, ...]:
        ctx.cond = cond
        return cond.forward()

    @staticmethod
    def backward(ctx: Any, *incoming: Tensor) -> tuple[Tensor | None, ...]:
        return None, *ctx.cond.backward(incoming)
