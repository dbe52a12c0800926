"""Finds the data files that a path, a glob or a URL names, and opens them."""

import glob
import io
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any, NamedTuple, NoReturn
from urllib.parse import unquote

import fsspec
import pyarrow as pa

from tugline._base.errors import ConfigError, data_error, suggestion

# Codecs are detected by their magic bytes, since a file's name may not show them.
_CODECS = {
    "gzip": rb"\x1f\x8b",
    "zstd": rb"(\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18)",
    "bz2": rb"BZh[1-9](1AY&SY|\x17rE8P\x90)",
    "lz4": rb"\x04\x22\x4d\x18",
}
_URL = re.compile(r"[a-zA-Z][\w+.-]+(://|::)")


@dataclass(frozen=True)
class DataFile:
    # The path or the URL.
    name: str
    size: int = field(compare=False)
    # The Hive partition values from its path, as in country=DE/. A null is empty.
    partition: dict[str, str] = field(compare=False, default_factory=dict)
    # The partition keys that lie beneath the pattern's fixed part.
    open_keys: tuple[str, ...] = field(compare=False, default=())
    # For a URL, the fsspec file system and the path in that.
    remote: tuple[Any, str] | None = field(compare=False, default=None)

    def __str__(self) -> str:
        return self.name

    @property
    def suffixes(self) -> list[str]:
        return Path(self.name.lower()).suffixes[-2:]

    def open(self) -> IO[bytes]:
        if self.remote is None:
            return Path(self.name).open("rb")
        system, path = self.remote
        # A file of the in-memory system is one object for all of its readers.
        return io.BufferedReader(_OwnPosition(system.open(path, "rb")))


class _OwnPosition(io.RawIOBase):
    def __init__(self, file: IO[bytes]) -> None:
        self._file, self._position = file, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._file.seek(self._position)
        self._position = self._file.seek(offset, whence)
        return self._position

    def readinto(self, buffer: Any) -> int:
        self._file.seek(self._position)
        data = self._file.read(len(buffer))
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)

    def close(self) -> None:
        self._file.close()
        super().close()


class Opened(NamedTuple):
    raw: IO[bytes]
    # The same, unless the file is compressed.
    content: IO[bytes]


@contextmanager
def opened(file: DataFile) -> Iterator[Opened]:
    """Opens a file and decompresses it. Any read error becomes a DataError."""
    codec = None
    try:
        with file.open() as raw:
            start = raw.read(10)
            raw.seek(0)
            codec = next((name for name, magic in _CODECS.items() if re.match(magic, start)), None)
            stream = codec and io.BufferedReader(pa.input_stream(raw, compression=codec))
            yield Opened(raw, stream or raw)
    except OSError as error:
        cause = f"cannot read it: {error.strerror or error}"
        if codec and error.errno is None:
            cause = f"the {codec} data is cut short or damaged ({error})"
        raise data_error(file, None, None, cause) from None


def is_url(pattern: str) -> bool:
    return _URL.match(pattern) is not None and not os.path.lexists(pattern)


def files_of(key: str, patterns: list[str]) -> list[DataFile]:
    """The files that match, sorted within each pattern. `key` names the patterns in a message."""
    files: list[DataFile] = []
    for pattern in patterns:
        try:
            files += _remote_files(pattern) if is_url(pattern) else _local_files(pattern)
        except ConfigError as error:
            raise ConfigError(f"{key}: {error}") from None
        # Each file system has errors of its own, such as for a missing key or package.
        except Exception as error:
            raise ConfigError(f"{key}: cannot open {pattern}: {error}") from None
    return list(dict.fromkeys(files))


def _raise(error: OSError) -> NoReturn:
    raise error


