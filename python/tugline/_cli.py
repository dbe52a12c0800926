"""The `tugline` command."""

import contextlib
import io
import json
import os
import signal
import sys
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Annotated, TypeGuard

import typer
from rich.console import Console

from tugline import _ctr_job, _ctr_predict, _graph_job, _launched, _pipeline_job, _script
from tugline._blocks import Message
from tugline._cluster import Cluster
from tugline._ctr_setup import set_up
from tugline._display import show_plan, show_serving_plan
from tugline._errors import ConfigError, DataError, Error
from tugline._graph_files import dot_file, graph_file
from tugline._graph_tables import without_ends
from tugline._job_checkpoints import TerminatedError
from tugline._job_file import AnyJob, CtrJob, GraphJob, Job, read_job
from tugline._launchers import find_launch
from tugline._native import core
from tugline._node import become_node

_JOB_FAILED = 1
_BAD_INPUT = 2
# As a shell reports that signal.
_TERMINATED = 128 + signal.SIGTERM

JobFile = Annotated[Path, typer.Argument(metavar="JOB.toml", help="What to run, and how.")]
Args = Annotated[
    list[str] | None,
    typer.Option(metavar="NAME=TEXT", help="Set one of the job's [args] to a string."),
]

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


@app.callback()
def tugline() -> None:
    """Train and serve unmodified PyTorch models across processes and hosts.

    Exit status: 0 done, 1 the job failed, 2 a bad job file, flag or data file,
    143 stopped by SIGTERM after a checkpoint.
    """


@app.command(context_settings={"allow_extra_args": True, "ignore_unknown_options": True})
def run(
    context: typer.Context,
    job_file: Annotated[
        Path, typer.Argument(metavar="JOB.toml|SCRIPT.py", help="A script's arguments may follow.")
    ],
    arg: Args = None,
    report: Annotated[
        Path | None, typer.Option(metavar="OUT.json", help="Write the final figures here.")
    ] = None,
    trace: Annotated[
        Path | None, typer.Option(metavar="OUT.json", help="Write a timeline for Perfetto here.")
    ] = None,
) -> None:
    """Run a job file or a script.

    Under torchrun, Slurm or PaddlePaddle's launcher, rank 0 runs it and the others serve as nodes.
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
    with _exit_status(job_file), _launcher_obeyed():
        report, trace = _outputs(job_file, report=report, trace=trace)
        if is_script:
            figures = _script.run(job_file, context.args, trace)
        else:
            with _opened(job_file, arg) as job:
                if isinstance(job, CtrJob):
                    _refuse('kind = "ctr"', trace=trace)
                    figures = _ctr_job.run(job, _console())
                elif _has_own_programs(job):
                    figures = _graph_job.run(job, _console(), trace)
                else:
                    figures = _pipeline_job.run(job, _console(), trace)
        if report is not None:
            _write(report, json.dumps({"version": 1} | figures, indent=2) + "\n")


@app.command()
def node(
    join: Annotated[str, typer.Option(metavar="HOST:PORT", help="Where the job listens.")],
    advertise: Annotated[
        str,
        typer.Option(
            metavar="HOST[:PORT]",
            help="What other hosts dial. By default, the address from which it reaches the job.",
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
    """
    with _exit_status("node"):
        become_node(join, advertise, tls, join_timeout)


@app.command()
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
        typer.Option("--pp", "--pp-degree", min=1, max=256, help="An exported model's stages."),
    ] = None,
    mp: Annotated[
        int | None,
        typer.Option("--mp", "--mp-degree", min=1, max=256, help="The ranks that share each."),
    ] = None,
) -> None:
    """Show a job's stages, memory, cuts and expected bubble, or how a model would be served."""
    if os.path.isdir(job_file):  # noqa: PTH112, since it never raises.
        _refuse("an exported model", arg=arg, graph=graph, dot=dot)
        with _exit_status(job_file):
            forecast = core.forecast_serving(os.fsencode(job_file), pp or 1, mp or 1)
        return show_serving_plan(_console(), forecast, mp or 1)
    _refuse("a job file", pp=pp, mp=mp)
    graph, dot = _outputs(job_file, graph=graph, dot=dot)
    with _opened(job_file, arg) as job:
        if isinstance(job, CtrJob):
            _refuse('kind = "ctr"', graph=graph, dot=dot)
            _ctr_job.show_plan(_console(), job, set_up(job))
            return
        folder = Path.cwd()
        forecast, task_graph = _plan(job)
        show_plan(_console(), forecast)
        if graph is not None:
            way_back = os.path.relpath(folder, graph.parent.resolve())
            _write(graph, graph_file(job, task_graph, way_back))
        if dot is not None:
            _write(dot, dot_file(task_graph))


