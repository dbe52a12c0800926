"""Scripts that were written for CUDA, against the same scripts in eager PyTorch on a real GPU."""

import copy
import functools

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers
from safetensors.torch import save_file
from torch import nn
from torch.utils._pytree import tree_map_only
from torch.utils.checkpoint import checkpoint

import library_models
import models
import tugline
from library_models import CASES, language_model, padded_tokens, tokens
from models import MLP, RESNET, TIED, Case, Wired, class_loss, regression, sentences

pytestmark = [
    pytest.mark.cuda,
    pytest.mark.usefixtures("cuda_gpu"),
    pytest.mark.timeout(120, method="thread"),
]

# Enough for the last ones to be replayed from CUDA graphs.
STEPS = 6


@pytest.fixture(autouse=True)
def full_precision():
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield


def sgd(parameters):
    # Gently, or the ResNets would diverge, and amplify every rounding.
    return torch.optim.SGD(parameters, lr=0.005, momentum=0.9)


def on_gpu(batch):
    batch = dict(batch) if isinstance(batch, transformers.BatchEncoding) else batch
    return tree_map_only(torch.Tensor, torch.Tensor.cuda, batch)


def eager(model, loss_fn, optimizer, batches):
    losses = []
    for batch in batches:
        optimizer.zero_grad()
        loss = loss_fn(model, on_gpu(batch))
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


def flat(model):
    return torch.cat([t.detach().cpu().double().flatten() for t in model.state_dict().values()])


def assert_trains_alike(case, batches=None, tolerance=2e-3, is_moved=False, **keywords):
    """The tolerance is a part of how far the weights have come."""
    batches = batches or case.batches(STEPS)
    model, plain = case.model(), case.model().cuda()
    start = flat(model)
    expected = eager(plain, case.loss_fn, sgd(plain.parameters()), batches)
    if is_moved:
        keywords["device"] = "cuda"
    else:
        model, batches = model.cuda(), [on_gpu(batch) for batch in batches]
    with tugline.Pipeline(model, case.loss_fn, sgd(model.parameters()), **keywords) as pipe:
        losses = [pipe.step(batch) for batch in batches]
    assert losses == pytest.approx(expected, rel=tolerance)
    assert (flat(model) - flat(plain)).norm() < tolerance * (flat(plain) - start).norm()


def autocasting(case, device="cuda", dtype=torch.bfloat16):
    def loss_fn(model, batch):
        with torch.autocast(device, dtype):
            return case.loss_fn(model, batch)

    return Case(case.build, case.batch, loss_fn)


def tokens_with_ones(rows):
    return dict(tokens(rows)) | {"attention_mask": torch.ones(rows, 10, dtype=torch.int64)}


LIBRARY = CASES | {
    "gpt2 sdpa": language_model(library_models.gpt2, tokens),
    "llama sdpa": language_model(library_models.llama),
    "llama ones": language_model(library_models.llama, tokens_with_ones),
    "bert sdpa": language_model(library_models.bert),
    "bert ones": language_model(library_models.bert, tokens_with_ones),
    "tied": TIED,
}
# T5 has large gradients, and the ResNets normalise over a few pixels. Both amplify rounding.
STABLE = [name for name in LIBRARY if name != "t5" and "resnet" not in name]


@pytest.mark.parametrize("name", LIBRARY)
def test_float32(name):
    assert_trains_alike(LIBRARY[name], tolerance=2e-2 if name not in STABLE else 2e-3, stages=1)


@pytest.mark.parametrize("name", STABLE)
def test_autocast(name):
    assert_trains_alike(autocasting(LIBRARY[name]), tolerance=5e-2, stages=1)


@pytest.mark.parametrize("name", ["gpt2 sdpa", "llama ones", "bert sdpa", "lstm", "timm resnet"])
@pytest.mark.parametrize("is_moved", [False, True], ids=["on the gpu", "on the cpu"])
def test_two_stages(name, is_moved):
    tolerance = 2e-3 if name in STABLE else 2e-2
    assert_trains_alike(LIBRARY[name], None, tolerance, is_moved, stages=2, micro_batches=1)


@pytest.mark.parametrize("device", ["cuda", "cpu"])
def test_a_model_on_the_cpu_gets_the_autocast_rules_of_cuda(device):
    def logits(model, batch, device):
        with torch.autocast(device, torch.bfloat16):
            hidden = model(batch[0])
            return hidden, hidden.softmax(-1)

    model, batch = MLP.model(), MLP.batches(1)[0]
    expected = logits(copy.deepcopy(model).cuda(), on_gpu(batch), "cuda")
    with tugline.Pipeline(model, MLP.loss_fn, sgd(model.parameters()), device="cuda") as pipe:
        results = pipe.evaluate(batch, functools.partial(logits, device=device))
    assert [result.dtype for result in results] == [torch.bfloat16, torch.float32]
    torch.testing.assert_close(on_gpu(results), expected, rtol=2e-2, atol=2e-3)


