"""Runs a step on a `LazyBatch`, of which each replica reads its own rows if it can."""

import pickle
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from tugline._base.errors import CaptureError, Error, NodeError, OpError
from tugline._base.native import core
from tugline._base.source import warn
from tugline._capture.batch import Batch, micro_batch_sizes
from tugline._capture.batching.steps import CutStep, MicroBatches, StepOutput
from tugline._capture.callback import OP_TYPE
from tugline._capture.custom_ops import extensions_for
from tugline._train.captured import Match
from tugline._train.fingerprint import digest_of
from tugline._train.kept_batches import KeptBatches
from tugline._train.loading import shares
from tugline._train.loading.loader import DataLoader, LazyBatch
from tugline._train.loading.shares import Axis, Reading, Request, Share, Summary, kind_of
from tugline._train.loading.source import Source, UnshareableError, as_tensor
from tugline._train.options import Settings
from tugline._train.packed import unpack
from tugline._train.programs import Programs
from tugline._train.table_steps import TableSteps

# For each replica that has any, its micro-batches' first rows and counts of rows.
Rows = dict[int, list[tuple[int, int]]]
# Calls a method of those replicas' shares, each with its own arguments.
Ask = Callable[[Callable[..., Any], Mapping[int, tuple[Any, ...]]], dict[int, Any]]


@dataclass
class _Pattern:
    """What a batch that rank 0 has loaded says of the next ones."""

    # Its tensors are not kept.
    batch: Batch
    kind: str
    step: CutStep
    program: int


@dataclass
class _Known:
    """What the batches so far have shown of one loader."""

    # Each epoch has a new one, whose digest is computed when a replica first needs it.
    source: Source
    digest: str = ""
    pattern: _Pattern | None = None
    is_refused: bool = False


