"""Unedited models of transformers, peft, timm and torchvision train as in the plain loop."""

import pytest
import torch

import library_models
from library_models import CASES, language_model
from reference import (
    assert_same_bits,
    assert_trains_like_the_plain_loop,
    distance,
    train_in_a_pipeline,
    train_plain,
)


@pytest.mark.parametrize("stages", [2, 3])
@pytest.mark.parametrize("name", CASES)
def test_exact_gives_the_bits_of_the_plain_loop(name, stages):
    case = CASES[name]
    assert_trains_like_the_plain_loop(case, case.batches(2, 8), stages=stages, micro_batches=2)


@pytest.mark.parametrize("name", ["llama", "bert"])
def test_the_default_attention_is_within_rounding_and_the_same_under_every_split(name):
    case = language_model(getattr(library_models, name))
    trained = train_in_a_pipeline(case, stages=2)
    assert_same_bits(train_in_a_pipeline(case, stages=3), trained)
    torch.testing.assert_close(trained, train_plain(case, torch.float32))


@pytest.mark.parametrize("name", ["gpt2", "llama", "bert", "opt", "lora"])
def test_fast_is_within_rounding_with_the_default_attention(name):
    case = language_model(getattr(library_models, name))
    trained = train_in_a_pipeline(case, numerics="fast", stages=3)
    torch.testing.assert_close(trained, train_plain(case, torch.float32))


@pytest.mark.parametrize("name", ["gpt2", "t5", "timm vit", "unet", "lstm"])
def test_the_error_of_fast_is_at_most_twice_that_of_plain_float32(name):
    case = CASES[name]
    truth = train_plain(case, torch.float64)
    error = distance(train_in_a_pipeline(case, numerics="fast"), truth)
    assert error <= 2 * distance(train_plain(case, torch.float32), truth)
