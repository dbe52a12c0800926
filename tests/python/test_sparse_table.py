"""Sparse tables against plain PyTorch optimisers and a model of the show_click row."""

import json
import math
import os
import shutil
import signal
import time
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch

from nodes import ending, free_port
from tugline import CheckpointError, Cluster, ConfigError, NodeError, SparseTable
from tugline._base.native import core
from tugline._cluster.ranks import job_options

VERSION_1 = Path(__file__).parent / "data" / "version_1.table"
EDGES = np.array([0, 1, 2**32, 2**63 - 1, 2**63, 2**64 - 1], dtype=np.uint64)
OPTIMIZERS = ["sgd", "adagrad", "adam", "show_click"]


def some_keys(count, seed=0):
    keys = np.random.default_rng(seed).integers(0, 2**64, count - len(EDGES), dtype=np.uint64)
    return np.concatenate([EDGES, keys])


def pushes(keys, width, steps, seed=1):
    """Each has repeats, and leaves some keys out. The first two columns suit show_click."""
    random = np.random.default_rng(seed)
    for _ in range(steps):
        picked = random.integers(0, len(keys), len(keys))
        gradients = random.normal(size=(len(keys), width)).astype(np.float32)
        gradients[:, :2] = random.integers(0, [9, 3], (len(keys), 2))[:, :width]
        yield picked, gradients


def train(table, keys, steps=4, seed=1):
    for picked, gradients in pushes(keys, table.width, steps, seed):
        table.push(keys[picked], gradients)
    return table.pull(keys)


@pytest.mark.parametrize("dim", [1, 8, 21])
@pytest.mark.parametrize("optimizer", ["sgd", "adagrad", "adam"])
def test_each_row_follows_torchs_optimizer(optimizer, dim):
    keys = some_keys(20)
    kind = {"sgd": torch.optim.SGD, "adagrad": torch.optim.Adagrad, "adam": torch.optim.Adam}
    with SparseTable(dim, optimizer=optimizer, lr=0.1) as table:
        # torch skips a parameter without a gradient, so one for each row makes Adam lazy.
        rows = [torch.tensor(row, requires_grad=True) for row in table.pull(keys)]
        reference = kind[optimizer](rows, lr=0.1)
        for picked, gradients in pushes(keys, dim, steps=8):
            table.push(keys[picked], gradients)
            reference.zero_grad()
            for index, gradient in zip(picked, gradients, strict=True):
                rows[index].backward(torch.from_numpy(gradient))
            reference.step()
        # torch rounds in another order.
        np.testing.assert_allclose(table.pull(keys), torch.stack(rows).detach(), 1e-5, 1e-6)


def test_show_click_gives_the_worked_example():
    with SparseTable(8, optimizer="show_click") as table:
        push = [[2, 0, 0.8] + [1] * 8]
        table.push([0], push)
        np.testing.assert_allclose(table.pull([0]), [[2, 0, 0.02] + [0] * 8], rtol=1e-6)
        table.push([0], push)
        np.testing.assert_allclose(table.pull([0]), [[4, 0, 0.039487] + [0] * 8], rtol=1e-5)


class ShowClickRow:
    def __init__(self):
        self.show = self.click = self.w = self.w_g2sum = self.mf_g2sum = 0.0
        self.mf = None

    def push(self, push, lr, new_vector):
        self.show, self.click = self.show + push[0], self.click + push[1]
        u = push[2:] / (push[0] or 1)
        self.w = np.clip(self.w + u[0] * lr * math.sqrt(3 / (3 + self.w_g2sum)), -10, 10)
        self.w_g2sum += u[0] ** 2
        if self.mf is not None:
            self.mf = np.clip(self.mf + u[1:] * lr * math.sqrt(3 / (3 + self.mf_g2sum)), -10, 10)
            self.mf_g2sum += np.mean(u[1:] ** 2)
        # Whole counts, so that rounding cannot decide.
        elif self.show + 9 * self.click >= 100:
            assert ((new_vector > 0) & (new_vector <= 1e-4)).all()
            self.mf = new_vector.astype(np.float64)


@pytest.mark.parametrize("lr", [0.05, 9.0])
def test_show_click_follows_its_model(lr):
    keys = some_keys(40)
    model = [ShowClickRow() for _ in keys]
    with SparseTable(5, optimizer="show_click", lr=lr) as table:
        for picked, gradients in pushes(keys, 8, steps=9):
            table.push(keys[picked], gradients)
            rows = table.pull(keys)
            for i in set(picked):
                model[i].push(gradients[picked == i].sum(0, np.float64), lr, rows[i, 3:])
    assert 0 < sum(row.mf is None for row in model) < len(model)
    expected = [[r.show, r.click, r.w, *(np.zeros(5) if r.mf is None else r.mf)] for r in model]
    np.testing.assert_allclose(rows, expected, rtol=1e-4, atol=1e-5)


