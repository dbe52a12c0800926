"""The planner chooses what the keywords leave open, within a memory budget."""

import logging
import re
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file
from torch import nn
from typer.testing import CliRunner

import models
import tugline
from models import MLP, RESNET, Case, regression_loss
from nodes import ending, free_port
from reference import assert_same_bits, plain_step
from tugline import ConfigError, NodeError, Recovery
from tugline._cli.commands import app
from tugline._cluster import ranks as ranks_module
from tugline._train.options import pipeline_settings
from whole_batch import assert_gives_the_whole_batchs_step, plain_sgd

LLAMA = Path(__file__).parents[2] / "examples" / "plan_llama_70b" / "job.toml"


def layers(width, depth, rows):
    def build():
        return nn.Sequential(
            *(m for _ in range(depth) for m in (nn.Linear(width, width), nn.Tanh()))
        )

    return Case(
        build, lambda _: (torch.randn(rows, width), torch.randn(rows, width)), regression_loss
    )


# The first is nearly all activations, and the second nearly all weights, 16 MiB of them.
TALL, WIDE = layers(32, 24, 16384), layers(512, 16, 4)


def first_plan(case, make_optimizer=torch.optim.AdamW, **keywords):
    model = case.model()
    optimizer = make_optimizer(model.parameters())
    with tugline.Pipeline(model, case.loss_fn, optimizer, **keywords) as pipe:
        pipe.step(case.batches(1)[0])
        assert len(pipe.nodes) == len(pipe.plan.memory_mb)
        return pipe.plan


def mesh_of(plan):
    return plan.stages, plan.replicas, plan.tensor_parallel


def degrees_of(stages=None, split="auto", numerics="fast", schedule="auto", **keywords):
    rest = 0, None, 30, None, None
    given = MLP.model(), stages, "auto", split, schedule, numerics, *rest
    return tuple(vars(pipeline_settings(*given, **keywords).degrees).values())


@pytest.mark.parametrize(
    ("keywords", "ranks_and_degrees"),
    [
        ({}, (None, None, None, None)),
        ({"shard_weights": True, "memory_mb": 100}, (None, None, None, None)),
        ({"ranks": 4}, (4, None, None, None)),
        ({"ranks": 4, "replicas": 2}, (4, None, 2, None)),
        ({"ranks": 4, "split": ["2"]}, (4, 2, None, None)),
        ({"ranks": 2, "split": ["2", "4", "6"], "schedule": "interleaved"}, (2, 2, None, None)),
        ({"stages": 3}, (3, 3, 1, 1)),
        ({"split": ["2", "4"]}, (3, 3, 1, 1)),
        ({"tensor_parallel": 2}, (2, 1, 1, 2)),
        ({"tensor_parallel": 2, "replicas": 3}, (6, 1, 3, 2)),
        ({"replicas": 2}, (4, 2, 2, 1)),
        ({"cluster": tugline.Cluster()}, (2, 2, 1, 1)),
    ],
    ids=str,
)
def test_what_the_keywords_fix(keywords, ranks_and_degrees):
    assert degrees_of(**keywords) == ranks_and_degrees


def test_a_launcher_gives_the_ranks(monkeypatch):
    monkeypatch.setattr(ranks_module, "launched", ranks_module.Launched("torchrun", 4, "::1:1"))
    assert degrees_of(stages=2) == (4, 2, None, None)
    with pytest.raises(ConfigError, match="has started 4 ranks, and the job needs 2"):
        degrees_of(ranks=2)


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"ranks": 0}, "ranks must be a whole number from 1 to 256"),
        ({"ranks": 4, "stages": 3}, "ranks=4 cannot be laid out with stages=3"),
        ({"ranks": 4, "stages": 2, "replicas": 1, "tensor_parallel": 1}, "those make 2"),
        ({"ranks": 4, "stages": 2, "replicas": 1, "numerics": "exact"}, "give tensor_parallel"),
        ({"tensor_parallel": 64, "stages": 8}, "more than the 256 ranks"),
        ({"shard_weights": "yes"}, "shard_weights must be true or false"),
        ({"memory_mb": -1}, "memory_mb must be a positive number of MiB"),
    ],
    ids=str,
)
def test_bad_keywords_are_refused(keywords, message):
    with pytest.raises(ConfigError, match=message):
        degrees_of(**keywords)


