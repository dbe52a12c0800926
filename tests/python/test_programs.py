"""Captured programs, whole and cut, against plain PyTorch."""

import itertools
import random
import threading
from pathlib import Path

import pytest
import torch
from torch import nn

import models
import tugline
from models import MLP, RESNET, TIED, Case, RandomGraph, regression
from reference import assert_same_bits, sgd
from tugline import ConfigError, Program


def captured(case, make_optimizer=sgd, rows=12):
    model = case.model()
    optimizer = make_optimizer and make_optimizer(model.parameters())
    return tugline.capture(model, case.loss_fn, case.batches(1, rows)[0], optimizer)


def trained_plainly(case, batches, make_optimizer=sgd):
    model = case.model()
    optimizer = make_optimizer(model.parameters())
    for batch in batches:
        optimizer.zero_grad()
        case.loss_fn(model, batch).backward()
        optimizer.step()
    return model.state_dict()


def run_in_parts(program, cuts, batches, hand_over=lambda tensor: tensor):
    parts, inputs, outputs = tugline.split_program(program, cuts)
    scope = program.new_scope()
    for batch in batches:
        values = dict(zip(program.feeds, batch, strict=True))
        for part, takes, gives in zip(parts, inputs, outputs, strict=True):
            feed = {name: hand_over(values[name]) for name in takes if name in values}
            before = {name: tensor.clone() for name, tensor in feed.items()}
            values.update(zip(gives, part.run(scope, feed, gives), strict=True))
            assert_same_bits(feed, before)
    return scope


def assert_holds(scope, expected):
    assert_same_bits({key: scope[key] for key in expected}, expected)


