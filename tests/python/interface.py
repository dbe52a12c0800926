"""Lists the public interface, a line for each part. Run it to write data/interface.txt again."""

import enum
import inspect
from pathlib import Path

import typer
from pydantic import BaseModel

import tugline
from tugline._cli.commands import app
from tugline._jobs.files import jobs

RECORD = Path(__file__).parent / "data" / "interface.txt"


def signature(function):
    try:
        parameters = inspect.signature(function).parameters.values()
    except ValueError:
        return ""
    return str(inspect.Signature([each.replace(annotation=each.empty) for each in parameters]))


def names():
    for name in tugline.__all__:
        value = getattr(tugline, name)
        if not inspect.isclass(value):
            yield name + signature(value)
            continue
        own = [base for base in value.__mro__ if base.__module__.startswith("tugline")]
        is_made = not issubclass(value, enum.Enum)
        yield f"class {name}{signature(value) * is_made}: {value.__mro__[1].__name__}"
        members = {key for base in own for key in [*vars(base), *inspect.get_annotations(base)]}
        for key in sorted(members):
            member = inspect.getattr_static(value, key, None)
            is_method = inspect.isfunction(member) or isinstance(member, classmethod | staticmethod)
            is_protocol = key in ("__enter__", "__len__", "__getitem__", "__setitem__", "__iter__")
            if is_protocol or not key.startswith("_"):
                yield f"{name}.{key}{signature(getattr(value, key)) if is_method else ''}"


def commands():
    for name, command in sorted(typer.main.get_command(app).commands.items()):
        yield f"tugline {name}"
        for parameter in command.params:
            yield from (f"tugline {name} {flag}" for flag in parameter.opts)


def keys(table, path):
    for name, field in table.model_fields.items():
        key = f"{path}.{field.alias or name}"
        kinds = [field.annotation, *getattr(field.annotation, "__args__", ())]
        inner = [kind for kind in kinds if inspect.isclass(kind) and BaseModel in kind.__mro__]
        if inner:
            yield from keys(inner[0], key)
        else:
            yield key if field.is_required() else f"{key} = {field.default!r}"


def interface():
    tables = [line for kind, job in jobs._KINDS.items() for line in keys(job, f"[{kind}]")]
    return [*names(), *commands(), *tables]


if __name__ == "__main__":
    RECORD.write_text("\n".join(interface()) + "\n")
