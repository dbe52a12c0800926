"""FleetExecutor with one caller: within its process, and with ranks that it starts."""

import os
import random
import runpy
import signal
import threading
from pathlib import Path

import pytest
import torch

import tugline
from graphs import accumulate_plainly, chain, connect, counting, one_f_one_b, stage_by_layer, task
from models import RESNET, TIED, RandomGraph, regression
from reference import assert_same_bits, sgd
from tugline import ConfigError, FleetExecutor, Program, Scope, TaskNode

ZERO = torch.tensor(0)
RANKS = pytest.mark.parametrize("ranks", [1, 2, 3])


@pytest.fixture
def executor():
    with FleetExecutor(threads=1) as made:
        yield made


def start(executor, nodes, micro_steps, scope=None, **keywords):
    scope = Scope() if scope is None else scope
    executor.init("graph", None, scope, "cpu", micro_steps, nodes, **keywords)
    return scope


def numbers(name, values):
    return [{name: torch.tensor(value)} for value in values]


def items(results):
    return [[None if value is None else value.item() for value in values] for values in results]


@RANKS
def test_one_token_becomes_three_and_three_become_one(executor, ranks):
    nodes = [task(i, counting(name), i % ranks, "Amplifier") for i, name in enumerate("abcdef")]
    nodes[1].set_reply_up_per_steps(3)
    nodes[4].set_send_down_per_steps(3)
    scope = start(executor, chain(*nodes, buffer_size=1), 1)
    for runs in (1, 2):
        executor.run("graph")
        assert [scope[f"{name}.count"] / runs for name in "abcdef"] == [1, 3, 3, 3, 3, 1]


def test_amplifiers_run_once_and_one_credit_makes_two_tasks_alternate(executor):
    history = torch.zeros((), dtype=torch.int64)

    def writing(digit):
        def write():
            history.mul_(10).add_(digit)
            return {}

        return write

    kinds = ["Amplifier", "Compute", "Compute", "Amplifier"]
    lr, forward, backward, update = nodes = [
        task(i, writing(i + 1), 0, kind, 6) for i, kind in enumerate(kinds)
    ]
    lr.set_run_pre_steps(6)
    update.set_run_pre_steps(6)
    update.set_run_at_offset(5)
    connect(lr, forward)
    connect(forward, backward, 1)
    connect(backward, update)
    scope = start(executor, nodes, 6)
    executor.run("graph")
    assert str(scope["history"].item()) == "1" + "23" * 6 + "4"


def counting_loop(rank_of, limit=lambda x: 10):
    def begin(x):
        return {"count": x * 0, "limit": x * 0 + limit(x), "more": x * 0 < limit(x)}

    def step(x, count, limit):
        return {"x": x + 1, "count": count + 1, "more": count + 1 < limit}

    first = task(0, begin, rank_of(0), "Start", 4, x=ZERO)
    cond = task(1, None, rank_of(1), "Cond")
    body = task(2, step, rank_of(2), x=ZERO, count=ZERO, limit=ZERO)
    tail = task(3, None, rank_of(3))
    last = task(4, lambda x: {"twice": 2 * x}, rank_of(4), x=ZERO)
    cond.set_cond_var_name("more")
    chain(first, cond, body, tail)
    connect(tail, cond, depend="LOOP")
    connect(cond, last, depend="STOP_LOOP")
    return [first, cond, body, tail, last]


@pytest.mark.parametrize("ranks", ["00000", "00110", "01201", "10012", "00101"])
def test_a_loop(executor, ranks):
    start(executor, counting_loop(lambda i: int(ranks[i])), 4)
    for _ in range(2):
        results = executor.run("graph", numbers("x", range(4)), ["x", "twice"])
        assert items(results) == [[10, 20], [11, 22], [12, 24], [13, 26]]


@RANKS
def test_each_micro_step_loops_as_often_as_its_data_says(executor, ranks):
    start(executor, counting_loop(lambda i: i % ranks, limit=lambda x: x), 4)
    assert items(executor.run("graph", numbers("x", [7, 0, 3, 50]), ["x"])) == [
        [14],
        [0],
        [6],
        [100],
    ]


