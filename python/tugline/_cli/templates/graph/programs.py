"""The entry of job.toml: the programs that its tasks name. Their variables are joined by name."""

from typing import Any

import torch

from tugline import Program


def build() -> dict[str, Any]:
    example = torch.zeros(3)
    programs = {
        "square": Program.from_function(lambda x: {"y": x * x}, {"x": example}),
        "add": Program.from_function(lambda y: {"total": y.sum()}, {"y": example}),
    }
    one_step = [{"x": torch.arange(3.0) + first} for first in range(4)]
    return {"programs": programs, "feeds": [one_step]}
