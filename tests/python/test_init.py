"""`tugline init`, and what a run then shows and writes."""

import gzip
import io
import json
import random
import sys
import tomllib
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow.csv
import pyarrow.parquet
import pytest
from rich.console import Console
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from typer.testing import CliRunner

from tugline._cli.commands import app
from tugline._data import proposal
from tugline._jobs import progress

HEADER = ["request", "user_id", "age", "price", "job", "tags", "Clicked"]
PROPOSED = {
    "label": "Clicked",
    "dense": ["age", "price"],
    "sparse": ["age", "job", "tags", "user_id"],
    "ignore": ["request"],
    "multi": {"tags": "|"},
}


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))


def cli(*words, status=0):
    result = CliRunner().invoke(app, words, catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result.output


def log(separator=",", header=HEADER):
    chance = random.Random(0)
    rows = [header] if header else []
    for row in range(300):
        job = chance.choice(["baker", "pilot", "cook"])
        age = chance.choice(["", *map(str, range(18, 70))]) if row else "40"
        tags = "|".join(chance.sample("abcde", chance.randint(1, 3)))
        user, price = f"u{chance.randrange(40)}", f"{chance.random():.3f}"
        click = chance.random() < (0.2 if job == "cook" else 0.8)
        rows.append([f"r{row}", user, age, price, job, tags, "yes" if click else "no"])
    return "".join(separator.join(row) + "\n" for row in rows)


def proposed(*words):
    cli("init", *words)
    data = tomllib.loads(Path("job.toml").read_text())["data"]
    assert data.pop("validation") == 0.1
    del data["train"]
    return data


def lines_of(name):
    return [json.loads(line) for line in Path(name).read_text().splitlines()]


def test_the_pipeline_job_learns_and_writes_its_metrics():
    assert "tugline run demo/job.toml" in cli("init", "pipeline", "demo")
    cli("run", "demo/job.toml", "--metrics", "steps.jsonl", "--tensorboard", "board")
    lines = lines_of("steps.jsonl")
    assert [line["step"] for line in lines] == list(range(1, 201))
    assert lines[-1]["accuracy"] > 0.85
    assert lines[0]["lr"] == 0.003
    shown = EventAccumulator("board").Reload().Scalars("train/loss")
    assert [each.value for each in shown] == pytest.approx([line["loss"] for line in lines])


def test_the_graph_job_runs():
    cli("init", "graph")
    assert "total: 5, 14, 29, 50" in cli("run", "job.toml", "--metrics", "steps.jsonl")
    assert lines_of("steps.jsonl")[0]["total"] == 24.5


def test_the_click_through_job_learns():
    cli("init", "ctr")
    cli("run", "job.toml", "--metrics", "passes.jsonl")
    *training, test = lines_of("passes.jsonl")
    assert training[-1]["examples"] == 80_000
    assert test["part"] == "test"
    assert test["auc"] > 0.72


def test_a_resumed_job_keeps_its_earlier_metrics():
    cli("init", "pipeline")
    job = Path("job.toml").read_text() + '[checkpoint]\ndir = "saved"\n'
    for steps in (2, 4):
        Path("job.toml").write_text(job.replace("steps = 200", f"steps = {steps}"))
        cli("run", "job.toml", "--metrics", "steps.jsonl")
    assert [line["step"] for line in lines_of("steps.jsonl")] == [1, 2, 3, 4]


def test_a_script_keeps_its_own_flags():
    Path("train.py").write_text("import sys; print(sys.argv[1:])")
    output = cli("run", "train.py", "--metrics", "a", "b", "--tensorboard")
    assert "['--metrics', 'a', 'b', '--tensorboard']" in output


def test_nothing_is_overwritten():
    Path("train.py").write_text("mine")
    assert "train.py exists" in cli("init", "pipeline", status=2)
    assert [path.read_text() for path in Path().iterdir()] == ["mine"]


def test_a_proposed_job_runs_from_another_folder():
    Path('my "log".csv').write_text(log())
    cli("init", 'my "log".csv', "jobs/first")
    cli("run", "jobs/first/job.toml")
    assert "300 predictions" in cli("predict", "jobs/first/model", 'my "log".csv', "-o", "p.csv")


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("log.csv", log().encode()),
        ("log.txt", log("\t").encode()),
        ("log.csv", ("Clicks of May\n\n" + log(";")).replace("\n", "\r\n").encode("utf-8-sig")),
        ("log.csv", ("Clicks of May,,,,,,\n" + log() + ",,,,,,\n").encode()),
        ("log.csv.gz", gzip.compress(log().encode())),
    ],
    ids=["plain", "tabs", "from a spreadsheet", "a padded title", "gzip"],
)
def test_columns_get_their_uses(name, content):
    Path(name).write_bytes(content)
    assert proposed(name) == PROPOSED


