"""A Function whose backward pass calls autograd again, as reversible layers do."""

import pytest
import torch
from torch.autograd import Function
from torch.utils.checkpoint import checkpoint

from layers import around
from whole_batch import assert_gives_the_whole_batchs_step


class Recomputes(Function):
    """The tensors that `block` uses are no inputs, and get their gradients as a side effect."""

    @staticmethod
    def forward(ctx, x, block, reads_in):
        if reads_in == "forward":
            x.sum().item()
        ctx.x, ctx.block, ctx.reads_in = x.detach(), block, reads_in
        return block(x)

    @staticmethod
    def backward(ctx, dy):
        if ctx.reads_in == "backward":
            dy.sum().item()
        with torch.enable_grad():
            x = ctx.x.detach().requires_grad_()
            ctx.block(x).backward(dy, retain_graph=True)
        return x.grad, None, None


class AssignsGradients(Function):
    @staticmethod
    def forward(ctx, x, layer):
        ctx.x, ctx.layer = x.detach().numpy(), layer
        return x @ layer.weight

    @staticmethod
    def backward(ctx, dy):
        weight, gradient = ctx.layer.weight, torch.from_numpy(ctx.x).T @ dy
        weight.grad = gradient if weight.grad is None else weight.grad + gradient
        return dy @ weight.T, None


@pytest.mark.first(1)
@pytest.mark.parametrize("reads_in", [None, "forward", "backward"])
def test_a_parameter_gets_its_gradient(reads_in):
    case = around(lambda m, x: Recomputes.apply(x, m.inner, reads_in))
    assert_gives_the_whole_batchs_step(case, stages=1)


@pytest.mark.first(1)
@pytest.mark.parametrize("reads_in", [None, "forward", "backward"])
def test_an_activation_in_a_closure_gets_its_gradient(reads_in):
    def wiring(m, x):
        context = m.inner(x.cos())
        return Recomputes.apply(x, lambda h: h * context, reads_in)

    assert_gives_the_whole_batchs_step(around(wiring), stages=1)


def test_a_gradient_that_is_assigned_counts():
    case = around(lambda m, x: AssignsGradients.apply(x, m.inner))
    assert_gives_the_whole_batchs_step(case, stages=1)


@pytest.mark.parametrize("reads", [False, True])
def test_reentrant_checkpointing(reads):
    def wiring(m, x):
        def block(h):
            return m.inner(h) * (1 + (reads and h.abs().max().item() > 1e-3))

        return checkpoint(block, x, use_reentrant=True)

    assert_gives_the_whole_batchs_step(around(wiring), stages=1)
