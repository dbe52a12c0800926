"""The operators that replace the CPU's own on a GPU, run on the CPU against those."""

import itertools

import pytest
import torch
from torch.utils._pytree import tree_map_only

import tugline
from fused_attention import blank, cpu_backward, cpu_forward, fused_attention_on_the_cpu
from models import MLP

aten, twins = torch.ops.aten, torch.ops.tugline
HALF = torch.bfloat16


@pytest.fixture(scope="module", autouse=True)
def _registered():
    """The first program that runs registers the operators."""
    batch = MLP.batches(1)[0]
    program = tugline.capture(MLP.model(), MLP.loss_fn, batch)
    program.run(program.new_scope(), dict(zip(program.feeds, batch, strict=True)), [])


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def strides_that_matter(tensor):
    return [stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if size > 1]


def assert_alike(actual, expected, dtype):
    """Sums run in another order, and the CPU's kernels round to 16 bits more often."""
    tolerance = 6e-2 if dtype.itemsize == 2 else 2e-5
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance)
    for ours, theirs in zip(actual, expected, strict=True):
        assert ours is None or strides_that_matter(ours) == strides_that_matter(theirs)


def on_meta(tree):
    """A meta tensor has no values, so an op that reads one on the host fails."""
    return tree_map_only(torch.Tensor, lambda tensor: blank(tensor, "meta"), tree)


def dense(*sizes, dtype):
    return torch.randn(sizes, dtype=dtype)


def from_one_projection(batch, heads, length, width, dtype):
    return dense(batch, length, 3 * heads, width, dtype=dtype).transpose(1, 2)[:, heads : 2 * heads]


def misaligned(*sizes, dtype):
    return dense(*sizes[:3], sizes[3] + 1, dtype=dtype)[..., 1:]


def shared_by_the_batch(*sizes, dtype):
    return dense(1, *sizes[1:], dtype=dtype).expand(sizes)


def with_blind_rows(*sizes, dtype):
    mask = dense(*sizes, dtype=dtype).masked_fill_(torch.rand(sizes) < 0.3, -torch.inf)
    mask[..., 1, :] = -torch.inf
    return mask


def attention(
    dtype=torch.float32, rows=5, columns=7, width=8, key_heads=4, make=dense, causal=False, **more
):
    q = make(2, 4, rows, width, dtype=dtype)
    k, v = (make(2, key_heads, columns, width, dtype=dtype) for _ in range(2))
    if "mask" in more:
        sizes, mask_dtype = more.pop("mask"), more.pop("mask_dtype", dtype)
        make_mask = with_blind_rows if sizes[-2] > 1 else dense
        more["attn_mask"] = make_mask(*sizes, dtype=mask_dtype)
    return (q, k, v), (0.0, causal), more


# Each with the fused kernel that takes it on a GPU.
ATTENTIONS = {
    "plain": ({}, "efficient"),
    "whole blocks of rows": ({"rows": 32}, "efficient"),
    "one row": ({"rows": 1, "make": misaligned}, "efficient"),
    "scaled": ({"scale": 0.7}, "efficient"),
    "negative scale": ({"scale": -0.7}, None),
    "causal, fewer rows": ({"causal": True}, "efficient"),
    "causal, more rows": ({"causal": True, "rows": 9}, "efficient"),
    "one projection": ({"make": from_one_projection}, "efficient"),
    "misaligned": ({"make": misaligned}, "efficient"),
    "expanded": ({"make": shared_by_the_batch}, "efficient"),
    "grouped heads": ({"key_heads": 2}, "efficient"),
    "one key head": ({"key_heads": 1}, "efficient"),
    "mask of two dimensions": ({"mask": (5, 7)}, "efficient"),
    "mask for each head": ({"mask": (2, 4, 5, 7)}, "efficient"),
    "aligned padding mask": ({"mask": (2, 1, 1, 8), "columns": 8}, "efficient"),
    "mask of whole rows": ({"mask": (2, 1, 1, 1)}, "efficient"),
    "causal with a mask": ({"mask": (1, 1, 5, 7), "causal": True}, "efficient"),
    "odd width": ({"width": 6}, None),
    "float64": ({"dtype": torch.float64, "mask": (5, 7)}, None),
    "half": ({"dtype": HALF, "make": from_one_projection}, "flash"),
    "float16, grouped heads": ({"dtype": torch.float16, "key_heads": 2}, "flash"),
    "half, causal square": ({"dtype": HALF, "causal": True, "rows": 7}, "flash"),
    "half, causal oblong": ({"dtype": HALF, "causal": True}, "efficient"),
    "half, wide": ({"dtype": HALF, "width": 264}, "efficient"),
    "half, narrow": ({"dtype": HALF, "width": 4}, None),
    "half with a mask": ({"dtype": HALF, "mask": (5, 7)}, "efficient"),
    "half with a float mask": ({"dtype": HALF, "mask": (5, 7), "mask_dtype": torch.float32}, None),
}


def attend_both_ways(forward, backward, gradient, inputs, settings, keywords):
    results = forward(*inputs, *settings, **keywords)
    return *results, *backward(gradient, *inputs, *results, *settings, **keywords)


def assert_attends_like_the_cpu(options):
    call = attention(**options)
    q = call[0][0]
    call = dense(*q.shape, dtype=q.dtype), *call
    expected = attend_both_ways(cpu_forward, cpu_backward, *call)
    actual = attend_both_ways(twins.attention, twins.attention_backward, *call)
    assert_alike(actual, expected, q.dtype)
    return call


