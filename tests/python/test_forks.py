"""What a forked child can do with its parent's jobs, and what it must not do to them."""

import multiprocessing
import os
import shutil
import signal
import socket
import sys
import threading
import traceback
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from torch.utils.data import DataLoader

import tugline
from graphs import task
from models import MLP
from nodes import ending, free_port
from reference import Twins
from served import serve
from tugline import ConfigError
from tugline._capture import patches

DATA = Path(__file__).parent / "data"
ROWS = {"ad": ["ad1", "ad2"], "tags": ["0|3", ""], "price": [40, 55.5], "age": [None, 31]}
PROBABILITIES = [0.574029, 0.112284]

# It opens one of everything, and each child leaves in another way.
EXITS = """
import gc, json, os, signal, sys, warnings
from contextlib import ExitStack
from pathlib import Path
import torch, tugline
from graphs import task
from models import MLP
from reference import Twins
from served import ask, serve

warnings.simplefilter("error")
torch.set_num_threads(1)
data, folder = map(Path, sys.argv[1:])
case = json.loads((data / "export_v1" / "expected.json").read_text())

def use_all():
    twins.step(MLP.batches(1)[0])
    assert table.pull([7]).shape == (1, 2)
    assert executor.run("c", [{"x": torch.ones(1)}], ["y"])[0][0] == 2
    assert ask(served, input=torch.tensor(case["input"]))

stack = ExitStack()
twins = Twins(MLP, recovery=tugline.Recovery(folder / "saves", every=1000))
stack.enter_context(twins.pipe)
stack.enter_context(twins.pipe.trace(folder / "trace.json"))
table = stack.enter_context(tugline.SparseTable(2, shards=1, processes=True))
served = stack.enter_context(serve(data / "export_v1"))
executor = stack.enter_context(tugline.FleetExecutor())
doubling = task(0, lambda x: {"y": 2 * x}, rank=1, x=torch.ones(1))
executor.init("c", None, tugline.Scope(), "cpu", 1, [doubling])
predictor = stack.enter_context(tugline.Predictor(data / "ctr_model_v1"))

for way, status in [("raise", 1), ("with", 0), ("collect", 0)]:
    use_all()
    before = {path: path.stat().st_size for path in folder.rglob("*")}
    if (child := os.fork()) == 0:
        signal.alarm(30)
        if way == "raise":
            raise KeyError("on purpose")
        if way == "with":
            stack.close()
        if way == "collect":
            del stack, twins, table, served, executor, predictor
            gc.collect()
            # A capture has not cost it autograd.
            if not torch.cuda.device_count():
                torch.ones((), requires_grad=True).backward()
        os._exit(0)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == status, way
    assert {path: path.stat().st_size for path in folder.rglob("*")} == before, way
use_all()
stack.close()
assert json.loads((folder / "trace.json").read_text())["traceEvents"]
print("closed after", twins.pipe.steps_done, "steps")

# The parent dies, and its child stays.
cluster = tugline.Cluster(os.environ["ADDRESS"], tls=True)
table = tugline.SparseTable(2, shards=1, cluster=cluster)
if (child := os.fork()) == 0:
    signal.alarm(60)
    signal.pause()
print("child", child, flush=True)
os.kill(os.getpid(), signal.SIGKILL)
"""


def in_child(work):
    """Fails if `work` raises or hangs there."""
    if (child := os.fork()) == 0:
        try:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(30)
            work()
            os._exit(0)
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(1)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 0


@contextmanager
def held_by_another_thread(*locks):
    is_held, is_over = threading.Event(), threading.Event()

    def hold():
        with ExitStack() as stack:
            for lock in locks:
                stack.enter_context(lock)
            is_held.set()
            is_over.wait(60)

    with ThreadPoolExecutor(1) as thread:
        thread.submit(hold)
        assert is_held.wait(30)
        try:
            yield
        finally:
            is_over.set()


def test_a_child_neither_harms_its_parents_jobs_nor_hides_its_death(processes, tmp_path):
    address, folder = f"127.0.0.1:{free_port()}", tmp_path / "job"
    folder.mkdir()
    node = processes.node(address, host="other")
    command = [sys.executable, "-c", EXITS, DATA, folder]
    parent = processes.start(*command, cwd=DATA.parent, ADDRESS=address)
    output = ""
    while (line := parent.stdout.readline()) and not line.startswith("child "):
        output += line
    assert line, output
    child = psutil.Process(int(line.split()[1]))
    try:
        assert "closed after 4 steps" in output
        assert output.count("Traceback") == 1, output
        # Silence would take 30 s to notice.
        assert ending(node, 15)[0] == 1
        assert child.status() != psutil.STATUS_ZOMBIE
    finally:
        child.kill()


def test_a_child_holds_no_socket_of_a_job(processes):
    port = free_port()
    processes.node(f"127.0.0.1:{port}", host="other")

    def sockets():
        return {each.fd for each in psutil.Process().net_connections("all")}

    def holds_none():
        assert sockets() <= before

    before = sockets()
    with tugline.SparseTable(2, shards=1, cluster=tugline.Cluster(f"127.0.0.1:{port}")):
        assert sockets() > before
        in_child(holds_none)
        child = multiprocessing.get_context("fork").Process(target=signal.pause)
        child.start()
        processes.callback(child.join)
        processes.callback(child.kill)
    socket.create_server(("127.0.0.1", port)).close()


