"""A sample of the sweep in benchmarks/architectures.py, and proof that its comparison can fail."""

import os
import signal
import time
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import architectures_report as report
from architectures_catalog import Architecture, catalog
from architectures_runner import results
from architectures_trial import Outcome, Result, Training, judge, trial

ARCHITECTURES = {each.name: each for each in catalog()}
SAMPLE = [
    "causal/gpt_oss",
    "masked/modernbert",
    "seq2seq/t5",
    "image/resnet",
    "timm/test_nfnet",
    "torchvision/swin",
    "causal/jamba",
    "causal/deepseek_v3",
    "causal/gemma3",
    "causal/qwen3_next",
    "masked/deberta-v2",
    "seq2seq/bart",
    "image/convnext",
    "timm/xcit_nano_12_p16_224",
    "torchvision/efficientnet",
]


@pytest.mark.first(2)
@pytest.mark.parametrize("name", SAMPLE)
def test_an_architecture_trains_as_in_plain_pytorch(name):
    *_, result = trial(ARCHITECTURES[name])
    assert result.outcome == Outcome.MATCHES, result.detail


def test_shrinking_keeps_experts_windows_and_each_kind_of_layer():
    with torch.device("meta"):
        config = ARCHITECTURES["causal/gpt_oss"].build().config
    assert config.layer_types == ["sliding_attention", "full_attention"]
    assert (config.num_local_experts, config.num_experts_per_tok, config.sliding_window) == (
        4,
        2,
        4,
    )


class Net(nn.Module):
    """The gradient of `tiny` is a millionth of the others, and that of `first.bias` is rounding."""

    def __init__(self):
        super().__init__()
        self.first, self.norm, self.last = nn.Linear(8, 32), nn.BatchNorm1d(32), nn.Linear(32, 8)
        self.tiny = nn.Parameter(torch.ones(8))

    def forward(self, x):
        return self.last(self.norm(self.first(x)).tanh()) + 1e-6 * self.tiny


def mse(model, batch):
    return F.mse_loss(model(batch["x"]), batch["x"].flip(1))


NET = Architecture("test/net", Net, lambda _: {"x": torch.randn(16, 8)}, mse)


def judged(other_loss, own_loss=mse):
    """Judges a plain run with `other_loss`, as if tugline had given its result."""
    training = Training(replace(NET, loss=own_loss))
    expected = training.plain()
    training.loss = other_loss
    actual = training.plain(seed=99)
    training.loss = own_loss
    return judge(training, expected, actual)


def with_a_wrong_tiny_gradient(model, batch):
    return mse(model, batch) + 1e-9 * (model.tiny - model.tiny.detach()).sum()


def with_a_buffer_written_twice(model, batch):
    model.norm.num_batches_tracked += 1
    return mse(model, batch)


def with_noise(model, batch):
    return mse(model, {"x": batch["x"] + 0.05 * torch.randn(16, 8)})


@pytest.mark.parametrize(
    ("loss", "named"),
    [
        (with_a_wrong_tiny_gradient, "the first gradient of tiny"),
        (with_a_buffer_written_twice, "the buffer norm.num_batches_tracked"),
        (lambda model, batch: mse(model, batch) + 0.001, "loss 1"),
        (with_noise, "loss 1"),
    ],
)
def test_a_small_error_is_wrong(loss, named):
    outcome, detail = judged(loss)
    assert outcome == Outcome.WRONG
    assert named in detail


def test_another_order_of_summation_matches():
    outcome, detail = judged(lambda model, batch: mse(model, {"x": batch["x"].flip(0)}))
    assert outcome == Outcome.MATCHES
    assert "first.bias" in detail


def test_a_random_model_must_stay_within_the_spread_of_its_seeds():
    assert judged(with_noise, with_noise)[0] == Outcome.RANDOM
    assert judged(lambda *given: 2 * with_noise(*given), with_noise)[0] == Outcome.WRONG


def once_captured(action):
    def loss(model, batch):
        if type(batch["x"]) is not torch.Tensor:
            action()
        return mse(model, batch)

    return replace(NET, loss=loss)


def test_a_crash_or_a_model_that_cannot_train_spares_the_others():
    architectures = [
        once_captured(lambda: os.kill(os.getpid(), signal.SIGKILL)),
        replace(NET, build=lambda: nn.Linear(100_000, 100_000)),
        NET,
    ]
    crashed, huge, fine = results(architectures, workers=1, limit_s=100)
    assert (crashed.outcome, crashed.detail) == (Outcome.CRASHES, "exit status -9")
    assert huge.outcome == Outcome.NOT_PLAIN
    assert "10,000,100,000 elements" in huge.detail
    assert fine.outcome == Outcome.MATCHES


def test_a_child_that_hangs_is_ended():
    (result,) = results([replace(NET, build=lambda: time.sleep(1000))], workers=1, limit_s=0.2)
    assert result.detail == "no end in 0.2 s"


def test_the_sweep_holds_from_95_percent_with_nothing_wrong(tmp_path):
    path = tmp_path / "results.jsonl"
    for index in range(19):
        report.append(path, Result(f"causal/{index}", Outcome.MATCHES))
    report.append(path, Result("causal/unbuilt", Outcome.NOT_PLAIN))
    for name, outcome, holds in [
        ("image/a", Outcome.WRONG, False),
        ("image/a", Outcome.REFUSED, True),
        ("image/b", Outcome.CRASHES, False),
    ]:
        report.append(path, Result(name, outcome, "the cause\nand more"))
        assert report.holds(report.read(path).values()) == holds
    assert "| image/a | refused | the cause |" in report.summary(report.read(path).values())
