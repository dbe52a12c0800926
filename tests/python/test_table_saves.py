"""A table's deltas against the live table, and its saves under crashes."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from crashes import contents_of, crashes_of, each_damage, files_limited_to
from tugline import CheckpointError, SparseTable

DATA = Path(__file__).parent / "data"


def state_of(table):
    """By key: the stored row's bytes, and its unseen days."""
    state = {}
    for shard in range(len(table.nodes)):
        keys, rows, days = table._core.dump(shard, {"count": 10**6})[0]
        values = zip(map(bytes, rows.numpy()), days.tolist(), strict=True)
        state |= dict(zip(keys.tolist(), values, strict=True))
    return state


def loaded_state(folder, shards=1):
    with SparseTable.load(folder, shards) as table:
        return state_of(table)


def deltas_in(folder):
    return json.loads((folder / "table.json").read_text())["deltas"]


def push(table, keys, shows=1.0):
    gradients = np.ones((len(keys), table.width))
    gradients[:, 0] = shows
    table.push(keys, gradients)


def after_two_days():
    """Key 0 is evicted for what an update did to it, and its saved row would have stayed."""
    table = SparseTable(2, 2, "show_click", decay=0.9, delete_threshold=0.5)
    push(table, np.arange(12))
    yield table
    table.push([0, 1], [[0, -1, 0, 0, 0], [3, 1, 1, 1, 1]])
    assert table.shrink() == 1
    push(table, [20])
    yield table
    table.close()


@pytest.mark.parametrize("optimizer", ["adam", "show_click"])
def test_deltas_give_the_live_table_after_any_history(tmp_path, monkeypatch, optimizer):
    monkeypatch.setattr("tugline._sparse.saving._PIECE_BYTES", 4000)
    random, deltas = np.random.default_rng(0), []
    table = SparseTable(2, 3, optimizer, delete_after_unseen_days=9)
    push(table, np.arange(400), shows=20)
    for turn in range(40):
        for action in random.integers(4, size=random.integers(5)):
            keys = random.integers(450, size=40)
            if action == 0:
                table.shrink()
            elif action == 1:
                table.pull(keys)
            else:
                table.push(keys, random.normal(1, 3, size=(40, table.width)))
        folder = tmp_path / str(random.integers(2))
        table.save(folder, delta=True)
        deltas += deltas_in(folder)[-1:]
        assert loaded_state(folder, 1 + turn % 4) == state_of(table)
        if turn % 7 == 6:
            table.close()
            rules = {"decay": 0.9 + turn / 1000} if optimizer == "show_click" else {}
            table = SparseTable.load(folder, 2, delete_after_unseen_days=turn % 5, **rules)
    table.close()
    assert 20 < len(deltas) < 39
    assert optimizer == "adam" or any(delta["evicted"] for delta in deltas)


def test_a_delta_writes_only_changed_rows_and_opens_without_its_base(tmp_path):
    with SparseTable(8, optimizer="show_click") as table:
        push(table, np.arange(5000))
        size = table._bytes()
        table.save(tmp_path / "base")
        table.shrink()
        push(table, np.arange(10))
        table.save(tmp_path / "next", delta=True)
        assert table._bytes() == size
        written = [p for p in (tmp_path / "next").iterdir() if p.stat().st_nlink == 1]
        assert sum(path.stat().st_size for path in written) < 3000
        shutil.rmtree(tmp_path / "base")
        assert loaded_state(tmp_path / "next") == state_of(table)


@pytest.mark.parametrize("fate", ["replaced", "removed", "altered"])
def test_a_delta_whose_base_is_gone_is_whole(tmp_path, fate):
    with SparseTable(2) as table, SparseTable(2, seed=1) as other:
        for each in (table, other):
            push(each, np.arange(100))
        table.save(tmp_path)
        (piece,) = tmp_path.glob("*.safetensors")
        if fate == "replaced":
            other.save(tmp_path)
        elif fate == "removed":
            piece.unlink()
        else:
            piece.write_bytes(piece.read_bytes()[:-1])
        push(table, [3])
        table.save(tmp_path, delta=True)
        assert deltas_in(tmp_path) == []
        assert loaded_state(tmp_path) == state_of(table)


@pytest.mark.parametrize("delta", [False, True])
def test_a_crash_at_any_moment_leaves_the_old_table_or_the_new(tmp_path, delta):
    folder, days = tmp_path / "table", after_two_days()
    next(days).save(folder)
    (folder / "table-notes.safetensors").write_text("mine")
    old, table = loaded_state(folder), next(days)
    with crashes_of(folder, tmp_path / "crashes") as crashes:
        table.save(folder, delta=delta)
    states = [loaded_state(crash) for crash in crashes]
    assert len(states) > 4
    assert states == [old] * states.count(old) + [state_of(table)] * states.count(state_of(table))
    assert states[0] == old != states[-1]
    for crash in crashes:
        table.save(crash)
        assert len(list(crash.iterdir())) == 3
        assert (crash / "table-notes.safetensors").read_text() == "mine"
    next(days, None)


def test_a_full_disk_changes_nothing_and_the_next_delta_is_complete(tmp_path):
    with SparseTable(8) as table:
        push(table, np.arange(5000))
        table.save(tmp_path)
        before = contents_of(tmp_path)
        push(table, np.arange(1000))
        for folder, delta in ((tmp_path, True), (tmp_path, False), (tmp_path / "a" / "b", True)):
            with files_limited_to(10_000), pytest.raises(CheckpointError, match="too large"):
                table.save(folder, delta=delta)
        assert contents_of(tmp_path) == before
        assert not (tmp_path / "a").exists()
        table.save(tmp_path, delta=True)
        assert len(deltas_in(tmp_path)) == 1
        assert loaded_state(tmp_path) == state_of(table)


def test_a_table_json_of_the_users_is_not_replaced(tmp_path):
    (tmp_path / "table.json").write_text("[1, 2]")
    with SparseTable(2) as table, pytest.raises(CheckpointError, match="is not a table's"):
        table.save(tmp_path)
    assert contents_of(tmp_path) == {tmp_path / "table.json": b"[1, 2]"}


@pytest.mark.parametrize("version", [2, 3])
def test_a_stored_table_opens_and_each_damaged_file_is_named(tmp_path, version):
    folder = shutil.copytree(DATA / f"version_{version}.table", tmp_path / "table")
    assert loaded_state(folder, 3) == [state_of(table) for table in after_two_days()][1]
    for path in list(folder.iterdir()):
        for _ in each_damage(path):
            with pytest.raises(CheckpointError, match=path.name):
                SparseTable.load(folder)


def test_a_delta_may_follow_version_1(tmp_path):
    folder = shutil.copytree(DATA / "version_1.table", tmp_path / "table")
    with SparseTable.load(folder) as table:
        push(table, [1, 5])
        table.save(folder, delta=True)
        assert len(deltas_in(folder)) == 1
        assert loaded_state(folder) == state_of(table)
