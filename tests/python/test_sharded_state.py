"""Replicas divide gradients, optimiser state and weights, and a step still means the same."""

from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import save_file
from torch import nn
from torch.utils.checkpoint import checkpoint

import library_models
import models
import tugline
from library_models import language_model
from models import RESNET, Case
from reference import Twins, assert_same_bits, pipeline, plain_step, sgd

pytestmark = [pytest.mark.timeout(90), pytest.mark.filterwarnings("ignore:Sparse invariant")]

WIDE = {"hidden_size": 128, "intermediate_size": 160, "num_hidden_layers": 2, "vocab_size": 161}
HEADS = {"num_attention_heads": 4}


def llama():
    config = transformers.LlamaConfig(num_key_value_heads=2, **WIDE, **HEADS)
    return transformers.LlamaForCausalLM(config)


def gpt2():
    no_dropout = {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}
    sizes = {"vocab_size": 161, "n_positions": 16, "n_embd": 128, "n_layer": 2, "n_head": 4}
    config = transformers.GPT2Config(bos_token_id=0, eos_token_id=0, **sizes, **no_dropout)
    return transformers.GPT2LMHeadModel(config)


def bert():
    no_dropout = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    return transformers.BertForMaskedLM(transformers.BertConfig(**WIDE, **HEADS, **no_dropout))


def mixtral():
    config = transformers.MixtralConfig(num_key_value_heads=2, num_local_experts=3, **WIDE, **HEADS)
    return transformers.MixtralForCausalLM(config)


def convolutions():
    layers = nn.Conv2d(3, 48, 3, 4), nn.ReLU(), nn.Conv2d(48, 48, 3, 2), nn.Flatten()
    return nn.Sequential(*layers, nn.Linear(432, 5)).to(memory_format=torch.channels_last)


CASES = {build.__name__: language_model(build) for build in (gpt2, llama, bert, mixtral)} | {
    "lora": language_model(library_models.lora),
    "channels last": Case(convolutions, library_models.pictures, models.class_loss),
}
WIDE_MLP = Case(
    lambda: nn.Sequential(nn.Linear(16, 131), nn.Tanh(), nn.Linear(131, 131), nn.Linear(131, 16)),
    models.vectors,
    models.regression_loss,
)


def adamw(parameters):
    # A larger eps keeps a gradient that is only rounding from moving its weight.
    return torch.optim.AdamW(parameters, lr=1e-2, eps=1e-4)


def assert_close(actual, expected):
    # The micro-batches' gradients are added up in other groups.
    torch.testing.assert_close(actual, expected, rtol=1e-3, atol=2e-5)


def fast_pipeline(model, case, optimizer, **keywords):
    defaults = {"stages": 1, "replicas": 2, "numerics": "fast", "threads": 1}
    return pipeline(model, case.loss_fn, optimizer, **defaults | keywords)


@pytest.mark.first(2)
@pytest.mark.covering
@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("shard_weights", [True, False])
@pytest.mark.parametrize(
    "keywords",
    [
        {"stages": 2, "schedule": "1f1b", "recompute": True},
        {"replicas": 3, "micro_batches": "auto"},
        {"stages": 2, "schedule": "zero_bubble"},
        {"stages": 2, "schedule": "interleaved"},
    ],
    ids=str,
)
def test_every_layout_gives_the_scripts_weights_gradients_and_moments(
    name, shard_weights, keywords
):
    case = CASES[name]
    model, plain = case.model(), case.model()
    optimizer, plain_optimizer = adamw(model.parameters()), adamw(plain.parameters())
    keywords = keywords | {"shard_weights": shard_weights, "clip_grad_norm": 0.5}
    with fast_pipeline(model, case, optimizer, **keywords) as pipe:
        for batch in case.batches(2, rows=7):
            plain_optimizer.zero_grad()
            (loss := case.loss_fn(plain, batch)).backward()
            norm = nn.utils.clip_grad_norm_(plain.parameters(), 0.5)
            plain_optimizer.step()
            assert_close(pipe.step(batch), loss.item())
            assert_close(pipe.metrics["grad_norm"], norm.item())
        gradients = {n: p.grad for n, p in plain.named_parameters() if p.grad is not None}
        assert_close(pipe.grad_norms(), {n: g.norm().item() for n, g in gradients.items()})
        assert_close({n: model.get_parameter(n).grad for n in gradients}, gradients)
    assert_close(model.state_dict(), plain.state_dict())
    assert_close(optimizer.state_dict()["state"], plain_optimizer.state_dict()["state"])


