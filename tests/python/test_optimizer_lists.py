"""Several optimisers over separate parameters, against themselves in the plain loop."""

import copy
import os
import signal

import pytest
import torch
from safetensors.torch import load_file
from torch import nn, optim
from torch.optim.lr_scheduler import ExponentialLR, StepLR
from typer.testing import CliRunner

import tugline
from models import MLP, TIED, Case, class_loss
from reference import assert_same_bits, pipeline
from tugline._cli.commands import app


def muon_and_adamw(model):
    matrices, others = ([p for p in model.parameters() if (p.dim() == 2) == x] for x in (1, 0))
    return [optim.Muon(matrices, lr=0.01), optim.AdamW(others, lr=0.01)]


def one_of_each(model):
    """The native ones have rows of different lengths, and every stage has several members."""
    listed = list(model.parameters())
    return (
        optim.SGD([{"params": listed[:1]}, {"params": listed[6:7], "lr": 0.2}], 0.1, momentum=0.9),
        optim.RMSprop(listed[1:5:3]),
        optim.Adam([listed[2], listed[5]], lr=0.02),
        optim.Adagrad(listed[3:4]),
        optim.Adam(listed[7:], lr=0.05, amsgrad=True),
    )


def schedulers_of(optimizers):
    return [StepLR(optimizers[0], 3, 0.5), ExponentialLR(optimizers[-1], 0.8)]


class Loop:
    def __init__(self, make=muon_and_adamw, case=MLP):
        self.case, self.model = case, case.model()
        self.optimizers = make(self.model)
        self.schedulers = schedulers_of(self.optimizers)

    def open(self, **keywords):
        keywords = {"micro_batches": 1, "stages": 2} | keywords
        return pipeline(self.model, self.case.loss_fn, self.optimizers, **keywords)

    def train(self, batches, pipe=None, clip=None):
        for batch in batches:
            if pipe is None:
                self.model.zero_grad()
                self.case.loss_fn(self.model, batch).backward()
                if clip:
                    nn.utils.clip_grad_norm_(self.model.parameters(), clip)
                for optimizer in self.optimizers:
                    optimizer.step()
            else:
                pipe.step(batch)
            for scheduler in self.schedulers:
                scheduler.step()
        return self

    def assert_is_like(self, other, **tolerances):
        def contents(loop):
            states = [each.state_dict()["state"] for each in loop.optimizers]
            rates = [group["lr"] for each in loop.optimizers for group in each.param_groups]
            return loop.model.state_dict(), states, rates

        tolerances = {"rtol": 0, "atol": 0} | tolerances
        torch.testing.assert_close(contents(self), contents(other), **tolerances)


@pytest.mark.long
@pytest.mark.parametrize(("make", "case"), [(one_of_each, MLP), (muon_and_adamw, TIED)])
@pytest.mark.first(1)
def test_with_schedulers_clipping_and_state_that_is_read_and_written(make, case):
    ours, plain, batches = Loop(make, case), Loop(make, case), case.batches(4)
    with ours.open(clip_grad_norm=0.05) as pipe:
        ours.train(batches[:2], pipe).assert_is_like(plain.train(batches[:2], clip=0.05))
        saved = copy.deepcopy(plain.optimizers[0].state_dict())
        ours.train(batches[2:3], pipe), plain.train(batches[2:3], clip=0.05)
        for loop in (ours, plain):
            loop.optimizers[0].load_state_dict(copy.deepcopy(saved))
            for state in loop.optimizers[-1].state.values():
                state["exp_avg"].neg_()
        ours.train(batches[3:], pipe)
    ours.assert_is_like(plain.train(batches[3:], clip=0.05))


def test_native_members_need_no_python_on_a_stage():
    def native(model):
        return [optim.SGD(model[:4].parameters(), 0.1), optim.AdamW(model[4:].parameters())]

    ours = Loop(native)
    with ours.open(replicas=2, micro_batches=2) as pipe:
        ours.train(MLP.batches(3), pipe)
        for node in pipe.nodes[1:]:
            with open(f"/proc/{node.pid}/maps") as maps:  # noqa: PTH123
                assert "libtorch_python" not in maps.read()
    # The replicas sum in another order.
    ours.assert_is_like(Loop(native).train(MLP.batches(3)), rtol=1e-4, atol=1e-6)


def test_on_a_gpu_each_member_keeps_its_own_hyperparameters(simulated_gpu):
    def twins(model):
        return [optim.Adam(model[:4].parameters(), 0.1), optim.Adam(model[4:].parameters(), 0.001)]

    ours = Loop(twins)
    with ours.open(stages=1, device="cuda") as pipe:
        ours.train(MLP.batches(3), pipe)
    # A GPU's update is fused.
    ours.assert_is_like(Loop(twins).train(MLP.batches(3)), rtol=1e-4, atol=1e-5)


