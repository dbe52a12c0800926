"""SparseEmbedding against nn.EmbeddingBag, in a plain loop and in a Pipeline."""

import copy
import os
import shutil
import signal
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn import functional

import tugline
from test_recovery import kill_a_node
from test_table_saves import loaded_state, state_of
from tugline import (
    CaptureError,
    CheckpointError,
    ConfigError,
    OpError,
    Pipeline,
    Recovery,
    SparseEmbedding,
    SparseTable,
)

KEYS = 60


class Model(nn.Module):
    """Two calls share one layer. The second has ragged bags, whose padding is -1."""

    def __init__(self, layer):
        super().__init__()
        torch.manual_seed(0)
        self.layer = layer
        self.register_buffer("shift", torch.tensor([0, 10]))
        self.first, self.second = nn.Linear(4, 4), nn.Linear(8, 3)

    def forward(self, pair, ragged):
        hidden = self.first(self.layer(pair + self.shift)).tanh()
        is_key = ragged >= 0
        lengths = is_key.sum(1)
        bags = self.layer(ragged[is_key], lengths.cumsum(0) - lengths)
        return self.second(torch.cat([hidden, bags], 1))


def mean_loss(model, batch):
    return functional.cross_entropy(model(*batch[:2]), batch[2])


def summed_loss(model, batch):
    loss = functional.cross_entropy(model(*batch[:2]), batch[2], reduction="sum")
    return {"loss_sum": loss, "count": (batch[2] >= 0).sum()}


def batch_of(seed, rows=10):
    random = torch.Generator().manual_seed(seed)
    pair, ragged, labels = (
        torch.randint(low, high, (rows, *shape), generator=random)
        for low, high, shape in ((0, 40, [2]), (-30, 50, [3]), (0, 3, []))
    )
    return pair, ragged.clamp(min=-1), labels


def control(pooling, optimizer="adagrad", steps=4):
    """The model and the losses of plain PyTorch, from the same first rows."""
    with SparseTable(4, initial_range=1) as table:
        rows = torch.from_numpy(table.pull(torch.arange(KEYS)))
    model = Model(nn.EmbeddingBag.from_pretrained(rows, freeze=False, mode=pooling))
    kind = {"adagrad": torch.optim.Adagrad, "sgd": torch.optim.SGD}[optimizer]
    dense = [*model.first.parameters(), *model.second.parameters()]
    optimizers = kind(model.layer.parameters(), lr=0.05), torch.optim.SGD(dense, lr=0.1)
    losses = []
    for step in range(steps):
        model.zero_grad()
        losses.append(mean_loss(model, batch_of(step)))
        losses[-1].backward()
        for each in optimizers:
            each.step()
    return model, torch.stack(losses).detach()


def assert_trained_alike(model, losses, expected):
    # Repeated keys sum their gradients in another order.
    close = {"rtol": 1e-4, "atol": 1e-5}
    torch.testing.assert_close(torch.tensor(losses), expected[1], **close)
    rows = torch.from_numpy(model.layer.table.pull(torch.arange(KEYS)))
    torch.testing.assert_close(rows, expected[0].layer.weight.detach(), **close)
    torch.testing.assert_close(model.first.weight, expected[0].first.weight, **close)


@pytest.mark.parametrize("pooling", ["sum", "mean"])
def test_a_plain_loop_trains_like_an_embedding_bag(pooling):
    with SparseTable(4, initial_range=1) as table:
        model = copy.deepcopy(Model(SparseEmbedding(table, pooling)))
        optimizer, losses = torch.optim.SGD(model.parameters(), lr=0.1), []
        for step in range(4):
            optimizer.zero_grad()
            (loss := mean_loss(model, batch_of(step))).backward()
            optimizer.step()
            losses.append(loss.item())
        assert_trained_alike(model, losses, control(pooling))


def test_evaluation_adds_no_rows_and_a_failed_backward_pass_pushes_nothing():
    with SparseTable(2) as table:
        layer, keys = SparseEmbedding(table), torch.tensor([[1, -1]])
        with torch.no_grad():
            assert not layer(keys).any()
        assert not layer.eval()(keys).requires_grad
        assert len(table) == 0
        earlier = torch.ones(1, requires_grad=True).exp()
        earlier.register_hook(lambda _: 1 / 0)
        pooled = layer.train()(keys)
        with pytest.raises(ZeroDivisionError):
            (pooled * earlier).sum().backward()
        layer(torch.tensor([[5]])).sum().backward()
        assert torch.equal(layer(keys.view(torch.uint64).numpy()), pooled)


def test_show_click_counts_shows_and_clicks_and_descends():
    with SparseTable(1, optimizer="show_click") as table:
        pooled = SparseEmbedding(table)(
            torch.tensor([[1], [2], [1], [3]]), clicks=torch.tensor([1, 0])
        )
        (pooled[:, 2].sum() * 0.4 / 2).backward()
        expected = torch.tensor([[2, 1, -0.02, 0], [1, 1, -0.02, 0], [1, 0, -0.02, 0]])
        torch.testing.assert_close(torch.from_numpy(table.pull([1, 2, 3])), expected)