@pytest.mark.first(1)
@pytest.mark.parametrize("shard_weights", [False, True])
def test_each_replica_holds_a_share(shard_weights):
    model = nn.Sequential(*(nn.Linear(1024, 1024) for _ in range(24)))
    weights_mb = 24 * 4
    case = Case(None, None, lambda m, x: m(x).square().mean())
    keywords = {"replicas": 3, "shard_weights": shard_weights, "micro_batches": 6}
    with fast_pipeline(model, case, adamw(model.parameters()), **keywords) as pipe:
        idle = resident_mb(pipe.nodes[2].pid, "VmRSS")
        for _ in range(2):
            pipe.step(torch.randn(6, 1024))
        held = resident_mb(pipe.nodes[2].pid, "VmRSS") - idle
    shares = (4 if shard_weights else 6) / 3
    # The buckets in flight and the kernels' code come on top, but no fourth whole copy's worth.
    assert shares * weights_mb < held < shares * weights_mb + 64


def resident_mb(pid, field):
    status = Path(f"/proc/{pid}/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in status if line.startswith(field)) / 1024


class Reused(nn.Module):
    """Each reentrant checkpoint adds to the shared layer's gradient by itself."""

    def __init__(self):
        super().__init__()
        self.first, self.shared = nn.Linear(16, 16), nn.Linear(16, 16)

    def forward(self, x):
        x = self.first(x)
        for _ in range(2):
            x = checkpoint(self.shared, x.tanh(), use_reentrant=True)
        return x


def sparse_embedding():
    return nn.Sequential(nn.Embedding(50, 16, sparse=True), models.mlp(2))


def spectral():
    return nn.Sequential(nn.utils.spectral_norm(nn.Linear(16, 64)), nn.Tanh(), nn.Linear(64, 16))


def rmsprop(parameters):
    return torch.optim.RMSprop(parameters, lr=1e-3)


EXACT_CASES = {
    "tied": (
        Case(lambda: models.Transformer(tied=True), models.sentences, models.class_loss),
        adamw,
    ),
    "batch norm": (RESNET, sgd),
    "spectral norm": (models.regression(spectral), sgd),
    "Python optimiser": (WIDE_MLP, rmsprop),
    "sparse": (Case(sparse_embedding, models.sentences, lambda m, b: m(b[0]).square().mean()), sgd),
    "reentrant": (models.regression(Reused), sgd),
    "bfloat16": (
        Case(
            lambda: WIDE_MLP.build().bfloat16(),
            lambda n: (torch.randn(n, 16).bfloat16(),) * 2,
            models.regression_loss,
        ),
        adamw,
    ),
}


@pytest.mark.first(3)
@pytest.mark.covering
@pytest.mark.parametrize("name", EXACT_CASES)
@pytest.mark.parametrize(
    "keywords",
    [
        {"stages": 1, "replicas": 3, "shard_weights": False},
        {"stages": 2, "replicas": 2, "shard_weights": True},
        {"stages": 1, "replicas": 2, "shard_weights": True},
    ],
    ids=str,
)
def test_exact_has_the_bits_of_the_plain_loop_for_any_number_of_replicas(name, keywords):
    case, make_optimizer = EXACT_CASES[name]
    with Twins(case, make_optimizer, micro_batches=5, **keywords) as twins:
        for batch in case.batches(3, rows=10):
            twins.step(batch)
        twins.check()


def test_exact_clips_and_drops_out_as_one_replica_does():
    case = Case(lambda: models.Transformer(dropout=0.3), models.sentences, models.class_loss)

    def train(replicas):
        model = case.model()
        keywords = {"stages": 1, "replicas": replicas, "seed": 7, "clip_grad_norm": 0.1}
        with pipeline(model, case.loss_fn, adamw(model.parameters()), **keywords) as pipe:
            results = [(pipe.step(batch), pipe.metrics) for batch in case.batches(3)]
        return results, model.state_dict()

    (one_results, one), (three_results, three) = train(1), train(3)
    assert three_results == one_results
    assert_same_bits(three, one)


def test_a_failure_in_any_replica_is_undone_while_the_others_wait_for_its_weights():
    case = CASES["gpt2"]
    model, plain = case.model(), case.model()
    optimizer = sgd(plain.parameters())
    keywords = {"stages": 2, "shard_weights": True}
    with fast_pipeline(model, case, sgd(model.parameters()), **keywords) as pipe:
        for batch, (key, row) in zip(
            case.batches(3, rows=8),
            [("input_ids", 0), ("input_ids", 7), ("labels", 5)],
            strict=True,
        ):
            wrong = {name: tensor.clone() for name, tensor in batch.items()}
            wrong[key][row, 1] = 999
            with pytest.raises(tugline.OpError):
                pipe.step(transformers.BatchEncoding(wrong))
            assert_close(pipe.step(batch), plain_step(plain, case.loss_fn, optimizer, batch, 1))
    assert_close(model.state_dict(), plain.state_dict())


class EitherOrder(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(1024, 1024) for _ in range(3))

    def forward(self, x, order):
        for index in order:
            x = self.layers[index](x).tanh()
        return x


def test_replicas_may_run_programs_that_use_other_weights_in_another_order():
    case = Case(EitherOrder, None, lambda model, batch: model(*batch).square().mean())
    model, plain = case.model(), case.model()
    batches = [(torch.randn(2, 1024), order) for order in ((0, 1, 2), (2, 0), (1,))]
    with fast_pipeline(model, case, sgd(model.parameters()), shard_weights=True) as pipe:
        pipe.step(micro_batches=batches)
    (sum(case.loss_fn(plain, batch) for batch in batches) / 3).backward()
    sgd(plain.parameters()).step()
    assert_close(model.state_dict(), plain.state_dict())


def test_divided_state_is_read_written_saved_and_loaded_as_a_whole(tmp_path):
    plain, batches = WIDE_MLP.model(), WIDE_MLP.batches(3)
    plain_optimizer = adamw(plain.parameters())
    save_file(plain.state_dict(), tmp_path / "in.safetensors")
    with torch.device("meta"):
        empty = WIDE_MLP.build()
    keywords = {"shard_weights": True, "weights": tmp_path / "in.safetensors"}
    with fast_pipeline(empty, WIDE_MLP, adamw(empty.parameters()), **keywords) as pipe:
        assert_close(pipe.evaluate(batches[0]), WIDE_MLP.loss_fn(plain, batches[0]).item())
        pipe.step(batches[0])
        pipe.save(tmp_path / "saved")
    plain_step(plain, WIDE_MLP.loss_fn, plain_optimizer, batches[0], 1)

    model = WIDE_MLP.build()
    optimizer = adamw(model.parameters())
    with fast_pipeline(model, WIDE_MLP, optimizer, replicas=3, shard_weights=True) as pipe:
        pipe.load(tmp_path / "saved")
        for batch in batches[1:]:
            pipe.step(batch)
            plain_step(plain, WIDE_MLP.loss_fn, plain_optimizer, batch, 1)
            for each, its_optimizer in ((model, optimizer), (plain, plain_optimizer)):
                with torch.no_grad():
                    each[2].weight[100] *= 2
                its_optimizer.state[each[2].weight]["exp_avg"][50:].zero_()
    assert_close(model.state_dict(), plain.state_dict())


def test_a_layer_may_be_replaced_by_a_larger_one():
    model, plain = WIDE_MLP.model(), WIDE_MLP.model()
    optimizers = [torch.optim.SGD(each.parameters(), 0.1) for each in (model, plain)]
    with fast_pipeline(model, WIDE_MLP, optimizers[0], shard_weights=True) as pipe:
        for batch in WIDE_MLP.batches(2):
            pipe.step(batch)
            plain_step(plain, WIDE_MLP.loss_fn, optimizers[1], batch, 1)
            for each, optimizer in zip((model, plain), optimizers, strict=True):
                torch.manual_seed(2)
                each[2], each[3] = nn.Linear(131, 200), nn.Linear(200, 16)
                optimizer.add_param_group({"params": each[2:].parameters()})
    assert_close(model.state_dict(), plain.state_dict())


class Normalised(torch.optim.Optimizer):
    def __init__(self, parameters):
        super().__init__(parameters, {})

    @torch.no_grad()
    def step(self):
        parameters = self.param_groups[0]["params"]
        norm = torch.stack([each.grad.norm() for each in parameters]).norm()
        for each in parameters:
            each -= 0.1 * each.grad / norm


def test_an_optimizer_that_needs_all_gradients_gets_them():
    with Twins(WIDE_MLP, Normalised, stages=1, replicas=2, shard_weights=True) as twins:
        for batch in WIDE_MLP.batches(2):
            twins.step(batch)


class FailsLate(torch.optim.Optimizer):
    def __init__(self, parameters):
        super().__init__(parameters, {})

    def step(self):
        if any(each.shape == (131, 16) for each in self.param_groups[0]["params"]):
            raise ValueError("too tall")


@pytest.mark.long
def test_an_update_that_fails_in_one_replica_ends_the_job():
    model = WIDE_MLP.model()
    pipe = fast_pipeline(model, WIDE_MLP, FailsLate(model.parameters()))
    with pytest.raises(tugline.OpError, match=r"(?s)too tall.*already updated their weights"):
        pipe.step(WIDE_MLP.batches(1)[0])
    with pytest.warns(UserWarning, match="nothing was written back"):
        pipe.close()
