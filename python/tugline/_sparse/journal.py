"""What has changed a table since its last save, so that new shards can get the same rows."""

import logging
from collections.abc import Callable

from tugline._errors import NodeError, with_remark
from tugline._native import core
from tugline._sparse.saved_table import SavedTable


class Journal:
    def __init__(self, table: core.Table, base: SavedTable | None, restarts: int) -> None:
        size = table.size()
        self._base, self._restarts, self._restarts_left = base, restarts, restarts
        # None while the table has changes from before the journal.
        self._calls: list[Callable[[core.Table], object]] | None = None
        if not (size["changed_rows"] or size["shrinks"] or (base is None and size["rows"])):
            self._calls = []

    def add(self, call: Callable[[core.Table], object]) -> None:
        if self._calls is not None:
            self._calls.append(call)

    def rebase(self, base: SavedTable) -> None:
        self._base, self._calls = base, []

    def use_restart(self, loss: NodeError) -> None:
        """Raises the loss if the rows cannot be made again."""
        if self._restarts_left == 0:
            raise with_remark(loss, f"all {self._restarts} restarts are used up") from None
        if self._calls is None or not (self._base is None or self._base.is_intact()):
            raise with_remark(loss, "no checkpoint has its rows") from None
        self._restarts_left -= 1
        news = with_remark(loss, "restarting the table's shards")
        logging.getLogger("tugline").warning("tugline: %s", news)

    def replay(self, table: core.Table) -> SavedTable | None:
        """Into an empty table. Returns the save that this then counts its changes from."""
        if self._base is not None:
            self._base.restore(table)
        for call in self._calls or ():
            call(table)
        return self._base
