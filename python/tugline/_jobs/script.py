"""Runs a user's script for `tugline run`."""

import os
import runpy
import sys
import time
import traceback
from pathlib import Path
from typing import Any

from tugline._base.errors import ConfigError
from tugline._base.native import core
from tugline._cluster.handles import close_all
from tugline._train.pipeline import open_hooks


def run(script: Path, arguments: list[str], trace: Path | None) -> dict[str, Any]:
    """Runs it as `python` would, and returns the report. `trace` gets its first pipeline."""
    if not script.is_file():
        raise ConfigError("there is no such file")
    pipelines: list[core.Pipeline] = []

    def watch(pipeline: core.Pipeline) -> None:
        if trace is not None and not pipelines:
            pipeline.begin_trace(os.fsencode(trace))
        pipelines.append(pipeline)

    sys.argv = [str(script), *arguments]
    sys.path.insert(0, str(script.resolve().parent))
    open_hooks.append(watch)
    start, process = time.perf_counter(), os.getpid()
    try:
        runpy.run_path(str(script), run_name="__main__")
    except SystemExit as leaving:
        if leaving.code not in (0, None):
            raise
    except Exception as error:
        _print_as_python_would(error, script)
        raise SystemExit(2 if isinstance(error, ConfigError) else 1) from None
    finally:
        open_hooks.remove(watch)
        # A pipeline that was left open still holds the launcher's nodes.
        close_all()
    if os.getpid() != process:
        # The script has forked, and the report is the parent's to write.
        raise SystemExit(0)
    steps = sum(pipeline.steps_done for pipeline in pipelines)
    return {"train": {"steps": steps, "seconds": time.perf_counter() - start}}


def _print_as_python_would(error: Exception, script: Path) -> None:
    frames = error.__traceback__
    while frames is not None and frames.tb_frame.f_code.co_filename != str(script):
        frames = frames.tb_next
    traceback.print_exception(type(error), error, frames)
