"""Writes the folder of an exported model. docs/export.md has its layout."""

from collections.abc import Callable
from pathlib import Path

from torch import Tensor

from tugline._base.native import core
from tugline._capture.blocks import Message
from tugline._serve.export.quantize import Quantizer
from tugline._storage.folder import Layout, folder_transaction
from tugline._storage.tensors import safetensors_chunks
from tugline._storage.weights.folder import shards_of


def _weight_files_in(folder: Path) -> list[str]:
    return list(
        core.from_export_file((folder / core.EXPORT_FILE_NAME).read_bytes())["weight_files"]
    )


_LAYOUT = Layout(
    "the export",
    core.EXPORT_FILE_NAME,
    r"export-[0-9a-f]{16}-(model-\d{5}-of-\d{5}\.safetensors|transaction)",
    _weight_files_in,
)


def write_folder(
    folder: Path,
    model: Message,
    state: dict[str, Tensor],
    value_of: Callable[[Tensor], Tensor],
    quantizer: Quantizer,
) -> None:
    """At every moment the folder holds its old model or the new one. Its other files stay."""
    sizes = {name: tensor.numel() * tensor.itemsize for name, tensor in state.items()}
    with folder_transaction(folder, _LAYOUT) as transaction:
        files = [
            transaction.write(
                f"export-{transaction.id}-{name}",
                safetensors_chunks(quantizer.encode((key, value_of(state[key])) for key in keys)),
            )
            for name, keys in shards_of(sizes).items()
        ]
        listed = {
            "quantized_weights": quantizer.quantized,
            "weight_files": [file.path.name for file in files],
            "weight_checksums": [{"bytes": f.size, "xxh3": int(f.checksum, 16)} for f in files],
        }
        transaction.commit(core.to_export_file(model | listed))
