"""Input past a limit of docs/limits.md is refused at once, and input at the limit is not."""

import gzip
import os
import resource
import shutil
import time
from contextlib import contextmanager
from pathlib import Path

import psutil
import pytest
import torch
from torch import nn
from typer.testing import CliRunner

import tugline
from layers import ON_A_NODE, around, capture_error
from models import MLP
from reference import pipeline, sgd
from resident import peak_mebibytes, reset_own_peak
from served import serve
from tugline import CheckpointError, ConfigError
from tugline._cli.commands import app
from tugline._jobs.files.jobs import read_job

DATA = Path(__file__).with_name("data")
HUGE = 16 << 30
JOB = 'kind = "pipeline"\nentry = "job.py:build"\n'
CTR = 'kind = "ctr"\n[data]\ntrain = "clicks.csv"\nlabel = "y"\n'
GRAPH = 'kind = "graph"\nmicro_batches = 1\n[[task]]\n'


@contextmanager
def capped():
    """1 GiB more of memory, and 5 seconds of CPU time."""
    before = resource.getrlimit(resource.RLIMIT_AS)
    # This only stops a runaway. Arrow reserves over 1 GiB, and aborts if a thread then has no room.
    room = psutil.Process().memory_info().vms + (4 << 30)
    resource.setrlimit(resource.RLIMIT_AS, (room, before[1]))
    reset_own_peak()
    peak, began = peak_mebibytes(), time.process_time()
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_AS, before)
    assert peak_mebibytes() - peak < 1024
    assert time.process_time() - began < 5


@contextmanager
def refused(message, kind=ConfigError):
    with capped(), pytest.raises(kind, match=message):
        yield


def huge_file(path, head=b""):
    """It takes no room on the disk."""
    path.write_bytes(head)
    os.truncate(path, HUGE)
    return path


@pytest.fixture
def check(tmp_path):
    def refusal_of(text):
        (tmp_path / "job.toml").write_text(text)
        with capped():
            result = CliRunner().invoke(app, ["check", str(tmp_path / "job.toml")])
        assert result.exit_code == 2, result.exception
        assert f"tugline: {tmp_path / 'job.toml'}: " in result.output
        assert len(result.output) < 1000
        return result.output

    return refusal_of


def open_mlp(model=None, loss_fn=MLP.loss_fn, **keywords):
    model = model or MLP.model()
    return pipeline(model, loss_fn, sgd(model.parameters()), **{"stages": 1} | keywords)


PAST_A_LIMIT = {
    "size": (JOB + "#" * 2**20, "at most 1 MiB"),
    "arrays": (JOB + "seed = " + "[" * 500_000, "limit of 64"),
    "just too many arrays": (JOB + "seed = " + "[" * 65 + "]" * 65, "limit of 64"),
    "inline tables": (JOB + "args = " + "{a=" * 300_000, "limit of 64"),
    "dotted key": (JOB + "a." * 500_000 + "a = 1", "limit of 64"),
    "quoted heading": (JOB + "[" + '"=".' * 200_000 + "a]", "limit of 64"),
    "open quotes": (JOB + 'seed = "' + '\\"' * 500_000, "not valid TOML"),
    "digits": (JOB + "seed = " + "9" * 900_000, "limit of 1000 digits"),
    "hex digits": (JOB + "steps = 0x" + "f" * 900_000, "limit of 1000 digits"),
    "slots": (CTR + f"sparse = {list(range(100_000))}", "limit of 16,384"),
    "ranks": ("ranks = 65\n" + GRAPH, "ranks = 65: .*64"),
}


@pytest.mark.parametrize("name", PAST_A_LIMIT)
def test_a_job_file_past_a_limit(tmp_path, name):
    text, message = PAST_A_LIMIT[name]
    (tmp_path / "job.toml").write_text(text)
    with refused(message):
        read_job(tmp_path / "job.toml")


def test_a_job_file_at_the_limits_and_with_dots_that_nest_nothing(tmp_path):
    dots = "." * 100
    lines = [f"# it's {dots}", f'a = "\\"{dots}"', f"b = '''it's\n{dots}'''", f"c = {[0.5] * 100}"]
    lines += [f'd = """"{dots}""""', "e = " + "[" * 63 + "]" * 63]
    (tmp_path / "job.toml").write_text((JOB + "[args]\n" + "\n".join(lines)).ljust(2**20))
    args = read_job(tmp_path / "job.toml").args
    assert [args[key] for key in "abcd"] == [f'"{dots}', f"it's\n{dots}", [0.5] * 100, f'"{dots}"']


@pytest.mark.parametrize(
    ("text", "wrong", "right"),
    [
        ('knid = "pipeline"', "knid", "kind"),
        ('kind = "pipline"', "pipline", "pipeline"),
        (JOB + "microbatches = 2", "microbatches", "micro_batches"),
        (JOB + "[checkpoints]", "checkpoints", "checkpoint"),
        (JOB + '[checkpoint]\nDir = "saves"', "Dir", "dir"),
        (JOB + '[checkpoint]\ndir = "saves"\nevrey = 5', "evrey", "every"),
        (JOB + "[cluster]\njoin-timeout = 5", "join-timeout", "join_timeout"),
        (GRAPH + "priorty = 1", "priorty", "priority"),
        (GRAPH + "[[edge]]\nform = 1\nto = 2", "form", "from"),
        (GRAPH + "[pipeline]\nnumeric = 1", "numeric", "numerics"),
        (CTR + "spares = []", "spares", "sparse"),
        (CTR + "[table]\noptimiser = 1", "optimiser", "optimizer"),
        (CTR + "[model]\nhiden = 1", "hiden", "hidden"),
        (CTR + "[train]\nepoch = 1", "epoch", "epochs"),
        (CTR + "[dump]\nfodler = 1", "fodler", "folder"),
    ],
    ids=lambda text: text if text.isidentifier() else "",
)
def test_a_misspelt_key_gives_the_file_the_key_and_the_right_one(check, text, wrong, right):
    message = check(text)
    assert repr(wrong) in message
    assert f"did you mean {right!r}?" in message


