"""`precision="bfloat16"` and 16-bit models, beside a script that keeps its own master weights."""

import copy
import os
import platform
import re
import signal
import subprocess
import sys

import pytest
import torch
from safetensors.torch import save_file
from torch import nn
from torch.optim import SGD, AdamW

import hf_trainers
import library_models
import mixed_precision
import tugline
import tugline.hf
from mixed_precision import (
    BFLOAT16,
    FLOAT16,
    FLOAT32,
    MASTER,
    MIXED,
    OPTIMIZERS,
    OWN_CASES,
    Script,
    assert_trains_like_the_script,
    in_dtype,
    masters_of,
    relu_mlp,
    train,
)
from models import MLP, RESNET, TIED, Case, class_loss, sentences
from reference import assert_same_bits, distance, pipeline, sgd

WITHOUT_BFLOAT16 = {
    "ATEN_CPU_CAPABILITY": "avx2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
}


@pytest.mark.covering
@pytest.mark.parametrize("dtype", [FLOAT32, BFLOAT16], ids=str)
@pytest.mark.parametrize("optimizer", ["adamw", "python", "sgd"])
@pytest.mark.parametrize(
    "keywords",
    [{"stages": 2}, {"stages": 1, "recompute": True}, {"stages": 2, "clip_grad_norm": 0.1}],
    ids=["stages", "recompute", "clipped"],
)
def test_exact_numerics_give_the_bits_of_the_script(dtype, optimizer, keywords):
    case, make = in_dtype(TIED, dtype), OPTIMIZERS[optimizer]
    script = Script(case, make, clip=keywords.get("clip_grad_norm"))
    expected = [script.step(batch) for batch in case.batches(3)]
    model, ours, losses = train(case, make, **keywords)
    assert losses == expected
    assert_same_bits(model.state_dict(), script.model.state_dict())
    assert_same_bits(masters_of(model, ours), script.masters)
    assert {
        v.dtype for state in ours.state.values() for v in state.values() if torch.is_tensor(v)
    } == {FLOAT32}


@pytest.mark.first(1)
@pytest.mark.covering
@pytest.mark.parametrize("dtype", [FLOAT32, BFLOAT16], ids=str)
@pytest.mark.parametrize("shard_weights", [False, True])
@pytest.mark.parametrize("optimizer", ["adamw", "python"])
def test_replicas_give_the_same_bits(dtype, shard_weights, optimizer):
    case, make = in_dtype(CASES["shared"], dtype), OPTIMIZERS[optimizer]
    script = Script(case, make)
    for batch in case.batches(3):
        script.step(batch)
    model, ours, _ = train(case, make, stages=1, replicas=2, shard_weights=shard_weights)
    assert_same_bits(model.state_dict(), script.model.state_dict())
    assert_same_bits(masters_of(model, ours), script.masters)


@pytest.mark.first(1)
@pytest.mark.covering
@pytest.mark.parametrize("dtype", [FLOAT32, BFLOAT16], ids=str)
@pytest.mark.parametrize(
    "layout",
    [
        {"stages": 2, "replicas": 2, "shard_weights": True},
        {"stages": 1, "replicas": 3, "shard_weights": False},
        {"stages": 2, "tensor_parallel": 2, "schedule": "zero_bubble"},
    ],
    ids=["sharded", "replicas", "tensor"],
)
def test_other_layouts_train_like_the_script(dtype, layout):
    assert_trains_like_the_script(in_dtype(TIED, dtype), clip_grad_norm=1.0, **layout)


@pytest.mark.first(1)
@pytest.mark.parametrize("dtype", [FLOAT32, BFLOAT16], ids=str)
@pytest.mark.parametrize("layout", [{"stages": 2}, {"stages": 1, "replicas": 2}], ids=str)
def test_a_large_tied_head_trains_like_the_script(dtype, layout):
    def build():
        model = nn.Sequential(nn.Embedding(2048, 16), nn.Linear(16, 16), nn.Linear(16, 2048))
        model[2].weight = model[0].weight
        return model.to(dtype)

    case = Case(build, lambda rows: torch.randint(2048, (2, rows, 48)).unbind(), class_loss)
    assert_trains_like_the_script(case, **layout)


