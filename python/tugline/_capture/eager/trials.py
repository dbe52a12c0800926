"""Tries a segment out on the example's values, to learn what it takes and gives."""

import contextvars
import time
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from tugline._base.torch_private import (
    leaf_of,
)
from tugline._capture.eager.misses import Kind, Miss
from tugline._capture.eager.runs import Run
from tugline._capture.eager.segments import Outcome, Segment
from tugline._capture.eager.watching import Observations


@dataclass
class Trial:
    outcome: Outcome
    # For each output, the positions of the tensors that its gradient reaches.
    reaches: list[set[int]]
    flops: int
    seconds: float


def try_out(
    segment: Segment, context: contextvars.Context, values: list[Tensor]
) -> Trial | Exception | Miss:
    """Returns any failure, since `Examples.run` would try again on other values."""
    found = _try_out(segment, context, values, is_watched=True)
    # Some of torch's functions, such as `cond`, refuse to run under a dispatch mode.
    return _try_out(segment, context, values, False) if isinstance(found, Exception) else found


def _try_out(
    segment: Segment, context: contextvars.Context, values: list[Tensor], is_watched: bool
) -> Trial | Exception | Miss:
    observations, before = Observations(), _lengths([*context.values()])
    # Only a copy shows a parameter's changes, and keeps them from the next trial.
    run = Run(segment, [value.clone() for value in values])
    try:
        start = time.perf_counter()
        outcome = context.run(run.finish, observations.watching() if is_watched else None)
        seconds = time.perf_counter() - start
        if unforeseen := [i for i in run.differing_from(values) if i not in segment.written]:
            is_last = outcome.place is None
            return Miss(Kind.WRITES, unforeseen) if is_last else Miss(Kind.CALL, outcome.place)
    except Miss as miss:
        # Its traceback would keep the run's tensors alive, in a cycle.
        return Miss(miss.kind, miss.detail)
    except Exception as error:
        return error
    # A hook may collect tensors in a context variable, which a rank would not have.
    if _lengths([*context.values()]) != before or not all(map(_is_dense, outcome.outputs)):
        return Miss(Kind.RESULT, []) if outcome.place is None else Miss(Kind.CALL, outcome.place)
    positions = {id(leaf): position for position, leaf in run.leaves.items()}
    reaches = [{positions[x] for x in _leaves_of(y) if x in positions} for y in outcome.outputs]
    outcome.outputs = [each.detach().requires_grad_(each.requires_grad) for each in outcome.outputs]
    return Trial(outcome, reaches, observations.flops, seconds)


def _is_dense(tensor: Tensor) -> bool:
    return tensor.layout == torch.strided and not (tensor.is_nested or tensor.is_meta)


def _lengths(value: object, levels: int = 3) -> object:
    items = [*value.values()] if isinstance(value, dict) else value
    is_container = levels and isinstance(items, list | set)
    return [_lengths(each, levels - 1) for each in items] if is_container else None  # type: ignore[attr-defined]


def _leaves_of(output: Tensor) -> set[int]:
    """Returns the ids of the tensors into which the output's gradient would flow."""
    seen, waiting = set[Any](), [output.grad_fn]
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            waiting += [each for each, _ in node.next_functions]
    return {id(output), *(id(leaf) for leaf in map(leaf_of, seen) if leaf is not None)}
