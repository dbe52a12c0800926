"""Calls the Python function that a job file names, and checks what it returns."""

import importlib.util
import inspect
import itertools
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from dataclasses import MISSING, fields
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import torch

from tugline._base.checks import whole_number
from tugline._base.errors import ConfigError, suggestion
from tugline._jobs.files.jobs import Job
from tugline._train.options import MAX_SEED

if TYPE_CHECKING:
    from _typeshed import DataclassInstance

Parts = TypeVar("Parts", bound="DataclassInstance")


def call_entry(job: Job, result: type[Parts]) -> Parts:
    """The entry's dict has the fields of `result`. The job's folder is the working directory."""
    if job.seed is not None:
        torch.manual_seed(whole_number("seed", job.seed, 0, MAX_SEED))
    if job.entry is None:
        raise ConfigError("the key 'entry' is missing; it belongs above the first [table]")
    function = load_function(job.entry)
    signature = inspect.signature(function)
    try:
        signature.bind(**job.args)
    except TypeError as error:
        misplaced = sorted(set(job.args) & set(type(job).model_fields) - set(signature.parameters))
        hint = f"; {misplaced[0]} belongs above [args]" if misplaced else ""
        raise ConfigError(f"[args] do not fit {job.entry}{signature}: {error}{hint}") from None

    parts = function(**job.args)
    if not isinstance(parts, Mapping):
        raise ConfigError(f"{job.entry} must return a dict, not a {type(parts).__name__}")
    keys = {each.name: each.default is each.default_factory is MISSING for each in fields(result)}
    for key in parts:
        if key not in keys:
            raise ConfigError(
                f"{job.entry} returns an unknown key {key!r}{suggestion(str(key), keys)}"
            )
    for key, is_required in keys.items():
        if is_required and key not in parts:
            raise ConfigError(f"the dict that {job.entry} returns lacks {key!r}")
    if parts.get("finish") is not None and not callable(parts["finish"]):
        raise ConfigError(f"the 'finish' that {job.entry} returns is not a function")
    return result(**parts)


def each_step(what: str, source: Iterable[Any], steps: int | None) -> Iterator[Any]:
    """One pass over what the entry has returned as `what`, or as many passes as `steps` takes."""
    if not isinstance(source, Iterable) and not hasattr(source, "__getitem__"):
        raise ConfigError(f"the entry's {what} are not iterable")
    given = 0
    while given == 0 or (steps is not None and given < steps):
        before = given
        for item in itertools.islice(source, None if steps is None else steps - given):
            given += 1
            yield item
        if given == 0:
            raise ConfigError(f"the entry's {what} are empty")
        if given == before:
            raise ConfigError(
                f"steps is {steps}, but the {what} ended after {given} and cannot start again; "
                "lower steps, or return a list or a DataLoader"
            )


def length_of(source: Iterable[Any]) -> int | None:
    try:
        return len(source) if isinstance(source, Sized) else None
    except TypeError:  # A DataLoader over a stream.
        return None


def load_function(entry: str) -> Callable[..., Any]:
    file, _, name = entry.rpartition(":")
    if not file.endswith(".py") or not name.isidentifier():
        raise ConfigError(f'entry must have the form "train.py:build", not {entry!r}')
    path = Path(file).resolve()
    spec = importlib.util.spec_from_file_location(path.stem, path)
    if not path.is_file() or spec is None or spec.loader is None:
        raise ConfigError(f"entry names {path}, which does not exist")
    module = importlib.util.module_from_spec(spec)
    # As for a script: it may import its neighbours, and pickle may have to find its classes.
    sys.path.insert(0, str(path.parent))
    sys.modules.setdefault(spec.name, module)
    spec.loader.exec_module(module)
    function: Callable[..., Any] | None = getattr(module, name, None)
    if not callable(function):
        raise ConfigError(f"{file} has no function {name!r}{suggestion(name, vars(module))}")
    return function
