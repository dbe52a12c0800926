"""A torch.autograd.Function is traced if it can be, and else runs as a callback on its node."""

import ctypes
import enum
import functools
import os
import threading
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from torch.autograd import Function
from torch.autograd.function import once_differentiable
from torch.utils.checkpoint import checkpoint

import models
import tugline
from layers import (
    ON_A_NODE,
    ON_THE_CALLER,
    SCHEDULES,
    around,
    assert_exact,
    assert_exact_on_both_stages,
    capture_error,
    line_of,
)
from reference import Twins, assert_same_bits, pipeline, sgd
from tugline._capture import callback
from whole_batch import assert_gives_the_whole_batchs_step, how_it_ran


class Reverse(Function):
    @staticmethod
    def forward(ctx, x):
        return x.view_as(x)

    @staticmethod
    def backward(ctx, dy):
        return -dy


class Sine(Function):
    """Keeps an array, which only this micro-batch's backward pass may see."""

    @staticmethod
    def forward(ctx, x):
        ctx.slope = np.cos(x.numpy())
        return torch.from_numpy(np.sin(x.numpy()))

    @staticmethod
    @once_differentiable
    def backward(ctx, dy):
        return torch.from_numpy(dy.numpy() * ctx.slope)


sine = Sine.apply


class DoubledSine(Sine):
    @staticmethod
    def forward(ctx, x):
        ctx.factor = 2
        return Sine.forward(ctx, x) * ctx.factor

    @staticmethod
    def backward(ctx, dy):
        return Sine.backward(ctx, dy) * ctx.factor


class Product(Function):
    @staticmethod
    def forward(x, weight, scale=0.5):
        product = torch.from_numpy(x.numpy() @ weight.numpy() * np.float32(scale))
        return product, product.argmax(1), product.abs()

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(*inputs[:2])
        ctx.scale = inputs[2] * min(1.0, output[2].max().item())
        ctx.mark_non_differentiable(output[2])

    @staticmethod
    def backward(ctx, dy, *_):
        x, weight = ctx.saved_tensors
        assert ctx.needs_input_grad[:2] == (True, True)
        return dy @ weight.t() * ctx.scale, x.t() @ dy * ctx.scale, None


class Clipped(Function):
    """Only its backward pass needs Python."""

    @staticmethod
    def forward(ctx, x, limit):
        ctx.limit = limit
        ctx.save_for_backward(y := x.sigmoid())
        return y

    @staticmethod
    def backward(ctx, dy):
        dy = dy * ctx.saved_tensors[0]
        return dy * ctx.limit / dy.norm().item() if dy.norm() > ctx.limit else dy, None


class InPlace(Function):
    @staticmethod
    def forward(ctx, x):
        x.mul_(2)
        np.maximum(x.numpy(), 0, out=x.numpy())
        ctx.mark_dirty(x)
        ctx.save_for_backward(x)
        return x

    @staticmethod
    def backward(ctx, dy):
        return dy * (ctx.saved_tensors[0] > 0)


class RarelyInPlace(InPlace):
    @staticmethod
    def forward(ctx, x):
        np.minimum(x.numpy(), 1e9, out=x.numpy())
        ctx.mark_dirty(x)
        ctx.save_for_backward(x)
        return x


class KeepsAGraph(Function):
    @staticmethod
    def forward(ctx, x):
        with torch.enable_grad():
            ctx.x = x.detach().requires_grad_()
            ctx.y = (ctx.x * x[x > 0].sum().item()).tanh()
        return ctx.y.detach()

    @staticmethod
    def backward(ctx, dy):
        return torch.autograd.grad(ctx.y, ctx.x, dy)


class Inverse(Function):
    """Made-up values would not do as an example."""

    @staticmethod
    def forward(ctx, matrix):
        assert np.array_equal(matrix.numpy(), matrix.numpy().T)
        ctx.save_for_backward(inverse := torch.from_numpy(np.linalg.inv(matrix.numpy())))
        return inverse

    @staticmethod
    def backward(ctx, dy):
        (inverse,) = ctx.saved_tensors
        return -inverse.t() @ dy @ inverse.t()


class ByPointer(Reverse):
    @staticmethod
    def forward(ctx, x):
        y = torch.empty_like(x)
        ctypes.memmove(y.data_ptr(), x.data_ptr(), x.nbytes)
        return y


class Mode(enum.Enum):
    UP = 1


@functools.cache
def ramp(size):
    return np.linspace(0, 1, size, dtype=np.float32)


class UsesTheScript(Function):
    offset = torch.full((16,), 0.25)

    @staticmethod
    def forward(ctx, x, mode, count):
        count.numpy()[...] += mode is Mode.UP
        layers = models.mlp.__defaults__[0]
        return torch.from_numpy(x.numpy() * ramp(16) / layers) + UsesTheScript.offset

    @staticmethod
    def backward(ctx, dy):
        return dy, None, None


