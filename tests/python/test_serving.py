import json
import os
import re
import shutil
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import tugline
from nodes import TUGLINE, ending, free_port, stop
from served import ask, assert_close, serve
from tugline import ConfigError, DistModelTensor, NodeError, OpError

WORDS, WIDTH = 20, 256
# Of rows, so that a call takes some tenths of a second.
SLOW = 3000


class Deep(nn.Module):
    def __init__(self):
        super().__init__()
        self.words = nn.Embedding(WORDS, WIDTH)
        self.first, self.second = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)

    def forward(self, ids, scale):
        x = skip = self.words(ids)
        for _ in range(20):
            x = self.second(self.first(x).relu()).tanh()
        return {"total": (x + skip).sum(1) * scale, "early": skip[:, :2]}


@pytest.fixture(scope="module")
def deep(tmp_path_factory):
    torch.manual_seed(0)
    model, folder = Deep().requires_grad_(False), tmp_path_factory.mktemp("deep")
    tugline.export(model, request(4), folder)
    return model, folder


def request(rows):
    return {"ids": torch.randint(WORDS, (rows,)), "scale": torch.rand(rows)}


def check(served, model, rows=3):
    inputs = request(rows)
    assert_close(ask(served, **inputs), model(**inputs))


@pytest.mark.parametrize(("pp", "mp"), [(1, 1), (3, 1), (2, 2)])
def test_each_of_many_threads_gets_its_own_answer_though_others_fail(deep, pp, mp):
    model, folder = deep

    def call(index):
        if index % 5:
            return check(served, model, 1 + index % 7)
        with pytest.raises(OpError, match=r"rank \d: .* in module 'words'"):
            ask(served, ids=torch.tensor([WORDS]), scale=torch.ones(1))

    with serve(folder, pp, mp, max_in_flight=3, max_queue=2) as served:
        assert [node.rank for node in served.nodes] == list(range(pp * mp))
        with ThreadPoolExecutor(8) as threads:
            list(threads.map(call, range(60)))


def test_a_wrong_input_says_what_was_expected_and_the_next_call_works(deep):
    model, folder = deep
    ids, scale = np.zeros(2, np.int64), DistModelTensor(np.ones(2, np.float32), "scale")
    short = DistModelTensor(ids, "ids")
    short.data.reset(ids[:1])
    problems = {
        r"no input 'id'; the model takes 'ids' \(int64 \[batch\]\), 'scale'": (ids, "id"),
        r"'scale' is given twice": (ids, "scale"),
        r"must be int64 \[batch\], and is int32 \[2\]": (ids.astype(np.int32), "ids"),
        r"must be int64 \[batch\], and is int64 \[1, 2\]": (ids[None], "ids"),
        r"'batch' is 1 in 'ids' and 2 in 'scale'": (ids[:1], "ids"),
        r"LoD of 'ids' .* go from 0 to 2": (ids, "ids", [[0, 3]]),
    }
    calls = {cause: [DistModelTensor(*given), scale] for cause, given in problems.items()}
    calls |= {"must have 16 bytes, and it has 8": [short, scale], "'ids' is missing": [scale]}
    with serve(folder, 2) as served:
        for cause, inputs in calls.items():
            with pytest.raises(ConfigError, match=cause):
                served.run(inputs)
            check(served, model)


def test_a_call_has_its_time_and_the_queue_is_bounded(deep):
    model, folder = deep
    with serve(folder, 2, max_in_flight=1, max_queue=0) as served:
        with pytest.raises(TimeoutError, match=r"has had its 0.01 s, and is cancelled$"):
            ask(served, timeout=0.01, **request(4 * SLOW))
        # That one holds the only place until its lap is over.
        with pytest.raises(tugline.Error, match="the queue was full"):
            ask(served, timeout=0.01, **request(1))
        check(served, model)