def test_sparse_adam_beside_adam():
    def build():
        return nn.Sequential(nn.Embedding(9, 4, sparse=True), nn.Linear(4, 9))

    def make(model):
        return [optim.SparseAdam(model[0].parameters()), optim.Adam(model[1].parameters())]

    case = Case(build, lambda rows: tuple(torch.randint(9, (2, rows))), class_loss)
    ours, plain = Loop(make, case), Loop(make, case).train(case.batches(3))
    with ours.open(stages=1) as pipe:
        ours.train(case.batches(3), pipe)
        expected = plain.model[0].weight.grad.to_dense()
        torch.testing.assert_close(ours.model[0].weight.grad.to_dense(), expected)
        assert pipe.grad_norms()["0.weight"] == pytest.approx(expected.norm().item())
    ours.assert_is_like(plain, rtol=1e-5, atol=1e-7)


def test_a_checkpoint_opens_under_another_layout_but_not_for_other_optimizers(tmp_path):
    first, second, batches = Loop(one_of_each), Loop(one_of_each), MLP.batches(4)
    with first.open(stages=1) as pipe:
        first.train(batches[:2], pipe)
        pipe.save(tmp_path, extra=[each.state_dict() for each in first.schedulers])
    with second.open(stages=1, schedule="interleaved") as pipe:
        for scheduler, state in zip(second.schedulers, pipe.load(tmp_path), strict=True):
            scheduler.load_state_dict(state)
        second.train(batches[2:], pipe)
    second.assert_is_like(Loop(one_of_each).train(batches))
    message = r"state of SGD \+ SGD \+ RMSprop .* is Muon \+ Adam"
    with Loop().open(stages=1) as pipe, pytest.raises(tugline.CheckpointError, match=message):
        pipe.load(tmp_path)


def native_pair(model):
    return [optim.SGD(model[::4].parameters(), 0.1, 0.9), optim.Adam(model[2::4].parameters())]


def recovery_of(loop, folder, count=2):
    state = {str(index): each for index, each in enumerate(loop.schedulers[:count])}
    return tugline.Recovery(folder, every=2, state=state)


@pytest.mark.long
def test_recovery_survives_a_node_and_resumes_every_schedule(tmp_path):
    first, forgetful, last = (Loop(native_pair) for _ in range(3))
    batches = MLP.batches(7)
    with first.open(recovery=recovery_of(first, tmp_path)) as pipe:
        first.train(batches[:3], pipe)
        os.kill(pipe.nodes[1].pid, signal.SIGKILL)
        first.train(batches[3:5], pipe)
    with (
        forgetful.open(stages=1, recovery=recovery_of(forgetful, tmp_path, count=1)) as pipe,
        pytest.raises(tugline.CheckpointError, match=r"optimizer\[1\] has started over"),
    ):
        pipe.step(batches[5])
    with last.open(stages=1, recovery=recovery_of(last, tmp_path)) as pipe:
        last.train(batches[5:], pipe)
    last.assert_is_like(Loop(native_pair).train(batches))


ENTRY = """
from models import MLP
from test_optimizer_lists import Loop

def build():
    loop = Loop()
    parts = {"optimizer": loop.optimizers, "scheduler": loop.schedulers}
    return parts | {"model": loop.model, "loss_fn": MLP.loss_fn, "batches": MLP.batches(7)}
"""
JOB = """
kind = "pipeline"
entry = "listed_entry.py:build"
steps = {steps}
stages = 1
micro_batches = 1
numerics = "exact"
threads = 1
output = "out"
[checkpoint]
dir = "saved"
"""


def test_a_job_file_plans_trains_and_resumes(tmp_path):
    (tmp_path / "listed_entry.py").write_text(ENTRY)
    for command, steps in (("plan", 2), ("run", 2), ("run", 7)):
        (tmp_path / "job.toml").write_text(JOB.format(steps=steps))
        result = CliRunner().invoke(app, [command, str(tmp_path / "job.toml")])
        assert result.exit_code == 0, result.output
    assert "resuming after step 2" in result.output
    [shard] = (tmp_path / "out").glob("*.safetensors")
    expected = Loop().train(MLP.batches(7)).model.state_dict()
    assert_same_bits({key: load_file(shard)[key] for key in expected}, expected)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda _: [], "empty list"),
        (
            lambda model: [optim.SGD(model.parameters()), None],
            r"optimizer\[1\] must be .* NoneType",
        ),
        (
            lambda model: [optim.SGD(model.parameters()), optim.Adam(model[2].parameters())],
            r"2.weight was given to both optimizer\[0\] and optimizer\[1\]",
        ),
    ],
)
def test_lists_that_are_refused(make, message):
    model = MLP.model()
    with pytest.raises(tugline.ConfigError, match=message):
        pipeline(model, MLP.loss_fn, make(model))


def test_a_group_may_be_added_but_not_one_that_another_optimizer_has():
    def pair(model):
        return [optim.SGD(model[0].parameters(), 0.1, 0.9), optim.Adam(model[2].parameters())]

    ours, plain, batches = Loop(pair), Loop(pair), MLP.batches(3)
    with ours.open(stages=1) as pipe:
        for loop, runner in ((ours, pipe), (plain, None)):
            loop.schedulers = []
            loop.train(batches[:1], runner)
            loop.optimizers[0].add_param_group({"params": loop.model[4].parameters(), "lr": 0.3})
            loop.train(batches[1:], runner)
        ours.assert_is_like(plain)
        ours.optimizers[1].add_param_group({"params": ours.model[4].bias})
        with pytest.raises(tugline.ConfigError, match=r"4\.bias was given to both"):
            pipe.step(batches[0])
