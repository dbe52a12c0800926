"""The caller's model and optimiser can be read and written while a pipeline is open."""

import copy
import gc
import io
import os
import pickle
import signal
import subprocess
import sys
import threading

import pytest
import torch
from torch import nn

import tugline
from models import MLP, RESNET, TIED
from reference import Twins, assert_same_bits, pipeline, plain_step, sgd
from served import ask, serve


def saved_and_loaded(model):
    torch.save(model, file := io.BytesIO())
    file.seek(0)
    return torch.load(file, weights_only=False)


READERS = {
    "state_dict": lambda model: model.state_dict(),
    "deepcopy": lambda model: copy.deepcopy(model).state_dict(),
    "torch.save": lambda model: saved_and_loaded(model).state_dict(),
    "forward": lambda model: {
        "out": model[:1](torch.ones(2, 3, 4, 4)),
        "end": model[-1](torch.ones(32)),
    },
    "numpy": lambda model: {k: torch.tensor(p.data.numpy()) for k, p in model.named_parameters()},
    "foreach": lambda model: dict(enumerate(torch._foreach_mul([*model.parameters()], 2))),
}


@pytest.mark.first(2)
@pytest.mark.parametrize("name", READERS)
def test_reading(name):
    with Twins(RESNET, stages=3) as twins:
        for batch in RESNET.batches(3):
            twins.step(batch)
            assert_same_bits(*map(READERS[name], twins.models))
    assert {type(p) for p in twins.model.parameters()} == {nn.Parameter}


def reset_statistics(model):
    for module in model.modules():
        if isinstance(module, nn.BatchNorm2d):
            module.reset_running_stats()


def replace_buffers(model):
    for module in model.modules():
        if isinstance(module, nn.BatchNorm2d):
            module.running_var = module.running_var * 2


def assign_data(model):
    for parameter in model.parameters():
        parameter.data = parameter.data / 2


WRITERS = {
    "load_state_dict": lambda model: model.load_state_dict(RESNET.model().state_dict()),
    "clamp through data": lambda model: [p.data.clamp_(-0.1, 0.1) for p in model.parameters()],
    "through numpy": lambda model: [p.detach().numpy().fill(0.01) for p in model[-1].parameters()],
    "assign data": assign_data,
    "reset buffers": reset_statistics,
    "replace buffers": replace_buffers,
}


@pytest.mark.first(2)
@pytest.mark.parametrize("name", WRITERS)
def test_writing(name):
    with Twins(RESNET, stages=3) as twins:
        for batch in RESNET.batches(3):
            twins.step(batch)
            for model in twins.models:
                WRITERS[name](model)
        twins.check()


def test_a_write_reaches_all_replicas_and_frozen_weights():
    model, plain = TIED.model(), TIED.model()
    optimizers = [sgd(each.parameters()) for each in (model, plain)]
    with pipeline(model, TIED.loss_fn, optimizers[0], replicas=2) as pipe:
        for batch in TIED.batches(3):
            for each in (model, plain):
                each.layers[2].requires_grad_(False)
                for parameter in each.parameters():
                    parameter.data.mul_(0.9)
            wanted = plain_step(plain, TIED.loss_fn, optimizers[1], batch, 4)
            assert pipe.step(batch) == pytest.approx(wanted, rel=1e-5)


@pytest.mark.parametrize("holder", ["buffer", "attribute", "frozen"])
@pytest.mark.parametrize("is_taken_early", [False, True])
def test_a_write_with_no_trace_reaches_a_large_constant(holder, is_taken_early):
    model = torch.nn.Sequential(torch.nn.Linear(70, 70), torch.nn.Linear(70, 70))
    table = torch.ones(70, 70)
    if holder == "buffer":
        model[1].register_buffer("table", table)
    else:
        model[1].table = table if holder == "attribute" else torch.nn.Parameter(table, False)
    del table
    model[1].register_forward_hook(lambda module, _, output: output @ module.table)
    array = model[1].table.numpy() if is_taken_early else None
    optimizer, x = torch.optim.SGD(model.parameters(), lr=0), torch.randn(8, 70)
    with tugline.Pipeline(model, lambda m, x: m(x).square().mean(), optimizer, split=["1"]) as pipe:
        first = pipe.step(x)
        for factor in (4, 16):
            pipe.step(x)
            (array if is_taken_early else model[1].table.data)[:] *= 2
            assert pipe.step(x) == pytest.approx(factor * first)


def test_tensors_that_were_taken_earlier_stay_live():
    with Twins(MLP, stages=3) as twins:
        held = [model.state_dict() for model in twins.models]
        for batch in MLP.batches(3):
            twins.step(batch)
            assert_same_bits(*held)
            for state in held:
                state["6.bias"].data.zero_()


def test_a_write_outlasts_a_call_that_is_refused():
    with Twins(MLP, stages=3) as twins:
        held = [model[6].bias.data for model in twins.models]
        for batch in MLP.batches(2):
            twins.step(batch)
            for bias in held:
                bias.zero_()
            with pytest.raises(tugline.ConfigError):
                twins.pipe.step(None)


