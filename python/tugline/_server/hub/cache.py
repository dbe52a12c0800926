"""Keeps one export of each model, which a child process makes."""

import hashlib
import json
import os
import re
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

from tugline._base.errors import ConfigError, Error
from tugline._base.native import BUILT_FOR_TORCH, core
from tugline._serve import export
from tugline._server.hub.source import Source
from tugline._server.log import say
from tugline._server.options import Options
from tugline._storage.locks import writing

_EXPORTER = "tugline._server.hub.exporter"
_BAD_INPUT = 2


def export_of(source: Source, options: Options) -> Path:
    """Returns the folder to serve. If another server is making that export, it waits."""
    if source.is_export:
        for flag in ("quantize", "dtype"):
            if getattr(options, flag) is not None:
                raise ConfigError(
                    f"{options.model} is an export, whose weights are fixed; leave out --{flag}"
                )
        return source.folder
    if not (source.folder / "config.json").exists():
        raise ConfigError(
            f"{options.model} has neither the config.json of a Hugging Face model nor the "
            f"{core.EXPORT_FILE_NAME} of an export"
        )
    job = {
        "model": source.repository or str(source.folder),
        "revision": source.revision,
        "dtype": options.dtype,
        "quantize": options.quantize,
        "embeddings": options.embeddings or (source.folder / "modules.json").exists(),
    }
    key = hashlib.sha256(json.dumps([job, source.identity(), _exporter_identity()]).encode())
    name = re.sub(r"[^A-Za-z0-9_.-]", "_", Path(source.repository or source.folder).name)[:80]
    entry = _cache_folder() / f"{name}-{key.hexdigest()[:16]}"
    # An export locks its own folder, and writes this file last.
    program = entry / "export" / core.EXPORT_FILE_NAME
    try:
        if not program.exists():
            with writing(entry):
                if not program.exists():
                    say(f"exporting {options.model} into {program.parent}")
                    _run_exporter(job | {"folder": str(program.parent)})
    except OSError as error:
        raise Error(f"cannot use {entry}: {error.strerror}; set TUGLINE_CACHE") from None
    return program.parent


def _cache_folder() -> Path:
    if chosen := os.environ.get("TUGLINE_CACHE"):
        return Path(chosen).absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache").absolute() / "tugline"


def _exporter_identity() -> list[str]:
    """The code that writes exports stands for their format, also between two releases."""
    code = hashlib.sha256(Path(__file__).with_name("exporter.py").read_bytes())
    for path in sorted(Path(export.__file__).parent.glob("*.py")):
        code.update(path.read_bytes())
    return [version("tugline"), version("transformers"), BUILT_FOR_TORCH, code.hexdigest()]


def _run_exporter(job: dict[str, object]) -> None:
    """A child makes the export, so that the server never holds the model's memory."""
    command = [sys.executable, "-P", "-m", _EXPORTER, json.dumps(job)]
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, start_new_session=True
    ) as child:
        assert child.stdout is not None
        try:
            failure = child.stdout.read().decode(errors="replace").strip()
            status = child.wait()
        finally:
            child.kill()
    if status < 0:
        raise Error(f"the export was killed by signal {-status}; it may have run out of memory")
    if status != 0:
        raise (ConfigError if status == _BAD_INPUT else Error)(failure or "the export has failed")
