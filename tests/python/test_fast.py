"""The "fast" numerics stay within rounding, and repeat themselves."""

import pytest
import torch
from torch import nn

from models import MLP, RESNET, TIED, TRANSFORMER, Case, class_loss, images
from reference import assert_same_bits, distance, train_in_a_pipeline, train_plain


def wide_convolutions():
    """With more filters than pixels in a piece, each of them becomes a matrix product."""
    return nn.Sequential(
        nn.AvgPool2d(2),
        nn.Conv2d(3, 64, (3, 2), stride=(2, 3), padding=(1, 0)),
        nn.Tanh(),
        nn.Conv2d(64, 40, 3, padding=2, dilation=2, bias=False),
        nn.Tanh(),
        nn.Conv2d(40, 32, 1, stride=2),
        nn.Flatten(),
        nn.Linear(32 * 2 * 2, 5),
    )


CASES = {
    "mlp": MLP,
    "resnet": RESNET,
    "transformer": TRANSFORMER,
    "tied": TIED,
    "wide": Case(wide_convolutions, images, class_loss),
    "channels last": Case(
        lambda: wide_convolutions().to(memory_format=torch.channels_last), images, class_loss
    ),
}


def train_fast(case, **keywords):
    return train_in_a_pipeline(case, numerics="fast", **keywords)


@pytest.mark.first(6)
@pytest.mark.parametrize("matmul", ["", "blas", "onednn"])
@pytest.mark.parametrize("name", CASES)
def test_its_error_is_at_most_twice_that_of_plain_float32(name, matmul, monkeypatch):
    monkeypatch.setenv("TUGLINE_MATMUL", matmul)
    case = CASES[name]
    truth = train_plain(case, torch.float64)
    assert distance(train_fast(case), truth) <= 2 * distance(
        train_plain(case, torch.float32), truth
    )


def test_the_same_job_gives_the_same_bits():
    assert_same_bits(train_fast(TRANSFORMER, stages=3), train_fast(TRANSFORMER, stages=3))
