"""The [data] table with nothing left to infer."""

from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict

from tugline._base.native import core
from tugline._data.data_table import DataTable, DateOrder, Decimal, Format
from tugline._data.notation import Signs, evident_decimal, usual_decimal

# The formats in which the key 0 is padding.
PADDED_FORMATS = ("multislot", "slots")
# The slot of all LIBSVM indices that are not named.
LIBSVM_SLOT = "features"


class Fields(BaseModel):
    """A trained model stores it. The defaults are for the models that lack those keys."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    # The job's `format`. With None, each file's format is detected.
    format: Format | None
    columns: list[str] | None
    label: str
    positive: list[str]
    negative: list[str]
    weight: str | None
    id: str | None
    slots: list[str]
    # A list, because JSON objects have no order.
    dense_widths: list[tuple[str, int]]
    multi: dict[str, str]
    ignore: list[str]
    zero_is_padding: bool
    # Whether the slots came from a sample, so that a new one in slot:value text needs a warning.
    has_inferred_slots: bool

    # See runtime/data/keys.h. Under "by value", the slots of `verbatim` have that rule.
    key_rule: Literal["literal", "by value"] = "literal"
    verbatim: list[str] = []
    missing: list[str] = []
    decimal: Decimal | None = None
    date_order: DateOrder | None = None
    # The training files' notation, by column. "text" means that they did not show the date order.
    decimals: dict[str, Decimal] = {}
    date_orders: dict[str, DateOrder | Literal["text"]] = {}

    @classmethod
    def as_written(cls, table: DataTable) -> Self:
        return cls(
            **{key: getattr(table, key) for key in _AS_WRITTEN},
            label="label" if table.label is None else table.label,
            positive=[],
            negative=[],
            slots=table.sparse or [],
            dense_widths=[(name, 1) for name in table.dense],
            zero_is_padding=False,
            has_inferred_slots=table.sparse is None,
            key_rule="by value",
        )

    def replace(self, **changes: Any) -> Self:
        return self.model_copy(update=changes)

    @property
    def is_literal(self) -> bool:
        return self.key_rule == "literal"

    def decimal_mark(
        self, name: str, signs: Signs, of_file: str, has_semicolons: bool
    ) -> tuple[str, bool]:
        """Returns a column's decimal mark, or "" if it is unknown, and whether it is a guess."""
        if mark := evident_decimal(signs, self.decimal or "", self.decimals.get(name, ""), of_file):
            return mark, False
        return usual_decimal(signs, has_semicolons), True

    def key_rules(self, names: list[str]) -> list[core.KeyRule]:
        usual = core.KeyRule.LITERAL if self.is_literal else core.KeyRule.BY_VALUE
        verbatim = set(self.verbatim)
        return [core.KeyRule.VERBATIM if name in verbatim else usual for name in names]


_AS_WRITTEN = (
    *("format", "columns", "weight", "id", "multi", "ignore"),
    *("missing", "decimal", "date_order"),
)
