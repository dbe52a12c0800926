import torch
from torch import nn

import models
from reference import assert_same_bits, pieces_of, pipeline, sgd

DROPOUT = models.Case(lambda: models.Transformer(dropout=0.3), models.sentences, models.class_loss)


def train(**keywords):
    model, batches = DROPOUT.model(), DROPOUT.batches(3)
    with pipeline(model, DROPOUT.loss_fn, sgd(model.parameters()), **keywords) as pipe:
        for batch in batches:
            pipe.step(batch)
    return model.state_dict()


def test_dropout_is_the_same_under_every_layout_and_follows_the_seed():
    expected = train(stages=1, seed=7)
    assert_same_bits(train(stages=3, seed=7, schedule="gpipe"), expected)
    assert not torch.equal(train(stages=1, seed=8)["head.weight"], expected["head.weight"])


class Noise(nn.Module):
    """Keeps its last eight draws of each kind."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(()))
        self.register_buffer("draws", torch.zeros(8, 3))

    def forward(self, x):
        draws = [torch.rand(()), torch.rand_like(self.weight), torch.empty(()).uniform_()]
        self.draws.copy_(torch.cat([self.draws[1:], torch.stack(draws)[None]]))
        return x * self.weight


def test_each_op_piece_and_step_draws_anew_and_leaves_the_callers_stream_alone():
    model, batches = Noise(), models.MLP.batches(2)
    before = torch.get_rng_state()
    with pipeline(model, models.regression_loss, sgd(model.parameters()), stages=1) as pipe:
        for batch in batches:
            pipe.step(micro_batches=pieces_of(batch))
    assert model.draws.unique().numel() == 24
    assert torch.equal(torch.get_rng_state(), before)