def test_a_new_row_depends_only_on_seed_and_key():
    keys = some_keys(1000)
    with SparseTable(8, 1) as one, SparseTable(8, 5) as five, SparseTable(8, seed=1) as other:
        rows = one.pull(keys)
        assert (five.pull(keys[::-1].view(np.int64))[::-1] == rows).all()
        assert (other.pull(keys) != rows).mean() > 0.99
    assert len(np.unique(rows, axis=0)) == len(keys)
    assert -0.01 <= rows.min() < -0.0099
    assert 0.0099 < rows.max() <= 0.01


def test_no_key_is_lost_or_confused_while_the_table_grows():
    keys = np.concatenate([some_keys(150_000), np.arange(2, 150_002, dtype=np.uint64) << 33])
    marks = np.arange(len(keys), dtype=np.float32)[:, None]
    with SparseTable(1, 3, "sgd", lr=1, initial_range=0) as table:
        for part in np.array_split(np.arange(len(keys)), [1, 10, 1000]):
            table.push(keys[part], -marks[part])
        assert (table.pull(keys, create=False) == marks).all()
        assert not table.pull(some_keys(1000, seed=9)[len(EDGES) :], create=False).any()
        assert len(table) == len(keys)


def test_multiples_of_the_shard_count_spread_evenly():
    with SparseTable(1, shards=4) as table:
        table.pull(np.arange(40_000) * 4)
        counts = [len(table._core.dump(shard, {"count": 40_000})[0][0]) for shard in range(4)]
    assert 9500 < min(counts) <= max(counts) < 10_500


def test_shrink_evicts_unseen_rows_and_frees_their_memory():
    keys = np.arange(400_000)
    with SparseTable(32, delete_after_unseen_days=1) as table:
        for part in np.array_split(keys, 40):
            table.pull(part)
        assert [table.shrink(), table.shrink()] == [0, 0]
        kept = train(table, keys[::1000], steps=12)
        resident, held = psutil.Process().memory_info().rss, table._bytes()
        assert table.shrink() == len(keys) - 400
        assert psutil.Process().memory_info().rss < resident - 0.8 * held
        assert table._bytes() < held / 100
        assert (table.pull(keys[::1000], create=False) == kept).all()
        assert not table.pull(keys[1::1000], create=False).any()
        table.pull(keys[:5000])
        assert len(table) == 5395


def test_shrink_decays_counters_and_evicts_low_scores():
    with SparseTable(1, optimizer="show_click", decay=0.5, delete_threshold=0.8) as table:
        table.push([1, 2, 3], [[10, 0, 0, 0], [20, 0, 0, 0], [2, 2, 0, 0]])
        assert table.shrink() == 1
        assert table.pull([1, 2, 3], create=False)[:, :2].tolist() == [[0, 0], [10, 0], [1, 1]]


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_training_goes_on_after_a_load_on_other_shards(optimizer, tmp_path, monkeypatch):
    monkeypatch.setattr("tugline._sparse.saving._PIECE_BYTES", 4000)
    keys = some_keys(100)
    with SparseTable(4, 2, optimizer, 0.3, seed=2**64 - 1, delete_after_unseen_days=0) as table:
        train(table, keys[:90], steps=8)
        table.shrink()
        table.save(tmp_path / "a" / "b")
        with SparseTable.load(tmp_path / "a" / "b", shards=3) as loaded:
            assert (len(loaded), loaded.dim, loaded.optimizer) == (len(table), 4, optimizer)
            assert (train(loaded, keys, 1, seed=5) == train(table, keys, 1, seed=5)).all()
            assert loaded.shrink() == table.shrink() > 0


def test_load_takes_a_new_rate_but_no_new_shape(tmp_path):
    with SparseTable(2, optimizer="sgd", initial_range=0) as table:
        table.save(tmp_path)
    with SparseTable.load(tmp_path, lr=2) as table:
        assert len(table) == 0
        table.push([7], [[1, 2]])
        assert table.pull([7]).tolist() == [[-2, -4]]
    with pytest.raises(ConfigError, match="has dim 2, and cannot change to 3"):
        SparseTable.load(tmp_path, dim=3)


def test_a_table_of_version_1_opens():
    with SparseTable.load(VERSION_1) as old, SparseTable(2, 1, "adagrad", 0.5, seed=3) as new:
        new.push(EDGES, np.arange(12).reshape(6, 2))
        assert len(old) == 6
        # This also holds the first values of rows, and the optimiser's state, to those of then.
        assert (train(old, some_keys(9)) == train(new, some_keys(9))).all()


def rewrite_manifest(change):
    def damage(path):
        manifest = json.loads(path.read_text())
        change(manifest)
        path.write_text(json.dumps(manifest))

    return damage


