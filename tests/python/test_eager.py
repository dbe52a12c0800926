"""Python that depends on the data runs on a rank, and gives what the plain script gives."""

import copy
import gc
import inspect
import math
import random
import threading
from collections import Counter
from contextvars import ContextVar

import numpy as np
import pytest
import scipy.optimize
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence
from torch.utils.checkpoint import checkpoint

import tugline
from tugline._capture.recorder import Recorder
from whole_batch import count_captures, how_it_ran


class Net(nn.Module):
    def __init__(self, middle, **members):
        super().__init__()
        self.a = nn.Sequential(nn.Linear(8, 8), nn.Tanh())
        self.b = nn.Sequential(nn.Linear(8, 8), nn.Tanh())
        self.c = nn.Linear(8, 8)
        self.middle = middle
        for name, member in members.items():
            setattr(self, name, member)

    def forward(self, x):
        return self.c(self.b(self.middle(self, self.a(x))))


def mse(model, batch):
    return F.mse_loss(model(batch[0]), batch[1])


def batches(count=6, rows=8):
    generator = torch.Generator().manual_seed(1)
    return [(x, x.flip(1)) for x in torch.randn(count, rows, 8, generator=generator)]


def adamw(parameters):
    """It moves a parameter whose gradient is zero, but not one that has none."""
    return torch.optim.AdamW(parameters, lr=0.01, weight_decay=0.1, eps=1e-4)


def seed_all():
    torch.manual_seed(0)
    random.seed(0)
    np.random.seed(0)


def compare(build, loss_fn=mse, data=None, accumulates=False, **keywords):
    """Returns the closed pipeline, its model and the plain one."""
    data = data or batches()
    seed_all()
    plain, expected = build(), []
    optimizer = adamw(plain.parameters())
    for batch in data:
        optimizer.zero_grad()
        losses = []
        for item in batch if accumulates else [batch]:
            loss = loss_fn(plain, item)
            losses.append(loss["loss"] if isinstance(loss, dict) else loss)
            (losses[-1] / (len(batch) if accumulates else 1)).backward()
        optimizer.step()
        expected.append(torch.stack(losses).mean().item())
    next_draws = random.random(), np.random.rand()

    seed_all()
    model = build()
    keywords = {"stages": 1, "threads": 1, "micro_batches": 8} | keywords
    with tugline.Pipeline(model, loss_fn, adamw(model.parameters()), **keywords) as pipe:
        found = [pipe.step(micro_batches=x) if accumulates else pipe.step(x) for x in data]
    assert found == pytest.approx(expected, rel=1e-4), pipe.plan
    torch.testing.assert_close(model.state_dict(), plain.state_dict(), rtol=1e-3, atol=1e-5)
    assert (random.random(), np.random.rand()) == next_draws
    return pipe, model, plain


def in_python(pipe):
    """The names of the functions that the plan says run as Python."""
    named = (x.partition(" runs as Python")[0] for x in pipe.plan.reasons if "as Python" in x)
    return sorted(name.rpartition("<locals>.")[2] for name in named)


def item(m, h):
    return h * math.log(2 + h.abs().mean().item())


def weight_to_list(m, h):
    return h * m.c.bias.tolist()[0]


def through_numpy(m, h):
    return h + torch.from_numpy(np.sin(h.detach().numpy()))


def python_random(m, h):
    return h * random.uniform(0.5, 1.5)


def numpy_mask_in_place(m, h):
    h = h.clone()
    return fill_rows(h, m.c.bias)


def fill_rows(h, values):
    h[torch.tensor(np.random.rand(len(h)) < 0.5)] = values
    return h


def own_numpy_generator(m, h):
    return h + torch.tensor(m.numpy_generator.normal(size=8), dtype=h.dtype)


def own_torch_generator(m, h):
    return h + torch.rand(8, generator=m.generator)


def matcher(m, h):
    rows, columns = scipy.optimize.linear_sum_assignment(h.detach())
    return h + h[torch.as_tensor(rows), torch.as_tensor(columns)].sum()


def sparse_tensor(m, h):
    return torch.sparse.mm(torch.eye(len(h)).roll(1, 0).to_sparse(), h)


def count(m, h):
    return h * (1 + (h > 0.3).sum().item() / 100)


def loop_until_small(m, h):
    while h.norm() > 1 + 2 * h[0, 0].sin().abs() ** 0.2:
        h = h * 0.9
    return h


def loop_over_nonzero(m, h):
    out = h.clone()
    for (row,) in (h[:, 0] > 0).nonzero():
        out[row] = h[row] * 2
    return out


