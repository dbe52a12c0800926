"""Click-through jobs that stop, lose nodes and go on, against runs that were left alone."""

import json
import os
import random
import shutil
import signal
import threading
import time
from pathlib import Path

import pytest

import tugline
from crashes import contents_of, crashes_of, each_damage, files_limited_to
from nodes import TUGLINE, ending, free_port
from test_ctr_job import JOB, SMALL, TEST, TRAIN, attempt, folder, log, predict, run, write
from test_table_saves import DATA, deltas_in, loaded_state
from tugline._ctr import run as ctr_run
from tugline._ctr.folder import read_model

__all__ = ["folder"]

# 32 steps an epoch, in windows of 8.
PLAIN = JOB | {"model": SMALL, "checkpoint": {"dir": "saves", "every": 10}}
PLAIN["train"] = {"batch_size": 64, "epochs": 2, "shuffle_window": 1000, "threads": 1}
# Dropout, and buffers that differ between the workers.
RICH = PLAIN | {"model": {"entry": "tower.py:build", "normalize": "data_norm"}}
RICH["data"] = JOB["data"] | {"negative_keep_rate": 0.7, "skip_bad_rows": True}
RICH["table"] = {"optimizer": "show_click", "decay": 0.5}
RICH["dump"] = {"folder": "dump", "fields": ["prediction"], "parameters": ["layers.0.bias"]}


def outcome(model="model"):
    """All that a job leaves, but for its times and its memory."""
    report, saved = json.loads(Path("report.json").read_text()), read_model(Path(model))
    del report["train"]["seconds"], report["train"]["examples_per_s"], report["table"]["bytes"]
    dense = {name: tensor.numpy().tobytes() for name, tensor in saved.tensors.items()}
    return report, saved.manifest, dense, loaded_state(saved.table), contents_of(Path("dump"))


def undisturbed(base, **changes):
    run(base=base, **changes)
    expected = outcome()
    for name in ("saves", "model", "dump"):
        shutil.rmtree(name, ignore_errors=True)
    return expected


def steps_saved():
    return sorted(int(path.name[5:]) for path in Path("saves").glob("step-*"))


class Passes:
    """Calls `actions[n]` after the nth pass from now, with the pids of the job's ranks."""

    def __init__(self, monkeypatch):
        self.count, self.actions = 0, {}
        options = ctr_run.trainer_options

        def note_site(job, layout, site):
            self.pids = [pid for _, pid in site.nodes()]
            return options(job, layout, site)

        def show(_, done, text):
            self.count += text.startswith("epoch")
            self.actions.pop(self.count, lambda _: None)(self.pids)

        monkeypatch.setattr(ctr_run, "trainer_options", note_site)
        monkeypatch.setattr(ctr_run.Progress, "show", show)

    def plan(self, actions):
        self.count, self.actions = 0, actions


@pytest.fixture
def passes(monkeypatch):
    return Passes(monkeypatch)


def terminate(pids):
    for pid in reversed(pids):
        os.kill(pid, signal.SIGTERM)


def fail(_):
    raise tugline.Error("the test ends it")


def stopped_after(passes, count, base=PLAIN, **changes):
    passes.plan({count: fail})
    assert "the test ends it" in attempt(base=base, **changes).output
    passes.plan({})


@pytest.mark.parametrize("mode", ["sync", "k_step"])
def test_a_job_that_keeps_stopping_ends_as_one_that_did_not(passes, mode):
    write(Path("train.csv"), TRAIN | {"price": ["bad", *TRAIN["price"][1:-1], "bad"]})
    train = {"dense_mode": mode}
    expected = undisturbed(RICH, train=train)
    assert expected[0]["train"]["skipped_rows"] == 2
    # The second run ends with lines in its dumps that no checkpoint has.
    for shards, action, count, status in ((1, fail, 1, 1), (3, fail, 2, 1), (2, terminate, 1, 143)):
        passes.plan({count: action})
        assert attempt(base=RICH, train=train | {"shards": shards}).exit_code == status
    assert steps_saved() == [20, 30]
    run(base=RICH, train=train | {"shards": 4})
    assert outcome() == expected


