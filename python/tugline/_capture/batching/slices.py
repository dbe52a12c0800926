"""Slices a recording to the ops that compute some variables, and runs them on the caller."""

from collections.abc import Mapping

from torch import Tensor

from tugline._base.native import core
from tugline._capture import blocks, custom_ops
from tugline._capture.blocks import Message
from tugline._capture.step import Recording
from tugline._capture.variables import laid_out

Values = Mapping[int, Tensor]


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
            program = {
                "ops": ops,
                "feeds": self.inputs,
                "fetches": outputs,
                "extensions": custom_ops.extensions(ops),
            }
            self._function = core.Function(program, variables, str(recording.subject.target.device))

    def run(self, values: Values, seed: int = 0, step: int = 0) -> list[Tensor]:
        """Returns the outputs, and changes none of `values`."""
        if self._function is None:
            return [values[index] for index in self.outputs]
        feeds = [self._prepared(index, values[index]) for index in self.inputs]
        return self._function.run(feeds, seed, step)

    def _prepared(self, index: int, value: Tensor) -> Tensor:
        """Gives a feed its captured strides, which the view ops rely on."""
        strides = self._strides[index]
        if strides and value.stride() != strides and value.numel():
            return laid_out(value, strides, value.device)
        return value.clone() if index in self._written else value
