"""The arguments, the batch and the life of a Pipeline."""

import gc
import os
import socket
import threading

import psutil
import pytest
import torch

import tugline
from models import MLP, TIED, Wired, regression_loss
from reference import Twins, assert_same_bits, pipeline, sgd


def open_mlp(**keywords):
    model = MLP.model()
    return pipeline(model, MLP.loss_fn, sgd(model.parameters()), **keywords)


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"stages": 0}, "stages must be a whole number from 1 to 64, not 0"),
        ({"stages": 2.5}, "stages must be a whole number"),
        ({"micro_batches": 0}, "micro_batches must be"),
        ({"threads": True}, "threads must be"),
        ({"seed": -1}, "seed must be"),
        ({"timeout": 0}, "timeout must be"),
        ({"schedule": "2f2b"}, "schedule must be one of .*'gpipe'"),
        ({"numerics": "precise"}, "numerics must be one of 'fast', 'exact'"),
        ({"split": "4"}, "a list of module paths"),
        ({"split": [4]}, "as strings"),
        ({"split": ["encoder"]}, "'encoder', which is not a module"),
        ({"split": ["2", "2"]}, "'2' twice"),
        ({"split": ["2"], "stages": 3}, "3 stages need 2 of them, not 1"),
    ],
)
def test_a_bad_argument_is_named(keywords, message):
    with pytest.raises(tugline.ConfigError, match=message):
        open_mlp(**keywords)


def test_a_misspelt_split_gets_the_nearest_name():
    model = TIED.model()
    with pytest.raises(tugline.ConfigError, match=r"did you mean 'layers\.1'"):
        pipeline(model, TIED.loss_fn, sgd(model.parameters()), split=["layer.1"])


@pytest.mark.parametrize(
    ("split", "message"),
    [(["c"], "'c', which the forward pass never calls"), (["b", "a"], "order")],
)
def test_a_split_that_does_not_fit_the_forward_pass(split, message):
    model = Wired(lambda m, x: m.b(m.a(x)))
    with (
        pipeline(model, regression_loss, sgd(model.parameters()), split=split) as pipe,
        pytest.raises(tugline.ConfigError, match=message),
    ):
        pipe.step(MLP.batches()[0])


@pytest.mark.parametrize(
    ("batch", "message"),
    [
        ((torch.ones(0, 16), torch.ones(0, 16)), "empty"),
        ([1, 2], "no tensor"),
        ({"x": torch.ones(4, 16, requires_grad=True)}, r"batch\['x'\] requires grad"),
        (torch.ones(4, 16, device="meta"), "device meta"),
        (torch.eye(4).to_sparse(), "only dense"),
    ],
)
def test_a_bad_batch_is_named(batch, message):
    with open_mlp(stages=1) as pipe, pytest.raises(tugline.ConfigError, match=message):
        pipe.step(batch)


def test_nodes_are_this_process_and_its_children():
    with open_mlp(stages=3) as pipe:
        assert [node.rank for node in pipe.nodes] == [0, 1, 2]
        assert {node.host for node in pipe.nodes} == {socket.gethostname()}
        assert pipe.nodes[0].pid == os.getpid()
        assert [psutil.Process(node.pid).ppid() for node in pipe.nodes[1:]] == [os.getpid()] * 2
    assert not any(psutil.pid_exists(node.pid) for node in pipe.nodes[1:])


def test_state_dict_is_a_copy_that_keeps_ties_and_loads():
    with Twins(TIED) as twins:
        twins.check()
        first, second = TIED.batches(2)
        twins.step(first)
        snapshot = twins.pipe.state_dict()
        expected = {key: value.clone() for key, value in twins.plain_model.state_dict().items()}
        twins.step(second)
    assert_same_bits(snapshot, expected)
    assert snapshot["head.weight"] is snapshot["embed.weight"]
    TIED.model().load_state_dict(snapshot)


def test_a_closed_pipeline_says_so_and_may_be_closed_again():
    with open_mlp() as pipe:
        pipe.step(MLP.batches()[0])
    pipe.close()
    assert pipe.steps_done == 1
    with pytest.raises(tugline.ConfigError, match="closed"):
        pipe.step(MLP.batches()[0])


def test_a_forgotten_pipeline_ends_its_nodes():
    pid = open_mlp().nodes[1].pid
    gc.collect()
    assert not psutil.pid_exists(pid)


def test_the_callers_thread_count_is_left_alone():
    with open_mlp(threads=3) as pipe:
        pipe.step(MLP.batches()[0])
        seen = []
        thread = threading.Thread(target=lambda: seen.append(torch.get_num_threads()))
        thread.start()
        thread.join()
        assert [torch.get_num_threads(), *seen] == [1, 1]


def test_a_pipeline_outlives_the_thread_that_opened_it():
    opened = []
    thread = threading.Thread(target=lambda: opened.append(Twins(MLP)))
    thread.start()
    thread.join()
    with opened[0] as twins:
        twins.step(MLP.batches()[0])


def test_two_pipelines_at_once():
    with Twins(MLP) as first, Twins(TIED) as second:
        for ours, theirs in zip(MLP.batches(), TIED.batches(), strict=True):
            first.step(ours)
            second.step(theirs)


def test_a_data_loader_with_forked_workers():
    data = torch.utils.data.TensorDataset(*MLP.batches(1, rows=40)[0])
    with Twins(MLP) as twins:
        for batch in torch.utils.data.DataLoader(data, batch_size=12, num_workers=1):
            twins.step(batch)