def test_checkpoints_do_not_change_the_result_and_async_counts_each_example_once(passes):
    assert undisturbed(PLAIN) == undisturbed(PLAIN, checkpoint=None)
    changes = {"train": {"dense_mode": "async"}, "table": {"optimizer": "show_click"}}
    stopped_after(passes, 2, **changes)
    report = run(base=PLAIN, **changes)
    assert (report["train"]["examples"], report["train"]["steps"]) == (8192, 64)
    with tugline.SparseTable.load(read_model(Path("model")).table) as table:
        shows = table.pull(list(loaded_state(read_model(Path("model")).table)))[:, 0].sum()
    assert shows == 2 * (4096 + sum(len(tags.split("|")) for tags in TRAIN["tags"] if tags))


def test_lost_workers_and_shards_are_restarted(passes, caplog):
    base = RICH | {"train": RICH["train"] | {"processes": True, "shards": 1, "epochs": 3}}
    expected = undisturbed(base, train={"processes": False})
    moments = random.Random(0)

    def kill(rank):
        return lambda pids: threading.Timer(
            moments.uniform(0, 0.02), os.kill, (pids[rank], signal.SIGKILL)
        ).start()

    passes.plan({1: kill(1), 4: kill(2), 7: kill(1)})
    run(base=base)
    assert caplog.text.count("restarting") == 3
    assert outcome() == expected


def test_it_starts_again_before_any_checkpoint_until_the_restarts_are_used_up(passes):
    passes.plan({n: lambda pids: os.kill(pids[1], signal.SIGKILL) for n in (1, 2)})
    train = {"processes": True, "workers": 1, "shards": 1}
    result = attempt(base=PLAIN, train=train, checkpoint={"every": 1000, "restarts": 1})
    assert (result.exit_code, passes.count) == (1, 2)
    assert "rank 1" in result.output
    assert "all 1 restarts are used up" in result.output
    assert not Path("saves").exists()


def test_a_clusters_node_is_replaced_and_the_other_comes_back(passes, processes):
    def on_a_cluster():
        address = f"127.0.0.1:{free_port()}"
        nodes = [processes.node(address, host="b") for _ in range(2)]
        return address, nodes, PLAIN | {"cluster": {"listen": address, "join_timeout": 60}}

    expected = undisturbed(on_a_cluster()[2], train={"workers": 3})
    address, nodes, base = on_a_cluster()
    passes.plan({2: lambda _: (nodes[0].kill(), nodes.append(processes.node(address, host="b")))})
    run(base=base, train={"workers": 3})
    assert [ending(node)[0] for node in nodes] == [-signal.SIGKILL, 0, 0]
    assert outcome() == expected


def test_sigterm_to_every_rank_saves_the_pass_and_kill_9_loses_no_checkpoint(passes, processes):
    base = PLAIN | {"train": PLAIN["train"] | {"epochs": 4, "shards": 1}}
    expected = undisturbed(base)
    passes.plan({1: terminate})
    result = attempt(base=base, train={"processes": True}, checkpoint={"every": 1000})
    assert (result.exit_code, steps_saved()) == (143, [64]), result.output

    assert attempt("check", base=base, checkpoint={"every": 1}).exit_code == 0
    job = processes.start(TUGLINE, "run", "job.toml")
    while job.poll() is None and max(steps_saved()) < 68:
        time.sleep(0.003)
    job.kill()
    assert ending(job)[0] == -signal.SIGKILL
    run(base=base)
    assert outcome() == expected


