"""Operators of torch.library, written in Python or in C++, run on any stage."""

import functools
import gc
import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import Tensor

import tugline
from layers import ON_A_NODE, around, assert_exact, assert_exact_on_both_stages, line_of
from reference import Twins

SETTINGS = {}


@pytest.fixture(autouse=True)
def settings():
    SETTINGS.update(forward=1.0, backward=1.0, shift=torch.zeros(16))


@torch.library.custom_op("tugline_tests::wave", mutates_args=())
def wave(x: Tensor, pace: float = 1.0, *, kind: str = "sin") -> Tensor:
    if x.isnan().any():
        raise ValueError("no wave")
    y = getattr(np, kind)(x.numpy() * pace) * SETTINGS["forward"]
    return torch.from_numpy(y) + SETTINGS["shift"]


@wave.register_fake
def _(x, pace=1.0, *, kind="sin"):
    return torch.empty_like(x)


def save_input(ctx, inputs, output, keyword_only_inputs=None):
    ctx.save_for_backward(inputs[0])


def wave_backward(ctx, dy):
    return dy * wave(ctx.saved_tensors[0], kind="cos") * SETTINGS["backward"], None


wave.register_autograd(wave_backward, setup_context=save_input)


@torch.library.custom_op("tugline_tests::sums", mutates_args=())
def sums(terms: list[Tensor]) -> list[Tensor]:
    """It has no fake kernel, and calls other operators."""
    return [wave(terms[0] + terms[1]), torch.ops.aten.sub.Tensor(*terms)]


def sums_backward(ctx, gradients):
    first, second = (gradient.numpy() for gradient in gradients)
    return [torch.from_numpy(first + second), torch.from_numpy(first - second)]


sums.register_autograd(sums_backward)


@torch.library.custom_op("tugline_tests::tally", mutates_args=["count"], device_types="cpu")
def tally(count: Tensor, x: Tensor) -> None:
    count.numpy()[...] += x.numpy().sum()


class Kernels:
    factor = 3

    def scale(self, x, power, offset):
        return torch.from_numpy(x.numpy() ** power * self.factor * SETTINGS["forward"] + offset)


library = torch.library.Library("tugline_tests", "FRAGMENT")
library.define("plain(Tensor x) -> Tensor")
library.impl("plain", lambda x: torch.from_numpy(np.tanh(x.numpy())) + SETTINGS["shift"], "CPU")
torch.library.register_autograd(
    "tugline_tests::plain", lambda ctx, dy: dy * SETTINGS["backward"], lib=library
)
library.define("bound(Tensor x, int power) -> Tensor")
library.impl("bound", functools.partial(Kernels().scale, offset=0.5), "CompositeExplicitAutograd")
library.define("registered(Tensor x) -> Tensor")
torch.library.register_kernel("tugline_tests::registered", "cpu", lambda x: x.flip(1), lib=library)
library.define("composite(Tensor x) -> Tensor")
library.impl("composite", lambda x: x.sin() * SETTINGS["forward"], "CompositeImplicitAutograd")
library.define("calls_by_name(Tensor x) -> Tensor")
library.impl("calls_by_name", lambda x: torch.ops.tugline_tests.wave(x, 2.0), "CPU")


def counted(m, x):
    tally(m.count, x.detach())
    return x * m.count.clone().sin()


WIRINGS = {
    "custom_op": lambda m, x: wave(x, 2.0),
    "lists": lambda m, x: torch.mul(*sums([x, m.inner(x)])),
    "mutating": counted,
    "Library": lambda m, x: torch.ops.tugline_tests.plain(x),
    "bound method": lambda m, x: x * torch.ops.tugline_tests.bound(x.detach(), 2),
    "register_kernel": lambda m, x: x + torch.ops.tugline_tests.registered(x.detach()),
    "composite": lambda m, x: torch.ops.tugline_tests.composite(x),
    "by name": lambda m, x: x + torch.ops.tugline_tests.calls_by_name(x.detach()),
}


@pytest.mark.first(4)
@pytest.mark.parametrize("name", WIRINGS)
def test_it_equals_the_plain_loop(name):
    assert_exact(WIRINGS[name])


@pytest.mark.long
def test_they_run_on_every_stage():
    assert_exact_on_both_stages(WIRINGS.values(), schedule="zero_bubble", micro_batches=6)


@pytest.mark.parametrize("name", ["custom_op", "Library", "bound method", "composite", "by name"])
def test_a_change_to_what_they_read_takes_effect(name):
    case = around(WIRINGS[name])
    batch = case.batches()[0]
    with Twins(case, stages=1) as twins:
        twins.step(batch)
        for change in ({"shift": torch.ones(16)}, {"forward": 2.0}, {"backward": 0.5}):
            SETTINGS.update(change)
            twins.step(batch)


def test_defining_an_operator_again_takes_effect():
    def define(factor):
        @torch.library.custom_op("tugline_tests::again", mutates_args=())
        def again(x: Tensor) -> Tensor:
            return x * factor

    case = around(lambda m, x: x + torch.ops.tugline_tests.again(x.detach()))
    with Twins(case, stages=1) as twins:
        for factor, batch in enumerate(case.batches(2), 1):
            define(factor)
            # When torch collects the earlier definition, it drops this one from its own list.
            gc.collect()
            twins.step(batch)
        assert twins.pipe._programs._captures == 2


def test_an_exception_names_the_line_and_the_next_step_works():
    case = around(WIRINGS["custom_op"])
    good = case.batches()[0]
    with Twins(case, stages=1) as twins:
        with pytest.raises(tugline.OpError, match=f"no wave, at {line_of(wave._init_fn, 3)}"):
            twins.pipe.step((good[0] * torch.nan, good[1]))
        twins.step(good)


CPP_OPERATOR = """
#include <ATen/core/Tensor.h>
#include <torch/library.h>

TORCH_LIBRARY(tugline_cpp_tests, library) {
  library.def("cube(Tensor x) -> Tensor");
  library.impl("cube", c10::DispatchKey::CPU, [](const at::Tensor& x) { return x.pow(3); });
}
"""


@pytest.mark.long
def test_a_node_loads_a_library_of_cpp_operators(tmp_path):
    root, built = Path(torch.__file__).parent, tmp_path / "cube.so"
    (tmp_path / "cube.cpp").write_text(CPP_OPERATOR)
    flags = ["-std=c++20", "-shared", "-fPIC", f"-I{root}/include", f"-L{root}/lib"]
    command = ["g++", *flags, tmp_path / "cube.cpp", "-ltorch_cpu", "-lc10", "-o", built]
    subprocess.run(command, check=True, timeout=150)
    torch.ops.load_library(built)
    torch.library.register_autograd(
        "tugline_cpp_tests::cube",
        lambda ctx, dy: dy * 3 * ctx.saved_tensors[0] ** 2,
        setup_context=save_input,
    )
    assert_exact(lambda m, x: torch.ops.tugline_cpp_tests.cube(x), **ON_A_NODE)
