"""Runs a click-through job, and starts it again when it loses a node."""

import logging
from contextlib import ExitStack, closing
from typing import Any

from rich.console import Console

from tugline._base.errors import NodeError, with_remark
from tugline._base.native import core
from tugline._ctr.checkpoints import Checkpoints
from tugline._ctr.figures import counted
from tugline._ctr.parameter_server import first_gpu, server_options
from tugline._ctr.run import Run, is_finished, open_table
from tugline._ctr.setup import Setup, set_up
from tugline._jobs.files.jobs import CtrJob
from tugline._jobs.metrics import Metrics
from tugline._jobs.sigterm import Sigterm


def run(job: CtrJob, console: Console, metrics: Metrics) -> dict[str, Any]:
    """Returns the report's metrics."""
    if (gpu := first_gpu(job)) is not None:
        core.require_gpu(gpu)
    setup = set_up(job)
    show_plan(console, job, setup)
    checkpoints = (
        Checkpoints(job, job.checkpoint, setup) if job.checkpoint and setup.inputs.train else None
    )
    restarts_left = restarts = job.checkpoint.restarts if job.checkpoint and checkpoints else 0
    sigterm = Sigterm()
    with ExitStack() as stack:
        if checkpoints and job.checkpoint:
            stack.callback(checkpoints.close)
            stack.enter_context(sigterm.handled(job.checkpoint.grace))
        while True:
            saved = checkpoints.newest() if checkpoints else None
            if saved and saved.cursor.ending and is_finished(job, setup, saved.cursor):
                console.print(f"the job has finished already: see {saved.folder}", soft_wrap=True)
                return dict(saved.cursor.ending["report"])
            options = server_options(job, setup.layout) | {"restarts": restarts_left > 0}
            # If a cluster's nodes never join, a restart would only wait again.
            may_restart = not options["address"]
            try:
                with closing(
                    core.ParameterServerJob(options, len(set(setup.layout.worker_ranks)))
                ) as server:
                    may_restart = True
                    with open_table(job, setup, server, saved) as table:
                        attempt = Run(
                            job, setup, server, table, console, metrics, checkpoints, sigterm
                        )
                        return attempt.execute(saved)
            except NodeError as loss:
                sigterm.release()
                if not (may_restart and restarts):
                    raise
                if restarts_left == 0:
                    raise with_remark(loss, f"all {restarts} restarts are used up") from None
                restarts_left -= 1
                logging.getLogger("tugline").warning("tugline: %s", with_remark(loss, "restarting"))


def show_plan(console: Console, job: CtrJob, setup: Setup) -> None:
    sizes, layout, model = setup.sizes, setup.layout, setup.model
    weights = sum(model.state[name].numel() for name in model.parameters)
    mode = job.train.dense_mode + ("" if first_gpu(job) is None else ", on GPUs")
    lines = [
        f"data: {counted(len(setup.inputs.train), 'file')} to train on, "
        f"{counted(sizes.slots, 'slot')}, {counted(sizes.dense_width, 'dense input')}",
        f"model: {job.model.entry or job.model.type}, {counted(weights, 'dense parameter')}, "
        f"{job.table.optimizer} rows of {counted(sizes.row_width, 'value')}",
        f"actors: {counted(len(layout.worker_ranks), 'worker')} ({mode}) and "
        f"{counted(len(layout.shard_ranks), 'table shard')} on {counted(layout.ranks, 'rank')}",
    ]
    if left_out := setup.inputs.choices.left_out:
        files = left_out[0] + (f" and {len(left_out) - 1:,} more" if left_out[1:] else "")
        lines.insert(1, f"left out, because the model has already been trained on that: {files}")
    console.print("\n".join(lines), soft_wrap=True)
