"""The options and the progress of one pass over data files."""

import unicodedata
import warnings
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

from tugline._base.errors import DataError, data_error, suggestion
from tugline._data.fields import Fields
from tugline._data.files import DataFile
from tugline._data.notation import Signs

# They join the kept columns of a row, and in a sample the items of a list.
KEPT_SEPARATOR = "\x1f"
ITEM_SEPARATOR = "\x1e"


@dataclass
class Sampling:
    """Requests a sample of one file, and collects what the sample showed."""

    blocks: int
    # Whether to sample the whole file, and not only its start.
    is_spread: bool = False

    share_read: float = 1.0
    signs: dict[str, Signs] = field(default_factory=dict)
    has_semicolons: bool = False


@dataclass
class Reading:
    """One thread reads; others may look at the counts."""

    fields: Fields
    labelled: bool
    keep: Sequence[str] = ()
    skip_bad_rows: bool = False
    is_quiet: bool = False
    sampling: Sampling | None = None

    skipped: int = 0
    first_skipped: DataError | None = None
    # The fraction of the current file that has been read.
    fraction: float = 0.0

    def targets(self) -> list[str]:
        """The columns that only labelled data has."""
        return [name for name in (self.fields.label, self.fields.weight) if name is not None]

    @cached_property
    def used(self) -> list[str]:
        """The columns that make the examples."""
        names = self.targets() if self.labelled else []
        names += [name for name, width in self.fields.dense_widths if width]
        return list(dict.fromkeys([*names, *self.fields.slots]))

    @cached_property
    def needed(self) -> list[str]:
        return list(dict.fromkeys([*self.used, *self.keep]))

    def unlabelled(self, columns: list[str]) -> list[str]:
        """Those of `columns` that a file for prediction would have."""
        absent = set(self.targets()).difference(self.needed)
        return [name for name in columns if name not in absent]

    def checked_names(
        self, names: Sequence[str], file: DataFile | None, line: int | None = None
    ) -> list[str]:
        """A file's columns as the job spells them, once all that are needed are found."""
        names = respelt(names, self.needed)
        counts = Counter(names)
        for name in self.needed:
            if name not in counts:
                shown = ", ".join(map(repr, names[:30])) + (", ..." if len(names) > 30 else "")
                hint = suggestion(name, set(names).difference(self.needed))
                cause = "there is no such column" + (hint or f"; the columns are {shown}")
                raise data_error(file, line, name, cause)
            if counts[name] > 1:
                raise data_error(file, line, name, "two columns have this name")
        return names

    def report_bad_rows(self, first: DataError, count: int = 1, is_fatal: bool = False) -> None:
        if is_fatal or not self.skip_bad_rows:
            raise first
        self.skipped += count
        self.first_skipped = self.first_skipped or first

    def warn_once(self, message: object) -> None:
        if not self.is_quiet:
            self.is_quiet = True
            warnings.warn(str(message), stacklevel=1)


def folded(name: str) -> str:
    """Normalises a column's name, as a database or a spreadsheet may have altered it."""
    return unicodedata.normalize("NFKC", name).casefold().strip().replace(" ", "_")


def respelt(names: Sequence[str], wanted: Sequence[str]) -> list[str]:
    """Replaces each of `names` that is another spelling of a missing `wanted` name."""
    lacking = set(wanted).difference(names)
    if not lacking:
        return list(names)
    counts, exact = Counter(map(folded, lacking)), set(wanted)
    spellings = {folded(name): name for name in lacking if counts[folded(name)] == 1}
    return [name if name in exact else spellings.get(folded(name), name) for name in names]
