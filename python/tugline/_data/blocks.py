"""Opens a data file, and gives its text as blocks of whole UTF-8 lines."""

import codecs
import gzip
import os
import zlib
from collections.abc import Generator, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import IO, NamedTuple, cast

from tugline._data.reading import Reading
from tugline._errors import data_error
from tugline._native import core

BLOCK_BYTES = 1 << 20
MAX_ROW_BYTES = 16 << 20

_HEAD_BYTES = 1 << 18
_GZIP_MAGIC = b"\x1f\x8b"


class Block(NamedTuple):
    # Each line ends in "\n".
    text: bytes
    first_line: int


class Opened(NamedTuple):
    raw: IO[bytes]
    # The same, unless the file is gzipped.
    content: IO[bytes]

    def fraction_read(self) -> float:
        return self.raw.tell() / max(1, os.fstat(self.raw.fileno()).st_size)


@contextmanager
def opened(path: Path) -> Iterator[Opened]:
    """What goes wrong in reading it becomes a DataError."""
    try:
        with path.open("rb") as raw:
            is_gzip = raw.peek(2).startswith(_GZIP_MAGIC)
            yield Opened(raw, cast(IO[bytes], gzip.GzipFile(fileobj=raw)) if is_gzip else raw)
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        cause = f"the gzip data is cut short or damaged ({error})"
        raise data_error(path, None, None, cause) from None
    except OSError as error:
        raise data_error(path, None, None, f"cannot read it: {error.strerror or error}") from None


def head_of(path: Path) -> list[str]:
    """The first lines, from which a layout is told."""
    with opened(path) as file, closing(_whole_lines(path, file, _HEAD_BYTES)) as blocks:
        text = next(blocks, Block(b"", 1)).text
    if b"\0" in text[:256].partition(b"\n")[0]:
        cause = "this is neither Parquet nor text; export it as Parquet or as CSV in UTF-8"
        raise data_error(path, None, None, cause)
    return text.decode(errors="replace").split("\n")[:-1]


def blocks_of(path: Path, reading: Reading, lines_before: int = 0) -> Iterator[Block]:
    """All but the first `lines_before` lines. One that is not UTF-8 is a bad row."""
    with opened(path) as file:
        for text, first_line in _whole_lines(path, file, BLOCK_BYTES):
            reading.fraction = file.fraction_read()
            if first_line <= lines_before:
                *before, text = text.split(b"\n", lines_before + 1 - first_line)
                first_line += len(before)
            if not _is_utf8(text):
                text = _without_foreign_lines(path, Block(text, first_line), reading)
            if text:
                yield Block(text, first_line)


def _whole_lines(path: Path, file: Opened, size: int) -> Generator[Block, None, None]:
    line, rest = 1, b""
    for piece in _utf8_pieces(file.content, size):
        if b"\r" in piece or rest.endswith(b"\r"):
            piece, rest = (rest + piece).replace(b"\r\n", b"\n"), b""
            # The last byte may be half of a "\r\n".
            piece = piece[:-1].replace(b"\r", b"\n") + piece[-1:]
        if end := piece.rfind(b"\n") + 1:
            text, rest = rest + memoryview(piece)[:end], b""
            yield Block(text, line)
            line += core.count_lines(text)
        rest += piece[end:]
        if len(rest) > MAX_ROW_BYTES:
            raise data_error(path, line, None, f"the line is over {MAX_ROW_BYTES >> 20} MiB long")


def _utf8_pieces(content: IO[bytes], size: int) -> Iterator[bytes]:
    """The last ends in a line end."""
    mark = content.read(4)
    content.seek(len(codecs.BOM_UTF8) if mark.startswith(codecs.BOM_UTF8) else 0)
    pieces = iter(lambda: content.read(size), b"")
    if mark.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE, codecs.BOM_UTF32_BE)):
        encoding = "utf-32" if mark in (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE) else "utf-16"
        decoded = codecs.iterdecode(pieces, encoding, errors=_KEEP_INVALID)
        pieces = (text.encode(errors="surrogateescape") for text in decoded)
    # One behind, so that the last is known.
    piece = next(pieces, b"")
    for following in pieces:
        yield piece
        piece = following
    # DOS ends a file with Ctrl-Z.
    yield piece.removesuffix(b"\x1a").removesuffix(b"\n") + b"\n"


# Broken UTF-16 becomes a byte that is not UTF-8, and so a bad row with a line number.
_KEEP_INVALID = "tugline.keep_invalid"
codecs.register_error(_KEEP_INVALID, lambda error: ("\udcff", cast(UnicodeDecodeError, error).end))


def _is_utf8(text: bytes) -> bool:
    try:
        return text.isascii() or bool(text.decode())
    except UnicodeDecodeError:
        return False


def _without_foreign_lines(path: Path, block: Block, reading: Reading) -> bytes:
    lines = block.text.split(b"\n")
    for index, line in enumerate(lines):
        if not _is_utf8(line):
            cause = "the line is not valid UTF-8; save the file as UTF-8"
            reading.meet_bad_rows(data_error(path, block.first_line + index, None, cause))
            lines[index] = b""
    return b"\n".join(lines)