def test_a_crash_at_any_moment_leaves_a_checkpoint_and_a_model(passes, tmp_path):
    base = PLAIN | {"output": "out/model", "init_from": "out/model"}
    base |= {"checkpoint": {"dir": "out/saves", "every": 48, "keep": 1}}
    base |= {"train": PLAIN["train"] | {"epochs": 1}, "table": {"delete_after_unseen_days": 5}}
    run(base=base, init_from=None, checkpoint=None)
    write(Path("train.csv"), log(4096, 2))
    Path("out/model/tugline-save-1/notes.txt").write_text("mine")
    with crashes_of(tmp_path / "out", tmp_path / "crashes") as crashes:
        run(base=base)
    expected = outcome("out/model")
    assert expected[0]["train"]["steps"] == 64
    assert Path("out/model/tugline-save-1/notes.txt").read_text() == "mine"
    assert len(crashes) > 30
    for crash in crashes:
        saved = read_model(crash / "model")
        assert len(loaded_state(saved.table)) == 26
    for crash in crashes[1::6]:
        shutil.rmtree("out")
        crash.rename("out")
        run(base=base)
        assert outcome("out/model") == expected


def test_a_full_disk_or_a_damaged_file_is_named(passes):
    expected = undisturbed(PLAIN)
    stopped_after(passes, 1)
    before = contents_of(Path("saves"))
    with files_limited_to(100_000):
        result = attempt(base=PLAIN)
    assert (result.exit_code, "too large" in result.output) == (1, True)
    assert (contents_of(Path("saves")), steps_saved()) == (before, [10])
    for pattern in ("*/dense-*", "*/*/*.safetensors"):
        path = next(Path("saves").glob(pattern))
        for _ in each_damage(path):
            result = attempt(base=PLAIN)
            assert (result.exit_code, path.name in result.output) == (1, True)
    run(base=PLAIN)
    assert outcome() == expected


def test_it_refuses_other_data_or_settings_by_name(passes):
    stopped_after(passes, 5)
    before = contents_of(Path("saves"))
    for changes, message in [
        ({"train": {"batch_size": 32}}, "[train] batch_size is 32 and was 64"),
        ({"train": {"workers": 3, "seed": 1}}, "seed is 1 and was 0; [train] workers is 3"),
        ({"train": {"epochs": 1}}, "epochs is 1, and it is at 2"),
        ({"data": {"negative_keep_rate": 0.5}}, "negative_keep_rate is 0.5"),
        ({"data": {"train": ["train.csv", "test.csv"]}}, "test.csv is new"),
        ({"model": {"dim": 4}}, "[model] dim is 4"),
        ({"checkpoint": {"dir": "model/saves"}}, "must be outside the job's output"),
    ]:
        assert message in attempt(base=PLAIN, **changes).output
    write(Path("train.csv"), log(4096, 2))
    assert "train.csv has changed" in attempt(base=PLAIN).output
    assert (passes.count, contents_of(Path("saves"))) == (0, before)


def test_another_entry_is_refused_unless_accepted_and_so_is_a_second_job(passes):
    def second_job(_):
        passes.plan({})
        assert "saves is in use" in attempt(base=RICH).output
        fail(None)

    passes.plan({1: second_job})
    assert "the test ends it" in attempt(base=RICH).output
    assert "[args] width is 16 and was None" in attempt(base=RICH, args={"width": 16}).output
    Path("tower.py").write_text(Path("tower.py").read_text().replace("ReLU", "Softsign"))
    assert "layers.2 is a Softsign and was a ReLU" in attempt(base=RICH).output
    assert "resuming" in attempt(base=RICH, checkpoint={"accept_changes": True}).output


def test_a_finished_job_trains_no_more_unless_it_gets_more_epochs(passes):
    expected = undisturbed(RICH, train={"epochs": 3})
    report, files = run(base=RICH), contents_of(Path("model"))
    finished = outcome()
    passes.plan({})
    assert (run(base=RICH), contents_of(Path("model"))) == (report, files)
    shutil.rmtree("model")
    run(base=RICH)
    assert (outcome(), passes.count) == (finished, 0)
    run(base=RICH, train={"epochs": 3})
    assert outcome()[:4] == expected[:4]


