"""A step gives the whole batch's loss and gradients, and is cut wherever it can be."""

import dataclasses
import inspect

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import models
import tugline
from models import MLP, RESNET, Case, Wired, regression, regression_loss, vectors
from reference import assert_trains_like_the_plain_loop
from whole_batch import assert_gives_the_whole_batchs_step, count_captures, how_it_ran, plain_sgd

WEIGHTS = torch.linspace(0.1, 5, 16)


def labels_of(y):
    """Some rows, and so some micro-batches, have none."""
    return y.argmax(1).masked_fill(y[:, 0] > -0.2, -100)


def contrastive(m, x, y):
    a, b = F.normalize(m(x)), F.normalize(m(y))
    return F.cross_entropy(a @ b.T * m[0].bias[0].exp(), torch.arange(len(x)))


def pairs_stacked_by_the_loss(m, x, y):
    scores = m(torch.cat([x, y])).sum(1)
    return -F.logsigmoid(scores[: len(x)] - scores[len(x) :]).mean()


def terms_added_in_place(m, x, y):
    out = m(x)
    loss = (out - y).square().sum()
    loss /= 50
    loss += out.mean().square()
    return loss


def diagonal_hidden_in_place(m, x, y):
    out = m(x)
    similar = out @ out.T
    similar.fill_diagonal_(-1e4)
    return similar.logsumexp(1).mean()


class SummedLoss(torch.autograd.Function):
    @staticmethod
    def forward(ctx, out):
        ctx.save_for_backward(out)
        return out.square().sum() / 20

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.saved_tensors[0] / 10


def gradient_penalty(m, x, y):
    x = x.clone().requires_grad_()
    (slope,) = torch.autograd.grad(m(x).sum(), x, create_graph=True)
    return (slope.norm(dim=1) - 1).square().mean()


def hooked(hook):
    def loss(m, x, y):
        h = m[:4](x)
        h.register_hook(hook)
        return F.mse_loss(m[4:](h), y)

    return loss


def clipped_gradient_of_a_weight(m, x, y):
    weight = m[0].weight * 1
    weight.register_hook(lambda gradient: gradient.clamp(-1e-4, 1e-4))
    return F.mse_loss(m[1:](F.linear(x, weight)), y)