def test_a_call_overtakes_none_but_begins_before_the_last_has_ended(deep):
    """With the last stage stopped, rank 0 still works on a second call."""
    _, folder = deep
    with serve(folder, 2) as served, ThreadPoolExecutor(2) as threads:
        stop(served.nodes[1].pid)
        try:
            used = []
            calls = []
            for _ in range(2):
                before = time.process_time()
                calls.append(threads.submit(ask, served, **request(SLOW)))
                deadline = time.monotonic() + 30
                while time.process_time() - before < 0.05 and time.monotonic() < deadline:
                    time.sleep(0.2)
                time.sleep(0.5)
                used.append(time.process_time() - before)
            assert not any(call.done() for call in calls)
        finally:
            os.kill(served.nodes[1].pid, signal.SIGCONT)
        assert min(used) > max(used) / 4
        assert [len(call.result()["total"]) for call in calls] == [SLOW, SLOW]


@pytest.mark.parametrize(("pp", "mp"), [(2, 1), (1, 2)])
@pytest.mark.parametrize(
    ("how", "cause"), [(signal.SIGKILL, "killed by SIGKILL"), (signal.SIGSTOP, "silent")]
)
def test_every_waiting_caller_hears_of_a_lost_rank(deep, pp, mp, how, cause):
    served = serve(deep[1], pp, mp, timeout=2, max_in_flight=2, max_queue=1)
    with served, ThreadPoolExecutor(6) as threads:
        stop(served.nodes[1].pid)
        calls = [threads.submit(ask, served, **request(3)) for _ in range(6)]
        time.sleep(0.2)
        os.kill(served.nodes[1].pid, how)
        for call in [*as_completed(calls), threads.submit(ask, served, **request(1))]:
            with pytest.raises(NodeError, match=cause) as caught:
                call.result()
            assert caught.value.rank == 1


def test_closing_answers_the_runs_in_flight_and_refuses_the_rest(deep):
    served = serve(deep[1], 2, max_in_flight=1)
    with pytest.raises(ConfigError, match="call init first"):
        ask(served, **request(1))
    with served, ThreadPoolExecutor(2) as threads:
        last = served.nodes[1].pid
        stop(last)
        first = threads.submit(ask, served, **request(2))
        time.sleep(0.5)
        second = threads.submit(ask, served, **request(2))
        threading.Timer(0.5, os.kill, (last, signal.SIGCONT)).start()
        served.close()
        assert len(first.result()["total"]) == 2
        with pytest.raises(ConfigError, match="is closed"):
            second.result()


class Bags(nn.Module):
    def __init__(self, has_end):
        super().__init__()
        self.bag = nn.EmbeddingBag(WORDS, 4, include_last_offset=has_end)

    def forward(self, ids, offsets):
        return {"pooled": self.bag(ids, offsets), "each": ids * 2}


@pytest.mark.parametrize("has_end", [True, False])
def test_a_lod_reaches_the_model_as_offsets_and_comes_back_with_its_rows(tmp_path, has_end):
    model, ids = Bags(has_end).requires_grad_(False), torch.arange(7)
    example, offsets = (
        torch.tensor([0, 2, 5])[: 2 + has_end],
        torch.tensor([0, 3, 3, 7])[: 3 + has_end],
    )
    tugline.export(model, {"ids": torch.arange(5), "offsets": example}, tmp_path)
    with serve(tmp_path) as served:
        pooled, each = served.run([DistModelTensor(ids, "ids", [[0, 3, 3, 7]])])
        assert_close(pooled.as_tensor(), model(ids, offsets)["pooled"])
        assert (pooled.lod, each.lod) == ([], [[0, 3, 3, 7]])
        with pytest.raises(ConfigError, match="has 2 levels, and 1 are expected"):
            served.run([DistModelTensor(ids, "ids", [[0, 1], [0, 7]])])
        with pytest.raises(ConfigError, match="'offsets' is missing, and no LoD stands for it"):
            served.run([DistModelTensor(ids, "ids")])


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_narrow_types_go_in_and_come_out_as_they_are(tmp_path, dtype):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 4)).to(dtype)
    x, shift = torch.randn(5, 8, dtype=dtype), torch.tensor([[1], [2], [3], [4], [5]]).char()

    def fn(model, x, shift):
        return model(x) + shift, shift.mul_(2)

    tugline.export(model, {"x": x[:2], "shift": shift[:2].clone()}, tmp_path, fn=fn)
    with serve(tmp_path, 2, 2) as served:
        borrowed = DistModelTensor(shift, "shift", copy=False)
        sums, doubled = served.run([borrowed, DistModelTensor(x, "x")])
    torch.testing.assert_close(sums.as_tensor(), model(x).detach() + shift, rtol=0.02, atol=0.02)
    assert doubled.as_ndarray().dtype == np.int8
    assert torch.equal(doubled.as_tensor(), shift * 2)


