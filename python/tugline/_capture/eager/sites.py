"""Which functions of a pipeline run as Python, and what their calls need.

All of it is learnt from failures, and each lesson only ever moves more into Python. So the lessons
end, at the latest when all of `loss_fn` runs there.
"""

import itertools
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from types import CodeType, FunctionType
from typing import Any

from tugline._base.source import quote
from tugline._capture.eager import trampolines
from tugline._capture.eager.carried import Carried
from tugline._capture.eager.misses import Kind, Miss
from tugline._capture.stacks import Stack

# It changes the sites so that a failure will not recur, or else returns False.
Remedy = Callable[[], bool]


@dataclass
class Site:
    """A function that runs as Python."""

    code: CodeType
    functions: tuple[FunctionType, ...]
    # The line that needs Python, and why.
    place: str
    reason: str
    # The operands that some data has made it use, and those that it changes in place.
    needed: frozenset[int] = frozenset()
    written: frozenset[int] = frozenset()
    needs_all: bool = False
    draws: bool = False
    # It uses the carried variables, or Python's generators.
    is_stateful: bool = False
    # The tensors that it stores are for later steps, so they are carried too.
    keeps_tensors: bool = False
    # Any result or parameter may take part in the gradient.
    may_differentiate_all: bool = False
    compiles_modules: bool = True
    # Its result keeps changing, but perhaps only in objects that nothing uses.
    leaves_out_objects: bool = False
    may_leave_out_objects: bool = True

    def learn(self, miss: Miss) -> bool:
        """Gives its calls what one has missed. Returns False if they have had that."""
        if miss.kind is Kind.OPERAND:
            return _set(self, "needed", self.needed | {miss.detail}) or _set(self, "needs_all")
        if miss.kind is Kind.WRITES:
            return _set(self, "written", self.written | set(miss.detail))
        return _set(self, "draws" if miss.kind is Kind.DRAWS else "is_stateful")

    def refusal(self, miss: Miss) -> str:
        return f"cannot capture {self.place}: {self.obstacle(miss)}{quote(self.place)}"

    def obstacle(self, miss: Miss) -> str:
        problem = {
            Kind.OBJECT: f"it uses a {miss.detail}, which cannot be sent to a rank",
            Kind.ARRAY: "only some steps use a list of the batch. Read it in each",
        }.get(miss.kind, "what it gives is not alike in all steps. Return tensors of fixed shapes")
        return f"{self.code.co_qualname} must run as Python, because {self.reason}; but {problem}"


@dataclass
class Call:
    """What a miss of one call must be interpreted with."""

    site: Site
    # The callers of the function.
    stack: Stack
    # The objects that the rank has copies of, by index, and those that outlast the pass.
    shared: dict[int, Any] = field(default_factory=dict)
    lasting: list[Any] = field(default_factory=list)
    has_compiled_modules: bool = False
    returns_objects: bool = False


class Sites:
    def __init__(self) -> None:
        self.by_code: dict[CodeType, Site] = {}
        # As in `Segment`.
        self.python_lines: dict[str, bool] = {}
        self.carried = Carried()
        # Some line draws from Python's generators, and the next capture must find it.
        self.seeks_a_draw = False
        # A capture with calls leaves cycles, which must not keep a whole pass's values alive.
        self.after_capture = ExitStack()
        self._offered: tuple[BaseException, Remedy] | None = None
        self._tokens = itertools.count()

    @property
    def is_stateful(self) -> bool:
        return any(site.is_stateful for site in self.by_code.values())

    def new_token(self) -> str:
        return f"<segment {next(self._tokens)}>"

    def offer(self, error: BaseException, remedy: Remedy) -> None:
        """A failed capture says what would help. Some failures are expected, and need no help."""
        self._offered = error, remedy

    def remedy(self, error: BaseException) -> bool:
        offered, self._offered = self._offered, None
        return offered is not None and offered[0] is error and offered[1]()

    @contextmanager
    def undone_on_failure(self) -> Iterator[None]:
        """A bad batch or a bug must not leave functions in Python for good."""
        before = [(site, dict(vars(site))) for site in self.by_code.values()]
        lines, slots, tensor = dict(self.python_lines), self.carried.slots, self.carried.tensor
        try:
            yield
        except BaseException:
            for site, fields in before:
                vars(site).update(fields)
            self.by_code = {site.code: site for site, _ in before}
            self.python_lines, self.carried.slots, self.carried.tensor = lines, slots, tensor
            raise
        finally:
            self.seeks_a_draw, self._offered = False, None

    def seek_a_draw(self) -> bool:
        was_seeking, self.seeks_a_draw = self.seeks_a_draw, True
        return not was_seeking

    def add(self, stack: Stack, reason: str, place: str, **needs: bool) -> bool:
        """Runs the innermost function of the stack as Python that does not already."""
        for frame in stack:
            is_opened = frame.is_calling_a_module and frame.place not in self.python_lines
            if is_opened:
                self.python_lines[frame.place] = False
            if (site := self.by_code.get(frame.code)) is not None:
                if sum(_set(site, name, value) for name, value in needs.items()) or is_opened:
                    return True
            elif functions := trampolines.functions_of(frame.code):
                self.by_code[frame.code] = Site(frame.code, tuple(functions), place, reason)
                vars(self.by_code[frame.code]).update(needs)
                return True
        return sum(_set(site, "compiles_modules", False) for site in self.by_code.values()) > 0

    def learn(self, miss: Miss, call: Call) -> bool:
        site = call.site
        match miss.kind:
            case Kind.OPERAND | Kind.WRITES | Kind.DRAWS | Kind.STATE:
                return site.learn(miss) or self.widen(call)
            case Kind.CAPACITY:
                self.carried.grow(miss.detail)
                return True
            case Kind.CALL:
                was_whole, self.python_lines[miss.detail] = self.python_lines.get(miss.detail), True
                return not was_whole or _set(site, "compiles_modules", False)
            case Kind.RESULT:
                may_leave_out = call.returns_objects and site.may_leave_out_objects
                return (
                    self.carry(miss.detail, call)
                    or (may_leave_out and _set(site, "leaves_out_objects"))
                    or self.widen(call)
                )
            case Kind.LEFT_OUT:
                return self.keep_objects()
            case Kind.GRADIENT:
                return (
                    _set(site, "may_differentiate_all")
                    or (call.has_compiled_modules and _set(site, "compiles_modules", False))
                    or self.widen(call)
                )
        return False

    def keep_objects(self) -> bool:
        sites = [site for site in self.by_code.values() if site.leaves_out_objects]
        for site in sites:
            site.leaves_out_objects = site.may_leave_out_objects = False
        return bool(sites)

    def carry(self, variables: list[Any], call: Call) -> bool:
        """Each variable is an object's index, and a name or None. Returns whether that is news."""
        known = self.carried.slots
        found = [
            self.carried.add(call.shared[index], name, call.lasting)
            for index, name in variables
            if index in call.shared
        ]
        is_newly_stateful = any(found) and _set(call.site, "is_stateful")
        return is_newly_stateful or self.carried.slots is not known

    def widen(self, call: Call) -> bool:
        """What the function gives its caller depends on the data, so that needs Python too."""
        needs = {"keeps_tensors": True} if call.site.keeps_tensors else {}
        return self.add(call.stack, call.site.reason, call.site.place, **needs)


def _set(site: Site, name: str, value: object = True) -> bool:
    """Returns whether that is a change."""
    is_new = bool(getattr(site, name) != value)
    setattr(site, name, value)
    return is_new
