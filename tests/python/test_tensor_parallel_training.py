"""A step whose weights are sharded over a tensor-parallel group is PyTorch's step."""

import collections
import hashlib
import itertools
import math
import os
import re
import signal
import threading
import time
from pathlib import Path

import peft
import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn

import library_models
import tugline
from library_models import BERT_LIKE, WORDS, own_loss
from models import RESNET, Case, RandomGraph, regression, regression_loss
from reference import assert_same_bits, sgd
from split_models import WIDTH, Block, SideBySide, pair, splittable, unsplittable

pytestmark = pytest.mark.timeout(180, method="thread")

# Large weights, so that a wrong head or row shows.
LARGE = {"initializer_range": 0.2}


def mixtral(**options):
    sizes = {"num_key_value_heads": 2, "num_local_experts": 3, **BERT_LIKE, "num_hidden_layers": 2}
    return transformers.MixtralForCausalLM(transformers.MixtralConfig(**sizes, **options))


def lora(**options):
    config = peft.LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False)
    return peft.get_peft_model(library_models.llama(**options), config)


def tokens(rows, length=10):
    ids = torch.randint(WORDS, (rows, length))
    mask = torch.arange(length) < torch.randint(2, length + 1, (rows, 1))
    labels = ids.masked_fill(~mask, -100)
    return {"input_ids": ids, "attention_mask": mask.long(), "labels": labels}


def language_model(build, **options):
    return Case(lambda: build(**options), tokens, own_loss)


CASES = {
    "gpt2": language_model(library_models.gpt2, **LARGE),
    "llama": language_model(library_models.llama, pad_token_id=WORDS - 3, **LARGE),
    "bert": language_model(library_models.bert, attn_implementation="eager", **LARGE),
    "mixtral": language_model(mixtral, **LARGE),
    "lora": language_model(lora, **LARGE),
    "resnet": RESNET,
    "t5": language_model(library_models.t5),
}


def assert_close(actual, expected):
    # The ranks sum their parts of a product in another order.
    torch.testing.assert_close(actual, expected, rtol=1e-3, atol=5e-5)


class Pair:
    """One model in a pipeline, and another in the user's own script."""

    def __init__(self, case, make_optimizer=sgd, **keywords):
        self.case, self.clip = case, keywords.get("clip_grad_norm")
        self.model, self.plain = case.model(), case.model()
        made = make_optimizer(self.plain.parameters())
        self.optimizers = made if isinstance(made, list) else [made]
        keywords = {"tensor_parallel": 2, "micro_batches": 2, "threads": 1} | keywords
        optimizer = make_optimizer(self.model.parameters())
        self.pipe = tugline.Pipeline(self.model, case.loss_fn, optimizer, **keywords)

    def step(self, batch):
        self.plain.zero_grad()
        loss = self.case.loss_fn(self.plain, batch)
        loss.backward()
        if self.clip:
            nn.utils.clip_grad_norm_(self.plain.parameters(), self.clip)
        for optimizer in self.optimizers:
            optimizer.step()
        assert_close(self.pipe.step(batch), loss.item())

    def whole_weights(self):
        weights = self.pipe._core.estimate(1)["whole_weights"]
        return {weight["name"]: weight["reason"] for weight in weights}

    def __enter__(self):
        return self

    def __exit__(self, kind, *_):
        self.pipe.close()
        if kind is None:
            assert_close(self.model.state_dict(), self.plain.state_dict())


def train_both(case, batches=None, **keywords):
    with Pair(case, **keywords) as both:
        for batch in batches or case.batches(2, rows=4):
            both.step(batch)


@pytest.fixture
def last_programs(monkeypatch, tmp_path):
    """Returns how often each role of the latest program calls each op, after all passes."""
    monkeypatch.setenv("TUGLINE_DUMP_PASSES", str(tmp_path))

    def count():
        dumps = sorted(tmp_path.glob(f"{os.getpid()}-*-bypass_identities.txt"))
        run = dumps[-1].name.split("-")[1]
        text = max(tmp_path.glob(f"{os.getpid()}-{run}-*")).read_text()
        calls = re.findall(r"(?m)^ *\d+ (\w+) .*?\w+::([\w.]+)\(", text)
        return collections.Counter(f"{role} {op}" for role, op in calls)

    return count


def collectives_in(calls):
    names = "all_reduce", "join_shards", "sharded_log_softmax", "sharded_nll_loss"
    return {call: count for call, count in calls.items() if call.endswith(names)}


