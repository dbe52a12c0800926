"""Embeds one input."""

import base64
from collections.abc import Callable
from typing import Any

import numpy as np

from tugline._serve.dist_model import DistModel
from tugline._serve.tensors import DistModelTensor
from tugline._server.language.model import LanguageModel
from tugline._server.language.requests import EmbeddingBody
from tugline._server.responses import ApiError, to_json
from tugline._server.supervisor import Call

# An input's index, and its entry of the response as JSON.
Entry = tuple[int, str]


class Embedding(Call):
    """Each input is a run of its own, with no padding. The scheduler batches the runs."""

    def __init__(
        self,
        model: LanguageModel,
        body: EmbeddingBody,
        index: int,
        tokens: list[int],
        post: Callable[[Entry], None],
    ) -> None:
        self._model, self._body, self._index = model, body, index
        self._tokens, self._post = tokens, post

    def run(self, model: DistModel) -> None:
        assert self._model.pooling is not None
        outputs = model.run([self._feed(spec) for spec in self._model.inputs])
        (output,) = (each for each in outputs if each.name == self._model.output)
        wanted = self._body.dimensions
        vector = self._model.pooling(output.as_ndarray()[0].astype(np.float32), wanted)
        if wanted is not None and len(vector) < wanted:
            raise ApiError(400, f"the model has only {len(vector)} dimensions", "dimensions")
        if not np.isfinite(vector).all():
            raise ApiError(500, f"the embedding of input {self._index} is not finite")
        if self._body.encoding_format == "base64":
            value = base64.b64encode(vector.astype("<f4").tobytes()).decode()
        else:
            value = vector.tolist()
        entry = {"object": "embedding", "index": self._index, "embedding": value}
        self._post((self._index, to_json(entry)))

    def _feed(self, spec: dict[str, Any]) -> DistModelTensor:
        count = len(self._tokens)
        others = {
            "attention_mask": [1] * count,
            "token_type_ids": [0] * count,
            "position_ids": list(range(count)),
        }
        values = others.get(spec["name"], self._tokens)
        return DistModelTensor(np.array([values], spec["dtype"]), spec["name"], copy=False)
