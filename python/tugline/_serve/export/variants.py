"""Finds the programs that together serve a model's sizes, and checks them against PyTorch.

torch assumes without a guard that a dynamic dimension is at least 2. So one general program is
traced and tested at other sizes. Another is added where it is wrong, or rejects valid sizes.
"""

import itertools
from dataclasses import dataclass, field

import torch

from tugline._base.errors import CaptureError, Error
from tugline._capture.blocks import Message
from tugline._serve.export import rope
from tugline._serve.export.check import agree, run_trace
from tugline._serve.export.language_model import is_recurrent
from tugline._serve.export.model import Forward, Tensors
from tugline._serve.export.sizes import InputSizes, Point
from tugline._serve.export.symbols import SIZES_REFUSED
from tugline._serve.export.trace import VALUES_REFUSED, Trace, spec, trace

_MAX_VARIANTS = 12
# With up to this many dynamic dimensions, every subset of them is tested at size 1.
_MAX_MIXED = 4
# A program for greater sizes, or for inputs with more elements, is traced but not run, which would
# take long.
_MAX_TRIED_SIZE = 1025
_MAX_TRIED_ELEMENTS = 1 << 20
# The inputs of such a trace have at most this many elements.
_MAX_TRACED_ELEMENTS = 1 << 24
# A model that loops over its images gets a program for each number of them up to this.
_MAX_ITEMS = 4
_LOOKUPS = ("aten::embedding", "aten::index.Tensor")


@dataclass(eq=False)
class _Variant:
    trace: Trace
    # The inclusive range of each dynamic dimension.
    ranges: dict[str, tuple[int, int | None]]
    checked: list[Point] = field(default_factory=list)
    # The model itself takes no longer sequence.
    is_at_limit: bool = False

    def admits(self, point: Point) -> bool:
        return all(
            least <= point[name] <= (most or point[name])
            for name, (least, most) in self.ranges.items()
        )

    def absorb(self, other: "_Variant") -> bool:
        """Merges an adjacent range of one dimension, if the ops are the same there. torch also
        bounds a size where it only chooses among the kernels of one op.
        """
        differing = [name for name in self.ranges if self.ranges[name] != other.ranges[name]]
        if len(differing) != 1 or _without_hints(self.trace) != _without_hints(other.trace):
            return False
        low, high = sorted((v.ranges[differing[0]] for v in (self, other)), key=lambda r: r[0])
        if low[1] != high[0] - 1:
            return False
        self.ranges[differing[0]] = low[0], high[1]
        return True


def _without_hints(traced: Trace) -> object:
    """Returns the program without the example's values for its dynamic dimensions."""
    variables = traced.program["variables"]
    fixed = [v if v["strides"] else v | {"sizes": len(v["sizes"])} for v in variables]
    return traced.program | {"variables": fixed}, traced.outputs


def variants_of(forward: Forward, is_batched: bool = True) -> tuple[Message, list[Trace]]:
    """Returns an `ExportedModel` without decoder and files, and the traces of its variants."""
    limit = rope.dynamic_limit(forward.model)
    with rope.within_dynamic_limit(forward):
        expected = forward.run(forward.example)
        sizes = InputSizes(forward, is_batched)
        if sizes.items:
            # An output of its own for each further image would not be there in every call.
            one = sizes.linked(sizes.other | {"batch": 1, sizes.items: 1})
            forward.kept_outputs = set(forward.run(sizes.inputs(one)))
            expected = {k: v for k, v in expected.items() if k in forward.kept_outputs}
        search = _Search(forward, sizes, expected, limit)
        general = search.find_general()
    variants = search.variants

    names = sizes.names(search.dynamic)
    inputs = []
    for key, tensor in forward.example.items():
        dims = [(names.get((key, dim)), size) for dim, size in enumerate(tensor.shape)]
        inputs.append(spec(key, tensor, [{"free": f} if f else {"fixed": n} for f, n in dims]))
        inputs[-1]["offsets"] = sizes.kind_of_offsets(key)
    if is_batched and "batch" not in sizes.dims and any(t.dim() for t in forward.example.values()):
        forward.warnings.append(
            "the batch size stays as in the example: the model failed on others"
        )
    for variant in variants:
        constraints = variant.trace.constraints
        forward.warnings += [
            f"the model reads a value of its inputs in Python at {place}, so requests on which it "
            "would take another path are refused. Write torch.where or torch.cond there"
            for place in variant.trace.reads
        ]
        texts = map(constraints.text, constraints.conditions)
        conditions = " and ".join(t for t in texts if not any(name in t for name in sizes.follows))
        if variant is general and conditions:
            forward.warnings.append(f"the export serves only sizes with {conditions}")
    exported = {
        "inputs": inputs,
        "outputs": _outputs(general, variants),
        "variants": [{"program": v.trace.program, "ranges": _ranges(v)} for v in variants],
    }
    return exported, [variant.trace for variant in variants]