def formatted_key(m, h):
    return h * {"0": 0.5, "1": 1.0}.get(f"{h[0].argmax()}", 1 + int(f"{h[1].argmax()}") / 9)


def gradient_hook(m, h):
    h.register_hook(lambda gradient: gradient / (1 + gradient.norm().item()))
    return h


def members():
    return {
        "generator": torch.Generator().manual_seed(3),
        "numpy_generator": np.random.default_rng(3),
        "lock": threading.Lock(),
    }


@pytest.mark.parametrize(
    "middle",
    [
        item,
        weight_to_list,
        through_numpy,
        python_random,
        own_numpy_generator,
        own_torch_generator,
        matcher,
        sparse_tensor,
        count,
        loop_until_small,
        loop_over_nonzero,
        formatted_key,
    ],
)
def test_only_the_function_that_needs_it_runs_as_python(middle):
    pipe, *_ = compare(lambda: Net(middle, **members()), data=batches(12))
    assert in_python(pipe) == [middle.__name__]
    assert count_captures(pipe) <= 5
    lines, start = inspect.getsourcelines(middle)
    [remark] = (each for each in pipe.plan.reasons if "as Python" in each)
    assert any(f"{__file__}:{start + i})" in remark for i in range(1, len(lines)))
    assert "of the forward pass's arithmetic" in remark


def test_a_write_to_an_argument():
    pipe, *_ = compare(lambda: Net(numpy_mask_in_place))
    assert in_python(pipe) == ["fill_rows"]


@pytest.mark.parametrize("is_on_the_argument", [False, True])
def test_a_hook_that_reads_a_gradient_sees_all_of_it(is_on_the_argument):
    def middle(m, h):
        return gradient_hook(m, h) + h if is_on_the_argument else hook_on_a_copy(h)

    compare(lambda: Net(middle))


def hook_on_a_copy(h):
    (copy := h * 1).register_hook(lambda gradient: gradient / (1 + gradient.norm().item()))
    return copy


def scale_of(h):
    return h.abs().max().item()


def test_a_function_that_returns_a_float_takes_its_caller_along():
    def middle(m, h):
        return h / scale_of(h)

    pipe, *_ = compare(lambda: Net(middle))
    assert in_python(pipe) == ["middle"]


def test_a_result_whose_shape_changes_takes_its_caller_along():
    def chosen(h):
        return h[torch.from_numpy(h.detach().numpy()[:, 0] > -0.2)]

    def middle(m, h):
        return h + chosen(h).sum(0)

    pipe, *_ = compare(lambda: Net(middle))
    assert in_python(pipe) == ["middle"]


def identity(m, h):
    return h


def mixup(model, batch):
    share, order = np.random.beta(2, 2), torch.from_numpy(np.random.permutation(len(batch[0])))
    output = model(share * batch[0] + (1 - share) * batch[0][order])
    return share * F.mse_loss(output, batch[1]) + (1 - share) * F.mse_loss(output, batch[1][order])


def normalised_loss(model, batch):
    loss = mse(model, batch)
    return {"loss": loss / (1 + loss.item()), "plain": loss.item()}


def ctc(model, batch):
    scores = model(batch[0][:, None] * torch.linspace(1, 2, 6)[:, None]).log_softmax(2)
    targets, lengths = (batch[1][:, :3] > 0) + 1, 1 + (batch[1][:, 3] > 0)
    return F.ctc_loss(scores.transpose(0, 1), targets, torch.full_like(lengths, 6), lengths)


@pytest.mark.parametrize("loss_fn", [mixup, normalised_loss, ctc])
def test_the_model_that_a_python_loss_calls_stays_compiled(loss_fn):
    calls = []

    def middle(m, h):
        calls.append(isinstance(h, torch._subclasses.FakeTensor))
        return h

    pipe, *_ = compare(lambda: Net(middle), loss_fn, stages=2 if loss_fn is mixup else 1)
    assert in_python(pipe) == [loss_fn.__name__]
    assert "but for the modules that it calls" in str(pipe.plan)
    assert "did 0% of" in str(pipe.plan)
    assert how_it_ran(pipe) == ("uncut" if loss_fn is mixup else "tail")
    assert count_captures(pipe) == 1
    if loss_fn is normalised_loss:
        assert 0 < pipe.metrics["plain"] < 5


