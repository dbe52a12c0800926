"""torch.cond chooses anew for each micro-batch, and trains as it does in plain PyTorch."""

import pytest
import torch
import torch.nn.functional as F
from torch import cond
from torch.utils._pytree import tree_map
from torch.utils.checkpoint import checkpoint

import models
import tugline
from layers import (
    ON_A_NODE,
    SCHEDULES,
    around,
    assert_exact,
    assert_exact_on_both_stages,
    capture_error,
    line_of,
)
from models import Case
from reference import Twins, assert_same_bits, pipeline, sgd
from whole_batch import assert_gives_the_whole_batchs_step, how_it_ran

# torch's compiler looks at the .grad of each operand.
pytestmark = pytest.mark.filterwarnings("ignore:The .grad attribute of a Tensor")


@pytest.fixture(autouse=True)
def fresh_compiler():
    """The plain loop compiles each cond, and gives up after a few."""
    torch.compiler.reset()


@pytest.fixture
def plain_if(monkeypatch):
    """Makes the plain loop use an `if`, which is quicker, and takes more than the compiler."""
    original = torch.cond

    def choose(predicate, true_fn, false_fn, operands=()):
        if isinstance(predicate, torch._subclasses.FakeTensor):
            return original(predicate, true_fn, false_fn, operands)
        # As in a cond, the gradients inside the branch are summed first.
        return (true_fn if predicate else false_fn)(*tree_map(lambda x: x.view_as(x), operands))

    monkeypatch.setattr(torch, "cond", choose)


def coin(x):
    return (x[0, 0] * 1e4).sin() > 0


def operands(m, x):
    return torch.cond(coin(x), lambda x: x.sin() * x, lambda x: x.cos(), (x,))


def weights_in_one_branch(m, x):
    return cond(coin(x), lambda x: m.inner(x).relu(), lambda x: x * 2, (x,)) + x


def closures_that_depend_on_each_other(m, x):
    h = m.inner(x)
    return torch.cond(coin(x), lambda: h * x, lambda: h.tanh() + m.inner.bias)


def several_results(m, x):
    def first(x, pair):
        return {"value": x * pair[0] + 1, "index": x.argmax(1, keepdim=True), "unused": x.exp()}

    def second(x, pair):
        return {"value": x + pair[1], "index": x.argmin(1, keepdim=True), "unused": x.sin()}

    out = torch.cond(coin(x), first, second, (x, (m.inner.bias, x.cos())))
    return out["value"].relu_() * out["index"] / 16


def nested(m, x):
    def outer(x):
        h = x.exp()
        return torch.cond(coin(h), lambda: m.inner(h), lambda: m.inner(x).sin())

    return torch.cond(coin(x), outer, lambda x: m.inner(x) * 3, (x,))


def constant_predicate(m, x):
    return torch.cond(x.shape[0] > 1, torch.sin, torch.cos, (x,))


@pytest.mark.first(2)
@pytest.mark.parametrize(
    "wiring",
    [
        operands,
        weights_in_one_branch,
        closures_that_depend_on_each_other,
        nested,
        constant_predicate,
    ],
)
def test_it_equals_torchs_own(wiring):
    assert_exact(wiring, accumulates=True, **ON_A_NODE)


def by_the_weights(m, x):
    return torch.cond(m.inner.bias.sum() > 0, lambda x: m.inner(x).sin(), torch.cos, (x,))


@pytest.mark.parametrize(("wiring", "how"), [(by_the_weights, "one pass"), (operands, "uncut")])
def test_the_whole_batch_takes_one_branch(wiring, how, plain_if):
    assert how_it_ran(assert_gives_the_whole_batchs_step(around(wiring), stages=2)) == how


def test_a_branch_in_the_tail(plain_if):
    def loss_fn(model, batch):
        error = F.mse_loss(model(batch[0]), batch[1])
        return torch.cond(error > 1.05, lambda: error * 3, lambda: error / 2)

    case = Case(models.mlp, models.vectors, loss_fn)
    assert how_it_ran(assert_gives_the_whole_batchs_step(case, case.batches(6))) == "tail"


class Scaled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, scale):
        ctx.save_for_backward(x, scale)
        return x * scale

    @staticmethod
    def backward(ctx, dy):
        x, scale = ctx.saved_tensors
        return dy * scale, (dy * x).sum(0)