def test_a_stray_word_among_numbers_means_that_one_is_missing():
    Path("log.csv").write_text(log().replace(",40,", ",#REF!,", 1))
    assert proposed("log.csv") == PROPOSED | {"missing": ["#REF!"]}
    cli("check", "job.toml")


def test_the_same_from_parquet():
    pyarrow.parquet.write_table(pyarrow.csv.read_csv(io.BytesIO(log().encode())), "log.parquet")
    assert proposed("log.parquet") == PROPOSED


def test_a_file_without_a_header_gets_names():
    Path("log.csv").write_text(log(header=None))
    data = proposed("log.csv")
    assert (len(data["columns"]), data["label"], data["ignore"]) == (7, "c7", ["c1"])


@pytest.mark.parametrize(
    ("text", "data"),
    [
        ("1 3:1 9:0.5\n0 4:1\n" * 9, {"dense": ["9"]}),
        ("1 0:0:0.5 1:7:0.3\n0 0:0:2 1:9:0.3\n" * 9, {"dense": ["0"]}),
        (
            "click:1 ad:a price:0.5\nclick:0 ad:b price:2\n" * 9,
            {"label": "click", "dense": ["price"]},
        ),
    ],
)
def test_formats_of_plain_words(text, data):
    Path("log.txt").write_text(text)
    assert proposed("log.txt") == data
    cli("check", "job.toml")


def test_a_label_that_is_not_plain_is_asked_for():
    Path("log.csv").write_text("sex,bought,city\nf,0,a\nm,1,b\nm,0,c\n")
    assert "'sex', 'bought' each have two values" in cli("init", "log.csv", status=2)
    assert "did you mean 'bought'" in cli("init", "log.csv", "--label", "bougth", status=2)
    assert "have 3" in cli("init", "log.csv", "--label", "city", status=2)
    assert proposed("log.csv", "--label", "bought") == {"label": "bought"}


def table(rows=6000):
    """Each column but the last is named after nothing."""
    random = np.random.default_rng(0)
    ids, amounts = random.integers(200, size=rows), random.integers(10, 2000, rows)
    logits = random.normal(size=200)[ids] + (amounts - 1000) / 500
    clicks = (random.random(rows) < 1 / (1 + np.exp(-logits))).astype(int)
    return pd.DataFrame({"a": ids, "b": amounts, "c": np.arange(rows) + 10**9, "click": clicks})


