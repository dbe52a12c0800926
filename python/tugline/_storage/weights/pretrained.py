"""What `from_pretrained` does besides reading: it initialises the rest, and widens some dtypes."""

import copy
import json
import re
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from tugline._storage.weights.files import CONFIG_FILE
from tugline._storage.weights.lazy_copy import LazyCopy, agreed
from tugline._storage.weights.module_copies import Swap, named_tensors


def new_tensors(model: Any, unfilled: set[int], folder: Path) -> tuple[set[int], set[int]]:
    """Returns the ids of the unfilled tensors that are new, and of those that deserve a warning.

    If the files lack a tensor that they should hold, they are wrong, and nothing counts as new.
    """
    own = model.state_dict(keep_vars=True)
    missing = {key: tensor for key, tensor in own.items() if id(tensor) in unfilled}
    patterns = [*(model._keys_to_ignore_on_load_missing or ()), r"\.num_batches_tracked$"]
    never_saved = {id(t) for k, t in missing.items() if any(re.search(p, k) for p in patterns)}
    missing = {key: tensor for key, tensor in missing.items() if id(tensor) not in never_saved}
    if not missing:
        return never_saved, set()
    base = {id(t): key for key, t in model.base_model.state_dict(keep_vars=True).items()}
    # A model's own tensor, such as a mask token, may be newer than the files. A layer is not.
    is_optional = {id(t): "." not in base.get(id(t), key) for key, t in missing.items()}
    writer = _writer_of(folder, model)
    written = set() if writer is None else set(writer.state_dict(keep_vars=True))
    written_base = set() if writer is None else set(writer.base_model.state_dict(keep_vars=True))
    for key, tensor in missing.items():
        if id(tensor) in base:
            is_expected = writer is None or base[id(tensor)] in written_base
        else:
            is_expected = key in written
        if is_expected and not is_optional[id(tensor)]:
            return set(), set()
    # A writer that names everything otherwise would make most of the model seem new.
    if 4 * len(base.keys() & is_optional.keys()) > len(base):
        return set(), set()
    return never_saved | is_optional.keys(), set(is_optional)


def initialised(model: Any, wanted: set[int], value_of: Swap) -> dict[int, Tensor]:
    """By id, what the model's `_init_weights` gives those tensors, if it writes all of each."""
    named = {key: tensor for key, tensor in named_tensors(model).items() if id(tensor) in wanted}
    if not named:
        return {}
    parts = [key.split(".") for key in named]
    owners = {".".join(each[:length]) for each in parts for length in range(len(each))}

    def run(start: int) -> dict[int, Tensor]:
        def start_of(tensor: Tensor) -> Tensor:
            is_wanted = id(tensor) in wanted
            return torch.full_like(tensor, start, device="cpu") if is_wanted else value_of(tensor)

        lazy = LazyCopy(model, start_of)
        for name, module in lazy.model.named_modules():
            module._is_hf_initialized = name not in owners
        copies = named_tensors(lazy.model)
        for key, tensor in copies.items():
            tensor._is_hf_initialized = key not in named  # type: ignore[attr-defined]
        with lazy.running():
            lazy.model.initialize_weights()
            copies = named_tensors(lazy.model)
            return {id(tensor): lazy.kept(copies[key]) for key, tensor in named.items()}

    with torch.random.fork_rng(devices=[]):
        first = run(0)
    return agreed(first, run(1))


def widened_dtypes(model: Any) -> list[tuple[Tensor, torch.dtype]]:
    """The tensors that transformers keeps in float32 when it loads a model in half precision.

    A model that was cast after it was built no longer has its config's dtype, and keeps the cast.
    """
    dtype = model.config.dtype
    return [
        (tensor, wider)
        for pattern, wider in model._get_dtype_plan(dtype).items()
        for key, tensor in model.state_dict(keep_vars=True).items()
        if re.search(pattern.replace("*", ".*"), key) and tensor.dtype == dtype
    ]


def _writer_of(folder: Path, model: Any) -> Any:
    """A model of the class that wrote the folder, on the meta device, if that is known."""
    # Whatever keeps it from being built, such as code from the Hub, leaves it unknown.
    with suppress(Exception):
        [name] = json.loads((folder / CONFIG_FILE).read_text())["architectures"]
        if name == type(model).__name__:
            return model
        kind = getattr(sys.modules["transformers"], name)
        with torch.device("meta"), torch.random.fork_rng(devices=[]):
            return kind(copy.deepcopy(model.config))
    return None