def defined_inside(m, x):
    class Local(Sine):
        @staticmethod
        def backward(ctx, dy):
            return dy * float(dy.abs().max())

    return Local.apply(x)


def product(m, x):
    y, index, size = Product.apply(x, m.inner.weight)
    assert not size.requires_grad
    return y + index[:, None] * size


def inverse(m, x):
    square = x.t() @ x
    return x @ Inverse.apply(square + square.t() + torch.eye(16))


def under_autocast(m, x):
    class Mixed(Function):
        @staticmethod
        def forward(ctx, x, weight):
            return (x @ weight) * x.max().item()

        @staticmethod
        def backward(ctx, dy):
            return dy.float(), None

    with torch.autocast("cpu", torch.bfloat16):
        return Mixed.apply(x, m.inner.weight).float()


WIRINGS = {
    "traced": lambda m, x: Reverse.apply(x),
    "bound early": lambda m, x: sine(x),
    "inherited": lambda m, x: DoubledSine.apply(x),
    "setup_context": product,
    "backward only": lambda m, x: Clipped.apply(x, 0.01),
    "in place": lambda m, x: InPlace.apply(x * 1),
    "in place, to no effect": lambda m, x: RarelyInPlace.apply(x * 1),
    "autograd inside": lambda m, x: KeepsAGraph.apply(x),
    "real examples": inverse,
    "pointers": lambda m, x: ByPointer.apply(x),
    "globals": lambda m, x: UsesTheScript.apply(x, Mode.UP, m.count),
    "defined inside": defined_inside,
    "autocast": under_autocast,
    "recomputed": lambda m, x: checkpoint(
        lambda x: Clipped.apply(product(m, sine(x)), 0.01), x, use_reentrant=False
    ),
}

MIXING_ROWS = [
    "autograd inside",
    "real examples",
    "autocast",
    "backward only",
    "defined inside",
    "recomputed",
]


@pytest.mark.parametrize("name", MIXING_ROWS)
def test_a_function_that_mixes_rows_sees_the_whole_batch(name):
    pipe = assert_gives_the_whole_batchs_step(around(WIRINGS[name]), stages=1)
    assert how_it_ran(pipe) == "uncut"


def test_no_cut_parts_a_context_from_its_backward_callback():
    # The best cut would lie between the callbacks of `forward` and `setup_context`.
    assert_gives_the_whole_batchs_step(around(WIRINGS["recomputed"]), stages=2)


@pytest.mark.parametrize("name", WIRINGS)
def test_it_equals_the_plain_loop(name):
    forward, kept_before = vars(UsesTheScript)["forward"], set(callback._retained)
    assert_exact(WIRINGS[name], accumulates=name in MIXING_ROWS, split=["last"])
    assert vars(UsesTheScript)["forward"] is forward
    assert callback._retained.keys() <= kept_before


@pytest.mark.first(1)
@pytest.mark.parametrize("schedule", SCHEDULES)
def test_callbacks_run_on_every_stage_with_micro_batches_in_flight(schedule):
    assert_exact_on_both_stages(
        WIRINGS.values(), accumulates=True, schedule=schedule, micro_batches=6
    )


def has_python(node):
    return any("libpython" in mapped.path for mapped in psutil.Process(node.pid).memory_maps())


def test_a_callback_runs_in_its_node_and_only_that_node_loads_python(tmp_path):
    log = str(tmp_path / "pids")

    class Reports(Sine):
        @staticmethod
        def forward(ctx, x):
            with Path(log).open("a") as file:
                print(os.getpid(), file=file)
            return Sine.forward(ctx, x)

    case = around(lambda m, x: Reports.apply(x))
    model, (first, second) = case.model(), case.batches(2)
    with pipeline(model, case.loss_fn, sgd(model.parameters()), split=["gate", "last"]) as pipe:
        pipe.step(first)
        Path(log).unlink()
        pipe.step(second)
        assert Path(log).read_text().split() == [str(pipe.nodes[1].pid)] * 4
        assert [has_python(node) for node in pipe.nodes[1:]] == [True, False]


def picky(x):
    if not np.isfinite(x).all():
        raise ArithmeticError("not finite")
    return x if np.abs(x).min() < 1 else x[:1]


class Picky(Reverse):
    @staticmethod
    def forward(ctx, x):
        return torch.from_numpy(picky(x.numpy().copy()))


