"""What the ops of a segment and of its gradient do on a rank."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor

from tugline._capture import callback
from tugline._capture.eager.misses import Kind, Miss
from tugline._capture.eager.runs import Run
from tugline._capture.eager.segments import Output, Segment


@dataclass
class Forward:
    segment: Segment

    def run(self, tensors: list[Tensor]) -> list[Tensor]:
        """Returns the outputs, and then a handle for the backward pass if any has a gradient."""
        segment = self.segment
        with _naming(segment.token):
            run = Run(segment, tensors)
            outputs = run.finish().outputs
            for value, output in zip(outputs, segment.outputs, strict=True):
                if (value.dtype, [*value.shape]) != (output.dtype, output.sizes_for(tensors)):
                    place = segment.expected[-1].place
                    raise Miss(Kind.RESULT, []) if place is None else Miss(Kind.CALL, place)
                if value.requires_grad and not output.requires_grad:
                    raise Miss(Kind.GRADIENT)
        pairs = zip(outputs, segment.outputs, strict=True)
        copies = [output.holding(value, tensors, segment.modes.device) for value, output in pairs]
        if any(output.requires_grad for output in segment.outputs):
            copies.append(callback.retain((outputs, run.leaves)))
        return copies


@dataclass
class Backward:
    """The gradient of a segment. Its op takes the handle, and a gradient for each of `outputs`."""

    token: str
    device: str
    outputs: list[int]
    # These are positions among the segment's tensors. The op's results are the gradients of both
    # lists, and then whether each optional one is present.
    required: list[int]
    optional: list[int]
    orders: list[tuple[int, ...]]

    def run(self, tensors: list[Tensor]) -> list[Tensor]:
        handle, *gradients = tensors
        outputs, leaves = callback.retained(handle)
        pairs = zip((outputs[index] for index in self.outputs), gradients, strict=True)
        if starts := [(x, gradient.to(x.device)) for x, gradient in pairs if x.requires_grad]:
            # Only `backward` serves reentrant checkpointing. The user's code may run it twice.
            torch.autograd.backward(*zip(*starts, strict=True), retain_graph=True)  # type: ignore[misc]
        found = {position: leaf.grad for position, leaf in leaves.items() if leaf.grad is not None}
        for leaf in leaves.values():
            leaf.grad = None
        if found.keys() - set(self.optional) != set(self.required):
            with _naming(self.token):
                raise Miss(Kind.GRADIENT)
        results = [
            Output(leaves[at].dtype, tuple(leaves[at].shape), order).holding(
                found.get(at), (), self.device
            )
            for at, order in zip((*self.required, *self.optional), self.orders, strict=True)
        ]
        flag = functools.partial(torch.tensor, dtype=torch.float32, device=self.device)
        return results + [flag(position in found) for position in self.optional]


@contextmanager
def _naming(token: str) -> Iterator[None]:
    try:
        yield
    except Miss as miss:
        miss.token = token
        raise
