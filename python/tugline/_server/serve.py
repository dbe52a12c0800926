"""The life of a server: it listens, loads the model, serves, and drains.

The main thread loads and supervises the model, because only there can a signal end a long wait.
The event loop has a thread of its own, so /health answers all along.
"""

import gc
import signal
import threading
from contextlib import suppress
from pathlib import Path

from starlette.routing import Route

from tugline._base import checks
from tugline._base.errors import Error
from tugline._cluster.cluster import Cluster
from tugline._serve.config import DistModelConfig
from tugline._server.access import Access
from tugline._server.gateway import Gateway
from tugline._server.listener import Listener, listen, url_of
from tugline._server.log import say
from tugline._server.metrics import Metrics
from tugline._server.options import Options
from tugline._server.supervisor import Supervisor
from tugline._server.workers import Workers

# How long the requests of a server that has failed get to receive their errors.
_LAST_RESPONSES_S = 5


class _Drained(BaseException):
    """Ends whatever the main thread waits for, once the listener has ended."""


def serve(options: Options) -> None:
    """Returns after SIGTERM or Ctrl-C, when the open requests have finished."""
    config, access, supervisor = _model_config(options), Access(options.host), Supervisor()
    metrics = Metrics(supervisor)
    gateway = Gateway(access, supervisor, metrics, int(options.max_body_mb * 2**20))
    listening = listen(options.host, options.port, access)
    url, main_thread, is_ending = url_of(listening), threading.get_ident(), False

    def wake_main_thread() -> None:
        signal.pthread_kill(main_thread, signal.SIGUSR1)

    def end(*_: object) -> None:
        if listener.has_ended and not is_ending:
            raise _Drained

    def drain(number: int, _: object) -> None:
        listener.drain(waits=not (number == signal.SIGINT and listener.is_draining))

    listener = Listener(gateway, listening, options.drain_timeout, wake_main_thread)
    signal.signal(signal.SIGUSR1, end)
    signal.signal(signal.SIGTERM, drain)
    signal.signal(signal.SIGINT, drain)
    try:
        with suppress(_Drained):
            listener.start()
            say(f"listening on {url}")
            routes = _load(options, config, supervisor, metrics)
            # Otherwise each full collection would walk torch's objects, and stall all streams.
            gc.freeze()
            gateway.open(routes)
            say(f"serving {options.name or options.model} at {url}/v1")
            supervisor.watch()
        if not listener.is_draining:
            raise Error("the listener has failed")
    finally:
        is_ending = True
        listener.drain()
        supervisor.close()
        listener.join(_LAST_RESPONSES_S)
        # Some extensions report frozen objects as leaks when Python exits.
        gc.unfreeze()


def _load(
    options: Options, config: DistModelConfig, supervisor: Supervisor, metrics: Metrics
) -> list[Route]:
    # These imports take seconds, in which /health should already answer.
    from tugline._server.hub.cache import export_of
    from tugline._server.hub.source import find_source
    from tugline._server.language.model import LanguageModel
    from tugline._server.language.routes import Api
    from tugline._server.language.tokenizer import Tokenizer

    source = find_source(options.model)
    text_folder: Path = (find_source(options.tokenizer) if options.tokenizer else source).folder
    # A missing tokenizer should be reported before an export that may take minutes.
    tokenizer = Tokenizer(text_folder)
    config.model_dir = folder = export_of(source, options)
    model = LanguageModel(options, folder, [source.folder, text_folder], tokenizer)
    model.limit_length(supervisor.open(config).stats["max_length"])
    workers = Workers(supervisor, options.max_running, options.max_queue)
    return Api(model, workers, metrics).routes()


def _model_config(options: Options) -> DistModelConfig:
    gpu = checks.gpu_index("--device", options.device)
    fields = {
        "pp_degree": options.pp,
        "mp_degree": options.mp,
        "place": "CPU" if gpu is None else "GPU",
        "device_id": gpu,
        "threads": options.threads,
        "max_in_flight": options.max_running,
        "max_queue": options.max_queue,
        "kv_cache_mb": options.kv_cache_mb,
        "max_batch_tokens": options.max_batch_tokens,
        "cluster": None if options.cluster is None else Cluster(options.cluster, tls=options.tls),
        "restarts": True,
    }
    return DistModelConfig(**{name: value for name, value in fields.items() if value is not None})
