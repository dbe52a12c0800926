"""The language model of the serving benchmarks, in each format, for tugline and for llama.cpp."""

import argparse
import os
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
# Each of tugline's formats, and llama.cpp's of the same width.
FORMATS = {"float32": "f32", "bfloat16": "f16", "int8": "q8_0", "int4": "q4_0"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--formats", nargs="+", choices=list(FORMATS), default=list(FORMATS))
    parser.add_argument("--cores", type=int, default=2, help="each contender runs on the same ones")
    parser.add_argument(
        "--cache",
        type=Path,
        default=Path(__file__).parents[1] / "build/bench",
        help="keeps the exports and GGUF files; remove what should be made again",
    )


def keep_to_cores(parser: argparse.ArgumentParser, count: int) -> None:
    """The processes that start later inherit this."""
    cores = sorted(os.sched_getaffinity(0))
    if not 1 <= count <= len(cores):
        parser.error(f"--cores must be from 1 to {len(cores)}")
    os.sched_setaffinity(0, cores[:count])


def load(dtype: str) -> Any:
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    model: Any = transformers.AutoModelForCausalLM.from_pretrained(NAME, dtype=dtype)
    return model.eval()


def encode(text: str) -> list[int]:
    from tokenizers import Tokenizer

    return list(Tokenizer.from_pretrained(NAME).encode(text, add_special_tokens=False).ids)


def english() -> str:
    """Python's language reference, which every machine has."""
    from pydoc_data.topics import topics

    return "\n".join(topics[name] for name in sorted(topics))


def weight_bytes(path: Path) -> int:
    files = list(path.glob("*.safetensors")) if path.is_dir() else [path]
    return sum(file.stat().st_size for file in files)


@dataclass(frozen=True)
class Cache:
    """Makes each file when it is first asked for."""

    folder: Path

    def export(self, form: str) -> Path:
        path = self.folder / form
        if not (path / "program.pb").exists():
            import torch

            import tugline

            print(f"exporting {path}", file=sys.stderr)
            quantize: Any = form if form.startswith("int") else None
            model = load("float32" if quantize else form)
            tugline.export(model, {"input_ids": torch.tensor([[1, 9, 4]])}, path, quantize=quantize)
        return path

    def gguf(self, form: str) -> Path:
        path = self.folder / f"{form}.gguf"
        if not path.exists():
            import llama_files

            print(f"writing {path}", file=sys.stderr)
            self.folder.mkdir(parents=True, exist_ok=True)
            partial = path.with_suffix(".partial")
            if form == "f32":
                llama_files.write(load("float32"), partial)
            else:
                llama_files.quantize(self.gguf("f32"), form, partial)
            partial.replace(path)
        return path