class Dealer:
    """Rank 0 loads the first batch itself, and any for which the replicas' shares will not do."""

    def __init__(
        self, stages: core.Pipeline, programs: Programs, steps: TableSteps, settings: Settings
    ) -> None:
        self._settings = settings
        self._stages, self._programs, self._steps = stages, programs, steps
        self._known: weakref.WeakKeyDictionary[DataLoader, _Known] = weakref.WeakKeyDictionary()
        weakref.finalize(self, shares.latest_shares.pop, id(self), None)

    def run(self, lazy: LazyBatch, kind: core.StepKind) -> StepOutput:
        known, obstacle = self._known_of(lazy), None
        try:
            if known.pattern and (output := self._run_in_shares(lazy, known.pattern, kind)):
                return output
        except UnshareableError as error:
            obstacle = error
        # An error in the user's dataset now comes from this process, with its own traceback.
        examples = lazy.source.read(lazy.indices, lazy.key)
        tree = lazy.collate(examples)
        output = self._programs.run([tree], False, self._steps, kind)
        try:
            if obstacle is None and not known.is_refused:
                known.pattern = self._pattern_in(tree, lazy.source, examples)
        except UnshareableError as error:
            obstacle = error
        if obstacle is not None:
            known.pattern, known.is_refused = None, True
            warn(f"rank 0 loads all of each batch from now on, because {obstacle}")
        return output

    def _known_of(self, lazy: LazyBatch) -> _Known:
        known = self._known.get(lazy.loader)
        if known is None or known.source.dataset is not lazy.source.dataset:
            known = self._known[lazy.loader] = _Known(lazy.source)
        elif known.source is not lazy.source:
            known.source, known.digest = lazy.source, ""
        return known

    def _latest_cut(self, batch: Batch) -> tuple[CutStep, int] | None:
        """Returns the step that has just run and a program of it, if several replicas had rows."""
        [(captured, micro_batches)] = self._programs.latest
        step, program = captured.step, micro_batches[0][0].program
        count = sum(rows for _, rows in micro_batches)
        if not isinstance(step, CutStep) or len(self._rows(step, program, count)) < 2:
            return None
        if not self._takes_shares(step, program, batch):
            raise UnshareableError("the step needs the batch in one piece")
        return step, program

    def _takes_shares(self, step: CutStep, program: int, batch: Batch) -> bool:
        is_cut_by_rows = step.dims == batch.leading_dims()
        return is_cut_by_rows and not step.writes_batch and program not in self._steps.lookups

    def _pattern_in(self, tree: Any, source: Source, examples: list[Any]) -> _Pattern | None:
        """Checks, on the batch that has just run, that its shares would have made the same."""
        if (cut := self._latest_cut(batch := Batch(tree))) is None:
            return None
        kind, rows = kind_of(batch, len(examples)), self._rows(*cut, len(examples))
        local = {
            replica: Share(source, [examples[i] for i in _rows_in(own)], own)
            for replica, own in rows.items()
        }

        def ask(method: Callable[..., Any], given: Mapping[int, tuple[Any, ...]]) -> dict[int, Any]:
            return {replica: method(local[replica], *each) for replica, each in given.items()}

        try:
            summaries = _collate_alike(ask, rows, kind, [], digests=False)
        except UnshareableError:
            raise
        except Exception as error:
            raise UnshareableError(f"collate_fn fails on a part of a batch: {error!r}") from None
        for replica, share in local.items():
            own = [tensor[_rows_in(rows[replica])] for tensor in batch.tensors.values()]
            if summaries is None or digest_of(own) != digest_of(share.tensors.values()):
                raise UnshareableError(
                    "collate_fn makes other rows of a part of a batch than of all"
                )
        empty = [torch.empty(0, dtype=t.dtype, device="cpu") for t in batch.tensors.values()]
        return _Pattern(Batch(batch.rebuild(empty, lambda _: None)), kind, *cut)

    def _rows(self, step: CutStep, program: int, count: int) -> Rows:
        sizes = micro_batch_sizes(count, step.micro_batches)
        starts = [*accumulate(sizes, initial=0)]
        dealt = enumerate(self._stages.shares_of([program] * len(sizes)))
        return {replica: [(starts[i], sizes[i]) for i in own] for replica, own in dealt if own}

    def _run_in_shares(
        self, lazy: LazyBatch, pattern: _Pattern, kind: core.StepKind
    ) -> StepOutput | None:
        """Returns None, with nothing changed, if rank 0 must load this batch."""
        if not self._programs.has(pattern.step):
            return None
        rows = self._rows(pattern.step, pattern.program, len(lazy))
        columns, ask = _columns(pattern.batch, pattern.step), partial(self._ask, lazy, rows.copy())
        digests, summaries = self._settings.planner["tensor_parallel"] > 1, None
        replicas = len(self._stages.shares_of([]))
        with _asking():
            summaries = _collate_alike(ask, rows, pattern.kind, columns, digests)
        if summaries is None:
            return None

        def fits(found: Match) -> bool:
            step, program = found.captured.step, found.micro_batches[0][0].program
            return (
                isinstance(step, CutStep)
                and self._takes_shares(step, program, found.batch)
                and set(_columns(pattern.batch, step)) <= set(columns)
                and self._rows(step, program, len(lazy)) == rows
            )

        sizes, values = summaries[0].sizes, {r: each.columns for r, each in summaries.items()}
        stages = _KeptStages(self._steps, lazy, len(pattern.batch.tensors))
        # With the whole batch, the step is captured anew, or else fails in the same way.
        with suppress(CaptureError, OpError):
            tree = _whole(pattern.batch, rows, sizes, values)
            if output := self._programs.run_if_captured(tree, stages, kind, fits):
                return output
        values = {}
        # A recovery may have replaced the ranks since.
        with suppress(NodeError, OpError):
            if len(self._stages.shares_of([])) == replicas:
                values = ask(Share.columns, dict.fromkeys(rows, ()))
        if not values:
            return None
        tree = _whole(pattern.batch, rows, sizes, values)
        output = self._programs.run([tree], False, self._steps, kind)
        known = self._known_of(lazy)
        with suppress(UnshareableError):
            known.pattern = None
            cut = self._latest_cut(Batch(tree)) or (pattern.step, pattern.program)
            known.pattern = _Pattern(pattern.batch, pattern.kind, *cut)
        return output

    def _ask(
        self,
        lazy: LazyBatch,
        unread: Rows,
        method: Callable[..., Any],
        given: Mapping[int, tuple[Any, ...]],
    ) -> dict[int, Any]:
        """An `Ask` of the ranks. The first one has them read their examples."""
        if not (known := self._known_of(lazy)).digest:
            known.digest = lazy.source.dump()[0]
            shares.own_sources[known.digest] = lazy.source
        requests = {}
        for replica, arguments in given.items():
            request = requests[replica] = Request(id(self), method, arguments)
            if own := unread.pop(replica, None):
                indices = [lazy.indices[row] for row in _rows_in(own)]
                request.reading = Reading(known.digest, indices, lazy.key, own)
        replies = self._send(requests, {}, [])
        if lacking := {
            r: requests[r] for r, each in replies.items() if any(x is None for x in each)
        }:
            load = {"extensions": extensions_for({OP_TYPE})}
            replies |= self._send(lacking, load, lazy.source.dump()[1])
        for each in replies.values():
            if isinstance(each[0], Summary) and any(x.digest != each[0].digest for x in each):
                raise UnshareableError(
                    "the ranks of a stage read other values for the same example"
                )
        return {replica: each[0] for replica, each in replies.items()}

    def _send(
        self, requests: dict[int, Request], load: dict[str, Any], dumped: list[Tensor]
    ) -> dict[int, list[Any]]:
        """Returns the replies of each replica's ranks."""
        arguments = [
            [as_tensor(pickle.dumps(requests[replica])), *dumped] if replica in requests else []
            for replica in range(len(self._stages.shares_of([])))
        ]
        replies = zip(sorted(requests), self._stages.load_feeds(load, arguments), strict=True)
        return {r: [None if x is None else unpack(x) for x in each] for r, each in replies}


