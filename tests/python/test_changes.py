"""What the script changes between steps takes effect."""

import functools
import types

import pytest
import torch

import models
from models import MLP, RESNET, Case, Wired, regression
from reference import Twins

SMOOTHING = 0.0


def train_with(change, case):
    with Twins(case) as twins:
        for step, batch in enumerate(case.batches(4)):
            twins.step(batch)
            change(twins, step)


def weighted(weight):
    return Case(models.mlp, models.vectors, lambda m, b: models.regression_loss(m, b) * weight())


def test_a_number_in_a_closure():
    weight = 1.0

    def change(twins, step):
        nonlocal weight
        weight /= 2

    train_with(change, weighted(lambda: weight))


def test_a_global_that_a_helper_reads(monkeypatch):
    def change(twins, step):
        monkeypatch.setitem(globals(), "SMOOTHING", 0.1 * step)

    train_with(change, weighted(lambda: 1 - SMOOTHING))


def test_an_attribute_of_a_settings_object_in_a_partial():
    settings = types.SimpleNamespace(weights={"main": [1.0]})

    def change(twins, step):
        settings.weights["main"][0] += 1

    train_with(change, weighted(functools.partial(lambda s: s.weights["main"][0], settings)))


@pytest.mark.parametrize("how", ["in place", "through data", "replaced"])
def test_a_tensor_in_a_closure_needs_no_new_capture(how):
    weight = torch.tensor(1.0)

    def change(twins, step):
        nonlocal weight
        if how == "replaced":
            weight = weight / 2
        else:
            (weight if how == "in place" else weight.data).div_(2)
        assert len(twins.pipe._programs._programs) == 1

    train_with(change, weighted(lambda: weight))


def test_what_the_loss_does_not_read_needs_no_new_capture():
    settings = types.SimpleNamespace(weight=1.0, steps_so_far=0)

    def change(twins, step):
        settings.steps_so_far += 1
        assert len(twins.pipe._programs._programs) == 1

    train_with(change, weighted(lambda: settings.weight))


def test_a_module_attribute():
    def change(twins, step):
        for model in twins.models:
            model.gain += 1

    train_with(change, regression(lambda: Wired(lambda m, x: m.b(m.a(x)) * m.gain, gain=1)))


def test_eval_and_train_mode():
    def change(twins, step):
        for model in twins.models:
            model.train(step % 2 == 1)

    train_with(change, RESNET)


def test_freezing_and_thawing():
    def change(twins, step):
        for model in twins.models:
            model[:4].requires_grad_(step % 2 == 1)

    train_with(change, MLP)


def test_a_hook_that_is_added():
    def change(twins, step):
        for model in twins.models:
            model[0].register_forward_hook(lambda module, inputs, output: output * 2)
            model[2].weight.register_hook(lambda gradient: gradient / 2)

    train_with(change, MLP)


def test_weights_loaded_before_the_first_step_are_used():
    with Twins(MLP) as twins:
        for model in twins.models:
            torch.nn.init.eye_(model[6].weight)
        twins.check()
        twins.step(MLP.batches()[0])


def test_capturing_at_every_step_is_pointed_out():
    weight = 1.0
    case = weighted(lambda: weight)
    with Twins(case, stages=1) as twins:
        for batch in case.batches(9):
            twins.step(batch)
            weight += 0.01
        with pytest.warns(UserWarning, match=r"anew.*loss_fn\.weight\.weight changes"):
            twins.step(batch)


def test_the_globals_of_another_environments_package_are_not_watched(tmp_path, monkeypatch):
    folder = tmp_path / "site-packages"
    folder.mkdir()
    (folder / "counting.py").write_text(
        "calls = 0\ndef same(x):\n    global calls\n    calls = calls + 1\n    return x\n"
    )
    monkeypatch.syspath_prepend(folder)
    import counting

    def check(twins, step):
        assert len(twins.pipe._programs._programs) == 1

    train_with(check, regression(lambda: Wired(lambda m, x: m.a(counting.same(x)))))