class Experts(nn.Module):
    def __init__(self, capacity=None, count=6):
        super().__init__()
        self.gate = nn.Linear(8, count)
        experts = (nn.Sequential(nn.Linear(8, 8), nn.Tanh()) for _ in range(count))
        self.experts = nn.ModuleList(experts)
        self.capacity = capacity

    def forward(self, _, h):
        weights, chosen = self.gate(h).softmax(-1).max(-1)
        out = torch.zeros_like(h)
        for number in chosen.unique().tolist():
            rows = (chosen == number).nonzero()[: self.capacity, 0]
            out[rows] = self.experts[number](h[rows]) * weights[rows, None]
        return out


def test_experts_in_a_loop_are_pipelined_and_an_idle_one_is_not_updated():
    pipe, *_ = compare(lambda: Net(Experts()), data=batches(10), stages=2, micro_batches=4)
    assert in_python(pipe) == ["Experts.forward"]
    assert how_it_ran(pipe) == "one pass"


def test_experts_with_a_capacity_see_the_whole_batch():
    pipe, *_ = compare(lambda: Net(Experts(capacity=7)), data=batches(10))
    assert how_it_ran(pipe) != "one pass"


def test_a_branch_that_no_probe_takes_prevents_the_cut():
    def middle(m, h):
        h = h + torch.from_numpy(np.zeros(8, np.float32) * len(h.nonzero().numpy()[:0]))
        return h * 2 if (h[:, 0] == 0.5).any() else h

    pipe, *_ = compare(lambda: Net(middle))
    assert how_it_ran(pipe) != "one pass"


class Dropping(nn.Module):
    def __init__(self, draw):
        super().__init__()
        layers = (nn.Sequential(nn.Linear(8, 8, False), nn.BatchNorm1d(8)) for _ in range(4))
        self.layers, self.draw = nn.ModuleList(layers), draw

    def forward(self, _, h):
        for layer in self.layers:
            if self.draw() > 0.5:
                h = layer(h)
        return h


def test_layer_drop_by_numpy():
    pipe, *_ = compare(lambda: Net(Dropping(lambda: np.random.rand())), data=batches(16))
    assert count_captures(pipe) <= 8


def test_layer_drop_by_torch_drops_at_its_rate_and_stops_capturing():
    seed_all()
    model = Net(Dropping(lambda: torch.rand([])))
    with tugline.Pipeline(model, mse, optimizer := adamw(model.parameters()), stages=1) as pipe:
        for batch in batches(60):
            pipe.step(batch)
    assert count_captures(pipe) <= 10
    for linear, norm in model.middle.layers:
        assert 15 < optimizer.state[linear.weight]["step"] == norm.num_batches_tracked < 45


def test_packed_sequences():
    def middle(m, h):
        steps, lengths = h[:, None] * torch.linspace(1, 2, 5)[:, None], 1 + (h[:, :4] > 0).sum(1)
        packed = pack_padded_sequence(steps, lengths, batch_first=True, enforce_sorted=False)
        return pad_packed_sequence(m.lstm(packed)[0], batch_first=True)[0].sum(1)

    compare(lambda: Net(middle, lstm=nn.LSTM(8, 8)))


def test_logs_and_counters_reach_the_caller():
    def middle(m, h):
        m.history["means"].append(h.mean().item())
        m.signs[h[0, 0].item() > 0] += 1
        m.calls += 1
        return h

    def build():
        return Net(middle, history={"means": []}, signs=Counter(), calls=0)

    pipe, model, plain = compare(build, data=batches(12))
    assert model.history["means"] == pytest.approx(plain.history["means"], abs=1e-5)
    assert (model.signs, model.calls) == (plain.signs, 12)
    assert count_captures(pipe) <= 2


HISTORY, CALLS = [], 0


def test_a_log_and_a_counter_in_globals():
    def loss_fn(model, batch):
        global CALLS
        loss = mse(model, batch)
        HISTORY.append(loss.item())
        CALLS += 1
        return loss

    pipe, *_ = compare(lambda: Net(identity), loss_fn)
    assert (HISTORY[6:], CALLS) == (pytest.approx(HISTORY[:6], rel=1e-4), 12)
    assert (how_it_ran(pipe), count_captures(pipe)) == ("tail", 1)


def test_a_log_in_a_closure_may_outgrow_its_tensor():
    log = []

    def loss_fn(model, batch):
        loss = mse(model, batch)
        log.append([loss.item()] * 1000)
        return loss

    compare(lambda: Net(identity), loss_fn)
    assert np.array(log[6:]) == pytest.approx(np.array(log[:6]), rel=1e-4)


