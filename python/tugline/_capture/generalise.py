"""Checks that a capture with dynamic dimensions computes what a static one does."""

import dataclasses
import enum
import functools
import hashlib
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, Self

from torch import nn

from tugline._capture import blocks
from tugline._capture.batch import ROWS, Axis, Shape
from tugline._capture.blocks import Message
from tugline._capture.step import Capture, Subject

_GUARD_OP = "tugline::guard"
_SIZE_OPS = ("tugline::size", _GUARD_OP)


class Verdict(enum.IntEnum):
    DIFFERS = 0
    UNKNOWN = 1
    AGREES = 2


@dataclasses.dataclass(frozen=True)
class Signature:
    """A digest of what a capture computes for one shape."""

    shape: Shape
    digest: bytes
    # Python has read a value or set a flag, so another call may take another path.
    is_conditional: bool

    @classmethod
    def of(cls, captured: Capture, shape: Shape) -> Self:
        """A dynamic capture must cover that shape."""
        names = captured.program.get("fetch_names")
        text = repr([names, *_increments(captured), *_kernels(captured, shape)])
        has_guards = any(op["type"] == _GUARD_OP for op in captured.ops)
        digest = hashlib.sha256(text.encode()).digest()
        return cls(shape, digest, has_guards or sets_python_state(captured))


def with_dynamic_dims(subject: Subject, axes: Collection[Axis], rows: Collection[Axis]) -> Subject:
    """Makes `axes` dynamic. Those that are in `rows` share one symbol."""
    dynamic = [axis for axis, _ in subject.batch.shape if axis in axes]
    return dataclasses.replace(subject, dynamic={x: ROWS if x in rows else str(x) for x in dynamic})


def may_generalise(captured: Capture) -> bool:
    return _has_only_torch_ops(captured.ops) and not captured.lookups


def sets_python_state(captured: Capture) -> bool:
    """Such a capture cannot be dynamic, since the value that it sets may follow a size."""
    is_dropped = captured.drops_changes and captured.domain is not None
    return is_dropped or not all(change.accumulates for change in captured.changes)


def specialises(general: Capture, axes: Collection[Axis]) -> bool:
    """Whether the capture serves only one size of any of those axes, strides aside."""
    domain = general.domain
    return domain is not None and any(
        domain.names.get(axis) in domain.specialised and not axis.is_stride for axis in axes
    )


def compare(general: Capture, statics: Sequence[Signature]) -> Verdict:
    """Compares a dynamic capture with the static ones whose shapes it covers."""
    if not may_generalise(general) or (general.program and _writes_across_modules(general.program)):
        return Verdict.DIFFERS
    for static in statics:
        if general.domain and general.domain.covers(static.shape):
            ours = Signature.of(general, static.shape)
            if ours.digest == static.digest:
                return Verdict.AGREES
            if not (ours.is_conditional or static.is_conditional):
                return Verdict.DIFFERS
    return Verdict.UNKNOWN


def admit_single_rows(micro_batch: Capture) -> None:
    """A micro-batch's ops keep rows apart, so they are as right for one row as for two."""
    if micro_batch.domain is not None:
        micro_batch.domain.admit_size_one(ROWS)


def rounds_the_rows(general: Capture) -> bool:
    """Whether a scalar, such as the loss, is computed from a number like `rows // 2`."""
    domain, sizes, variables = general.domain, general.table.sizes, general.table.variables
    if domain is None or sizes is None:
        return False
    return any(
        not domain.is_polynomial(sizes.symbolic[number], ROWS)
        for op in general.ops
        if not any(variables[made]["sizes"] for made in blocks.defined_by([op]))
        for number in blocks.read_by([op]) & sizes.symbolic.keys()
    )


def simplify_sizes(general: Capture) -> None:
    """Rewrites the variables' symbolic sizes with the equalities that the whole trace has found."""
    table = general.table
    latest: dict[str, Any] = {}
    for index, tensor in enumerate(table.tensors):
        # An op may have reshaped the tensor since an earlier variable described it.
        if table.known_variable(tensor) == index:
            texts = table.variables[index].get("symbolic_sizes", ())
            latest |= dict(zip(texts, tensor.shape, strict=False))
    simplified = {text: str(size) for text, size in latest.items()}
    for variable in table.variables:
        if "symbolic_sizes" in variable:
            variable["symbolic_sizes"] = [simplified.get(x, x) for x in variable["symbolic_sizes"]]


def writes_state(captured: Capture) -> bool:
    variables = captured.table.variables
    written = blocks.written_storages(captured.ops, variables)
    return any(variables[storage].get("kind") == "STATE" for storage in written)


