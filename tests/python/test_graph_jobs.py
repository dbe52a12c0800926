"""`tugline plan`, `tugline check`, and job files of kind "graph"."""

import json
import re
import sys
import tomllib
from pathlib import Path

import pytest
import tomli_w
import torch
from typer.testing import CliRunner

import tugline
from models import MLP
from reference import assert_same_bits, plain_step, sgd
from tugline._cli.commands import app

EXAMPLE = Path(__file__).parents[2] / "examples" / "task_graph" / "job.toml"

ENTRY = """
import torch

import models
import tugline
from reference import sgd

def train(out, case="MLP", rows=(12, 12, 3)):
    case = getattr(models, case)
    model = case.model()
    return {
        "model": model,
        "loss_fn": case.loss_fn,
        "optimizer": sgd(model.parameters()),
        "batches": [case.batches(1, count)[0] for count in rows],
        "finish": lambda: torch.save(model.state_dict(), out),
    }

def whole_step():
    model, batches = models.MLP.model(), models.MLP.batches(3)
    step = tugline.capture(model, models.MLP.loss_fn, batches[0], sgd(model.parameters()))
    scope = step.new_scope()

    def finish(fetched):
        torch.save(({key: scope[key] for key in model.state_dict()}, fetched["loss"]), "out.pt")

    feeds = [[dict(zip(step.feeds, batch))] for batch in batches]
    return {"programs": {"step": step}, "feeds": feeds, "scope": scope, "finish": finish}
"""
PIPELINE = {
    "kind": "pipeline",
    "stages": 2,
    "entry": "entry.py:train",
    "micro_batches": 4,
    "threads": 1,
}
GRAPH = """
kind = "graph"
micro_batches = 4
[[task]]
name = "a"
[[task]]
name = "b"
id = 7
[[edge]]
from = "a"
to = 7
"""


@pytest.fixture
def cli(tmp_path, monkeypatch):
    """Runs a command on a job, given as a path, a text or a dict, in the folder of the entry."""
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.chdir(tmp_path)
    (tmp_path / "entry.py").write_text(ENTRY)

    def cli(command, job, *flags, status=0):
        if not isinstance(job, Path):
            Path("job.toml").write_text(job if isinstance(job, str) else tomli_w.dumps(job))
            job = "job.toml"
        result = CliRunner().invoke(app, [command, str(job), *flags], catch_exceptions=False)
        assert result.exit_code == status, result.output
        return result.output

    return cli


def written_out(cli, **keys):
    cli("plan", PIPELINE | keys, "--graph", "graph.toml", "--arg", "out=out.pt")
    return tomllib.loads(Path("graph.toml").read_text())


def trained_plainly():
    model = MLP.model()
    optimizer = sgd(model.parameters())
    for rows in (12, 12, 3):
        plain_step(model, MLP.loss_fn, optimizer, MLP.batches(1, rows)[0], 4)
    return model.state_dict()


def test_plan_shows_stages_memory_cuts_and_the_bubble(cli):
    job = PIPELINE | {"split": ["4"], "schedule": "1f1b", "args": {"out": "out.pt"}}
    shown = cli("plan", job)
    # Each stage has two layers of 16 x 16 + 16 floats, and a piece is three rows of 16.
    assert re.search(r"^0 +0 \.\. 3 .* 544 +2\.2 kB", shown, re.MULTILINE)
    assert re.search(r"^1 +4 \.\. 7 .* 544 +2\.2 kB", shown, re.MULTILINE)
    assert re.search(r"backward\.1 +backward\.0 +1 > 0 +192$", shown, re.MULTILINE)
    assert "schedule: 1f1b" in shown
    # One pass in five, if the two stages were equal.
    assert 20 <= float(re.search(r"expected bubble: (.*)%", shown)[1]) < 35
    assert not Path("out.pt").exists()


def test_the_planned_activations_grow_with_the_pieces_that_a_stage_holds(cli):
    def first_stages_kilobytes(schedule):
        keys = {"split": ["4"], "schedule": schedule, "micro_batches": 8}
        shown = cli("plan", PIPELINE | keys | {"args": {"out": "", "rows": [800]}})
        return float(re.search(r"^0 .* ([\d.]+) kB$", shown, re.MULTILINE)[1])

    # The backward pass needs the results of two tanh, each of 100 rows of 16 floats.
    one_piece = 2 * 100 * 16 * 4 / 1000
    more = first_stages_kilobytes("gpipe") - first_stages_kilobytes("1f1b")
    assert more == pytest.approx((8 - 2) * one_piece, abs=0.11)