ONE_PASS = {
    "sum": lambda m, x, y: F.mse_loss(m(x), y, reduction="sum") / 100,
    "ignored labels": lambda m, x, y: F.cross_entropy(m(x), labels_of(y)),
    "class weights": lambda m, x, y: F.cross_entropy(m(x), labels_of(y), WEIGHTS),
    "smoothing": lambda m, x, y: F.cross_entropy(m(x), labels_of(y), label_smoothing=0.2),
    "masked mean": lambda m, x, y: ((m(x) - y).square() * (y > 1.5)).sum() / (y > 1.5).sum(),
    "clamped count": lambda m, x, y: (m(x) * (y > 2)).sum() / (y > 2).sum().clamp(min=1),
    "normalised weights": lambda m, x, y: (m(x).square() * (y.abs() / y.abs().sum())).sum(),
    "sum, mean and decay": lambda m, x, y: (
        m(x).sum() / 99 + F.l1_loss(m(x), y) + sum(p.square().sum() for p in m.parameters()) / 9
    ),
    "a size in each row": lambda m, x, y: ((m(x) - y).square() / len(x)).sum(),
    "one less than the rows": lambda m, x, y: m(x).square().sum() / (len(x) - 1),
    "picked by row numbers": lambda m, x, y: -m(x)[torch.arange(len(x)), y.argmax(1)].mean(),
    "weighed by row numbers": lambda m, x, y: (m(x).sum(1) * torch.arange(len(x))).mean(),
    "the first rows": lambda m, x, y: m(x).square()[:5].mean(),
    "batch mean": lambda m, x, y: F.kl_div(
        m(x).log_softmax(1), y.softmax(1), reduction="batchmean"
    ),
    "a branch on the batch": lambda m, x, y: m(x).square().mean() * (2 if y.max() > 1.9 else 1),
    "a branch on the size": lambda m, x, y: m(x).square().mean() * (2 if len(x) > 6 else 1),
    "ops without a rule": lambda m, x, y: (m(x).sort(1).values * y.flip(1)).var(1).mean(),
    "pairs stacked by the loss": pairs_stacked_by_the_loss,
    "a gradient penalty": gradient_penalty,
    "no padding of the rows": lambda m, x, y: F.mse_loss(m[2:](F.pad(m[:2](x), (1, -1, 0, 0))), y),
    "flags of other rows": lambda m, x, y: (m(x).square().sum(1) * (y[:, 0] > 0).roll(1)).mean(),
    "a hook on rows": hooked(lambda gradient: gradient.clamp(-1e-3, 1e-3)),
    "metrics": lambda m, x, y: {
        "loss": (loss := F.cross_entropy(out := m(x), labels_of(y))),
        "perplexity": loss.exp(),
        "right": (out.argmax(1) == y.argmax(1)).sum(),
        "peak": out.detach().max(),
        "spread": out.std(),
        "rows": len(x),
    },
    "a mean times its count": lambda m, x, y: {
        "count": (count := (labels_of(y) >= 0).sum()),
        "loss_sum": F.cross_entropy(m(x), labels_of(y)) * count,
    },
}
TAIL = {
    "rmse": lambda m, x, y: F.mse_loss(m(x), y).sqrt(),
    "dice": lambda m, x, y: (m(x).sigmoid() * (y > 0)).sum() / (m(x).sigmoid().sum() + 1),
    "contrastive": contrastive,
    "halves": lambda m, x, y: -F.logsigmoid(torch.sub(*m(x).chunk(2))).mean(),
    "neighbours": lambda m, x, y: m(x).view(-1, 2, 16).diff(dim=1).square().mean(),
    "hardest": lambda m, x, y: (m(x) - y).square().sum(1).topk(4).values.mean(),
    "maximum": lambda m, x, y: (m(x) - y).max(),
    "covariance": lambda m, x, y: ((out := m(x)).T @ out).square().mean() + out.std(0).mean(),
    "selected": lambda m, x, y: (m(x) - y)[y > 0.5].square().mean(),
    "in place": terms_added_in_place,
    "diagonal": diagonal_hidden_in_place,
}
UNCUT = {
    "statistics in the body": lambda m, x, y: F.mse_loss(m[2:]((h := m[:2](x)) - h.mean(0)), y),
    "rows shifted by padding": lambda m, x, y: F.mse_loss(m[2:](F.pad(m[:2](x), (0, 0, 1, -1))), y),
    "a sum inside a Function": lambda m, x, y: SummedLoss.apply(m(x)),
    "a hook that mixes rows": hooked(lambda gradient: gradient / gradient.norm()),
    "a hook on a weight": clipped_gradient_of_a_weight,
}
LOSSES = {"one pass": ONE_PASS, "tail": TAIL, "uncut": UNCUT}


def of_mlp(loss):
    return Case(models.mlp, vectors, lambda model, batch: loss(model, *batch))


@pytest.mark.parametrize(("how", "name"), [(how, name) for how in LOSSES for name in LOSSES[how]])
def test_losses(how, name):
    # Its micro-batches have two rows or one.
    pipe = assert_gives_the_whole_batchs_step(of_mlp(LOSSES[how][name]), stages=2)
    assert how_it_ran(pipe) == how, pipe.plan
    assert count_captures(pipe) == 1


def test_padding_that_only_a_micro_batch_would_get():
    def loss(m, x, y):
        return m(F.pad(x, (0, 0, 0, -len(x) % 4))).square().mean()

    assert_gives_the_whole_batchs_step(of_mlp(loss), stages=1)


