"""Click-through jobs on GPUs, against the same jobs on the CPU."""

import shutil
from pathlib import Path

import pytest
import torch

import tugline
from gpus import gpu, simulated_gpu
from test_ctr_checkpoints import outcome, passes, stopped_after
from test_ctr_job import JOB, TRAIN, attempt, folder, log, run, write
from test_table_saves import loaded_state
from tugline._ctr.folder import read_model

__all__ = ["folder", "gpu", "passes", "simulated_gpu"]

# With 2 workers, the last of 13 global batches leaves one short and the other without examples.
BASE = JOB | {"model": {"hidden": [8]}, "train": {"batch_size": 64, "threads": 1, "shards": 1}}
BASE["data"] = JOB["data"] | {"weight": "w"}
ROWS = 12 * 128 + 21
CUDA = {"device": "cuda"}

FAULTY = """
import torch

class Faulty(torch.nn.Linear):
    def forward(self, pooled, dense):
        return super().forward(pooled.flatten(1))[:, 0] + {term}

def build(slots, dim):
    return Faulty(slots * dim, 1)
"""


@pytest.fixture(autouse=True)
def short_log(folder):
    write(Path("train.csv"), {name: column[:ROWS] for name, column in TRAIN.items()})


def trained(**changes):
    """The saved dense state and rows, and the report's scores."""
    report, saved = run(base=BASE, **changes), read_model(Path("model"))
    keys = sorted(loaded_state(saved.table))
    with tugline.SparseTable.load(saved.table) as table:
        tensors = {name: tensor.clone() for name, tensor in saved.tensors.items()}
        tensors["rows"] = torch.from_numpy(table.pull(keys, create=False))
    names = "examples", "auc", "log_loss", "predicted_rate", "actual_rate"
    return tensors, {f"{part} {n}": report[part][n] for part in ("train", "test") for n in names}


def assert_alike(actual, expected):
    # Products and Adam round differently on a GPU, and 25 steps of Adam make the most of that.
    torch.testing.assert_close(actual[0], expected[0], rtol=1e-3, atol=1e-4)
    assert actual[1] == pytest.approx(expected[1], abs=1e-4)


def assert_trains_as_on_the_cpu(train, **changes):
    assert_alike(trained(train=train | CUDA, **changes), trained(train=train, **changes))


@pytest.mark.first(6)
@pytest.mark.parametrize("workers", [1, 2])
@pytest.mark.parametrize(
    ("optimizer", "model"),
    [
        ("sgd", {"type": "dlrm"}),
        ("adagrad", {"type": "deepfm", "pooling": "mean"}),
        ("adam", {"normalize": "data_norm", "sync_stats": True}),
        ("show_click", {"type": "wide_deep", "pooling": "mean"}),
    ],
)
def test_each_row_optimizer_trains_as_on_the_cpu(gpu, optimizer, model, workers):
    assert_trains_as_on_the_cpu({"workers": workers}, table={"optimizer": optimizer}, model=model)
    if gpu.simulated:
        assert gpu.counts().replays > 0
        assert (gpu.counts().nccl_collectives > 0) == (workers > 1)


def test_workers_that_share_a_gpu_go_through_the_host(simulated_gpu):
    simulated_gpu.set_count(1)
    assert_trains_as_on_the_cpu({"workers": 2}, data={"sparse": ["ad"], "multi": None})
    assert simulated_gpu.counts().nccl_collectives == 0


# With more workers, "async" depends on the order in which their pushes come.
@pytest.mark.parametrize(
    "train", [{"dense_mode": "k_step", "k": 3}, {"dense_mode": "async", "workers": 1}]
)
def test_the_other_dense_modes_train_as_on_the_cpu(gpu, train):
    assert_trains_as_on_the_cpu(train)


def test_a_step_neither_waits_for_the_gpu_nor_copies_from_it(simulated_gpu):
    def cost(batch_size):
        before = simulated_gpu.counts()
        run(base=BASE, train=CUDA | {"batch_size": batch_size, "shuffle_window": 0})
        return simulated_gpu.counts() - before

    few, many = cost(128), cost(32)
    assert many.nccl_collectives > 3 * few.nccl_collectives
    assert (many.host_syncs, many.bytes_to_host) == (few.host_syncs, few.bytes_to_host)


def test_a_pass_that_does_not_fit_is_split_and_gives_the_same_bits(gpu, passes):
    columns = log(ROWS, 2)
    write(Path("train.csv"), columns | {"ad": [f"ad{row % 1200}" for row in range(ROWS)]})
    train = CUDA | {"workers": 1, "shuffle_window": 0}
    whole = trained(train=train)
    assert passes.count == 1
    split = trained(train=train | {"gpu_memory_mb": 0.2})
    assert passes.count > 3
    torch.testing.assert_close(split[0], whole[0], rtol=0, atol=0)
    # Each pass's losses are summed on their own.
    assert split[1] == pytest.approx(whole[1], rel=1e-12)

    result = attempt(base=BASE, train=train | {"gpu_memory_mb": 0.01})
    assert result.exit_code == 2
    assert "one batch takes" in result.output


def test_a_job_resumes_on_a_gpu_bit_for_bit_and_also_on_the_cpu(gpu, passes):
    base = BASE | {"checkpoint": {"dir": "saves", "every": 10}}
    base["train"] = BASE["train"] | CUDA | {"workers": 1}
    expected, exact = trained(**base), outcome()
    shutil.rmtree("saves")
    stopped_after(passes, 1, base=base)
    shutil.copytree("saves", "at_step_10")
    run(base=base)
    assert outcome() == exact

    shutil.rmtree("saves")
    shutil.move("at_step_10", "saves")
    assert_alike(trained(**base | {"train": base["train"] | {"device": "cpu"}}), expected)


def with_an_outlier(term):
    """The second worker meets it in its second step."""
    Path("faulty.py").write_text(FAULTY.format(term=term))
    columns = {name: column[:ROWS] for name, column in TRAIN.items()}
    columns["price"][200] = 1e6
    write(Path("train.csv"), columns)
    model = {"entry": "faulty.py:build", "hidden": None, "normalize": "standard"}
    return attempt(base=BASE, model=model, train=CUDA | {"shuffle_window": 0})


def test_a_nan_is_reported_with_its_example(gpu):
    result = with_an_outlier("(9 - dense[:, 0]).log()")
    assert result.exit_code == 1
    assert "NaN for example 201 " in result.output


def test_a_worker_that_fails_stops_the_others(simulated_gpu):
    result = with_an_outlier("torch.zeros(9).index_select(0, dense[:, 0].abs().long())")
    assert result.exit_code == 1
    assert "index_select" in result.output


@pytest.mark.parametrize(
    ("train", "words"),
    [
        ({"device": "cuda:99"}, "GPU 99 cannot be used"),
        ({"device": "tpu"}, "[train]: device must be"),
        ({"gpu_memory_mb": 1}, "is only for device"),
    ],
)
def test_a_wrong_device_is_refused_before_the_data_is_read(train, words):
    Path("train.csv").unlink()
    result = attempt(base=BASE, train=train)
    assert result.exit_code == 2
    assert words in result.output