def test_bad_bags_are_refused():
    with SparseTable(2) as table:
        layer, keys = SparseEmbedding(table), torch.arange(3)
        for offsets in ([1], [0, 2, 1], [0, 4]):
            with pytest.raises(ConfigError, match="offsets must start at 0"):
                layer(keys, torch.tensor(offsets))
        with pytest.raises(ConfigError, match="with no offsets"):
            layer(keys)
        with pytest.raises(ConfigError, match="keys must be int64"):
            layer(keys.float()[None])
        assert layer(keys[:0], torch.tensor([0, 0])).tolist() == [[0, 0], [0, 0]]
        assert layer(keys[:0], keys[:0]).shape == (0, 2)


@pytest.mark.parametrize(
    ("pooling", "optimizer", "loss_fn", "keywords"),
    [
        ("mean", "adagrad", mean_loss, {"split": ["second"], "schedule": "zero_bubble"}),
        ("sum", "sgd", summed_loss, {"stages": 1, "replicas": 2, "recompute": True}),
    ],
)
def test_a_pipeline_pushes_once_for_each_step_that_commits(pooling, optimizer, loss_fn, keywords):
    expected = control(pooling, optimizer)
    with SparseTable(4, optimizer=optimizer, initial_range=1) as table:
        model = Model(SparseEmbedding(table, pooling))
        dense = torch.optim.SGD(model.parameters(), lr=0.1)
        with Pipeline(model, loss_fn, dense, micro_batches=3, **{"stages": 2} | keywords) as pipe:
            losses = [pipe.step(batch_of(step)) for step in range(2)]
            rows, bad = len(table), batch_of(9)
            bad[2][-1] = 7
            with pytest.raises(OpError):
                pipe.step(bad)
            logits = pipe.evaluate(bad, lambda model, batch: model(*batch[:2]))
            assert (logits.shape, len(table)) == ((10, 3), rows)
            losses += [pipe.step(batch_of(step)) for step in range(2, 4)]
            evaluated = pipe.evaluate(batch_of(0))
        assert_trained_alike(model, losses, expected)
        assert evaluated == pytest.approx(mean_loss(expected[0], batch_of(0)).item(), rel=1e-4)


def test_show_click_in_a_pipeline_follows_the_plain_loop():
    def loss_fn(model, batch):
        hidden = model["first"](batch[1].float()).tanh()
        pooled = model["rows"](batch[0].reshape(-1, 1), clicks=batch[2] > 0)[:, 2:]
        return functional.cross_entropy(model["last"](hidden + pooled.reshape(-1, 4)), batch[2])

    def model_on(table):
        torch.manual_seed(0)
        parts = {"first": nn.Linear(3, 4), "rows": SparseEmbedding(table), "last": nn.Linear(4, 3)}
        model = nn.ModuleDict(parts)
        return model, torch.optim.SGD(model.parameters(), lr=0.1)

    with (
        SparseTable(1, optimizer="show_click") as plain,
        SparseTable(1, optimizer="show_click", processes=True) as piped,
    ):
        (model, optimizer), (twin, dense) = model_on(plain), model_on(piped)
        with Pipeline(twin, loss_fn, dense, split=["rows"], numerics="exact") as pipe:
            for batch in (batch_of(step, rows=200) for step in range(4)):
                optimizer.zero_grad()
                loss_fn(model, batch).backward()
                optimizer.step()
                pipe.step(batch)
        keys = torch.arange(40)
        assert plain.pull(keys)[:, 3].any()
        torch.testing.assert_close(piped.pull(keys), plain.pull(keys))


def test_a_pipeline_sees_a_new_buffer_and_holds_ctrl_c_until_it_has_pushed(monkeypatch):
    with SparseTable(4) as table:
        model = Model(SparseEmbedding(table))
        with Pipeline(model, mean_loss, torch.optim.SGD(model.parameters()), stages=1) as pipe:
            pipe.step(batch_of(0, rows=1))
            model.shift = torch.tensor([1000, 2000])
            push = table.push
            monkeypatch.setattr(
                table, "push", lambda *args: (os.kill(os.getpid(), signal.SIGINT), push(*args))
            )
            with pytest.raises(KeyboardInterrupt):
                pipe.step(batch := batch_of(1, rows=1))
            assert pipe.steps_done == 2
        assert table.pull(batch[0][0] + model.shift, create=False).all()


def test_what_cannot_be_pulled_before_a_step_is_refused():
    with SparseTable(4) as table:
        model = Model(SparseEmbedding(table))

        def chained(model, batch):
            return model.first(model.layer(model.layer(batch[0]).long())).mean()

        def drawn(model, batch):
            return model.first(model.layer(torch.randint_like(batch[0], 9))).mean()

        for loss_fn, complaint in ((chained, "the rows of a Sparse"), (drawn, "random numbers")):
            with (
                Pipeline(model, loss_fn, torch.optim.SGD(model.parameters()), stages=1) as pipe,
                pytest.raises(CaptureError, match=f"test_sparse_embedding.py.*{complaint}"),
            ):
                pipe.step(batch_of(0))
        with pytest.raises(CaptureError, match="not in a program of its own"):
            tugline.capture(model, mean_loss, batch_of(0))
        assert len(table) == 0