@RANKS
def test_a_loop_within_a_loop(executor, ranks):
    def place(i):
        return i % ranks

    begin = task(0, lambda n: {"i": n * 0, "sum": n * 0, "outer": n > 0}, place(0), n=ZERO)
    outer, inner = task(1, None, place(1), "Cond"), task(3, None, place(3), "Cond")
    enter = task(2, lambda i: {"j": i * 0, "inner": i > 0}, place(2), i=ZERO)
    add = task(
        4,
        lambda sum, i, j: {"sum": sum + j, "j": j + 1, "inner": j + 1 < i},
        place(4),
        sum=ZERO,
        i=ZERO,
        j=ZERO,
    )
    advance = task(5, lambda i, n: {"i": i + 1, "outer": i + 1 < n}, place(5), i=ZERO, n=ZERO)
    outer.set_cond_var_name("outer")
    inner.set_cond_var_name("inner")
    chain(begin, outer, enter, inner, add)
    connect(add, inner, depend="LOOP")
    connect(inner, advance, depend="STOP_LOOP")
    connect(advance, outer, depend="LOOP")
    start(executor, [begin, outer, enter, inner, add, advance], 3)
    expected = [[sum(j for i in range(n) for j in range(i))] for n in (5, 0, 8)]
    assert items(executor.run("graph", numbers("n", [5, 0, 8]), ["sum"])) == expected


@pytest.mark.first(5)
@pytest.mark.parametrize("seed", range(10))
def test_random_graphs_compute_what_python_does(executor, seed):
    chance = random.Random(seed)
    ranks, steps = chance.randint(1, 3), chance.randint(1, 6)
    nodes, recipes, ancestors = [], [], []
    for i in range(9):
        upstream = chance.sample(range(i), min(i, chance.randint(0, 2)))
        ancestors.append({*upstream, *(a for j in upstream for a in ancestors[j])})
        # Any earlier task's value, not only a neighbour's.
        reads = ["x", *(f"v{j}" for j in sorted(ancestors[i]) if chance.random() < 0.6)]
        recipes.append(reads)
        nodes.append(
            task(
                i,
                lambda i=i, **read: {f"v{i}": sum(read.values()) * 2 + i},
                i if i < ranks else chance.randrange(ranks),
                times=steps,
                **dict.fromkeys(reads, ZERO),
            )
        )
        for j in upstream:
            connect(nodes[j], nodes[i], chance.choice([1, 2, -1]))
    chance.shuffle(nodes)
    start(executor, nodes, steps)
    expected = []
    for x in range(steps):
        values = {"x": x}
        for i, reads in enumerate(recipes):
            values[f"v{i}"] = sum(values[name] for name in reads) * 2 + i
        expected.append([values[f"v{i}"] for i in (8, 7, 2)])
    assert items(executor.run("graph", numbers("x", range(steps)), ["v8", "v7", "v2"])) == expected