def test_a_weight_is_cast_once_a_step(tmp_path, monkeypatch):
    monkeypatch.setenv("TUGLINE_DUMP_PASSES", str(tmp_path))
    train(CASES["shared"], steps=1, split=["c"], numerics="fast")
    listings = "".join(path.read_text() for path in tmp_path.glob("*-choose_matmul.txt"))
    # Both stages use the layer `a`.
    layers = re.findall(r"tugline::cast_\(\S+, (\w)\.weight\)", listings)
    assert sorted(layers) == ["a", "a", "b", "c"]
    assert not re.search(r"_to_copy\(\w\.(weight|bias),", listings)


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_the_fast_update_is_the_optimizers_own(optimizer):
    """The gradients of this loss are exact, so only the updates can differ."""
    case = Case(
        lambda: nn.Linear(19, 7, bias=False, dtype=BFLOAT16),
        lambda rows: torch.randn(1, 7, 19, dtype=BFLOAT16),
        lambda model, batch: (model.weight * batch).float().sum(),
    )
    make = OPTIMIZERS[optimizer]
    script = Script(case, make, pieces=1)
    for batch in case.batches(4):
        script.step(batch)
    model, ours, _ = train(case, make, 4, stages=1, micro_batches=1, numerics="fast")
    torch.testing.assert_close(masters_of(model, ours), script.masters)
    assert torch.equal(model.weight, ours.state[model.weight][MASTER].to(BFLOAT16))


CASES = OWN_CASES | {
    "llama": library_models.language_model(
        library_models.llama, lambda rows: dict(library_models.tokens(rows))
    ),
    **{name: library_models.CASES[name] for name in ("gpt2", "bert", "lora", "timm vit")},
}


@pytest.mark.first(4)
@pytest.mark.parametrize(
    ("name", "dtype"),
    [(name, dtype) for name in CASES for dtype in (BFLOAT16, FLOAT32)],
    ids=str,
)
def test_fast_numerics_train_like_the_script(name, dtype):
    assert_trains_like_the_script(in_dtype(CASES[name], dtype), stages=2, clip_grad_norm=1.0)


@pytest.mark.parametrize("dtype", [BFLOAT16, FLOAT32], ids=str)
def test_batch_norm_and_max_pooling_keep_their_statistics_and_dtypes(dtype):
    def build():
        layers = nn.Conv2d(3, 4, 3, bias=False), nn.BatchNorm2d(4), nn.MaxPool2d(2), nn.Flatten()
        return nn.Sequential(*layers, nn.Linear(196, 5))

    case = in_dtype(Case(build, RESNET.batch, class_loss), dtype)
    script = Script(case, pieces=1)
    model = assert_trains_like_the_script(case, script=script, stages=1, micro_batches=1)
    actual, expected = (dict(each.named_buffers()) for each in (model, script.model))
    torch.testing.assert_close(actual, expected, rtol=2e-2, atol=1e-3)


@pytest.mark.long
@pytest.mark.skipif(platform.machine() != "x86_64", reason="it limits the CPU to AVX2")
def test_a_cpu_without_16_bit_instructions_multiplies_in_float32(tmp_path):
    variables = os.environ | WITHOUT_BFLOAT16 | {"TUGLINE_DUMP_PASSES": str(tmp_path)}
    subprocess.run(
        [sys.executable, mixed_precision.__file__], env=variables, check=True, timeout=300
    )
    listings = "".join(path.read_text() for path in tmp_path.glob("*-widen_half_ops.txt"))
    results = re.findall(r"(\w+)\[[^][]*\] = aten::(?:convolution|mm|addmm|_scaled_dot)", listings)
    assert set(results) == {"float32"}