def _local_files(pattern: str) -> list[DataFile]:
    path = Path(pattern).expanduser()
    # A name with brackets in it is no pattern. Path.glob takes no absolute one.
    is_plain = path.exists()
    matches = [path] if is_plain else list(map(Path, glob.glob(str(path), recursive=True)))  # noqa: PTH207
    files = _without_markers([m for m in matches if m.is_file()], path, is_plain, False)
    if not files:
        walks = (os.walk(m, onerror=_raise, followlinks=True) for m in matches if m.is_dir())
        inside = [Path(at, name) for walk in walks for at, _, names in walk for name in names]
        files = _without_markers(inside, path, is_plain, True)
    found = [
        DataFile(str(file), file.stat().st_size, *_partition(file, path, is_plain))
        for file in files
    ]
    if found:
        return found
    if path.is_dir():
        raise ConfigError(f"the folder {path} has no data files")
    if is_plain:
        raise ConfigError(f"{path} is not a regular file, and data is read more than once")
    neighbours = [other.name for other in path.parent.glob("*")]
    raise ConfigError(
        f"no file matches {str(path.absolute())!r}{suggestion(path.name, neighbours)}"
    )


def _remote_files(url: str) -> list[DataFile]:
    system, pattern = fsspec.core.url_to_fs(url)
    is_plain = system.exists(pattern)
    matches = {pattern: system.info(pattern)} if is_plain else system.glob(pattern, detail=True)
    infos = {Path(name): info for name, info in matches.items() if info["type"] != "directory"}
    files = _without_markers(list(infos), Path(pattern), is_plain, False)
    if not files:
        infos = {
            Path(n): info for at in matches for n, info in system.find(at, detail=True).items()
        }
        files = _without_markers(list(infos), Path(pattern), is_plain, True)
    if not files:
        raise ConfigError(f"no file matches {url!r}")
    return [
        DataFile(
            system.unstrip_protocol(infos[file]["name"]),
            infos[file]["size"] or 0,
            *_partition(file, Path(pattern), is_plain),
            remote=(system, infos[file]["name"]),
        )
        for file in files
    ]


def _fixed_parts(pattern: Path, is_plain: bool) -> int:
    wild = (i for i, part in enumerate(pattern.parts) if not is_plain and glob.has_magic(part))
    return next(wild, len(pattern.parts))


def _without_markers(
    files: list[Path], pattern: Path, is_plain: bool, in_folders: bool
) -> list[Path]:
    """Sorted, and without what Spark and Hive keep beside the data, such as _SUCCESS."""
    fixed, kept = _fixed_parts(pattern, is_plain), []
    for file in sorted(files):
        parts = file.parts[fixed:]
        if "_delta_log" in parts:
            raise ConfigError(f"{pattern} is a Delta table, whose files hold deleted rows too")
        # A glob such as *.csv means _old.csv too.
        parts = parts[:-1] if file.suffix not in ("", ".crc") and not in_folders else parts
        if not any(part.startswith(("_", ".")) and "=" not in part for part in parts):
            kept.append(file)
    return kept


def _partition(file: Path, pattern: Path, is_plain: bool) -> tuple[dict[str, str], tuple[str, ...]]:
    """Returns the `partition` and the `open_keys` of a `DataFile`."""

    def keys_in(folders: tuple[str, ...]) -> dict[str, str]:
        pairs = [folder for folder in folders if folder.find("=") > 0]
        if not pairs:
            return {}
        # It takes a tenth of a second to import.
        from pyarrow import dataset

        found = {}
        for pair in pairs:
            schema = pa.schema([(unquote(pair.partition("=")[0]), pa.string())])
            expression = dataset.HivePartitioning(schema).parse(pair + "/")
            found[schema.names[0]] = dataset.get_partition_keys(expression).get(schema.names[0])
        return {key: value or "" for key, value in found.items()}

    folders = file.parts[:-1]
    return keys_in(folders), tuple(keys_in(folders[_fixed_parts(pattern, is_plain) :]))


def partition_columns(files: list[DataFile]) -> list[str]:
    """Returns the partition keys that are features. A run=3/ above all files is not one."""
    first = files[0].partition
    return [
        key
        for key in first
        if all(key in file.partition for file in files)
        and any(key in file.open_keys or file.partition[key] != first[key] for file in files)
    ]
