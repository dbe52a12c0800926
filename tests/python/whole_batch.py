"""Compares a pipeline with the user's own step, on whole batches in plain PyTorch."""

import pytest
import torch
from torch.nn.utils import parameters_to_vector

import tugline


def flat(model):
    return parameters_to_vector(model.parameters()).detach().double()


def plain_sgd(model):
    return torch.optim.SGD([p for p in model.parameters() if p.requires_grad], lr=0.05)


def own_step(model, loss_fn, optimizer, batch):
    """The loss, and the other scalars."""
    optimizer.zero_grad()
    returned = loss_fn(model, batch)
    scalars = dict(returned) if isinstance(returned, dict) else {"loss": returned}
    is_sum = "loss_sum" in scalars
    loss = scalars.pop("loss_sum") / scalars.pop("count") if is_sum else scalars.pop("loss")
    loss.backward()
    optimizer.step()
    return loss.item(), {name: torch.as_tensor(value).item() for name, value in scalars.items()}


def assert_gives_the_whole_batchs_step(case, batches=None, tolerance=1e-4, **keywords):
    """Returns the closed pipeline. By default it has two stages, so that the batch is cut."""
    if not keywords.keys() & {"ranks", "split", "tensor_parallel", "replicas"}:
        keywords = {"stages": 2} | keywords
    model, plain = case.model(), case.model()
    if keywords.get("stages") == 1 and keywords.get("micro_batches", "auto") == "auto":
        # The planner would not even try to cut it. A number changes what batch norm sees.
        has_statistics = any(hasattr(module, "running_mean") for module in model.modules())
        keywords["micro_batches"] = "auto" if has_statistics else 8
    start, optimizer = flat(plain), plain_sgd(plain)
    with tugline.Pipeline(model, case.loss_fn, plain_sgd(model), **keywords) as pipe:
        for batch in batches or case.batches(2):
            loss, metrics = own_step(plain, case.loss_fn, optimizer, batch)
            assert pipe.step(batch) == pytest.approx(loss, rel=tolerance, abs=1e-6), pipe.plan
            assert pipe.metrics == pytest.approx(metrics, rel=tolerance, abs=1e-6), pipe.plan
    update = flat(plain) - start
    assert update.norm() > 0
    assert (flat(model) - flat(plain)).norm() < 10 * tolerance * update.norm(), pipe.plan
    buffers = (dict(each.named_buffers()) for each in (model, plain))
    torch.testing.assert_close(*buffers, rtol=tolerance, atol=tolerance)
    return pipe


def how_it_ran(pipe):
    text = str(pipe.plan)
    return (
        "uncut" if pipe.plan.micro_batches == 1 else "tail" if "in a tail" in text else "one pass"
    )


def count_captures(pipe):
    return pipe._programs._captures