@pytest.mark.first(1)
@pytest.mark.parametrize("layout", [ON_THE_CALLER, ON_A_NODE], ids=["caller", "node"])
def test_an_exception_names_the_line_and_the_next_step_works(layout):
    case = around(lambda m, x: Picky.apply(x))
    good, other = case.batches(2)
    with Twins(case, **layout) as twins:
        # Not even the first batch need be a good one.
        with pytest.raises(tugline.OpError) as caught:
            twins.pipe.step((good[0] * torch.nan, good[1]))
        assert str(caught.value).endswith(
            f"ArithmeticError: not finite, at {line_of(picky, 2)}\n"
            '    raise ArithmeticError("not finite")'
        )
        twins.step(good)
        with pytest.raises(tugline.OpError, match=r"Picky.forward is .*\(1, 16\), .*\(3, 16\)"):
            twins.pipe.step((good[0] * 1e9, good[1]))
        twins.step(other)


def test_a_change_to_what_a_callback_closes_over_takes_effect():
    settings = {"number": 2.0, "array": np.ones(16, np.float32), "tensor": torch.ones(16)}

    class Configured(Reverse):
        @staticmethod
        def forward(ctx, x):
            y = x.numpy() * settings["array"] + settings["tensor"].numpy()
            return torch.from_numpy(y) * settings["number"]

    configured = Configured.apply
    case = around(lambda m, x: configured(x))
    batch = case.batches()[0]
    with Twins(case, stages=1) as twins:
        twins.step(batch)
        for change in (
            lambda: settings.update(number=3.0),
            lambda: settings["array"].fill(0.5),
            lambda: settings["tensor"].mul_(2),
            lambda: settings.update(tensor=torch.zeros(16)),
        ):
            change()
            twins.step(batch)


@pytest.mark.long
def test_torchs_random_numbers_in_a_callback_are_the_same_under_every_split():
    class Noisy(Function):
        @staticmethod
        def forward(ctx, x):
            return x + torch.randn_like(x) * x.std().item()

        @staticmethod
        def backward(ctx, dy):
            return dy * torch.rand_like(dy)

    case, states = around(lambda m, x: Noisy.apply(x)), []
    for layout in ({"stages": 1}, ON_A_NODE):
        model, batches = case.model(), case.batches(2)
        before = torch.get_rng_state()
        with pipeline(model, case.loss_fn, sgd(model.parameters()), seed=3, **layout) as pipe:
            for batch in batches:
                pipe.step(batch)
        assert torch.equal(torch.get_rng_state(), before)
        states.append(model.state_dict())
    assert_same_bits(*states)


def test_a_function_that_draws_from_numpy_draws_anew_in_each_step():
    class Jittered(Reverse):
        @staticmethod
        def forward(ctx, x):
            return x * np.random.rand()

    case = around(lambda m, x: Jittered.apply(x))
    model, batch = case.model(), case.batches()[0]
    frozen = torch.optim.SGD(model.parameters(), lr=0)
    with pipeline(model, case.loss_fn, frozen, stages=1) as pipe:
        assert pipe.step(batch) != pipe.step(batch)


def test_a_plain_mistake_is_reported_at_its_line():
    class Wrong(Reverse):
        @staticmethod
        def forward(ctx, x):
            return x @ x

    message = str(capture_error(lambda m, x: Wrong.apply(x)))
    assert f"{line_of(Wrong.forward, 2)}: RuntimeError" in message


def test_what_cannot_be_copied_to_a_node_is_refused():
    lock = threading.Lock()

    class Locked(Sine):
        @staticmethod
        def forward(ctx, x):
            with lock:
                return Sine.forward(ctx, x)

    message = str(capture_error(lambda m, x: Locked.apply(x)))
    assert "Locked.forward cannot be traced" in message
    assert "_thread.lock" in message


def test_a_function_that_adds_to_gradients_by_itself():
    class Recomputes(Function):
        @staticmethod
        def forward(ctx, x, layer):
            ctx.x, ctx.layer = x.detach(), layer
            return layer(x)

        @staticmethod
        def backward(ctx, dy):
            with torch.enable_grad():
                ctx.layer(ctx.x).backward(dy * dy.max().item())
            return None, None

    case = around(lambda m, x: Recomputes.apply(x, m.inner))
    assert "as Python" in str(assert_gives_the_whole_batchs_step(case, stages=1).plan)


def test_a_node_without_a_shared_python_says_so(monkeypatch, tmp_path):
    monkeypatch.setattr(
        "tugline._capture.custom_ops.python_library", lambda: tmp_path / "libpython.so"
    )
    with (
        Twins(around(lambda m, x: sine(x)), **ON_A_NODE) as twins,
        pytest.raises(tugline.CaptureError, match=r"shared library.*libpython\.so"),
    ):
        twins.pipe.step(twins.case.batches()[0])
