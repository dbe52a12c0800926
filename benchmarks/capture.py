"""Times the first step on each of several lengths, beside plain PyTorch's. Downloads a model."""

import argparse
import multiprocessing
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
from rich.console import Console
from rich.table import Table

import tugline
from contest import cpu_name

# tugline's first step may end this long after plain PyTorch's.
MOST_SECONDS_BEHIND = 5.0


class Timing(NamedTuple):
    seconds: float
    # Of the calling process, which is the one that captures. Other load affects it less.
    cpu_seconds: float
    loss: float


def own_loss(model: Any, batch: dict[str, torch.Tensor]) -> Any:
    return model(**batch).loss


def train(options: argparse.Namespace, is_plain: bool) -> list[Timing]:
    """The first timing includes the start of the pipeline's processes."""
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32).train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)

    def plain_step(batch: Any) -> float:
        optimizer.zero_grad()
        loss = own_loss(model, batch)
        loss.backward()
        optimizer.step()
        return float(loss.item())

    generator, timings = torch.Generator().manual_seed(0), []
    with ExitStack() as stack:
        step: Callable[[Any], float] | None = plain_step if is_plain else None
        for length in options.lengths:
            ids = torch.randint(
                model.config.vocab_size, (options.rows, length), generator=generator
            )
            batch = {"input_ids": ids, "attention_mask": torch.ones_like(ids), "labels": ids}
            start, cpu_start = time.perf_counter(), time.process_time()
            if step is None:
                pipe = tugline.Pipeline(model, own_loss, optimizer, stages=2)
                step = stack.enter_context(pipe).step
            loss = step(batch)
            seconds, cpu_seconds = time.perf_counter() - start, time.process_time() - cpu_start
            timings.append(Timing(seconds, cpu_seconds, loss))
    return timings


def in_a_new_process(options: argparse.Namespace, is_plain: bool) -> list[Timing]:
    """Neither contender may profit from the other's imports and caches."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(train, options, is_plain).result()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rows", type=int, default=8)
    parser.add_argument("--lengths", type=int, nargs="+", default=[32, 32, 40, 24, 48, 36])
    options = parser.parse_args()
    plain, ours = (in_a_new_process(options, is_plain) for is_plain in (True, False))

    table = Table(title=f"{options.model}, {options.rows} rows, on {cpu_name()}")
    for column in ("Step", "Length", "PyTorch, s", "CPU, s", "tugline, s", "CPU, s", "Behind, s"):
        table.add_column(column, justify="right")
    for index, (length, theirs, own) in enumerate(zip(options.lengths, plain, ours, strict=True)):
        figures = *theirs[:2], *own[:2], own.seconds - theirs.seconds
        table.add_row(str(index + 1), str(length), *(f"{each:.1f}" for each in figures))
    Console(width=110).print(table)
    # Micro-batches add up the same terms in another order.
    torch.testing.assert_close([x.loss for x in ours], [x.loss for x in plain], rtol=1e-3, atol=0)
    return int(ours[0].seconds - plain[0].seconds > MOST_SECONDS_BEHIND)


if __name__ == "__main__":
    sys.exit(main())
