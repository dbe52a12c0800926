"""Blocks for tensor parallelism, each written in another way. All map [batch, length, WIDTH]."""

import torch
import torch.nn.functional as F
from torch import nn

WIDTH, HEADS = 20, 5
DEPTH = WIDTH // HEADS


class Block(nn.Module):
    """`forward(self, x)`, with those layers and parameters."""

    def __init__(self, forward, **parts):
        super().__init__()
        self.compute = forward
        for name, part in parts.items():
            setattr(self, name, nn.Parameter(part) if isinstance(part, torch.Tensor) else part)

    def forward(self, x):
        return self.compute(self, x)


def pair(between, wide=22, narrow=22, **parts):
    up, down = nn.Linear(WIDTH, wide), nn.Linear(narrow, WIDTH)
    return Block(lambda m, x: m.down(between(m, m.up(x))), up=up, down=down, **parts)


def heads(x):
    return x.unflatten(-1, (-1, DEPTH)).transpose(1, 2)


def joined(x):
    return x.transpose(1, 2).flatten(2)


def masked_by_hand(m, qkv):
    q, k, v = map(heads, qkv.split(WIDTH, dim=2))
    places = torch.arange(qkv.shape[1])
    scores = q @ k.transpose(-2, -1) + m.slopes[:, None, None] * places
    return joined(scores.masked_fill(places[:, None] < places, -torch.inf).softmax(-1) @ v)


def unbound_with_a_bias_for_each_head(m, qkv):
    q, k, v = qkv.unflatten(-1, (3, HEADS, DEPTH)).permute(2, 0, 3, 1, 4).unbind()
    places = torch.arange(qkv.shape[1])
    bias = torch.arange(HEADS)[:, None, None] * (places - places[:, None]).abs() * -0.3
    return joined(F.scaled_dot_product_attention(m.norm(q), k, v, bias[None]))


def heads_in_the_batch(m, qkv):
    batch, length, _ = qkv.shape
    q, k, v = (heads(t).reshape(-1, length, DEPTH) for t in qkv.chunk(3, -1))
    bias = (torch.arange(batch * HEADS)[:, None, None] * torch.arange(length)).sin()
    mixed = torch.baddbmm(bias, q, k.mT, alpha=0.5).softmax(-1).bmm(v)
    return joined(mixed.view(batch, HEADS, length, DEPTH))


def fused_groups(m, qkv):
    q, k, v = map(heads, (qkv[..., :32], qkv[..., 32:48], qkv[..., 48:]))
    return joined(F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True))


def one_head_of_keys(m, x):
    k, v = (heads(t).expand(-1, HEADS, -1, -1) for t in (m.k(x), m.v(x)))
    return m.out(joined((heads(m.q(x)) @ k.mT).softmax(-1) @ v))


def gated(m, both):
    gate, up = both.chunk(2, -1)
    return F.silu(gate) * up


def in_place(m, wide):
    wide[:, :1].mul_(m.scale)
    return wide.add_(1).relu_()


def convolutions(m, x):
    return m.layers(x[:, None]).mean(1)


def residual_as_addend(m, x):
    rows = x.flatten(0, 1)
    return torch.addmm(m.first(rows), m.up(rows).tanh(), m.down, beta=0.5, alpha=2).view_as(x)


def splittable():
    """By name: the block, and the all-reduces that it costs."""
    square = {name: nn.Linear(WIDTH, WIDTH) for name in ("q", "out")}
    narrow = {name: nn.Linear(WIDTH, DEPTH) for name in "kv"}
    norm = nn.BatchNorm2d(7)
    norm.running_mean.normal_()
    norm.running_var.uniform_(0.5, 2)
    layers = nn.Conv2d(1, 7, 3, padding=1), norm, nn.ReLU(inplace=True), nn.Conv2d(7, 2, 1)
    encoder = nn.TransformerEncoderLayer(WIDTH, HEADS, 30, batch_first=True)
    cross = nn.MultiheadAttention(WIDTH, HEADS, batch_first=True)
    return {
        "mlp": (pair(lambda m, x: F.gelu(x)), 1),
        "gated": (pair(gated, wide=44), 1),
        "in_place": (pair(in_place, scale=torch.randn(22)), 1),
        "by_hand": (pair(masked_by_hand, 3 * WIDTH, WIDTH, slopes=torch.randn(HEADS)), 1),
        "unbound": (
            pair(unbound_with_a_bias_for_each_head, 3 * WIDTH, WIDTH, norm=nn.LayerNorm(DEPTH)),
            1,
        ),
        "merged": (pair(heads_in_the_batch, 3 * WIDTH, WIDTH), 1),
        "groups": (pair(fused_groups, 64, 32), 1),
        "one_key": (Block(one_head_of_keys, **square, **narrow), 1),
        "encoder": (encoder, 2),
        "cross": (Block(lambda m, x: m.cross(x, *[x.flip(1)] * 2)[0], cross=cross), 1),
        "convolutions": (Block(convolutions, layers=nn.Sequential(*layers)), 1),
        "addend": (
            Block(
                residual_as_addend,
                first=pair(lambda m, x: x.relu()),
                up=nn.Linear(WIDTH, 9),
                down=torch.randn(9, WIDTH),
            ),
            2,
        ),
    }


def unsplittable():
    """By name: the block, and some words of the reason for its first weight."""
    adapter = nn.Sequential(nn.Linear(WIDTH, 4), nn.Linear(4, WIDTH))
    return {
        "normed": (pair(lambda m, x: m.norm(x), norm=nn.LayerNorm(22)), "layer_norm in"),
        "softmax": (pair(lambda m, x: x.softmax(-1)), "needs all of it"),
        "flipped": (pair(lambda m, x: x.flip(-1)), "no rule"),
        "strided": (pair(lambda m, x: x.as_strided(x.shape, x.stride())), "as_strided"),
        "shared": (pair(lambda m, x: x * m.up.weight.sum()), "needs all of"),
        "copied": (pair(lambda m, x: torch.zeros(x.shape).copy_(x)), "copy in"),
        "adapter": (adapter, "too small"),
    }


class SideBySide(nn.ModuleDict):
    def forward(self, x):
        return {name: block(x) for name, block in self.items()}
