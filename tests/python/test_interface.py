"""What is public stays, and editors are told of it."""

import json
import re
import tomllib
from pathlib import Path

import jsonschema
import pytest

from interface import RECORD, interface
from tugline._jobs.files.jobs import read_job
from tugline._jobs.files.schema import SCHEMA_FILE, job_schema

ROOT = Path(__file__).parents[2]
SHIPPED = json.loads(SCHEMA_FILE.read_text())
JOB_FILES = [*ROOT.glob("examples/*/job.toml"), *ROOT.glob("python/**/templates/*/job.toml")]
CTR = {"kind": "ctr", "data": {"train": "a.csv", "label": "y"}}


def test_nothing_public_is_gone_or_changed():
    now = interface()
    assert [line for line in RECORD.read_text().splitlines() if line not in now] == []


def test_all_that_is_public_is_on_record():
    recorded = RECORD.read_text().splitlines()
    assert [line for line in interface() if line not in recorded] == [], "run interface.py"


def test_the_shipped_schema_has_every_key():
    def keys(schema):
        return {name: list(table["properties"]) for name, table in schema["$defs"].items()}

    assert keys(SHIPPED) == keys(job_schema()), "run python -m tugline._jobs.files.schema"


@pytest.mark.parametrize("path", JOB_FILES, ids=lambda path: path.parent.name)
def test_the_schema_takes_a_job_that_runs(path):
    jsonschema.validate(tomllib.loads(path.read_text()), SHIPPED)


def test_the_job_files_in_the_docs_are_valid(tmp_path):
    text = "".join(page.read_text() for page in ROOT.glob("docs/*.md"))
    blocks = re.findall(r"```toml\n(.*?)```", text, re.DOTALL)
    assert blocks
    for block in blocks:
        # A block without a kind shows one table of a click-through job.
        data = "" if "[data]" in block else '[data]\ntrain = "a.csv"\n'
        whole = block if block.startswith("kind") else f'kind = "ctr"\n{data}{block}'
        (tmp_path / "job.toml").write_text(whole)
        read_job(tmp_path / "job.toml")
        jsonschema.validate(tomllib.loads(whole), SHIPPED)


@pytest.mark.parametrize(
    "job",
    [
        {"kind": "pipeline"},
        {"kind": "pipeline", "entry": "a.py:b", "stages": "two"},
        {"kind": "pipeline", "entry": "a.py:b", "schedule": "2f2b"},
        CTR | {"train": {"epoch": 2}},
        CTR | {"model": {"type": "forest"}},
    ],
)
def test_the_schema_refuses_a_mistake(job):
    jsonschema.validate(CTR, SHIPPED)
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate(job, SHIPPED)
