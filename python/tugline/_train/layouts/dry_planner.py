"""Compiles a pipeline's programs with no ranks to run them."""

from typing import Any

from tugline._base.native import core


class DryPlanner(core.Planner):
    """A job that is only planned compiles its program to check a layout, and again to adopt it.
    This remembers the first time, since a large model takes many seconds.
    """

    def __init__(self, options: dict[str, Any]) -> None:
        super().__init__(options)
        self._options = dict(options)
        self._compiled: list[tuple[dict[str, Any], core.Planned]] = []

    def lay_out(self, options: dict[str, Any], /) -> None:
        if options != self._options:
            super().lay_out(options)
            self._options, self._compiled = dict(options), []

    def add_program(self, program: dict[str, Any], /) -> core.Planned:
        for known, planned in self._compiled:
            if known is program:
                return planned
        self._compiled.append((program, super().add_program(program)))
        return self._compiled[-1][1]