def with_gradients_of_the_users(m, x):
    def layer(x):
        return tugline.static_pylayer(torch.add, [x, m.inner.bias], lambda d: (d.tanh(), d.sum(0)))

    return torch.cond(coin(x), lambda x: Scaled.apply(x, m.inner.bias), layer, (x,))


def inside_a_pylayer(m, x):
    def either(x):
        return torch.cond(coin(x), torch.sin, torch.tanh, (x,))

    return tugline.static_pylayer(either, [x], either)


def recomputed(m, x):
    return checkpoint(lambda x: nested(m, x.sin()).sin(), x, use_reentrant=False)


def returns_its_operand(m, x):
    return (
        torch.cond(coin(x), lambda x: x, lambda x: x.t().sin().contiguous().t(), (x,))
        .flatten()
        .view_as(x)
    )


def counts_without_gradients(m, x):
    with torch.no_grad():
        torch.cond(coin(x), lambda: m.count.add_(1).clone(), lambda: m.count.clone())
    return x


@pytest.mark.first(1)
@pytest.mark.parametrize("schedule", SCHEDULES)
def test_micro_batches_in_flight_take_different_branches(schedule, plain_if):
    wirings = [
        operands,
        several_results,
        nested,
        with_gradients_of_the_users,
        inside_a_pylayer,
        recomputed,
        returns_its_operand,
        counts_without_gradients,
    ]
    twins = assert_exact_on_both_stages(
        wirings, accumulates=True, schedule=schedule, micro_batches=6
    )
    assert 0 < twins.model[-1].count < 18


def test_the_other_branch_does_not_run(plain_if):
    def wiring(m, x):
        beyond = torch.full((len(x),), 99)
        return torch.cond(x.isfinite().all(), torch.sin, lambda x: x[beyond], (x,))

    case = around(wiring)
    good, other = case.batches(2)
    with Twins(case, accumulates=True, **ON_A_NODE) as twins:
        twins.step(good)
        with pytest.raises(tugline.OpError, match=f"aten::index.*{line_of(wiring, 2)}"):
            twins.pipe.step((good[0] * torch.nan, good[1]))
        twins.step(other)


def test_dropout_in_a_branch_is_the_same_under_every_split():
    case = around(lambda m, x: torch.cond(coin(x), F.dropout, lambda x: F.dropout(x, 0.2), (x,)))
    states = []
    for layout in ({"stages": 1}, ON_A_NODE):
        model = case.model()
        with pipeline(model, case.loss_fn, sgd(model.parameters()), seed=3, **layout) as pipe:
            for batch in case.batches(2):
                pipe.step(batch)
        states.append(model.state_dict())
    assert_same_bits(*states)


def test_a_torch_whose_cond_calls_the_compiler_directly(monkeypatch, plain_if):
    monkeypatch.setattr("tugline._base.torch_private._COND_CALLS_COMPILE", True)
    assert_exact(operands, accumulates=True, stages=1)


def different_shapes(m, x):
    return torch.cond(coin(x), torch.sin, lambda x: x[0], (x,))


def changes_a_buffer(m, x):
    return torch.cond(coin(x), lambda x: x * m.count.add_(1), torch.sin, (x,))


def leaks(m, x, kept=[]):  # noqa: B006
    return torch.cond(coin(x), lambda x: kept.append(x * 2) or x, torch.sin, (x,)) + kept.pop()


def hides_an_input(m, x):
    return torch.cond(coin(x), lambda: Scaled.apply(x, m.inner.bias), lambda: x * 2)


def loops(m, x):
    return torch.while_loop(lambda x: x.sum() < 9, lambda x: (x + 1,), (x.detach(),))[0]


@pytest.mark.parametrize(
    ("wiring", "reason"),
    [
        (different_shapes, "shape (12, 16) and a torch.float32 tensor of shape (16,)"),
        (changes_a_buffer, "changes a tensor from outside in place"),
        (hides_an_input, "Pass that tensor as an operand"),
        (loops, "only torch.cond"),
    ],
)
def test_what_is_refused(wiring, reason):
    message = str(capture_error(wiring))
    assert reason in message
    assert f"{line_of(wiring, 1)}:" in message


def test_a_tensor_cannot_leave_a_branch_by_a_side_effect():
    case = around(leaks)
    with pytest.raises(tugline.CaptureError, match="kept aside by a branch"):
        tugline.capture(case.model(), case.loss_fn, case.batches(1)[0])