def test_a_model_on_the_meta_device(tmp_path):
    plain, case = TIED.model().cuda(), autocasting(TIED)
    save_file({k: t.cpu() for k, t in plain.state_dict().items()}, tmp_path / "model.safetensors")
    with torch.device("meta"):
        model = TIED.model()
    options = {"device": "cuda", "weights": tmp_path}
    with tugline.Pipeline(model, case.loss_fn, sgd(model.parameters()), **options) as pipe:
        losses = [pipe.step(batch) for batch in case.batches()]
    expected = eager(plain, case.loss_fn, sgd(plain.parameters()), case.batches())
    assert losses == pytest.approx(expected, rel=1e-2)


def test_batches_that_the_loss_moves_itself():
    def loss_fn(model, batch):
        x, y = batch[0].cuda(), batch[1].to("cuda", non_blocking=True)
        scale = torch.tensor([0.5], device="cuda") * torch.arange(16).cuda()
        return F.mse_loss(model(x) * scale, y) * torch.tensor(0.1)

    model, plain = MLP.model().cuda(), MLP.model().cuda()
    with tugline.Pipeline(model, loss_fn, sgd(model.parameters())) as pipe:
        losses = [pipe.step(batch) for batch in MLP.batches(STEPS)]
    expected = eager(plain, loss_fn, sgd(plain.parameters()), MLP.batches(STEPS))
    assert losses == pytest.approx(expected, rel=1e-4)


class Recurrent(nn.Module):
    def __init__(self, kind, **options):
        super().__init__()
        self.embed, self.rnn = nn.Embedding(50, 16), kind(16, 24, 2, **options)
        self.head = nn.Linear(options.get("proj_size", 24), 50)

    def forward(self, ids):
        self.rnn.flatten_parameters()
        output, end = self.rnn(self.embed(ids))
        return self.head(output + end[0].mean())


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (nn.GRU, {"batch_first": True}),
        (nn.RNN, {"nonlinearity": "relu", "bias": False}),
        (nn.LSTM, {"proj_size": 8}),
        # Too little to drop anything, but it parts the layers.
        (nn.LSTM, {"dropout": 1e-9}),
    ],
)
def test_recurrent_modules(kind, options):
    assert_trains_alike(Case(lambda: Recurrent(kind, **options), sentences, class_loss), stages=1)


@pytest.mark.parametrize("dtype", [None, torch.bfloat16], ids=["efficient", "flash"])
def test_dropout_is_the_same_with_and_without_graphs(dtype, monkeypatch):
    case = Case(lambda: models.Transformer(dropout=0.3), sentences, class_loss)
    case, runs = autocasting(case) if dtype else case, []
    for graphs in "01":
        monkeypatch.setenv("TUGLINE_CUDA_GRAPHS", graphs)
        model, batch = case.model().cuda(), on_gpu(case.batches(1)[0])
        with tugline.Pipeline(model, case.loss_fn, sgd(model.parameters()), seed=3) as pipe:
            runs.append([pipe.step(batch) for _ in range(8)])
    assert runs[0] == pytest.approx(runs[1], rel=1e-3)
    assert runs[0][-1] < runs[0][0]


def test_a_recording_that_fails_leaves_torch_as_it_was():
    def wiring(model, x):
        # It reads its value back to the host, which no graph can record.
        x = x.index_fill(1, torch.arange(2, device=x.device), x.mean())
        return model.c(model.b(model.a(x).tanh()).tanh())

    assert_trains_alike(regression(lambda: Wired(wiring)), stages=1)
    torch.cuda.empty_cache()
    assert torch.rand(8, device="cuda").max() < 1


def test_lengths_that_change():
    def ones(length):
        ids = torch.randint(3, library_models.WORDS, (4, length))
        return {"input_ids": ids, "labels": ids, "attention_mask": torch.ones_like(ids)}

    batches = [*map(ones, (5, 6, 7, 9, 12, 4)), padded_tokens(4), ones(8)]
    assert_trains_alike(LIBRARY["llama ones"], batches, stages=1)


def test_checkpointed_layers():
    def wiring(model, x):
        return model.c(checkpoint(lambda h: model.b(h).tanh(), model.a(x), use_reentrant=False))

    assert_trains_alike(autocasting(regression(lambda: Wired(wiring))), tolerance=5e-2)


@torch.library.custom_op("tugline_tests::gpu_double", mutates_args=(), device_types="cuda")
def gpu_double(x: torch.Tensor) -> torch.Tensor:
    assert x.is_cuda
    return 2 * x


