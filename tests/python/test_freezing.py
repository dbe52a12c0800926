"""Freezing rewrites a served model's programs, and they still give what eager PyTorch gives."""

import math
from collections import Counter

import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.nn import functional

import library_models
import tugline
import tugline_hooks
from tugline._base.native import core

PRODUCT, LOOKUP = "tugline::packed_matmul", "tugline::packed_lookup"


@pytest.fixture(autouse=True)
def seeded(monkeypatch):
    monkeypatch.delenv("TUGLINE_MATMUL", raising=False)
    torch.manual_seed(0)


class Model(nn.Module):
    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            setattr(self, name, nn.Parameter(part) if isinstance(part, torch.Tensor) else part)

    def forward(self, x):
        return self.function(self, x)


class Frozen:
    def __init__(self, model, example, folder, name="x"):
        self.model = model.eval()
        tugline.export(model, {name: example}, folder)
        exported = core.from_export_file((folder / core.EXPORT_FILE_NAME).read_bytes())
        self.variants = exported["variants"]
        self.free = [size.get("free") for size in exported["inputs"][0]["sizes"]]
        weights = {}
        for file in exported["weight_files"]:
            weights |= {key: tensor.clone() for key, tensor in load_file(folder / file).items()}
        programs = [part["program"] for part in self.variants + exported.get("decoders", [])]
        self.programs = tugline_hooks.FrozenPrograms(programs, weights)
        self.ops = self.ops_of(self.variant_for(example))

    def variant_for(self, x):
        sizes = dict(zip(self.free, x.shape, strict=True))
        for index, variant in enumerate(self.variants):
            ranges = variant.get("ranges", [])
            if all(
                r.get("least", 0) <= sizes[r["free"]] <= r.get("most", math.inf) for r in ranges
            ):
                return index
        raise AssertionError(f"no variant takes {x.shape}")

    def ops_of(self, index):
        return Counter(op["type"] for op in self.programs.program(index)["bodies"][0]["ops"])

    def held_bytes(self):
        memories = (weight.untyped_storage() for weight in self.programs.weights())
        return sum({memory.data_ptr(): memory.nbytes() for memory in memories}.values())

    def run(self, x):
        return self.programs.run(self.variant_for(x), [x])

    def check(self, x, **tolerances):
        with torch.no_grad():
            expected = self.model(x)
        expected = [expected] if isinstance(expected, torch.Tensor) else expected[:]
        expected = [each for each in expected if isinstance(each, torch.Tensor)]
        actual = self.run(x)
        torch.testing.assert_close(actual, expected, equal_nan=True, **tolerances)
        for ours, theirs in zip(actual, expected, strict=True):
            assert ours.is_contiguous() == theirs.is_contiguous()


def test_what_depends_only_on_weights_is_computed_once(tmp_path):
    model = Model(lambda m, x: x * (m.a.exp() + m.b.t()), a=torch.randn(4, 3), b=torch.randn(3, 4))
    frozen = Frozen(model, torch.randn(2, 4, 3), tmp_path)
    assert frozen.ops == {"aten::mul.Tensor": 1}
    assert frozen.held_bytes() == model.a.nbytes
    frozen.check(torch.randn(5, 4, 3), rtol=0, atol=0)


def test_a_constant_that_is_changed_or_returned_is_made_anew_for_each_request(tmp_path):
    model = Model(lambda m, x: ((m.a * 2).add_(x.sum(0)) + 1, m.a * 3), a=torch.randn(3))
    frozen = Frozen(model, torch.randn(2, 3), tmp_path)
    frozen.run(torch.randn(2, 3))[1].zero_()
    frozen.check(torch.randn(2, 3))


def test_a_constant_far_larger_than_its_weights_is_not_kept(tmp_path):
    model = Model(lambda m, x: x + m.a.outer(m.a).sum(), a=torch.randn(1024))
    frozen = Frozen(model, torch.randn(2, 3), tmp_path)
    assert frozen.held_bytes() <= model.a.nbytes
    frozen.check(torch.randn(2, 3))


def test_repeats_run_once_unless_their_argument_has_changed(tmp_path):
    def function(_, x):
        y = x + 1
        before = y.cos()
        y.mul_(2)
        return x.sin() * x.sin() + before * y.cos()

    x = torch.randn(4, 3)
    frozen = Frozen(Model(function), x, tmp_path)
    assert (frozen.ops["aten::sin"], frozen.ops["aten::cos"]) == (1, 2)
    frozen.check(x, rtol=0, atol=0)