def test_whole_numbers_are_typed_by_what_they_say_of_the_label():
    rows = table()
    # A trend, and a rate of its own.
    rows["d"] = np.where(rows.click, rows.a % 50 // 2 * 2 + 20, rows.b % 50)
    rows["b"] = rows.b.where(rows.index % 50 > 0, 4294967295)
    rows["e"] = rows.index * 1.2345678912345e18
    rows.to_csv("log.csv", index=False)
    assert proposed("log.csv") == {
        "label": "click",
        "dense": ["b", "d"],
        "sparse": ["a", "d"],
        "ignore": ["c", "e"],
    }


@pytest.mark.parametrize(
    ("write", "separator"),
    [(each.join, each) for each in "^ ,;"] + [(str, None), (lambda ids: ids, None)],
)
def test_histories_are_found_however_they_are_joined(write, separator):
    chance, rows = random.Random(0), table(500)[["click"]]
    # With commas or spaces, each is also a number with marks of thousands.
    ids = [[str(chance.randint(100, 400)) for _ in range(chance.randint(1, 4))] for _ in rows.index]
    rows["seen"] = list(map(write, ids))
    rows["city"] = chance.choices(["New York", "Los Angeles", "Bonn", "Paris, Texas"], k=500)
    rows["price"] = [f"{chance.randint(1, 10**7):,}.50" for _ in rows.index]
    rows.to_parquet("log.parquet")
    multi = {"multi": {"seen": separator}} if separator else {}
    assert proposed("log.parquet") == {"label": "click", "dense": ["price"]} | multi


@pytest.mark.parametrize(
    "leak",
    [
        lambda rows: rows.click * 2.5 + rows.b / 1000,
        lambda rows: np.where(rows.click, rows.c.astype(str) + "x", ""),
        lambda rows: np.where(rows.click, "paid", rows.a.astype(str).radd("left")),
    ],
)
def test_a_column_that_gives_the_label_away_is_pointed_out(leak):
    table().assign(later=leak).to_csv("log.csv", index=False)
    with pytest.warns(UserWarning, match="'later' gives the label away"):
        cli("init", "log.csv")
    assert "# Note: column 'later' gives the label away" in Path("job.toml").read_text()


@pytest.mark.parametrize("name", ["log.csv", "log.csv.gz", "log.parquet"])
def test_the_sample_reaches_the_end_of_a_sorted_file(name, monkeypatch):
    monkeypatch.setattr(proposal, "_BLOCKS", 4)
    rows = table(100_000).sort_values("click")[["a", "b", "click"]]
    rows["click"], rows["late"] = rows.click.map({0: "seen", 1: "clicked"}), rows.b / 7
    rows.iloc[:30_000, -1] = np.nan
    (rows.to_parquet if "parquet" in name else rows.to_csv)(name, index=False)
    data = proposed(name)
    assert (data["positive"], "late" in data["dense"]) == (["clicked"], True)


def test_an_empty_column_is_pointed_out():
    table(100).assign(later=None).to_csv("log.csv", index=False)
    with pytest.warns(UserWarning, match="no value for 'later'"):
        cli("init", "log.csv")


def test_a_column_named_click_is_the_label_whatever_it_holds():
    Path("log.csv").write_text("sex,Click\n" + "f,0\nm,0\nf,0\nm,1\nf,2\n" * 3)
    with pytest.warns(UserWarning, match="any above 0 is a click"):
        assert proposed("log.csv")["positive"] == ["1", "2"]
    Path("total.csv").write_text("sex,click\n" + "f,0\nm,0\nm,1\n" * 20 + "Total,20\n")
    assert "'0', '1', '20'" in cli("init", "total.csv", "total", status=2)
    Path("other.csv").write_text("clicked,label\n0,a\n1,b\n1,c\n")
    assert "'label': a label needs two values" in cli("init", "other.csv", "other", status=2)


def test_a_misspelt_kind_gets_the_right_one():
    assert "did you mean 'pipeline'" in cli("init", "pipline", status=2)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("x = (", "SyntaxError"),
        ("import no_such_module", "ModuleNotFoundError: No module named 'no_such_module'"),
        ("import torch; torch.load('none.pt')", "FileNotFoundError"),
    ],
)
def test_a_mistake_in_the_entry_is_one_message(line, message):
    cli("init", "pipeline")
    Path("train.py").write_text(f"\n{line}\n")
    output = cli("run", "job.toml", status=1)
    assert f"train.py:2: {message}" in output
    assert "Traceback" not in output


def test_plain_lines_say_how_long_is_left(monkeypatch):
    now = [100.0]
    monkeypatch.setattr(progress.time, "monotonic", lambda: now[0])
    file = io.StringIO()
    with progress.Progress(Console(file=file), 101, "rows") as shown:
        shown.update(1, None, None)
        now[0] += 10
        shown.update(11, None, None)
    assert file.getvalue() == "step 1/101\nstep 11/101  0:01:30 left\n"
