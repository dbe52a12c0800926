"""Unedited models of transformers, peft, timm and torchvision train as in the plain loop."""

import pytest
import torch
import transformers

import library_models
from library_models import CASES, language_model
from models import Case
from reference import (
    assert_same_bits,
    assert_trains_like_the_plain_loop,
    distance,
    train_in_a_pipeline,
    train_plain,
)
from whole_batch import assert_gives_the_whole_batchs_step, how_it_ran


@pytest.mark.first(4)
@pytest.mark.covering
@pytest.mark.parametrize("stages", [2, 3])
@pytest.mark.parametrize("name", CASES)
def test_exact_gives_the_bits_of_the_plain_loop(name, stages):
    case = CASES[name]
    # Padded rows have different numbers of labels.
    keywords = {"accumulates": case.batch is library_models.padded_tokens, "micro_batches": 2}
    assert_trains_like_the_plain_loop(case, case.batches(2, 8), stages=stages, **keywords)


@pytest.mark.first(4)
@pytest.mark.parametrize("name", CASES)
def test_by_default_a_step_is_the_whole_batchs(name):
    case = CASES[name]
    pipe = assert_gives_the_whole_batchs_step(case, case.batches(2, 8), tolerance=1e-3)
    assert how_it_ran(pipe) == ("uncut" if "resnet" in name else "one pass"), pipe.plan


@pytest.mark.first(1)
@pytest.mark.parametrize(("balances", "how"), [(False, "one pass"), (True, "tail")])
def test_a_mixture_of_experts_is_cut(balances, how):
    options = {"router_aux_loss_coef": 1.0, "output_router_logits": balances}
    config = transformers.MixtralConfig(
        num_key_value_heads=2, **library_models.BERT_LIKE, **options
    )
    case = language_model(lambda: transformers.MixtralForCausalLM(config))
    pipe = assert_gives_the_whole_batchs_step(case, case.batches(2, 8), tolerance=1e-3)
    assert how_it_ran(pipe) == how, pipe.plan


def test_clip_keeps_its_encoders_in_micro_batches():
    tower = library_models.BERT_LIKE | {"num_hidden_layers": 1}
    config = transformers.CLIPConfig(
        text_config=tower | {"bos_token_id": 1, "eos_token_id": 2},
        vision_config=tower | {"image_size": 8, "patch_size": 4},
        projection_dim=16,
    )
    case = Case(
        lambda: transformers.CLIPModel(config),
        lambda n: {
            "input_ids": torch.randint(3, 60, (n, 6)),
            "pixel_values": torch.randn(n, 3, 8, 8),
        },
        lambda model, batch: model(**batch, return_loss=True).loss,
    )
    assert how_it_ran(assert_gives_the_whole_batchs_step(case, case.batches(2, 8))) == "tail"


@pytest.mark.first(1)
@pytest.mark.parametrize("name", ["llama", "bert"])
def test_the_default_attention_is_within_rounding_and_the_same_under_every_split(name):
    case = language_model(getattr(library_models, name))
    trained = train_in_a_pipeline(case, stages=2)
    assert_same_bits(train_in_a_pipeline(case, stages=3), trained)
    torch.testing.assert_close(trained, train_plain(case, torch.float32, 1))


@pytest.mark.first(2)
@pytest.mark.parametrize("name", ["gpt2", "llama", "bert", "opt", "lora"])
def test_fast_is_within_rounding_with_the_default_attention(name):
    case = language_model(getattr(library_models, name))
    trained = train_in_a_pipeline(case, numerics="fast", stages=3)
    torch.testing.assert_close(trained, train_plain(case, torch.float32, 1))


@pytest.mark.first(2)
@pytest.mark.parametrize("name", ["gpt2", "t5", "timm vit", "unet", "lstm"])
def test_the_error_of_fast_is_at_most_twice_that_of_plain_float32(name):
    case = CASES[name]
    truth = train_plain(case, torch.float64, 1)
    error = distance(train_in_a_pipeline(case, numerics="fast"), truth)
    assert error <= 2 * distance(train_plain(case, torch.float32, 1), truth)