@pytest.mark.parametrize("name", ATTENTIONS)
def test_attention_by_products(name):
    call = assert_attends_like_the_cpu(ATTENTIONS[name][0])
    attend_both_ways(twins.attention, twins.attention_backward, *on_meta(call))


@pytest.mark.parametrize("name", ATTENTIONS)
def test_attention_keeps_the_contract_of_the_fused_kernel_that_takes_it(name):
    options, kernel = ATTENTIONS[name]
    with fused_attention_on_the_cpu() as called:
        assert_attends_like_the_cpu(options)
    assert called == ([kernel, f"{kernel}_backward"] if kernel else [])


@pytest.mark.parametrize(("rows", "columns"), [(0, 7), (5, 0)])
def test_attention_over_nothing_is_zero(rows, columns):
    call = attention(rows=rows, columns=columns)
    gradient = torch.ones(2, 4, rows, 8)
    with fused_attention_on_the_cpu():
        results = attend_both_ways(twins.attention, twins.attention_backward, gradient, *call)
    assert [result.shape[2] for result in results] == [rows, rows, rows, columns, columns]
    assert not any(result.any() for result in results)


def lstm_both_ways(forward, backward, tensors, gradients, reverse, has_biases):
    # The kind of cell, the hidden size and the number of layers.
    kind = 2, 6, 1
    *results, workspace = forward(*tensors, reverse, [], *kind, has_biases, False, True, True)
    settings = reverse, *kind, has_biases, True, False, [], True
    return *results, *backward(*tensors, *results, *gradients, *settings, workspace)


def lstm_tensors(steps, has_biases):
    weights = [torch.randn(24, 5) / 2, torch.randn(24, 6) / 2]
    biases = [torch.randn(24) if has_biases else torch.zeros_like(weight) for weight in weights]
    return [torch.randn(steps, 3, 5), *weights, *biases, torch.randn(3, 6), torch.randn(3, 6)]


@pytest.mark.parametrize("steps", [1, 4])
@pytest.mark.parametrize("has_biases", [False, True])
@pytest.mark.parametrize("reverse", [False, True])
def test_lstm_layer(steps, has_biases, reverse):
    tensors = lstm_tensors(steps, has_biases)
    given = torch.randn(3, steps, 6).transpose(0, 1), torch.randn(3, 6), torch.randn(3, 6)
    before = [tensor.clone() for tensor in (*tensors, *given)]
    for gradients in list(itertools.product(*([each, None] for each in given)))[:-1]:
        call = tensors, gradients, reverse, has_biases
        expected = lstm_both_ways(aten.mkldnn_rnn_layer, aten.mkldnn_rnn_layer_backward, *call)
        actual = lstm_both_ways(twins.lstm_layer, twins.lstm_layer_backward, *call)
        assert_alike(actual, expected, torch.float32)
    assert all(map(torch.equal, (*tensors, *given), before))
    lstm_both_ways(twins.lstm_layer, twins.lstm_layer_backward, *on_meta(call))


def test_lstm_layer_in_16_bits_has_float32_gradients():
    """The reference is in float32, because oneDNN has bfloat16 only on some processors."""
    tensors = [tensor.to(HALF) for tensor in lstm_tensors(4, has_biases=True)]
    call = tensors, [torch.randn(4, 3, 6, dtype=HALF), None, None], True, True
    widened = tree_map_only(torch.Tensor, torch.Tensor.float, call)
    expected = lstm_both_ways(aten.mkldnn_rnn_layer, aten.mkldnn_rnn_layer_backward, *widened)
    actual = lstm_both_ways(twins.lstm_layer, twins.lstm_layer_backward, *call)
    assert_alike(actual, (*(result.to(HALF) for result in expected[:3]), *expected[3:]), HALF)


NORM_TYPES = [(torch.float32, torch.float32), (HALF, HALF), (HALF, torch.float32), (HALF, None)]


@pytest.mark.parametrize(("dtype", "parameter_dtype"), NORM_TYPES)
def test_layer_norm(dtype, parameter_dtype):
    x, gradient = (dense(8, 3, dtype=dtype).t() for _ in range(2))
    weight, bias = (parameter_dtype and dense(8, dtype=parameter_dtype) for _ in range(2))
    wanted = [True, weight is not None, bias is not None]

    def both_ways(forward, backward):
        out, *saved = forward(x, [8], weight, bias, 1e-5)
        return out, *saved, *backward(gradient, x, [8], *saved, weight, bias, wanted)

    expected = both_ways(aten.native_layer_norm, aten.native_layer_norm_backward)
    assert_alike(both_ways(twins.layer_norm, twins.layer_norm_backward), expected, dtype)


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize(("dtype", "parameter_dtype"), NORM_TYPES)
def test_group_norm(dtype, parameter_dtype, layout):
    x, gradient = (dense(2, 4, 3, 3, dtype=dtype).to(memory_format=layout) for _ in range(2))
    weight, bias = (parameter_dtype and dense(4, dtype=parameter_dtype) for _ in range(2))
    wanted = [True, weight is not None, bias is not None]

    def both_ways(forward, backward):
        out, *saved = forward(x, weight, bias, 2, 4, 9, 2, 1e-5)
        return out, *saved, *backward(gradient, x, *saved, weight, 2, 4, 9, 2, wanted)

    expected = both_ways(aten.native_group_norm, aten.native_group_norm_backward)
    assert_alike(both_ways(twins.group_norm, twins.group_norm_backward), expected, dtype)
