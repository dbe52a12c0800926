"""Turns this process into a node, which needs a fraction of Python's and torch's memory."""

import os
import sys
from typing import NoReturn

import torch

from tugline._base.errors import Error
from tugline._base.native import NODE_PROGRAM
from tugline._capture.custom_ops import python_library


def become_node(
    join: str,
    advertise: str,
    tls: bool,
    join_timeout: float,
    local_rank: int | None = None,
    launcher_rank: int | None = None,
) -> NoReturn:
    flags = {
        "--join": join,
        "--advertise": advertise,
        "--tls": int(tls),
        "--join-timeout": join_timeout,
        "--local-rank": local_rank,
        "--launcher-rank": launcher_rank,
        "--torch": torch.__version__,
        "--python": sys.executable,
        "--libpython": python_library(),
    }
    given = [str(part) for flag in flags.items() if flag[1] is not None for part in flag]
    sys.stdout.flush()
    sys.stderr.flush()
    try:
        os.execv(NODE_PROGRAM, [NODE_PROGRAM, *given])
    except OSError as error:
        raise Error(f"cannot start {NODE_PROGRAM}: {error.strerror}") from None