def test_a_value_of_the_wrong_type_gives_the_table_and_the_key(check):
    assert "[checkpoint]: every = '5'" in check(JOB + '[checkpoint]\ndir = "a"\nevery = "5"')
    assert "checkpoint = 'saves': it must be a table" in check(JOB + 'checkpoint = "saves"')
    assert "steps = [0, 0, " in check(JOB + f"steps = {[0] * 100_000}")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
def test_a_job_file_as_editors_save_it(tmp_path, encoding, line_end):
    text = JOB + '\n[checkpoint] \t\n\tdir = "städte"  # é\nevery = 5'
    (tmp_path / "job.toml").write_text(text, encoding, newline=line_end)
    saves = read_job(tmp_path / "job.toml").checkpoint
    assert (saves.dir, saves.every) == ("städte", 5)


def test_a_character_that_only_looks_right_is_named(check):
    assert "line 3, column 8); it has a no-break space" in check(JOB + "steps =\u00a05")
    assert "left double quotation mark" in check(JOB + "output = \u201cout\u201d")


def test_a_line_of_data_without_end(tmp_path, check):
    # 2 GiB, in 2 MB.
    rest = gzip.compress(b"x" * (16 << 20)) * 128
    (tmp_path / "clicks.csv").write_bytes(gzip.compress(b"y,user\n1,a\n0,b\n1,") + rest)
    assert "line 4: the line is over 16 MiB long" in check(CTR)


def test_too_many_slots_in_a_header(tmp_path, check):
    header = ",".join(["y", *(f"s{i}" for i in range(16_385))])
    (tmp_path / "clicks.csv").write_text(header + "\n" + ",".join("1" * 16_386) + "\n")
    assert "16,385 slots, and the limit is 16,384" in check(CTR)


def test_a_program_file(tmp_path):
    with refused("it is not a program file"):
        tugline.Program.load(huge_file(tmp_path / "other"))
    prelude = (DATA / "version_1.program").read_bytes()[:24] + (HUGE // 2).to_bytes(8, "little")
    with refused("over the limit of 256 MiB"):
        tugline.Program.load(huge_file(tmp_path / "program", prelude))


@pytest.mark.parametrize(
    ("pattern", "limit"), [("program.pb", "1024 MiB"), ("*.safetensors", "100 MB")]
)
def test_the_files_of_an_export(tmp_path, pattern, limit):
    folder = Path(shutil.copytree(DATA / "export_v1", tmp_path / "model"))
    huge_file(next(folder.glob(pattern)), (HUGE // 2).to_bytes(8, "little"))
    with refused(f"over the limit of {limit}"), serve(folder):
        pass


@pytest.mark.parametrize("name", ["model.safetensors", "model.safetensors.index.json"])
def test_the_header_and_the_index_of_weights(tmp_path, name):
    huge_file(tmp_path / name, (HUGE // 2).to_bytes(8, "little"))
    with refused(f"{name} is over the limit of 100 MB"):
        open_mlp(MLP.model().to("meta"), weights=tmp_path)


def test_a_checkpoints_manifest(tmp_path):
    with open_mlp() as pipe:
        pipe.step(MLP.batches(1)[0])
        pipe.save(tmp_path)
        manifest = tmp_path / "tugline-manifest.json"
        for spoil in (huge_file, lambda path: path.write_text("[" * 1_000_000)):
            spoil(manifest)
            with refused(manifest.name, CheckpointError):
                pipe.load(tmp_path)


def test_the_depth_of_a_batch():
    def loss_fn(model, batch):
        while isinstance(batch, list):
            (batch,) = batch
        return model(batch).sum()

    batch, circle = torch.ones(4, 16), []
    circle.append(circle)
    for _ in range(64):
        batch = [batch]
    with open_mlp(loss_fn=loss_fn) as pipe:
        for wrong in ([batch], circle):
            with refused("limit of 64, or holds itself"):
                pipe.step(wrong)
        pipe.step(batch)


def test_the_depth_of_blocks():
    def nested(depth, x):
        if depth == 0:
            return x.sin()
        return torch.cond(x.sum() < 1e9, lambda x: nested(depth - 1, x), torch.cos, (x,))

    with capped():
        assert "limit of 32" in str(capture_error(lambda _, x: nested(10_000, x)))
    losses = []
    for wiring in (lambda _, x: nested(32, x.detach()) + x, lambda _, x: x.detach().sin() + x):
        with open_mlp(around(wiring).model(), stages=2, micro_batches=1, **ON_A_NODE) as pipe:
            losses.append(pipe.step(MLP.batches(1)[0]))
    assert losses[0] == losses[1]


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"stages": 65}, "from 1 to 64"),
        ({"stages": 64, "replicas": 5}, "the 256 ranks"),
        ({"split": ["0"] * 1_000_000}, "the limit is 1,024"),
        ({"threads": 1025}, "from 1 to 1024"),
    ],
)
def test_the_size_of_a_job(keywords, message):
    with refused(message):
        open_mlp(nn.Sequential(nn.Linear(1, 1)), **keywords)
