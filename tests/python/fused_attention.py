"""Substitutes on the CPU for libtorch's fused CUDA attention.

Each asserts what the CUDA kernel checks or silently assumes, answers in the layout of torch's
meta kernel, and takes its numbers from the CPU's fused attention.
"""

from contextlib import contextmanager

import torch
from torch.utils._pytree import tree_map_only

aten = torch.ops.aten
cpu_forward = aten._scaled_dot_product_flash_attention_for_cpu.default
cpu_backward = aten._scaled_dot_product_flash_attention_for_cpu_backward.default


def assert_loadable(*tensors):
    for tensor in tensors:
        assert tensor.dim() == 4
        assert tensor.numel() > 0
        assert tensor.stride(3) == 1
        assert tensor.data_ptr() % 16 == 0
        assert all(stride * tensor.element_size() % 16 == 0 for stride in tensor.stride()[:3])


def assert_efficient_takes(q, k, v, bias):
    assert_loadable(q, k, v)
    assert q.dtype in (torch.float32, torch.float16, torch.bfloat16)
    assert q.shape[3] * q.element_size() % 16 == 0
    assert q.shape[:2] == k.shape[:2] == v.shape[:2]
    if bias is not None:
        assert_loadable(bias)
        assert bias.dtype == q.dtype
        assert bias.shape == (*q.shape[:3], k.shape[2])


def assert_flash_takes(q, k, v, causal):
    assert_loadable(q, k, v)
    assert q.dtype in (torch.float16, torch.bfloat16)
    assert q.shape[3] % 8 == 0
    assert q.shape[3] <= 256
    assert not causal or q.shape[2] == k.shape[2]


def efficient(q, k, v, bias, wants_logsumexp, dropout=0.0, causal=False, *, scale=None):
    assert_efficient_takes(q, k, v, bias)
    assert wants_logsumexp
    out, logsumexp = cpu_forward(q, k, v, dropout, causal, attn_mask=bias, scale=scale)
    return out, torch.nn.functional.pad(logsumexp, (0, -q.shape[2] % 32), value=torch.inf)


def efficient_backward(grad, q, k, v, bias, out, logsumexp, *rest, scale=None):
    _, _, dropout, wanted, *causal = rest
    assert_efficient_takes(q, k, v, bias)
    assert_loadable(grad, out)
    assert wanted == [True, True, True, False]
    assert out.transpose(1, 2).is_contiguous()
    rows = q.shape[2]
    assert logsumexp.is_contiguous()
    assert logsumexp.shape[2] == rows + -rows % 32
    assert logsumexp[..., rows:].isposinf().all()
    saved = out, logsumexp[..., :rows]
    return cpu_backward(grad, q, k, v, *saved, dropout, any(causal), attn_mask=bias, scale=scale)


def flash(q, k, v, dropout=0.0, causal=False, *, scale=None):
    assert_flash_takes(q, k, v, causal)
    return cpu_forward(q, k, v, dropout, causal, scale=scale)


def flash_backward(grad, q, k, v, out, logsumexp, *rest, scale=None):
    query_starts, key_starts, rows, columns, dropout, causal, _, _ = rest
    assert_flash_takes(q, k, v, causal)
    assert_loadable(grad, out)
    assert logsumexp.is_contiguous()
    assert (query_starts, key_starts, rows, columns) == (None, None, q.shape[2], k.shape[2])
    return cpu_backward(grad, q, k, v, out, logsumexp, dropout, causal, scale=scale)


SUBSTITUTES = {
    "_scaled_dot_product_efficient_attention": efficient,
    "_scaled_dot_product_efficient_attention_backward": efficient_backward,
    "_scaled_dot_product_flash_attention": flash,
    "_scaled_dot_product_flash_attention_backward": flash_backward,
}


def blank(tensor, device):
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=device)


@contextmanager
def fused_attention_on_the_cpu():
    """Yields the names of the substitutes that have been called."""
    called = []

    def as_kernel(name, substitute):
        def kernel(*args, **kwargs):
            called.append(substitute.__name__)
            on_meta = tree_map_only(torch.Tensor, lambda tensor: blank(tensor, "meta"), args)
            shapes = getattr(aten, name).default(*on_meta, **kwargs)
            results = tree_map_only(torch.Tensor, lambda tensor: blank(tensor, "cpu"), shapes)
            for result, values in zip(results, substitute(*args, **kwargs), strict=False):
                assert (result.shape, result.dtype) == (values.shape, values.dtype)
                result.copy_(values)
            return results

        return kernel

    with torch.library._scoped_library("aten", "IMPL") as library:
        for name, substitute in SUBSTITUTES.items():
            library.impl(name, as_kernel(name, substitute), "CPU")
        yield called