@pytest.mark.parametrize(
    "keys",
    [
        {"args": {"case": "TIED"}, "stages": 3, "schedule": "zero_bubble"},
        {"args": {"case": "RESNET"}, "schedule": "interleaved", "numerics": "exact"},
        {"split": ["2", "4", "6"], "stages": 2, "schedule": "interleaved", "steps": 5},
        {"stages": 1, "micro_batches": 1},
    ],
)
def test_a_written_out_job_gives_the_same_bits_from_another_folder(cli, keys):
    cli("run", PIPELINE | keys, "--arg", "out=first.pt")
    Path("else/where").mkdir(parents=True)
    cli("plan", PIPELINE | keys, "--arg", "out=second.pt", "--graph", "else/where/graph.toml")
    cli("run", Path("else/where/graph.toml"))
    assert_same_bits(torch.load("second.pt"), torch.load("first.pt"))


def test_edits_change_the_run_and_not_its_result(cli):
    job = written_out(cli, schedule="interleaved", numerics="exact")
    for task in job["task"]:
        if task["name"] != "commit.0":
            task["rank"] = [1, 0, 0, 1][int(task["name"][-1])]
    for edge in job["edge"]:
        if (edge["from"], edge["to"]) == ("forward.0", "backward.0"):
            edge["buffer"] = 1
    job["task"].append({"name": "watch"})
    job["edge"].append({"from": "update.3", "to": "watch"})
    cli("run", job, "--trace", "trace.json")

    assert_same_bits(torch.load("out.pt"), trained_plainly())
    events = json.loads(Path("trace.json").read_text())["traceEvents"]
    (rank_1,) = (e["pid"] for e in events if e.get("args") == {"name": "rank 1"})
    passes = [e["name"] for e in events if e["pid"] == rank_1 and e.get("cat") == "task"]
    in_turn = ["forward.0", "forward.3", "backward.3", "backward.0"]
    assert [name for name in passes if "ward" in name] == in_turn * (4 + 4 + 3)


@pytest.mark.parametrize("command", ["check", "run"])
def test_an_edit_that_would_stall_is_refused_with_its_cure(cli, command):
    job = written_out(cli, schedule="1f1b")
    job["task"].append({"name": "wave", "type": "Start"})
    job["edge"].append({"from": "forward.0", "to": "wave"})
    job["edge"].append({"from": "wave", "to": "backward.0", "buffer": 4})
    said = cli(command, job, status=2)
    assert "'forward.0' waits for a credit from 'backward.0', which waits for a message" in said
    assert "the buffer from 'forward.0' to 'backward.0' from 2 to 4" in said


