"""A slow capture says what it does. The clock here moves only when the model moves it."""

import io
import os
import pty
import sys
import termios
import threading
from types import SimpleNamespace

import pytest
import torch
from rich.console import Console
from torch import nn

import tugline
from tugline._capture import progress
from tugline._capture.recorder import Recorder
from tugline._jobs.progress import Progress
from whole_batch import plain_sgd


@pytest.fixture
def clock(monkeypatch):
    """Each layer of `layers` takes `per_layer` seconds."""
    clock = SimpleNamespace(now=0.0, per_layer=1.0)
    monkeypatch.delenv("TUGLINE_LOG", raising=False)
    monkeypatch.setattr(progress, "QUIET_SECONDS", 2.0)
    monkeypatch.setattr(progress, "time", SimpleNamespace(monotonic=lambda: clock.now))
    enter = Recorder.enter_module

    def enter_slowly(recorder, path):
        clock.now += clock.per_layer if path else 0
        enter(recorder, path)

    monkeypatch.setattr(Recorder, "enter_module", enter_slowly)
    return clock


@pytest.fixture
def terminal(monkeypatch):
    """Returns a function that makes standard error a terminal, and one that reads that."""
    reader, writer = pty.openpty()
    termios.tcsetwinsize(writer, (24, 60))
    os.set_blocking(reader, False)
    with os.fdopen(reader, "rb", buffering=0) as screen, os.fdopen(writer, "w") as stream:

        def attach():
            monkeypatch.setenv("TERM", "xterm")
            monkeypatch.setattr(sys, "stderr", stream)
            monkeypatch.setattr(sys, "__stderr__", stream)

        yield attach, lambda: screen.read().decode()
        monkeypatch.undo()


def layers():
    return nn.Sequential(*(nn.Linear(4, 4) for _ in range(5)))


def mean(model, batch):
    return model(batch).mean()


def pipeline(model=None, loss_fn=mean, stages=1):
    model = model or layers()
    return tugline.Pipeline(model, loss_fn, plain_sgd(model), stages=stages, micro_batches=2)


def test_a_log_gets_a_few_lines(clock, capsys):
    with pipeline(stages=2) as pipe:
        for _ in range(2):
            pipe.step(torch.ones(4, 4))
    assert capsys.readouterr() == (
        "",
        "tugline: capturing the first step (2 s): forward pass of the batch, in 1\n"
        "tugline: capturing the first step (4 s): forward pass of the batch, in 3\n"
        "tugline: capturing the first step (8 s): forward pass of a micro-batch, in 2\n"
        "tugline: captured the first step in 10.0 s\n",
    )


def test_the_backward_pass_and_planning_are_named(clock, capsys, monkeypatch):
    monkeypatch.setattr(progress, "QUIET_SECONDS", 0.0)
    clock.per_layer = 0
    with pipeline() as pipe:
        pipe.step(torch.ones(4, 4))
    lines = capsys.readouterr().err.splitlines()
    assert "tugline: capturing the first step (0 s): backward pass of a micro-batch, in 3" in lines
    assert lines[-2].endswith(": planning")


def test_each_capture_gives_its_reason(clock, capsys):
    model = nn.Sequential(*layers(), nn.LeakyReLU())
    with pipeline(model, lambda m, b: mean(m, b[0] if isinstance(b, list) else b)) as pipe:
        pipe.step(torch.ones(4, 4))
        pipe.step(torch.ones(6, 4))
        pipe.step([torch.ones(6, 4)])
        model[5].negative_slope = 0.5
        pipe.step([torch.ones(6, 4)])
        pipe.evaluate(torch.ones(4, 4))
    lines = [x for x in capsys.readouterr().err.splitlines() if x.startswith("tugline: captured ")]
    assert [line.removeprefix("tugline: captured ").rpartition(" in ")[0] for line in lines] == [
        "the first step",
        "the step for a new shape",
        "the step for a new kind of batch",
        "the step for a change to 5.negative_slope",
        "the first evaluation",
    ]


def test_a_program_reports_too(clock, capsys):
    tugline.capture(layers(), mean, torch.ones(4, 4))
    assert capsys.readouterr().err.endswith("tugline: captured a program in 5.0 s\n")


@pytest.mark.parametrize(("per_layer", "level"), [(0.19, "debug"), (1.0, "off"), (1.0, "OFF")])
def test_a_quick_or_silenced_capture_says_nothing(per_layer, level, clock, capsys, monkeypatch):
    clock.per_layer = per_layer
    with pipeline() as pipe:
        monkeypatch.setenv("TUGLINE_LOG", level)
        pipe.step(torch.ones(4, 4))
    assert capsys.readouterr() == ("", "")


def test_a_terminal_gets_one_line_that_fits(clock, terminal):
    attach, read = terminal
    attach()
    with pipeline() as pipe:
        pipe.step(torch.ones(4, 4))
    first, *redrawn, last = read().split("\r\x1b[K")
    assert (first, last) == ("", "tugline: captured the first step in 10.0 s\r\n")
    assert len(redrawn) == 9
    assert all(len(line) == 59 and "\n" not in line for line in redrawn)
    assert redrawn[0].startswith("tugline: capturing the first step")
    assert redrawn[-1].endswith("micro-batch, in 4")


def test_lines_go_above_the_bar_of_a_job(clock, terminal):
    terminal[0]()
    screen = io.StringIO()
    with pipeline() as pipe, Progress(Console(file=screen, force_terminal=True), 3, "rows"):
        pipe.step(torch.ones(4, 4))
    assert "\x1b[2Ktugline: captured the first step in 10.0 s\n" in screen.getvalue()
    assert "\r\x1b[K" not in screen.getvalue()


def test_a_failure_ends_the_report_and_no_thread_hides_a_draw(clock, capsys):
    threads = threading.active_count()

    def loss_fn(model, batch):
        loss = mean(model, batch)
        raise tugline.CaptureError(
            f"{threading.active_count() - threads} more threads, {loss.dim()}"
        )

    with pipeline(loss_fn=loss_fn) as pipe, pytest.raises(tugline.CaptureError, match="0 more"):
        pipe.step(torch.ones(4, 4))
    assert capsys.readouterr().err.endswith("stopped capturing the first step after 5.0 s\n")


def test_a_forked_child_says_nothing(clock, capfd):
    with progress.reporting("a step"):
        clock.now += 3
        if (child := os.fork()) == 0:
            progress.advance(False, "child")
            os._exit(0)
        assert os.waitpid(child, 0)[1] == 0
    assert capfd.readouterr().err == "tugline: captured a step in 3.0 s\n"


@pytest.mark.parametrize("is_missing", [False, True])
def test_a_closed_stream_does_not_fail_the_step(is_missing, clock, monkeypatch):
    (closed := io.StringIO()).close()
    with pipeline() as pipe, monkeypatch.context() as patch:
        patch.setattr(sys, "stderr", None if is_missing else closed)
        pipe.step(torch.ones(4, 4))
        assert pipe.steps_done == 1