def test_days_share_a_dir_and_kept_checkpoints_are_deltas_that_stand_alone(passes):
    def day(number):
        ads = [f"day{number}-{row // 2}" for row in range(4096)]
        write(Path("train.csv"), log(4096, number) | {"ad": ads})
        return {"init_from": "model" if number else None, "train": {"epochs": 1}}

    for number in range(2):
        run(base=PLAIN, checkpoint=None, **day(number))
    expected = outcome()
    run(base=PLAIN, **day(0))
    stopped_after(passes, 1, **day(1))
    assert "train.csv has changed" in attempt(base=PLAIN, **day(2)).output
    for _ in range(2):
        run(base=PLAIN, **day(1))
        assert outcome() == expected
    assert steps_saved() == [60, 64]
    older, newer = sorted(Path("saves").glob("*/tugline-table-*"))
    assert deltas_in(newer)
    shutil.rmtree(older.parent)
    assert loaded_state(newer) == expected[3]


@pytest.mark.parametrize(
    ("version", "expected"),
    [(2, [0.395897, 0.385256]), (3, [0.390682, 0.375013]), (4, [0.284889, 0.265705])],
)
def test_a_stored_model_predicts_and_each_damaged_file_is_named(version, expected):
    model = Path(shutil.copytree(DATA / f"ctr_model_v{version}", "model"))
    assert predict(TEST)[:2] == pytest.approx(expected, rel=1e-5)
    for path in contents_of(model):
        for _ in each_damage(path):
            with pytest.raises(tugline.CheckpointError, match=path.name):
                tugline.Predictor(model)


@pytest.mark.parametrize("version", [1, 2])
def test_a_stored_checkpoint_goes_on(version):
    shutil.copy(DATA / "ctr_checkpoint_v1" / "train.csv", ".")
    shutil.copytree(DATA / f"ctr_checkpoint_v{version}" / "saves", "saves")
    changes = {"model": {"dim": 2, "hidden": [4]}, "train": {"batch_size": 8}}
    result = attempt(base=PLAIN, **changes)
    assert "resuming after step 2" in result.output
    # What its release gave. Another CPU may have made the checkpoint.
    assert predict()[:2] == pytest.approx([0.390682, 0.375013], rel=1e-4)


def test_the_rate_and_the_calibration_go_on_from_any_point_of_an_epoch(passes):
    write(Path("train.csv"), TRAIN | {"ad": [f"ad{row % 3000}" for row in range(4096)]})
    base = PLAIN | {"train": {"threads": 1}, "checkpoint": {"dir": "saves", "every": 60}}
    expected = undisturbed(base)
    for count, steps in ((2, [60]), (5, [60, 120])):
        stopped_after(passes, count, base=base)
        assert steps_saved() == steps
    run(base=base)
    assert outcome() == expected


def test_auto_keeps_its_best_epoch_through_stops(passes):
    write(Path("train.csv"), TRAIN | {"ad": [f"ad{row % 2000}" for row in range(4096)]})
    base = PLAIN | {"train": PLAIN["train"] | {"epochs": "auto", "lr": 0.05, "batch_size": 16}}
    base["data"] = JOB["data"] | {"negative_keep_rate": 0.5}
    expected = undisturbed(base)
    train = expected[0]["train"]
    assert train["best_epoch"] + 3 == train["epochs"]
    # The table has no row that a later epoch added, and the state is that of a run that ended then.
    shorter = undisturbed(base, train={"epochs": train["best_epoch"]}, data={"validation": 0.1})
    assert (shorter[0]["test"], shorter[2:4]) == (expected[0]["test"], expected[2:4])
    for count in (14, 14):
        stopped_after(passes, count, base=base)
    run(base=base)
    assert outcome() == expected
