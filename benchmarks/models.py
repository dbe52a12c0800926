"""The benchmark's jobs. Each has a Sequential, because the peer needs it split by hand."""

from collections.abc import Callable, Iterable
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.optim import SGD, AdamW, Optimizer


@dataclass(frozen=True)
class Job:
    layers: Callable[[], list[nn.Module]]
    make_batch: Callable[[], tuple[Tensor, Tensor]]
    loss: Callable[[Tensor, Tensor], Tensor]
    optimizer: Callable[[Iterable[nn.Parameter]], Optimizer]
    micro_batches: int
    # The layers before which the peer tries a cut.
    cuts: tuple[int, ...]
    # The model as its library has it, for all who need not split it.
    unsplit: Callable[[], nn.Module] | None = None
    autocast: torch.dtype | None = None

    def loss_of(self, model: nn.Module, batch: tuple[Tensor, Tensor]) -> Tensor:
        x, y = batch
        with torch.autocast(x.device.type, self.autocast) if self.autocast else nullcontext():
            return self.loss(model(x), y)

    def sequence(self) -> nn.Sequential:
        torch.manual_seed(0)
        return nn.Sequential(*self.layers())

    def model(self) -> nn.Module:
        torch.manual_seed(0)
        return self.unsplit() if self.unsplit else self.sequence()

    def batches(self) -> list[tuple[Tensor, Tensor]]:
        torch.manual_seed(1)
        return [self.make_batch() for _ in range(8)]


class Embed(nn.Module):
    def __init__(self, word: nn.Embedding, place: nn.Embedding) -> None:
        super().__init__()
        self.word, self.place = word, place

    def forward(self, ids: Tensor) -> Tensor:
        places = torch.arange(ids.shape[1], device=ids.device)
        embedded: Tensor = self.word(ids) + self.place(places)
        return embedded


class Decoder(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.norms = nn.ModuleList(nn.LayerNorm(width) for _ in range(2))
        self.attend, self.mix = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.widen, self.narrow = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x: Tensor) -> Tensor:
        rows, length, width = x.shape
        heads = self.attend(self.norms[0](x)).view(rows, length, 3 * self.heads, -1).transpose(1, 2)
        q, k, v = heads.chunk(3, dim=1)
        seen = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.mix(seen.transpose(1, 2).reshape(rows, length, width))
        out: Tensor = x + self.narrow(F.gelu(self.widen(self.norms[1](x))))
        return out


class BasicBlock(nn.Module):
    def __init__(self, before: int, after: int) -> None:
        super().__init__()
        stride = after // before
        self.first = nn.Sequential(*normed_conv(before, after, 3, stride))
        self.second = nn.Sequential(*normed_conv(after, after, 3, 1))
        self.bypass = nn.Sequential(*(normed_conv(before, after, 1, stride) if stride > 1 else []))

    def forward(self, x: Tensor) -> Tensor:
        return torch.relu(self.second(self.first(x).relu()) + self.bypass(x))


def normed_conv(before: int, after: int, size: int, stride: int) -> list[nn.Module]:
    return [nn.Conv2d(before, after, size, stride, size // 2, bias=False), nn.BatchNorm2d(after)]


def mlp() -> list[nn.Module]:
    linears = [nn.Linear(256, 256) for _ in range(16)]
    for linear in linears:
        # Or the activations would shrink towards denormal numbers, which are slow.
        nn.init.normal_(linear.weight, std=(2 / 256) ** 0.5)
    return [nn.Sequential(linear, nn.ReLU()) for linear in linears]


def gpt_mini(layers: int = 4) -> list[nn.Module]:
    head = nn.Sequential(nn.LayerNorm(256), nn.Linear(256, 1024, bias=False))
    embed = Embed(nn.Embedding(1024, 256), nn.Embedding(64, 256))
    return [embed, *(Decoder(256, heads=4) for _ in range(layers)), head]


class Gpt2(nn.Module):
    """transformers' model, with random weights. By default it has GPT-2 small's settings."""

    def __init__(self, **settings: float) -> None:
        from transformers import GPT2Config, GPT2LMHeadModel

        super().__init__()
        self.gpt = GPT2LMHeadModel(GPT2Config.from_dict({"use_cache": False, **settings}))

    def forward(self, ids: Tensor) -> Tensor:
        logits: Tensor = self.gpt(ids).logits
        return logits


def distilgpt2() -> Gpt2:
    return Gpt2(n_layer=6, resid_pdrop=0.0, embd_pdrop=0.0, attn_pdrop=0.0)


def untied_distilgpt2() -> list[nn.Module]:
    """The peer would train a weight that two stages share as two, so the head gets its own."""
    gpt = distilgpt2().gpt
    gpt.lm_head.weight = nn.Parameter(gpt.lm_head.weight.detach().clone())
    body = gpt.transformer
    return [Embed(body.wte, body.wpe), *body.h, nn.Sequential(body.ln_f, gpt.lm_head)]


def resnet18() -> list[nn.Module]:
    stem = nn.Sequential(*normed_conv(3, 64, 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, padding=1))
    blocks = [BasicBlock(*pair) for pair in pairwise([64, 64, 64, 128, 128, 256, 256, 512, 512])]
    return [stem, *blocks, nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(512, 10))]


def vectors(rows: int, width: int) -> tuple[Tensor, Tensor]:
    return torch.randn(rows, width), torch.rand(rows, width)


def tokens(words: int = 1024, rows: int = 16, length: int = 64) -> tuple[Tensor, Tensor]:
    return torch.randint(words, (rows, length)), torch.randint(words, (rows, length))


def images() -> tuple[Tensor, Tensor]:
    return torch.randn(32, 3, 64, 64), torch.randint(10, (32,))


def token_loss(logits: Tensor, ids: Tensor) -> Tensor:
    return F.cross_entropy(logits.view(-1, logits.shape[-1]), ids.view(-1))


JOBS = {
    "empty": Job(
        lambda: [nn.Linear(8, 8), nn.Linear(8, 8)],
        partial(vectors, 64, 8),
        F.mse_loss,
        partial(SGD, lr=0.01),
        micro_batches=64,
        cuts=(1,),
    ),
    "mlp": Job(
        mlp,
        partial(vectors, 128, 256),
        F.mse_loss,
        partial(SGD, lr=0.01, momentum=0.9),
        micro_batches=16,
        cuts=(7, 8, 9),
    ),
    "gpt-mini": Job(
        gpt_mini, tokens, token_loss, partial(AdamW, lr=3e-4), micro_batches=8, cuts=(2, 3, 4)
    ),
    "resnet18": Job(
        resnet18,
        images,
        F.cross_entropy,
        partial(SGD, lr=0.001, momentum=0.9),
        micro_batches=8,
        cuts=(5, 6, 7),
    ),
    "distilgpt2": Job(
        untied_distilgpt2,
        partial(tokens, 50257, 8, 128),
        token_loss,
        partial(AdamW, lr=1e-5),
        micro_batches=8,
        cuts=(6, 7),
        unsplit=distilgpt2,
    ),
}
# As a script for a GPU has them. Only gpt-mini is also split for the peer.
GPU_JOBS = {
    "gpt-mini": replace(JOBS["gpt-mini"], optimizer=partial(AdamW, lr=3e-4, fused=True)),
    "gpt2-small": Job(
        list,
        partial(tokens, 50257, 8, 1024),
        token_loss,
        partial(AdamW, lr=1e-4, fused=True),
        micro_batches=8,
        cuts=(),
        unsplit=Gpt2,
        autocast=torch.bfloat16,
    ),
}