@pytest.mark.parametrize("dtype", [BFLOAT16, FLOAT16], ids=str)
def test_fast_numerics_sum_the_gradients_of_a_16_bit_model_in_float32(dtype):
    """Each term after the first is too small to change a 16-bit sum."""
    model = nn.Linear(1, 1, dtype=dtype)
    nn.init.zeros_(model.weight)
    small = torch.finfo(dtype).eps / 4
    batches = [torch.full((1, 1), value, dtype=dtype) for value in [64.0] + [64 * small] * 63]
    loss_fn = lambda model, batch: model(batch).float().sum()  # noqa: E731
    with pipeline(model, loss_fn, SGD(model.parameters(), 1), stages=1, numerics="fast") as pipe:
        pipe.step(micro_batches=batches)
        assert pipe.grad_norms()["weight"] == pytest.approx(1 + 63 * small, rel=1e-6)
    assert model.weight.item() == -(1 + 64 * small)


@pytest.mark.covering
@pytest.mark.parametrize("numerics", ["fast", "exact"])
@pytest.mark.parametrize(
    "kind", [SGD, type("OwnStep", (SGD,), {"step": lambda self: SGD.step(self)})]
)
def test_small_updates_add_up_and_a_write_to_the_weights_counts(kind, numerics):
    model = nn.Linear(2, 1, dtype=BFLOAT16)
    nn.init.ones_(model.weight)
    model.bias.requires_grad_(False)
    optimizer, batch = kind(model.parameters(), lr=2**-12), torch.ones(4, 2)
    loss_fn = lambda model, batch: model(batch).float().mean()  # noqa: E731
    with pipeline(model, loss_fn, optimizer, stages=1, numerics=numerics, **MIXED) as pipe:
        for step in range(32):
            if step == 4:
                assert model.weight.tolist() == [[1, 1]]
                model.weight.data[0, 1] = 0
            pipe.step(batch)
        assert model.weight.grad.dtype == BFLOAT16
    assert model.weight.tolist() == [[1 - 32 * 2**-12, -28 * 2**-12]]
    assert model.bias not in optimizer.state


@pytest.mark.first(1)
@pytest.mark.parametrize("optimizer", ["adamw", "python"])
def test_every_way_to_resume_keeps_the_master_weights(optimizer, tmp_path):
    case, make = in_dtype(MLP, BFLOAT16), OPTIMIZERS[optimizer]
    batches, (expected, its_optimizer, _) = case.batches(4), train(case, make, 4, stages=1)

    def opened(model, stages=1):
        optimizer = make(model.parameters())
        return pipeline(model, case.loss_fn, optimizer, stages=stages, **MIXED), optimizer

    pipe, _ = opened(case.model(), stages=2)
    with pipe:
        pipe.step(batches[0])
        pipe.save(tmp_path)
    pipe, first = opened(model := case.model())
    with pipe:
        pipe.load(tmp_path)
        pipe.step(batches[1])
    with pipeline(model, case.loss_fn, first, stages=1, **MIXED) as pipe:
        pipe.step(batches[2])
    pipe, second = opened(model)
    with pipe:
        second.load_state_dict(first.state_dict())
        pipe.step(batches[3])
    assert_same_bits(masters_of(model, second), masters_of(expected, its_optimizer))


@pytest.mark.parametrize("optimizer", ["adamw", "python"])
def test_an_optimizer_goes_from_one_precision_to_another(optimizer):
    case, make = in_dtype(MLP, BFLOAT16), OPTIMIZERS[optimizer]
    model, script = case.model(), Script(case, make)
    start, ours = copy.deepcopy(script.masters), make(model.parameters())
    for precision, batch in zip(
        ["bfloat16", None, "bfloat16", "plain", "bfloat16"], case.batches(5), strict=True
    ):
        script.step(batch)
        if precision == "plain":
            case.loss_fn(model, batch).backward()
            ours.step()
        else:
            with pipeline(
                model, case.loss_fn, ours, stages=1, numerics="fast", precision=precision
            ) as pipe:
                pipe.step(batch)
        moments = {v.dtype for v in ours.state[model[0].weight].values() if v.dim()}
        assert moments == {FLOAT32 if precision == "bfloat16" else BFLOAT16}
    # Two of the steps have rounded the weights.
    assert distance(masters_of(model, ours), script.masters) < 0.2 * distance(start, script.masters)


