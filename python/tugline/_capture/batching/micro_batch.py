"""Finishes a micro-batch's capture, so that it does its part of the whole batch's step."""

import functools
from collections.abc import Collection

import torch
from torch import Tensor

from tugline._base.native import core
from tugline._capture import blocks, custom_ops
from tugline._capture.batching.analysis import Analysis, UncuttableError
from tugline._capture.batching.forward_pass import GUARD_OP
from tugline._capture.batching.tail import start_of_gradient
from tugline._capture.blocks import Message
from tugline._capture.step import Capture

_SUM_REDUCTION = 2


class MicroBatch:
    """Adds feeds for the micro-batch's part of each count, and for the gradients of its fetches."""

    def __init__(self, analysis: Analysis) -> None:
        self._analysis, self._cut = analysis, analysis.cut
        self._recording = analysis.micro.recording
        self._recorder = self._recording.recorder
        self._joins = {join.variable: join for join in self._cut.joins}
        self._nll_losses = [*map(analysis.micro_batch_op, self._cut.nll_losses)]
        for index in self._cut.drawn_once:
            # An op that repeats a draw is marked when the capture is complete.
            if (op := analysis.micro_batch_op(index))["random_ordinal"] > 0:
                op["random_ordinal"] += core.ONCE_A_STEP
        # For each count, the feed that replaces it.
        self._replaced: dict[int, int] = {}
        self._views: list[Message] = []
        self.count_dtypes: list[torch.dtype] = []
        for op in self._nll_losses:
            counted = op["results"][1]["variable"]
            self._feed_count(counted, self._recorder.table.tensors[counted].dtype)

    def weighted(self, names: Collection[str], fetched: list[int]) -> Capture:
        """Keeps the micro-batch's own loss, which is right once it divides by the fed counts."""
        recording, tensors = self._recording, self._recorder.table.tensors
        for variable in map(self._analysis.counterpart, self._cut.denominators):
            readers = (op for op in self._recorder.ops if variable in blocks.read_by([op]))
            quotients = [v for op in readers for v in (*blocks.defined_by([op]), *op["writes"])]
            self._feed_count(variable, tensors[quotients[0] if quotients else variable].dtype)
        recording.results = {name: t for name, t in recording.results.items() if name in names}
        unwanted = self._guards(in_tail=True)
        self._recorder.ops[:] = [op for op in self._recorder.ops if id(op) not in unwanted]
        return self._with_counts(recording.finish(self._outputs(fetched)))

    def seeded(
        self, fetched: list[int], seeded: Collection[int], checked: Collection[int]
    ) -> Capture:
        """Keeps only the body, whose backward pass starts from gradients that are fed."""
        recording, recorder = self._recording, self._recorder
        starts, seeds = [], []
        outputs = self._outputs(fetched)
        with recording.resumed():
            for variable in seeded:
                own = self._analysis.counterpart(variable)
                like = recorder.table.tensors[own]
                starts.append(
                    start_of_gradient(recording, own, self._joins[variable].is_overwritten)
                )
                seeds.append(self._new_feed(like.numel(), like.dtype, like.device).view(like.shape))
        backward = functools.partial(torch.autograd.backward, starts, seeds) if starts else None
        finite = [fetched.index(variable) for variable in checked]
        checks = self._guards(in_tail=False)
        captured = self._with_counts(recording.finish_from(outputs, finite, backward))
        self._drop_the_tail(captured.program, checks)
        return captured

    def _outputs(self, fetched: list[int]) -> list[Tensor]:
        recorder, variables = self._recorder, [*map(self._analysis.counterpart, fetched)]
        # Such a tensor stands for a later variable by now.
        if any(recorder.table.variable(recorder.table.tensors[own]) != own for own in variables):
            raise UncuttableError("rows mix in a tensor whose shape is then changed in place")
        with self._recording.resumed():
            return [
                # State is copied, because a stage would send it only after the update.
                recorder.table.tensors[own].clone()
                if recorder.table.storage(own) in recorder.state
                else recorder.table.tensors[own]
                for own in variables
            ]

    def _drop_the_tail(self, program: Message, checks: set[int]) -> None:
        analysis, variables = self._analysis, program["variables"]

        def storages(op: Message) -> set[int]:
            return {variables[written]["storage"] for written in op["writes"]}

        overwritten = {
            variables[analysis.counterpart(join.variable)]["storage"]
            for join in self._cut.joins
            if join.is_overwritten and not join.is_early
        }
        ops = [op for op in program["ops"] if overwritten.isdisjoint(storages(op))]
        kept = checks | {
            id(op)
            for op in ops
            if op["role"] == "BACKWARD" or any("kind" in variables[each] for each in storages(op))
        }
        program["ops"] = blocks.backward_slice(ops, variables, program["fetches"], roots=kept)

    def _guards(self, in_tail: bool) -> set[int]:
        """Returns the ids of the tail's guards, or else of the checks that the body makes."""
        analysis, tail = self._analysis, set(self._cut.tail)
        own = {
            id(analysis.micro.ops[theirs].outer)
            for ours, theirs in analysis.alignment.ops.items()
            if ours not in tail and not analysis.whole.ops[ours].op["results"]
            if not analysis.whole.ops[ours].op["writes"]
        }
        guards = {id(op) for op in self._recorder.ops if op["type"] == GUARD_OP}
        return guards - own if in_tail else own

    def _new_feed(self, size: int, dtype: torch.dtype, device: torch.device) -> Tensor:
        recorder = self._recorder
        with recorder.unrecorded():
            feed = torch.empty(size, dtype=dtype, device=device)
        name = f"from the whole batch {len(self._recording.more_feeds)}"
        self._recording.more_feeds.append(recorder.table.declare(feed, name=name, kind="FEED"))
        return feed

    def _feed_count(self, variable: int, dtype: torch.dtype) -> None:
        recorder = self._recorder
        with self._recording.resumed():
            count = self._new_feed(1, dtype, recorder.table.tensors[variable].device).view(())
        self._views.append(recorder.ops.pop() | {"position": 0})
        self._replaced[variable] = recorder.table.variable(count)
        self.count_dtypes.append(dtype)

    def _with_counts(self, captured: Capture) -> Capture:
        """A mean over no targets would be NaN, so each becomes a sum and a division."""
        ops, variables = captured.program["ops"], captured.program["variables"]
        if not self._replaced:
            return captured
        present = {id(op) for op in ops}
        ops[:0] = self._views
        for op in ops:
            op["arguments"] = [
                {"variable": self._replaced[each["variable"]]}
                if each.get("variable") in self._replaced
                else each
                for each in op["arguments"]
            ]
        for op in (each for each in self._nll_losses if id(each) in present):
            mean, counted = op["results"]
            total = {"variable": len(variables)}
            variables.append(variables[mean["variable"]] | {"storage": len(variables)})
            count = {"variable": self._replaced[counted["variable"]]}
            division = {"type": "aten::div.Tensor", "arguments": [total, count], "results": [mean]}
            ops.insert(next(i for i, each in enumerate(ops) if each is op) + 1, op | division)
            op["arguments"][3], op["results"] = {"integer": _SUM_REDUCTION}, [total, counted]
        return captured


def forward_only(captured: Capture, fetches: int, seeds: int) -> Message:
    """Drops the backward pass and its seed feeds, and keeps the first `fetches` fetches."""
    program, lookups = captured.program, len(captured.lookups.calls) if captured.lookups else 0
    # The weight and the lookups follow the seeds.
    end = len(program["feeds"]) - 1 - lookups
    unfed = set(program["feeds"][end - seeds : end])
    ops = [op for op in program["ops"] if op["role"] == "FORWARD"]
    ops = [op for op in ops if unfed.isdisjoint(blocks.read_by([op]))]
    return program | {
        "ops": ops,
        "feeds": [feed for feed in program["feeds"] if feed not in unfed],
        "fetches": program["fetches"][:fetches],
        "finite": [],
        "optional_gradients": [],
        "extensions": custom_ops.extensions(ops),
    }
