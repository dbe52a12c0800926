"""Losses as dicts, clipping, pieces of the user's own, and evaluation, against plain PyTorch."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import models
import tugline
from models import MLP, RESNET, TIED, TRANSFORMER
from reference import Twins, assert_same_bits, pieces_of, pipeline, sgd

LAYOUTS = [
    {"stages": 1},
    {"stages": 3, "schedule": "zero_bubble"},
    {"stages": 2, "schedule": "interleaved"},
    {"split": ["embed"]},
]


def token_loss(model, batch):
    ids, labels = batch
    logits = model(ids)
    return {
        "loss_sum": F.cross_entropy(logits.flatten(0, 1), labels.flatten(), reduction="sum"),
        "count": (labels >= 0).sum(),
        "logits": logits,
        "confidence": logits.softmax(-1).amax(-1).mean(),
        "length": ids.shape[1],
    }


def mean_loss(model, batch):
    return {"loss": models.class_loss(model, batch), "first": batch[0][0, 0]}


def padded(batch):
    ids, labels = batch
    return ids, labels.masked_fill(ids < 15, -100)


def plain_step(model, loss_fn, optimizer, pieces, clip=None):
    """The loss and the metrics."""
    optimizer.zero_grad()
    rows, loss, count, metrics = sum(len(piece[0]) for piece in pieces), 0.0, 0, {}
    for piece in pieces:
        share, returned = len(piece[0]) / rows, loss_fn(model, piece)
        term = returned.pop("loss") * share if "loss" in returned else returned.pop("loss_sum")
        term.backward()
        loss += term.item()
        count += int(returned.pop("count", 0))
        returned.pop("logits", None)
        for name, value in returned.items():
            metrics[name] = metrics.get(name, 0) + torch.as_tensor(value).item() * share
    if count:
        loss /= count
        for parameter in model.parameters():
            parameter.grad /= count
    if clip:
        metrics["grad_norm"] = nn.utils.clip_grad_norm_(model.parameters(), clip).item()
    optimizer.step()
    return loss, metrics


@pytest.mark.first(2)
@pytest.mark.covering
@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
@pytest.mark.parametrize(
    ("loss_fn", "clip"), [(token_loss, None), (token_loss, 0.5), (mean_loss, 0.5), (mean_loss, 1e9)]
)
def test_counts_metrics_and_clipping(layout, loss_fn, clip):
    model, plain = TIED.model(), TIED.model()
    # The norm goes by the model's order, not the optimiser's.
    optimizers = [sgd(list(each.parameters())[::-1]) for each in (model, plain)]
    with pipeline(model, loss_fn, optimizers[0], clip_grad_norm=clip, **layout) as pipe:
        for batch in map(padded, TIED.batches(3, rows=10)):
            loss, metrics = plain_step(plain, loss_fn, optimizers[1], pieces_of(batch), clip)
            # A mean over padded tokens is another for each piece.
            given = (
                {"micro_batches": pieces_of(batch)} if loss_fn is mean_loss else {"batch": batch}
            )
            assert pipe.step(**given) == loss
            assert pipe.metrics == pytest.approx(metrics, rel=1e-12)
    assert_same_bits(model.state_dict(), plain.state_dict())


def test_a_count_keeps_several_micro_batches_in_flight():
    bubbles = []
    for loss_fn in (token_loss, models.class_loss):
        model = TIED.model()
        with pipeline(model, loss_fn, sgd(model.parameters()), schedule="1f1b") as pipe:
            pipe.step(TIED.batches(1)[0])
            bubbles.append(pipe._core.estimate()["bubble"])
    assert bubbles[0] == pytest.approx(bubbles[1], abs=0.05)


def test_a_failed_step_leaves_no_count_behind():
    model, plain, (ids, labels) = TIED.model(), TIED.model(), TIED.batches(1)[0]
    bad = labels.clone()
    bad[-1] = 999
    with pipeline(model, token_loss, sgd(model.parameters()), clip_grad_norm=0.5) as pipe:
        with pytest.raises(tugline.OpError):
            pipe.step((ids, bad))
        pipe.step((ids, labels))
    plain_step(plain, token_loss, sgd(plain.parameters()), pieces_of((ids, labels)), 0.5)
    assert_same_bits(model.state_dict(), plain.state_dict())


@pytest.mark.first(1)
@pytest.mark.parametrize("loss_fn", [token_loss, mean_loss])
def test_pieces_of_different_lengths(loss_fn):
    model, plain = TRANSFORMER.model(), TRANSFORMER.model()
    optimizers = [sgd(each.parameters()) for each in (model, plain)]
    with pipeline(model, loss_fn, optimizers[0]) as pipe:
        for shapes in ([(2, 5), (3, 8), (2, 5)], [(3, 8)], [(1, 2), (2, 5)] * 3):
            pieces = [(torch.randint(50, shape), torch.randint(50, shape)) for shape in shapes]
            loss, metrics = plain_step(plain, loss_fn, optimizers[1], pieces)
            assert pipe.step(micro_batches=pieces) == loss
            assert pipe.metrics == pytest.approx(metrics, rel=1e-12)
    assert_same_bits(model.state_dict(), plain.state_dict())


@pytest.mark.parametrize(
    ("returned", "message"),
    [
        (lambda loss: (loss, loss), "not a tuple. Put the rest in a dict"),
        (lambda loss: {"Loss": loss}, "needs \"loss\".*it has 'Loss'"),
        (lambda loss: {"loss_sum": loss}, 'must also return "count"'),
        (lambda loss: {"loss": 1.0}, "'loss' as a tensor, not a float"),
    ],
)
def test_losses_that_are_refused(returned, message):
    model = MLP.model()
    with (
        pipeline(
            model, lambda m, b: returned(MLP.loss_fn(m, b)), sgd(model.parameters()), stages=1
        ) as pipe,
        pytest.raises(tugline.CaptureError, match=message),
    ):
        pipe.step(MLP.batches(1)[0])


def test_calls_that_are_refused():
    model, batch = MLP.model(), MLP.batches(1)[0]
    for keywords in ({"clip_grad_norm": 0}, {"recompute": "yes"}):
        with pytest.raises(tugline.ConfigError, match=next(iter(keywords))):
            pipeline(model, MLP.loss_fn, sgd(model.parameters()), **keywords)
    with pipeline(
        model, MLP.loss_fn, sgd(model[0].parameters()), stages=1, clip_grad_norm=1
    ) as pipe:
        for call, message in [
            (lambda: pipe.step(batch), "gets a gradient that clip_grad_norm would count"),
            (lambda: pipe.step(batch, micro_batches=[batch]), "not both"),
            (lambda: pipe.step(micro_batches=[]), "list of batches"),
            (lambda: pipe.step(micro_batches=4), "list of batches"),
        ]:
            with pytest.raises(tugline.ConfigError, match=message):
                call()


@pytest.mark.parametrize("stages", [1, 3])
def test_evaluation_between_steps_sees_the_weights_and_changes_nothing(stages):
    def outputs(model, piece):
        logits = model(piece[0])
        return {
            "logits": logits,
            "both": (logits.argmax(-1), piece[1]),
            "top": logits.max(),
            "kind": "x",
        }

    with Twins(RESNET, stages=stages) as twins:
        plain, (held_out, *batches) = twins.plain_model, RESNET.batches(3, rows=10)
        for batch in batches:
            pieces = pieces_of(held_out)
            with torch.no_grad():
                plain.eval()
                loss = sum((RESNET.loss_fn(plain, p) * (len(p[0]) / 10)).item() for p in pieces)
                logits = [plain(images) for images, _ in pieces]
                plain.train()
            assert twins.pipe.evaluate(held_out) == loss
            joined = twins.pipe.evaluate(held_out, outputs)
            assert torch.equal(joined["logits"], torch.cat(logits))
            assert torch.equal(joined["both"][1], held_out[1])
            assert joined["top"].tolist() == [torch.cat(logits).max()]
            assert joined["kind"] == "x"
            assert all(module.training for module in twins.model.modules())
            twins.step(batch)
        assert twins.pipe.steps_done == 2


def test_evaluation_follows_its_function_and_gives_counts_and_metrics():
    model, batch = TIED.model(), padded(TIED.batches(1)[0])
    with pipeline(model, token_loss, sgd(model.parameters()), clip_grad_norm=1) as pipe:
        for scale in (1, 2, 1):
            scaled = pipe.evaluate(batch, lambda m, piece, scale=scale: piece[0] * scale)
            assert torch.equal(scaled, batch[0] * scale)
        expected = token_loss(model.eval(), batch)
        assert pipe.evaluate(batch) == pytest.approx(
            (expected["loss_sum"] / expected["count"]).item()
        )
        assert set(pipe.metrics) == {"confidence", "length"}
        assert torch.equal(pipe.evaluate(batch, lambda m, piece: piece[0].t()), batch[0].t())
        with pytest.raises(tugline.CaptureError, match="fn returns a Transformer"):
            pipe.evaluate(batch, lambda m, piece: m)
