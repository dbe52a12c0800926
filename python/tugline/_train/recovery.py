"""`tugline.Recovery`."""

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

from tugline._base import checks
from tugline._base.errors import ConfigError
from tugline._cluster.handles import StrPath


@dataclass(frozen=True)
class Recovery:
    """Has a pipeline save checkpoints as it goes, and go on from the last when a node is lost.

    Args:
        dir: For the checkpoints, and for one job at a time. The one written last is resumed.
        every: The steps between them. They are written in the background.
        restarts: How often it recovers, in all.
        keep: How many it keeps.
        state: By name, objects with `state_dict` and `load_state_dict`, such as a scheduler and a
            loader. Each checkpoint holds their state, and a resume gives it back to them.
        accept_changes: Resume although the model or the loss differs, or the schedule starts over.
    """

    __module__ = "tugline"

    dir: StrPath
    every: int = 50
    restarts: int = 3
    _: KW_ONLY
    keep: int = 2
    state: Mapping[str, Any] | None = field(default=None, hash=False)
    accept_changes: bool = False

    def __post_init__(self) -> None:
        checks.absolute_path("dir", self.dir)
        checks.whole_number("every", self.every, 1)
        checks.whole_number("restarts", self.restarts, 0)
        checks.whole_number("keep", self.keep, 1)
        checks.flag("accept_changes", self.accept_changes)
        if not isinstance(self.state, Mapping | None):
            raise ConfigError(
                'state must be a dict such as {"scheduler": scheduler}, not a '
                f"{type(self.state).__name__}"
            )
        for name, each in (self.state or {}).items():
            checks.text("a name in state", name)
            for method in ("state_dict", "load_state_dict"):
                if not callable(getattr(each, method, None)):
                    raise ConfigError(
                        f"state[{name!r}] is a {type(each).__name__}, which has no {method}"
                    )
