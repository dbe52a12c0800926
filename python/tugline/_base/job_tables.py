"""What the tables of all job files are made of."""

from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, TypeAdapter, WithJsonSchema

Text = Annotated[str, Field(min_length=1, pattern=r"^[^\x00]*$")]


def shown_as(kind: Any) -> WithJsonSchema:
    """For a key whose value is checked elsewhere, with a better message: its JSON Schema."""
    return WithJsonSchema(TypeAdapter(kind).json_schema())


class Table(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)
