"""Checks the backward code that the user wrote, such as a hook, for what needs the whole batch.

Autograd's own formulas are linear, and keep rows apart wherever their forward ops do.
"""

from collections import defaultdict
from collections.abc import Sequence

from tugline._base.native import core
from tugline._capture import blocks
from tugline._capture.batching.callback_probe import mixes_rows
from tugline._capture.blocks import Message
from tugline._capture.examples import Examples
from tugline._capture.step import Capture


def op_that_needs_the_whole_batch(
    whole: Capture, micro: Capture, examples: Examples
) -> Message | None:
    """A gradient of the same size in both captures is a sum over rows, and so a partial one."""
    variables = whole.program["variables"]
    others: dict[tuple[str, str], list[Message]] = defaultdict(list)
    for op in micro.own_gradient_ops:
        others[op["type"], op["source"]].append(op)
    own = set(map(id, whole.own_gradient_ops))
    # The gradient of a scalar is the same in each micro-batch, until it reaches the rows.
    of_scalars: set[int] = set()
    gradients: set[int] = set()
    for op in _backward_ops(whole.program["ops"]):
        inputs, made = blocks.read_by([op]), blocks.defined_by([op]) | set(op["writes"])
        alike = others[op["type"], op["source"]]
        if id(op) in own and any(variables[each].get("kind") == "GRADIENT" for each in inputs):
            return op
        if id(op) in own and alike and (call := examples.gradient_calls.get(id(op))):
            other = alike.pop(0)
            given, results = other["arguments"][-1:], other["results"]
            if mixes_rows(call, examples, _sizes(micro, given), _sizes(micro, results)):
                return op
        elif id(op) in own and alike and _mixes(op, whole, alike.pop(0), micro, gradients):
            return op
        is_start = not of_scalars and op["type"] == "aten::ones_like"
        if inputs & gradients:
            gradients |= made
        elif is_start or inputs & of_scalars:
            (gradients if any(variables[each]["sizes"] for each in made) else of_scalars).update(
                made
            )
    return None


def _sizes(captured: Capture, values: list[Message]) -> list[Sequence[int]]:
    return [captured.program["variables"][each]["sizes"] for each in blocks.variables_in(values)]


def _backward_ops(ops: list[Message]) -> list[Message]:
    inner = ([*_backward_ops(blocks.inner_ops(op)), op] for op in ops if op["role"] == "BACKWARD")
    return [op for ops in inner for op in ops]


def _mixes(
    op: Message, whole: Capture, other: Message, micro: Capture, gradients: set[int]
) -> bool:
    def same_sized(key: str) -> dict[int, bool]:
        pairs = zip(*(blocks.variables_in(each[key]) for each in (op, other)), strict=False)
        ours, theirs = whole.program["variables"], micro.program["variables"]
        return {a: list(ours[a]["sizes"]) == list(theirs[b]["sizes"]) for a, b in pairs}

    inputs = same_sized("arguments")
    sums = [variable for variable, is_same in inputs.items() if is_same and variable in gradients]
    name = core.base_name(op["type"])
    if not sums or core.has_trait(op["type"], core.Trait.DISCARDS_VALUES):
        return False
    reaches_rows = not all(inputs.values()) or not all(same_sized("results").values())
    read = [each for each in blocks.variables_in(op["arguments"]) if each in gradients]
    divides_by_it = name == "div" and op["arguments"][0].get("variable") not in gradients
    adds_more = name in ("add", "sub") and len(read) < 2
    is_linear = (core.has_trait(op["type"], core.Trait.LINEAR) and not adds_more) or (
        core.has_trait(op["type"], core.Trait.BILINEAR) and len(read) == 1 and not divides_by_it
    )
    return reaches_rows or not is_linear