def test_a_program_and_scope_in_memory_take_the_place_of_a_folder(capfd):
    torch.manual_seed(0)
    model, x = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 8)), torch.randn(3, 8)
    function = tugline.Program.from_function(lambda x: {"y": model(x)}, {"x": x})
    step = tugline.capture(model, lambda model, x: model(x).sum(), x, None)
    for program, expected in [(function, model(x)), (step, model(x).sum())]:
        fields = {"program_desc": program, "scope": program.new_scope(), "enable_timer": True}
        with serve("ignored", 2, 2, **fields) as served:
            (y,) = served.run([DistModelTensor(x, program.feeds[0])])
        assert_close(y.as_tensor(), expected.detach())
        assert re.search(r"feed .* ms, run .* ms, fetch .* ms, total .* ms", capfd.readouterr().err)

    changing = tugline.capture(nn.BatchNorm1d(8), lambda model, x: model(x).sum(), x, None)
    with pytest.raises(ConfigError, match=r"changes '.*'.* eval mode"):
        serve("", program_desc=changing, scope=changing.new_scope()).init()
    with pytest.raises(ConfigError, match="the scope lacks"):
        serve("", program_desc=step, scope=tugline.Scope()).init()
    with pytest.raises(ConfigError, match="needs a scope"):
        serve("", program_desc=step).init()


PAIR = ["127.0.0.1:1", "127.0.0.1:2"]


@pytest.mark.parametrize(
    ("fields", "reason"),
    [
        ({"model_dir": ""}, "there is no model"),
        ({"model_dir": "nowhere"}, "No such file.*a folder from tugline.export"),
        ({"place": "TPU"}, "place must be 'CPU' or 'GPU'"),
        ({"device_id": 1}, "names a GPU"),
        ({"pp_degree": 0}, "pp_degree must be from 1"),
        ({"pp_degree": "2"}, "pp_degree must be a whole number"),
        ({"pp_degree": 200}, "too few ops"),
        ({"pp_degree": 2, "nranks": 1}, "nranks is 1, and must be .* 2"),
        ({"pp_degree": 2, "local_rank": 1}, "need trainer_endpoints"),
        ({"mp_ring_id": -2}, "mp_ring_id must be from -1"),
        ({"pp_degree": 2, "mp_degree": 2, "mp_ring_id": 1, "pp_downstream_ring_id": 1}, "for both"),
        ({"trainer_endpoints": PAIR}, "has 2 entries"),
        ({"trainer_endpoints": PAIR, "pp_degree": 2}, "which rank this is"),
        ({"trainer_endpoints": PAIR, "pp_degree": 2, "current_endpoint": "a:3"}, "not among"),
        ({"trainer_endpoints": PAIR[:1] * 2, "pp_degree": 2}, "twice"),
        ({"trainer_endpoints": PAIR[:1], "cluster": tugline.Cluster()}, "not both"),
    ],
)
def test_what_cannot_work_is_refused_at_init(deep, fields, reason):
    served = tugline.DistModel(tugline.DistModelConfig(**{"model_dir": deep[1]} | fields))
    with pytest.raises(ConfigError, match=reason):
        served.init()


