"""The base class and field types of the tables in job files."""

from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, TypeAdapter, WithJsonSchema

Text = Annotated[str, Field(min_length=1, pattern=r"^[^\x00]*$")]


def shown_as(kind: Any) -> WithJsonSchema:
    """Gives the JSON Schema of a key that is validated elsewhere, with a better message."""
    return WithJsonSchema(TypeAdapter(kind).json_schema())


class Table(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)