@pytest.mark.covering
@pytest.mark.parametrize(
    "layout",
    [
        {"stages": 3, "schedule": "zero_bubble", "micro_batches": 5},
        {"stages": 2, "schedule": "interleaved", "numerics": "exact", "recompute": True},
        {"stages": 2, "replicas": 2, "micro_batches": 3},
        {"stages": 1, "micro_batches": 40},
    ],
    ids=str,
)
@pytest.mark.parametrize("loss", [ONE_PASS["metrics"], ONE_PASS["sum"], contrastive])
def test_layouts(layout, loss):
    assert how_it_ran(assert_gives_the_whole_batchs_step(of_mlp(loss), **layout)) != "uncut"


@pytest.mark.parametrize(
    "loss",
    [
        lambda m, x, y: F.cross_entropy(m(x), y.argmax(1)) / 3 + 0.7 * F.mse_loss(m(x), y),
        lambda m, x, y: F.cross_entropy(m(x), y.argmax(1), label_smoothing=0.1),
        lambda m, x, y: m(x).square().sum() / len(x) + m[0].weight.abs().sum() / 7,
        lambda m, x, y: F.mse_loss(m(x)[:, :1].squeeze(), y[:, :1].squeeze()),
    ],
)
def test_a_mean_over_rows_has_the_bits_of_weighing_by_rows(loss):
    assert_trains_like_the_plain_loop(of_mlp(loss), micro_batches=7)


@pytest.mark.first(2)
@pytest.mark.parametrize("name", ["ignored labels", "metrics", "rmse", "contrastive", "halves"])
def test_evaluation(name):
    case = of_mlp((ONE_PASS | TAIL)[name])
    model, [batch] = case.model(), case.batches(1)

    def outputs(model, batch):
        out = model(batch[0])
        return {"out": out, "turned": out.T, "pairs": out @ out.T, "top": out.max(), "n": len(out)}

    pipe = tugline.Pipeline(model, case.loss_fn, plain_sgd(model), stages=2, micro_batches=8)
    with pipe, torch.no_grad():
        wanted = case.loss_fn(model, batch)
        wanted = wanted if isinstance(wanted, dict) else {"loss": wanted}
        assert pipe.evaluate(batch) == pytest.approx(wanted.pop("loss").item(), rel=1e-5)
        assert pipe.metrics == pytest.approx({k: float(v) for k, v in wanted.items()}, rel=1e-5)
        expected = outputs(model, batch)
        expected["top"] = expected["top"][None]
        torch.testing.assert_close(pipe.evaluate(batch, outputs), expected)
        assert len(pipe._evaluation._outputs.latest[0][1]) == 8


class Routed(nn.Module):
    """Sorts the rows by a key, and puts them back. Only so many of them may have a turn."""

    def __init__(self, capacity=None):
        super().__init__()
        self.layer, self.capacity = nn.Linear(16, 16), capacity

    def forward(self, x):
        order = x[:, 0].argsort()
        out = self.layer(x[order]).tanh()
        if self.capacity:
            out = out * (torch.ones_like(out).cumsum(0) <= self.capacity)
        return out[order.argsort()]


@pytest.mark.parametrize(
    ("layer", "how"),
    [
        (Routed, "one pass"),
        (lambda: Routed(capacity=6), "uncut"),
        (lambda: Wired(lambda m, x: m.a(x).t_().unsqueeze_(0).transpose_(1, 2)[0]), "one pass"),
        (
            lambda: nn.Sequential(
                nn.Unflatten(1, (2, 8)), nn.InstanceNorm1d(2, affine=True), nn.Flatten()
            ),
            "one pass",
        ),
    ],
)
def test_layers_that_seem_to_mix_rows(layer, how):
    case = regression(lambda: nn.Sequential(nn.Linear(16, 16), layer(), nn.Linear(16, 16)))
    assert how_it_ran(assert_gives_the_whole_batchs_step(case, stages=2)) == how


def test_by_default_batch_norm_sees_the_whole_batch_on_one_stage():
    pipe = assert_gives_the_whole_batchs_step(RESNET, tolerance=1e-3, stages=None)
    assert (pipe.plan.stages, pipe.plan.micro_batches, len(pipe.nodes)) == (1, 1, 1)
    assert "in module '1'" in str(pipe.plan)


