"""Our kernels for composite operators make the very calls that torch's C++ makes."""

import itertools

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from tugline._capture import symbolic_kernels

pytestmark = pytest.mark.skipif(
    not symbolic_kernels.ARE_NEEDED, reason="this torch's own kernels take symbolic sizes"
)


class Calls(TorchDispatchMode):
    def __init__(self, function, *args):
        super().__init__()
        self.made = []
        with self:
            function(*args)

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        layouts = tree_map_only(torch.Tensor, lambda t: (t.dtype, t.shape, t.stride()), args)
        self.made.append((op, layouts, kwargs))
        return op(*args, **kwargs or {})


def operands(*shapes):
    """Each shape with each order of its dimensions in memory, with and without a gradient."""
    for shape in shapes:
        for order in itertools.permutations(range(len(shape))):
            yield torch.empty_permuted(shape, order).zero_()
            yield torch.empty_permuted(shape, order).zero_().requires_grad_()


@pytest.mark.parametrize("shape", [(4,), (3, 4), (2, 3, 4), (1, 3, 4), (2, 1, 4), (2, 0, 4)])
def test_matmul(shape):
    others = [(4,), (4, 5), (2, 4, 5), (1, 4, 5), (2, 4, 1), (3, 1, 4, 5)]
    for left, right in itertools.product(operands(shape), operands(*others)):
        for pair in ((left, right), [x.mT if x.dim() > 1 else x for x in (right, left)]):
            if max(left.dim(), right.dim()) > 2:
                assert Calls(symbolic_kernels.matmul, *pair).made == Calls(torch.matmul, *pair).made


@pytest.mark.parametrize("shape", [(3, 4), (3, 4, 5)])
def test_cross_entropy(shape):
    tensors = torch.randn(shape), torch.rand(shape)
    for options in itertools.product([None, torch.rand(4)], range(3), [-100], [0.0, 0.1]):
        ours = Calls(symbolic_kernels.cross_entropy, *tensors, *options)
        assert ours.made == Calls(torch.ops.aten.cross_entropy_loss, *tensors, *options).made