def test_calls_that_need_the_parents_nodes_raise_though_their_locks_were_held(tmp_path):
    batch = MLP.batches(1)[0]
    with (
        Twins(MLP) as twins,
        tugline.SparseTable(2) as table,
        tugline.FleetExecutor() as executor,
        serve(DATA / "export_v1") as served,
    ):
        pipe = twins.pipe
        twins.step(batch)
        node = task(0, lambda x: {"y": 2 * x}, x=torch.ones(1))
        executor.init("c", None, tugline.Scope(), "cpu", 1, [node])

        def refused():
            for call in (
                lambda: pipe.step(batch),
                lambda: pipe.evaluate(batch),
                pipe.state_dict,
                lambda: pipe.save(tmp_path),
                lambda: pipe.trace(tmp_path / "trace").__enter__(),
            ):
                with pytest.raises(ConfigError, match="pipeline cannot be used in a forked"):
                    call()
            for call in (
                lambda: table.pull([1]),
                lambda: table.save(tmp_path),
                lambda: tugline.SparseEmbedding(table)(torch.tensor([[1]])),
                lambda: executor.run("c", [{"x": torch.ones(1)}]),
                lambda: executor.trace(tmp_path / "trace").__enter__(),
                lambda: served.run([]),
                lambda: served.generate([1]),
                served.init,
            ):
                with pytest.raises(ConfigError, match="forked process"):
                    call()
            for handle in handles:
                handle.close()
            # It can capture, and start nodes.
            with Twins(MLP) as own:
                expected = MLP.loss_fn(own.plain_model, batch).item()
                assert own.pipe.evaluate(batch) == pytest.approx(expected)

        handles = pipe, table, executor, served
        turns = [handle._job_lock for handle in handles]
        with held_by_another_thread(*turns, patches.undone_afterwards()):
            in_child(refused)
        assert not list(tmp_path.iterdir())
        twins.step(batch)


def test_a_child_reads_current_weights_or_none():
    model = MLP.model()
    optimizer = torch.optim.Adam(model.parameters())
    *_, last = model.parameters()
    with tugline.Pipeline(model, MLP.loss_fn, optimizer, stages=2) as pipe:
        pipe.step(MLP.batches(1)[0])

        def stale():
            pipe.close()
            for look in (last.sum, lambda: optimizer.state[last]):
                with pytest.raises(ConfigError, match="forked process cannot reach"):
                    look()

        def current():
            torch.testing.assert_close(model.state_dict(), expected, rtol=0, atol=0)

        in_child(stale)
        expected = {name: value.clone() for name, value in model.state_dict().items()}
        in_child(current)


def test_a_child_can_neither_read_nor_cancel_its_parents_sequence(tmp_path):
    # Each token is followed by the next higher one.
    model = torch.nn.Embedding.from_pretrained(torch.eye(8).roll(1, 1))
    tugline.export(model, {"input": torch.ones(2, 3, dtype=torch.int64)}, tmp_path)
    with serve(tmp_path) as served:
        sequences = [served.generate([0], 200)]

        def leave_it():
            with pytest.raises(ConfigError, match="forked process"):
                next(sequences[0])
            sequences.pop().close()

        in_child(leave_it)
        assert list(sequences[0]) == [count % 8 for count in range(1, 201)]


def test_a_model_that_was_not_opened_before_the_fork_serves_in_the_child():
    served = serve(DATA / "export_v1")

    def open_it():
        with served:
            assert served.nodes[0].pid == os.getpid()

    in_child(open_it)


def test_a_predictor_works_in_children_while_threads_of_the_parent_use_it(tmp_path):
    # Enough rows that the caller's own kernels run on several threads.
    copies = 40_000
    many = {name: values * copies for name, values in ROWS.items()}
    torch.set_num_threads(2)
    folder = shutil.copytree(DATA / "ctr_model_v1", tmp_path / "model")
    is_over = threading.Event()

    def check(rows=ROWS, times=1):
        np.testing.assert_allclose(predictor.predict(rows), PROBABILITIES * times, rtol=1e-5)

    def keep_predicting():
        while not is_over.is_set():
            check()

    def as_a_worker():
        in_child(check)
        check(many, copies)
        assert torch.ones(1 << 20).sum() == 1 << 20
        in_child(check)
        predictor.close()
        with pytest.raises(ConfigError, match="closed"):
            check()

    with tugline.Predictor(folder) as predictor, ThreadPoolExecutor(2) as threads:
        shutil.rmtree(folder)
        check(many, copies)
        assert torch.ones(1 << 20).sum() == 1 << 20
        busy = [threads.submit(keep_predicting) for _ in range(2)]
        try:
            in_child(as_a_worker)
            for _ in range(5):
                in_child(check)
        finally:
            is_over.set()
        for each in busy:
            each.result()
        forking = {"num_workers": 1, "multiprocessing_context": "fork", "timeout": 30}
        [scored] = DataLoader([ROWS], None, collate_fn=predictor.predict, **forking)
        np.testing.assert_allclose(scored, PROBABILITIES, rtol=1e-5)

    def stays_closed():
        with pytest.raises(ConfigError, match="closed"):
            check()

    in_child(stays_closed)