def test_nothing_travels_while_nobody_looks_at_values(monkeypatch):
    with Twins(RESNET, stages=3) as twins:
        first, *others = RESNET.batches(4)
        twins.step(first)
        twins.model.state_dict()
        twins.step(first)
        with monkeypatch.context() as patch:
            for name in ("fetch", "store", "_send"):
                patch.setattr(twins.pipe._state, name, None)
            for batch in others:
                twins.step(batch)
                twins.optimizers[0].zero_grad()
                assert sum(p.numel() for p in twins.model.parameters() if p.requires_grad)
                assert next(twins.model[-1].parameters()).device.type == "cpu"


def test_rank_0_trains_the_callers_own_tensors():
    with Twins(MLP) as twins:
        twins.step(MLP.batches(1)[0])
        [held] = twins.pipe._core.fetch(["0.weight"])
        assert held.data_ptr() == twins.model[0].weight.data_ptr()


@pytest.mark.first(1)
@pytest.mark.parametrize("make", [sgd, torch.optim.AdamW, torch.optim.RMSprop])
def test_the_optimizers_state(make):
    with Twins(MLP, make_optimizer=make, stages=3) as twins:
        first, second, third, fourth = MLP.batches(4)
        twins.step(first)
        early = [copy.deepcopy(each.state_dict()) for each in twins.optimizers]
        torch.testing.assert_close(early[0]["state"], early[1]["state"], rtol=0, atol=0)
        twins.step(second)
        for optimizer, state in zip(twins.optimizers, early, strict=True):
            optimizer.load_state_dict(state)
        twins.step(third)
        for optimizer, model in zip(twins.optimizers, twins.models, strict=True):
            del optimizer.state[model[6].bias]
            [*optimizer.state[model[6].weight].values()][-1].mul_(0.5)
        twins.step(fourth)
        states = [
            pickle.loads(pickle.dumps(each)).state_dict()["state"] for each in twins.optimizers
        ]
        torch.testing.assert_close(*states, rtol=0, atol=0)


def test_two_pipelines_take_turns_on_one_model_and_optimizer():
    with (
        Twins(MLP, stages=3) as twins,
        pipeline(twins.model, MLP.loss_fn, twins.optimizers[0]) as other,
    ):
        pipes = twins.pipe, other
        for index, batch in enumerate(MLP.batches(5)):
            twins.pipe = pipes[index % 2]
            twins.step(batch)
        assert_same_bits(other.state_dict(), twins.plain_model.state_dict())


def test_export_and_a_checkpoint_have_the_current_weights(tmp_path):
    with Twins(MLP, stages=3) as twins:
        [batch] = MLP.batches(1)
        twins.step(batch)
        tugline.export(twins.model, {"input": batch[0]}, tmp_path / "export")
        with serve(tmp_path / "export") as served:
            [out] = ask(served, input=batch[0]).values()
        torch.testing.assert_close(out, twins.plain_model(batch[0]))
        for model in twins.models:
            model[6].bias.data.zero_()
        twins.pipe.save(tmp_path / "saved")
        twins.pipe.step(batch)
        twins.pipe.load(tmp_path / "saved")
        twins.step(batch)


def test_recovery_replays_from_the_weights_that_there_were(tmp_path):
    case = copy.copy(MLP)
    case.build = lambda: nn.Sequential(nn.Linear(16, 300), nn.Tanh(), nn.Linear(300, 16))
    with Twins(case, recovery=tugline.Recovery(tmp_path)) as twins:
        for step, batch in enumerate(MLP.batches(4)):
            twins.step(batch)
            for model in twins.models:
                model[2].weight.data.mul_(0.9)
            if step == 1:
                os.kill(twins.pipe.nodes[1].pid, signal.SIGKILL)


def test_another_thread_waits_for_the_step():
    with Twins(MLP) as twins:
        twins.step(MLP.batches(1)[0])
        seen = []
        reader = threading.Thread(target=lambda: seen.append(twins.model.state_dict()))
        reader.start()
        reader.join(30)
        assert_same_bits(seen[0], twins.plain_model.state_dict())


def test_a_pipeline_that_is_dropped_loses_nothing():
    twins = Twins(MLP, stages=3)
    twins.step(MLP.batches(1)[0])
    nodes, twins.pipe = twins.pipe.nodes, None
    gc.collect()
    with pytest.raises(ProcessLookupError):
        os.kill(nodes[1].pid, 0)
    assert_same_bits(*(model.state_dict() for model in twins.models))
    torch.testing.assert_close(*(each.state_dict()["state"] for each in twins.optimizers))


LEFT_OPEN = """
import atexit, sys, torch, tugline
model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Linear(4, 4))
atexit.register(lambda: torch.save(model.state_dict(), sys.argv[1] + "/late.pt"))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
keywords = {"stages": 2, "recovery": tugline.Recovery(sys.argv[1] + "/saved")}
pipe = tugline.Pipeline(model, lambda m, x: m(x).square().mean(), optimizer, **keywords)
pipe.step(torch.ones(8, 4))
torch.save(pipe.state_dict(), sys.argv[1] + "/wanted.pt")
"""


def test_a_pipeline_that_is_open_at_exit_loses_nothing(tmp_path):
    subprocess.run([sys.executable, "-c", LEFT_OPEN, tmp_path], check=True, timeout=120)
    assert_same_bits(torch.load(tmp_path / "late.pt"), torch.load(tmp_path / "wanted.pt"))
    assert [each.name for each in (tmp_path / "saved").iterdir()] == ["step-000000001"]