gpu_double.register_fake(torch.empty_like)
gpu_double.register_autograd(lambda ctx, gradient: 2 * gradient)


@pytest.mark.parametrize("stages", [1, 2])
def test_python_code_gets_its_tensors_where_the_script_has_them(stages):
    class Cube(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, power):
            assert (x.is_cuda, power.is_cpu) == (True, True)
            ctx.save_for_backward(x)
            return torch.from_numpy(np.power(x.detach().cpu().numpy(), power.numpy())).cuda()

        @staticmethod
        def backward(ctx, gradient):
            return 3 * gradient * ctx.saved_tensors[0] ** 2, None

    def wiring(model, x):
        return model.c(gpu_double(model.b(Cube.apply(model.a(x), torch.tensor([3.0])))))

    assert_trains_alike(regression(lambda: Wired(wiring)), stages=stages)


@pytest.mark.parametrize(
    "make",
    [
        torch.optim.AdamW,
        functools.partial(torch.optim.AdamW, fused=True),
        functools.partial(torch.optim.Adam, capturable=True),
        torch.optim.NAdam,
    ],
    ids=["plain", "fused", "capturable", "python"],
)
def test_the_script_goes_on_with_its_own_optimizer(make):
    batches, model, plain = MLP.batches(6), MLP.model().cuda(), MLP.model().cuda()
    expected = eager(plain, MLP.loss_fn, make(plain.parameters()), batches)
    optimizer = make(model.parameters())
    losses = eager(model, MLP.loss_fn, optimizer, batches[:2])
    with tugline.Pipeline(model, MLP.loss_fn, optimizer) as pipe:
        losses += [pipe.step(on_gpu(batch)) for batch in batches[2:4]]
    losses += eager(model, MLP.loss_fn, optimizer, batches[4:])
    assert losses == pytest.approx(expected, rel=1e-4)
    torch.testing.assert_close(model.state_dict(), plain.state_dict(), rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize("recovers", [False, True])
def test_checkpoints_and_saved_weights(tmp_path, recovers):
    batches = [on_gpu(batch) for batch in RESNET.batches(4)]
    runs = []
    for is_first in (True, False):
        model = RESNET.model().cuda()
        recovery = tugline.Recovery(tmp_path / str(is_first), every=1) if recovers else None
        with tugline.Pipeline(
            model, class_loss, torch.optim.Adam(model.parameters()), recovery=recovery
        ) as pipe:
            if is_first:
                pipe.step(batches[0])
                pipe.save(tmp_path / "saved")
            else:
                pipe.load(tmp_path / "saved")
            runs.append([pipe.step(batch) for batch in batches[1:]])
            pipe.save_weights(tmp_path / "weights")
            outputs = pipe.evaluate(batches[0], lambda model, batch: model(batch[0]))
        torch.testing.assert_close(outputs, model.eval()(batches[0][0]), rtol=1e-3, atol=1e-4)
    assert runs[0] == pytest.approx(runs[1], rel=1e-3)


def test_one_gpu_holds_the_weights_once():
    model = nn.Linear(4096, 4096, bias=False).cuda()
    batch = torch.randn(2, 2, 4096).cuda().unbind()
    before = torch.cuda.memory_allocated()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with tugline.Pipeline(model, MLP.loss_fn, optimizer, stages=1) as pipe:
        pipe.step(batch)
        # The gradient, and cuBLAS's workspace.
        assert torch.cuda.memory_allocated() - before < 1.75 * model.weight.nbytes


def test_an_export_from_a_gpu_is_served_on_the_cpu(tmp_path):
    def wiring(model, x):
        return model.b(model.a(x) + torch.arange(16, device="cuda") * torch.tensor(0.1).cuda())

    model, x = Wired(wiring).cuda(), torch.randn(4, 16).cuda()
    tugline.export(model, {"x": x}, tmp_path)
    served = tugline.DistModel(tugline.DistModelConfig(model_dir=str(tmp_path)))
    served.init()
    (output,) = served.run([tugline.DistModelTensor(x.cpu().numpy(), "x")])
    torch.testing.assert_close(torch.from_numpy(output.as_ndarray()).cuda(), model(x))


def test_a_program_from_a_model_on_a_gpu():
    model, batch = MLP.model().cuda(), on_gpu(MLP.batches(1)[0])
    program = tugline.capture(model, MLP.loss_fn, batch, sgd(model.parameters()))
    feed = dict(zip(program.feeds, batch, strict=True))
    (loss,) = program.run(program.new_scope(), feed, ["loss"], device="cuda")
    torch.testing.assert_close(loss, MLP.loss_fn(model, batch))