def track(m, h):
    size = h.abs().mean().item()
    m.average = size if m.average is None else 0.5 * m.average + 0.5 * size


def divide_by_the_average(m, h):
    track(m, h)
    return h / m.average


@pytest.mark.parametrize("accumulates", [False, True])
def test_a_float_that_is_kept_from_step_to_step(accumulates):
    data = batches(12)
    data = [data[i : i + 3] for i in range(0, 12, 3)] if accumulates else data
    pipe, model, plain = compare(
        lambda: Net(divide_by_the_average, average=None), data=data, accumulates=accumulates
    )
    assert model.average == pytest.approx(plain.average, rel=1e-4)
    assert count_captures(pipe) <= 3


def test_a_tensor_that_is_kept_from_step_to_step():
    def middle(m, h):
        m.last = h.detach() + (0 if m.last is None else m.last / 2)
        return h + m.last

    pipe, model, plain = compare(lambda: Net(middle, last=None))
    torch.testing.assert_close(model.last, plain.last)
    assert count_captures(pipe) <= 3


def test_a_term_that_python_stores_for_the_loss_keeps_its_gradient():
    def middle(m, h):
        m.penalty = h.square().mean() * h.abs().max().item()
        return h

    pipe, *_ = compare(lambda: Net(middle), lambda m, b: mse(m, b) + m.penalty)
    assert in_python(pipe) == ["middle"]


COLLECTED = ContextVar("collected", default=None)


def test_a_tensor_that_a_context_variable_collects_is_not_lost():
    def middle(m, h):
        COLLECTED.get().append(h * h.max().item())
        return h

    def loss_fn(model, batch):
        COLLECTED.set(terms := [])
        return mse(model, batch) + sum(term.mean() for term in terms)

    with pytest.raises(tugline.CaptureError, match="ContextVar, which cannot be sent"):
        compare(lambda: Net(middle), loss_fn)


def test_a_result_that_is_only_sometimes_used_gives_no_gradient_otherwise():
    def middle(m, h):
        side = m.side(h)
        return h + side if h[0, 0].item() * 1.0 > 0 else h * 1

    compare(lambda: Net(middle, side=nn.Sequential(nn.Linear(8, 8))), data=batches(12))


def test_a_gradient_penalty_in_python():
    def loss_fn(model, batch):
        x = batch[0].clone().requires_grad_()
        output = model(x)
        (slope,) = torch.autograd.grad(output.sum(), x, create_graph=True)
        return F.mse_loss(output, batch[1]) + slope.square().mean() / (1 + slope.norm().item())

    compare(lambda: Net(identity), loss_fn)


@pytest.mark.parametrize("is_reentrant", [False, True])
def test_python_under_activation_checkpointing(is_reentrant):
    def middle(m, h):
        return checkpoint(lambda h: m.inner(item(m, h)), h, use_reentrant=is_reentrant)

    compare(lambda: Net(middle, inner=nn.Linear(8, 8)))


@pytest.mark.parametrize("is_reentrant", [False, True])
def test_activation_checkpointing_repeats_its_dropout(is_reentrant):
    def block(m, h):
        return m.inner(F.dropout(h)).tanh() * F.dropout(h) * torch.rand([])

    def train(middle):
        seed_all()
        model = Net(middle, inner=nn.Linear(8, 8))
        keywords = {"split": ["inner"], "numerics": "exact"}
        with tugline.Pipeline(model, mse, adamw(model.parameters()), **keywords) as pipe:
            return [pipe.step(batch) for batch in batches(3)], model.state_dict()

    checkpointed = train(lambda m, h: checkpoint(block, m, h, use_reentrant=is_reentrant))
    torch.testing.assert_close(checkpointed, train(block))


def test_evaluation():
    seed_all()
    model, (batch, *_) = Net(item), batches()
    plain = copy.deepcopy(model)
    with tugline.Pipeline(model, mse, adamw(model.parameters()), stages=1) as pipe:
        assert pipe.evaluate(batch) == pytest.approx(mse(plain, batch).item())
        found = pipe.evaluate(batch, lambda m, b: (m(b[0]), m(b[0]).max().item()))
    torch.testing.assert_close(found[0], plain(batch[0]).detach())
    assert found[1].item() == pytest.approx(plain(batch[0]).max().item())


