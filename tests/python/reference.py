"""The plain PyTorch loop that accumulates over pieces, and comparisons with it."""

import re
from collections import UserDict

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

import tugline


def sgd(parameters):
    return torch.optim.SGD(parameters, lr=0.05, momentum=0.9)


def rows_of(batch):
    batch = dict(batch) if isinstance(batch, UserDict) else batch
    return next(len(t) for t in tree_leaves(batch) if isinstance(t, torch.Tensor) and t.dim())


def pieces_of(batch, count=4):
    batch = dict(batch) if isinstance(batch, UserDict) else batch
    return [
        tree_map_only(
            torch.Tensor, lambda t, i=i: t.tensor_split(count)[i] if t.dim() else t, batch
        )
        for i in range(min(count, rows_of(batch)))
    ]


def plain_step(model, loss_fn, optimizer, batch, micro_batches):
    """With more than one micro-batch, it is the whole batch's step only for a mean over rows."""
    optimizer.zero_grad()
    total = 0.0
    for piece in pieces_of(batch, micro_batches):
        loss = loss_fn(model, piece) * (rows_of(piece) / rows_of(batch))
        loss.backward()
        total += loss.item()
    optimizer.step()
    return total


def pipeline(model, loss_fn, optimizer, **keywords):
    defaults = {"micro_batches": 4, "numerics": "exact", "threads": torch.get_num_threads()}
    if not keywords.keys() & {"ranks", "split", "tensor_parallel", "replicas"}:
        defaults["stages"] = 2
    return tugline.Pipeline(model, loss_fn, optimizer, **defaults | keywords)


def train_in_a_pipeline(case, **keywords):
    model = case.model()
    with pipeline(model, case.loss_fn, sgd(model.parameters()), **keywords) as pipe:
        for batch in case.batches(3):
            pipe.step(batch)
    return model.state_dict()


def train_plain(case, dtype, micro_batches=4):
    model = case.model().to(dtype)
    optimizer = sgd(model.parameters())
    for batch in case.batches(3):
        cast = tree_map_only(
            torch.Tensor, lambda t: t.to(dtype) if t.is_floating_point() else t, batch
        )
        plain_step(model, case.loss_fn, optimizer, cast, micro_batches)
    return model.state_dict()


def without_progress(stderr):
    """A capture reports its progress if it is slow, as it may be on a busy machine."""
    return re.sub(r"(?m)^tugline: (capturing|captured|stopped capturing) .*\n", "", stderr)


def names_in(folder):
    return sorted(path.name for path in folder.iterdir())


def distance(state, truth):
    return torch.cat([(state[key].double() - truth[key]).flatten() for key in truth]).norm()


def assert_same_bits(actual, expected):
    """Unlike ==, this tells -0 from 0 and one NaN from another."""
    assert list(actual) == list(expected)
    for key, wanted in expected.items():
        assert (actual[key].dtype, actual[key].shape) == (wanted.dtype, wanted.shape), key
        assert torch.equal(_bytes(actual[key]), _bytes(wanted)), key


def _bytes(tensor):
    return tensor.detach().reshape(-1).clone().view(torch.uint8)


class Twins:
    """One model in a pipeline and another in the plain loop, which must never differ.

    With `accumulates`, the pipeline is given the pieces, as it must be unless the loss is a mean.
    """

    def __init__(self, case, make_optimizer=sgd, micro_batches=4, accumulates=False, **keywords):
        self.case, self.micro_batches, self.accumulates = case, micro_batches, accumulates
        self.model, self.plain_model = self.models = case.model(), case.model()
        self.optimizers = [make_optimizer(model.parameters()) for model in self.models]
        self.pipe = pipeline(
            self.model, case.loss_fn, self.optimizers[0], micro_batches=micro_batches, **keywords
        )

    def step_of_pipeline(self, batch):
        if self.accumulates:
            return self.pipe.step(micro_batches=pieces_of(batch, self.micro_batches))
        return self.pipe.step(batch)

    def step(self, batch):
        loss = self.step_of_pipeline(batch)
        plain = self.plain_model, self.case.loss_fn, self.optimizers[1]
        assert loss == plain_step(*plain, batch, self.micro_batches)

    def check(self):
        assert_same_bits(self.pipe.state_dict(), self.plain_model.state_dict())

    def __enter__(self):
        return self

    def __exit__(self, kind, *_):
        self.pipe.close()
        if kind is None:
            assert_same_bits(self.model.state_dict(), self.plain_model.state_dict())


def assert_trains_like_the_plain_loop(case, batches=None, **keywords):
    with Twins(case, **keywords) as twins:
        for batch in batches or case.batches():
            twins.step(batch)
        twins.check()
    assert any(
        not torch.equal(trained, fresh)
        for trained, fresh in zip(twins.model.parameters(), case.model().parameters(), strict=True)
    )
    return twins
