"""Finds the modules that only route rows, as a mixture of experts does.

Such a module sorts or selects the rows of the whole batch, works on each, and puts it back. Op by
op that mixes rows, so it is probed as one op.
"""

import itertools
from dataclasses import dataclass

from tugline._base.native import core
from tugline._capture import blocks
from tugline._capture.batching.alignment import Alignment
from tugline._capture.batching.forward_pass import ForwardPass
from tugline._capture.blocks import Message

ROUTING_OP = "tugline::route"


@dataclass
class Routing:
    # The indices of its ops, and the micro-batch's ops.
    indices: list[int]
    others: list[Message]
    # This op replaces them all. Its results are the variables that later ops read.
    op: Message


def routings_like(
    first: Message, whole: ForwardPass, micro: ForwardPass, alignment: Alignment, fetches: list[int]
) -> dict[int, Routing]:
    """Returns a routing for each module that runs the line of `first`, by its last op's index."""
    if not core.has_trait(first["type"], core.Trait.ROUTES_ROWS) or not first["module"]:
        return {}
    found = {}
    for module in {each.op["module"] for each in whole.ops if each.op["source"] == first["source"]}:
        for ours, theirs in zip(_calls(whole, module), _calls(micro, module), strict=False):
            ops = [whole.ops[index].op for index in ours]
            made = blocks.defined_by(ops)
            later = blocks.read_by(each.op for each in whole.ops[ours[-1] + 1 :]) | set(fetches)
            is_plain = all(
                # A check, or a write that others see, would need the whole batch's values.
                (op["results"] or op["writes"])
                and all(whole.storage(v) in made for v in op["writes"])
                for op in ops
            )
            if is_plain and alignment.differing.isdisjoint(ours):
                op = {key: ops[-1][key] for key in ("module", "source")} | {
                    "type": ROUTING_OP,
                    "arguments": [
                        blocks.list_of(sorted(blocks.read_by(ops) - made - whole.dynamic_sizes))
                    ],
                    "results": [blocks.list_of(sorted(made & later))],
                    "writes": [],
                }
                found[ours[-1]] = Routing(ours, [micro.ops[index].op for index in theirs], op)
    return found


def _calls(forward: ForwardPass, module: str) -> list[list[int]]:
    def is_inside(index: int) -> bool:
        return f"{forward.ops[index].op['module']}.".startswith(f"{module}.")

    def is_not_a_size(index: int) -> bool:
        return blocks.defined_by([forward.ops[index].op]).isdisjoint(forward.dynamic_sizes)

    runs = itertools.groupby(range(len(forward.ops)), is_inside)
    return [[*filter(is_not_a_size, indices)] for inside, indices in runs if inside]
