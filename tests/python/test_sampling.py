"""Sampling from the model between steps, against the same script in plain PyTorch."""

from functools import partial

import pytest
import torch
from safetensors.torch import save_file
from torch import nn

import library_models
import tugline
from models import MLP
from reference import plain_step

pytestmark = pytest.mark.filterwarnings("ignore:`past_key_values` is deprecated")

PROMPT = torch.tensor([[5, 6, 7], [9, 8, 7]])


def own_loss(model, ids):
    return model(input_ids=ids, labels=ids).loss


def seeded(build):
    torch.manual_seed(0)
    return build()


def sgd(model):
    return torch.optim.SGD([p for p in model.parameters() if p.requires_grad], lr=0.5)


def generate(model, **options):
    model.eval()
    torch.manual_seed(3)
    wanted = {"return_dict_in_generate": True, "output_logits": True, "pad_token_id": 0}
    output = model.generate(
        input_ids=PROMPT, min_new_tokens=3, max_new_tokens=3, **wanted, **options
    )
    model.train()
    return output.sequences, output.logits


def generate_by_chance(model):
    return generate(model, do_sample=True)


def generate_with_a_static_cache(model):
    """transformers leaves an attribute on the model for that cache."""
    with torch.inference_mode():
        return generate(model, cache_implementation="static")


@torch.no_grad()
def sample_by_hand(model, leaves_cache=False):
    model.eval()
    ids, cache, found = PROMPT, None, []
    for _ in range(3):
        output = model(input_ids=ids, past_key_values=cache, use_cache=True)
        cache = output.past_key_values
        found.append(output.logits[:, -1])
        ids = found[-1].argmax(-1, keepdim=True)
    if leaves_cache:
        model.last_cache = cache
    model.train()
    return found


def train_and_sample(model, step, samplers):
    """Returns the losses and the samples."""
    found = []
    batches = torch.randint(3, 60, (len(samplers) + 1, 4, 8), generator=torch.manual_seed(1))
    for batch, sample in zip(batches, [*samplers, samplers[0]], strict=True):
        found += [step(batch), sample(model)]
    return found


def in_plain_pytorch(model, samplers):
    optimizer = sgd(model)

    def step(batch):
        optimizer.zero_grad()
        (loss := own_loss(model, batch)).backward()
        optimizer.step()
        return loss.item()

    return train_and_sample(model, step, samplers)


def assert_close(actual, expected):
    # Micro-batches and "fast" sum in another order.
    torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize(
    ("build", "stages"),
    [(library_models.lora, 3), (library_models.gpt2, 2), (library_models.llama, 2)],
)
@pytest.mark.first(1)
def test_it_sees_the_latest_weights_and_changes_nothing_in_training(build, stages):
    tidy = [generate, generate_by_chance, sample_by_hand]
    untidy = [generate_with_a_static_cache, partial(sample_by_hand, leaves_cache=True)]
    model, plain = seeded(build), seeded(build)
    with tugline.Pipeline(model, own_loss, sgd(model), stages=stages) as pipe:
        found = train_and_sample(model, pipe.step, tidy)
        # peft's first `generate` leaves an attribute on the model.
        assert pipe._programs._captures <= 1 + (build is library_models.lora)
        found += train_and_sample(model, pipe.step, untidy)
    assert_close(found, in_plain_pytorch(plain, tidy) + in_plain_pytorch(plain, untidy))
    assert_close(model.state_dict(), plain.state_dict())


class Cached(nn.Module):
    """It keeps a KV cache in a buffer, which only sampling uses."""

    def __init__(self):
        super().__init__()
        self.body = MLP.model()
        self.register_buffer("cache", torch.zeros(512, 16), persistent=False)

    def forward(self, x, position=None):
        if position is None:
            return self.body(x)
        self.cache[position] = self.body(x)
        return self.cache[: position + 1].mean(0)


def test_a_cache_in_a_buffer_stays_with_the_caller():
    model, plain = Cached(), Cached()
    optimizer = sgd(plain)
    with tugline.Pipeline(model, MLP.loss_fn, sgd(model), stages=2) as pipe:
        for position, batch in enumerate(MLP.batches(4)):
            pipe.step(batch)
            plain_step(plain, MLP.loss_fn, optimizer, batch, 1)
            with torch.no_grad():
                assert_close(*(each(batch[0][0], position) for each in (model, plain)))
        assert pipe._programs._captures == 1


def llama_on_meta():
    with torch.device("meta"):
        model = library_models.llama()
    model.model.rotary_emb = type(model.model.rotary_emb)(model.config)
    return model


def test_a_model_on_the_meta_device(tmp_path):
    def last_logits(model, batch):
        return model(batch["ids"]).logits.index_select(1, batch["last"])[:, 0]

    def on_the_stages(_):
        ids, found = nn.functional.pad(PROMPT, (0, 3)), []
        for end in range(3, 6):
            found.append(pipe.evaluate({"ids": ids, "last": torch.tensor(end - 1)}, last_logits))
            ids[:, end] = found[-1].argmax(-1)
        return found

    def gathered(model):
        for use in (partial(model, PROMPT), partial(generate, model)):
            with pytest.raises(tugline.ConfigError, match="gathered_weights"):
                use()
        with pipe.gathered_weights():
            return generate(model)

    plain, model = seeded(library_models.llama), llama_on_meta()
    plain.save_pretrained(tmp_path)
    with tugline.Pipeline(model, own_loss, sgd(model), stages=2, weights=tmp_path) as pipe:
        assert_close(gathered(model), generate(plain))
        found = train_and_sample(model, pipe.step, [gathered, on_the_stages])
        assert pipe._programs._captures == pipe._evaluation._outputs._captures == 1
    assert_close(found, in_plain_pytorch(plain, [generate, sample_by_hand]))
    assert all(type(p) is nn.Parameter and p.is_meta for p in model.parameters())


def test_meta_weights_give_no_garbage_and_gathered_ones_are_only_lent(tmp_path):
    def build():
        return nn.Sequential(nn.Linear(16, 16, bias=False))

    plain, [batch] = build(), MLP.batches(1)
    save_file(plain.state_dict(), tmp_path / "model.safetensors")
    with torch.device("meta"):
        model = build()
    with tugline.Pipeline(model, MLP.loss_fn, sgd(model), stages=1, weights=tmp_path) as pipe:
        for use in (model, lambda x: x @ model[0].weight.T):
            with pytest.raises(tugline.ConfigError, match="only the stages have their values"):
                use(batch[0])
        pipe.step(batch)
        before = pipe.state_dict()
        for misuse, message in (
            (lambda: pipe.step(batch), "inside its own"),
            (pipe.close, "inside its own"),
            (lambda: nn.init.zeros_(model[0].weight), r"0\.weight was changed"),
        ):
            with pytest.raises(tugline.ConfigError, match=message), pipe.gathered_weights():
                misuse()
        torch.testing.assert_close(pipe.state_dict(), before, rtol=0, atol=0)
