"""The JSON Schema of job files. Run this module to write it again."""

import json
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field, TypeAdapter

from tugline._jobs.files.jobs import AnyJob

SCHEMA_FILE = Path(__file__).parents[2] / "job.schema.json"


def job_schema() -> dict[str, Any]:
    jobs: TypeAdapter[AnyJob] = TypeAdapter(Annotated[AnyJob, Field(discriminator="kind")])
    about = {"$schema": "https://json-schema.org/draft/2020-12/schema", "title": "A tugline job"}
    return about | jobs.json_schema()


if __name__ == "__main__":
    SCHEMA_FILE.write_text(json.dumps(job_schema(), indent=1) + "\n")