def test_one_stage_may_follow_an_evaluation_and_a_trace(tmp_path):
    model, [batch] = RESNET.model(), RESNET.batches(1)
    recovery = tugline.Recovery(tmp_path / "saved")
    with tugline.Pipeline(model, RESNET.loss_fn, plain_sgd(model), recovery=recovery) as pipe:
        with pipe.trace(tmp_path / "trace.json"):
            before = pipe.evaluate(batch)
            pipe.step(batch)
        assert len(pipe.nodes) == 1
        assert before != pipe.evaluate(batch)
        assert pipe.evaluate(batch) == pytest.approx(RESNET.loss_fn(model.eval(), batch).item())
    assert "backward.0" in (tmp_path / "trace.json").read_text()


def test_the_plan_names_the_line_that_prevents_a_cut():
    def wiring(m, x):
        h = m.a(x)
        h = h.softmax(0)
        return m.c(m.b(h))

    plan = assert_gives_the_whole_batchs_step(regression(lambda: Wired(wiring)), stages=2).plan
    assert (plan.stages, plan.replicas, plan.tensor_parallel, plan.micro_batches) == (2, 1, 1, 1)
    assert len(plan.memory_mb) == 2
    assert f"{__file__}:{inspect.getsourcelines(wiring)[1] + 2}" in str(plan)
    assert "h.softmax(0)" in str(plan)


def test_with_a_number_of_micro_batches_the_plan_says_what_batch_norm_sees():
    twins = assert_trains_like_the_plain_loop(RESNET)
    assert "sees each micro-batch by itself" in str(twins.pipe.plan)


def test_a_buffer_is_written_once_a_step_though_a_tail_needs_two_passes():
    case = Case(RESNET.build, models.images, lambda m, b: models.class_loss(m, b).sqrt())
    model = case.model()
    with tugline.Pipeline(model, case.loss_fn, plain_sgd(model), micro_batches=3) as pipe:
        pipe.step(case.batches(1)[0])
        assert (how_it_ran(pipe), model[1].num_batches_tracked) == ("tail", 3)


def test_both_passes_draw_the_same_dropout():
    def loss_fn(model, batch):
        return model(batch[0]).square().mean().sqrt()

    model = nn.Sequential(nn.Linear(16, 16, bias=False), nn.Dropout())
    before = model[0].weight.detach().clone()
    with tugline.Pipeline(
        model, loss_fn, torch.optim.SGD(model.parameters(), lr=1), micro_batches=8
    ) as pipe:
        loss = pipe.step(vectors(12))
    # The loss is homogeneous in the weight, so it equals the weight times its gradient.
    assert (before * (before - model[0].weight)).sum().item() == pytest.approx(loss, rel=1e-4)


def test_a_draw_with_no_batch_axis_is_made_once_a_step():
    def outputs(model, batch):
        return torch.rand(()) + 0 * model(batch[0]), torch.rand(len(batch[0]), 1) + 0 * model(
            batch[0]
        )

    model, batch = MLP.model(), MLP.batches(1)[0]
    with tugline.Pipeline(model, regression_loss, plain_sgd(model), micro_batches=8) as pipe:
        shared, own = pipe.evaluate(batch, outputs)
        assert (shared.unique().numel(), own.unique().numel()) == (1, 12)
        pipe.step(batch)
        assert not torch.equal(pipe.evaluate(batch, outputs)[0], shared)