def test_1f1b_wired_by_hand_trains_like_plain_pytorch(executor):
    model = RESNET.model()
    optimizer = sgd(model.parameters())
    pieces = RESNET.batches(12, rows=3)
    program = tugline.capture(model, RESNET.loss_fn, pieces[0], optimizer)
    nodes = one_f_one_b(program, stage_by_layer(5), 4)
    scope = program.new_scope()
    executor.init("train", program, scope, "cpu", 4, nodes, {i: i // 4 for i in range(8)})
    for step in range(3):
        batch = pieces[4 * step : 4 * step + 4]
        losses = executor.run(
            "train", [dict(zip(program.feeds, piece, strict=True)) for piece in batch], ["loss"]
        )
        assert [loss.item() for (loss,) in losses] == accumulate_plainly(
            model, RESNET.loss_fn, optimizer, batch
        )
        # Changes to the scope reach the rank that has the tensor.
        with torch.no_grad():
            for weights in (scope["6.conv2.weight"], model[6].conv2.weight):
                weights.mul_(0.5)
    assert_same_bits({key: scope[key] for key in model.state_dict()}, model.state_dict())
    assert executor.nodes[0].pid == os.getpid() != executor.nodes[1].pid


@pytest.mark.first(4)
@pytest.mark.parametrize("seed", range(8))
def test_the_parts_of_a_split_program_on_any_ranks(executor, seed):
    chance = random.Random(seed)
    case = [RESNET, TIED][seed] if seed < 2 else regression(lambda: RandomGraph(seed))
    model, batches = case.model(), case.batches(3)
    optimizer = torch.optim.Adam(model.parameters())
    program = tugline.capture(model, case.loss_fn, batches[0], optimizer)
    parts = tugline.split_program(program, sorted(chance.sample(range(1, len(program.ops)), 9)))[0]
    scope = start(
        executor,
        chain(*(task(i, part, i % 3) for i, part in enumerate(parts))),
        1,
        program.new_scope(),
    )
    for batch in batches:
        executor.run("graph", [dict(zip(program.feeds, batch, strict=True))])
        accumulate_plainly(model, case.loss_fn, optimizer, [batch])
    assert_same_bits({key: scope[key] for key in model.state_dict()}, model.state_dict())


@RANKS
def test_micro_scopes_and_root_variables(executor, ranks):
    nodes = chain(
        task(0, lambda x, base: {"y": x + base}, 0, x=ZERO, base=ZERO),
        task(1, lambda y, total: {"total": total + y}, 1 % ranks, y=ZERO, total=ZERO),
        task(2, lambda y: {"z": -y}, 2 % ranks, y=ZERO),
    )
    root = Scope()
    root["base"], root["total"] = torch.tensor(100), torch.tensor(0)
    micro_scopes = [root.new_scope() for _ in range(3)]
    for x, scope in enumerate(micro_scopes):
        scope["x"] = torch.tensor(x)
    start(
        executor, nodes, 3, root, inference_root_scope_vars=["total"], micro_scope_list=micro_scopes
    )
    assert executor.run("graph") == []
    assert [(scope["y"], scope["z"]) for scope in micro_scopes] == [
        (100, -100),
        (101, -101),
        (102, -102),
    ]
    assert (root["total"], "y" in root) == (303, False)


def test_a_skipped_micro_step_has_no_value(executor):
    sometimes = task(0, lambda x: {"y": x + 1}, 0, "Amplifier", x=ZERO)
    sometimes.set_run_pre_steps(2)
    start(executor, [sometimes], 4)
    assert items(executor.run("graph", numbers("x", range(4)), ["y"])) == [[1], [None], [3], [None]]
    start(executor, chain(sometimes, task(1, lambda y: {"z": -y}, y=ZERO)), 4)
    with pytest.raises(tugline.OpError, match="reads 'y', which has no value in this micro-batch"):
        executor.run("graph", numbers("x", range(4)))


def test_a_feed_that_is_written_in_place_stays_the_users(executor):
    start(executor, [task(0, lambda x: {"y": x.add_(1) * 2}, x=ZERO)], 2)
    shared = {"x": torch.tensor(5)}
    assert items(executor.run("graph", [shared, shared], ["y"])) == [[12], [12]]
    assert shared["x"] == 5


def test_sources_and_sinks_of_the_users_own(executor):
    nodes = chain(task(0, kind="Source"), task(1, counting("a"), 1), task(2, kind="Sink"))
    scope = start(executor, nodes, 5)
    executor.run("graph")
    assert scope["a.count"] == 5


def test_two_carriers_keep_their_own_scopes(executor):
    scopes = {"one": Scope(), "two": Scope()}
    for steps, (name, scope) in enumerate(scopes.items(), 1):
        executor.init(name, None, scope, "cpu", steps, chain(task(0), task(1, counting("a"), 1)))
    for name in ["one", "two", "two", "one", "two"]:
        executor.run(name)
    assert [scope["a.count"] for scope in scopes.values()] == [2, 6]


def looking_up(rank):
    table = torch.arange(4)
    return task(1, lambda x: {"y": table.index_select(0, x[None])}, rank, x=ZERO)


@pytest.mark.parametrize("rank", [0, 1])
def test_a_kernel_error_undoes_the_run(executor, rank):
    scope = start(
        executor, chain(task(0, counting("a")), task(2, counting("b"), rank), looking_up(rank)), 3
    )
    with pytest.raises(
        tugline.OpError, match=f"rank {rank}: aten::index_select .*test_task_graphs.py"
    ):
        executor.run("graph", numbers("x", [0, 1, 9]))
    assert items(executor.run("graph", numbers("x", [3, 2, 1]), ["y"])) == [[3], [2], [1]]
    assert (scope["a.count"], scope["b.count"]) == (3, 3)


@pytest.mark.parametrize("ranks", [1, 2])
def test_another_thread_interrupts_an_endless_loop(executor, ranks):
    start(executor, counting_loop(lambda i: i % ranks, limit=lambda x: x), 4)
    timer = threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT))
    timer.start()
    with pytest.raises(KeyboardInterrupt):
        executor.run("graph", numbers("x", [2**62] * 4))
    assert items(executor.run("graph", numbers("x", [1] * 4), ["x"])) == [[2]] * 4


def test_a_killed_rank(executor):
    start(executor, chain(task(0), task(1, rank=1)), 2)
    os.kill(executor.nodes[1].pid, signal.SIGKILL)
    with pytest.raises(tugline.NodeError, match=r"rank 1 .*SIGKILL"):
        executor.run("graph")


def one_sided():
    nodes = [task(0), task(1)]
    nodes[0].add_downstream_task(1)
    return nodes


def unequal():
    nodes = one_sided()
    nodes[1].add_upstream_task(0, 3)
    return nodes


def stalling():
    first, gather, spread, last = (
        task(0),
        task(1, kind="Amplifier"),
        task(2, kind="Start", times=4),
        task(3),
    )
    connect(first, spread)
    connect(spread, gather, 4)
    connect(gather, last)
    connect(first, last, 1)
    return [first, gather, spread, last]