def test_a_small_model_gets_one_rank_and_one_capture():
    pipe = assert_gives_the_whole_batchs_step(MLP, stages=None)
    assert (mesh_of(pipe.plan), pipe.plan.micro_batches, len(pipe.nodes)) == ((1, 1, 1), 1, 1)
    assert "the cost model chooses one rank and 1 micro-batch" in str(pipe.plan)


def test_given_ranks_start_at_once_and_take_the_chosen_mesh():
    model = TALL.model()
    with tugline.Pipeline(model, TALL.loss_fn, plain_sgd(model), ranks=2, threads=1) as pipe:
        before = pipe.nodes
        batch = TALL.batches(1)[0]
        assert pipe.step(batch) == pytest.approx(TALL.loss_fn(TALL.model(), batch).item(), rel=1e-5)
        assert (mesh_of(pipe.plan), pipe.nodes) == ((1, 2, 1), before)


def test_under_exact_auto_is_eight_micro_batches_and_no_tensor_parallelism():
    plans = [first_plan(MLP, numerics="exact", ranks=ranks) for ranks in (1, 2)]
    assert [(plan.micro_batches, plan.tensor_parallel) for plan in plans] == [(8, 1), (8, 1)]


def test_batch_norm_in_micro_batches_gets_no_replicas():
    assert first_plan(RESNET, ranks=2, micro_batches=4).replicas == 1


def test_a_tight_budget_brings_micro_batches_or_else_recomputation():
    free = first_plan(TALL, ranks=1, micro_batches=1)
    budget = 0.8 * free.memory_mb[0]
    cut = first_plan(TALL, ranks=1, memory_mb=budget, recompute=False)
    assert (cut.micro_batches > 1, cut.memory_mb[0] <= budget) == (True, True)
    pipe = assert_gives_the_whole_batchs_step(TALL, ranks=1, micro_batches=1, memory_mb=budget)
    assert (pipe.plan.memory_mb[0] <= budget, "recompute" in str(pipe.plan)) == (True, True)
    with pytest.raises(ConfigError, match="recompute=True or more micro_batches"):
        first_plan(TALL, ranks=1, micro_batches=1, memory_mb=budget, recompute=False)


def test_a_job_that_cannot_fit_is_refused_before_it_loads_and_told_what_is_enough(tmp_path):
    save_file(WIDE.model().state_dict(), file := tmp_path / "model.safetensors")

    def opened(memory_mb):
        with torch.device("meta"):
            model = WIDE.model()
        optimizer = torch.optim.AdamW(model.parameters())
        keywords = {"ranks": 2, "memory_mb": memory_mb, "weights": file}
        return tugline.Pipeline(model, WIDE.loss_fn, optimizer, **keywords)

    with opened(20) as pipe:
        # A stage that read its weights would find them gone.
        file.rename(tmp_path / "away")
        with pytest.raises(ConfigError, match=r"does not fit in memory_mb=20: it needs") as refusal:
            pipe.step(WIDE.batches(1)[0])
        assert pipe.steps_done == 0
    (tmp_path / "away").rename(file)
    needed = int(re.search(r"needs (\d+) MiB", str(refusal.value))[1])
    # Weights, gradients and two moments, on two ranks.
    assert needed >= 32
    with opened(needed) as pipe:
        pipe.step(WIDE.batches(1)[0])
        assert needed - 1 < max(pipe.plan.memory_mb) <= needed


def test_on_gpus_a_budget_takes_more_of_them(simulated_gpu):
    simulated_gpu.set_count(2)
    assert len(first_plan(WIDE, device="cuda").memory_mb) == 1
    pipe = assert_gives_the_whole_batchs_step(WIDE, stages=None, device="cuda", memory_mb=28)
    assert (len(pipe.nodes), max(pipe.plan.memory_mb) <= 28) == (2, True)


