"""A log as it comes gives a good model, with figures that can be trusted."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score

from crashes import contents_of, files_limited_to
from test_ctr_job import SHARED, attempt, cli, folder, predict, rows_of, run
from tugline._ctr.folder import read_model

__all__ = ["folder"]

DATA = {"train": ["train.csv"], "test": ["test.csv"], "label": "click", "dense": ["price"]}
JOB = {"kind": "ctr", "output": "model", "data": DATA, "model": {"hidden": [32]}}


def log(count, seed=0, users=0):
    """With each row's true chance."""
    random = np.random.default_rng(seed)
    rows = pd.DataFrame(
        {"ad": random.integers(30, size=count), "price": random.uniform(1, 9, count)}
    )
    logits = np.sin(rows.ad) + (4 - rows.price) / 2
    for name in ("user", "device") if users else ():
        rows[name] = random.zipf(1.1, count) % users
        logits += np.sin(7.0 * rows[name]) / 2 - 1
    chance = 1 / (1 + np.exp(-logits))
    return rows.assign(click=(random.random(count) < chance).astype(int)), chance


TEST, CHANCE = log(10_000, 1)
BEST = roc_auc_score(TEST.click, CHANCE)


def save(**tables):
    for name, rows in ({"test": TEST} | tables).items():
        rows.to_csv(f"{name}.csv", index=False)


@pytest.mark.parametrize("is_one_file", [False, True])
def test_the_order_in_the_files_does_not_matter_unless_it_is_kept(is_one_file):
    rows = log(60_000)[0].sort_values("click", ascending=False)
    save(train=rows, clicks=rows[rows.click == 1], others=rows[rows.click == 0])
    data = {} if is_one_file else {"train": ["clicks.csv", "others.csv"]}
    assert run(base=JOB, data=data, train={"shuffle_window": 8000})["test"]["auc"] > BEST - 0.01
    dump = {"folder": "dump", "fields": ["label"]}
    save(train=rows[::20])
    run(base=JOB, data={"validation": 0.1}, train={"shuffle_window": 0}, dump=dump)
    labels = [line[-1] for line in Path("dump/train.dump").read_text().splitlines()]
    assert labels == sorted(labels, reverse=True)


@pytest.mark.parametrize(
    "price",
    [
        lambda rows: rows.price.where(rows.index % 5 > 0, 4294967295),
        lambda rows: np.exp(rows.price * 3),
    ],
    ids=["a sentinel", "a heavy tail"],
)
def test_dense_inputs_survive(price):
    save(train=log(10_000)[0].assign(price=price), test=TEST.assign(price=price))
    run(base=JOB)
    known = TEST.assign(price=price)[TEST.index % 5 > 0]
    assert roc_auc_score(known.click, predict(known)) > BEST - 0.015


@pytest.mark.parametrize("normalize", ["quantile", "standard"])
@pytest.mark.parametrize("at_first", [np.nan, 0])
def test_a_column_may_begin_on_a_later_day(at_first, normalize):
    save(
        train=log(3000)[0].assign(price=at_first),
        day2=log(10_000, 2)[0].eval("price = price * 1e4"),
    )
    save(test=TEST.eval("price = price * 1e4"))
    run(base=JOB, model={"normalize": normalize})
    report = run(base=JOB, init_from="model", data={"train": ["day2.csv"]})
    assert report["test"]["auc"] > BEST - 0.015


@pytest.mark.first(1)
@pytest.mark.parametrize("users", [0, 10**6])
def test_the_predicted_rate_is_right_for_any_seed(users):
    rows, (new, _) = log(60_000, users=users)[0], log(30_000, 1, users)
    save(train=rows, test=new)
    for seed in range(3):
        test = run(base=JOB, train={"seed": seed}, output=None)["test"]
        assert test["predicted_rate"] == pytest.approx(rows.click.mean(), rel=0.03)