def opened(table, **keywords):
    model = Model(SparseEmbedding(table))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    return model, Pipeline(model, mean_loss, optimizer, **{"stages": 1} | keywords)


def test_recovery_resumes_and_replays_with_the_rows(tmp_path):
    losses = []
    for steps, shards in ((3, 2), (7, 3)):
        with SparseTable(4, shards, initial_range=1) as table:
            model, pipe = opened(table, split=["second"], stages=2, recovery=Recovery(tmp_path, 2))
            with pipe:
                for step in range(pipe.steps_done, steps):
                    assert step != 5 or kill_a_node()
                    losses.append(pipe.step(batch_of(step)))
            if steps == 7:
                assert_trained_alike(model, losses, control("sum", steps=7))


def test_recovery_replaces_a_tables_node_before_a_checkpoint_and_after(tmp_path, caplog):
    with SparseTable(4, 1, initial_range=1, processes=True) as table:
        model, pipe = opened(table, recovery=Recovery(tmp_path, 3))
        with pipe:
            losses = []
            for step in range(5):
                losses.append(pipe.step(batch_of(step)))
                # The last is met by the closing save.
                if step in (1, 3, 4):
                    os.kill(table.nodes[0].pid, signal.SIGKILL)
        assert caplog.text.count("restarting the table's shards") == 3
        assert loaded_state(next(tmp_path.glob("step-*5/tugline-table-*"))) == state_of(table)
        assert_trained_alike(model, losses, control("sum", steps=5))


def test_a_tables_node_is_replaced_though_its_latest_save_is_gone(tmp_path):
    """As it is when a checkpoint fails after its rows were written."""
    with (
        SparseTable(4, 1, processes=True) as table,
        opened(table, recovery=Recovery(tmp_path, 2))[1] as pipe,
    ):
        for step in range(3):
            pipe.step(batch_of(step))
        for _ in range(2):
            table.save(tmp_path / "gone", delta=True)
        shutil.rmtree(tmp_path / "gone")
        table.push([1], torch.ones(1, 4))
        expected = state_of(table)
        os.kill(table.nodes[0].pid, signal.SIGKILL)
        assert (len(table), state_of(table)) == (len(expected), expected)


def test_a_checkpoint_brings_back_the_rows_or_changes_nothing(tmp_path):
    with SparseTable(4) as table, opened(table)[1] as pipe:
        pipe.step(batch_of(0))
        pipe.save(tmp_path / "saved")
        pipe.save_weights(tmp_path / "weights")
        saved = state_of(table)
        assert loaded_state(tmp_path / "weights" / "layer.table") == saved
        expected = pipe.step(batch_of(1)), state_of(table)
        damaged = shutil.copytree(tmp_path / "saved", tmp_path / "damaged")
        (piece := next(damaged.glob("*/table-*"))).write_bytes(b"")
        with pytest.raises(CheckpointError, match=piece.name):
            pipe.load(damaged)
        assert (pipe.steps_done, state_of(table)) == (2, expected[1])
        pipe.load(tmp_path / "saved")
        assert state_of(table) == saved
        assert (pipe.step(batch_of(1)), state_of(table)) == expected
    with (
        SparseTable(4, optimizer="sgd") as table,
        opened(table)[1] as pipe,
        pytest.raises(CheckpointError, match="has rows with optimizer 'adagrad'"),
    ):
        pipe.load(tmp_path / "saved")


def test_what_has_no_rows_loads_and_says_so():
    model = nn.Linear(2, 1)
    model.bias.requires_grad_(False)
    with SparseTable(2) as table:
        model.rows = SparseEmbedding(table)
        table.pull([1, 2])
        with pytest.warns(UserWarning, match="a state_dict has no rows.*'rows'"):
            model.load_state_dict(model.state_dict())
        with Pipeline(model, mean_loss, torch.optim.AdamW(model.parameters()), stages=1) as pipe:
            with pytest.warns(UserWarning, match="has no rows for the SparseEmbedding rows"):
                pipe.load(Path(__file__).parent / "data" / "checkpoint_v1")
            assert (pipe.steps_done, len(table)) == (2, 2)


def test_recovery_refuses_rows_that_it_could_not_save(tmp_path):
    with SparseTable(4) as table:
        model, layer = nn.Linear(4, 1), SparseEmbedding(table)
        parts = model, lambda m, keys: m(layer(keys)).mean(), torch.optim.SGD(model.parameters())
        with (
            Pipeline(*parts, stages=1, recovery=Recovery(tmp_path)) as pipe,
            pytest.raises(ConfigError, match="not a module of the model"),
        ):
            pipe.step(batch_of(0)[0])
