"""Measures the perplexity of each weight format, and of llama.cpp's, on the same tokens."""

import argparse
import math
import platform
import sys
from collections.abc import Callable
from pathlib import Path

import torch
import torch.nn.functional as F
from rich.console import Console
from rich.table import Table
from torch import Tensor

import chat_model
import tugline
from chat_model import FORMATS, Cache
from llama_peer import LENGTH, Peer, Settings


def windows_of_text(count: int) -> Tensor:
    """They are spread evenly over the text."""
    ids = torch.tensor(chat_model.encode(chat_model.english()))
    if not 1 <= count <= len(ids) // LENGTH:
        sys.exit(f"--windows must be from 1 to {len(ids) // LENGTH}")
    return ids.unfold(0, LENGTH, len(ids) // count)[:count]


def losses(windows: Tensor, logits: Callable[[Tensor], Tensor]) -> Tensor:
    """The loss of each token but a window's first."""
    return torch.cat(
        [F.cross_entropy(logits(ids)[:-1].float(), ids[1:], reduction="none") for ids in windows]
    )


@torch.inference_mode()
def in_transformers(windows: Tensor) -> Tensor:
    model = chat_model.load("float32")
    return losses(windows, lambda ids: model(ids[None]).logits[0])


def in_llama_cpp(windows: Tensor, path: Path, cores: int) -> Tensor:
    peer = Peer(path, cores)
    return losses(windows, lambda ids: torch.from_numpy(peer.logits(ids.tolist(), Settings())))


def in_tugline(windows: Tensor, path: Path, cores: int) -> Tensor:
    with tugline.DistModel(tugline.DistModelConfig(model_dir=str(path), threads=cores)) as served:

        def logits(ids: Tensor) -> Tensor:
            return served.run([tugline.DistModelTensor(ids[None], "input_ids")])[0].as_tensor()[0]

        return losses(windows, logits)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    chat_model.add_arguments(parser)
    parser.add_argument("--windows", type=int, default=6, help=f"of {LENGTH} tokens each")
    parser.add_argument("--only", choices=["tugline", "llama.cpp"], help="default: both")
    arguments = parser.parse_args()
    cache, cores = Cache(arguments.cache), arguments.cores
    chat_model.keep_to_cores(parser, cores)
    torch.set_num_threads(cores)

    windows = windows_of_text(arguments.windows)
    reference = in_transformers(windows)
    table = Table(
        *("", "MB", "perplexity", "beside float32", "standard error"),
        title=f"{chat_model.NAME}, {len(reference):,} tokens",
        caption=f"The text is the language reference of Python {platform.python_version()}.",
    )
    table.add_row("transformers float32", "", f"{reference.mean().exp():.3f}")

    def add_row(name: str, path: Path, run: Callable[[Tensor, Path, int], Tensor]) -> None:
        print(f"measuring {name}", file=sys.stderr)
        found = run(windows, path, cores)
        excess = found - reference
        table.add_row(
            name,
            f"{chat_model.weight_bytes(path) / 1e6:.0f}",
            f"{found.mean().exp():.3f}",
            f"{excess.mean().expm1():+.2%}",
            f"{excess.std() / math.sqrt(len(excess)):.2%}",
        )

    for form in arguments.formats:
        table.add_section()
        if arguments.only != "tugline":
            add_row(f"llama.cpp {FORMATS[form]}", cache.gguf(FORMATS[form]), in_llama_cpp)
        if arguments.only != "llama.cpp":
            add_row(f"tugline {form}", cache.export(form), in_tugline)
    Console(width=120).print(table)


if __name__ == "__main__":
    main()
