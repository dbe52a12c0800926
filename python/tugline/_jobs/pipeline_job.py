"""Plans and runs a pipeline job, or a graph job that has a [pipeline] table."""

import inspect
from contextlib import ExitStack, closing, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

from rich.console import Console

from tugline._base.errors import ConfigError
from tugline._capture.blocks import Message
from tugline._jobs.entry import call_entry, each_step
from tugline._jobs.files.graph_tables import graph_of, rank_count
from tugline._jobs.files.jobs import GraphJob, Job, cluster_of, place_of
from tugline._jobs.metrics import Metrics
from tugline._jobs.resumption import DataPosition
from tugline._jobs.sigterm import Sigterm
from tugline._jobs.training_loop import Training, TrainingLoop
from tugline._storage.files import obstacle_to_writing
from tugline._storage.weights.merging import UnmergeableError
from tugline._storage.weights.shapes_only import ShapesOnly
from tugline._storage.weights.weights import Weights
from tugline._train.checkpoints.history import History
from tugline._train.layouts.dry_planner import DryPlanner
from tugline._train.loading.loader import loaded
from tugline._train.optimizers import for_stages
from tugline._train.options import MAX_PLANNED_MICRO_BATCHES, Settings, pipeline_settings
from tugline._train.pipeline import Pipeline
from tugline._train.programs import Programs, training_purpose
from tugline._train.recovery import Recovery
from tugline._train.state import StateMirror


def plan(
    job: Job, needs_weights: bool = True, is_for_a_graph: bool = False
) -> tuple[Message, Message]:
    """The `CostEstimate` of the first step, and the graph of a step with all micro-batches."""
    training, settings = _prepare(job)
    if is_for_a_graph:
        # A graph file has only stages.
        given = settings.degrees
        settings.degrees = replace(
            given, replicas=given.replicas or 1, tensor_parallel=given.tensor_parallel or 1
        )
        if given.ranks and not settings.degrees.meshes(given.ranks, False):
            raise ConfigError("a graph file has only stages; for --graph, make ranks equal stages")
    planner = DryPlanner(settings.planner)
    optimizer = for_stages(
        training.optimizer, training.model, settings.may_divide, settings.has_masters
    )
    weights = (
        Weights(training.model, settings.weights, optimizer.param_groups)
        if needs_weights or settings.weights
        else ShapesOnly(training.model)
    )
    if (output := _output(job)) is not None:
        _check_output(output, weights)
    state = StateMirror(None, optimizer, weights, settings)
    programs = Programs(
        planner,
        training.model,
        training.loss_fn,
        optimizer,
        state,
        settings,
        training_purpose(settings),
    )
    first = loaded(next(each_step("batches", training.batches, job.steps)))
    [found] = programs.for_step([first], False)
    first_step = planner.estimate(min(len(found.micro_batches), MAX_PLANNED_MICRO_BATCHES))
    reasons = programs.reasons(found.captured)
    extras = {"reasons": reasons, "micro_batches": len(found.micro_batches)}
    count = min(settings.micro_batches, MAX_PLANNED_MICRO_BATCHES)
    is_uncut = settings.is_auto and found.captured.step.is_prevented
    is_whole = is_uncut or count == len(found.micro_batches)
    return first_step | extras, (first_step if is_whole else planner.estimate(count))["graph"]


def run(job: Job, console: Console, metrics: Metrics, trace: Path | None) -> dict[str, Any]:
    """Returns the report's metrics."""
    output, options, sigterm = _output(job), job.checkpoint, Sigterm(is_held=True)
    history = position = None
    with ExitStack() as stack:
        if options is not None:
            history = History(Path(options.dir).absolute(), options.keep)
            stack.enter_context(closing(history))
            position = DataPosition(history, job.args, [output] if output else [])
        with nullcontext() if position is None else position.watching():
            training, settings = _prepare(job)
        if options is not None:
            stack.enter_context(sigterm.handled(options.grace))
        parts = training.model, training.loss_fn, training.optimizer
        pipe = stack.enter_context(Pipeline._with_settings(*parts, settings, history, job.args))
        if trace is not None:
            stack.enter_context(pipe.trace(trace))
        if output is not None:
            _check_output(output, pipe._weights)
        loop = TrainingLoop(pipe, training, position, sigterm, console, metrics)
        before = pipe.steps_done
        train = loop.train(job.steps)
        if output is not None:
            try:
                pipe.save_weights(output)
            except UnmergeableError:
                # A job has no other way to keep what it has trained.
                pipe.save_weights(output, trainable_only=True)
                console.print("the adapter cannot be merged, so it is saved by itself, for peft")
    if made := train["steps"] - before:
        after = f", after the {before} of earlier runs" if before else ""
        console.print(f"trained {made} step{'s' * (made > 1)} in {train['seconds']:.1f} s{after}")
    else:
        console.print(f"trained nothing: earlier runs have made all {before} steps")
    if output is not None:
        console.print(f"saved the weights in {output}", soft_wrap=True)
    if training.finish is not None:
        training.finish()
    return {"train": train}


def _output(job: Job) -> Path | None:
    table = job.pipeline if isinstance(job, GraphJob) else job
    return None if table is None or table.output is None else Path(table.output).absolute()


def _check_output(output: Path, weights: Weights) -> None:
    """Checks the output folder before the job spends any time."""
    weights.check_not_in(output)
    if (nearest := obstacle_to_writing(output)) is not None:
        raise ConfigError(f"output leads to {nearest}, which is not a folder that can be written")


def _prepare(job: Job) -> tuple[Training, Settings]:
    parameters = inspect.signature(Pipeline).parameters.values()
    keywords = {each.name: each.default for each in parameters if each.kind is each.KEYWORD_ONLY}
    keywords |= job.model_dump(exclude_unset=True, include=set(keywords))
    keywords["cluster"] = cluster_of(job)
    if isinstance(job, GraphJob):
        keywords |= _graph_keywords(job)
    if job.checkpoint is not None:
        keywords["recovery"] = Recovery(**job.checkpoint.model_dump(exclude={"grace"}))
    training = call_entry(job, Training)
    settings = pipeline_settings(training.model, **keywords)
    settings.job["saves_on_sigterm"] = job.checkpoint is not None
    return training, settings


def _graph_keywords(job: GraphJob) -> dict[str, Any]:
    assert job.pipeline is not None
    if job.fetch:
        raise ConfigError("the key 'fetch' is only for a graph without [pipeline]")
    for index, table in enumerate(job.task):
        for key in sorted(table.model_fields_set & {"role", "condition"}):
            place = place_of("task", index, table.name)
            raise ConfigError(f"{place}: the key {key!r} is only for a graph without [pipeline]")
    keywords = job.pipeline.model_dump(exclude_unset=True, exclude={"output"})
    mesh = {"ranks": None, "stages": rank_count(job), "replicas": 1, "tensor_parallel": 1}
    return keywords | mesh | {"edited": graph_of(job)}