@app.command()
def check(job_file: JobFile, arg: Args = None) -> None:
    """Refuse a job that is malformed or would stall, without running it."""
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
    data: Annotated[str, typer.Argument(metavar="DATA", help="A file or a glob; needs no labels.")],
    output: Annotated[
        Path, typer.Option("--output", "-o", metavar="OUT.csv", help="A row for each of DATA's.")
    ],
    keep: Annotated[
        list[str] | None, typer.Option(metavar="COLUMN", help="Copy this column to the output.")
    ] = None,
) -> None:
    """Write the click probability of each row of a data file."""
    if not _can_write(output):
        raise typer.BadParameter(f"cannot write to {output}", param_hint="--output")
    with _exit_status("predict"):
        rows = _ctr_predict.predict_files(model_dir, data, output, keep or [])
    typer.echo(f"wrote {rows:,} prediction{'s' * (rows != 1)} to {output}", err=True)


def _refuse(subject: str, **flags: object) -> None:
    for flag, value in flags.items():
        if value is not None:
            raise typer.BadParameter(f"it is not for {subject}", param_hint=f"--{flag}")


def _has_own_programs(job: Job) -> TypeGuard[GraphJob]:
    return isinstance(job, GraphJob) and job.pipeline is None


def _plan(job: Job) -> tuple[Message, Message]:
    return _graph_job.plan(job) if _has_own_programs(job) else _pipeline_job.plan(job)


def _console() -> Console:
    return Console(markup=False, highlight=False, emoji=False)


def _outputs(job_file: Path, **flags: Path | None) -> list[Path | None]:
    """Their absolute paths, checked before the job can spend any time."""
    taken = {os.path.realpath(job_file): "the job file"}
    for flag, path in flags.items():
        if path is None:
            continue
        if use := taken.get(os.path.realpath(path)):
            raise typer.BadParameter(f"{path} is {use}", param_hint=f"--{flag}")
        taken[os.path.realpath(path)] = f"also the file of --{flag}"
        if not _can_write(path):
            raise typer.BadParameter(f"cannot write to {path}", param_hint=f"--{flag}")
    return [path and path.absolute() for path in flags.values()]


def _can_write(path: Path) -> bool:
    try:
        is_writable = os.access(path if path.exists() else path.parent, os.W_OK)
        return is_writable and path.parent.is_dir() and not path.is_dir()
    except OSError:
        return False


def _write(path: Path, text: str) -> None:
    try:
        path.write_bytes(text.encode())
    except (OSError, UnicodeError) as error:
        raise Error(f"cannot write to {path}: {error}") from None


@contextlib.contextmanager
def _exit_status(subject: Path | str) -> Iterator[None]:
    try:
        yield
    except Error as error:
        typer.echo(f"tugline: {subject}: {error}", err=True)
        if isinstance(error, TerminatedError):
            raise typer.Exit(_TERMINATED) from None
        is_bad_input = isinstance(error, ConfigError | DataError)
        raise typer.Exit(_BAD_INPUT if is_bad_input else _JOB_FAILED) from None


def _launcher_obeyed() -> contextlib.AbstractContextManager[None]:
    """On any rank but 0 it does not return."""
    if (launch := find_launch(os.environ)) is None:
        return contextlib.nullcontext()
    return _launched.leading(launch) if launch.rank == 0 else _launched.serve(launch)


@contextlib.contextmanager
def _opened(job_file: Path, args: list[str] | None) -> Iterator[AnyJob]:
    """Works in the job's folder, and turns tugline's errors into an exit status."""
    settings = [setting.partition("=") for setting in args or []]
    if not all(name and equals for name, equals, _ in settings):
        raise typer.BadParameter("it takes NAME=TEXT", param_hint="--arg")
    with _exit_status(job_file):
        job = read_job(job_file)
        job.args.update((name, text) for name, _, text in settings)
        folder = job_file.parent / (job.folder if isinstance(job, GraphJob) else ".")
        if not os.access(folder, os.X_OK) or not folder.is_dir():
            raise ConfigError(f"the key 'folder' leads to {folder}, which is not a folder")
        with contextlib.chdir(folder):
            yield job


def _format_warning(
    message: Warning | str,
    category: type[Warning],
    filename: str,
    lineno: int,
    line: str | None = None,
    plain: Callable[..., str] = warnings.formatwarning,
) -> str:
    """A line of tugline's own source tells its user nothing."""
    if Path(filename).parent == Path(__file__).parent:
        return f"tugline: warning: {message}\n"
    return plain(message, category, filename, lineno, line)


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A name that the terminal's encoding lacks must not end the job.
        sys.stdout.reconfigure(errors="backslashreplace")
    warnings.formatwarning = _format_warning
    app()
