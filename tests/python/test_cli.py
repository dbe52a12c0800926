import json
import subprocess
import sys
from pathlib import Path

import pytest
from typer.testing import CliRunner

from reference import without_progress
from tugline._cli.commands import app

DEMO = Path(__file__).parents[2] / "examples" / "char_gpt"

JOB = 'kind = "pipeline"\nentry = "entry.py:build"\nstages = 1\n'
ENTRY = """
import torch

def build(label=0, note="", once=False):
    model = torch.nn.Linear(3, 2)
    batches = [(torch.ones(4, 3), torch.full((4,), label))] * 3
    return {
        "model": model,
        "loss_fn": lambda model, b: torch.nn.functional.cross_entropy(model(b[0]), b[1]),
        "optimizer": torch.optim.SGD(model.parameters(), lr=0.1),
        "batches": iter(batches) if once else batches,
        "finish": lambda: print("note:", note),
    }

def incomplete():
    return {"model": torch.nn.Linear(3, 2), "optimiser": None}
"""


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "entry.py").write_text(ENTRY)

    def run(job, *flags):
        (tmp_path / "job.toml").write_bytes(job.encode() if isinstance(job, str) else job)
        return CliRunner().invoke(app, ["run", str(tmp_path / "job.toml"), *flags])

    return run


@pytest.mark.long
def test_the_demo_learns_a_users_text(tmp_path):
    job = (DEMO / "job.toml").read_text().replace("\nsteps = 400", "\nsteps = 80")
    (tmp_path / "job.toml").write_text(job.replace("train.py", str(DEMO / "train.py")))
    (tmp_path / "my text.txt").write_text("the tug takes the line and the barge follows. " * 50)
    command = [Path(sys.executable).with_name("tugline"), "run", tmp_path / "job.toml"]
    command += ["--arg", "text=my text.txt", "--report", tmp_path / "report.json"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=150, check=True)

    train = json.loads((tmp_path / "report.json").read_text())["train"]
    assert (train["steps"], train["unit"]) == (80, "tokens")
    assert train["loss"] < 0.3
    for shown in ("rank", "blocks.1", "step 80/80", "tokens/s", "the barge follows"):
        assert shown in done.stdout
    assert without_progress(done.stderr) == ""


@pytest.mark.parametrize(("steps", "shown"), [("", "step 3/3"), ("steps = 7", "step 7/7")])
def test_steps_are_one_pass_or_as_many_as_asked(run, steps, shown):
    result = run(JOB + steps, "--arg", "note=[red]a=b[/red]")
    assert result.exit_code == 0
    assert shown in result.output
    assert "note: [red]a=b[/red]" in result.output


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_job_file_as_windows_saves_it(run, encoding):
    result = run((JOB + '[args]\nnote = "é"').replace("\n", "\r\n").encode(encoding))
    assert result.exit_code == 0
    assert "note: é" in result.output


@pytest.mark.parametrize(
    ("job", "message"),
    [
        (JOB + "micro_batch = 2", "unknown key 'micro_batch'; did you mean 'micro_batches'?"),
        (JOB.replace("entry =", "Entry ="), "did you mean 'entry'?"),
        (JOB + 'steps = "many"', "steps = 'many'"),
        (JOB + "micro_batches = 0", "micro_batches must be"),
        (JOB + "steps 3", "line 4"),
        (JOB.encode() + b"# caf\xe9", "line 4 is not UTF-8"),
        (JOB.replace("pipeline", "pipe"), "kind = 'pipe'"),
        ('kind = "pipeline"', "'entry' is missing"),
        (JOB.replace("entry.py", "other.py"), "other.py, which does not exist"),
        (JOB.replace(":build", ":biuld"), "did you mean 'build'?"),
        (JOB.replace(":build", ":incomplete"), "did you mean 'optimizer'?"),
        (JOB + "[args]\nthreads = 1", "threads belongs above [args]"),
        (JOB + "steps = 5\n[args]\nonce = true", "ended after 3"),
    ],
)
def test_a_bad_job_file_exits_with_2_and_says_why(run, job, message):
    result = run(job)
    assert result.exit_code == 2
    assert "job.toml: " in result.output
    assert message in result.output


def test_a_missing_job_file_and_bad_flags_exit_with_2(run, tmp_path):
    assert CliRunner().invoke(app, ["run", str(tmp_path / "none.toml")]).exit_code == 2
    assert run(JOB, "--arg", "note").exit_code == 2
    assert run(JOB, "--report", str(tmp_path / "none" / "report.json")).exit_code == 2


def test_a_failed_job_exits_with_1(run):
    result = run(JOB + "[args]\nlabel = 5")
    assert result.exit_code == 1
    assert "Target 5 is out of bounds" in result.output


DIVERGING = """
import torch

def build(good=4):
    model = torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.BatchNorm1d(4))
    batches = [torch.arange(12.0).view(4, 3)] * good + [torch.full((4, 3), torch.inf)] * 20
    return {
        "model": model,
        "loss_fn": lambda model, x: model(x).square().mean(),
        "optimizer": torch.optim.SGD(model.parameters(), lr=0.1),
        "batches": batches,
    }
"""


def test_a_job_that_diverges_exits_with_1_and_leaves_its_files(run, tmp_path):
    def files():
        found = [*(tmp_path / "saved").rglob("*"), *(tmp_path / "trained").rglob("*")]
        return {path: path.read_bytes() for path in found if path.is_file()}

    (tmp_path / "diverging.py").write_text(DIVERGING)
    job = 'kind = "pipeline"\nentry = "diverging.py:build"\noutput = "trained"\nstages = 2\n'
    saving = '[checkpoint]\ndir = "saved"\nevery = 2\n'
    assert run(job + "steps = 4\n" + saving).exit_code == 0
    before = files()
    with pytest.warns(UserWarning, match="was skipped"):
        result = run(job + saving)
    assert result.exit_code == 1
    assert "10 steps in a row were not finite" in result.output
    assert "module '0'" in result.output
    assert files() == before != {}


def test_the_plan_quotes_the_line_that_prevents_a_cut(run, tmp_path):
    (tmp_path / "diverging.py").write_text(DIVERGING)
    (tmp_path / "job.toml").write_text('kind = "pipeline"\nentry = "diverging.py:build"\n')
    result = CliRunner().invoke(app, ["plan", str(tmp_path / "job.toml")])
    assert result.exit_code == 0
    for shown in ("is not cut", "diverging.py:9", "model(x).square()", "one, with all threads"):
        assert shown in result.output
