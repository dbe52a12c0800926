"""transformers' `Trainer` and its subclasses, with their steps on a pipeline."""

import importlib
from importlib.util import find_spec
from typing import Any

if missing := [name for name in ("transformers", "accelerate") if find_spec(name) is None]:
    raise ModuleNotFoundError(
        f"tugline.hf needs {' and '.join(missing)}: pip install 'tugline[hf]'", name=missing[0]
    )

from tugline.hf._launcher import hide_launcher
from tugline.hf._trainer import Trainer, pipelined

__all__ = ["Trainer", "pipelined"]

# Each of these is made when it is first asked for, from the class of that name in that package.
_SUBCLASSES = {"Seq2SeqTrainer": "transformers", "SFTTrainer": "trl"}

hide_launcher()


def __getattr__(name: str) -> Any:
    if (package := _SUBCLASSES.get(name)) is None:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    if find_spec(package) is None:
        raise ModuleNotFoundError(
            f"tugline.hf.{name} needs {package}: pip install {package}", name=package
        )
    return pipelined(getattr(importlib.import_module(package), name))
