"""What the tables of all job files are made of."""

from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field

Text = Annotated[str, Field(min_length=1, pattern=r"^[^\x00]*$")]


class Table(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)
