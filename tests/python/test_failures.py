"""A failure names its cause, and nothing hangs."""

import itertools
import os
import signal
import socket
import threading
import time
from contextlib import nullcontext

import psutil
import pytest
import torch
from torch import nn

import tugline
from models import MLP, RESNET, TRANSFORMER, Case
from reference import Twins, assert_same_bits, pipeline, sgd

pytestmark = pytest.mark.timeout(60)


@pytest.mark.first(2)
@pytest.mark.covering
@pytest.mark.parametrize("schedule", ["1f1b", "gpipe", "interleaved", "zero_bubble"])
@pytest.mark.parametrize("row", [0, 11])
def test_a_kernel_error_on_the_last_stage_undoes_the_step(schedule, row):
    with Twins(RESNET, stages=3, schedule=schedule) as twins:
        for images, labels in RESNET.batches(3):
            wrong = labels.clone()
            wrong[row] = 99
            with pytest.raises(
                tugline.OpError,
                match=r"rank 2: aten::nll_loss_forward .*models\.py:\d+.* 99 is out of bounds",
            ):
                twins.pipe.step((images, wrong))
            twins.check()
            twins.step((images, labels))
        assert twins.pipe.steps_done == 3


@pytest.mark.parametrize("stages", [1, 2])
def test_a_kernel_error_on_the_first_stage_names_the_module(stages):
    ids, targets = TRANSFORMER.batches()[0]
    wrong = ids.clone(memory_format=torch.contiguous_format)
    wrong[7, 0] = 50
    with Twins(TRANSFORMER, stages=stages) as twins:
        with pytest.raises(tugline.OpError, match=r"rank 0: aten::embedding in module 'embed'"):
            twins.pipe.step((wrong, targets))
        twins.step((ids, targets))


class Lookups(nn.Module):
    """Each stage writes its statistics, and then looks up its own column of the ids."""

    def __init__(self):
        super().__init__()
        self.norms = nn.ModuleList(nn.BatchNorm1d(4) for _ in range(3))
        self.tables = nn.ModuleList(nn.Embedding(5, 4) for _ in range(3))

    def forward(self, x, ids):
        for stage, (norm, table) in enumerate(zip(self.norms, self.tables, strict=True)):
            x = norm(x) * table(ids[:, stage])
        return x


def test_a_kernel_error_in_any_stage_and_piece_leaves_parameters_and_buffers():
    case = Case(
        Lookups,
        lambda rows: (torch.randn(rows, 4), torch.randint(5, (rows, 3))),
        lambda model, batch: model(*batch).tanh().mean(),
    )
    x, ids = case.batches()[0]
    with Twins(case, split=["norms.1", "norms.2"]) as twins:
        for stage, piece in itertools.product(range(3), range(4)):
            wrong = ids.clone()
            wrong[3 * piece, stage] = 5
            with pytest.raises(tugline.OpError, match=f"rank {stage}: .* 'tables.{stage}'"):
                twins.pipe.step((x, wrong))
            twins.check()
            twins.step((x, ids))


def open_mlp(**keywords):
    model = MLP.model()
    return model, pipeline(model, MLP.loss_fn, sgd(model.parameters()), stages=3, **keywords)


def step_until_it_fails(pipe):
    batch = MLP.batches()[0]
    while True:
        pipe.step(batch)


@pytest.mark.parametrize("when", ["before the first step", "between steps", "during a step"])
def test_a_killed_node_is_named_and_nothing_is_written_back(when):
    # Only the broken connection can end this test in time.
    model, pipe = open_mlp(timeout=1000)
    victim = pipe.nodes[1]
    if when != "before the first step":
        pipe.step(MLP.batches()[0])
    killer = threading.Timer(0.2 * (when == "during a step"), os.kill, (victim.pid, signal.SIGKILL))
    killer.start()
    if when != "during a step":
        killer.join()
    with pytest.raises(tugline.NodeError, match=f"rank 1 .*pid {victim.pid}.* SIGKILL") as caught:
        step_until_it_fails(pipe)
    killer.join()
    assert (caught.value.rank, caught.value.host) == (1, socket.gethostname())
    with pytest.raises(tugline.NodeError, match="SIGKILL"):
        pipe.step(MLP.batches()[0])
    with (
        pytest.warns(UserWarning, match="nothing was written back")
        if when != "before the first step"
        else nullcontext()
    ):
        pipe.close()
    assert_same_bits(model[-2].state_dict(), MLP.model()[-2].state_dict())


