"""The functions that run as Python in one capture, and what a failure of the capture teaches."""

import functools
import sys
import threading
import traceback
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from types import FunctionType
from typing import Any

import numpy as np

from tugline._base.errors import NeedsPythonError, UnsupportedError
from tugline._base.source import quote
from tugline._base.torch_private import OpOverload
from tugline._capture import blocks, patches
from tugline._capture.blocks import Message
from tugline._capture.dependencies import Dependencies
from tugline._capture.eager import trampolines
from tugline._capture.eager.calls import REMEDY, EagerCall, RemediableError
from tugline._capture.eager.segment_ops import Ledger
from tugline._capture.eager.sites import Call, Remedy, Site, Sites
from tugline._capture.eager.watching import flops_of
from tugline._capture.eager.withheld import LeftOutError
from tugline._capture.python_randomness import (
    DRAWS_IN_PYTHON,
    DrawError,
    RandomStates,
    generators_among,
    refusing_draws,
    stopping_at_a_draw,
)
from tugline._capture.python_state import Change
from tugline._capture.recorder import Recorder
from tugline._capture.side_effects import CarriedTensorError, Effects
from tugline._capture.stacks import stack_of


class EagerRecording:
    def __init__(self, recorder: Recorder, sites: Sites, reached: Dependencies) -> None:
        self._recorder, self._sites, self._lasting = recorder, sites, reached.objects
        self._ledger = Ledger(recorder, sites, reached.objects, reached.read, sites.carried.tensor)
        self.segments, self.presences = self._ledger.segments, self._ledger.presences
        self._fetched = self._ledger.carried
        sites.after_capture.callback(recorder.examples.forget_values)

    @property
    def has_carried_more(self) -> bool:
        return self._ledger.carried is not self._fetched

    def add_carried(self, effects: Effects, is_presplit: bool) -> int:
        """Makes the carried variables the last side output. Returns the number of the others."""
        carried = self._sites.carried
        others = [each for each in effects.side_outputs if each.owner is not carried]
        if self.has_carried_more:
            self._fetched = latest = self._ledger.carried
            effects.side_outputs = [*others, Change(carried.results, 0, None, latest, carried)]
            if is_presplit:
                effects.rebound = [x for x in effects.rebound if x[0] is not carried.tensor]
                effects.rebound.append((carried.tensor, latest))
        return len(others)

    @contextmanager
    def intercepting(self) -> Iterator[None]:
        sites = self._sites
        known = [each for site in sites.by_code.values() for each in site.functions]
        for function in {*known, *(x for x in self._lasting if isinstance(x, FunctionType))}:
            if (site := sites.by_code.get(function.__code__)) is not None:
                trampolines.redirect(function, functools.partial(self._call, site))
        self._intercept_new_generators()
        generators = generators_among(self._lasting)
        if sites.seeks_a_draw:
            with refusing_draws(generators), stopping_at_a_draw(generators):
                yield
            return
        before = RandomStates(generators)
        try:
            yield
        finally:
            if has_drawn := before.have_changed():
                before.put_back()
        if has_drawn:
            raise RemediableError(DRAWS_IN_PYTHON, "", sites.seek_a_draw)

    def _intercept_new_generators(self) -> None:
        make, thread = np.random.default_rng, threading.get_ident()

        def default_rng(seed: Any = None) -> Any:
            if seed is not None or threading.get_ident() != thread:
                return make(seed)
            stack = stack_of(traceback.walk_stack(sys._getframe()))
            # No segment could repeat what an earlier one has drawn from it.
            remedy = functools.partial(
                self._sites.add, stack, DRAWS_IN_PYTHON, stack[0].place, compiles_modules=False
            )
            raise RemediableError(DRAWS_IN_PYTHON, "", remedy)

        patches.replace(np.random, "default_rng", default_rng)

    def _call(self, site: Site, function: FunctionType, args: Any, kwargs: Any) -> Any:
        if Recorder.current() is not self._recorder or not self._recorder.is_unconditional():
            return function(*args, **kwargs)
        return EagerCall(self._ledger, site).record(function, args, kwargs)

    def offer_remedy(self, raised: Exception, cause: Exception, reason: str, place: str) -> None:
        self._sites.offer(raised, self._remedy(cause, reason.partition("\n")[0], place))

    def _remedy(self, error: Exception, reason: str, place: str) -> Remedy:
        if isinstance(error, RemediableError):
            return error.remedy
        if isinstance(error, LeftOutError):
            return self._sites.keep_objects
        if REMEDY in vars(error):
            remedy: Remedy = vars(error)[REMEDY]
            return remedy
        if isinstance(error, UnsupportedError) and not isinstance(error, NeedsPythonError):
            return lambda: False
        recorder, add = self._recorder, self._sites.add
        if isinstance(error, CarriedTensorError):
            return functools.partial(add, error.stack, reason, place, keeps_tensors=True)
        frames = [*traceback.walk_tb(error.__traceback__)][::-1]
        if isinstance(error, DrawError):
            self._sites.seeks_a_draw = False
            frames = frames[[frame for frame, _ in frames].index(error.frame) :]
        stack = stack_of(frames) + recorder.stack_of_origin()
        return functools.partial(add, stack, reason, place)

    def optional_gradients(self) -> list[Message]:
        """A parameter that a compiled op reads too always has a gradient."""
        if not self.presences:
            return []
        recorder = self._recorder
        forward = (op for op in recorder.ops if op["role"] == "FORWARD")
        compiled = blocks.read_by(op for op in forward if id(op) not in self.segments)
        written = {variable for op in recorder.ops for variable in op["writes"]}
        gradients = {recorder.variables[index].get("parameter"): index for index in written}
        pairs = ((recorder.table.variable(parameter), flag) for parameter, flag in self.presences)
        return [
            {"gradient": gradients[parameter], "presence": flag}
            for parameter, flag in pairs
            if parameter in gradients and parameter not in compiled
        ]

    def summary(self, remarks: list[str] | None = None) -> "Summary":
        """The `remarks` of the forward pass are kept, unless it has had no call."""
        calls = {each.segment.token: each.call for each in self.segments.values()}
        read = blocks.read_by(op for op in self._recorder.ops if id(op) in self.segments)
        variables = (self._recorder.variables[index] for index in read)
        feeds = {each["name"] for each in variables if each.get("kind") == "FEED"}
        return Summary(calls, remarks or (self._remarks() if calls else []), feeds)

    def _remarks(self) -> list[str]:
        by_site = defaultdict(list)
        for each in self.segments.values():
            by_site[each.call.site.code].append(each)
        on_example = self._recorder.table.on_example
        total = sum(each.flops for each in self.segments.values()) + sum(
            on_example(flops_of(op, args, result))
            for op, args, _, result in self._recorder.examples.calls
            if isinstance(op, OpOverload)
        )
        remarks = []
        for code, own in by_site.items():
            site, count = own[0].call.site, len({id(each.call) for each in own})
            share = sum(each.flops for each in own) / max(total, 1)
            milliseconds = 1000 * sum(each.seconds for each in own)
            rest = ", but for the modules that it calls" * own[0].call.has_compiled_modules
            remarks.append(
                f"{code.co_qualname} runs as Python{rest}, because {site.reason} (at {site.place})."
                f"{quote(site.place)}\n    Its {count} call{'s' * (count > 1)} did {share:.0%} of "
                f"the forward pass's arithmetic, in {milliseconds:,.1f} ms at capture."
            )
        return remarks


@dataclass
class Summary:
    # The key is the token by which a segment's miss names it.
    calls: dict[str, Call]
    # These sentences appear in the plan.
    remarks: list[str]
    # The paths of the batch's tensors that the calls get.
    feeds: set[str]
