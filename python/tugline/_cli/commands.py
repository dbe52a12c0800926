"""The `tugline` command."""

import contextlib
import importlib.metadata
import io
import json
import os
import shlex
import sys
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, TypeGuard, get_args

import typer
from rich.console import Console
from typer.core import TyperCommand

from tugline._base.errors import ConfigError
from tugline._base.native import BUILT_FOR_TORCH, core
from tugline._capture.blocks import Message
from tugline._cli import starters
from tugline._cli.endings import exit_status, format_warning
from tugline._cli.outputs import can_write, checked_outputs, write_text
from tugline._cli.serve import serve
from tugline._cluster import launched
from tugline._cluster.cluster import Cluster
from tugline._cluster.launchers import find_launch
from tugline._cluster.node import become_node
from tugline._ctr import job as ctr_job
from tugline._ctr import predict as ctr_predict
from tugline._ctr.setup import set_up
from tugline._data.data_table import DateOrder, Decimal
from tugline._jobs import graph_job, pipeline_job, script
from tugline._jobs.display import show_plan, show_serving_plan
from tugline._jobs.files.graph_files import dot_file, graph_file
from tugline._jobs.files.graph_tables import without_ends
from tugline._jobs.files.jobs import AnyJob, CtrJob, GraphJob, Job, read_job
from tugline._jobs.files.schema import SCHEMA_FILE
from tugline._jobs.metrics import Metrics
from tugline._train.degrees import MAX_RANKS

JobFile = Annotated[Path, typer.Argument(metavar="JOB.toml", help="What to run, and how.")]
Args = Annotated[
    list[str] | None,
    typer.Option(metavar="NAME=TEXT", help="Set one of the job's [args] to a string."),
]
DecimalMark = Annotated[
    str | None,
    typer.Option(metavar=".|,", help="The decimal mark, where a column does not show it."),
]
DateOrderFlag = Annotated[
    str | None, typer.Option(metavar="dmy|mdy", help="For dates such as 01/02/2024.")
]

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


def _show_version(is_asked: bool) -> None:
    if is_asked:
        typer.echo(f"tugline {importlib.metadata.version('tugline')}, for torch {BUILT_FOR_TORCH}")
        raise typer.Exit


@app.callback()
def tugline(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_show_version, is_eager=True, help="Show it and exit."),
    ] = False,
) -> None:
    """Train and serve unmodified PyTorch models across processes and hosts.

    \b
    To begin:
      tugline init pipeline demo     write a job that works
      tugline init clicks.csv demo   or propose one for your click log
      tugline run demo/job.toml
      tugline serve MODEL            serve a language model over HTTP

    Exit status: 0 done, 1 the job failed, 2 a bad job file, flag or data file,
    143 stopped by SIGTERM after a checkpoint.
    """


@app.command()
def init(
    what: Annotated[
        str,
        typer.Argument(
            metavar="KIND|DATA", help="pipeline, graph or ctr, or a data file, folder, glob or URL."
        ),
    ],
    folder: Annotated[
        Path, typer.Argument(metavar="FOLDER", help="Created if it does not exist.")
    ] = Path(),
    label: Annotated[
        str | None,
        typer.Option(metavar="COLUMN", help="What to predict, if it cannot be detected."),
    ] = None,
    decimal: DecimalMark = None,
    date_order: DateOrderFlag = None,
) -> None:
    """Write a job that runs as it is. No file is overwritten.

    For a data file it proposes a click-through job from the columns that it finds.

    \b
      tugline init pipeline demo
      tugline init 'logs/*.csv.gz' demo --label clicked
    """
    with exit_status("init"):
        if what in starters.KINDS:
            _refuse("a kind of job", label=label, decimal=decimal, date_order=date_order)
            files = starters.example(what)
        else:
            files = starters.for_data(what, folder, label, _notation(decimal, date_order))
        starters.write(files, folder)
    if what not in starters.KINDS:
        typer.echo(files[starters.JOB_FILE].partition("\n")[2])
    typer.echo(f"wrote {', '.join(str(folder / name) for name in files)}")
    typer.echo(f"next: tugline run {shlex.quote(str(folder / starters.JOB_FILE))}")


