"""The [data] table of a click-through job file."""

from collections import Counter
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, PlainValidator, model_validator
from pydantic_core import PydanticCustomError

from tugline._base.job_tables import Table, Text, shown_as

Format = Literal["csv", "parquet", "jsonl", "libsvm", "libffm", "multislot", "slots"]
Decimal = Literal[".", ","]
DateOrder = Literal["dmy", "mdy"]

# The same limit applies to dense columns.
MAX_SLOTS = 16_384


def _listed(value: Any) -> Any:
    return [value] if isinstance(value, str | int | float) else value


def _name(value: Any) -> Any:
    # LIBSVM's indices and Criteo's slots are numbers.
    return str(value) if type(value) is int else value


def _format(value: Any) -> Any:
    return "csv" if value == "tsv" else value


def _validation(value: Any) -> Any:
    if isinstance(value, float) and 0 < value < 1:
        return value
    patterns = _listed(value)
    if isinstance(patterns, list) and patterns and all(p and isinstance(p, str) for p in patterns):
        return patterns
    raise PydanticCustomError("validation", "it must be a share between 0 and 1, or globs")


_Label = str | bool | int | float
_Patterns = Annotated[list[Text], BeforeValidator(_listed), shown_as(str | list[str])]
_Name = Annotated[str, BeforeValidator(_name), shown_as(str | int)]
_Names = Annotated[list[_Name], BeforeValidator(_listed), shown_as(str | int | list[str | int])]
_Labels = Annotated[
    list[_Label], BeforeValidator(_listed), Field(min_length=1), shown_as(_Label | list[_Label])
]
_Share = Annotated[float, Field(gt=0, lt=1)]
_Validation = Annotated[
    float | list[str], PlainValidator(_validation), shown_as(_Share | str | list[str])
]
_Format = Annotated[Format, BeforeValidator(_format), shown_as(Literal[Format, "tsv"])]


class DataTable(Table):
    train: Annotated[_Patterns, Field(min_length=1)]
    # A fraction of the training rows, or files.
    validation: _Validation | None = None
    test: _Patterns = []
    format: _Format | None = None
    # Of a CSV file without a header, or MultiSlot's slots.
    columns: Annotated[_Names, Field(min_length=1)] | None = None
    label: _Name | None = None
    positive: _Labels | None = None
    negative: _Labels | None = None
    dense: _Names = []
    sparse: _Names | None = None
    ignore: _Names = []
    multi: dict[str, Text] = {}
    missing: _Names = []
    decimal: Decimal | None = None
    date_order: DateOrder | None = None
    weight: _Name | None = None
    id: _Name | None = None
    negative_keep_rate: float = Field(default=1.0, gt=0, le=1)
    skip_bad_rows: bool = False

    @model_validator(mode="after")
    def _check_uses(self) -> Self:
        lists = {
            "columns": self.columns or [],
            "dense": self.dense,
            "sparse": self.sparse or [],
            "ignore": self.ignore,
            "multi": list(self.multi),
            "label": [] if self.label is None else [self.label],
        }
        for key in ("dense", "sparse"):
            if len(lists[key]) > MAX_SLOTS:
                raise _conflict(f"`{key}` names more columns than the limit of {MAX_SLOTS:,}")
        for key in ("columns", "dense", "sparse"):
            for name, count in Counter(lists[key]).items():
                if count > 1:
                    raise _conflict(f"`{key}` names {name!r} twice")
        exclusive = [("label", key) for key in ("dense", "sparse", "multi")]
        exclusive += [("ignore", key) for key in ("dense", "sparse")]
        for first, second in exclusive:
            taken = set(lists[second])
            for name in lists[first]:
                if name in taken:
                    raise _conflict(f"{name!r} cannot be in both `{first}` and `{second}`")
        if self.weight is not None and self.weight == self.label:
            raise _conflict(f"{self.label!r} cannot be both the `label` and the `weight`")
        return self


def _conflict(message: str) -> PydanticCustomError:
    return PydanticCustomError("conflict", "{message}", {"message": message})
