"""The checkpoints of a run, each in a folder that is named after its step."""

import os
import re
import time
from collections.abc import Callable
from pathlib import Path

from tugline._base.errors import CheckpointError
from tugline._storage.files import obstacle_to_writing
from tugline._storage.folder import remove
from tugline._storage.locks import FolderLock
from tugline._train.checkpoints.folder import LAYOUT, MANIFEST, read_manifest

_STEP_FOLDER = re.compile(r"step-(\d{9,})")


class History:
    """The checkpoint folder of a run, which one job holds until `close`."""

    def __init__(self, root: Path, keep: int) -> None:
        if (obstacle := obstacle_to_writing(root)) is not None:
            raise CheckpointError(
                f"cannot save in {root}: {obstacle} is not a folder that can be written"
            )
        self.root, self._keep = root, keep
        self._claim = FolderLock(root)
        # This caches each complete checkpoint's time by step, so a save reads no old manifest.
        self._written: dict[int, int] = {}

    def newest(self) -> Path | None:
        return newest_in(self.root)

    def folder_of(self, step: int) -> Path:
        return self.root / f"step-{step:09}"

    def add(self, step: int, write: Callable[[Path, int], object]) -> None:
        """Calls `write(folder, written)`, and then removes what that has superseded."""
        self._claim.renew()
        folders = _step_folders(self.root)
        self._written = {
            number: self._written.get(number) or _written_at(folder) or 0
            for number, folder in folders.items()
            if os.path.lexists(folder / MANIFEST)
        }
        # Leftovers of killed saves may be what fills the disk.
        for number in folders.keys() - self._written.keys():
            remove(folders[number], LAYOUT)
        # The last host's clock may have been ahead of this one's.
        written = max(time.time_ns(), 1 + max(self._written.values(), default=0))
        write(self.folder_of(step), written)
        self._written[step] = written
        # After a return to an earlier step, later checkpoints stay until the run has passed them.
        passed = sorted((at, number) for number, at in self._written.items() if number <= step)
        for _, number in passed[: -self._keep]:
            remove(self.folder_of(number), LAYOUT)

    def close(self) -> None:
        self._claim.close()


def newest_in(root: Path) -> Path | None:
    """The checkpoint that was written last, of those in its step folders and `root` itself."""
    folders = [root, *_step_folders(root).values()]
    found = {f: _written_at(f) for f in folders if os.path.lexists(f / MANIFEST)}
    newest = None
    for folder, written in found.items():
        # If a manifest is damaged, the later step wins, and loading it reports the damage.
        if newest is None or written is None or written >= (found[newest] or 0):
            newest = folder
    return newest


def _written_at(folder: Path) -> int | None:
    try:
        return int(read_manifest(folder)["written"])
    except CheckpointError:
        return None


def _step_folders(root: Path) -> dict[int, Path]:
    try:
        matches = [(_STEP_FOLDER.fullmatch(path.name), path) for path in root.iterdir()]
    except (FileNotFoundError, NotADirectoryError):
        return {}
    except OSError as error:
        raise CheckpointError(f"cannot read {root}: {error.strerror}") from None
    return dict(sorted((int(match[1]), path) for match, path in matches if match))
