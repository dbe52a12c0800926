"""The jobs that `tugline init` writes."""

import glob
import os
import random
from pathlib import Path

import tomli_w

from tugline._base.errors import ConfigError, suggestion
from tugline._data.files import files_of, is_url
from tugline._data.proposal import propose
from tugline._jobs.files.schema import SCHEMA_FILE
from tugline._storage.files import replacing

KINDS = ("pipeline", "graph", "ctr")
JOB_FILE = "job.toml"

_TEMPLATES = Path(__file__).with_name("templates")
# Editors that know TOML complete and check the keys from this line.
_SCHEMA_LINE = f"#:schema {SCHEMA_FILE.name}\n"
_REMARKS = {
    "validation": "The fraction of the rows that is held out, for early stopping.",
    "label": "What to predict.",
    "positive": "The label of a click.",
    "negative": "The label of any other row.",
    "columns": "The file has no header, so these are made up.",
    "decimal": "The decimal mark, where a column does not show it.",
    "date_order": "For dates such as 01/02/2024.",
    "dense": "Numbers. Every other column is a category.",
    "sparse": "The categories. One that is in `dense` too serves as both.",
    "ignore": "New rows will have new values, so there is nothing to learn from these.",
    "missing": "Words in numeric columns that mean a missing value.",
    "multi": "Several values in one cell.",
}


def example(kind: str) -> dict[str, str]:
    """Returns the text of each file of a starter job, by name."""
    paths = sorted(path for path in (_TEMPLATES / kind).iterdir() if path.is_file())
    files = {path.name: path.read_text() for path in paths}
    if kind == "ctr":
        rng = random.Random(0)
        files |= {"train.csv": _clicks(rng, 20_000), "test.csv": _clicks(rng, 4_000)}
    return _with_schema(files)


def for_data(
    pattern: str, folder: Path, label: str | None, given: dict[str, str]
) -> dict[str, str]:
    path, job_path = Path(pattern).expanduser(), pattern
    if not is_url(pattern):
        if not os.path.lexists(path) and not path.suffix and not glob.has_magic(pattern):
            hint = suggestion(pattern, KINDS) or f"; the kinds are {', '.join(KINDS)}"
            raise ConfigError(f"{pattern!r} is neither a kind of job nor a data file{hint}")
        job_path = str(path)
        if not path.is_absolute():
            job_path = os.path.relpath(path.parent.resolve() / path.name, folder.resolve())
        if path.is_dir() and folder.resolve().is_relative_to(path.resolve()):
            raise ConfigError(f"all files in {path} are data; name a folder for the job outside it")
    if not job_path.isprintable():
        raise ConfigError(f"a job file cannot hold the name {pattern!r}; rename the file")
    table, notes = propose(files_of("DATA", [pattern]), label, given)
    lines = [
        "# Proposed from a sample of the data. Check each column's use.\n",
        *(f"# Note: {note}.\n" for note in notes),
        tomli_w.dumps({"kind": "ctr", "output": "model"}),
        '\n[train]\nepochs = "auto"\n\n[data]\n',
        tomli_w.dumps({"train": [job_path]}),
        '# test = ["later rows, to measure the model on new data"]\n',
    ]
    for key, value in table.items():
        # A table comes last, under a heading of its own.
        text = tomli_w.dumps({"data": {key: value}} if isinstance(value, dict) else {key: value})
        lines += [f"# {_REMARKS[key]}\n", text]
    return _with_schema({JOB_FILE: "".join(lines)})


def write(files: dict[str, str], folder: Path) -> None:
    for name, text in files.items():
        path = folder / name
        is_ours = name == SCHEMA_FILE.name and path.is_file() and path.read_bytes() == text.encode()
        if os.path.lexists(path) and not is_ours:
            raise ConfigError(f"{path} exists, and nothing was written; name another folder")
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise ConfigError(f"cannot make the folder {folder}: {error.strerror}") from None
    for name, text in files.items():
        with replacing(folder / name) as file:
            file.write(text)


def _with_schema(files: dict[str, str]) -> dict[str, str]:
    return files | {
        JOB_FILE: _SCHEMA_LINE + files[JOB_FILE],
        SCHEMA_FILE.name: SCHEMA_FILE.read_text(),
    }


def _clicks(rng: random.Random, rows: int) -> str:
    """Returns a synthetic log, in which people click on cheap ads for what they like."""
    lines = ["user,topic,price,click\n"]
    for _ in range(rows):
        user, topic, price = rng.randrange(200), rng.randrange(4), rng.uniform(1, 99)
        rate = (0.6 if user % 4 == topic else 0.1) * (1.3 - price / 100)
        lines.append(f"u{user},t{topic},{price:.2f},{int(rng.random() < rate)}\n")
    return "".join(lines)
