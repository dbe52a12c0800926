"""Embeddings with sparse=True train as in the plain loop, with the optimisers that need them."""

import pytest
import torch
from torch import nn

import models
import tugline
from reference import Twins, assert_same_bits, assert_trains_like_the_plain_loop, pipeline

pytestmark = pytest.mark.filterwarnings("ignore:Sparse invariant checks")

OPTIMIZERS = {
    "sgd": lambda parameters: torch.optim.SGD(parameters, lr=0.1),
    "momentum": lambda parameters: torch.optim.SGD(parameters, lr=0.1, momentum=0.9, nesterov=True),
    "adagrad": lambda parameters: torch.optim.Adagrad(parameters, lr=0.1),
}


def mean_square(model, batch):
    return model(batch[0]).square().mean()


def with_head(kind=nn.Embedding, sparse=True):
    def build():
        return nn.Sequential(kind(50, 16, sparse=sparse, padding_idx=0), models.mlp(2))

    return models.Case(build, models.sentences, mean_square)


class Reused(nn.Module):
    """The table is read before and after the cut, and perhaps as the output head too."""

    def __init__(self, tied):
        super().__init__()
        self.table = nn.Embedding(50, 16, sparse=True)
        self.a, self.b, self.tied = nn.Linear(16, 16), nn.Linear(16, 16), tied

    def forward(self, ids):
        x = self.b(self.a(self.table(ids))) * self.table(ids.flip(1))
        return x @ self.table.weight.T if self.tied else x


@pytest.mark.first(2)
@pytest.mark.parametrize("optimizer", OPTIMIZERS)
@pytest.mark.parametrize("kind", [nn.Embedding, nn.EmbeddingBag])
def test_the_bits_of_the_plain_loop(kind, optimizer):
    assert_trains_like_the_plain_loop(
        with_head(kind), make_optimizer=OPTIMIZERS[optimizer], stages=3
    )


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("schedule", ["1f1b", "zero_bubble"])
def test_a_table_that_two_stages_read(tied, schedule):
    case = models.Case(lambda: Reused(tied), models.sentences, mean_square)
    assert_trains_like_the_plain_loop(case, split=["b"], schedule=schedule)


def test_a_sparse_velocity_is_written_back_and_carried_in():
    case = with_head()
    first, second = case.batches(2)
    with Twins(case, stages=2) as twins:
        twins.step(first)
    assert twins.optimizers[0].state[twins.model[0].weight]["momentum_buffer"].is_sparse
    with pipeline(twins.model, case.loss_fn, twins.optimizers[0], stages=2) as twins.pipe:
        twins.step(second)
        twins.check()


def test_sparse_adam():
    def build():
        model = with_head().build()
        model[1].requires_grad_(False)
        return model

    assert_trains_like_the_plain_loop(
        models.Case(build, models.sentences, mean_square),
        make_optimizer=lambda parameters: torch.optim.SparseAdam(list(parameters)),
    )


def test_sparse_adam_names_a_parameter_whose_gradient_is_dense():
    case = with_head()
    model = case.model()
    with (
        pipeline(model, case.loss_fn, torch.optim.SparseAdam(model.parameters())) as pipe,
        pytest.raises(tugline.ConfigError, match=r"only sparse gradients, and that of 1\.\S+ is"),
    ):
        pipe.step(case.batches(1)[0])


@pytest.mark.first(1)
@pytest.mark.parametrize(
    ("make_optimizer", "keywords"),
    [(torch.optim.Adam, {}), (torch.optim.RMSprop, {}), (torch.optim.SGD, {"clip_grad_norm": 0.1})],
)
def test_where_torch_refuses_a_sparse_gradient_it_is_dense(make_optimizer, keywords):
    states = []
    for case in with_head(sparse=True), with_head(sparse=False):
        model = case.model()
        with pipeline(model, case.loss_fn, make_optimizer(model.parameters()), **keywords) as pipe:
            for batch in case.batches(2):
                pipe.step(batch)
        states.append(model.state_dict())
    assert_same_bits(*states)