def test_a_model_on_the_meta_device_recovers_from_a_lost_node(tmp_path):
    case = in_dtype(MLP, BFLOAT16)
    save_file(case.model().state_dict(), weights := tmp_path / "model.safetensors")
    with torch.device("meta"):
        model = case.model()
    keywords = {"weights": weights, "recovery": tugline.Recovery(tmp_path / "saved", every=2)}
    script = Script(case, AdamW)
    with pipeline(
        model, case.loss_fn, AdamW(model.parameters()), stages=2, **MIXED | keywords
    ) as pipe:
        for step, batch in enumerate(case.batches(6)):
            if step == 3:
                os.kill(pipe.nodes[1].pid, signal.SIGKILL)
            assert pipe.step(batch) == script.step(batch)
        assert_same_bits(pipe.state_dict(), script.model.state_dict())


def test_evaluation_runs_under_autocast_and_sees_each_change_of_the_weights():
    model, script, (batch,) = MLP.model(), Script(MLP), MLP.batches(1)
    with pipeline(model, MLP.loss_fn, sgd(model.parameters()), stages=2, **MIXED) as pipe:
        for scale in (1, 0.5):
            pipe.step(batch)
            script.step(batch)
            for each in (model[-2].weight, *script.pairs[-2]):
                each.detach().mul_(scale)
            with torch.autocast("cpu", BFLOAT16):
                expected = script.model(batch[0])
            torch.testing.assert_close(pipe.evaluate(batch, lambda m, b: m(b[0])), expected)


def test_a_hook_sees_a_gradient_of_its_parameters_dtype():
    def build():
        model = relu_mlp().to(BFLOAT16)
        signs = torch.eye(16, dtype=BFLOAT16).neg()

        def negate(p):
            p.grad.copy_(p.grad @ signs)

        model[0].weight.register_post_accumulate_grad_hook(negate)
        return model

    case = Case(build, in_dtype(MLP, BFLOAT16).batch, MLP.loss_fn)
    assert_trains_like_the_script(case, stages=1, micro_batches=1)


def test_a_sparse_gradient_updates_the_master_weights():
    case = Case(
        lambda: nn.Sequential(nn.Embedding(50, 16, sparse=True), nn.Linear(16, 50)).to(BFLOAT16),
        sentences,
        class_loss,
    )
    assert_trains_like_the_script(case, stages=1)


def test_a_trainer_resumes_with_its_master_weights(tmp_path):
    def trained(folder, **keywords):
        changes = {"optim": "adamw_torch", "learning_rate": 1e-3, "save_strategy": "steps"}
        trainer = tugline.hf.Trainer(
            hf_trainers.Regressor().to(BFLOAT16),
            hf_trainers.arguments(tmp_path / folder, save_steps=2, **changes),
            train_dataset=hf_trainers.points(),
            pipeline={"stages": 1, "threads": 1} | MIXED,
        )
        trainer.train(**keywords)
        return masters_of(trainer.model, trainer.optimizer)

    whole = trained("whole")
    assert {master.dtype for master in whole.values()} == {FLOAT32}
    assert_same_bits(
        trained("rest", resume_from_checkpoint=str(tmp_path / "whole/checkpoint-2")), whole
    )


@pytest.mark.parametrize("precision", ["float16", BFLOAT16])
def test_another_precision_is_refused(precision):
    model = MLP.model()
    with pytest.raises(tugline.ConfigError, match="precision must be one of 'bfloat16', not"):
        tugline.Pipeline(model, MLP.loss_fn, sgd(model.parameters()), precision=precision)
