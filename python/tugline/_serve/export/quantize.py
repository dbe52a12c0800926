"""Chooses the matrices that an export stores with fewer bits. See docs/quantization.md."""

from collections.abc import Iterable, Mapping

import torch
from torch import Tensor

from tugline._base.errors import ConfigError
from tugline._base.native import core
from tugline._capture.blocks import Message

FORMATS = ("int8", "int4", "bfloat16")

# A narrower matrix costs little, and is often a router or a classifier, whose errors count most.
_LEAST_INT4_COLUMNS = 32


def check_format(name: object) -> None:
    if name is not None and not (isinstance(name, str) and name in FORMATS):
        raise ConfigError(f"quantize must be None or one of {', '.join(FORMATS)}, not {name!r}")


class Quantizer:
    """Turns a model's weights into the tensors of its files, one weight at a time."""

    def __init__(
        self, format_name: str | None, model: Message, state: Mapping[str, Tensor]
    ) -> None:
        self._format = format_name
        dtypes = [torch.float32]
        if format_name != "bfloat16":
            dtypes += [torch.bfloat16, torch.float16]
        found = core.find_matrices(model) if format_name else {}
        self._is_transposed = {
            name: is_transposed
            for name, (is_transposed, _) in found.items()
            if state[name].dtype in dtypes and name + core.SCALES_SUFFIX not in state
        }
        # An untied head has the sizes of the embedding.
        self._table_sizes = {state[name].shape for name, (_, is_table) in found.items() if is_table}
        # The `QuantizedWeight` of each weight that `encode` has changed.
        self.quantized: list[Message] = []
        self.warnings: list[str] = []
        if format_name and not found:
            self.warnings.append(
                f"quantize={format_name!r} changes nothing, because the model has no weight that "
                "only matmuls and embeddings read"
            )

    def encode(self, weights: Iterable[tuple[str, Tensor]]) -> dict[str, Tensor]:
        tensors: dict[str, Tensor] = {}
        for name, weight in weights:
            tensors |= self._encode(name, weight.detach())
        return tensors

    def _encode(self, name: str, weight: Tensor) -> dict[str, Tensor]:
        if name not in self._is_transposed:
            return {name: weight}
        if self._format == "bfloat16":
            self.quantized.append({"name": name, "format": "BFLOAT16"})
            return {name: weight.bfloat16()}
        if not all(extreme.isfinite() for extreme in weight.aminmax()):
            raise ConfigError(f"{name} holds an infinity or a NaN, and so cannot be quantised")
        is_transposed = self._is_transposed[name]
        matrix = weight.mT if is_transposed else weight
        is_sensitive = matrix.shape in self._table_sizes or matrix.size(-2) < _LEAST_INT4_COLUMNS
        values, scales = core.quantize(matrix, to_int4=self._format == "int4" and not is_sensitive)
        stored_format = "INT8" if values.dtype == torch.int8 else "INT4"
        self.quantized.append(
            {"name": name, "format": stored_format, "is_transposed": is_transposed}
        )
        return {name: values, name + core.SCALES_SUFFIX: scales}
