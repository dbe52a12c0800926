"""Gives a program a tensor of its own wherever the model overwrites an input or a buffer.

A cache is often updated in place, and LongRoPE keeps the frequencies of each call in a buffer. A
served program must change neither its feeds nor its state.
"""

from tugline._capture import blocks
from tugline._capture.blocks import Message

_COPY = "aten::copy_"
_CONTIGUOUS = {"memory_format": "contiguous_format"}


def make_functional(program: Message) -> None:
    """Leaves alone a write to state whose old value is read, which is a real change of state."""
    variables = program["variables"]
    for storage in sorted(blocks.written_storages(program["ops"], variables)):
        if (kind := variables[storage].get("kind")) not in ("FEED", "STATE"):
            continue
        ops = program["ops"]
        uses = [i for i, op in enumerate(ops) if storage in blocks.read_by([op])]
        uses = [i for i in uses if ops[i]["type"] != "tugline::size"]
        write = next(i for i, op in enumerate(ops) if _writes(op, storage, variables))
        sources = list(blocks.variables_in(ops[write]["arguments"]))
        is_whole = ops[write]["type"] == _COPY and sources[0] == storage
        if kind == "STATE" and not (is_whole and uses[0] == write):
            continue
        views = {v for v in blocks.defined_by(ops[:write]) if variables[v]["storage"] == storage}
        later = blocks.read_by(ops[write:]).union(program["fetches"])
        if is_whole and views.isdisjoint(later) and _are_alike(*(variables[v] for v in sources)):
            _go_on_with_a_clone(program, storage, sources[1], slice(write, write + 1))
        else:
            _go_on_with_a_clone(program, storage, storage, slice(uses[0], uses[0]))


def _writes(op: Message, storage: int, variables: list[Message]) -> bool:
    return storage in blocks.written_storages([op], variables)


def _are_alike(one: Message, other: Message) -> bool:
    return all(one.get(key) == other.get(key) for key in ("dtype", "sizes", "symbolic_sizes"))


def _go_on_with_a_clone(program: Message, old: int, source: int, replaced: slice) -> None:
    """Puts a clone of `source` in place of some ops. From there on it stands for `old`."""
    ops, variables = program["ops"], program["variables"]
    new, later = len(variables), ops[replaced.stop :]
    fields = {key: value for key, value in variables[old].items() if key not in ("kind", "name")}
    variables.append(fields | {"storage": new})
    for op in blocks.with_inner_ops(later):
        op["arguments"] = [_renamed(value, old, new) for value in op["arguments"]]
        op["writes"] = [new if index == old else index for index in op["writes"]]
        for index in blocks.defined_by([op]):
            if variables[index]["storage"] == old:
                variables[index]["storage"] = new
    program["fetches"] = [new if index == old else index for index in program["fetches"]]
    clone = {key: ops[replaced.start][key] for key in ("role", "position", "module", "source")}
    clone |= {"type": "aten::clone", "arguments": [{"variable": source}, _CONTIGUOUS]}
    ops[replaced] = [clone | {"results": [{"variable": new}], "writes": []}]


def _renamed(value: Message, old: int, new: int) -> Message:
    if "list" in value:
        return {"list": {"items": [_renamed(item, old, new) for item in value["list"]["items"]]}}
    return {"variable": new} if value.get("variable") == old else value
