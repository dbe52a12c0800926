"""A capture changes nothing of the caller's, and a step repeats what `forward` does to objects."""

import functools

import pytest
import torch
import transformers

import library_models
import models
import tugline
from models import MLP, Case, Wired, regression
from whole_batch import assert_gives_the_whole_batchs_step, count_captures, plain_sgd


def trained(wiring, steps=4, **members):
    case = regression(lambda: Wired(wiring, **{k: v() for k, v in members.items()}))
    return assert_gives_the_whole_batchs_step(case, case.batches(steps), stages=2)


def test_a_counter_and_a_log_follow_the_steps_with_one_capture():
    def wiring(m, x):
        m.rows_seen += len(x)
        m.log.append("called")
        m.last_rows = len(x)
        return m.b(m.a(x))

    pipe = trained(wiring, rows_seen=int, log=list)
    model = pipe._model
    assert (model.rows_seen, model.log, model.last_rows) == (48, ["called"] * 4, 12)
    assert count_captures(pipe) == 1


@pytest.mark.parametrize("keywords", [{}, {"micro_batches": 1}], ids=str)
def test_tensors_that_it_keeps_for_the_user(keywords):
    def wiring(m, x):
        m.last_hidden = h = m.a(x)
        m.penalty = h.square().mean()
        return m.b(h)

    def loss_fn(model, batch):
        return models.regression_loss(model, batch) + model.penalty

    case = Case(lambda: Wired(wiring), models.vectors, loss_fn)
    model = case.model()
    with tugline.Pipeline(model, loss_fn, plain_sgd(model), **{"stages": 2} | keywords) as pipe:
        for x, y in case.batches(4):
            hidden = model.a(x).detach()
            pipe.step((x, y))
            torch.testing.assert_close(model.last_hidden, hidden)
            torch.testing.assert_close(model.penalty, hidden.square().mean())
        assert (count_captures(pipe), pipe.plan.micro_batches) == (
            2,
            keywords.get("micro_batches", 8),
        )


def test_a_counter_that_the_result_depends_on():
    def wiring(m, x):
        m.calls += 1
        return m.b(m.a(x)) * min(m.calls / 3, 1)

    assert trained(wiring, calls=int)._model.calls == 4


def test_a_counter_in_a_closure():
    def build():
        calls = 0

        def wiring(m, x):
            nonlocal calls
            calls += 1
            return m.b(m.a(x)) * (1 if calls < 3 else 2)

        return Wired(wiring)

    assert_gives_the_whole_batchs_step(regression(build), MLP.batches(4))


def test_what_is_set_up_at_the_first_call_is_set_up_once():
    def wiring(m, x):
        if not m.is_ready:
            m.shift.copy_(x.mean(0))
            m.table = torch.arange(16) / 16
            m.b.register_forward_hook(lambda module, inputs, output: output * 2)
            m.is_ready = True
        return m.b(m.a(x - m.shift)) * m.table

    pipe = trained(wiring, is_ready=bool, shift=lambda: torch.zeros(16))
    assert (len(pipe._model.b._forward_hooks), count_captures(pipe)) == (1, 2)


def test_no_fake_tensor_is_left_in_a_list_or_a_cache():
    kept = []
    ramp = functools.cache(lambda size: torch.arange(size) / size)

    def loss_fn(model, batch):
        kept.append(out := model(batch[0]))
        return (out * ramp(16)).square().mean()

    model = MLP.model()
    with tugline.Pipeline(model, loss_fn, plain_sgd(model), micro_batches=8) as pipe:
        pipe.step(MLP.batches(1)[0])
        assert pipe.plan.micro_batches == 8
    assert (kept, type(ramp(16))) == ([], torch.Tensor)


def test_a_failed_capture_changes_nothing():
    def wiring(m, x):
        m.notes["calls"] = 1
        return m.a(x) * m.a(x).sum().item() @ x

    model = Wired(wiring, notes={})
    pipe = tugline.Pipeline(model, models.regression_loss, plain_sgd(model), stages=1)
    with pipe, pytest.raises(tugline.CaptureError):
        pipe.step(MLP.batches(1)[0])
    assert model.notes == {}


@pytest.mark.long
def test_dynamic_rope_stretches_and_comes_back():
    rope = {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 4.0}
    options = {"max_position_embeddings": 16, "initializer_range": 0.2}
    case = Case(
        lambda: library_models.llama(rope_parameters=dict(rope), **options),
        None,
        library_models.own_loss,
    )
    texts = [torch.randint(3, 60, (4, length)) for length in (8, 24, 32, 24, 32, 8, 24)]
    batches = [{"input_ids": ids, "labels": ids} for ids in texts]
    assert_gives_the_whole_batchs_step(case, batches, tolerance=1e-3, micro_batches=2)


def test_export_leaves_no_hooks_behind(tmp_path):
    def states(model, input_ids):
        return model(input_ids, output_hidden_states=True, use_cache=False).hidden_states

    config = transformers.LlamaConfig(**library_models.BERT_LIKE)
    model, ids = transformers.LlamaForCausalLM(config), torch.randint(3, 60, (2, 8))
    tugline.export(
        model, {"input_ids": ids}, tmp_path, fn=lambda m, input_ids: states(m, input_ids)[-1]
    )
    assert len(states(model, ids)) == 4


def test_a_setting_that_only_torch_reads_takes_effect_though_forward_writes_its_name():
    def wiring(m, x):
        m.first.negative_slope = 0.5
        return m.b(m.second(m.first(m.a(x))))

    model = Wired(wiring, first=torch.nn.LeakyReLU(0.5), second=torch.nn.LeakyReLU())
    with tugline.Pipeline(model, models.regression_loss, plain_sgd(model), stages=1) as pipe:
        for slope, batch in zip((0.0, 3.0), MLP.batches(2), strict=True):
            model.second.negative_slope = slope
            wanted = models.regression_loss(model, batch).item()
            assert pipe.step(batch) == pytest.approx(wanted, rel=1e-5)