def test_a_stopped_node_is_named_after_the_timeout():
    _, pipe = open_mlp(timeout=1)
    pipe.step(MLP.batches()[0])
    os.kill(pipe.nodes[2].pid, signal.SIGSTOP)
    with pytest.raises(tugline.NodeError, match=r"rank 2 .* silent for 1 s"):
        step_until_it_fails(pipe)
    with pytest.warns(UserWarning, match="nothing was written back"):
        pipe.close()


class Slow(nn.Module):
    """One kernel of seconds, on the second stage."""

    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(16, 16), nn.Linear(16, 16)

    def forward(self, x):
        x = self.second(self.first(x))
        big = x.detach().mean().expand(5000, 5000).contiguous()
        return x + (big @ big)[0, 0] * 1e-6


@pytest.mark.long
def test_a_kernel_that_outlasts_the_timeout_is_no_failure():
    model = Slow()
    keywords = {"split": ["second"], "micro_batches": 1, "timeout": 1}
    with pipeline(model, MLP.loss_fn, sgd(model.parameters()), **keywords) as pipe:
        pipe.step(MLP.batches()[0])
        assert pipe.steps_done == 1


def test_a_node_that_cannot_start(monkeypatch):
    monkeypatch.setattr("tugline._cluster.ranks.NODE_PROGRAM", "/bin/false")
    with pytest.raises(tugline.NodeError, match="exited with status 1 while the job was starting"):
        open_mlp()


def hold_then_interrupt(pid):
    """Keeps a node stopped until the caller, which waits for it, has taken a Ctrl-C."""
    time.sleep(0.2)
    os.kill(os.getpid(), signal.SIGINT)
    time.sleep(0.5)
    os.kill(pid, signal.SIGCONT)


def test_ctrl_c_undoes_the_step_and_training_goes_on():
    first, second = RESNET.batches(2)
    with Twins(RESNET) as twins:
        twins.step(first)
        node = twins.pipe.nodes[1].pid
        os.kill(node, signal.SIGSTOP)
        # It needs the GIL, so this also shows that a step releases it.
        thread = threading.Thread(target=hold_then_interrupt, args=(node,))
        thread.start()
        with pytest.raises(KeyboardInterrupt):
            twins.pipe.step(second)
        thread.join()
        assert twins.pipe.steps_done == 1
        twins.check()
        twins.step(second)


def test_a_second_ctrl_c_kills_the_nodes():
    _, pipe = open_mlp(timeout=1000)
    pipe.step(MLP.batches()[0])
    os.kill(pipe.nodes[1].pid, signal.SIGSTOP)
    timers = [threading.Timer(delay, os.kill, (os.getpid(), signal.SIGINT)) for delay in (0.3, 1)]
    for timer in timers:
        timer.start()
    with pytest.raises(KeyboardInterrupt):
        pipe.step(MLP.batches()[0])
    for timer in timers:
        timer.join()
    assert not psutil.pid_exists(pipe.nodes[1].pid)
    with pytest.warns(UserWarning, match="second interrupt"):
        pipe.close()


def test_a_signal_handler_that_calls_the_pipeline_is_refused_and_nothing_is_lost():
    first, second = MLP.batches(2)
    with Twins(MLP) as twins:
        twins.step(first)
        node = twins.pipe.nodes[1].pid
        os.kill(node, signal.SIGSTOP)
        signal.signal(signal.SIGINT, lambda *_: twins.pipe.close())
        thread = threading.Thread(target=hold_then_interrupt, args=(node,))
        thread.start()
        with pytest.raises(tugline.ConfigError, match="signal handler"):
            twins.pipe.step(second)
        thread.join()
        twins.step(second)