@pytest.mark.long
def test_resnet18_cut_inside_its_backward_pass():
    case = Case(
        models.resnet18,
        lambda rows: (torch.randn(rows, 3, 224, 224), torch.randint(1000, (rows,))),
        models.class_loss,
    )

    def plain_sgd(parameters):
        return torch.optim.SGD(parameters, lr=1e-3)

    assert sum(p.numel() for p in case.model().parameters()) == 11_689_512
    program, batches = captured(case, plain_sgd, rows=2), case.batches(5, rows=2)
    count = len(program.ops)
    cuts = [count // 3, 3 * count // 4]
    assert program.ops[cuts[1]].role == "backward"
    expected = trained_plainly(case, batches, plain_sgd)
    assert_holds(run_in_parts(program, cuts, batches), expected)
    assert_holds(run_in_parts(program, [0], batches), expected)


def dense_copy(tensor):
    return tensor.clone(memory_format=torch.contiguous_format)


@pytest.mark.parametrize("seed", range(24))
def test_random_models_at_random_cuts(seed):
    chance = random.Random(seed)
    case = regression(lambda: RandomGraph(seed))
    program, batches = captured(case), case.batches(2)
    # Before each write to a view, too.
    in_place = [
        i for i, op in enumerate(program.ops) if op.type.startswith(("aten::mul_", "aten::add_"))
    ]
    cuts = {*chance.sample(range(1, len(program.ops)), 6), *chance.sample(in_place, 2)}
    hand_over = dense_copy if seed % 2 else lambda tensor: tensor
    assert_holds(
        run_in_parts(program, sorted(cuts), batches, hand_over), trained_plainly(case, batches)
    )


def writes_through_views(self, x):
    hidden = self.a(x)
    left, flipped = hidden[:, :8], hidden.t()
    left.mul_(2)
    flipped[4:12].relu_()
    self.seen[:4].add_(hidden.detach().sum())
    return self.b(hidden + self.seen) + self.c(flipped.t()) + left.sum()


@pytest.mark.parametrize(
    "case",
    [
        regression(lambda: models.Wired(writes_through_views, seen=torch.zeros(16))),
        RESNET,
        TIED,
    ],
)
def test_a_part_for_every_op(case):
    def adam(parameters):
        return torch.optim.AdamW(parameters, lr=1e-4)

    program, batches = captured(case, adam), case.batches(2)
    scope = run_in_parts(program, range(len(program.ops)), batches, dense_copy)
    assert_holds(scope, trained_plainly(case, batches, adam))


@pytest.mark.parametrize(
    "mode", [torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu")]
)
def test_the_callers_modes_change_nothing(mode):
    def recurrent(self, x):
        return self.c(self.lstm(self.a(x)[:, None])[0][:, 0])

    case = regression(lambda: models.Wired(recurrent, lstm=nn.LSTM(16, 16)))
    program, batches = captured(case), case.batches(2)
    with mode():
        scope = run_in_parts(program, [30], batches)
    assert_holds(scope, trained_plainly(case, batches))


def test_dropout_draws_the_same_whole_and_in_parts():
    case = Case(lambda: models.Transformer(dropout=0.3), models.sentences, models.class_loss)
    program, batch = captured(case), case.batches(1)[0]
    whole = run_in_parts(program, [0], [batch] * 2)
    assert_holds(run_in_parts(program, [70, 150], [batch] * 2), dict(whole))

    ones = Program.from_function(lambda: {"mask": nn.functional.dropout(torch.ones(64))})
    scope = tugline.Scope()
    assert not torch.equal(*(ones.run(scope, fetch=["mask"])[0] for _ in range(2)))


def test_without_an_optimizer_the_gradients_stay_in_the_scope():
    program, model = captured(MLP, None), MLP.model()
    scope = program.new_scope()
    for batch in MLP.batches(2):
        (loss,) = program.run(scope, dict(zip(program.feeds, batch, strict=True)), ["loss"])
        model.zero_grad()
        expected = MLP.loss_fn(model, batch)
        expected.backward()
        assert loss == expected
    assert_holds(scope, {f"{name}@GRAD": p.grad for name, p in model.named_parameters()})
    assert_holds(scope, model.state_dict())
    assert {op.role for op in program.ops} == {"lr", "forward", "backward"}


def test_it_goes_on_from_the_optimizers_state_and_takes_new_hyperparameters():
    model, (first, *rest) = MLP.model(), MLP.batches(3)
    optimizer = torch.optim.Adam(model.parameters())

    def plain(batch):
        optimizer.zero_grad()
        MLP.loss_fn(model, batch).backward()
        optimizer.step()

    plain(first)
    program = tugline.capture(model, MLP.loss_fn, first, optimizer)
    scope = program.new_scope()
    for batch in rest:
        optimizer.param_groups[0]["lr"] *= 3
        scope.set_hyperparameters(optimizer)
        program.run(scope, dict(zip(program.feeds, batch, strict=True)))
        plain(batch)
    assert_holds(scope, model.state_dict())
    assert not torch.equal(program.new_scope()["0.weight"], scope["0.weight"])


def test_a_scope_copies_and_looks_to_its_parent():
    root, value = captured(TIED).new_scope(), torch.ones(50, 32)
    root["head.weight"] = value
    value.zero_()
    assert root["embed.weight"].eq(1).all()
    child = root.new_scope()
    child["x"] = value
    assert "embed.weight" in child
    assert (list(child), "x" in root) == (["x"], False)
    with pytest.raises(KeyError, match=r"did you mean 'embed.weight'"):
        root["embed.wieght"]


def chain(length):
    def negate(x):
        for _ in range(length - 1):
            x = -x
        return {"y": x}

    return Program.from_function(negate, {"x": torch.ones(2)})


@pytest.mark.parametrize(
    ("indices", "sizes"), [([3, -2], [3, 5, 2]), ([0], [10]), ([10], [10]), ([0, 4, 10], [4, 6])]
)
def test_the_sizes_of_the_parts(indices, sizes):
    assert [len(part.ops) for part in tugline.split_program(chain(10), indices)[0]] == sizes


@pytest.mark.parametrize("indices", [[], [3, 3], [5, 2], [11], [-11], [8, -2], [1.5], 3])
def test_bad_cuts(indices):
    with pytest.raises(ConfigError, match=r"op.ind"):
        tugline.split_program(chain(10), indices)


def test_inputs_and_outputs_follow_from_the_ops():
    program = captured(RESNET)
    parts, inputs, outputs = tugline.split_program(program, [40, 90, 150])
    writes, expected = [], [[] for _ in parts]
    for part, listed in zip(parts, inputs, strict=True):
        reads, written = {}, {}
        for op in part.ops:
            reads.update(dict.fromkeys(name for name in op.inputs if name not in written))
            written.update(dict.fromkeys(op.outputs))
        assert listed == list(reads)
        for name in reads:
            writers = [i for i, earlier in enumerate(writes) if name in earlier]
            if writers and name not in expected[writers[-1]]:
                expected[writers[-1]].append(name)
        writes.append(list(written))
    assert outputs == [*expected[:-1], writes[-1]]
    assert "0.weight" in inputs[0]
    given = {*program.feeds, *program.new_scope(), *itertools.chain(*outputs[:-1])}
    assert given.issuperset(itertools.chain(*inputs))


def test_ops_and_the_listing():
    program = captured(regression(lambda: nn.Sequential(nn.Linear(16, 16))))
    assert program.feeds == ["batch[0]", "batch[1]"]
    roles = [role for role, _ in itertools.groupby(op.role for op in program.ops)]
    assert roles == ["lr", "forward", "backward", "optimize"]
    assert [int(role) for role in roles] == [16, 0, 1, 2]
    (product,) = (op for op in program.ops if op.type == "aten::addmm")
    assert (product.inputs[:2], product.module) == (["0.bias", "batch[0]"], "0")
    text = str(program)
    assert "input batch[0]: float32[12, 16]" in text
    assert f"{product.outputs[0]}: float32[12, 16] = aten::addmm(0.bias, batch[0], " in text
    assert "# 0 models.py:" in text


@pytest.mark.parametrize(
    ("feed", "fetch", "message"),
    [
        ({}, [], "reads 'x', and feed lacks it"),
        ({"z": torch.ones(2)}, [], "cannot feed 'z'"),
        (
            {"x": torch.ones(3)},
            [],
            r"'x' is float32\[3\], and the program was made for float32\[2\]",
        ),
        ({"x": torch.ones(2).double()}, [], "'x' is float64"),
        ({"x": [1.0, 1.0]}, [], "not a list under 'x'"),
        ({"x": torch.ones(2)}, ["z"], "cannot fetch 'z'"),
        ({"x": torch.ones(2)}, "y", "fetch must be a list"),
    ],
)
def test_bad_runs(feed, fetch, message):
    with pytest.raises(ConfigError, match=message):
        chain(3).run(tugline.Scope(), feed, fetch)


def test_a_kernel_error_leaves_the_state_as_it_was():
    program, (images, labels) = captured(RESNET), RESNET.batches(1)[0]
    scope = program.new_scope()
    with pytest.raises(tugline.OpError, match=r"nll_loss_forward .*models\.py"):
        program.run(scope, dict(zip(program.feeds, (images, labels + 99), strict=True)))
    assert_holds(scope, RESNET.model().state_dict())


def test_a_function_with_state_and_outputs_that_swap():
    layer = nn.Linear(2, 2)
    example = {"a": torch.ones(2), "b": torch.ones(2)}
    program = Program.from_function(lambda a, b: {"a": b, "b": layer(a)}, example, prefix="f.")
    scope, a, b = program.new_scope(), torch.randn(2), torch.randn(2)
    assert set(scope) == {"f.layer.weight", "f.layer.bias"}
    swapped = program.run(scope, {"a": a, "b": b}, ["a", "b"])
    assert_same_bits(dict(enumerate(swapped)), {0: b, 1: layer(a)})
    with pytest.raises(tugline.CaptureError, match="must return a dict"):
        Program.from_function(lambda a, b: a + b, example)
    with pytest.raises(ConfigError, match=r"the output 'a' is float32..., and the input"):
        Program.from_function(lambda a, b: {"a": a[:1]}, example)


def test_threads_run_programs_side_by_side():
    program, batches = captured(RESNET), RESNET.batches(3)
    scopes = []
    threads = [
        threading.Thread(target=lambda: scopes.append(run_in_parts(program, [99], batches)))
        for _ in range(2)
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert_holds(scopes[0], dict(scopes[1]))


def test_a_saved_program_trains_the_same(tmp_path):
    program, batches = captured(TIED), TIED.batches(2)
    program.save(tmp_path / "tied.program")
    loaded = Program.load(str(tmp_path / "tied.program"))
    assert str(loaded) == str(program)
    assert_holds(run_in_parts(loaded, [100], batches), trained_plainly(TIED, batches))
    assert [path.name for path in tmp_path.iterdir()] == ["tied.program"]


def test_a_file_of_format_version_1():
    # One SGD step at a rate of 0.5 on (w * x).sum(), from w = [1, 2].
    program = Program.load(Path(__file__).parent / "data" / "version_1.program")
    scope = program.new_scope()
    assert program.run(scope, {"batch": torch.tensor([4.0, 8.0])}, ["loss"]) == [20]
    assert scope["w"].tolist() == [-1, -2]


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: b"", "not a program file"),
        (lambda data: data[:20], "cut short or damaged"),
        (lambda data: data[:-1], "cut short or damaged"),
        (lambda data: data[:99] + bytes([data[99] ^ 1]) + data[100:], "cut short or damaged"),
        (lambda data: data[:16] + b"\2" + data[17:], "format version 2.*upgrade"),
    ],
)
def test_damaged_files(tmp_path, damage, message):
    path = tmp_path / "mlp.program"
    captured(MLP).save(path)
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(ConfigError, match=f"cannot load .*mlp.program: .*{message}"):
        Program.load(path)


def test_paths_that_do_not_work(tmp_path):
    with pytest.raises(ConfigError, match=r"cannot load .*No such file"):
        Program.load(tmp_path / "missing")
    with pytest.raises(ConfigError, match=r"cannot save .*No such file"):
        chain(2).save(tmp_path / "missing" / "chain.program")