def _has_only_torch_ops(ops: list[Message]) -> bool:
    """Callbacks, branches and custom operators are recorded with their results' sizes."""
    return all(
        op["type"].startswith("aten::") or op["type"] in _SIZE_OPS or _is_a_segment(op)
        for op in ops
    )


def _is_a_segment(op: Message) -> bool:
    """A function that runs as Python checks the sizes of its results in each run."""
    return "flops" in op


def _writes_across_modules(program: Message) -> bool:
    """Whether a write must be visible in a view that may be on another stage. The runtime rebuilds
    such views from their captured strides, which a variable with a dynamic dimension lacks.
    """
    variables, ops = program["variables"], program["ops"]
    last_read = {read: index for index, op in enumerate(ops) for read in blocks.read_by([op])}
    last_read |= dict.fromkeys(program["fetches"], len(ops))
    views: dict[int, list[int]] = {variables[feed]["storage"]: [feed] for feed in program["feeds"]}
    first_positions: dict[int, int] = {}
    for index, op in enumerate(ops):
        for written in op["writes"]:
            storage = variables[written]["storage"]
            live = [v for v in views.get(storage, ()) if last_read.get(v, 0) > index]
            is_dynamic = any(variables[v]["sizes"] and not variables[v]["strides"] for v in live)
            if is_dynamic and set(live) != {written}:
                first, last = sorted((first_positions.get(storage, 0), op["position"]))
                if any(first < call["position"] <= last for call in program["calls"]):
                    return True
        for made in blocks.defined_by([op]):
            views.setdefault(variables[made]["storage"], []).append(made)
            first_positions.setdefault(variables[made]["storage"], op["position"])
    return False


def _increments(captured: Capture) -> Iterator[Any]:
    """Yields what each step adds to the model's counters and lists."""
    for change in captured.changes:
        old, new = change.old, change.new
        if change.accumulates and isinstance(change.owner, nn.Module):
            if isinstance(new, list) and isinstance(old, list):
                yield new[len(old) :]
            else:
                yield new - old if {type(new), type(old)} <= {int, float} else (old, new)


def _kernels(captured: Capture, shape: Shape) -> Iterator[Any]:
    """Yields the ops that compute, with their scalars and their tensors' producers and layouts.

    torch and the model may both take another path when a size is a symbol.
    """
    table, sizes = captured.table, captured.table.sizes
    variables = table.variables
    known = captured.domain.values_at(shape) if captured.domain else {}
    # A size that depends on the data evaluates to None.
    evaluate: Callable[[Any], Any] = sizes.evaluator(known) if sizes else lambda number: number
    # For each storage, the number of the kernel that produced it, from 1.
    origins: dict[int, int] = {}
    count = 0
    arithmetic = {i for i, x in enumerate(table.tensors) if sizes and id(x) in sizes.arithmetic}

    @functools.cache
    def layout(index: int) -> tuple[list[int | None], list[int | None]]:
        if index >= len(table.tensors):  # This scalar was added after the trace.
            return [], []
        tensor = table.tensors[index]
        extents = [*map(evaluate, tensor.shape)]
        steps = [
            evaluate(x) for n, x in zip(extents, tensor.stride(), strict=True) if n not in (0, 1)
        ]
        return extents, [*steps, evaluate(tensor.storage_offset())]

    def describe(value: Message) -> Any:
        if "list" in value:
            items = [*map(describe, value["list"]["items"])]
            # A symbolic scalar is passed as a list of one.
            return items[0] if len(items) == 1 else items
        if (index := value.get("variable")) is None:
            return next(iter(value.values()), None)
        if sizes and index in sizes.symbolic:
            return evaluate(sizes.symbolic[index])
        storage = variables[index]["storage"]
        origin = origins.get(storage) or variables[storage].get("name")
        return origin, variables[index]["dtype"], layout(index)

    for op in captured.program.get("ops", captured.ops):
        made = [*blocks.variables_in(op["results"])]
        new = [index for index in made if variables[index]["storage"] == index]
        is_about_sizes = not arithmetic.isdisjoint(new)
        if op["type"] in _SIZE_OPS or is_about_sizes or (made and not new and not op["writes"]):
            continue
        if op["type"] == "aten::slice_backward":
            source = op["arguments"][0]["variable"]
            if layout(source)[0] == layout(new[0])[0]:
                # This is a plain copy. torch may skip a slice that takes all of a static size.
                origins[new[0]] = origins.get(variables[source]["storage"], 0)
                continue
        # A segment's other arguments are pickles, which hold sizes.
        yield op["type"], [*map(describe, op["arguments"][-1 if _is_a_segment(op) else 0 :])]
        count += 1
        origins |= dict.fromkeys(new, count)