class _RunCommand(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        """Leaves --metrics and --tensorboard to a script, which records its own losses."""
        files = [word.lower() for word in args if word.lower().endswith((".py", ".toml"))]
        if files and files[0].endswith(".py"):
            self.params = [p for p in self.params if p.name not in ("metrics", "tensorboard")]
        return super().parse_args(ctx, args)


@app.command(
    cls=_RunCommand, context_settings={"allow_extra_args": True, "ignore_unknown_options": True}
)
def run(
    context: typer.Context,
    job_file: Annotated[
        Path, typer.Argument(metavar="JOB.toml|SCRIPT.py", help="A script's arguments may follow.")
    ],
    arg: Args = None,
    report: Annotated[
        Path | None, typer.Option(metavar="OUT.json", help="Write the final metrics here.")
    ] = None,
    trace: Annotated[
        Path | None, typer.Option(metavar="OUT.json", help="Write a timeline for Perfetto here.")
    ] = None,
    metrics: Annotated[
        Path | None, typer.Option(metavar="OUT.jsonl", help="Write each step's metrics here.")
    ] = None,
    tensorboard: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Write them for TensorBoard here.")
    ] = None,
) -> None:
    """Run a job file or a script.

    Under torchrun, Slurm or PaddlePaddle's launcher, rank 0 runs it and the others serve as nodes.

    \b
      tugline run job.toml --metrics steps.jsonl --arg text=book.txt
      torchrun --nproc-per-node 4 -m tugline run train.py --epochs 3
    """
    is_script = job_file.suffix.lower() == ".py"
    if unknown := [word for word in (str(job_file), *context.args) if word.startswith("-")]:
        if not is_script:
            context.fail(f"No such option: {unknown[0]}")
    elif context.args and not is_script:
        context.fail(f"Got unexpected extra argument ({context.args[0]})")
    if arg and is_script:
        raise typer.BadParameter(
            "it is for a job file; put -- before it to give it to a script", param_hint="--arg"
        )
    with exit_status(job_file), _launcher_role():
        report, trace, metrics = checked_outputs(
            job_file, report=report, trace=trace, metrics=metrics
        )
        board = tensorboard and tensorboard.absolute()
        if is_script:
            figures = script.run(job_file, context.args, trace)
        else:
            with (
                _opened(job_file, arg) as job,
                Metrics(metrics, board, appends=job.checkpoint is not None) as log,
            ):
                if isinstance(job, CtrJob):
                    _refuse('kind = "ctr"', trace=trace)
                    figures = ctr_job.run(job, _console(), log)
                elif _has_own_programs(job):
                    figures = graph_job.run(job, _console(), log, trace)
                else:
                    figures = pipeline_job.run(job, _console(), log, trace)
        if report is not None:
            write_text(report, json.dumps({"version": 1} | figures, indent=2) + "\n")


@app.command()
def node(
    join: Annotated[str, typer.Option(metavar="HOST:PORT", help="Where the job listens.")],
    advertise: Annotated[
        str,
        typer.Option(
            metavar="HOST[:PORT]",
            help="Where other hosts connect. By default, the address that reaches the job.",
            show_default=False,
        ),
    ] = "",
    tls: Annotated[
        bool, typer.Option("--tls", help="Encrypt, even if the job does not ask for that.")
    ] = False,
    join_timeout: Annotated[
        float, typer.Option(metavar="SECONDS", min=0, help="How long to wait for the job.")
    ] = Cluster.join_timeout,
) -> None:
    """Serve as one rank of a job that has a cluster, until that ends.

    Beyond loopback, TUGLINE_SECRET must be the job's. Exit status 1: refused, or the job failed.

    \b
      TUGLINE_SECRET=... tugline node --join head:7600
    """
    with exit_status("node"):
        become_node(join, advertise, tls, join_timeout)


@app.command(short_help="Show how a job would be cut, or a model served.")
def plan(
    job_file: Annotated[
        Path, typer.Argument(metavar="JOB.toml|MODEL_DIR", help="A job, or an exported model.")
    ],
    arg: Args = None,
    graph: Annotated[
        Path | None,
        typer.Option(metavar="OUT.toml", help="Write the job as a graph file, to edit and run."),
    ] = None,
    dot: Annotated[
        Path | None, typer.Option(metavar="OUT.dot", help="Write its graph for Graphviz.")
    ] = None,
    pp: Annotated[
        int | None,
        typer.Option(
            "--pp", "--pp-degree", min=1, max=MAX_RANKS, help="An exported model's stages."
        ),
    ] = None,
    mp: Annotated[
        int | None,
        typer.Option("--mp", "--mp-degree", min=1, max=MAX_RANKS, help="Ranks for each stage."),
    ] = None,
) -> None:
    """Show a job's stages, memory, cuts and expected bubble, or how a model would be served.

    \b
      tugline plan job.toml --graph graph.toml
      tugline plan exported --pp 2 --mp 2
    """
    if os.path.isdir(job_file):  # noqa: PTH112, since it never raises.
        _refuse("an exported model", arg=arg, graph=graph, dot=dot)
        with exit_status(job_file):
            estimate = core.estimate_serving(os.fsencode(job_file), pp or 1, mp or 1)
        return show_serving_plan(_console(), estimate, mp or 1)
    _refuse("a job file", pp=pp, mp=mp)
    graph, dot = checked_outputs(job_file, graph=graph, dot=dot)
    with _opened(job_file, arg) as job:
        if isinstance(job, CtrJob):
            _refuse('kind = "ctr"', graph=graph, dot=dot)
            ctr_job.show_plan(_console(), job, set_up(job))
            return
        folder = Path.cwd()
        estimate, task_graph = _plan(job, needs_weights=False, is_for_a_graph=graph is not None)
        show_plan(_console(), estimate)
        if graph is not None:
            way_back = os.path.relpath(folder, graph.parent.resolve())
            write_text(graph, graph_file(job, task_graph, way_back))
        if dot is not None:
            write_text(dot, dot_file(task_graph))


