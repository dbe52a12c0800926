"""How a captured step is run: uncut, or as micro-batches with a tail."""

import math
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Protocol

import torch
from torch import Tensor

from tugline._base.native import core
from tugline._capture.batch import Batch, BatchDims, Shape, micro_batch_sizes
from tugline._capture.batching.joins import gradients_of_parts, joined
from tugline._capture.batching.slices import Slice

if TYPE_CHECKING:
    from tugline._capture.dynamic_shapes import Domain

# Each micro-batch's program, rows and batch.
MicroBatches = list[tuple[int, int, int]]


@dataclass
class StepOutput:
    loss: float = math.nan
    metrics: dict[str, float] = field(default_factory=dict)
    outputs: list[Tensor] = field(default_factory=list)
    # Why the step did not commit, if it was not finite.
    not_finite: str = ""


class Stages(Protocol):
    def run(
        self, micro_batches: MicroBatches, batches: list[list[Tensor]], kind: core.StepKind
    ) -> StepOutput: ...
    def random_key(self) -> tuple[int, int]: ...
    def value_at(self, name: str, captured: Tensor) -> Tensor: ...


@dataclass
class Part:
    """The programs for micro-batches of one shape, or of all shapes in a domain."""

    shape: Shape
    domain: "Domain | None"
    program: int = 0
    # The program without its backward pass, if the tail must run between the two.
    forward_program: int | None = None

    def admits(self, shape: Shape) -> bool:
        return shape == self.shape or (self.domain is not None and self.domain.admits(shape))


@dataclass
class Step:
    """Runs one batch, or one of the user's own micro-batches, without a cut."""

    parts: list[Part]
    # These sentences appear in the plan.
    remarks: list[str] = field(default_factory=list)
    # Something prevents the cut that was asked for.
    is_prevented: bool = False
    writes_batch: bool = False

    @property
    def dims(self) -> BatchDims | None:
        """The batch axis of each tensor, or None if the step is not cut."""
        return None

    def split(self, batch: Batch) -> list[tuple[Part, int]] | None:
        """Returns each micro-batch's programs and rows, or None if one has no program."""
        return [(self.parts[0], batch.rows or 1)]

    def run(
        self,
        batch: Batch,
        micro_batches: list[tuple[Part, int]],
        stages: Stages,
        kind: core.StepKind,
    ) -> StepOutput:
        output = stages.run([(self.parts[0].program, 1, 0)], [[*batch.tensors.values()]], kind)
        output.outputs = [each.clone() for each in output.outputs]
        return output


@dataclass(kw_only=True)
class CutStep(Step):
    batch_dims: BatchDims
    micro_batches: int
    # These are variables of the whole batch's capture.
    feeds: list[int]
    state: dict[int, tuple[str, Tensor]]
    # What each micro-batch fetches, and which of those get a gradient from the tail.
    fetched: list[core.Join]
    seeded: list[core.Join]
    # This slice checks guards, and returns the counts and, without `between`, the gradients.
    before: Slice | None
    count_dtypes: list[torch.dtype]
    # This slice runs after the forward passes, and returns the results and then the gradients.
    between: Slice | None
    # Without `between`, this slice returns the results when the stages are done.
    after: Slice | None
    names: list[str]
    # The number of further results, which the forward pass stores in Python objects.
    side_outputs: int
    is_function: bool
    _last_split: dict[Shape, list[tuple[Part, int]] | None] = field(default_factory=dict)

    @property
    def dims(self) -> BatchDims:
        return self.batch_dims

    def split(self, batch: Batch) -> list[tuple[Part, int]] | None:
        if batch.shape not in self._last_split:
            self._last_split = {batch.shape: self._split(batch)}
        return self._last_split[batch.shape]

    def _split(self, batch: Batch) -> list[tuple[Part, int]] | None:
        sizes, parts = micro_batch_sizes(batch.rows_along(self.dims), self.micro_batches), {}
        for rows in set(sizes):
            shape = batch.micro_batch_shape(self.dims, rows)
            if (part := next((each for each in self.parts if each.admits(shape)), None)) is None:
                return None
            parts[rows] = part
        return [(parts[rows], rows) for rows in sizes]

    def run(
        self,
        batch: Batch,
        micro_batches: list[tuple[Part, int]],
        stages: Stages,
        kind: core.StepKind,
    ) -> StepOutput:
        tensors = [*batch.tensors.values()]
        if not (self.before or self.between or self.after) and self.dims == batch.leading_dims():
            # The runtime cuts these itself, in far less time.
            return stages.run(
                [(part.program, rows, 0) for part, rows in micro_batches], [tensors], kind
            )
        sizes = [rows for _, rows in micro_batches]
        values = dict(zip(self.feeds, tensors, strict=True))
        if self.writes_batch:
            values = {variable: tensor.clone() for variable, tensor in values.items()}
        values |= {variable: stages.value_at(*state) for variable, state in self.state.items()}
        key = stages.random_key()
        given = self.before.run(values, *key) if self.before else []
        counts, gradients = given[: len(self.count_dtypes)], given[len(self.count_dtypes) :]
        more = [_split_count(*each, sizes) for each in zip(counts, self.count_dtypes, strict=True)]

        def launch(programs: list[int], how: core.StepKind, batch: Batch = batch) -> StepOutput:
            own = batch.split(self.dims, sizes)
            feeds = [[*own[index], *(each[index] for each in more)] for index in range(len(own))]
            return stages.run([*zip(programs, sizes, range(len(own)), strict=True)], feeds, how)

        def join(outputs: list[Tensor]) -> None:
            for index, each in enumerate(self.fetched):
                values[each.variable] = joined(each, outputs[index :: len(self.fetched)], sizes)

        results: list[Tensor] = []
        if self.between:
            programs = [part.forward_program or 0 for part, _ in micro_batches]
            spare = batch.with_tensors([t.clone() for t in tensors]) if self.writes_batch else batch
            join(launch(programs, core.StepKind.DRY, spare).outputs)
            found = self.between.run(values, *key)
            count = len(self.names) + self.side_outputs
            results, gradients = found[:count], found[count:]
            if not results[0].isfinite().all():
                # NaN gradients make the stages skip the step, like any other that is not finite.
                gradients = [torch.full_like(gradient, math.nan) for gradient in gradients]
        more += [
            gradients_of_parts(*each, sizes) for each in zip(self.seeded, gradients, strict=True)
        ]
        output = launch([part.program for part, _ in micro_batches], kind)
        if self.after and not output.not_finite:
            join(output.outputs)
            results = self.after.run(values, *key)
        return self._with(output, results)

    def _with(self, output: StepOutput, results: list[Tensor]) -> StepOutput:
        output.outputs = [each.clone() for each in results[len(self.names) :]]
        if self.is_function:
            output.outputs[:0] = results[: len(self.names)]
        if results and not self.is_function and not output.not_finite:
            named = {name: float(value) for name, value in zip(self.names, results, strict=False)}
            output.loss = named.pop(LOSS, output.loss)
            output.metrics = output.metrics | named
        return output


# The name of the loss among a tail's results, which no key of the user's can be.
LOSS = ""


def _split_count(count: Tensor, dtype: torch.dtype, sizes: list[int]) -> list[Tensor]:
    """Divides a count by rows. If all rows count alike, each micro-batch gets its own count."""
    total, rows = float(count), sum(sizes)
    parts = {n: torch.tensor([total * n / rows], dtype=dtype, device="cpu") for n in set(sizes)}
    return [parts[n] for n in sizes]
