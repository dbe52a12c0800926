"""Captures one program for export, and leaves in it only what a server needs."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import PurePath

import torch
from torch import Tensor, nn

from tugline._base.errors import CaptureError
from tugline._base.source import quote
from tugline._base.torch_private import version_of
from tugline._capture import blocks
from tugline._capture.batch import Axis, Batch
from tugline._capture.blocks import Message
from tugline._capture.callback import OP_TYPE
from tugline._capture.step import Recording, Subject
from tugline._serve.export import assertions
from tugline._serve.export.model import CHANGES_STATE, Forward, Tensors
from tugline._serve.export.sizes import Dim
from tugline._serve.export.symbols import SIZES_REFUSED, Constraints
from tugline._serve.export.writes import make_functional

VALUES_REFUSED = "the model was exported for other values"

_GUARD = "tugline::guard"
_GUARD_MESSAGE = re.compile(r"cannot go on from (.*?): ")


@dataclass
class Trace:
    program: Message
    state: Tensors
    constraints: Constraints
    # Each is a `TensorSpec`.
    outputs: list[Message]
    # The "file:line" of each read of a value that requests may change.
    reads: list[str]


def trace(
    forward: Forward,
    function: Callable[[Tensors], Tensors],
    inputs: Tensors,
    names: dict[Dim, str],
    may_merge: bool = False,
) -> Trace:
    """Traces `function` with the dimensions in `names` dynamic. Raises CaptureError."""
    # A server's inputs have row-major strides, even along dimensions of size 1.
    batch = Batch({k: t.clone(memory_format=torch.contiguous_format) for k, t in inputs.items()})
    paths = dict(zip(inputs, batch.tensors, strict=True))
    outputs: list[Message] = []
    guarded: list[tuple[Constraints, range]] = []

    def call(_: nn.Module, feeds: Tensors) -> list[Tensor]:
        dims = recording.dynamic_dims
        assert dims is not None
        assertions.intercept(hides_values=forward.media is not None)
        with torch.no_grad():
            own = {k: t.clone() if k in forward.overwritten else t for k, t in feeds.items()}
            results = function(own)
            # Each output is a tensor of its own, which an op has made. A feed that was changed
            # in place becomes one later.
            seen = {id(feed) for feed in feeds.values() if not version_of(feed)}
            for name, result in results.items():
                is_made = id(result) not in seen and hasattr(result, "fake_mode")
                results[name] = result if is_made else result.clone()
                seen.add(id(result))
        if not guarded:  # A capture may call twice.
            found = Constraints(dims, may_merge)
            guarded.append((found, found.append_guards(recording.recorder)))
            outputs.extend(spec(n, t, [*map(found.size_of, t.shape)]) for n, t in results.items())
        return list(results.values())

    vars(call)["__wrapped__"] = forward.entry
    subject = Subject(
        forward.model,
        call,
        batch,
        trained=None,
        scan=forward.look,
        name_of=forward.names,
        is_micro_batch=False,
        is_function=True,
        value_of=forward.weights.initial_value,
        dynamic={Axis(paths[key], dim): name for (key, dim), name in names.items()},
        may_round=True,
        target=forward.target,
    )
    recording = Recording(subject)
    recording.forward()
    captured = recording.finish()
    program, (constraints, guards) = captured.program, guarded[0]
    for key, feed in zip(inputs, program["feeds"], strict=True):
        program["variables"][feed]["name"] = f"input {key}"
    # The program begins with one op for each name, which measures that dimension.
    _hoist_guards(program, guards, len(set(names.values())))
    make_functional(program)
    _drop_dead_code(program)
    _refuse_what_cannot_be_served(program)
    reads = _reads_of_values(program)
    _strip_local_paths(program)
    used = [v["name"] for v in program["variables"] if v.get("kind") == "STATE"]
    state = {name: captured.state[name] for name in used}
    return Trace(program, state, constraints, outputs, reads)


def spec(name: str, tensor: Tensor, sizes: list[Message]) -> Message:
    return {"name": name, "dtype": str(tensor.dtype).removeprefix("torch."), "sizes": sizes}


def _hoist_guards(program: Message, moved: range, start: int) -> None:
    """Moves the guards to index `start`, so that bad sizes are refused before an op fails."""
    ops = program["ops"]
    ops[start : moved.stop] = ops[moved.start : moved.stop] + ops[start : moved.start]
    for call in program["calls"]:
        call["position"] += len(moved)
    for position, op in enumerate(ops):
        for each in blocks.with_inner_ops([op]):
            each["position"] = position


def _drop_dead_code(program: Message) -> None:
    ops, variables, fetches = program["ops"], program["variables"], program["fetches"]

    def has_effects(op: Message) -> bool:
        if not op["writes"]:
            return not blocks.defined_by([op])
        written = blocks.written_storages([op], variables)
        return "blocks" in op or any("kind" in variables[storage] for storage in written)

    roots = {id(op) for op in ops if has_effects(op)}
    program["ops"] = blocks.backward_slice(ops, variables, fetches, roots=roots)
    needed = blocks.read_by(program["ops"]).union(fetches)
    for index, variable in enumerate(variables):
        if index not in needed and variable.get("kind") in ("STATE", "CONSTANT"):
            for field in ("kind", "name", "data"):
                variable.pop(field, None)


def _refuse_what_cannot_be_served(program: Message) -> None:
    variables = program["variables"]
    for op in blocks.with_inner_ops(program["ops"]):
        owners = [variables[variables[index]["storage"]] for index in op["writes"]]
        if changed := [owner["name"] for owner in owners if owner.get("kind") == "STATE"]:
            reason = CHANGES_STATE.format(changed[0])
        elif op["type"] == OP_TYPE:
            reason = "it runs Python, and a served model has none. Write it with torch's operators"
        elif not op["type"].startswith(("aten::", "tugline::")):
            reason = f"{op['type']} is not one of torch's operators, and a server loads no others"
        elif op.get("random_ordinal"):
            reason = (
                f"it draws random numbers in eval mode ({op['type']}), so its program cannot be "
                "checked. Make them an input"
            )
        else:
            continue
        place = op["source"]
        raise CaptureError(f"cannot export {place or 'the model'}: {reason}{quote(place)}")


def _guards_a_read(op: Message) -> bool:
    own = SIZES_REFUSED, assertions.INPUTS_REFUSED
    return op["type"] == _GUARD and not op["arguments"][2]["text"].startswith(own)


def _reads_of_values(program: Message) -> list[str]:
    varying, places = set(program["feeds"]), []
    for op in program["ops"]:
        if op["type"] != "tugline::size" and varying & blocks.read_by([op]):
            varying.update(blocks.defined_by([op]), op["writes"])
            if _guards_a_read(op):
                places.append(op["source"])
    return places


def _strip_local_paths(program: Message) -> None:
    """Removes this machine's folders, and the source lines that guards quote."""
    for op in blocks.with_inner_ops(program["ops"]):
        op["source"] = PurePath(op["source"]).name
        if _guards_a_read(op):
            text = op["arguments"][2]["text"]
            place = (
                PurePath(found[1]).name if (found := _GUARD_MESSAGE.match(text)) else op["source"]
            )
            op["arguments"][2]["text"] = (
                f"{VALUES_REFUSED}: its Python code read one at {place}, and only the path that "
                "the example took from there was recorded"
            )