def test_a_misspelt_field_is_refused():
    with pytest.raises(ConfigError, match="did you mean 'pp_degree'"):
        tugline.DistModelConfig().pp_degre = 2


@pytest.mark.parametrize("pattern", ["program.pb", "*.safetensors"])
def test_a_file_that_is_cut_short_is_named(deep, tmp_path, pattern):
    folder = shutil.copytree(deep[1], tmp_path / "copy")
    (file,) = folder.glob(pattern)
    file.write_bytes(file.read_bytes()[:-5])
    with pytest.raises(ConfigError, match=f"{file.name}: it is cut short"):
        serve(folder, 2).init()


@pytest.mark.parametrize("version", [1, 2, 3])
def test_each_format_is_served(version):
    folder = Path(__file__).parent / "data" / f"export_v{version}"
    case = json.loads((folder / "expected.json").read_text())
    with serve(folder) as served:
        output = ask(served, input=torch.tensor(case["input"]))["output"]
    assert_close(output, torch.tensor(case["output"]))


RANK = """
import sys, torch, tugline
rank, ring, folder, *endpoints = sys.argv[1:]
config = tugline.DistModelConfig(model_dir=folder, trainer_endpoints=endpoints, pp_degree=2)
config.current_endpoint, config.pp_upstream_ring_id = endpoints[int(rank)], int(ring)
with tugline.DistModel(config) as served:
    # The first call is rank 0's too, and the second its own.
    for word in (1, 5):
        ids, scale = torch.tensor([word]), torch.ones(1)
        inputs = [tugline.DistModelTensor(ids, "ids"), tugline.DistModelTensor(scale, "scale")]
        print(served.run(inputs)[0].as_ndarray().item())
    try:
        served.run(inputs[:1])
    except tugline.ConfigError as error:
        print(error)
"""


@pytest.mark.parametrize("ring", [7, 8])
def test_with_endpoints_every_rank_has_a_model_of_its_own(deep, processes, tmp_path, ring):
    model, folder = deep
    endpoints = [f"127.0.0.1:{free_port()}" for _ in range(2)]
    its_folder = shutil.copytree(folder, tmp_path / "copy")
    other = processes.start(sys.executable, "-c", RANK, 1, ring, its_folder, *endpoints)
    served = serve(folder, 2, trainer_endpoints=endpoints, local_rank=0, pp_downstream_ring_id=7)
    if ring != 7:
        with pytest.raises(ConfigError, match="rank 1 has the pp_upstream_ring_id 8") as caught:
            served.init()
        assert str(caught.value) in ending(other)[1]
        return
    expected = model(torch.tensor([1, 2, 5]), torch.ones(3))["total"]
    with served:
        own = [ask(served, ids=torch.tensor([n]), scale=torch.ones(1))["total"] for n in (1, 2)]
    status, output = ending(other)
    assert status == 0, output
    *totals, refusal = output.splitlines()
    assert_close(torch.cat(own), expected[:2])
    assert_close(torch.tensor([float(total) for total in totals]), expected[::2])
    assert "'scale' is missing" in refusal


def test_a_cluster_serves_over_tcp_and_its_nodes_end_in_order(deep, processes):
    model, folder = deep
    address = f"127.0.0.1:{free_port()}"
    nodes = [processes.node(address, host=f"host-{index}") for index in range(3)]
    with serve(folder, 2, 2, cluster=tugline.Cluster(address)) as served:
        check(served, model, 50)
    assert [ending(node) for node in nodes] == [(0, "")] * 3


def test_plan_shows_the_stages_and_what_is_sharded(deep):
    command = [TUGLINE, "plan", deep[1], "--pp", "2", "--mp", "2"]
    output = subprocess.check_output(command, text=True)
    assert re.search(r"2-3 +\w+ to \w+", output)
    assert re.search(r"first.weight +by columns", output)
    assert re.search(r"second.weight +by rows", output)
