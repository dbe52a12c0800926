"""Manifests: JSON with a format, a version and a checksum of its own."""

import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tugline._base.errors import CheckpointError
from tugline._storage.files import checksum_of, reporting_reads

MAX_MANIFEST_BYTES = 64 << 20


@dataclass(frozen=True)
class Format:
    name: str
    version: int
    # Earlier versions have no checksum.
    checked_since: int = 1

    def encode(self, fields: dict[str, Any], indent: int | None = 2) -> bytes:
        manifest = {"format": self.name, "version": self.version} | fields
        manifest["xxh3"] = _checksum(manifest)
        text = json.dumps(manifest, indent=indent) + "\n"
        if len(text) > MAX_MANIFEST_BYTES:
            raise CheckpointError(
                f"its plain values take more than {MAX_MANIFEST_BYTES >> 20} MiB; use tensors"
            )
        return text.encode()

    def read(self, path: Path) -> dict[str, Any]:
        """Raises a CheckpointError that names the file."""
        with reporting_reads(path), path.open("rb") as file:
            if os.fstat(file.fileno()).st_size > MAX_MANIFEST_BYTES:
                raise CheckpointError(f"{path} is over the limit of {MAX_MANIFEST_BYTES >> 20} MiB")
            text = file.read(MAX_MANIFEST_BYTES)
        try:
            manifest: dict[str, Any] = json.loads(text)
            if manifest["format"] != self.name:
                raise CheckpointError(f"{path} does not have the format {self.name!r}")
            if manifest["version"] > self.version:
                raise CheckpointError(
                    f"{path} has format version {manifest['version']}, and this tugline reads up "
                    f"to {self.version}; upgrade it"
                )
            has_checksum = manifest["version"] >= self.checked_since or "xxh3" in manifest
            if not has_checksum or manifest.pop("xxh3") == _checksum(manifest):
                return manifest
        except (ValueError, LookupError, TypeError, RecursionError):
            pass
        raise CheckpointError(f"{path} is damaged: it is cut short or has been altered")

    def describes(self, path: Path) -> bool:
        """Whether the file begins as such a manifest does, though it may be damaged further on."""
        try:
            with path.open("rb") as file:
                return json.dumps(self.name).encode() in file.read(1024)
        except (FileNotFoundError, NotADirectoryError):
            return False


def _checksum(manifest: dict[str, Any]) -> str:
    return checksum_of(json.dumps(manifest).encode())
