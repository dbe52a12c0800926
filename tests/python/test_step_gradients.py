"""`.grad` and `grad_norms` after a step, against what the plain loop leaves behind."""

import copy
import math
import os
import signal

import pytest
import torch
from safetensors.torch import save_file
from torch import nn

import tugline
from models import MLP, TIED
from reference import Twins, assert_same_bits, pipeline, plain_step, sgd


def gradients(model):
    return {name: p.grad for name, p in model.named_parameters()}


def norms(model):
    return {name: p.grad.norm().item() for name, p in model.named_parameters()}


def own_backward(model, batch):
    MLP.loss_fn(model, batch).backward()


def test_the_usual_logging_lines():
    with Twins(TIED, stages=3) as twins:
        assert twins.pipe.grad_norms() == {}
        assert all(each is None for each in gradients(twins.model).values())
        held = []
        for batch in TIED.batches(2):
            twins.step(batch)
            twins.pipe.evaluate(batch)
            assert list(twins.pipe.grad_norms()) == list(norms(twins.plain_model))
            assert twins.pipe.grad_norms() == pytest.approx(norms(twins.plain_model))
            assert norms(twins.model) == norms(twins.plain_model)
            totals = [nn.utils.clip_grad_norm_(m.parameters(), math.inf) for m in twins.models]
            assert totals[0] == totals[1]
            held.append([gradients(model) for model in twins.models])
    for ours, plain in held:
        assert_same_bits(ours, plain)
    assert all(each is None for each in gradients(twins.model).values())
    assert "grad" not in vars(nn.Parameter)


@pytest.mark.parametrize(("clip", "replicas"), [(0.01, 2), (math.inf, 1)])
def test_they_are_divided_by_the_count_and_clipped(clip, replicas):
    def counted(model, batch):
        errors = (model(batch[0]) - batch[1]).square()
        return {"loss_sum": (errors * (batch[1] > 0)).sum(), "count": (batch[1] > 0).sum()}

    model, plain, parts = MLP.model(), MLP.model(), MLP.batches(3)
    results = [counted(plain, part) for part in parts]
    (sum(x["loss_sum"] for x in results) / sum(x["count"] for x in results)).backward()
    total = nn.utils.clip_grad_norm_(plain.parameters(), clip)
    keywords = {"clip_grad_norm": clip, "replicas": replicas, "stages": 3 - replicas}
    with tugline.Pipeline(model, counted, sgd(model.parameters()), **keywords) as pipe:
        pipe.step(micro_batches=parts)
        assert pipe.metrics["grad_norm"] == pytest.approx(total.item())
        assert pipe.grad_norms() == pytest.approx(norms(plain), rel=1e-5)
        torch.testing.assert_close(gradients(model), gradients(plain), rtol=1e-5, atol=1e-8)


def test_zeroing_fetches_nothing_and_the_callers_own_passes_are_not_polluted(monkeypatch):
    batches = iter(MLP.batches(8))
    with Twins(MLP, stages=2) as twins:
        model, plain, optimizer = twins.model, twins.plain_model, twins.optimizers[0]
        for zero in (optimizer.zero_grad, model.zero_grad, optimizer.step):
            twins.step(next(batches))
            with monkeypatch.context() as patch:
                patch.setattr(twins.pipe._state, "fetch", None)
                zero()
                assert all(each is None for each in gradients(model).values())

        twins.step(next(batches))
        model[0].weight.grad /= 2
        assert torch.equal(model[0].weight.grad, plain[0].weight.grad / 2)
        model.zero_grad(set_to_none=False)
        assert set(norms(model).values()) == {0}

        twins.step(batch := next(batches))
        model[0].weight.grad /= 2
        plain.zero_grad()
        for each in twins.models:
            own_backward(each, batch)
        assert_same_bits(gradients(model), gradients(plain))
        twins.step(next(batches))
        assert_same_bits(gradients(model), gradients(plain))
        assert all(each is None for each in gradients(copy.deepcopy(model)).values())
        tugline.capture(model, MLP.loss_fn, batch)
        assert_same_bits(gradients(model), gradients(plain))
    plain.zero_grad()
    for each in twins.models:
        own_backward(each, batch)
    assert_same_bits(gradients(model), gradients(plain))


def test_a_skipped_step_gives_nan_and_a_failed_one_nothing():
    model, [(x, y)] = MLP.model(), MLP.batches(1)
    with pipeline(model, MLP.loss_fn, sgd(model.parameters()), stages=1) as pipe:
        pipe.step((x, y))
        with pytest.warns(UserWarning, match="skipped"):
            pipe.step((x * math.nan, y))
        assert len(pipe.grad_norms()) == 8
        assert all(map(math.isnan, [*norms(model).values(), *pipe.grad_norms().values()]))
        pipe.step((x, y))
        with pytest.raises(tugline.Error):
            pipe.step((x[:, :3], y))
        assert (pipe.grad_norms(), model[0].weight.grad) == ({}, None)


def test_the_latest_of_two_pipelines_has_the_gradients():
    first, second = MLP.batches(2)
    with Twins(MLP, stages=1) as twins:
        twins.step(first)
        with pipeline(twins.model, MLP.loss_fn, twins.optimizers[0], stages=1) as other:
            other.step(second)
            plain_step(twins.plain_model, MLP.loss_fn, twins.optimizers[1], second, 4)
            assert norms(twins.model) == norms(twins.plain_model)
        assert twins.model[0].weight.grad is None


def test_a_model_on_the_meta_device(tmp_path):
    plain, [batch] = MLP.model(), MLP.batches(1)
    save_file(plain.state_dict(), tmp_path / "model.safetensors")
    plain_step(plain, MLP.loss_fn, sgd(plain.parameters()), batch, 4)
    with torch.device("meta"):
        model = MLP.model()
    with pipeline(model, MLP.loss_fn, sgd(model.parameters()), weights=tmp_path) as pipe:
        pipe.step(batch)
        assert pipe.grad_norms() == pytest.approx(norms(plain))
        assert_same_bits(gradients(model), gradients(plain))


def test_on_a_gpu(simulated_gpu):
    model, plain, [batch] = MLP.model(), MLP.model(), MLP.batches(1)
    plain_step(plain, MLP.loss_fn, sgd(plain.parameters()), batch, 4)
    with pipeline(model, MLP.loss_fn, sgd(model.parameters()), device="cuda", stages=1) as pipe:
        pipe.step(batch)
        before = simulated_gpu.counts()
        assert pipe.grad_norms() == pytest.approx(norms(plain), rel=1e-5)
        assert (simulated_gpu.counts() - before).bytes_to_host == 8 * 4
        torch.testing.assert_close(gradients(model), gradients(plain))


def test_after_a_lost_node_they_are_replayed_or_else_nan(tmp_path):
    with Twins(MLP, stages=2, recovery=tugline.Recovery(tmp_path, every=2)) as twins:
        first, second = MLP.batches(2)
        twins.step(first)
        os.kill(twins.pipe.nodes[1].pid, signal.SIGKILL)
        assert norms(twins.model) == norms(twins.plain_model)
        twins.step(second)
        twins.pipe._manager.wait()
        os.kill(twins.pipe.nodes[1].pid, signal.SIGKILL)
        with pytest.warns(UserWarning, match="lost with a node"):
            found = [*twins.pipe.grad_norms().values(), *norms(twins.model).values()]
        assert all(map(math.isnan, found))
