"""Finds the stored values of each of a model's tensors."""

from torch import Tensor, nn

from tugline._base.errors import ConfigError
from tugline._storage.weights.files import Stored
from tugline._storage.weights.keys import fitting_keys
from tugline._storage.weights.merging import trainable_copies
from tugline._storage.weights.published_keys import (
    Converted,
    converted_tensors,
    with_published_keys,
)

Source = Stored | Converted
# By id, with the tensor held so that no id is used twice.
Sources = dict[int, tuple[Tensor, Source]]


def sources_in(
    stored: dict[str, Stored],
    model: nn.Module,
    tensors: dict[str, Tensor],
    wanted: set[int],
    known: dict[int, Stored],
) -> Sources:
    """`known` has the pairs that transformers makes, by id. The rest are paired by their keys."""
    converted = converted_tensors(model, stored)
    sources: Sources = {}
    for key, tensor in tensors.items():
        if id(tensor) in wanted and id(tensor) in known:
            _check_fits(key, tensor, known[id(tensor)])
            sources[id(tensor)] = tensor, known[id(tensor)]
    try:
        # Real tensors take part, or their stored values would go to the next best key.
        naming, fits = _best_fit([tensors, with_published_keys(model, tensors)], stored)
    except ConfigError:
        if not known:
            raise
        naming, fits = tensors, {}
    taken = {source.key for source in known.values()}
    fits = {key: keys for key, keys in fits.items() if taken.isdisjoint(keys)}
    sources |= _match(naming, fits, stored, converted, wanted - sources.keys())
    for copy, original in trainable_copies(model):
        if id(copy) in wanted and id(original) in sources:
            sources.setdefault(id(copy), (copy, sources[id(original)][1]))
    return sources


def _best_fit(
    namings: list[dict[str, Tensor]], stored: dict[str, Stored]
) -> tuple[dict[str, Tensor], dict[str, list[str]]]:
    """The naming that fits the most tensors. One that is not the files' may seem ambiguous."""
    fits, errors = [], []
    for naming in namings:
        try:
            fits.append((naming, fitting_keys(naming, stored)))
        except ConfigError as error:
            errors.append(error)
    if errors and not any(found for _, found in fits):
        raise errors[0]
    return max(fits, key=lambda each: len(each[1]))


def _match(
    tensors: dict[str, Tensor],
    fits: dict[str, list[str]],
    stored: dict[str, Stored],
    converted: dict[int, Converted],
    wanted: set[int],
) -> Sources:
    sources: Sources = {}
    for key, tensor in tensors.items():
        if id(tensor) not in wanted or id(tensor) in sources:
            continue
        made = converted.get(id(tensor))
        if made is not None and (made.sizes == tensor.shape or key not in fits):
            _check_fits(key, tensor, made)
            sources[id(tensor)] = tensor, made
            continue
        if key not in fits:
            continue
        source, *others = (stored[each] for each in fits[key])
        if others:
            raise ConfigError(
                f"the weights are ambiguous: {source} and {others[0]} both fit {key}; save them "
                "under the model's own keys"
            )
        for rival, keys in fits.items():
            if fits[key][0] in keys and tensors[rival] is not tensor:
                raise ConfigError(
                    f"the weights are ambiguous: {source} fits both {key} and {rival}; save them "
                    "under the model's own keys"
                )
        _check_fits(key, tensor, source)
        sources[id(tensor)] = tensor, source
    return sources


def _check_fits(key: str, tensor: Tensor, source: Source) -> None:
    if source.sizes != tensor.shape:
        raise ConfigError(
            f"{key} has the shape {list(tensor.shape)}, and {source} has {list(source.sizes)}; "
            "build the model as it was saved or, to train a new layer, make that one on the CPU"
        )
    kinds = [(dtype.is_floating_point, dtype.is_complex) for dtype in (tensor.dtype, source.dtype)]
    # Masks are saved in any dtype, but integers in place of a weight are quantised.
    if kinds[0] != kinds[1] and (isinstance(tensor, nn.Parameter) or source.dtype.is_complex):
        raise ConfigError(
            f"{key} is {tensor.dtype}, and {source} is {source.dtype}, which a cast would not "
            "restore; use weights that are not quantised"
        )