class _Search:
    def __init__(self, forward: Forward, sizes: InputSizes, expected: Tensors, limit: int) -> None:
        self._forward = forward
        # The longest sequence that may be served, or 0.
        self._limit = limit
        self._sizes = sizes
        self._example_outputs = expected
        self.dynamic = list(sizes.dims)
        self.variants: list[_Variant] = []

    def find_general(self) -> _Variant:
        """Makes as many dimensions dynamic as it can."""
        try:
            return self._cover()
        except CaptureError as error:
            if not self.dynamic:
                raise
            reason = error
        names, self.dynamic = self.dynamic, []
        # An error with static sizes has another cause, and goes to the user.
        general = self._cover()
        for name in names if len(names) > 1 else ():
            before = self.dynamic, self.variants
            try:
                self.dynamic = [*self.dynamic, name]
                general = self._cover()
            except CaptureError as error:
                reason, (self.dynamic, self.variants) = error, before
        for name in names:
            if name not in self.dynamic and name in self._sizes.given:
                self._warn_static(name, str(reason))
        return general

    def _warn_static(self, name: str, reason: str) -> None:
        key, dim = self._sizes.dims[name][0]
        self._forward.warnings.append(
            f"dimension {dim} of {key} stays {self._sizes.given[name]}, as in the example: {reason}"
        )

    def _cover(self) -> _Variant:
        general = self._capture_general()
        self.variants = [general]
        points = self._points()
        unserved: list[Point] = []
        while todo := [p for p in points if p not in unserved and not self._is_checked(p)]:
            if not self._serve(todo[0], general):
                unserved.append(todo[0])
            more = (self._sizes.linked(p) for v in self.variants for p in self._beyond(v))
            points += [point for point in more if point not in points]
        if (given := self._at(self._sizes.given)) in unserved:
            raise CaptureError(f"no program was found for the example's sizes, {given}")
        return general

    def _serve(self, point: Point, general: _Variant) -> bool:
        """Tests a point, and adds or narrows a variant if needed. Returns whether one serves it."""
        if self._is_too_large_to_run(point):
            return self._serve_untested(point, general)
        serving, expected = self._variant_for(point), self._expected(point)
        ones = [name for name in self.dynamic if point[name] == 1]
        if expected is not None:
            mismatch = (
                self._mismatch(serving, point, expected) if serving else "no program takes them"
            )
            if not mismatch:
                return True
            if serving and not ones:
                if mismatch in (SIZES_REFUSED, VALUES_REFUSED):
                    return False
                raise CaptureError(f"its program is wrong for the sizes {point}: {mismatch}")
            if not self._add(point, expected, general):
                self._forward.warnings.append(
                    f"the export does not serve the sizes {point}: {mismatch}"
                )
        if serving and ones:
            # Narrow it even if a new variant serves this point, whose other ranges may be smaller.
            dynamic_ones = [name for name in ones if serving.ranges[name][1] != 1]
            serving.ranges |= {name: (2, serving.ranges[name][1]) for name in dynamic_ones}
            if not dynamic_ones and expected is not None and self._variant_for(point) is serving:
                self.variants.remove(serving)
        return self._variant_for(point) not in (None, serving)

    def _is_too_large_to_run(self, point: Point) -> bool:
        sizes = self._sizes
        known = {n: max(p[n] for p in (sizes.given, sizes.base, sizes.other)) for n in point}
        if sizes.elements(point) > max(_MAX_TRIED_ELEMENTS, sizes.elements(known)):
            return True
        return any(size > max(_MAX_TRIED_SIZE, known[name]) for name, size in point.items())

    def _serve_untested(self, point: Point, general: _Variant) -> bool:
        """A trace is right within its guards, except at a size of 1 that no test has had."""
        if serving := self._variant_for(point):
            ones = [n for n in self.dynamic if point[n] == 1 and serving.ranges[n][1] != 1]
            if not ones or any(all(each[n] == 1 for n in ones) for each in serving.checked):
                serving.checked.append(point)
                return True
            serving.ranges |= {name: (2, serving.ranges[name][1]) for name in ones}
        is_small = self._sizes.elements(point) <= _MAX_TRACED_ELEMENTS
        return is_small and self._add(point, None, general)

    def _capture_general(self) -> _Variant:
        general = self._capture(self._at(self._sizes.base), may_merge=True)
        constraints = general.trace.constraints
        static = constraints.specialised - {self._sizes.items}
        reason = "it is taken as a plain number, as len() takes it"
        conditions = " ".join(map(constraints.text, constraints.conditions))
        if not static and "sequence" in conditions and is_recurrent(self._forward):
            # Its decoder serves the other lengths, which no range could tell from these.
            static, reason = {"sequence"}, "the model's scan depends on the number of its chunks"
        if static:
            for name in sorted(static):
                self._warn_static(name, reason)
            self.dynamic = [name for name in self.dynamic if name not in static]
            return self._capture_general()
        for name, first in constraints.same_as.items():
            self._sizes.merge(name, first)
            self.dynamic.remove(name)
            del general.ranges[name]
        self._bound_by_positions(general)
        return general

    def _bound_by_positions(self, variant: _Variant) -> None:
        """Bounds the sequence, for a clearer error than a lookup past the position embeddings."""
        most = max_positions(self._forward, variant.trace.program)
        least, bound = variant.ranges.get("sequence", (1, 1))
        limit = self._limit
        if limit and "sequence" in variant.ranges and least <= limit <= (bound or limit):
            variant.ranges["sequence"] = least, limit
            variant.is_at_limit = True
        elif most and bound is None:
            inputs = self._sizes.inputs(self._at(self._sizes.other) | {"sequence": most + 1})
            if "position_ids" in inputs:
                given = inputs["position_ids"]
                inputs["position_ids"] = torch.arange(given.shape[-1]).to(given).expand_as(given)
            if self._forward.attempt(inputs) is None:
                variant.ranges["sequence"] = least, most
                variant.is_at_limit = True

    def _capture(self, point: Point, may_merge: bool = False) -> _Variant:
        names = self._sizes.names(name for name in point if point[name] > 1)
        inputs = self._sizes.inputs(point)
        traced = trace(self._forward, self._forward, inputs, names, may_merge)
        ranges: dict[str, tuple[int, int | None]] = {name: (n, n) for name, n in point.items()}
        for name, (least, most) in traced.constraints.bounds.items():
            if name not in traced.constraints.specialised:
                ranges[name] = 1 if least <= 2 else least, most
        return _Variant(traced, ranges)

    def _add(self, point: Point, expected: Tensors | None, general: _Variant) -> bool:
        if len(self.variants) >= _MAX_VARIANTS:
            return False
        try:
            variant = self._capture(point)
        except CaptureError:
            return False
        self._bound_by_positions(variant)
        kinds = [[(o["name"], o["dtype"]) for o in v.trace.outputs] for v in (variant, general)]
        fits = kinds[0] == kinds[1] and variant.admits(point)
        if not fits or (expected is not None and self._mismatch(variant, point, expected)):
            return False
        if not self._variant_for(point) and any(each.absorb(variant) for each in self.variants):
            return True
        # A variant for sizes of 1 goes first, so that it takes precedence for them.
        self.variants.insert(0 if self._variant_for(point) else len(self.variants), variant)
        return True

    def _at(self, point: Point) -> Point:
        return {name: point[name] for name in self.dynamic}

    def _points(self) -> list[Point]:
        sizes = self._sizes
        other = self._at(sizes.other)
        points = [other, self._at(sizes.base), dict.fromkeys(other, 2), *self._with_ones(other)]
        return [sizes.linked(point) for point in (*points, self._at(sizes.given))]

    def _with_ones(self, point: Point) -> list[Point]:
        count = len(point)
        counts = range(1, count + 1) if count <= _MAX_MIXED else (1, count)
        mixes = (mix for n in counts for mix in itertools.combinations(point, n))
        return [point | dict.fromkeys(mix, 1) for mix in mixes]

    def _beyond(self, variant: _Variant) -> list[Point]:
        """Returns the points just outside the variant's ranges, and inside with sizes of 1."""
        small = self._at(self._sizes.other)
        for name, (least, most) in variant.ranges.items():
            small[name] = min(max(small[name], least), most or small[name] + least)
        points = [point for point in self._with_ones(small) if variant.admits(point)]
        for name, (least, most) in variant.ranges.items():
            is_last = most in (None, 1) or (name == "sequence" and variant.is_at_limit)
            outside = [least - 1] + ([] if is_last else [(most or 0) + 1])
            if name == self._sizes.items:
                outside = [size for size in outside if size <= _MAX_ITEMS]
            points += [small | {name: size} for size in outside if size > 1]
        return points

    def _variant_for(self, point: Point) -> _Variant | None:
        return next((variant for variant in self.variants if variant.admits(point)), None)

    def _is_checked(self, point: Point) -> bool:
        serving = self._variant_for(point)
        return serving is not None and point in serving.checked

    def _expected(self, point: Point) -> Tensors | None:
        if point == self._at(self._sizes.given):
            return self._example_outputs
        return self._sizes.outputs(point)

    def _mismatch(self, variant: _Variant, point: Point, expected: Tensors) -> str:
        has_branches = any("blocks" in op for op in variant.trace.program["ops"])
        if has_branches and any(point[name] == 1 for name in variant.trace.constraints.bounds):
            return "a branch that was not taken may be wrong there"
        feeds = list(self._sizes.inputs(point).values())
        try:
            actual = run_trace(variant.trace, self._forward.weights, feeds)
        except Error as error:
            return next((r for r in (SIZES_REFUSED, VALUES_REFUSED) if r in str(error)), str(error))
        if list(expected) != [output["name"] for output in variant.trace.outputs]:
            return "the model has other outputs there"
        for (name, wanted), got in zip(expected.items(), actual, strict=True):
            if not agree(variant.trace, got, wanted):
                return f"{name} differs from PyTorch's"
        variant.checked.append(point)
        return ""