def racing():
    nodes = [task(i, lambda: {"y": torch.ones(())}) for i in range(2)]
    nodes.append(task(2, lambda y: {"z": -y}, y=torch.ones(())))
    connect(nodes[0], nodes[2])
    connect(nodes[1], nodes[2])
    return nodes


def with_late_offset():
    node = task(0, kind="Amplifier")
    node.set_run_at_offset(1)
    return [node]


def two_models():
    layers = [torch.nn.Linear(1, 1) for _ in range(2)]
    return [task(i, lambda x, f=f: {"y": f(x)}, x=torch.ones(1)) for i, f in enumerate(layers)]


@pytest.mark.parametrize(
    ("nodes", "message"),
    [
        (list, "task_nodes is empty"),
        (one_sided, r"one-sided edge: task 0 has task 1 as its downstream.*add_upstream_task\(0\)"),
        (unequal, "buffer of 2 at one end and 3 at the other"),
        (lambda: one_sided()[:1], "unknown task 1"),
        (lambda: [task(7), task(7)], "duplicate id 7"),
        (lambda: [task(0), task(1, rank=5)], "task 1 is on the unknown rank 5"),
        (lambda: [task(0, kind="Teleport")], "unknown type 'Teleport'"),
        (lambda: [TaskNode(None, 0, 1, 1)], "has no type"),
        (stalling, "waits for a credit from task 3.* buffer from task 0 to task 3 from 1 to 4"),
        (lambda: [task(0, times=5)], "max_run_times 5"),
        (with_late_offset, "run_at_offset 1, which must be below"),
        (racing, "task 2 reads 'y', which task 0 and task 1 write in no fixed order"),
        (two_models, "different values for .*prefix"),
        (lambda: [task(0, counting("a"), kind="Sink")], "runs no ops"),
        (
            lambda: chain(task(0, counting("a")), task(1, counting("a"), 1)),
            "put all its ops on one rank",
        ),
        (
            lambda: chain(
                task(0, lambda: {"y": torch.ones(2)}), task(1, lambda y: {"z": -y}, y=ZERO)
            ),
            r"'y' is float32\[2\] in one program and int64\[\]",
        ),
    ],
)
def test_graphs_that_are_refused(executor, nodes, message):
    with pytest.raises(ConfigError, match=message):
        start(executor, nodes(), 4)
    assert executor.nodes == []


def test_calls_that_are_refused(executor):
    node = task(0, lambda x: {"y": -x}, x=ZERO)
    with pytest.raises(ConfigError, match="no carrier 'graph'"):
        executor.run("graph")
    with pytest.raises(ConfigError, match=r"scope must be a tugline.Scope"):
        executor.init("graph", None, None, "cpu", 1, [node])
    with pytest.raises(ConfigError, match="task_id_to_rank gives it rank 1"):
        start(executor, [node], 1, task_id_to_rank={0: 1})
    start(executor, [node], 2)
    for feed, fetch, message in [
        (None, [], "task 0 reads 'x', which no task before it makes"),
        (numbers("x", [1]), [], "1 entries for 2 micro-steps"),
        (numbers("w", [1, 2]), [], "cannot feed 'w'"),
        (numbers("x", [1.0, 2.0]), [], "'x' is float32"),
        (numbers("x", [1, 2]), ["w"], "cannot fetch 'w'"),
    ]:
        with pytest.raises(ConfigError, match=message):
            executor.run("graph", feed, fetch)
    executor.close()
    with pytest.raises(ConfigError, match="closed"):
        executor.run("graph")


def test_the_methods_of_a_task_node(executor):
    first, second = (
        TaskNode(None, 0, 2, 2),
        TaskNode(program=None, rank=0, max_run_times=2, max_slot_nums=2),
    )
    assert second.task_id() == first.task_id() + 1
    by_ops = TaskNode(257, [], 0, 99, 2, 2)
    assert (by_ops.task_id(), by_ops.role()) == (99, 257)
    assert (by_ops.add_upstream_task(1, 5), by_ops.add_upstream_task(1, 6)) == (True, False)
    with pytest.raises(ConfigError, match="run_per_steps of task 99 must be at least 1"):
        by_ops.set_run_pre_steps(0)

    first.set_type("Compute")
    first.set_program(counting("dropped"))
    first.set_program(counting("kept"))
    first.init(False)
    with pytest.raises(ConfigError, match="already fixed"):
        first.set_program(Program.from_function(dict))
    scope = start(executor, [first], 2)
    executor.run("graph")
    assert dict(scope) == {"kept.count": 2}


def test_the_example_learns(capsys):
    runpy.run_path(Path(__file__).parents[2] / "examples" / "task_nodes" / "one_f_one_b.py")
    assert capsys.readouterr().out == "loss 0.0\n"
