"""The entry of job.toml. The model is on the meta device, so it takes no memory."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import LlamaConfig, LlamaForCausalLM

WORDS = 128256


def next_token_loss(model: nn.Module, ids: Tensor) -> Tensor:
    loss: Tensor = model(input_ids=ids, labels=ids, use_cache=False).loss
    return loss


def build(layers: int | str, rows: int, length: int) -> dict[str, Any]:
    config = LlamaConfig.from_dict(
        {
            "vocab_size": WORDS,
            "hidden_size": 8192,
            "intermediate_size": 28672,
            "num_hidden_layers": int(layers),
            "num_attention_heads": 64,
            "num_key_value_heads": 8,
            "max_position_embeddings": length,
        }
    )
    with torch.device("meta"):
        model: nn.Module = LlamaForCausalLM(config)
    model.to(torch.bfloat16)
    return {
        "model": model,
        "loss_fn": next_token_loss,
        "optimizer": torch.optim.AdamW(model.parameters(), lr=1e-5),
        "batches": [torch.randint(WORDS, (rows, length))],
    }
