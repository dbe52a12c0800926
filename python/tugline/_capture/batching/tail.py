"""What runs on the caller, once a step: the counts, the tail, and the tail's gradients."""

from collections.abc import Collection, Iterable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, get_gradient_edge

from tugline._base.native import core
from tugline._base.torch_private import backward_hooks_of, edge_of
from tugline._capture import blocks
from tugline._capture.batching.analysis import UncuttableError
from tugline._capture.batching.forward_pass import GUARD_OP, ForwardPass
from tugline._capture.batching.slices import Slice
from tugline._capture.blocks import Message
from tugline._capture.step import Recording


def start_of_gradient(recording: Recording, variable: int, is_overwritten: bool) -> Any:
    """Returns autograd's edge or leaf for the variable at the end of the body, or None."""
    recorder = recording.recorder
    tensor = recorder.state.get(variable, recorder.table.tensors[variable])
    if is_overwritten and variable in recorder.first_edges:
        return recorder.first_edges[variable]
    return edge_of(tensor) or (tensor if tensor.requires_grad else None)


class Tail:
    """Appends ops to the whole batch's recording, and slices it."""

    def __init__(self, whole: ForwardPass, cut: core.BatchCut) -> None:
        self._whole, self._recording = whole, whole.recording
        self._recorder = recorder = whole.recording.recorder
        self.joins = {join.variable: join for join in cut.joins if not join.is_early}
        # A micro-batch has made those writes already.
        made = {whole.storage(variable) for variable in self.joins}
        early = [whole.ops[index] for index in cut.early]
        early = [x for x in early if made.isdisjoint(map(whole.storage, x.op["writes"]))]
        tail = [whole.ops[index] for index in cut.tail]
        self._allowed = {id(each.outer) for each in (*early, *tail)}
        # Only the backward pass may need some of the sizes.
        self._allowed |= {id(each.op) for each in whole.ops if whole.is_about_sizes(each.op)}
        self._recorded = len(recorder.ops)
        guards = [index for index in cut.tail if whole.ops[index].op["type"] == GUARD_OP]
        early_indices = set(cut.early)
        self.early_guards = [whole.ops[i].outer for i in guards if i in early_indices]
        self.late_guards = [whole.ops[i].outer for i in guards if i not in early_indices]

    def slice(
        self, outputs: list[int], guards: Iterable[Message] = (), given: Collection[int] = ()
    ) -> Slice:
        recorder, known = self._recorder, {*self.joins, *given}
        ops = [
            op
            for i, op in enumerate(recorder.ops)
            if i >= self._recorded or id(op) in self._allowed
        ]
        ops = blocks.backward_slice(ops, recorder.variables, outputs, known, {*map(id, guards)})
        found = Slice(self._recording, ops, outputs)
        for index in set(found.inputs) - known:
            if "kind" not in recorder.variables[index]:
                readers = (op for op in ops if index in blocks.read_by([op]))
                raise UncuttableError("its gradient needs the whole batch", next(readers, None))
        return found

    def count_targets(self, nll_loss: Message) -> int:
        """Records the divisor of that NLL loss for the whole batch, and returns its variable."""
        _, target, weights, _, ignored = nll_loss["arguments"]
        tensors = self._recorder.table.tensors
        with self._recording.resumed():
            classes = tensors[target["variable"]]
            counts = classes != ignored["integer"]
            if weights:
                counts = tensors[weights["variable"]].detach()[classes * counts] * counts
            return self._recorder.table.variable(counts.sum())

    def loss(self) -> Tensor:
        results = self._recording.results
        if "loss_sum" not in results:
            return results["loss"]
        with self._recording.resumed():
            return results["loss_sum"] / results["count"]

    def gradients(self, loss: Tensor) -> dict[int, int]:
        """Maps each joined variable to the loss's partial derivative with respect to it."""
        starts = {
            variable: start
            for variable, join in self.joins.items()
            if (start := start_of_gradient(self._recording, variable, join.is_overwritten))
            is not None
        }
        for variable in starts:
            tensor = self._recorder.state.get(variable, self._recorder.table.tensors[variable])
            if backward_hooks_of(tensor):
                raise UncuttableError("a tensor on which rows mix has a hook")
        with self._recording.resumed(), ExitStack() as hooks:
            edges = [
                s if isinstance(s, GradientEdge) else get_gradient_edge(s) for s in starts.values()
            ]
            _refuse_other_paths(loss, edges)
            for edge in (start for start in starts.values() if isinstance(start, GradientEdge)):
                hooks.callback(edge.node.register_prehook(_without(edge.output_nr)).remove)
            # `ones_like` would make the gradients depend on the loss.
            one = torch.ones(loss.shape, dtype=loss.dtype, device=loss.device)
            self._recorder.in_backward = True
            found = torch.autograd.grad(loss, edges, one, allow_unused=True)
            pairs = zip(starts, found, strict=True)
            return {v: self._recorder.table.variable(g) for v, g in pairs if g is not None}


def _without(number: int) -> Any:
    return lambda gradients: tuple(None if i == number else g for i, g in enumerate(gradients))


def _refuse_other_paths(loss: Tensor, edges: list[GradientEdge]) -> None:
    """Refuses a path that bypasses the joins, as when an autograd.Function sums over rows."""
    seen: set[tuple[Any, int]] = {(edge.node, edge.output_nr) for edge in edges}
    waiting: list[tuple[Any, int]] = [(loss.grad_fn, loss.output_nr)]
    while waiting:
        if (edge := waiting.pop()) in seen or edge[0] is None:
            continue
        seen.add(edge)
        if not edge[0].next_functions:
            raise UncuttableError("rows mix inside a function that has a gradient of its own")
        waiting += edge[0].next_functions
