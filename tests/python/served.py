"""Shorthands for the tests of served models."""

import torch

import tugline


def serve(folder, pp=1, mp=1, **fields):
    config = tugline.DistModelConfig(model_dir=folder, pp_degree=pp, mp_degree=mp, **fields)
    return tugline.DistModel(config)


def ask(served, timeout=None, **inputs):
    tensors = [tugline.DistModelTensor(value, name) for name, value in inputs.items()]
    return {output.name: output.as_tensor() for output in served.run(tensors, timeout=timeout)}


def assert_close(actual, expected):
    # Shards and packed weights sum in another order.
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)