@pytest.mark.first(2)
@pytest.mark.parametrize(
    ("name", "forward", "backward"),
    # Each block has two each way. Each large table adds one forward, and the head one backward.
    [("gpt2", 7, 7), ("llama", 7, 7), ("bert", 8, 7), ("mixtral", 5, 5)],
)
def test_a_block_costs_two_all_reduces_each_way_and_the_logits_are_never_gathered(
    name, forward, backward, last_programs
):
    with Pair(CASES[name]) as both:
        # The later lengths get a program with dynamic shapes.
        for length in (10, 7, 4) if name == "llama" else (10, 10):
            both.step(tokens(4, length))
        assert collectives_in(last_programs()) == {
            "forward all_reduce": forward,
            "forward sharded_nll_loss": 1,
            "backward all_reduce": backward,
        }


LAYOUTS = {
    "three ranks": {"tensor_parallel": 3, "numerics": "exact"},
    "stages": {"stages": 2, "clip_grad_norm": 0.5, "recompute": True},
    "replicas": {"stages": 1, "replicas": 2, "shard_weights": True, "clip_grad_norm": 0.5},
    "zero bubble": {"stages": 2, "schedule": "zero_bubble"},
    "four ranks": {"tensor_parallel": 4, "recompute": True},
    "interleaved": {"stages": 2, "schedule": "interleaved", "numerics": "exact"},
    "all axes": {"stages": 2, "replicas": 2, "clip_grad_norm": 0.5},
}
FIRST = [("gpt2", "stages"), ("lora", "replicas")]


@pytest.mark.first(1)
@pytest.mark.first(len(FIRST))
@pytest.mark.parametrize(
    ("name", "layout"),
    FIRST + [(n, each) for n in CASES for each in LAYOUTS if (n, each) not in FIRST],
)
def test_models_in_every_layout(name, layout):
    keywords = LAYOUTS[layout]
    if name == "resnet":
        # Batch norm sees each micro-batch by itself.
        keywords = keywords | {"micro_batches": "auto"}
    train_both(CASES[name], **keywords)


def test_batch_norm_keeps_the_statistics_of_its_own_channels():
    with Pair(RESNET, micro_batches=1) as both:
        for batch in RESNET.batches(2):
            both.step(batch)
        assert both.whole_weights() == {}


def blocks():
    every = splittable() | unsplittable()
    every["encoder"][0].dropout.p = every["encoder"][0].self_attn.dropout = 0.0
    every["encoder"][0].dropout1.p = every["encoder"][0].dropout2.p = 0.0
    return SideBySide({name: block for name, (block, _) in every.items()})


def sum_of_squares(model, x):
    return sum(output.square().mean() for output in model(x).values())


BLOCKS = Case(blocks, lambda rows: torch.randn(rows, 6, WIDTH), sum_of_squares)


def slow_sgd(parameters):
    return torch.optim.SGD(parameters, lr=0.01)


@pytest.mark.first(1)
@pytest.mark.parametrize("numerics", ["fast", "exact"])
@pytest.mark.parametrize("degree", [2, 3, 4])
def test_blocks_that_are_written_in_many_ways(degree, numerics):
    keywords = {"tensor_parallel": degree, "numerics": numerics, "micro_batches": 1}
    with Pair(BLOCKS, slow_sgd, **keywords) as both:
        for batch in BLOCKS.batches(2, rows=4):
            both.step(batch)
        whole = both.whole_weights()
    for name in ("mlp", "gated", "by_hand", "unbound", "merged", "groups", "in_place"):
        assert f"{name}.up.weight" not in whole
    assert "layer_norm in 'normed.norm'" in whole["normed.up.weight"]


@pytest.mark.first(1)
@pytest.mark.parametrize("seed", range(12))
def test_views_and_writes_in_place(seed):
    train_both(regression(lambda: RandomGraph(seed)))


def other_uses(m, x):
    """Each term needs all of a weight, or of a value, that the first program has sharded."""
    wide = m.up(x)
    wide[..., 3:9].mul_(2)
    with torch.no_grad():
        m.up.bias[5:14].add_(0.25)
    strided = m.down.weight.as_strided((WIDTH, 5), (22, 2), 1)
    return m.down(wide.softmax(-1) + m.up(x).flip(-1)) * m.up.weight.mean() + strided.sum(1)


