"""static_pylayer gives the same bits captured as eager, and those of the gradient it was given."""

import gc
import weakref

import numpy as np
import pytest
import torch
from torch.utils.checkpoint import checkpoint

import tugline
from layers import (
    ON_A_NODE,
    SCHEDULES,
    Around,
    assert_exact,
    assert_exact_on_both_stages,
    capture_error,
    line_of,
)
from reference import pipeline
from tugline import static_pylayer


class Tripled(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.x = torch.nn.Parameter(torch.full((3, 4), -2.0))

    def forward(self):
        return static_pylayer(lambda x: 3 * x, [self.x], lambda dy: torch.tanh(dy)).mean()


def test_the_worked_case_eager_and_captured():
    model = Tripled()
    model().backward()
    torch.testing.assert_close(model.x.grad, torch.full((3, 4), 0.083141), rtol=0, atol=1e-6)

    expected = model.x.detach() - model.x.grad
    optimizer = torch.optim.SGD(model.parameters(), lr=1.0)
    with pipeline(model, lambda m, _: m(), optimizer, micro_batches=1) as pipe:
        assert pipe.step(torch.zeros(1)) == -6
    assert torch.equal(model.x, expected)


def saving(m, x):
    def forward(ctx, x):
        y = x.tanh()
        ctx.save_for_backward(y, x.exp())
        ctx.factor = 0.5
        return y

    def backward(ctx, dy):
        y, grown = ctx.saved_tensor()
        return dy * (1 - y * y) + ctx.factor * grown * dy

    return static_pylayer(forward, [x], backward)


def several(m, x):
    def forward(ctx, x, scale, weight, steps):
        ctx.save_for_backward(x, weight)
        return {"product": x @ weight * scale, "rest": (x + steps, x.argmax(1), None)}

    def backward(ctx, d_product, d_shifted, d_index):
        x, weight = ctx.saved_tensor()
        return d_product @ weight.t() + d_shifted, x.t() @ d_product, None

    out = static_pylayer(forward, [x, 2.0, m.inner.weight, torch.arange(16)], backward)
    return out["product"] + out["rest"][1][:, None] + x


def nested(m, x):
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return saving(m, x) * 2

    def backward(ctx, dy):
        with torch.enable_grad():
            x = ctx.saved_tensor()[0].detach().requires_grad_()
            return torch.autograd.grad(saving(m, x), x, dy)

    return static_pylayer(forward, [x], backward)


def missing_gradient(m, x):
    return static_pylayer(torch.add, [x, m.inner.bias], lambda dy: (dy, None))


def identity(m, x):
    return static_pylayer(lambda x: x, [x], torch.neg) + static_pylayer(torch.sin, [x], torch.cos)


def no_backward(m, x):
    return x + static_pylayer(lambda x: x.round(), [x.detach()])


def returns_nothing(m, x):
    def count(x):
        m.count.add_(x.sum())

    assert static_pylayer(count, [x.detach()]) is None
    return x * m.count.clone().cos()


def closes_over_an_activation(m, x):
    h = m.inner(x)
    return static_pylayer(lambda x: x * h, [x], lambda dy: dy * h) + h


def recomputed(m, x):
    return checkpoint(lambda x: saving(m, m.inner(x)), x, use_reentrant=False)


def in_numpy(m, x):
    def forward(ctx, x):
        ctx.slope = np.cos(x.numpy())
        return torch.from_numpy(np.sin(x.numpy()))

    return static_pylayer(forward, [x], lambda ctx, dy: torch.from_numpy(dy.numpy() * ctx.slope))


def backward_in_numpy(m, x):
    return static_pylayer(torch.sin, [x], lambda dy: torch.from_numpy(np.tanh(dy.numpy())))


TRACED = [
    saving,
    several,
    nested,
    missing_gradient,
    identity,
    no_backward,
    returns_nothing,
    closes_over_an_activation,
    recomputed,
]


@pytest.mark.first(5)
@pytest.mark.parametrize("wiring", [*TRACED, in_numpy, backward_in_numpy])
def test_captured_equals_eager(wiring):
    assert_exact(wiring)


@pytest.mark.first(1)
@pytest.mark.parametrize("schedule", SCHEDULES)
def test_each_micro_batch_in_flight_keeps_its_own_saved_values(schedule):
    assert_exact_on_both_stages(TRACED, schedule=schedule, micro_batches=6)


def test_numpy_bodies_run_on_a_node():
    assert_exact(lambda m, x: backward_in_numpy(m, in_numpy(m, x)), **ON_A_NODE, schedule="gpipe")


def test_a_missing_gradient_is_zeros_and_several_uses_add_up():
    x, y = torch.ones(3, requires_grad=True), torch.ones(3, dtype=torch.float64, requires_grad=True)
    out = static_pylayer(lambda a, b, c: a + b + c, [x, x, y], lambda d: (d, 2 * d, None))
    out.sum().backward()
    assert torch.equal(x.grad, torch.full((3,), 3.0))
    assert torch.equal(y.grad, torch.zeros(3, dtype=torch.float64))


def test_saved_values_are_freed_without_a_backward_pass():
    saved = []

    def forward(ctx, x):
        ctx.save_for_backward(grown := x.exp())
        saved.append(weakref.ref(grown.untyped_storage()))
        return x + 1

    gc.disable()
    try:
        y = static_pylayer(forward, [torch.ones(3, requires_grad=True)], lambda dy: dy)
        assert saved[0]() is not None
        del y
        assert saved[0]() is None
    finally:
        gc.enable()


def wants_a_gradient(m, x):
    return static_pylayer(lambda first, second: first + second, [x.detach(), x], name="sum")


def too_many_parameters(m, x):
    return static_pylayer(torch.sin, [x], lambda dy, dz: dy)


def too_few_results(m, x):
    return static_pylayer(torch.add, [x, x], lambda dy: dy)


def trains_its_closure(m, x):
    return static_pylayer(m.inner, [x.detach()])


def wrong_shape(m, x):
    return static_pylayer(torch.sin, [x], lambda dy: dy[0])


def no_list(m, x):
    return static_pylayer(torch.sin, x, torch.cos)


@pytest.mark.parametrize(
    ("wiring", "kind", "message"),
    [
        (wants_a_gradient, ValueError, r"'sum': inputs\[1\] \(second\) requires grad"),
        (too_many_parameters, TypeError, r"backward_fn\(dy, dz\) must .* returns 1"),
        (too_few_results, AssertionError, "each of the 2 input tensors, and returns 1"),
        (trains_its_closure, ValueError, "a gradient is wanted .* no backward_fn"),
        (wrong_shape, ValueError, r"gradient 0 has shape \(16,\), and its input \(12, 16\)"),
        (no_list, TypeError, "inputs must be a list"),
    ],
)
def test_mistakes_raise_the_same_eager_and_captured(wiring, kind, message):
    with pytest.raises(kind, match=message) as eager:
        Around(wiring)(torch.ones(12, 16)).sum().backward()
    assert isinstance(eager.value, tugline.CaptureError)

    with pytest.raises(kind, match=message) as captured:
        raise capture_error(wiring)
    assert f"cannot capture {line_of(wiring, 1)}:" in str(captured.value)


def test_without_gradients_no_backward_is_needed():
    with torch.no_grad():
        assert static_pylayer(torch.neg, [torch.ones((), requires_grad=True)]) == -1
