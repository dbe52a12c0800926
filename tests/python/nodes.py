"""Nodes that start apart from the job, as on other hosts."""

import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path

from tugline._base.native import NODE_PROGRAM

TUGLINE = str(Path(sys.executable).with_name("tugline"))
SECRET = "a secret that only this test knows"


def free_port(host="127.0.0.1"):
    with socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET) as free:
        free.bind((host, 0))
        return free.getsockname()[1]


class Processes(ExitStack):
    """Kills what it has started and is still running."""

    def start(self, *command, cwd=None, **environment):
        variables = {k: str(v) for k, v in (os.environ | environment).items() if v is not None}
        process = subprocess.Popen(
            [str(word) for word in command],
            cwd=cwd,
            env=variables,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        self.enter_context(process)
        self.callback(process.kill)
        return process

    def node(self, address, *flags, host=None, **environment):
        """What `tugline node` becomes, which is up sooner. A `host` makes it use TCP."""
        return self.start(NODE_PROGRAM, "--join", address, *flags, TUGLINE_HOST=host, **environment)


def stop(pid):
    """Returns when all of its threads have stopped."""
    os.kill(pid, signal.SIGSTOP)
    threads = Path(f"/proc/{pid}/task")
    while any("T (stopped)" not in each.read_text() for each in threads.glob("*/status")):
        time.sleep(0.005)


def ending(process, timeout=60):
    output, _ = process.communicate(timeout=timeout)
    return process.returncode, output