@pytest.mark.parametrize(
    "layer",
    [
        lambda: nn.LSTM(16, 16),
        lambda: nn.GRU(16, 16),
        lambda: nn.TransformerEncoderLayer(16, 2, 8, 0.0),
    ],
)
@pytest.mark.parametrize("length", [5, 8])
def test_time_first(layer, length):
    def loss_fn(model, batch):
        out = model[0](batch[0])
        return F.cross_entropy(model[1]((out[0] if isinstance(out, tuple) else out)[-1]), batch[1])

    def batch(_):
        return torch.randn(length, 8, 16), torch.randint(16, (8,))

    case = Case(lambda: nn.ModuleList([layer(), models.mlp(1)]), batch, loss_fn)
    plan = assert_gives_the_whole_batchs_step(case, micro_batches=4).plan
    assert "dim 1 of batch[0], dim 0 of batch[1]" in str(plan)


@dataclasses.dataclass(frozen=True)
class Example:
    x: torch.Tensor
    y: np.ndarray
    labels: list
    paths: list


def test_arrays_and_lists_in_a_dataclass_need_one_capture():
    def loss_fn(model, batch):
        out = model(batch.x)
        return F.mse_loss(out, torch.from_numpy(batch.y)) + F.cross_entropy(
            out, torch.tensor(batch.labels)
        )

    batches = [
        Example(x, y.numpy(), y.argmax(1).tolist(), [f"{step}-{row}.png" for row in range(12)])
        for step, (x, y) in enumerate(MLP.batches(3))
    ]
    pipe = assert_gives_the_whole_batchs_step(Case(models.mlp, None, loss_fn), batches)
    assert (how_it_ran(pipe), count_captures(pipe)) == ("one pass", 1)


@pytest.mark.parametrize(
    "read",
    [
        lambda out, b: sum(row[:n].sum() for row, n in zip(out, b["lengths"], strict=True)) / 50,
        lambda out, b: out.mean() * float(b["array"].sum()),
        lambda out, b: (out.sum(1) * torch.Tensor(b["array"] * 2)).mean(),
        lambda out, b: out[b["lengths"]].mean() * isinstance(b["array"], np.ndarray),
    ],
)
def test_arrays_and_lists_that_python_reads(read):
    batches = [
        {"x": x, "lengths": (y.argmax(1) % 12).tolist(), "array": y[:, 0].numpy()}
        for x, y in MLP.batches(3)
    ]
    assert_gives_the_whole_batchs_step(
        Case(models.mlp, None, lambda m, b: read(m(b["x"]), b)), batches
    )


@pytest.mark.parametrize("rows", [10, 16])
def test_a_tensor_that_all_rows_share(rows):
    def batch(_):
        return *vectors(rows), torch.rand(16)

    case = Case(models.mlp, batch, lambda m, b: F.mse_loss(m(b[0] * b[2]), b[1]))
    assert "gets all of batch[2]" in str(assert_gives_the_whole_batchs_step(case).plan)


def test_a_graph_runs_uncut():
    def loss_fn(model, graph):
        source, target = graph["edges"]
        states = model[:2](graph["x"])
        return model[2:](states.index_add(0, target, states[source])).square().mean()

    graphs = [{"x": torch.randn(n, 16), "edges": torch.randint(n, (2, 2 * n))} for n in (5, 9)]
    assert (
        how_it_ran(assert_gives_the_whole_batchs_step(Case(models.mlp, None, loss_fn), graphs))
        == "uncut"
    )


@pytest.mark.first(1)
@pytest.mark.parametrize(
    "loss",
    [
        lambda out, y: F.cross_entropy(out.flatten(0, 1), labels_of(y.flatten(0, 1))),
        lambda out, y: (out - y).square().sum() / (y.shape[0] * y.shape[1]),
        lambda out, y: (out.mean(1) @ out.mean(1).T).logsumexp(1).mean(),
    ],
)
def test_lengths_that_change_share_a_capture(loss):
    torch.manual_seed(0)
    batches = [(torch.randn(8, n, 16), torch.randn(8, n, 16)) for n in range(3, 11)]
    case = Case(models.mlp, None, lambda m, b: loss(m(b[0]), b[1]))
    pipe = assert_gives_the_whole_batchs_step(case, batches, micro_batches=3)
    assert (count_captures(pipe), pipe.plan.micro_batches) == (2, 3)