SLOPE = math.sqrt(2 / math.pi)


@pytest.mark.parametrize(
    ("function", "is_gelu"),
    [
        (lambda x: 0.5 * x * (1.0 + torch.tanh(SLOPE * (x + 0.044715 * torch.pow(x, 3.0)))), True),
        (lambda x: 0.5 * x * (1 + torch.tanh(x * 0.7978845608 * (1 + 0.044715 * x * x))), True),
        (lambda x: x * 0.5 * (1.0 + torch.erf(x / math.sqrt(2))), True),
        (lambda x: 0.5 * x * (1.0 + torch.tanh(SLOPE * (x + 0.04 * x**3))), False),
        (lambda x: x.sin() * 0.5 * (1.0 + torch.erf(x / math.sqrt(2))), False),
    ],
)
def test_a_gelu_that_is_written_out_becomes_one_op(function, is_gelu, tmp_path):
    frozen = Frozen(Model(lambda _, x: function(x)), torch.randn(2, 50), tmp_path)
    assert frozen.ops == {"aten::gelu": 1} if is_gelu else "aten::gelu" not in frozen.ops
    frozen.check(3 * torch.randn(7, 50))


def test_batch_norm_goes_into_the_convolution_that_only_it_reads(tmp_path):
    def function(m, x):
        shared = m.third(m.blocks(x))
        return m.norm(shared) + shared

    blocks = nn.Sequential(
        *(nn.Conv2d(4, 6, 3, groups=2), nn.BatchNorm2d(6), nn.ReLU(inplace=True)),
        *(nn.Conv2d(6, 5, 1, bias=False), nn.BatchNorm2d(5, affine=False, eps=0.1)),
    )
    model = Model(function, blocks=blocks, third=nn.Conv2d(5, 5, 1), norm=nn.BatchNorm2d(5))
    for tensor in model.state_dict().values():
        if tensor.dim() == 1:
            tensor.uniform_(0.5, 2)
    frozen = Frozen(model, torch.randn(2, 4, 8, 8), tmp_path)
    assert sum(count for op, count in frozen.ops.items() if "batch_norm" in op) == 1
    frozen.check(torch.randn(3, 4, 8, 8))


@pytest.mark.parametrize(("depth", "columns"), [(1, 16), (5, 1), (37, 203), (1601, 401)])
def test_packed_products_are_right_at_the_edges_of_panels_and_tiles(depth, columns, tmp_path):
    frozen = Frozen(
        Model(lambda m, x: m.f(x), f=nn.Linear(depth, columns)), torch.randn(3, depth), tmp_path
    )
    assert frozen.ops == {PRODUCT: 1}
    for rows in (*range(1, 8), 73, 529, 1100):
        frozen.check(torch.randn(rows, depth))


@pytest.mark.parametrize(
    "activation", [nn.ReLU(), nn.SiLU(), nn.GELU(), nn.GELU("tanh")], ids=lambda a: str(a)
)
def test_a_fused_activation_is_as_close_to_the_truth_as_float32_allows(activation, tmp_path):
    model = Model(lambda m, x: activation(x @ m.ones), ones=torch.ones(1, 19))
    frozen = Frozen(model, torch.randn(3, 1), tmp_path)
    assert frozen.ops == {PRODUCT: 1}
    extremes = torch.tensor([0, 1e-30, 87, 89, 200, 1e12, 1e38, math.nan])
    x = torch.cat([torch.linspace(-20, 20, 4001), extremes, -extremes])[:, None]
    truth = activation(x.double()).float().expand(-1, 19)
    torch.testing.assert_close(frozen.run(x)[0], truth, rtol=3e-7, atol=5e-7, equal_nan=True)


