"""Works out what an op with blocks reads, writes and defines. See messages/program.proto."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any

from tugline._base.native import core

Message = dict[str, Any]

# Protobuf reads 100 nested messages, and each block takes two.
MAX_DEPTH = 32


def variables_in(values: Sequence[Message]) -> Iterator[int]:
    for value in values:
        if "variable" in value:
            yield value["variable"]
        elif "list" in value:
            yield from variables_in(value["list"]["items"])


def list_of(variables: Iterable[int]) -> Message:
    return {"list": {"items": [{"variable": variable} for variable in variables]}}


def read_by(ops: Iterable[Message]) -> set[int]:
    return {variable for op in ops for variable in variables_in(op["arguments"])}


def defined_by(ops: Iterable[Message]) -> set[int]:
    return {variable for op in ops for variable in variables_in(op["results"])}


def written_storages(ops: Iterable[Message], variables: list[Message]) -> set[int]:
    return {variables[index]["storage"] for op in ops for index in op["writes"]}


def backward_slice(
    ops: list[Message],
    variables: list[Message],
    outputs: Iterable[int],
    given: Collection[int] = (),
    roots: Collection[int] = (),
) -> list[Message]:
    """Returns the ops that `outputs` need if `given` are known. `roots` are ids of ops to keep."""
    kept = {index for index, op in enumerate(ops) if id(op) in roots}
    return [ops[i] for i in core.backward_slice(ops, variables, {*outputs}, {*given}, kept)]


def outer_writes(ops: list[Message], variables: list[Message]) -> list[int]:
    """The variables from outside whose memory `ops` change, directly or through a view."""
    written = {variables[variable]["storage"] for op in ops for variable in op["writes"]}
    outer = read_by(ops) - defined_by(ops)
    return sorted(variable for variable in outer if variables[variable]["storage"] in written)


def inner_ops(op: Message) -> list[Message]:
    return [inner for block in op.get("blocks", ()) for inner in block["ops"]]


def with_inner_ops(ops: list[Message]) -> Iterator[Message]:
    for op in ops:
        yield op
        yield from with_inner_ops(inner_ops(op))


def summarise(op: Message, variables: list[Message]) -> None:
    """Fills in the op's last argument, its writes and its results from the ops of its blocks."""
    ops = inner_ops(op)
    defined = defined_by(ops)
    op["arguments"][-1] = list_of(sorted(read_by(ops) - defined))
    op["writes"] = outer_writes(ops, variables)
    op["results"] = [{"variable": variable} for variable in sorted(defined)]


def without_writes_to(ops: list[Message], unwanted: set[int], variables: list[Message]) -> None:
    """Removes the ops that change those variables, also from blocks."""
    for op in ops:
        for block in op.get("blocks", ()):
            without_writes_to(block["ops"], unwanted, variables)
        if "blocks" in op:
            summarise(op, variables)
    ops[:] = [op for op in ops if unwanted.isdisjoint(op["writes"])]


def narrow_results(ops: list[Message], needed_later: set[int]) -> None:
    """Drops the unread results of ops with blocks, so that those values are freed with the op."""
    needed = needed_later | read_by(ops)
    for op in ops:
        if "blocks" in op:
            op["results"] = [result for result in op["results"] if result["variable"] in needed]
            for block in op["blocks"]:
                narrow_results(block["ops"], set(variables_in(op["results"])))


def draws_random_numbers(op: Message) -> bool:
    return "random_ordinal" in op or any(map(draws_random_numbers, inner_ops(op)))
