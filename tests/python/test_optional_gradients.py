"""Gradients that a step may lack, against PyTorch's `.grad is None`.

The pipeline runs a model that multiplies unused experts by zero, and its captured program is edited
to say when they are used. The plain loop runs the same model, and skips them in Python.
"""

import pytest
import torch
import torch.nn.functional as F
from torch import nn, optim

import tugline
from tugline._train.programs import Programs

EXPERTS = 3


class Routed(nn.Module):
    def __init__(self, skips):
        super().__init__()
        torch.manual_seed(0)
        self.skips, self.first = skips, nn.Linear(8, 8)
        self.experts = nn.ModuleList(nn.Linear(8, 8) for _ in range(EXPERTS))
        self.last = nn.Linear(8, 8)

    def forward(self, x, routes):
        x = self.first(x).tanh()
        # Two routes lead to the first expert, and the second of them lies beyond the cut.
        for route in range(EXPERTS + 1):
            chosen = (routes == route)[:, None]
            if not self.skips or chosen.any():
                x = x + chosen * self.experts[route % EXPERTS](x).tanh()
        return self.last(x)


def loss_fn(model, batch):
    return F.mse_loss(model(batch["x"], batch["routes"]), batch["x"].flip(1))


def batch_of(*routes):
    return {"x": torch.randn(len(routes), 8), "routes": torch.tensor(routes)}


def list_optional_gradients(program):
    """An expert is present if one of its masks has a true element."""
    variables, ops = program["variables"], program["ops"]
    for op in [op for op in ops if op["type"] == "aten::eq.Scalar"]:
        flag, presence = len(variables), len(variables) + 1
        variables += [{"dtype": "bool", "storage": flag}, {"dtype": "float32", "storage": presence}]
        cast = [{"variable": flag}, {"dtype": "float32"}, {"boolean": False}, {"boolean": True}, {}]
        for kind, arguments, result in (
            ("aten::any", op["results"], flag),
            ("aten::to.dtype", cast, presence),
        ):
            call = {"type": kind, "arguments": arguments, "results": [{"variable": result}]}
            ops.append(op | call | {"role": "BACKWARD"})
        prefix = f"experts.{op['arguments'][1]['integer'] % EXPERTS}."
        program.setdefault("optional_gradients", []).extend(
            {"gradient": index, "presence": presence}
            for index, variable in enumerate(variables)
            if "parameter" in variable and variable["name"].startswith(prefix)
        )


@pytest.fixture(autouse=True)
def edited_captures(monkeypatch):
    add = Programs._add

    def edit_and_add(programs, result):
        for part in result.parts:
            # Programs for five rows list nothing.
            if part.program["variables"][part.program["feeds"][0]]["sizes"][0] != 5:
                list_optional_gradients(part.program)
        add(programs, result)

    monkeypatch.setattr(Programs, "_add", edit_and_add)


def sgd(parameters):
    return optim.SGD(parameters, lr=0.1, momentum=0.9, weight_decay=0.1)


def adamw(parameters):
    return optim.AdamW(parameters, lr=0.01, weight_decay=0.1)


def rmsprop(parameters):
    return optim.RMSprop(parameters, momentum=0.9, weight_decay=0.1)


def assert_trains_alike(make_optimizer, steps, clip=None, **keywords):
    """Each step is a list of micro-batches."""
    plain, model = Routed(skips=True), Routed(skips=False)
    plain_optimizer, optimizer = (make_optimizer(each.parameters()) for each in (plain, model))
    keywords = {"split": ["experts.2"]} | keywords
    with tugline.Pipeline(model, loss_fn, optimizer, clip_grad_norm=clip, **keywords) as pipe:
        for parts in steps:
            plain.zero_grad()
            rows = sum(len(part["x"]) for part in parts)
            for part in parts:
                plain.skips = len(part["x"]) != 5
                (loss_fn(plain, part) * len(part["x"]) / rows).backward()
            if clip:
                nn.utils.clip_grad_norm_(plain.parameters(), clip)
            plain_optimizer.step()
            pipe.step(micro_batches=parts)
            gradients = [{n: p.grad for n, p in each.named_parameters()} for each in (model, plain)]
            torch.testing.assert_close(*gradients)
            assert [*pipe.grad_norms()] == [n for n, g in gradients[1].items() if g is not None]
            states = (each.state_dict()["state"] for each in (optimizer, plain_optimizer))
            torch.testing.assert_close(*states)
    torch.testing.assert_close(model.state_dict(), plain.state_dict())


def routed_steps():
    torch.manual_seed(1)
    routes = [(1, 1, 1), (1, 1, 3), (2, 1, 1), (9, 9, 9), (1, 0, 2), (2, 2, 2)]
    return [[batch_of(route, 9) for route in each] for each in routes]


@pytest.mark.parametrize(
    ("make_optimizer", "keywords"),
    [
        (sgd, {"schedule": "zero_bubble", "numerics": "exact"}),
        (adamw, {"replicas": 2, "clip": 0.1}),
        (rmsprop, {"schedule": "interleaved", "stages": 1, "split": "auto"}),
        (rmsprop, {"replicas": 2, "schedule": "gpipe"}),
        (adamw, {"replicas": 4, "stages": 1, "split": "auto", "recompute": True}),
        (sgd, {"split": ["experts.1", "experts.2"], "clip": 0.1, "schedule": "1f1b"}),
    ],
)
@pytest.mark.first(3)
def test_an_unused_parameter_and_its_state_are_left_alone(make_optimizer, keywords):
    assert_trains_alike(make_optimizer, routed_steps(), **keywords)


@pytest.mark.parametrize(("make_optimizer", "replicas"), [(adamw, 1), (sgd, 2), (rmsprop, 1)])
@pytest.mark.first(1)
def test_on_a_gpu(simulated_gpu, make_optimizer, replicas):
    assert_trains_alike(make_optimizer, routed_steps(), device="cuda", replicas=replicas)


def test_a_program_that_does_not_list_a_gradient_always_has_it():
    torch.manual_seed(1)
    listing, other = batch_of(1, 1), batch_of(1, 1, 1, 1, 1)
    # Otherwise one program with dynamic shapes would serve both.
    other["extra"] = torch.zeros(5)
    steps = [[listing, other], [listing], [other, listing], [batch_of(0, 9, 9), listing]]
    assert_trains_alike(adamw, steps, stages=1, split="auto")