def test_an_exception_on_a_rank_names_its_line_and_undoes_the_step():
    def middle(m, h):
        return h / math.sqrt(1 - 9 * h.isnan().float().mean().item())

    model, (good, bad, *_) = Net(middle), batches()
    with tugline.Pipeline(model, mse, adamw(model.parameters()), stages=1) as pipe:
        pipe.step(good)
        with pytest.raises(tugline.OpError, match=r"(?s)math domain error.*math\.sqrt"):
            pipe.step((bad[0] * math.nan, bad[1]))
        pipe.step(good)
        assert pipe.steps_done == 2


def test_an_object_that_cannot_be_sent_is_named():
    def middle(m, h):
        with m.lock:
            return h * h.max().item()

    with pytest.raises(tugline.CaptureError, match=r"middle must run as Python.*uses a lock"):
        compare(lambda: Net(middle, **members()))


def test_changing_lengths_share_a_capture():
    def middle(m, h):
        return m.experts(m, h.flatten(0, 1)).view(h.shape)

    data = [
        (x := torch.randn(8, length, 8, generator=torch.Generator().manual_seed(length)), x.flip(2))
        for length in (3, 3, 4, 9, 5, 6, 7, 10, 11, 12, 13)
    ]
    pipe, *_ = compare(lambda: Net(middle, experts=Experts(count=16)), data=data)
    assert (how_it_ran(pipe), in_python(pipe)) == ("one pass", ["Experts.forward"])
    assert count_captures(pipe) <= 5


def matched_loss(output, boxes):
    total = 0
    for predicted, wanted in zip(output.view(-1, 4, 2), boxes, strict=True):
        total = total + (predicted[best_rows(predicted, wanted)] - wanted).square().sum()
    return total / sum(map(len, boxes))


def best_rows(predicted, wanted):
    costs = torch.cdist(wanted, predicted).detach()
    return torch.as_tensor(scipy.optimize.linear_sum_assignment(costs)[1])


def test_targets_of_any_length_stop_needing_captures():
    seed_all()
    data = [(x, [torch.randn(random.randint(1, 4), 2) for _ in x]) for x, _ in batches(60, rows=3)]
    pipe, *_ = compare(lambda: Net(identity), lambda m, b: matched_loss(m(b[0]), b[1]), data)
    assert in_python(pipe) == ["matched_loss"]
    assert count_captures(pipe) <= 14


@pytest.mark.parametrize("reads_names", [False, True])
def test_arrays_and_lists_in_the_batch(reads_names):
    def loss_fn(model, batch):
        loss = mse(model, batch)
        scale = len(batch[4][0]) if reads_names else 1
        return loss / (1 + loss.item()) * np.median(batch[2]).item() * max(batch[3]) * scale

    data = [
        (x, y, x[:, 0].abs().numpy(), [index + 1] * 8, ["x" * (index + 1)] * 8)
        for index, (x, y) in enumerate(batches(4))
    ]
    pipe, *_ = compare(lambda: Net(identity), loss_fn, data)
    assert count_captures(pipe) == (4 if reads_names else 1)


def test_a_float_that_the_loss_hands_to_the_model_in_an_attribute():
    def loss_fn(model, batch):
        model.scale = batch[0].std().item()
        loss = mse(model, batch)
        model.scale = loss.item()
        return loss

    compare(lambda: Net(lambda m, h: h if m.scale is None else h * m.scale, scale=None), loss_fn)


class Cache:
    def __init__(self, rows):
        self.rows = rows


def with_a_cache(h):
    return h * 2, Cache([h[row] for (row,) in (h[:, 0] > 0).nonzero()])


@pytest.mark.parametrize("is_used", [False, True])
def test_an_object_that_varies_takes_the_caller_along_only_if_that_uses_it(is_used):
    def middle(m, h):
        h, cache = with_a_cache(h)
        return h + sum(cache.rows) if is_used else h

    pipe, *_ = compare(lambda: Net(middle))
    assert in_python(pipe) == ["middle" if is_used else "with_a_cache"]


@pytest.mark.long
def test_the_values_of_a_capture_do_not_outlast_it():
    def count_alive():
        alive = (each for each in gc.get_objects() if type(each) is torch.Tensor)
        return sum(each.shape == (77, 8) and not each.is_meta for each in alive)

    model, data = Net(item), batches(2, rows=77)
    gc.collect()
    before, recorders = count_alive(), [x for x in gc.get_objects() if type(x) is Recorder]
    with tugline.Pipeline(model, normalised_loss, adamw(model.parameters()), stages=1) as pipe:
        for batch in data:
            pipe.step(batch)
        assert count_alive() == before
        for _ in range(2):
            gc.collect()
        assert all(each in recorders for each in gc.get_objects() if type(each) is Recorder)