def test_auto_trains_a_small_log_well_and_shows_held_out_figures_first():
    save(train=log(2000)[0])
    result = attempt(base=JOB, train={"epochs": "auto"})
    report = json.loads(Path("report.json").read_text())
    assert report["test"]["auc"] > BEST - 0.02
    assert report["validation"]["examples"] == pytest.approx(200, abs=2)
    assert report["train"]["examples"] == report["train"]["epochs"] * (
        2000 - report["validation"]["examples"]
    )
    with_auc = [line.partition(":")[0] for line in result.output.splitlines() if "AUC" in line]
    assert with_auc == ["test", "validation"]


def test_a_training_figure_never_passes_for_a_held_out_one():
    save(train=log(2000)[0])
    output = attempt(base=JOB, data={"test": None}).output
    assert ("AUC" in output, "no rows were held out" in output) == (False, True)
    assert "test (on training files" in attempt(base=JOB, data={"test": ["./train.csv"]}).output
    report = run(base=JOB, data={"train": ["t*.csv"], "validation": ["test.csv"]})
    assert report["train"]["examples"] == 2000
    assert report["validation"].items() <= report["test"].items()


def test_a_days_job_trains_on_each_file_once_and_keeps_its_columns():
    save(day1=log(2000)[0])
    daily = JOB | {"data": DATA | {"train": ["day*.csv"]}, "table": {"delete_after_unseen_days": 1}}
    run(base=daily)
    daily |= {"init_from": "model", "checkpoint": {"dir": "saves"}}
    save(day2=log(1000, 2)[0].assign(new="x"))
    report, files = run(base=daily, checkpoint=None), contents_of(Path("model"))
    assert report["train"]["examples"] == 1000
    assert read_model(Path("model")).manifest.data["slots"] == ["ad"]
    Path("day2.csv").rename("day3.csv")
    again = run(base=daily)
    assert (again["train"]["examples"], again["test"]) == (0, report["test"])
    assert contents_of(Path("model")) == files


def test_unknown_keys_are_counted_and_a_jump_shows_both_sides(caplog):
    def spelt(rows, prefix):
        return rows.assign(city=[f"{prefix}{ad % 3}" for ad in rows.ad])

    new = spelt(TEST, "City ").assign(ad=TEST.ad.where(TEST.index % 20 > 0, 99))
    save(train=spelt(log(2000)[0], "city "), test=new)
    outputs = [
        attempt(base=JOB).output,
        cli("predict", "model", "test.csv", "-o", "out.csv").output,
    ]
    assert json.loads(Path("report.json").read_text())["unknown_keys"] == {"ad": 0.05, "city": 1}
    assert len(rows_of("out.csv")) == 1 + len(new)
    predict(new)
    for output in [*outputs, caplog.text]:
        assert "column 'city': 100% of its keys are unknown, such as 'City " in output
        assert "had values such as 'city " in output
        assert "column 'ad'" not in output
    assert all("city 100.0%, ad 5.0%" in output for output in outputs)


def test_a_full_temporary_folder_is_named():
    save(train=log(10_000)[0])
    with files_limited_to(50_000):
        result = attempt(base=JOB)
    assert (result.exit_code, "set TMPDIR" in result.output) == (1, True)


@pytest.mark.skipif(not SHARED.is_dir(), reason="../shared/data is absent")
@pytest.mark.parametrize(
    ("name", "dropped", "baseline"),
    [
        ("avazu_1w.txt", [], 0.702),
        ("criteo_tiny.csv", [], 0.666),
        ("sparrow.csv", ["rating"], 0.744),
    ],
)
def test_init_and_run_match_logistic_regression_on_real_data(name, dropped, baseline):
    rows = pd.read_csv(SHARED / "clicks" / f"{name}.gz", dtype=str).drop(columns=dropped)
    is_test = np.arange(len(rows)) % 5 == 4
    save(train=rows[~is_test], test=rows[is_test])
    assert cli("init", "train.csv").exit_code == cli("run", "job.toml").exit_code == 0
    label = next(column for column in rows if column.lower() in ("label", "click"))
    assert roc_auc_score(rows[is_test][label], predict(rows[is_test])) > baseline