@pytest.mark.parametrize(
    ("function", "sums_left"),
    [
        (lambda m, x: x + m.g(functional.gelu(m.f(x))), 0),
        (lambda m, x: m.f(x).relu().relu() + m.g(x) + x, 1),
        (lambda m, x: m.f(x) + x[:1, :1], 0),
        (lambda m, x: m.f(x) + x.double(), 0),
        (lambda m, x: x.transpose(0, 1).contiguous().transpose(0, 1) + m.f(x), 0),
        (lambda m, x: torch.add(x, m.f(x), alpha=2), 1),
        (lambda m, x: ((y := m.f(x)) + x, y.relu()), 1),
        (lambda m, x: m.f(y := x * 2) + y.mul_(3), 1),
    ],
)
def test_a_sum_after_a_product_is_fused_where_that_keeps_its_result(function, sums_left, tmp_path):
    model = Model(function, f=nn.Linear(20, 20), g=nn.Linear(20, 20, bias=False))
    frozen = Frozen(model, torch.randn(2, 3, 20), tmp_path)
    assert frozen.ops["aten::add.Tensor"] == sums_left
    frozen.check(torch.randn(2, 3, 20), rtol=1e-5, atol=1e-5)
    frozen.check(torch.randn(5, 3, 20), rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize(
    ("function", "products"),
    [
        (lambda m, x: functional.silu(m.f(x)) * m.g(x), 1),
        (lambda m, x: m.g(x) * m.f(x).relu() + x, 1),
        (lambda m, x: (m.f(x) * m.g(x)).relu(), 1),
        (lambda m, x: m.f(x) * m.g(x).relu(), 2),
        (lambda m, x: m.f(x).relu() * m.g(x.sin()), 2),
        (lambda m, x: (m.f(x) + x) * m.g(x), 2),
    ],
)
def test_the_products_of_a_gated_unit_become_one_op(function, products, tmp_path):
    model = Model(function, f=nn.Linear(20, 20), g=nn.Linear(20, 20, bias=False))
    frozen = Frozen(model, torch.randn(2, 3, 20), tmp_path)
    assert frozen.ops[PRODUCT] == products
    frozen.check(torch.randn(5, 3, 20), rtol=1e-5, atol=1e-5)


def test_a_matrix_that_another_kind_of_op_reads_is_not_held_twice(tmp_path):
    model = Model(lambda m, x: x @ m.w + (m.w * x[0]).sum(), w=torch.randn(64, 64) / 8)
    frozen = Frozen(model, torch.randn(2, 64), tmp_path)
    assert frozen.held_bytes() == model.w.nbytes
    frozen.check(torch.randn(3, 64))


def test_a_tied_embedding_is_packed_once_and_still_checks_its_indices(tmp_path):
    model = Model(lambda m, x: m.e(x) @ m.e.weight.t(), e=nn.Embedding(128, 8))
    frozen = Frozen(model, torch.randint(128, (2, 3)), tmp_path)
    assert (frozen.ops[LOOKUP], frozen.ops[PRODUCT]) == (1, 1)
    assert frozen.held_bytes() == model.e.weight.nbytes
    frozen.check(torch.arange(129).view(-1, 3) % 128)
    for wrong in (-1, 128):
        with pytest.raises(tugline.Error, match=f"{wrong} is not one of the embedding's 128 rows"):
            frozen.run(torch.full((2, 3), wrong))


@pytest.mark.parametrize(("dtype", "setting"), [(torch.float64, ""), (torch.float32, "blas")])
def test_other_types_and_the_blas_setting_keep_torchs_product(
    dtype, setting, tmp_path, monkeypatch
):
    monkeypatch.setenv("TUGLINE_MATMUL", setting)
    model = Model(lambda m, x: m.f(x), f=nn.Linear(32, 32, dtype=dtype))
    frozen = Frozen(model, torch.randn(2, 32, dtype=dtype), tmp_path)
    assert frozen.ops == {"aten::addmm": 1}
    frozen.check(torch.randn(5, 32, dtype=dtype), rtol=0, atol=0)


def test_gpt2s_programs_share_their_packed_weights(tmp_path):
    model, ids = library_models.gpt2(), torch.randint(library_models.WORDS, (3, 9))
    frozen = Frozen(model, ids[:2, :6], tmp_path, "input_ids")
    matrices = 4 * model.config.n_layer + 1
    assert sum(weight.dtype == torch.uint8 for weight in frozen.programs.weights()) == matrices
    decoder = len(frozen.variants)
    for ops in frozen.ops, frozen.ops_of(decoder):
        assert ops[PRODUCT] == matrices
        assert not {"aten::tanh", "aten::gelu"} & set(ops)
    frozen.check(ids)


@pytest.mark.parametrize("name", ["llama", "bert", "timm_resnet"])
def test_library_models_keep_their_results(name, tmp_path):
    if name == "timm_resnet":
        argument, example, other = "x", torch.randn(2, 3, 32, 32), torch.randn(3, 3, 32, 32)
    else:
        other = torch.randint(library_models.WORDS, (3, 9))
        argument, example = "input_ids", other[:2, :6]
    frozen = Frozen(getattr(library_models, name)(), example, tmp_path, argument)
    assert not any("batch_norm" in op for op in frozen.ops)
    frozen.check(other)