def _collate_alike(
    ask: Ask, rows: Rows, kind: str, columns: list[str], digests: bool
) -> dict[int, Summary] | None:
    """Has the shares collated and padded alike, or else returns None."""
    summaries: dict[int, Summary] = ask(Share.collate, dict.fromkeys(rows, (columns, digests)))
    if any(each.kind != kind for each in summaries.values()):
        return None
    first = summaries[min(rows)].sizes
    sizes = {axis: max(each.sizes[axis] for each in summaries.values()) for axis in first}
    narrow = [replica for replica, each in summaries.items() if each.sizes != sizes]
    wanted: dict[int, list[Axis]] = {}
    for axis, size in sizes.items():
        if any(summaries[replica].sizes[axis] != size for replica in narrow):
            widest = next(r for r, each in summaries.items() if each.sizes[axis] == size)
            wanted.setdefault(widest, []).append(axis)
    if narrow:
        found = ask(Share.widest, {replica: (axes,) for replica, axes in wanted.items()})
        examples = [example for each in found.values() for example in each]
        summaries |= ask(Share.collate, dict.fromkeys(narrow, (columns, digests, examples)))
    return (
        summaries if all((x.kind, x.sizes) == (kind, sizes) for x in summaries.values()) else None
    )


def _rows_in(micro_batches: list[tuple[int, int]]) -> list[int]:
    return [row for first, rows in micro_batches for row in range(first, first + rows)]


def _columns(batch: Batch, step: CutStep) -> list[str]:
    """The tensors that rank 0 computes with, such as labels of which a mean counts only some."""
    read = {v for each in (step.before, step.between, step.after) if each for v in each.inputs}
    return [path for path, feed in zip(batch.tensors, step.feeds, strict=True) if feed in read]


def _whole(
    batch: Batch, rows: Rows, sizes: dict[Axis, int], values: dict[int, dict[str, Tensor]]
) -> Any:
    """Returns the whole batch. Only the tensors that have `values` are written, and take memory."""
    count, tensors = sum(size for own in rows.values() for _, size in own), []
    for path, tensor in batch.tensors.items():
        shape = [count, *(size for (own, _), size in sizes.items() if own == path)]
        tensors.append(whole := torch.empty(shape, dtype=tensor.dtype, device="cpu"))
        for replica, own in rows.items() if path in values[0] else ():
            parts = values[replica][path].split([size for _, size in own])
            for (first_row, size), each in zip(own, parts, strict=True):
                whole[first_row : first_row + size] = each
    return batch.rebuild(tensors, lambda _: None)


@contextmanager
def _asking() -> Iterator[None]:
    try:
        yield
    except NodeError:
        # The step then notices the loss too, and recovers from it if it can.
        pass
    except Error as error:
        raise UnshareableError(f"a replica cannot load its rows: {error}") from None


class _KeptStages:
    """Runs micro-batches whose first `count` feeds the replicas have kept."""

    def __init__(self, steps: TableSteps, lazy: LazyBatch, count: int) -> None:
        self._steps, self._lazy, self._count = steps, lazy, count
        self.random_key, self.value_at = steps.random_key, steps.value_at

    def run(
        self, micro_batches: MicroBatches, batches: list[list[Tensor]], kind: core.StepKind
    ) -> StepOutput:
        others = [batch[self._count :] for batch in batches]
        placeholders = [torch.empty(0, device="meta")] * self._count
        kept = KeptBatches([*placeholders, *each] for each in others)
        sizes = [rows for _, rows, _ in micro_batches] if len(batches) > 1 else [len(self._lazy)]
        kept.load = partial(_load_again, self._lazy, sizes, others)
        return self._steps.run(micro_batches, kept, kind)


def _load_again(
    lazy: LazyBatch, sizes: list[int], others: list[list[Tensor]]
) -> list[list[Tensor]]:
    batch = Batch(lazy.load())
    own = batch.split(batch.leading_dims(), sizes)
    return [[*feeds, *more] for feeds, more in zip(own, others, strict=True)]
