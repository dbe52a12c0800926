"""How a captured step is run: as one piece, or as micro-batches with a tail."""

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

# Each piece's program, rows and batch.
Pieces = list[tuple[int, int, int]]


@dataclass
class Outcome:
    loss: float = math.nan
    metrics: dict[str, float] = field(default_factory=dict)
    outputs: list[Tensor] = field(default_factory=list)
    # Why the step did not commit, if it was not finite.
    not_finite: str = ""


class Stages(Protocol):
    def run(self, pieces: Pieces, batches: list[list[Tensor]], kind: core.StepKind) -> Outcome: ...
    def random_key(self) -> tuple[int, int]: ...
    def value_at(self, name: str, captured: Tensor) -> Tensor: ...


@dataclass
class Part:
    """The programs for one shape of piece, or for all in its domain."""

    shape: Shape
    domain: "Domain | None"
    program: int = 0
    # The same without the backward pass, if the tail must run between the two.
    forward_program: int | None = None

    def admits(self, shape: Shape) -> bool:
        return shape == self.shape or (self.domain is not None and self.domain.admits(shape))


@dataclass
class Step:
    """Of one batch, or of one of the user's own micro-batches."""

    parts: list[Part]
    # What the plan says of it.
    remarks: list[str] = field(default_factory=list)
    # Something prevents the cut that was asked for.
    is_prevented: bool = False
    writes_batch: bool = False

    @property
    def dims(self) -> BatchDims | None:
        """None if it is not cut."""
        return None

    def pieces(self, batch: Batch) -> list[tuple[Part, int]] | None:
        """Each with its rows. None if it has no program for one of them."""
        return [(self.parts[0], batch.rows or 1)]

    def run(
        self, batch: Batch, pieces: list[tuple[Part, int]], stages: Stages, kind: core.StepKind
    ) -> Outcome:
        outcome = stages.run([(self.parts[0].program, 1, 0)], [[*batch.tensors.values()]], kind)
        outcome.outputs = [output.clone() for output in outcome.outputs]
        return outcome


@dataclass(kw_only=True)
class CutStep(Step):
    batch_dims: BatchDims
    micro_batches: int
    # By variable of the whole batch's capture.
    feeds: list[int]
    state: dict[int, tuple[str, Tensor]]
    # What each micro-batch fetches, and of those what gets a gradient from the tail.
    fetched: list[core.Join]
    seeded: list[core.Join]
    # It checks guards and gives the counts, and then the gradients unless `between` does.
    before: Slice | None
    count_dtypes: list[torch.dtype]
    # It runs after the forward passes. It gives the results `names`, and then the gradients.
    between: Slice | None
    # Or else this gives them, when the stages are done.
    after: Slice | None
    names: list[str]
    # So many more follow those.
    notes: int
    is_function: bool
    _known_pieces: dict[Shape, list[tuple[Part, int]] | None] = field(default_factory=dict)

    @property
    def dims(self) -> BatchDims:
        return self.batch_dims

    def pieces(self, batch: Batch) -> list[tuple[Part, int]] | None:
        if batch.shape not in self._known_pieces:
            self._known_pieces = {batch.shape: self._find_pieces(batch)}
        return self._known_pieces[batch.shape]

    def _find_pieces(self, batch: Batch) -> list[tuple[Part, int]] | None:
        sizes, parts = micro_batch_sizes(batch.rows_along(self.dims), self.micro_batches), {}
        for rows in set(sizes):
            shape = batch.micro_batch_shape(self.dims, rows)
            if (part := next((each for each in self.parts if each.admits(shape)), None)) is None:
                return None
            parts[rows] = part
        return [(parts[rows], rows) for rows in sizes]

    def run(
        self, batch: Batch, pieces: list[tuple[Part, int]], stages: Stages, kind: core.StepKind
    ) -> Outcome:
        tensors = [*batch.tensors.values()]
        if not (self.before or self.between or self.after) and self.dims == batch.leading_dims():
            # The runtime cuts these itself, in far less time.
            return stages.run([(part.program, rows, 0) for part, rows in pieces], [tensors], kind)
        sizes = [rows for _, rows in pieces]
        values = dict(zip(self.feeds, tensors, strict=True))
        if self.writes_batch:
            values = {variable: tensor.clone() for variable, tensor in values.items()}
        values |= {variable: stages.value_at(*state) for variable, state in self.state.items()}
        key = stages.random_key()
        given = self.before.run(values, *key) if self.before else []
        counts, gradients = given[: len(self.count_dtypes)], given[len(self.count_dtypes) :]
        more = [_shares(*each, sizes) for each in zip(counts, self.count_dtypes, strict=True)]

        def launch(programs: list[int], how: core.StepKind, batch: Batch = batch) -> Outcome:
            own = batch.split(self.dims, sizes)
            feeds = [[*own[index], *(each[index] for each in more)] for index in range(len(own))]
            return stages.run([*zip(programs, sizes, range(len(own)), strict=True)], feeds, how)

        def join(outputs: list[Tensor]) -> None:
            for index, each in enumerate(self.fetched):
                values[each.variable] = joined(each, outputs[index :: len(self.fetched)], sizes)

        results: list[Tensor] = []
        if self.between:
            programs = [part.forward_program or 0 for part, _ in pieces]
            spare = batch.with_tensors([t.clone() for t in tensors]) if self.writes_batch else batch
            join(launch(programs, core.StepKind.DRY, spare).outputs)
            found = self.between.run(values, *key)
            count = len(self.names) + self.notes
            results, gradients = found[:count], found[count:]
            if not results[0].isfinite().all():
                # So that the stages fail it, as they would any step that is not finite.
                gradients = [torch.full_like(gradient, math.nan) for gradient in gradients]
        more += [
            gradients_of_parts(*each, sizes) for each in zip(self.seeded, gradients, strict=True)
        ]
        outcome = launch([part.program for part, _ in pieces], kind)
        if self.after and not outcome.not_finite:
            join(outcome.outputs)
            results = self.after.run(values, *key)
        return self._with(outcome, results)

    def _with(self, outcome: Outcome, results: list[Tensor]) -> Outcome:
        outcome.outputs = [each.clone() for each in results[len(self.names) :]]
        if self.is_function:
            outcome.outputs[:0] = results[: len(self.names)]
        if results and not self.is_function and not outcome.not_finite:
            named = {name: float(value) for name, value in zip(self.names, results, strict=False)}
            outcome.loss = named.pop(LOSS, outcome.loss)
            outcome.metrics = outcome.metrics | named
        return outcome


# The name of the loss among a tail's results, which no key of the user's can be.
LOSS = ""


def _shares(count: Tensor, dtype: torch.dtype, sizes: list[int]) -> list[Tensor]:
    """Where all rows count alike, each is just the piece's own count."""
    total, rows = float(count), sum(sizes)
    shares = {n: torch.tensor([total * n / rows], dtype=dtype, device="cpu") for n in set(sizes)}
    return [shares[n] for n in sizes]
