"""Keeps accelerate from taking a launcher's ranks for copies of the script."""

import os

from tugline._cluster.ranks import launched_size

# accelerate starts a process group if it finds one of these.
_VARIABLES = ("LOCAL_RANK", "WORLD_SIZE", "PMI_SIZE", "OMPI_COMM_WORLD_SIZE", "MV2_COMM_WORLD_SIZE")


def hide_launcher() -> None:
    """Under `tugline run`, the others are stages, for which `TrainingArguments` must not wait."""
    if launched_size() is not None:
        for name in _VARIABLES:
            os.environ.pop(name, None)
