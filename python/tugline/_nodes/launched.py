"""What `tugline run` does as one of a launcher's ranks: rank 0 leads, and the others serve."""

import os
import socket
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from datetime import timedelta
from typing import NoReturn

from torch.distributed import DistError, Store, TCPStore  # type: ignore[attr-defined]

from tugline._errors import Error, NodeError
from tugline._native import core
from tugline._nodes import ranks
from tugline._nodes.cluster import Cluster
from tugline._nodes.launchers import Launch, is_loopback
from tugline._nodes.node import become_node

# Nodes that have served a job come back at once. The others may still be importing torch.
_SECONDS_TO_RETURN = 3.0
_SECONDS_TO_START = 30.0


def serve(launch: Launch, join_timeout: float = Cluster.join_timeout) -> NoReturn:
    port = launch.port
    if launch.port_is_a_store:
        with _store(launch, join_timeout) as store:
            port = int(store.get(_port_key()))
    address = _joined(launch.coordinator_host, port)
    become_node(address, launch.advertise, False, join_timeout, launch.local_rank, launch.rank)


@contextmanager
def leading(launch: Launch) -> Iterator[None]:
    """The jobs of the block run on the launcher's ranks, which end with it."""
    host = launch.coordinator_host
    if not is_loopback(host):
        # Its own name may mean loopback to it, or an address that only forwards to it.
        host = "::" if socket.has_dualstack_ipv6() else "0.0.0.0"
    with ExitStack() as stack:
        port = launch.port
        if launch.port_is_a_store:
            port = stack.enter_context(_reserved_port(host))
            with _store(launch, Cluster.join_timeout) as store:
                store.set(_port_key(), str(port))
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
            patience = _SECONDS_TO_RETURN if launched.have_served else _SECONDS_TO_START
            options = ranks.job_options(launch.size, None, patience, Cluster(join_timeout=patience))
            ranks.launched = None
            # What keeps it from listening has been reported by the job, if that needed to.
            with suppress(Error):
                core.dismiss_nodes(options, has_failed)


def _joined(host: str, port: int | None) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def _port_key() -> str:
    return f"tugline/{os.environ.get('TORCHELASTIC_RESTART_COUNT', '0')}/port"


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
    """A socket that is bound and does not listen lets ours do so, and keeps others away."""
    with socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET) as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind((host, 0))
        yield holder.getsockname()[1]
