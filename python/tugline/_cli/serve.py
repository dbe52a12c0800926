"""The flags of `tugline serve`."""

from typing import Annotated, Any

import typer

from tugline._base import checks
from tugline._cli.endings import exit_status
from tugline._cluster.ranks import MAX_THREADS
from tugline._server.options import DTYPES, MAX_SEQUENCES, QUANTIZATIONS, Options, check_packages
from tugline._train.degrees import MAX_RANKS


def _number(text: str, least: float = 1, most: float | None = None, metavar: str = "N") -> Any:
    return typer.Option(metavar=metavar, min=least, max=most, help=text)


def serve(
    model: Annotated[
        str, typer.Argument(metavar="MODEL", help="A Hugging Face name or folder, or an export.")
    ],
    host: Annotated[
        str, typer.Option(metavar="ADDRESS", help="Beyond loopback it needs TUGLINE_API_KEY.")
    ] = Options.host,
    port: Annotated[int, _number("0 takes a free one.", 0, 65535)] = Options.port,
    pp: Annotated[int, _number("Pipeline stages.", most=MAX_RANKS)] = Options.pp,
    mp: Annotated[int, _number("Ranks for each stage.", most=MAX_RANKS)] = Options.mp,
    quantize: Annotated[
        str | None, typer.Option(metavar="|".join(QUANTIZATIONS), help="Store weights in this.")
    ] = None,
    dtype: Annotated[
        str | None,
        typer.Option(metavar="|".join(DTYPES), help="By default, as the model is published."),
    ] = None,
    device: Annotated[
        str, typer.Option(metavar="cpu|cuda[:N]", help="The first rank's device.")
    ] = Options.device,
    name: Annotated[
        str | None, typer.Option(metavar="TEXT", help="The model's name in requests, if not MODEL.")
    ] = None,
    tokenizer: Annotated[
        str | None, typer.Option(metavar="NAME|FOLDER", help="By default, MODEL's own.")
    ] = None,
    embeddings: Annotated[
        bool, typer.Option("--embeddings", help="Embed text with a model that would generate it.")
    ] = False,
    threads: Annotated[int | None, _number("For each rank's kernels.", most=MAX_THREADS)] = None,
    kv_cache_mb: Annotated[int | None, _number("The KV cache's budget on each rank.")] = None,
    max_batch_tokens: Annotated[int | None, _number("The most tokens in one batch.")] = None,
    max_length: Annotated[int | None, _number("The most tokens in one sequence.", 2)] = None,
    max_running: Annotated[
        int, _number("The most sequences that are computed at once.", most=MAX_SEQUENCES)
    ] = Options.max_running,
    max_queue: Annotated[
        int, _number("The most that wait. Further ones get 429.", 0, MAX_SEQUENCES)
    ] = Options.max_queue,
    max_body_mb: Annotated[
        float, _number("A larger request gets 413.", 0.001, 1024, "MB")
    ] = Options.max_body_mb,
    drain_timeout: Annotated[
        float, _number("How long open requests get after SIGTERM.", 0, 86400, "SECONDS")
    ] = Options.drain_timeout,
    cluster: Annotated[
        str | None,
        typer.Option(metavar="HOST:PORT", help="Wait here for the other ranks' `tugline node`."),
    ] = None,
    tls: Annotated[bool, typer.Option("--tls", help="Encrypt the cluster's traffic.")] = False,
) -> None:
    """Serve a model over HTTP, with OpenAI's protocol.

    A Hugging Face model is exported once, into a cache. If TUGLINE_API_KEY is set, every route but
    /health needs that key. SIGTERM lets the open requests finish, and then the exit status is 0.

    \b
      tugline serve HuggingFaceTB/SmolLM2-135M-Instruct --quantize int8
      TUGLINE_API_KEY=... tugline serve exported --tokenizer pretrained --host 0.0.0.0 --pp 2
    """
    options = Options(**locals())
    if tls and cluster is None:
        raise typer.BadParameter("it is for --cluster; HTTPS needs a proxy", param_hint="--tls")
    with exit_status("serve"):
        for flag, value, choices in (
            ("dtype", dtype, DTYPES),
            ("quantize", quantize, QUANTIZATIONS),
        ):
            if value is not None:
                checks.one_of(f"--{flag}", value, choices)
        checks.positive("--max-body-mb", max_body_mb)
        check_packages()
        # This import is late because the server's packages are optional.
        from tugline._server import serve as server

        server.serve(options)
