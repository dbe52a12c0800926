"""`tugline run` under a launcher: rank 0 runs the job, and the other ranks become nodes."""

import os
import secrets
import socket
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from datetime import timedelta
from pathlib import Path
from typing import NoReturn

from torch.distributed import DistError, Store, TCPStore  # type: ignore[attr-defined]

from tugline._base.errors import Error, NodeError
from tugline._base.native import core
from tugline._cluster import ranks
from tugline._cluster.cluster import Cluster
from tugline._cluster.launchers import Launch, is_loopback
from tugline._cluster.node import become_node

# Nodes that have served a job come back at once. The others may still be importing torch.
_SECONDS_TO_RETURN = 3.0
_SECONDS_TO_START = 30.0
_SECONDS_BETWEEN_WRITES = 0.05


def serve(launch: Launch, join_timeout: float = Cluster.join_timeout) -> NoReturn:
    _drop_torchruns_thread_count()
    port = _await_port(launch, join_timeout) if launch.port_is_a_store else launch.port
    address = _joined(launch.coordinator_host, port)
    become_node(address, launch.advertise, False, join_timeout, launch.local_rank, launch.rank)


@contextmanager
def coordinating(launch: Launch) -> Iterator[None]:
    """Runs the block's jobs on the launcher's ranks, which exit when the block ends."""
    _drop_torchruns_thread_count()
    host, process = launch.coordinator_host, os.getpid()
    if not is_loopback(host):
        # The host's name may resolve to loopback here, or to a NAT address, so listen on all.
        host = "::" if socket.has_dualstack_ipv6() else "0.0.0.0"
    with ExitStack() as stack:
        port = launch.port
        if launch.port_is_a_store:
            port = stack.enter_context(_reserved_port(host))
            stack.enter_context(_publishing_port(launch, port))
        launched = ranks.launched = ranks.Launched(
            launch.launcher, launch.size, _joined(host, port)
        )
        has_failed = True
        try:
            yield
            has_failed = False
        except SystemExit as leaving:
            has_failed = leaving.code not in (0, None)
            raise
        finally:
            # A child that the script has forked leaves the nodes to its parent.
            if os.getpid() == process:
                _dismiss(launched, has_failed)


def _dismiss(launched: ranks.Launched, has_failed: bool) -> None:
    timeout = _SECONDS_TO_RETURN if launched.have_served else _SECONDS_TO_START
    options = ranks.job_options(launched.size, None, timeout, Cluster(join_timeout=timeout))
    ranks.launched = None
    # If the address cannot be used, a job that needed it has already reported that.
    with suppress(Error):
        core.dismiss_nodes(options, has_failed)


def _drop_torchruns_thread_count() -> None:
    """Removes the OMP_NUM_THREADS=1 that torchrun sets if the user has set none.

    tugline divides the cores among its ranks itself. The agent's initial environment shows whether
    the value is the user's.
    """
    if (
        "TORCHELASTIC_RUN_ID" not in os.environ
        or os.environ.get("OMP_NUM_THREADS") != "1"
        or os.environ.get("LOCAL_WORLD_SIZE") == "1"
    ):
        return
    with suppress(OSError):
        settings = Path(f"/proc/{os.getppid()}/environ").read_bytes().split(b"\0")
        if not any(setting.startswith(b"OMP_NUM_THREADS=") for setting in settings):
            del os.environ["OMP_NUM_THREADS"]


def _joined(host: str, port: int | None) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def _await_port(launch: Launch, timeout: float) -> int:
    """Waits for rank 0 to publish its port in torchrun's store.

    The store outlives a restart, and no variable numbers the attempts alike on all hosts. But
    torchrun has stopped the old tasks, so any value written from now on is the current rank 0's.
    """
    key = f"tugline/offer/{launch.rank}"
    with _store(launch, timeout) as store:
        store.delete_key(key)
        offer = store.get(key).decode()
        store.add(f"tugline/takers/{offer}", 1)
    return int(offer.partition("/")[0])


@contextmanager
def _publishing_port(launch: Launch, port: int) -> Iterator[None]:
    """Writes the port for each rank, again and again until all have read it."""
    offer = f"{port}/{secrets.token_hex(8)}"
    keys = [f"tugline/offer/{rank}" for rank in range(1, launch.size)]
    is_over, process = threading.Event(), os.getpid()

    def repeat(store: Store) -> None:
        # The other ranks report a store that is lost.
        with suppress(DistError):
            while not is_over.is_set() and store.add(f"tugline/takers/{offer}", 0) < len(keys):
                for key in keys:
                    store.set(key, offer)
                is_over.wait(_SECONDS_BETWEEN_WRITES)

    with _store(launch, Cluster.join_timeout) as store:
        thread = threading.Thread(target=repeat, args=[store], name="tugline port", daemon=True)
    thread.start()
    try:
        yield
    finally:
        if os.getpid() == process:
            is_over.set()
            thread.join(_SECONDS_TO_RETURN)


@contextmanager
def _store(launch: Launch, timeout: float) -> Iterator[Store]:
    assert launch.host is not None
    assert launch.port is not None
    try:
        yield TCPStore(launch.host, launch.port, timeout=timedelta(0, timeout))
    except DistError as error:
        place = _joined(launch.host, launch.port)
        raise NodeError(f"cannot use torchrun's store at {place}: {error}") from None


@contextmanager
def _reserved_port(host: str) -> Iterator[int]:
    """Reserves a port with a bound socket that does not listen, so that only ours can."""
    with socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET) as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind((host, 0))
        os.register_at_fork(after_in_child=holder.close)
        yield holder.getsockname()[1]
