"""Journals the calls that changed a table since its last saves, to replay them on new shards."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from tugline._base.errors import CheckpointError, NodeError, with_remark
from tugline._base.native import core
from tugline._sparse.saved_table import SavedTable


@dataclass
class _Segment:
    # None is the empty table.
    base: SavedTable | None
    calls: list[Callable[[core.Table], object]] = field(default_factory=list)

    def can_begin(self, but_in: Path | None) -> bool:
        return self.base is None or (self.base.folder != but_in and self.base.is_intact())


class Journal:
    def __init__(self, table: core.Table, base: SavedTable | None, restarts: int) -> None:
        size = table.size()
        self._restarts = self._restarts_left = restarts
        has_changes = size["changed_rows"] or size["shrinks"] or (base is None and size["rows"])
        self._segments = [] if has_changes else [_Segment(base)]

    def add(self, call: Callable[[core.Table], object]) -> None:
        if self._segments:
            self._segments[-1].calls.append(call)

    def rebase(self, base: SavedTable) -> None:
        """Starts a segment. The previous save is kept, since a failed checkpoint removes this."""
        # An earlier attempt at the same folder would go with it.
        self._segments = [*self._usable(but_in=base.folder), _Segment(base)]

    def start_from(self, base: SavedTable) -> None:
        """Starts over from `base`, whose rows have replaced the table's."""
        self._segments = [_Segment(base)]

    def use_restart(self, loss: NodeError) -> None:
        """Uses up one restart, or raises `loss` if the rows cannot be rebuilt."""
        if self._restarts_left == 0:
            raise with_remark(loss, f"all {self._restarts} restarts are used up") from None
        if not self._usable():
            raise with_remark(loss, "no checkpoint has its rows") from None
        self._restarts_left -= 1
        message = with_remark(loss, "restarting the table's shards")
        logging.getLogger("tugline").warning("tugline: %s", message)

    def replay(self, table: core.Table, loss: NodeError) -> SavedTable | None:
        """Replays into an empty table. Returns the save that its next delta is relative to."""
        if not (segments := self._usable()):
            raise loss
        if (base := segments[0].base) is not None:
            try:
                base.restore(table)
            except CheckpointError:
                if base.is_intact():
                    raise
                # The checkpoint that was being written has failed meanwhile.
                raise loss from None
        for segment in segments:
            for call in segment.calls:
                call(table)
        return base

    def _usable(self, but_in: Path | None = None) -> list[_Segment]:
        """Returns the segments from the latest one whose save still exists."""
        for index in reversed(range(len(self._segments))):
            if self._segments[index].can_begin(but_in):
                return self._segments[index:]
        return []