def max_positions(forward: Forward, program: Message) -> int:
    """Returns the config's maximum length if a table has that many rows, and else 0."""
    config = getattr(forward.model, "config", None)
    # A model of several parts has a config for each.
    config = getattr(config, "decoder", None) or getattr(config, "text_config", None) or config
    most = getattr(config, "max_target_positions", None)
    most = most or getattr(config, "max_position_embeddings", None)
    variables = program["variables"]
    lookups = (op for op in program["ops"] if op["type"] in _LOOKUPS)
    tables = (variables[index] for index in {op["arguments"][0]["variable"] for op in lookups})
    rows = [table["sizes"][0] for table in tables if table.get("kind") == "STATE"]
    # The vocabulary may have that size by chance.
    if (vocabulary := getattr(config, "vocab_size", None)) in rows:
        rows.remove(vocabulary)
    # Some models keep two rows for padding.
    return most if isinstance(most, int) and any(most <= n <= most + 2 for n in rows) else 0


def _ranges(variant: _Variant) -> list[Message]:
    return [
        {"free": name, "least": least} | ({} if most is None else {"most": most})
        for name, (least, most) in variant.ranges.items()
        if (least, most) != (1, None)
    ]


def _outputs(general: _Variant, variants: list[_Variant]) -> list[Message]:
    """Returns the general variant's outputs, without the sizes that another one contradicts."""

    def holds(size: Message, dim: int, index: int, variant: _Variant) -> bool:
        sizes = variant.trace.outputs[index]["sizes"]
        least, most = variant.ranges.get(size.get("free", ""), (0, None))
        fitting = [size, {"fixed": least}] if least == most else [size]
        return len(sizes) == len(general.trace.outputs[index]["sizes"]) and sizes[dim] in fitting

    return [
        output
        | {
            "sizes": [
                size if all(holds(size, dim, index, variant) for variant in variants) else {}
                for dim, size in enumerate(output["sizes"])
            ]
        }
        for index, output in enumerate(general.trace.outputs)
    ]
