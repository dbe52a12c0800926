"""Decides how to try a step again after a check of its program has failed."""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from tugline._base.errors import CaptureError, Error
from tugline._capture.attention_masks import MASK_CHANGED
from tugline._capture.batch import Axis, Batch
from tugline._capture.branches import BranchSearch, Guard, path_of
from tugline._capture.eager.misses import Miss
from tugline._capture.eager.sites import Sites
from tugline._train.captured import Captured, Match
from tugline._train.shapes import MAX_FAILURES

# When a line's guards have failed in so many programs, its function runs as Python.
_MAX_PATHS = 4
# The guards of a loop either change together, or else have too many combinations.
_MAX_PATHS_IN_A_LOOP = 2
# When so many captures differ in the length of a tensor that Python gets, it is left to Python.
_MAX_LENGTHS = 4
_KEEPS_CHANGING = "what Python reads there keeps changing"


@dataclass
class Attempts:
    """What the failed attempts at one step have shown."""

    branches: BranchSearch = field(default_factory=BranchSearch)
    # The programs that were captured for this attempt, which all its batches may use.
    fresh: set[Captured] = field(default_factory=set)
    # The programs with dynamic shapes that have failed. The step then uses static ones.
    dynamic: set[Captured] = field(default_factory=set)
    has_static_failed: bool = False
    was_out_of_memory: bool = False
    # More runs as Python than in these programs. They are dropped only once the step has worked.
    has_started_over: bool = False
    outdated: set[Captured] = field(default_factory=set)

    def admits(self, captured: Captured) -> bool:
        fits = captured in self.fresh or self.branches.admits(captured.guards)
        return fits and captured not in self.outdated


class Retries:
    def __init__(self, on_gpus: bool) -> None:
        self.sites = Sites()
        self.attempts = Attempts()
        self._on_gpus = self.may_drop_masks = on_gpus
        # This counts how often dynamic shapes have failed, for each batch structure.
        self.dynamic_failures: Counter[Hashable] = Counter()
        # As in `Batch`.
        self.unsized: frozenset[str] = frozenset()
        # For each guarded line, the paths through the guards that have failed there.
        self._paths: dict[str, set[Hashable]] = defaultdict(set)
        self._lengths: dict[str, set[int]] = defaultdict(set)

    @contextmanager
    def step(
        self, cache: Collection[Captured], drop: Callable[[set[Captured]], None]
    ) -> Iterator[None]:
        """Wraps all attempts at a step. `cache` is a live view of the programs."""
        self.attempts, known = Attempts(), set(cache)
        try:
            with self.sites.undone_on_failure():
                yield
        except BaseException:
            if self.attempts.dynamic or self.attempts.has_started_over:
                # Otherwise a bad batch's branch would serve its shape from now on.
                drop(set(cache) - known)
            raise
        drop(self.attempts.outdated.intersection(cache))
        if (dynamic := self.attempts.dynamic) and not self.attempts.has_static_failed:
            failures = self.dynamic_failures
            failures.update({each.key.structure for each in dynamic})
            drop({x for x in dynamic if x in cache and failures[x.key.structure] >= MAX_FAILURES})

    def before_capture(self, cache: Collection[Captured]) -> None:
        if self.sites.is_stateful and not self.sites.carried.pack():
            self._start_over(cache)

    def after_capture(self, error: CaptureError, cache: Collection[Captured]) -> bool:
        """Returns whether more will run as Python, so that another capture will get further."""
        if has_helped := self.sites.remedy(error):
            self._start_over(cache)
        return has_helped

    def after_run(
        self, error: Error, found: list[Match], cache: Collection[Captured]
    ) -> set[Captured] | None:
        """Returns the programs that are of no more use, or None if nothing would help."""
        message, attempts = str(error), self.attempts
        if self._on_gpus and "out of memory" in message:
            # The rank has dropped its CUDA graphs, whose memory is free once the step is undone.
            was_out, attempts.was_out_of_memory = attempts.was_out_of_memory, True
            return None if was_out else set()
        if self.may_drop_masks and MASK_CHANGED in message:
            # Some batches are padded, so from now on every program keeps its masks.
            self.may_drop_masks = False
            return set(cache)
        for captured in (each.captured for each in found):
            guard = next((each for each in captured.guards if each.complaint in message), None)
            token = next((each for each in captured.calls if each in message), None)
            if guard is None and token is None:
                continue
            if captured.domain and not (guard and isinstance(guard.value, bool)):
                # What has changed may depend on a dynamic dimension.
                attempts.dynamic.add(captured)
                return set()
            attempts.has_static_failed = not captured.domain
            if guard and self._has_another_branch(captured, guard, len(found) == 1, cache):
                return set()
            if guard and not self.sites.add(guard.stack, _KEEPS_CHANGING, guard.place):
                return None
            if token:
                miss, call = Miss.in_message(message, token), captured.calls[token]
                if not self.sites.learn(miss, call):
                    raise CaptureError(call.site.refusal(miss)) from None
            self._start_over(cache)
            return set()
        return None

    def note_lengths(self, batch: Batch, captured: Captured) -> None:
        """Each image's boxes have a length of their own, and no program could serve them all."""
        for path in captured.python_feeds if batch.rows is None else ():
            if (length := dict(batch.shape).get(Axis(path, 0))) is not None:
                self._lengths[path].add(length)
                if len(self._lengths[path]) >= _MAX_LENGTHS:
                    self.unsized |= {each for each, seen in self._lengths.items() if len(seen) > 2}
                    self.dynamic_failures.clear()

    def _start_over(self, cache: Collection[Captured]) -> None:
        # What made dynamic shapes fail may be in Python now.
        self.dynamic_failures.clear()
        self.attempts.branches, self.attempts.has_started_over = BranchSearch(), True
        self.attempts.outdated.update(cache)

    def _has_another_branch(
        self, captured: Captured, guard: Guard, is_sure: bool, cache: Collection[Captured]
    ) -> bool:
        """Whether a further program is worth it, or else one that we have may fit."""
        branches = self.attempts.branches
        if guard.is_open_ended or not branches.refute(captured.guards, guard, is_sure):
            return False
        paths = self._paths[guard.place]
        paths.add(path_of(captured.guards))
        others = (
            x for x in cache if x.key[:2] == captured.key[:2] and x not in self.attempts.outdated
        )
        is_in_a_loop = sum(each.place == guard.place for each in captured.guards) > 2
        return len(paths) < (_MAX_PATHS_IN_A_LOOP if is_in_a_loop else _MAX_PATHS) or any(
            branches.admits(each.guards) for each in others
        )
