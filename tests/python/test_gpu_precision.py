"""`precision="bfloat16"` on GPUs."""

import pytest

from mixed_precision import (
    BFLOAT16,
    FLOAT32,
    OPTIMIZERS,
    Script,
    assert_trains_like_the_script,
    in_dtype,
    twice,
)
from models import Wired, regression

pytestmark = pytest.mark.timeout(120, method="thread")


@pytest.mark.first(1)
@pytest.mark.covering
@pytest.mark.parametrize("dtype", [FLOAT32, BFLOAT16], ids=str)
@pytest.mark.parametrize("optimizer", ["sgd", "adamw", "python"])
@pytest.mark.parametrize(
    "layout",
    [
        {"stages": 2},
        {"stages": 1, "replicas": 2},
        {"stages": 1, "replicas": 2, "shard_weights": True},
    ],
    ids=["stages", "replicas", "sharded"],
)
def test_mixed_precision_trains_like_the_script(gpu, dtype, optimizer, layout):
    case, make = in_dtype(regression(lambda: Wired(twice)), dtype), OPTIMIZERS[optimizer]
    device = "cpu" if gpu.simulated else "cuda"
    script = Script(case, make, 1, autocast=device, device=device)
    # Adaptive optimisers turn the rounding of a gradient near 0 into a whole step.
    tolerance = 0.05 if optimizer == "sgd" else 0.2
    assert_trains_like_the_script(case, make, tolerance, script, device="cuda", **layout)
