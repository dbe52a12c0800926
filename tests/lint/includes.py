"""Checks that each C++ file includes only its own layer and those before it."""

import re
import sys
from pathlib import Path

# A file is in the layer with the longest prefix of its path. docs/architecture.md describes them.
LAYERS = [
    "messages/",
    "runtime/base/",
    "runtime/tensor/",
    "runtime/device/",
    "runtime/transport/",
    "runtime/rpc/",
    "runtime/ir/",
    "runtime/collective/",
    "runtime/kernels/cpu/",
    "runtime/kernels/",
    "runtime/schedule/",
    "runtime/exec/",
    "runtime/compiler/cost/",
    "runtime/compiler/passes/",
    "runtime/compiler/sharding/",
    "runtime/compiler/partition/",
    "runtime/compiler/planner/",
    "runtime/program/",
    "runtime/data/",
    "runtime/sparse/",
    "runtime/serving/",
    "runtime/rank/",
    "runtime/train/",
    "runtime/graphs/",
    "runtime/ctr/",
    "cuda/",
    "actors/protocol.h",
    "actors/system/",
    "actors/",
    "actors/job/",
    # Users include these two headers, so they keep their short paths.
    ("actors/api/", "actors/dist_model.h", "actors/fleet_executor.h"),
    "python/bindings/",
]
_DEPTHS = {
    prefix: depth
    for depth, layer in enumerate(LAYERS)
    for prefix in ((layer,) if isinstance(layer, str) else layer)
}
_INCLUDE = re.compile(r'^#include ["<](.+/.+)[">]')


def depth_of(path):
    prefixes = [prefix for prefix in _DEPTHS if path.startswith(prefix)]
    return _DEPTHS[max(prefixes, key=len)] if prefixes else None


def faults_in(root):
    for top in ("runtime", "actors", "cuda", "python/bindings"):
        for file in sorted((root / top).rglob("*")):
            if file.suffix not in (".h", ".cpp", ".cu"):
                continue
            path = file.relative_to(root).as_posix()
            if (own := depth_of(path)) is None:
                yield f"{path} is in no layer"
                continue
            for number, line in enumerate(file.read_text().splitlines(), 1):
                if not (include := _INCLUDE.match(line)):
                    continue
                if (depth_of(include[1]) or 0) > own or include[1].startswith(("tests/", "../")):
                    yield f"{path}:{number} includes {include[1]}, of a later layer"
                if top == "runtime" and include[1].startswith("caf/"):
                    yield f"{path}:{number} includes CAF, which only actors/ may"


if __name__ == "__main__":
    sys.exit("\n".join(faults_in(Path(__file__).parents[2])) or None)
