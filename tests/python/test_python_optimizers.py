"""Optimisers that have no C++ form, against themselves in the plain loop."""

import pytest
import torch
from torch import optim

import tugline
from models import MLP, RESNET, TIED
from reference import Twins, assert_same_bits, pipeline, plain_step


class Signed(optim.Optimizer):
    """It keeps numbers in every place that it can, and gives its parameters new memory."""

    def __init__(self, parameters, shape=lambda update: update.sign()):
        super().__init__(parameters, {"lr": 0.01, "turns": 0})
        self.calls, self.shape = 0, shape

    def step(self):
        self.calls += 1
        for group in self.param_groups:
            group["turns"] += 1
            for p in group["params"]:
                if p.grad is None:
                    continue
                state = self.state[p]
                state["history"] = [*state.get("history", []), p.grad.clone()]
                rate = group["lr"] / (self.calls + group["turns"])
                p.data = p.data - rate * self.shape(sum(state["history"]))


def flat_state(optimizer):
    state = optimizer.state_dict()["state"]
    return {(i, name): value for i in sorted(state) for name, value in sorted(state[i].items())}


@pytest.mark.parametrize(
    "kind",
    [optim.Adagrad, optim.Adadelta, optim.Adamax, optim.NAdam, optim.Rprop, optim.Adafactor],
)
def test_those_of_torch(kind):
    with Twins(RESNET, kind, stages=1, schedule="interleaved") as twins:
        for batch in RESNET.batches(3):
            twins.step(batch)
    assert_same_bits(*map(flat_state, twins.optimizers))


@pytest.mark.long
def test_on_nodes_with_groups_a_scheduler_and_state_carried_in(tmp_path):
    def rmsprop(parameters):
        listed = list(parameters)
        return optim.RMSprop([{"params": listed[::2]}, {"params": listed[1::2], "momentum": 0.5}])

    first, *rest = TIED.batches(4)
    with Twins(TIED, rmsprop, stages=2) as twins:
        for model, optimizer in zip(twins.models, twins.optimizers, strict=True):
            plain_step(model, TIED.loss_fn, optimizer, first, 4)
        schedulers = [optim.lr_scheduler.ExponentialLR(each, 0.5) for each in twins.optimizers]
        for batch in rest:
            twins.step(batch)
            for scheduler in schedulers:
                scheduler.step()
    assert_same_bits(*map(flat_state, twins.optimizers))
    torch.save(twins.optimizers[0].state_dict(), tmp_path / "optimizer.pt")


@pytest.mark.long
def test_one_of_the_users_own_keeps_what_it_changes():
    with Twins(MLP, Signed, stages=2) as twins:
        for batch in MLP.batches(3):
            twins.step(batch)
    ours = twins.optimizers[0]
    assert (ours.calls, ours.param_groups[0]["turns"]) == (3, 3)
    assert [len(state["history"]) for state in ours.state.values()] == [3] * 8


class ClipsByItself(optim.SGD):
    def step(self):
        torch.nn.utils.clip_grad_norm_(self.param_groups[0]["params"], 0.1)
        super().step()


class Wrapper(optim.Optimizer):
    def __init__(self, parameters):
        self.inner = optim.SGD(parameters)
        super().__init__(self.inner.param_groups, {})

    def step(self):
        self.inner.step()


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (optim.LBFGS, "cannot run LBFGS.step.*closure"),
        (lambda parameters: ClipsByItself(parameters, lr=0), "depend on the others"),
        (Wrapper, "it holds a SGD"),
        (list, "must be a torch.optim.Optimizer"),
    ],
)
def test_those_that_are_refused(make, message):
    model = MLP.model()
    with pytest.raises(tugline.ConfigError, match=message):
        pipeline(model, MLP.loss_fn, make(model.parameters()))


def test_one_stage_sees_all_parameters():
    with Twins(MLP, ClipsByItself, stages=1) as twins:
        twins.step(MLP.batches(1)[0])