@app.command(short_help="Find a job's mistakes without running it.")
def check(job_file: JobFile, arg: Args = None) -> None:
    """Refuse a job that is malformed or would deadlock, without running it."""
    with _opened(job_file, arg) as job:
        if isinstance(job, CtrJob):
            sizes = set_up(job).sizes
            counts = f"slots: {sizes.slots}, dense inputs: {sizes.dense_width}"
            typer.echo(f"{job_file}: the model fits the data ({counts})")
            return
        graph = without_ends(_plan(job)[1])
    counts = f"tasks: {len(graph['tasks'])}, edges: {len(graph['edges'])}"
    typer.echo(f"{job_file}: the graph runs to its end ({counts})")


@app.command()
def predict(
    model_dir: Annotated[
        Path, typer.Argument(metavar="MODEL_DIR", help="The output of a click-through job.")
    ],
    data: Annotated[
        str, typer.Argument(metavar="DATA", help="A file, folder, glob or URL; needs no labels.")
    ],
    output: Annotated[
        Path, typer.Option("--output", "-o", metavar="OUT.csv", help="A row for each of DATA's.")
    ],
    keep: Annotated[
        list[str] | None, typer.Option(metavar="COLUMN", help="Copy this column to the output.")
    ] = None,
    decimal: DecimalMark = None,
    date_order: DateOrderFlag = None,
) -> None:
    """Write the click probability of each row of a data file.

    \b
      tugline predict model new.csv -o scores.csv --keep impression
    """
    if not can_write(output):
        raise typer.BadParameter(f"cannot write to {output}", param_hint="--output")
    with exit_status("predict"):
        given, console = _notation(decimal, date_order), _console(stderr=True)
        rows = ctr_predict.predict_files(model_dir, data, output, keep or [], given, console)
    typer.echo(f"wrote {rows:,} prediction{'s' * (rows != 1)} to {output}", err=True)


app.command()(serve)


@app.command()
def schema() -> None:
    """Print the JSON Schema of job files, for an editor."""
    typer.echo(SCHEMA_FILE.read_text(), nl=False)


def _refuse(subject: str, **flags: object) -> None:
    for flag, value in flags.items():
        if value is not None:
            raise typer.BadParameter(f"it is not for {subject}", param_hint=_flag(flag))


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _notation(decimal: str | None, date_order: str | None) -> dict[str, str]:
    """Returns the keys of [data] that these flags set."""
    given = {}
    for key, value, kind in (("decimal", decimal, Decimal), ("date_order", date_order, DateOrder)):
        if value in get_args(kind):
            given[key] = str(value)
        elif value is not None:
            choices = " or ".join(map(repr, get_args(kind)))
            raise typer.BadParameter(f"it takes {choices}", param_hint=_flag(key))
    return given


def _has_own_programs(job: Job) -> TypeGuard[GraphJob]:
    return isinstance(job, GraphJob) and job.pipeline is None


def _plan(
    job: Job, needs_weights: bool = True, is_for_a_graph: bool = False
) -> tuple[Message, Message]:
    if _has_own_programs(job):
        return graph_job.plan(job)
    return pipeline_job.plan(job, needs_weights, is_for_a_graph)


def _console(stderr: bool = False) -> Console:
    return Console(stderr=stderr, markup=False, highlight=False, emoji=False)


def _launcher_role() -> contextlib.AbstractContextManager[None]:
    """Under a launcher, every rank but 0 becomes a node here, and never returns."""
    if (launch := find_launch(os.environ)) is None:
        return contextlib.nullcontext()
    return launched.coordinating(launch) if launch.rank == 0 else launched.serve(launch)


@contextlib.contextmanager
def _opened(job_file: Path, args: list[str] | None) -> Iterator[AnyJob]:
    """Works in the job's folder, and turns tugline's errors into an exit status."""
    settings = [setting.partition("=") for setting in args or []]
    if not all(name and equals for name, equals, _ in settings):
        raise typer.BadParameter("it takes NAME=TEXT", param_hint="--arg")
    with exit_status(job_file):
        job = read_job(job_file)
        job.args.update((name, text) for name, _, text in settings)
        folder = job_file.parent / (job.folder if isinstance(job, GraphJob) else ".")
        if not os.access(folder, os.X_OK) or not folder.is_dir():
            raise ConfigError(f"the key 'folder' leads to {folder}, which is not a folder")
        with contextlib.chdir(folder):
            yield job


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A name that the terminal's encoding lacks must not end the job.
        sys.stdout.reconfigure(errors="backslashreplace")
    warnings.formatwarning = format_warning
    app()
