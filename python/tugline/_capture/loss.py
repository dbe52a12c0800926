"""Records what follows a forward pass: the weighting of its loss, and the backward pass."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from numbers import Real

import torch
from torch import Tensor

from tugline._base.errors import ConfigError, UnsupportedError
from tugline._base.torch_private import disable_dispatch_modes
from tugline._capture import blocks
from tugline._capture.recorder import Recorder


def scalars_of(returned: object) -> dict[str, Tensor]:
    """What `loss_fn` returned, by name. The first is the one to back-propagate."""
    if not isinstance(returned, Mapping):
        return {"loss": _checked_loss("loss_fn must return the loss", returned)}
    key = "loss_sum" if "loss_sum" in returned else "loss"
    if returned.get(key) is None:
        raise UnsupportedError(
            'the dict that loss_fn returns needs "loss", or "loss_sum" and "count"; it has '
            f"{', '.join(map(repr, returned)) or 'no keys'}"
        )
    scalars = {key: _checked_loss(f"loss_fn must return {key!r}", returned[key])}
    for name, value in returned.items():
        if isinstance(value, Real):
            value = torch.scalar_tensor(float(value), dtype=torch.float64)
        elif isinstance(value, torch.SymInt):
            value = torch.scalar_tensor(value, dtype=torch.float64)
        if name != key and isinstance(value, Tensor) and _is_scalar(name, value):
            scalars[str(name)] = value.detach().reshape(())
    if key == "loss_sum" and "count" not in scalars:
        raise UnsupportedError('with "loss_sum", loss_fn must also return "count": one real number')
    return scalars


def _is_scalar(name: object, value: Tensor) -> bool:
    # The logits of a piece of one row may have one element too.
    return not value.is_complex() and (value.numel() == 1 if name == "count" else value.dim() == 0)


def _checked_loss(demand: str, loss: object) -> Tensor:
    if not isinstance(loss, Tensor):
        hint = '. Put the rest in a dict, beside "loss"' if isinstance(loss, tuple) else ""
        raise UnsupportedError(f"{demand} as a tensor, not a {type(loss).__name__}{hint}")
    if loss.numel() != 1 or not loss.is_floating_point():
        raise UnsupportedError(
            f"loss_fn must return one real number, not a {loss.dtype} tensor of shape "
            f"{tuple(loss.shape)}. Reduce it, with .mean() for example"
        )
    return loss


def apply_weight(recorder: Recorder, scalars: dict[str, Tensor]) -> int:
    """Multiplies a "loss" by the piece's share of the batch, and returns the feed for that."""
    loss = scalars.get("loss") if "loss_sum" not in scalars else None
    # A Python float meets a float16 loss at float32, and so must the weight that stands for it.
    precise = torch.float64 if loss is not None and loss.dtype == torch.float64 else torch.float32
    with disable_dispatch_modes():
        one = torch.ones((), dtype=precise, device="cpu")
    index, weight = recorder.table.new_feed("loss weight", one)
    if loss is not None:
        scalars["loss"] = (loss * weight).to(loss.dtype)
    return index


def backward(
    recorder: Recorder,
    run: Callable[[], object] | None,
    reachable: list[Tensor],
    trained: list[Tensor] | None,
    clipped: list[Tensor],
) -> None:
    """Records `run`, which is None if the loss has no gradient."""
    if trained is not None and run is None:
        raise UnsupportedError("the loss depends on no parameter that requires grad")
    if run is not None:
        tensors = [*recorder.state.values(), *reachable, *(trained or [])]
        with _fake_gradients(recorder, [t for t in tensors if t.requires_grad and t.is_leaf]):
            recorder.in_backward = True
            run()
    if trained is not None:
        _drop_untrained_gradients(recorder, trained, clipped)


def _drop_untrained_gradients(
    recorder: Recorder, trained: list[Tensor], clipped: list[Tensor]
) -> None:
    wanted = {id(parameter) for parameter in trained}

    untrained = {
        index
        for index, variable in enumerate(recorder.variables)
        if "parameter" in variable and id(recorder.state[variable["parameter"]]) not in wanted
    }
    in_the_norm = {id(parameter) for parameter in clipped}
    for index in untrained:
        parameter = recorder.variables[index]["parameter"]
        if id(recorder.state[parameter]) in in_the_norm:
            raise ConfigError(
                f"{recorder.variables[parameter]['name']} gets a gradient that clip_grad_norm "
                "would count, but the optimizer neither applies nor zeroes it; give it to the "
                "optimizer, or set its requires_grad to False"
            )
    blocks.without_writes_to(recorder.ops, untrained, recorder.variables)
    if not any("parameter" in recorder.variables[i] for op in recorder.ops for i in op["writes"]):
        raise ConfigError(
            "none of the optimizer's parameters gets a gradient from the loss; make the optimizer "
            "from this model's parameters"
        )


@contextmanager
def _fake_gradients(recorder: Recorder, leaves: list[Tensor]) -> Iterator[None]:
    saved = {id(leaf): (leaf, leaf.grad) for leaf in leaves if not leaf.is_meta}
    fakes = [(leaf, recorder.table.new_gradient(leaf)) for leaf, _ in saved.values()]
    try:
        for leaf, gradient in fakes:
            leaf.grad = gradient
        yield
        if any(leaf.grad is not gradient for leaf, gradient in fakes):
            raise UnsupportedError("a hook replaces a parameter's .grad during the backward pass")
    finally:
        for leaf, gradient_before in saved.values():
            leaf.grad = gradient_before
