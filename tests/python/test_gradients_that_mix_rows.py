"""Backward code that runs as Python may need the whole batch's gradient, as its norm does."""

import pytest
from torch.autograd import Function

from layers import around
from whole_batch import assert_gives_the_whole_batchs_step, how_it_ran


def normalised(gradient):
    return gradient / gradient.norm()


def centred(gradient):
    return gradient - gradient.mean(0)


def clamped(gradient):
    return gradient.clamp(-1e-3, 1e-3)


CHANGES = [(normalised, "uncut"), (centred, "uncut"), (clamped, "one pass")]


@pytest.mark.parametrize("change", [normalised, centred])
def test_a_hook_in_a_function_that_runs_as_python(change):
    def wiring(m, x):
        y = m.inner(x) * 1
        for row in (x[:, 0] > x[:, 1]).nonzero():
            y[row] = y[row] * 2
        y.register_hook(change)
        return y

    pipe = assert_gives_the_whole_batchs_step(around(wiring), stages=1)
    assert "as Python" in str(pipe.plan)
    assert how_it_ran(pipe) == "uncut"


@pytest.mark.parametrize(("change", "way"), CHANGES)
def test_a_backward_callback(change, way):
    class Changes(Function):
        @staticmethod
        def forward(ctx, x):
            return x.clone()

        @staticmethod
        def backward(ctx, dy):
            return change(dy.new_tensor(dy.numpy()))

    pipe = assert_gives_the_whole_batchs_step(around(lambda m, x: Changes.apply(x)), stages=1)
    assert how_it_ran(pipe) == way
