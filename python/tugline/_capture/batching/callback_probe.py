"""Tests on random gradients whether a backward callback keeps rows apart."""

from collections.abc import Sequence

import torch
from torch import Tensor

from tugline._capture.batching.probe import is_close
from tugline._capture.examples import Examples, GradientCall
from tugline._capture.python_randomness import python_randomness_put_back

Sizes = Sequence[int]


def mixes_rows(
    call: GradientCall, examples: Examples, inputs: list[Sizes], results: list[Sizes]
) -> bool:
    """`call` is the whole batch's, and the sizes are those of the micro-batch's call."""
    return examples.run(lambda values: _mixes(call, values, inputs, results), call.inputs)


def _mixes(
    call: GradientCall, values: list[Tensor], inputs: list[Sizes], results: list[Sizes]
) -> bool:
    def run(gradients: dict[int, Tensor]) -> list[Tensor | None]:
        with torch.random.fork_rng(devices=[]), python_randomness_put_back():
            return call.run([gradients.get(at, value) for at, value in enumerate(values)])

    generator = torch.Generator().manual_seed(0)
    whole, first = {}, {}
    has_rows = any(list(values[at].shape) != list(inputs[at]) for at in call.gradients)
    for at in call.gradients:
        value = values[at]
        whole[at], first[at] = torch.randn(2, *value.shape, generator=generator).to(value)
        # Without rows, each micro-batch gives the callback one term of a sum.
        if has_rows:
            first[at] = torch.zeros_like(value)
            _part(first[at], inputs[at]).copy_(_part(whole[at], inputs[at]))
    rest = {at: whole[at] - first[at] for at in whole}
    try:
        runs = [run({at: g.clone() for at, g in each.items()}) for each in (whole, first, rest)]
    except Exception:
        # It cannot run twice, as when it has freed a graph that its forward pass made.
        return False
    for sizes, wanted, own, others in zip(results, *runs, strict=False):
        if wanted is None or own is None or others is None:
            continue
        if has_rows and list(wanted.shape) != list(sizes):
            if not is_close(_part(own, sizes), _part(wanted, sizes)):
                return True
        elif not is_close(own + others, wanted):
            return True
    return False


def _part(tensor: Tensor, sizes: Sizes) -> Tensor:
    return tensor[tuple(map(slice, sizes))]
