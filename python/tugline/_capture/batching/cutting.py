"""Captures a step of a whole batch, in micro-batches if they can give its result."""

from collections.abc import Iterable
from dataclasses import dataclass

from tugline._base.errors import CaptureError
from tugline._base.native import core
from tugline._base.source import quote
from tugline._capture.batch import BatchDims, micro_batch_sizes
from tugline._capture.batching import analysis as analysing
from tugline._capture.batching.analysis import Analysis, UncuttableError
from tugline._capture.batching.forward_pass import ForwardPass
from tugline._capture.batching.micro_batch import MicroBatch
from tugline._capture.batching.own_gradients import op_that_needs_the_whole_batch
from tugline._capture.batching.steps import LOSS, CutStep, Part, Step
from tugline._capture.batching.tail import Tail
from tugline._capture.batching.weighting import SUMS, row_weighted_results
from tugline._capture.blocks import Message, written_storages
from tugline._capture.garbage import collector_paused
from tugline._capture.step import Capture, Recording, Subject, capture


@dataclass
class CapturedStep:
    step: Step
    # The whole batch's capture has no program if the step is cut. Each part has its own.
    whole: Capture
    parts: list[Capture]


def uncut(
    captured: Capture, subject: Subject, obstacle: UncuttableError | None = None
) -> CapturedStep:
    step = Step([Part(subject.batch.shape, captured.domain)], writes_batch=_writes_a_feed(captured))
    if obstacle is not None:
        step.is_prevented = True
        step.remarks = [_at(f"The batch is not cut: {obstacle.reason}", obstacle.op)]
    return CapturedStep(step, captured, [captured])


@collector_paused()
def capture_step(
    subject: Subject, micro_batches: int, is_auto: bool, axes: Iterable[BatchDims] | None = None
) -> CapturedStep:
    """Tries the given batch axes, or else all candidates."""
    axes = list(analysing.candidates(subject.batch) if axes is None else axes)
    if micro_batches == 1:
        return uncut(capture(subject), subject)
    recording = Recording(subject)
    recording.forward(logs_calls=True)
    whole = ForwardPass(recording)
    try:
        if is_auto and (writer := analysing.first_statistics(whole)) is not None:
            reason = "a buffer is written, which must see the whole batch, and only once"
            raise UncuttableError(reason, writer)
        dims, analyses = _first_that_works(whole, axes, micro_batches)
    except UncuttableError as obstacle:
        return uncut(recording.finish(), subject, obstacle)
    recording.refuse_carried_tensors()
    try:
        cut = _cut(whole, dims, analyses, micro_batches)
    except UncuttableError as obstacle:
        return uncut(capture(subject), subject, obstacle)
    except CaptureError:
        # If the error is in the user's code, the uncut capture raises it again.
        failure = UncuttableError("its backward pass cannot be captured in parts")
        return uncut(capture(subject), subject, failure)
    if cut.parts[0].own_gradient_ops:
        captured = capture(subject)
        if (op := op_that_needs_the_whole_batch(captured, cut.parts[0])) is not None:
            reason = "the backward pass needs a gradient of the whole batch"
            return uncut(captured, subject, UncuttableError(reason, op))
    return cut


def _first_that_works(
    whole: ForwardPass, axes: list[BatchDims], micro_batches: int
) -> tuple[BatchDims, list[Analysis]]:
    obstacles = []
    for dims in axes:
        sizes = micro_batch_sizes(whole.recording.subject.batch.rows_along(dims), micro_batches)
        if len(sizes) < 2:
            obstacles.append(UncuttableError("it has a single row"))
            # Any other axis would be a coincidence, and might not hold for the next batch.
            break
        try:
            # The largest goes first, because the first plan decides who owns the parameters.
            analyses = [Analysis(whole, dims, rows) for rows in sorted(set(sizes), reverse=True)]
            if any(_summary(each.cut) != _summary(analyses[0].cut) for each in analyses):
                raise UncuttableError("it runs differently on micro-batches of other sizes")
        except UncuttableError as obstacle:
            obstacles.append(obstacle)
        else:
            return dims, analyses
    raise obstacles[0] if obstacles else UncuttableError("it has no tensor with rows")


def _summary(cut: core.BatchCut) -> object:
    joins = [
        (j.variable, p.is_sharded, p.dim, p.repeats, p.reduce, j.is_overwritten)
        for j, p in ((join, join.placement) for join in cut.joins)
    ]
    return joins, cut.tail, cut.nll_losses, cut.drawn_once


