"""Runs a part of a recording on the caller: the ops that lead from some variables to others."""

from collections.abc import Collection, Iterable, Mapping

from torch import Tensor

from tugline._base.native import core
from tugline._capture import blocks, custom_ops
from tugline._capture.blocks import Message
from tugline._capture.step import Recording
from tugline._capture.variables import laid_out

Values = Mapping[int, Tensor]


def ops_behind(
    ops: list[Message],
    variables: list[Message],
    outputs: Iterable[int],
    given: Collection[int] = (),
    roots: Collection[int] = (),
) -> list[Message]:
    """Those that `outputs` need if `given` are known. `roots` are ids of ops to keep anyway."""
    needed = set(outputs)
    storages = {variables[variable]["storage"] for variable in needed}
    chosen = []
    for op in reversed(ops):
        if (
            id(op) in roots
            or any(made in needed and made not in given for made in blocks.defined_by([op]))
            or any(variables[written]["storage"] in storages for written in op["writes"])
        ):
            chosen.append(op)
            needed |= (read := blocks.read_by([op]))
            storages.update(variables[variable]["storage"] for variable in read)
    return chosen[::-1]


class Slice:
    def __init__(self, recording: Recording, ops: list[Message], outputs: list[int]) -> None:
        variables = recording.recorder.variables
        used = (blocks.read_by(ops) | set(outputs)) - blocks.defined_by(ops)
        self.inputs = sorted(index for index in used if variables[index].get("kind") != "CONSTANT")
        self.outputs = outputs
        written = blocks.written_storages(ops, variables)
        self._written = {index for index in self.inputs if variables[index]["storage"] in written}
        self._strides = {index: tuple(variables[index]["strides"]) for index in self.inputs}
        self._function: core.Function | None = None
        if ops:
            ops, variables, numbers = _renumbered(ops, variables, self.inputs, outputs)
            program = {
                "variables": variables,
                "ops": ops,
                "feeds": [numbers[index] for index in self.inputs],
                "fetches": [numbers[index] for index in outputs],
                "extensions": custom_ops.extensions(ops),
            }
            self._function = core.Function(program, str(recording.subject.target.device))

    def run(self, values: Values, seed: int = 0, step: int = 0) -> list[Tensor]:
        """It changes none of `values`."""
        if self._function is None:
            return [values[index] for index in self.outputs]
        feeds = [self._prepared(index, values[index]) for index in self.inputs]
        return self._function.run(feeds, seed, step)

    def _prepared(self, index: int, value: Tensor) -> Tensor:
        """Views rely on the strides of the capture."""
        strides = self._strides[index]
        if strides and value.stride() != strides and value.numel():
            return laid_out(value, strides, value.device)
        return value.clone() if index in self._written else value


def _renumbered(
    ops: list[Message], variables: list[Message], inputs: list[int], outputs: list[int]
) -> tuple[list[Message], list[Message], dict[int, int]]:
    """With only the variables that it uses, since each run makes room for all."""
    numbers = {index: number for number, index in enumerate(dict.fromkeys([*inputs, *outputs]))}

    def number(index: int) -> int:
        return numbers.setdefault(index, len(numbers))

    def value(given: Message) -> Message:
        if "list" in given:
            return {"list": {"items": [*map(value, given["list"]["items"])]}}
        return {"variable": number(given["variable"])} if "variable" in given else given

    def renumber(op: Message) -> Message:
        return op | {
            "arguments": [*map(value, op["arguments"])],
            "results": [*map(value, op["results"])],
            "writes": [*map(number, op["writes"])],
            "blocks": [{"ops": [*map(renumber, each["ops"])]} for each in op.get("blocks", ())],
        }

    ops, kept = [*map(renumber, ops)], []
    storages: dict[int, int] = {}
    for index, own in numbers.items():
        storage = storages.setdefault(variables[index]["storage"], own)
        kept.append(
            variables[index] | {"storage": storage} | ({"kind": "FEED"} if index in inputs else {})
        )
    return ops, kept, numbers