def test_a_later_program_works_with_the_shards_that_the_first_has_settled():
    def loss_fn(model, batch):
        x, is_other = batch
        return (other_uses(model, x) if is_other else model(x)).square().mean()

    case = Case(lambda: pair(lambda m, x: x.tanh()), None, loss_fn)
    with Pair(case, micro_batches=1) as both:
        for is_other in (False, True, False, True):
            both.step((torch.randn(4, WIDTH), is_other))
        assert both.whole_weights() == {}


def test_an_evaluation_may_come_first_and_gets_whole_logits():
    case = CASES["gpt2"]

    def logits(model, batch):
        return model(**batch).logits

    with Pair(case) as both:
        for batch in case.batches(2, rows=4):
            assert_close(both.pipe.evaluate(batch, logits), logits(both.plain, batch).detach())
            both.step(batch)


def classifier():
    return nn.Sequential(nn.Embedding(41, 8), nn.Tanh(), nn.Linear(8, 41))


CLASS_WEIGHTS = torch.linspace(0.5, 2, 41)
MASKED = torch.arange(41) > 15
LOSSES = {
    "smoothed": lambda x, y: F.cross_entropy(x.flatten(0, 1), y.flatten(), label_smoothing=0.1),
    "weighted": lambda x, y: F.cross_entropy(x.mT, y, CLASS_WEIGHTS, ignore_index=3),
    "unreduced": lambda x, y: (
        F.cross_entropy(x.flatten(0, 1), y.flatten(), reduction="none").square().mean()
    ),
    "a shard is masked": lambda x, y: F.cross_entropy(
        x.masked_fill(MASKED, -math.inf)[:, 0], y[:, 0] % 16
    ),
    "gathered": lambda x, y: -x.log_softmax(-1).gather(-1, y[..., None]).mean(),
    "z loss": lambda x, y: F.cross_entropy(x[:, 0], y[:, 0]) + x.logsumexp(-1).square().mean(),
    "large logits": lambda x, y: F.cross_entropy(x[:, 0] + 300, y[:, 0]),
}


def test_losses_on_a_sharded_vocabulary():
    def loss_fn(model, batch):
        return sum(loss(model(batch[0]), batch[1]) for loss in LOSSES.values())

    case = Case(classifier, lambda rows: tuple(torch.randint(41, (2, rows, 5))), loss_fn)
    with Pair(case, slow_sgd) as both:
        for batch in case.batches(2):
            both.step(batch)
        assert both.whole_weights() == {}


def test_dropout_draws_the_masks_that_it_draws_on_one_rank():
    def trained(**keywords):
        torch.manual_seed(0)
        model = nn.TransformerEncoderLayer(WIDTH, 5, 30, dropout=0.3, batch_first=True)
        keywords |= {"stages": 1, "micro_batches": 2, "threads": 1}
        with tugline.Pipeline(model, regression_loss, sgd(model.parameters()), **keywords) as pipe:
            for _ in range(2):
                pipe.step(tuple(torch.randn(2, 4, 6, WIDTH)))
        return model.state_dict()

    assert_close(trained(tensor_parallel=2, recompute=True), trained(tensor_parallel=1))


class Witness(torch.autograd.Function):
    """Runs as Python on each rank, and notes there the bits of its second argument."""

    @staticmethod
    def forward(ctx, x, weight, folder):
        with Path(folder, str(os.getpid())).open("a") as notes:
            print(hashlib.sha1(weight.detach().numpy().tobytes()).hexdigest(), file=notes)
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient, None, None


@pytest.mark.long
def test_python_ops_and_optimizers_get_whole_tensors_that_are_equal_on_all_ranks(tmp_path):
    def build():
        def forward(m, x):
            replicated = torch.cat([m.norm.weight, m.first.down.bias, m.second.up.weight.flatten()])
            return Witness.apply(m.second(m.norm(m.first(x))), replicated, str(tmp_path))

        first, second = (pair(lambda m, x: x.tanh(), 23, 23) for _ in range(2))
        return Block(forward, first=first, second=second, norm=nn.LayerNorm(WIDTH))

    def optimizers(parameters):
        parameters = list(parameters)
        return [torch.optim.AdamW(parameters[:4]), torch.optim.Adagrad(parameters[4:])]

    case = Case(build, lambda rows: tuple(torch.randn(2, rows, WIDTH)), regression_loss)
    with Pair(case, optimizers, micro_batches=1) as both:
        for batch in case.batches(4):
            both.step(batch)
        assert set(both.whole_weights()) == {"second.up.weight", "second.down.weight"}
        assert "second.up.weight (1.8 KiB): its optimiser" in str(both.pipe.plan)
        pids = [node.pid for node in both.pipe.nodes]
    notes = [(tmp_path / str(pid)).read_text().split() for pid in pids]
    assert len(set(notes[1])) == 4
    assert set(notes[1]) <= set(notes[0])