def test_a_clusters_nodes_dial_again_if_the_step_needs_another_mesh_than_an_evaluation(processes):
    address = f"127.0.0.1:{free_port()}"
    node = processes.node(address)
    model, [batch] = RESNET.model(), RESNET.batches(1, 256)
    keywords = {"ranks": 2, "micro_batches": 4, "cluster": tugline.Cluster(address, 30)}
    with tugline.Pipeline(model, RESNET.loss_fn, plain_sgd(model), **keywords) as pipe:
        pipe.evaluate(batch)
        assert pipe._core.estimate()["replicas"] == 2
        plain = RESNET.model()
        loss = plain_step(plain, RESNET.loss_fn, plain_sgd(plain), batch, 4)
        assert pipe.step(batch) == pytest.approx(loss, rel=1e-4)
        assert (pipe.plan.replicas, pipe.nodes[1].pid) == (1, node.pid)
    assert ending(node)[0] == 0


def train_and_lose_nodes(case, folder, processes, losses, **keywords):
    """`losses` has the steps before which a node of the two is killed."""
    address = f"127.0.0.1:{free_port()}"
    nodes = [processes.node(address) for _ in range(2)]
    model, sizes = case.model(), []
    cluster, recovery = tugline.Cluster(address, join_timeout=3), Recovery(folder, every=2)
    keywords = {"numerics": "exact", "seed": 1, "cluster": cluster, "recovery": recovery} | keywords
    optimizer = torch.optim.AdamW(model.parameters())
    with tugline.Pipeline(model, case.loss_fn, optimizer, **keywords) as pipe:
        for step, batch in enumerate(case.batches(6)):
            if step in losses:
                nodes[-1].kill()
                nodes.pop().wait()
            pipe.step(batch)
            sizes.append(len(pipe.nodes))
        assert len(pipe.plan.memory_mb) == sizes[-1]
    assert [ending(node)[0] for node in nodes] == [0] * len(nodes)
    return model.state_dict(), sizes


@pytest.mark.first(1)
@pytest.mark.parametrize(
    ("losses", "sizes"), [((3, 5), [3, 3, 3, 2, 2, 1]), ((0, 1), [2, 1, 1, 1, 1, 1])]
)
def test_a_job_goes_on_without_lost_nodes_and_ends_with_the_same_bits(
    tmp_path, processes, caplog, losses, sizes
):
    case = Case(lambda: models.Transformer(dropout=0.2), models.sentences, models.class_loss)
    with caplog.at_level(logging.WARNING, "tugline"):
        state, seen = train_and_lose_nodes(case, tmp_path / "a", processes, losses, ranks=3)
    assert seen == sizes
    assert "only 2 of 3 ranks came back; going on with" in caplog.text
    undisturbed, _ = train_and_lose_nodes(case, tmp_path / "b", processes, (), ranks=3)
    assert_same_bits(state, undisturbed)


@pytest.mark.first(1)
@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"ranks": 3, "memory_mb": 31}, "only 2 of 3 ranks came back, and the job does not fit"),
        ({"stages": 3}, "not all nodes joined"),
    ],
)
def test_it_gives_up_if_the_rest_is_too_small_or_a_degree_is_fixed(
    tmp_path, processes, keywords, message
):
    recovery = Recovery(tmp_path, restarts=1)
    with pytest.raises(NodeError, match=message), pytest.warns(UserWarning, match="written back"):
        train_and_lose_nodes(WIDE, tmp_path, processes, (1,), recovery=recovery, **keywords)


@pytest.mark.first(1)
@pytest.mark.parametrize("layers", [2, 80])
def test_a_llama_is_planned_for_64_gpus_without_gpus_or_weights(layers):
    result = CliRunner().invoke(app, ["plan", str(LLAMA), "--arg", f"layers={layers}"])
    assert result.exit_code == 0, result.output
    assert "on 64 ranks" in result.output
    assert "within memory_mb=76000" in result.output
