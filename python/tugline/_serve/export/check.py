"""Runs a captured program, and compares what it gives with what PyTorch gives."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from tugline._base.native import core
from tugline._capture import blocks
from tugline._capture.blocks import Message
from tugline._serve.export.trace import Trace
from tugline._storage.weights.weights import Weights

# Weights that lie in files are read for one part of a program at a time.
_PART_BYTES = 64 << 20
_MANY_PARTS = 32
# Tolerances are relative to the largest value, and depend on the coarsest dtype in the program.
_TOLERANCES = {"bfloat16": 8e-2, "float16": 1e-2}
_TOLERANCE = 2e-4


def run_trace(
    trace: Trace,
    weights: Weights,
    feeds: list[Tensor],
    chunks: Sequence[tuple[int, int, list[int]]] = (),
) -> list[Tensor]:
    """Raises tugline.Error if an op fails. `chunks` describe the batch of a paged decoder."""
    program = trace.program
    variables = program["variables"]
    state = {i: trace.state[v["name"]] for i, v in enumerate(variables) if v.get("kind") == "STATE"}
    stored = {index: tensor.nbytes for index, tensor in state.items() if weights.fills(tensor)}
    parts = list(_parts(program["ops"], stored))
    live = dict(zip(program["feeds"], feeds, strict=True))
    for number, ops in enumerate(parts):
        later = set(program["fetches"]).union(*map(blocks.read_by, parts[number + 1 :]))
        read = blocks.read_by(ops)
        fed = sorted(live.keys() & read)
        fetched = sorted(blocks.defined_by(ops) & later)
        own = {variables[i]["name"]: weights.initial_value(state[i]) for i in read & state.keys()}
        kinds = dict.fromkeys((state.keys() | program["feeds"]) - read, "TEMPORARY")
        kinds |= dict.fromkeys(fed, "FEED")
        declared = [v | {"kind": kinds[i]} if i in kinds else v for i, v in enumerate(variables)]
        part = {"variables": declared, "ops": ops, "feeds": fed, "fetches": fetched}
        results = core.run_forward(part, own, [live[i] for i in fed], chunks)
        live.update(zip(fetched, results, strict=True))
        live = {index: tensor for index, tensor in live.items() if index in later}
    return [live[index] for index in program["fetches"]]


def _parts(ops: list[Message], stored_bytes: dict[int, int]) -> Iterator[list[Message]]:
    limit = max(_PART_BYTES, sum(stored_bytes.values()) // _MANY_PARTS)
    start, held = 0, 0
    for index, op in enumerate(ops):
        size = sum(stored_bytes.get(variable, 0) for variable in blocks.read_by([op]))
        if size and held and held + size > limit:
            yield ops[start:index]
            start, held = index, 0
        held += size
    yield ops[start:]


def agree(trace: Trace, actual: Tensor, expected: Tensor) -> bool:
    """Compares up to rounding, because a model may take other kernels when it is captured."""
    if (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
        return False
    if not (expected.is_floating_point() or expected.is_complex()):
        return torch.equal(actual, expected)
    tolerance = max(_TOLERANCES.get(v["dtype"], _TOLERANCE) for v in trace.program["variables"])
    # The scale ignores the huge values that masks use for minus infinity.
    sizes = expected.detach().abs()
    sizes = sizes[sizes < torch.finfo(sizes.dtype).max / 4]
    scale = float(sizes.max()) if sizes.numel() else 0.0
    return torch.allclose(
        actual, expected, rtol=tolerance, atol=tolerance * scale + 1e-7, equal_nan=True
    )
