"""Teaches a chat model to answer in one manner, in plain PyTorch and then on two stages.

The batches are padded, and only the assistant's tokens have labels. The two runs share all code
but the step, and their losses are printed side by side.
"""

import argparse
import random
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    DataCollatorForSeq2Seq,
    get_linear_schedule_with_warmup,
)

import tugline

ROWS = 8
MAX_GRAD_NORM = 1.0
# Rounding alone parts the two runs by far less.
TOLERANCE = 0.01
GOODS = ["apples", "nails", "lamps", "ropes", "barrels", "maps", "oars", "crates of tea"]

Step = Callable[[Any], float]


def conversation(chance: random.Random) -> list[dict[str, str]]:
    loads = [(chance.randint(2, 40), name) for name in chance.sample(GOODS, chance.randint(1, 4))]
    question = f"We have taken on {' and '.join(f'{n} {name}' for n, name in loads)}. Log it."
    answer = f"Aye, captain! {' '.join(f'{name.capitalize()}: {n}.' for n, name in loads)}"
    return [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]


def tokenize(tokenizer: Any, messages: list[dict[str, str]]) -> dict[str, list[int]]:
    prompt = tokenizer.apply_chat_template(messages[:1], add_generation_prompt=True)["input_ids"]
    encoded = dict(tokenizer.apply_chat_template(messages))
    return encoded | {"labels": [-100] * len(prompt) + encoded["input_ids"][len(prompt) :]}


def loss_fn(model: nn.Module, batch: Any) -> Any:
    return model(**batch).loss


@contextmanager
def plain(model: nn.Module, optimizer: Optimizer) -> Iterator[Step]:
    def step(batch: Any) -> float:
        optimizer.zero_grad()
        loss = loss_fn(model, batch)
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), MAX_GRAD_NORM)
        optimizer.step()
        return float(loss.item())

    yield step


@contextmanager
def pipelined(model: nn.Module, optimizer: Optimizer) -> Iterator[Step]:
    with tugline.Pipeline(
        model, loss_fn, optimizer, stages=2, clip_grad_norm=MAX_GRAD_NORM
    ) as pipe:
        yield pipe.step
        print(f"\n{pipe.plan}")


def fine_tune(name: str, steps: int, runner: Any) -> list[tuple[float, float]]:
    """Each step's loss and seconds."""
    tokenizer: Any = AutoTokenizer.from_pretrained(name)
    model: Any = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).train()
    chance = random.Random(0)
    rows: Any = [tokenize(tokenizer, conversation(chance)) for _ in range(ROWS * steps)]
    loader = DataLoader(
        rows, ROWS, collate_fn=DataCollatorForSeq2Seq(tokenizer, pad_to_multiple_of=16)
    )
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    scheduler = get_linear_schedule_with_warmup(optimizer, 1, steps)

    history = []
    with runner(model, optimizer) as step:
        for batch in loader:
            start = time.perf_counter()
            history.append((step(batch), time.perf_counter() - start))
            scheduler.step()
            print(f"{runner.__name__}, step {len(history)}: loss {history[-1][0]:.4f}", flush=True)
        # The model is current while the pipeline is open.
        question = conversation(chance)[:1]
        prompt = tokenizer.apply_chat_template(
            question, add_generation_prompt=True, return_tensors="pt"
        )
        answer = model.generate(**prompt, max_new_tokens=32)[0, prompt["input_ids"].shape[1] :]
        print(f"> {question[0]['content']}\n{tokenizer.decode(answer, skip_special_tokens=True)}")
    return history


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=12)
    arguments = parser.parse_args()
    if arguments.steps < 1:
        parser.error("--steps must be at least 1")
    runs = [fine_tune(arguments.model, arguments.steps, runner) for runner in (plain, pipelined)]

    print("\nstep     plain   tugline   seconds: plain   tugline")
    worst = 0.0
    for step, ((wanted, theirs), (loss, ours)) in enumerate(zip(*runs, strict=True), 1):
        print(f"{step:4} {wanted:9.5f} {loss:9.5f} {theirs:16.1f} {ours:9.1f}")
        worst = max(worst, abs(loss - wanted) / wanted)
    print(f"The losses differ by at most {worst:.4%}.")
    sys.exit(0 if worst < TOLERANCE else 1)


if __name__ == "__main__":
    main()