def _cut(
    whole: ForwardPass, dims: BatchDims, analyses: list[Analysis], micro_batches: int
) -> CapturedStep:
    recording, cut = whole.recording, analyses[0].cut
    subject, table = recording.subject, recording.recorder.table
    forward, tail = recording.so_far(), Tail(whole, cut)
    counts = [tail.count_targets(whole.ops[index].op) for index in cut.nll_losses]
    loss_names = set(SUMS if "loss_sum" in recording.results else ["loss"])
    results = {name: table.variable(result) for name, result in recording.results.items()}

    side_outputs = [*map(table.variable, recording.side_outputs)]

    weighted = (
        set()
        if subject.is_function
        else _weighted(analyses, tail, loss_names, results, side_outputs)
    )
    if weighted:
        counts += cut.denominators
    elif not subject.is_function:
        results = {LOSS: table.variable(loss := tail.loss())} | results
    left_out = weighted | (set() if subject.is_function else loss_names)
    results = {name: variable for name, variable in results.items() if name not in left_out}
    outputs = [*results.values(), *side_outputs]

    gradients: dict[int, int] = {}
    if subject.trained is not None and not weighted:
        if not loss.requires_grad:
            raise UncuttableError("the loss has no gradient")
        gradients = tail.gradients(loss)
        if recording.eager is not None and recording.eager.presences:
            reason = "rows mix in Python code that uses parameters"
            raise UncuttableError(reason, whole.ops[cut.tail[0]].op)
    seeds = [*gradients.values()]
    waits = bool(seeds) and bool(tail.late_guards or tail.joins.keys() & tail.slice(seeds).inputs)
    early = counts if waits else counts + seeds
    before = tail.slice(early, tail.early_guards) if early or tail.early_guards else None
    last = tail.slice(outputs + seeds * waits, tail.late_guards) if outputs else None

    fetched = [variable for variable in (last.inputs if last else ()) if variable in tail.joins]
    # In a one-pass step the loss is finite if these sums and means are.
    summed = (core.ReduceOp.SUM, core.ReduceOp.MEAN)
    of_loss = tail.slice(outputs[:1]).inputs if seeds and not waits else []
    checked = [v for v in fetched if v in of_loss and tail.joins[v].placement.reduce in summed]
    micros = [MicroBatch(each) for each in analyses]
    parts = [
        micro.weighted(weighted, fetched) if weighted else micro.seeded(fetched, gradients, checked)
        for micro in micros
    ]
    inputs = {variable for each in (before, last) if each for variable in each.inputs}
    step = CutStep(
        [
            Part(each.micro.recording.subject.batch.shape, part.domain)
            for each, part in zip(analyses, parts, strict=True)
        ],
        _remarks(whole, cut, dims, waits),
        writes_batch=any(map(_writes_a_feed, parts)),
        batch_dims=dims,
        micro_batches=micro_batches,
        feeds=recording.feeds,
        state={
            variable: (whole.variables[variable]["name"], recording.recorder.state[variable])
            for variable in inputs & recording.recorder.state.keys()
        },
        fetched=[tail.joins[variable] for variable in fetched],
        seeded=[tail.joins[variable] for variable in gradients],
        before=before,
        count_dtypes=micros[0].count_dtypes,
        between=last if waits else None,
        after=None if waits else last,
        names=list(results),
        side_outputs=len(side_outputs),
        is_function=subject.is_function,
    )
    forward.domain = recording.so_far().domain
    return CapturedStep(step, forward, parts)


def _weighted(
    analyses: list[Analysis],
    tail: Tail,
    loss_names: set[str],
    results: dict[str, int],
    side_outputs: list[int],
) -> set[str]:
    """Returns the results that the micro-batches compute by their own code, if the loss is one."""
    whole, cut = analyses[0].whole, analyses[0].cut
    if tail.late_guards or any(whole.ops[i].outer.get("blocks") for i in cut.tail):
        return set()
    names = set.intersection(*(row_weighted_results(each, tail) for each in analyses))
    others = tail.slice(
        [variable for name, variable in results.items() if name not in names] + side_outputs
    )
    # That code would overwrite a value from which the tail computes the other results.
    overwrites = any(v in tail.joins and tail.joins[v].is_overwritten for v in others.inputs)
    return names if loss_names <= names and not overwrites else set()


def _remarks(whole: ForwardPass, cut: core.BatchCut, dims: BatchDims, waits: bool) -> list[str]:
    axes = ", ".join(f"dim {dim} of {path}" for path, dim in dims.items())
    whole_ones = [
        p for p, t in whole.recording.subject.batch.tensors.items() if t.dim() and p not in dims
    ]
    remarks = [f"The batch is cut on {axes}."]
    if whole_ones:
        remarks.append(f"Each micro-batch gets all of {', '.join(whole_ones)}.")
    if waits:
        text = (
            "Rows mix in a tail. It runs once on the joined outputs of a first forward pass, and "
            "the micro-batches then run forward and backward"
        )
        remarks.append(
            _at(text, whole.ops[cut.mixing_op if cut.mixing_op >= 0 else cut.tail[0]].op)
        )
    else:
        remarks.append("The gradients need one pass: each micro-batch is weighted by its rows.")
    if cut.statistics:
        text = "A module that writes a buffer sees each micro-batch by itself, as the first does"
        remarks.append(_at(text, whole.ops[cut.statistics[0]].op))
    return remarks


def _at(text: str, op: Message) -> str:
    place, module = op.get("source", ""), op.get("module", "")
    where = [f"in module {module!r}" if module else "", f"at {place}" if place else ""]
    return f"{text} ({' '.join(filter(None, where))}).{quote(place)}" if any(where) else f"{text}."


def _writes_a_feed(captured: Capture) -> bool:
    program = captured.program
    variables = program["variables"]
    written = written_storages(program["ops"], variables)
    return any(variables[feed]["storage"] in written for feed in program["feeds"])
