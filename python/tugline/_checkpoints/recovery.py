"""`tugline.Recovery`."""

from dataclasses import KW_ONLY, dataclass

from tugline import _checks as checks
from tugline._nodes.handles import StrPath


@dataclass(frozen=True)
class Recovery:
    """Has a pipeline save checkpoints as it goes, and go on from the last when a node is lost.

    Args:
        dir: For the checkpoints. One that is already there is resumed.
        every: The steps between them. They are written in the background.
        restarts: How often it recovers, in all.
        keep: How many it keeps.
    """

    __module__ = "tugline"

    dir: StrPath
    every: int = 50
    restarts: int = 3
    _: KW_ONLY
    keep: int = 2

    def __post_init__(self) -> None:
        checks.absolute_path("dir", self.dir)
        checks.whole_number("every", self.every, 1)
        checks.whole_number("restarts", self.restarts, 0)
        checks.whole_number("keep", self.keep, 1)