def three_pairs():
    return nn.Sequential(*(pair(lambda m, x: x.tanh()) for _ in range(3)))


def fallible_loss(model, batch):
    """An integer division by zero fails only on the rank that has that row, block and feature."""
    x, divisors = batch
    for index, block in enumerate(model):
        wide = block.up(x).tanh()
        x = block.down(wide + wide.long() // divisors[:, index])
    return x.square().mean()


def fallible_batch(rows):
    return torch.randn(rows, WIDTH), torch.ones(rows, 3, 22, dtype=torch.long)


@pytest.mark.first(2)
@pytest.mark.parametrize(
    "layout",
    [
        {"stages": 2, "replicas": 2, "shard_weights": True},
        {"tensor_parallel": 3},
        {"stages": 2, "schedule": "zero_bubble", "clip_grad_norm": 0.1},
    ],
    ids=str,
)
def test_a_step_that_fails_on_one_rank_is_undone_on_all(layout):
    failed = set()
    with Pair(Case(three_pairs, None, fallible_loss), micro_batches=4, **layout) as both:
        both.step(fallible_batch(8))
        for place in itertools.product((0, 3, -1), (0, -1), (0, 11, -1)):
            batch = fallible_batch(8)
            batch[1][place] = 0
            with pytest.raises(tugline.OpError, match=r"floor_divide.*ZeroDivisionError") as error:
                both.pipe.step(batch)
            failed.add(re.match(r"rank (\d+)", str(error.value))[1])
            if place[2]:
                both.step(fallible_batch(8))
        assert len(failed) == len(both.pipe.nodes)


def test_a_bad_token_or_label_and_a_gradient_that_is_not_finite_on_one_shard():
    def loss_fn(model, batch):
        ids, labels, scale = batch
        # The square root of 0 has no finite gradient, and only the last rank has that class.
        logits = model(ids)
        return F.cross_entropy(logits, labels) + (model[2].bias.square() * scale).sqrt().mean()

    def batch(rows):
        return *torch.randint(41, (2, rows)), torch.ones(rows, 41)

    with Pair(Case(classifier, batch, loss_fn)) as both:
        both.step(batch(4))
        for index, words in enumerate(["the id 41 is not among", "Target 41 is out of bounds"]):
            bad = batch(4)
            bad[index][-1] = 41
            with pytest.raises(tugline.OpError, match=words):
                both.pipe.step(bad)
        before, bad = both.pipe.state_dict(), batch(4)
        bad[2][:, -1] = 0
        with pytest.warns(UserWarning, match="the gradient of 2.bias is not finite"):
            both.pipe.step(bad)
        assert_same_bits(both.pipe.state_dict(), before)
        both.step(batch(4))


def test_a_checkpoint_opens_under_another_degree(tmp_path):
    def adam(parameters):
        return torch.optim.AdamW(parameters, eps=1e-4)

    first, second = CASES["gpt2"].batches(2, rows=4)
    with Pair(CASES["gpt2"], adam) as saved:
        saved.step(first)
        saved.pipe.save(tmp_path / "saved")
    with Pair(CASES["gpt2"], adam, tensor_parallel=3) as both:
        both.plain, both.optimizers = saved.plain, saved.optimizers
        both.pipe.load(tmp_path / "saved")
        both.step(second)


PAIRS = Case(three_pairs, lambda rows: tuple(torch.randn(2, rows, WIDTH)), regression_loss)


def test_ctrl_c_while_a_rank_waits_in_a_collective_undoes_the_step():
    def interrupt_then_resume(pid):
        time.sleep(0.3)
        os.kill(os.getpid(), signal.SIGINT)
        time.sleep(0.3)
        os.kill(pid, signal.SIGCONT)

    [batch] = PAIRS.batches(1)
    with Pair(PAIRS) as both:
        both.step(batch)
        os.kill(both.pipe.nodes[1].pid, signal.SIGSTOP)
        thread = threading.Thread(target=interrupt_then_resume, args=(both.pipe.nodes[1].pid,))
        thread.start()
        with pytest.raises(KeyboardInterrupt):
            both.pipe.step(batch)
        thread.join()
        both.step(batch)


def test_a_node_that_is_killed_while_its_group_waits_for_it_is_named():
    pipe, [batch] = Pair(PAIRS, timeout=1000).pipe, PAIRS.batches(1)
    pipe.step(batch)
    pid = pipe.nodes[1].pid
    os.kill(pid, signal.SIGSTOP)
    threading.Timer(0.2, os.kill, (pid, signal.SIGKILL)).start()
    with pytest.raises(tugline.NodeError, match=f"rank 1 .*pid {pid}.* SIGKILL"):
        pipe.step(batch)
    with pytest.warns(UserWarning, match="nothing was written back"):
        pipe.close()


@pytest.mark.first(0)
@pytest.mark.parametrize("tls", [False, True])
def test_a_group_on_three_hosts_undoes_a_step_and_names_a_partition(network, processes, tls):
    address = f"{network.hosts[0].ip}:7600"
    for host in network.hosts[1:]:
        host.call(lambda: processes.node(address))
    cluster = tugline.Cluster(address, 60, tls=tls)

    def train():
        case = Case(three_pairs, None, fallible_loss)
        both = Pair(case, tensor_parallel=3, cluster=cluster, timeout=3)
        bad = fallible_batch(8)
        bad[1][-1, -1, -1] = 0
        with pytest.raises(tugline.OpError, match="rank 2"):
            both.pipe.step(bad)
        both.step(fallible_batch(8))
        for host in network.hosts[:2]:
            network.cut(host, network.hosts[2])
        with pytest.raises(tugline.NodeError, match="rank 2"):
            both.pipe.step(fallible_batch(8))
        with pytest.warns(UserWarning, match="nothing was written back"):
            both.pipe.close()

    network.hosts[0].call(train)


def test_a_command_that_is_longer_than_a_link_holds_reaches_a_rank_that_others_wait_for():
    train_both(PAIRS, PAIRS.batches(1, rows=1000), micro_batches=1000)


@pytest.mark.first(1)
@pytest.mark.parametrize(
    ("name", "keywords"),
    [
        ("gpt2", {"stages": 2, "clip_grad_norm": 0.5}),
        ("llama", {"stages": 1, "replicas": 2}),
        ("resnet", {"stages": 2, "micro_batches": 1}),
        ("bert", {"stages": 2, "schedule": "zero_bubble", "recompute": True}),
        ("lora", {"stages": 2, "replicas": 2, "shard_weights": True}),
    ],
    ids=str,
)
def test_on_gpus(gpu, name, keywords):
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        train_both(CASES[name], CASES[name].batches(4, rows=4), device="cuda", **keywords)


class FailsOnOneRank(torch.autograd.Function):
    """Fails, forward or backward, in the process whose id the batch holds. A GPU's kernel that
    fails would end the job."""

    @staticmethod
    def forward(ctx, x, pids):
        ctx.fails = os.getpid() == pids.numpy()[0, 1]
        if os.getpid() == pids.numpy()[0, 0]:
            raise ValueError("only this rank fails")
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        if ctx.fails:
            raise ValueError("only this rank fails")
        return gradient, None


@pytest.mark.first(1)
@pytest.mark.parametrize(
    ("layout", "gpus"),
    [({}, 2), ({"stages": 2}, 4), ({"stages": 2}, 1), ({"stages": 2, "replicas": 2}, 8)],
    ids=str,
)
def test_a_step_that_fails_on_one_gpu_is_undone_on_all(simulated_gpu, layout, gpus):
    def loss_fn(model, batch):
        x, pids = batch
        for block in model:
            x = FailsOnOneRank.apply(block(x), pids)
        return x.square().mean()

    def batch():
        return torch.randn(8, WIDTH), torch.zeros(8, 2, dtype=torch.long)

    simulated_gpu.set_count(gpus)
    with Pair(Case(three_pairs, None, loss_fn), device="cuda", micro_batches=4, **layout) as both:
        both.step(batch())
        for rank, node in enumerate(both.pipe.nodes):
            for direction in range(2):
                x, pids = batch()
                pids[:, direction] = node.pid
                with pytest.raises(tugline.OpError, match=f"(?s)rank {rank}: .*only this rank"):
                    both.pipe.step((x, pids))
            both.step(batch())
    assert (simulated_gpu.counts().nccl_collectives > 0) == (gpus > 1)
