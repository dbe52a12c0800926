"""The models that benchmarks/cuts.py splits: their libraries' own, with random weights."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Any

import peft
import timm
import torch
import torch.nn.functional as F
import transformers
from torch import Tensor, nn

Batch = dict[str, Tensor]
LLAMA_SIZES: dict[str, Any] = {
    "hidden_size": 256,
    "intermediate_size": 688,
    "num_hidden_layers": 12,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
}


@dataclass(frozen=True)
class Case:
    model: Callable[[], nn.Module]
    # For so many micro-batches.
    batch: Callable[[int], Batch]
    loss: Callable[[Any, Batch], Tensor]


class UNet(nn.Module):
    def __init__(self) -> None:
        super().__init__()

        def level(before: int, after: int) -> nn.Module:
            layers: list[nn.Module] = []
            for width in (before, after):
                layers += [nn.Conv2d(width, after, 3, 1, 1), nn.GroupNorm(8, after), nn.SiLU()]
            return nn.Sequential(*layers)

        widths = [128, 64, 32]
        self.down = nn.ModuleList(level(*pair) for pair in pairwise([3, *reversed(widths)]))
        self.bottom = level(128, 256)
        self.grow = nn.ModuleList(nn.ConvTranspose2d(2 * n, n, 2, 2) for n in widths)
        self.up = nn.ModuleList(level(2 * n, n) for n in widths)
        self.head = nn.Conv2d(32, 3, 1)

    def forward(self, x: Tensor) -> Tensor:
        skips = []
        for down in self.down:
            skips.append(down(x))
            x = F.max_pool2d(skips[-1], 2)
        x = self.bottom(x)
        for grow, up in zip(self.grow, self.up, strict=True):
            x = up(torch.cat([grow(x), skips.pop()], 1))
        out: Tensor = self.head(x)
        return out


class Recurrent(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed = nn.Embedding(10_000, 400)
        self.lstm = nn.LSTM(400, 400, num_layers=4, batch_first=True)
        self.head = nn.Linear(400, 10_000)

    def forward(self, ids: Tensor) -> Tensor:
        logits: Tensor = self.head(self.lstm(self.embed(ids))[0])
        return logits


def gpt2(**sizes: Any) -> nn.Module:
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes))


def llama() -> Any:
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**LLAMA_SIZES))


def lora() -> nn.Module:
    config = peft.LoraConfig(task_type="CAUSAL_LM", r=8, target_modules=["q_proj", "v_proj"])
    return peft.get_peft_model(llama(), config)


def bert(**sizes: Any) -> nn.Module:
    return transformers.BertForMaskedLM(transformers.BertConfig(**sizes))


def t5(**sizes: Any) -> nn.Module:
    return transformers.T5ForConditionalGeneration(transformers.T5Config(**sizes))


def tokens(rows: int, length: int, micro_batches: int) -> Batch:
    ids = torch.randint(3, 10_000, (rows * micro_batches, length))
    return {"input_ids": ids, "labels": ids.clone()}


def images(rows: int, side: int, micro_batches: int) -> Batch:
    rows *= micro_batches
    return {"x": torch.randn(rows, 3, side, side), "y": torch.randint(1000, (rows,))}


def language_model(build: Callable[..., nn.Module], **sizes: Any) -> Case:
    return Case(
        partial(build, **sizes), partial(tokens, 1, 128), lambda model, batch: model(**batch).loss
    )


def classifier(name: str, rows: int, side: int) -> Case:
    return Case(
        partial(timm.create_model, name),
        partial(images, rows, side),
        lambda model, batch: F.cross_entropy(model(batch["x"]), batch["y"]),
    )


def word_loss(model: nn.Module, batch: Batch) -> Tensor:
    return F.cross_entropy(model(batch["input_ids"]).flatten(0, 1), batch["labels"].flatten())


# The transformers keep their real vocabularies, of 30,522 to 50,257 words, and their dropout.
CASES = {
    "gpt2": language_model(gpt2, n_embd=256, n_layer=12, n_head=4),
    "llama": language_model(llama),
    "bert": language_model(
        bert, hidden_size=256, intermediate_size=1024, num_hidden_layers=12, num_attention_heads=4
    ),
    "t5": language_model(
        t5, d_model=256, d_ff=1024, num_layers=6, num_heads=4, decoder_start_token_id=0
    ),
    "vit": classifier("vit_tiny_patch16_224", 1, 224),
    "resnet18": classifier("resnet18", 4, 64),
    "resnet50": classifier("resnet50", 2, 128),
    "unet": Case(
        UNet, partial(images, 2, 64), lambda model, batch: F.mse_loss(model(batch["x"]), batch["x"])
    ),
    "lstm": Case(Recurrent, partial(tokens, 8, 32), word_loss),
    "lora": language_model(lora),
}