def test_the_example_loops_as_often_as_its_data_says(cli):
    def collatz(n):
        return 0 if n == 1 else 1 + collatz(3 * n + 1 if n % 2 else n // 2)

    shown = cli("run", EXAMPLE, "--report", "report.json", "--trace", "trace.json")
    steps = [collatz(n) for n in (6, 7, 27, 97)]
    assert f"steps: {', '.join(map(str, steps))}" in shown
    assert json.loads(Path("report.json").read_text())["graph"]["steps"] == 1
    events = json.loads(Path("trace.json").read_text())["traceEvents"]
    assert sum(event["name"] == "advance" for event in events) == sum(steps)
    assert "tasks: 5, edges: 5" in cli("check", EXAMPLE)
    assert re.search(r"while +advance +0 > 1 +8$", cli("plan", EXAMPLE), re.MULTILINE)


def test_roles_of_one_program_train_as_the_plain_loop_does(cli):
    roles = ["lr", "forward", "backward", "optimize"]
    job = {"kind": "graph", "entry": "entry.py:whole_step", "micro_batches": 1, "threads": 1}
    job["task"] = [{"id": i, "program": "step", "role": role} for i, role in enumerate(roles)]
    job["edge"] = [{"from": i, "to": i + 1} for i in range(3)]
    cli("run", job | {"fetch": ["loss"]})

    state, losses = torch.load("out.pt")
    model = MLP.model()
    optimizer = sgd(model.parameters())
    expected = [plain_step(model, MLP.loss_fn, optimizer, batch, 1) for batch in MLP.batches(3)]
    assert [loss.item() for loss in losses] == expected
    assert_same_bits(state, model.state_dict())


def test_saved_programs_and_empty_tasks_need_no_entry(cli):
    tugline.Program.from_function(lambda: {"sum": torch.arange(5).sum()}).save("add.program")
    job = GRAPH.replace('name = "a"', 'name = "a"\nprogram = "add.program"\nrank = 1')
    shown = cli("run", 'steps = 3\nfetch = ["sum"]' + job)
    assert "ran 3 steps" in shown
    assert "sum: 10, 10, 10, 10" in shown


def test_a_users_text_stays_text(cli):
    name = '<b>"é" \\N & [red]\\'
    job = {"kind": "graph", "micro_batches": 1, "task": [{"name": name}, {"id": 3, "rank": 1}]}
    job["edge"] = [{"from": name, "to": 3, "buffer": 5}]
    assert name in cli("plan", job, "--graph", "again.toml", "--dot", "graph.dot")
    assert tomllib.loads(Path("again.toml").read_text()) == job
    dot = Path("graph.dot").read_text()
    assert r'0 [label="&lt;b&gt;\"é\" \\N &amp; [red]\\"]' in dot
    assert "0 -> 3 [label=5" in dot


@pytest.mark.parametrize(
    ("job", "message"),
    [
        (GRAPH + "bufer = 1", "[[edge]] number 1: unknown key 'bufer'; did you mean 'buffer'?"),
        (GRAPH + "steps = 1", "unknown key 'steps'; it belongs above the first [table]"),
        (GRAPH + "buffer = 0", "the edge from 'a' to 'b' has a buffer of 0"),
        (GRAPH + 'depend = "lop"', "[[edge]] number 1: unknown depend 'lop'; did you mean 'loop'?"),
        (GRAPH + '[[edge]]\nfrom = "b"', "[[edge]] number 2: the key 'to' is missing"),
        (GRAPH + '[[edge]]\nfrom = "b"\nto = "c"', "number 2: to = 'c': no task has that name"),
        (GRAPH + '[[edge]]\nfrom = "a"\nto = "b"', "number 2 joins the same tasks as number 1"),
        (GRAPH + '[[edge]]\nfrom = "b"\nto = "a"', "'a' waits for 'b', which waits for 'a'"),
        (GRAPH + "[[task]]\nid = 7", "[[task]] number 3: duplicate id 7, which number 2 also has"),
        (GRAPH + '[[task]]\nname = "a"', "duplicate name 'a'"),
        (GRAPH + "[[task]]\nrank = 0", "[[task]] number 3 needs a 'name' or an 'id'"),
        (GRAPH.replace("id = 7", "id = 7\nrank = 2"), "[[task]] number 2 ('b'): unknown rank 2"),
        (GRAPH.replace("id = 7", 'id = 7\nrank = "1"'), "[[task]] number 2 ('b'): rank = '1'"),
        (GRAPH.replace("id = 7", 'id = 7\ntype = "Amp"'), "('b'): unknown type 'Amp'"),
        (GRAPH.replace("id = 7", 'id = 7\ntype = "Cond"'), "needs a 'condition'"),
        (GRAPH.replace("id = 7", 'id = 7\nprogram = "p"'), "('b'): program = 'p' is neither"),
        (GRAPH.replace("id = 7", 'id = 7\nprogram = "entry.py"'), "('b'): "),
        (GRAPH.replace("[[edge]]", "[edge]"), "under the heading [[edge]]"),
        (GRAPH.split("[[")[0], "there is no [[task]] table"),
        ('folder = "none"' + GRAPH, "'folder' leads to none"),
        ('numerics = "exact"' + GRAPH, "it belongs in [pipeline]"),
        (GRAPH + "[pipeline]", "the key 'entry' is missing"),
        (GRAPH + "[pipeline]\nschedule = 1", "[pipeline]: unknown key 'schedule'"),
    ],
)
def test_a_bad_graph_exits_with_2_and_names_the_place(cli, job, message):
    assert message in cli("check", job, status=2)


@pytest.mark.parametrize(
    ("command", "flags"),
    [
        ("plan", ["--graph", "job.toml"]),
        ("plan", ["--dot", "none/graph.dot"]),
        ("run", ["--trace", "."]),
        ("run", ["--trace", "same.json", "--report", "same.json"]),
    ],
)
def test_an_output_that_cannot_be_used_exits_with_2(cli, command, flags):
    assert flags[0] in cli(command, GRAPH, *flags, status=2)
    assert Path("job.toml").read_text() == GRAPH


TIED_ENTRY = """
import torch
from models import TIED

def build(out):
    model = TIED.model()
    return {
        "model": model,
        "loss_fn": TIED.loss_fn,
        "optimizer": torch.optim.SGD(model.parameters(), 0.1),
        "batches": TIED.batches(2),
        "finish": lambda: torch.save(model.state_dict(), out),
    }
"""


def test_a_tied_model_runs_from_a_graph_with_its_share_task_or_without(cli):
    Path("tied.py").write_text(TIED_ENTRY)
    job = {"kind": "pipeline", "entry": "tied.py:build", "stages": 2, "schedule": "zero_bubble"}
    cli("run", job, "--arg", "out=job.pt")
    cli("plan", job, "--graph", "graph.toml", "--arg", "out=graph.pt")
    graph = tomllib.loads(Path("graph.toml").read_text())
    cli("run", graph)
    assert_same_bits(torch.load("graph.pt"), torch.load("job.pt"))

    tasks = [task for task in graph["task"] if task["name"] != "share.1"]
    assert len(tasks) == len(graph["task"]) - 1
    edges = [edge for edge in graph["edge"] if "share.1" not in edge.values()]
    cli("run", graph | {"task": tasks, "edge": edges}, "--arg", "out=without.pt")
    torch.testing.assert_close(torch.load("without.pt"), torch.load("job.pt"))