@pytest.mark.parametrize(
    ("pattern", "damage", "complaint"),
    [
        ("*.json", Path.unlink, "cannot read"),
        ("*.json", lambda path: path.write_text("{"), "damaged"),
        ("*.json", lambda path: path.write_text("[]"), "damaged"),
        ("*.json", rewrite_manifest(lambda m: m.update(version=4)), "version 4"),
        ("*.json", rewrite_manifest(lambda m: m["pieces"].pop()), "counts 6 rows"),
        ("*.json", rewrite_manifest(lambda m: m["options"].pop("seed")), "lacks 'seed'"),
        ("*.json", rewrite_manifest(lambda m: m["options"].update(dim=3)), "calls for"),
        ("*.json", rewrite_manifest(lambda m: m["pieces"][0].update(file="../x")), "name of a"),
        ("*.safetensors", Path.unlink, "cannot read"),
        ("*.safetensors", lambda p: p.write_bytes(p.read_bytes()[:-1] + b"\x7f"), "checksum"),
    ],
)
def test_a_damaged_file_is_named(tmp_path, pattern, damage, complaint):
    folder = shutil.copytree(VERSION_1, tmp_path / "table")
    damage(path := next(folder.glob(pattern)))
    with pytest.raises(CheckpointError, match=complaint) as caught:
        SparseTable.load(folder)
    assert path.name in str(caught.value)


def test_a_failed_save_leaves_the_old_one_and_a_good_one_replaces_it(tmp_path, monkeypatch):
    (tmp_path / "notes.txt").write_text("mine")
    with SparseTable(2) as table:
        table.pull(np.arange(10))
        table.save(tmp_path)
        before = {path: path.read_bytes() for path in tmp_path.iterdir()}
        table.pull(np.arange(20))
        with monkeypatch.context() as patch:
            patch.setattr(os, "fsync", lambda _: os.close(-1))
            with pytest.raises(CheckpointError, match="cannot save"):
                table.save(tmp_path)
        assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before
        table.save(tmp_path)
    assert {path.name for path in before if path.exists()} == {"notes.txt", "table.json"}
    with SparseTable.load(tmp_path) as table:
        assert len(table) == 20


def test_shards_in_other_processes_give_the_same_bits_until_one_is_killed(tmp_path):
    keys = some_keys(60_000)
    with SparseTable(8, 1, "adam") as here, SparseTable(8, 2, "adam", processes=True) as apart:
        assert len({os.getpid(), *(node.pid for node in apart.nodes)}) == 3
        expected = train(here, keys)
        assert (train(apart, keys) == expected).all()
        apart.save(tmp_path)
        os.kill(apart.nodes[1].pid, signal.SIGKILL)
        began = time.monotonic()
        for call in (lambda: apart.pull(keys), lambda: len(apart), lambda: apart.save(tmp_path)):
            with pytest.raises(NodeError) as caught:
                call()
            assert caught.value.rank == 2
        assert time.monotonic() - began < 5
    with SparseTable.load(tmp_path) as loaded:
        assert (loaded.pull(keys, create=False) == expected).all()


def test_shards_on_a_clusters_nodes_give_the_same_bits(processes):
    address, keys = f"127.0.0.1:{free_port()}", some_keys(1000)
    nodes = [processes.node(address, host=host) for host in ("b", "c")]
    with SparseTable(3) as here, SparseTable(3, cluster=Cluster(address)) as apart:
        assert {node.pid for node in apart.nodes} == {node.pid for node in nodes}
        assert (train(apart, keys) == train(here, keys)).all()
    assert [ending(node)[0] for node in nodes] == [0, 0]


def test_tables_share_a_server_and_leave_it_open():
    server = core.ParameterServerJob(job_options(1, 1, 30))
    with SparseTable._load_on_server(server, [0], VERSION_1, lr=0.1) as first:
        with SparseTable._on_server(server, [0, 0], 3, optimizer="sgd") as second:
            second.pull([1])
            assert (len(first), len(second)) == (6, 1)
        assert first._place()["options"]["lr"] == 0.1
        assert len(first) == 6
        server.close()


@pytest.mark.parametrize(
    ("keywords", "complaint"),
    [
        ({"dim": 0}, "dim must be"),
        ({"shards": 0}, "shards must be"),
        ({"optimizer": "adamw"}, "optimizer must be one of"),
        ({"lr": math.nan}, "lr must be"),
        ({"seed": -1}, "seed must be"),
        ({"decay": 0.9}, "decay needs the counters"),
        ({"optimizer": "show_click", "decay": 2}, "from 0 to 1"),
        ({"cluster": "here"}, "cluster must be"),
    ],
)
def test_a_bad_keyword_is_named(keywords, complaint):
    with pytest.raises(ConfigError, match=complaint):
        SparseTable(**{"dim": 2} | keywords)


def test_bad_keys_and_gradients_change_nothing():
    with SparseTable(2) as table:
        for keys in (np.array([1.0]), [1.5], [2**64], np.zeros((2, 2), int), "12", None):
            with pytest.raises(ConfigError, match="keys must"):
                table.pull(keys)
        with pytest.raises(ConfigError, match=r"shape \(1, 2\)"):
            table.push([1], [1, 2])
        with pytest.raises(ConfigError, match="key 18446744073709551615 holds nan"):
            table.push([1, -1], [[1, 2], [3, math.nan]])
        table.push([], [])
        assert table.pull([]).shape == (0, 2)
        assert len(table) == 0
        assert (table.pull([1, 2**64 - 1]) == table.pull(torch.tensor([1, -1]))).all()
    table.close()
    with pytest.raises(ConfigError, match="closed"):
        len(table)
