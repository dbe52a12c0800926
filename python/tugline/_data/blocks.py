"""Gives the text of a data file as blocks of whole UTF-8 lines."""

import codecs
import os
import re
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing
from itertools import islice
from typing import NamedTuple, cast

from tugline._base.errors import data_error
from tugline._base.native import core
from tugline._data.files import DataFile, Opened, opened
from tugline._data.reading import Reading, Sampling

BLOCK_BYTES = 1 << 20
MAX_ROW_BYTES = 16 << 20

# A block costs some time for each column, so with many of them it must hold as many rows.
_COLUMNS_FOR_A_BLOCK = 512
_HEAD_BYTES = 1 << 18
_SAMPLE_BLOCK_BYTES = 1 << 17
# A compressed file can only be read from its start.
_MAX_UNPACKED_FOR_A_SAMPLE = 1 << 30
_USUAL_COMPRESSION = 4

_ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "utf-32", "cp1252")
_NOT_ASCII = re.compile(rb"[\x80-\xff][^\n]*\n?")


class Block(NamedTuple):
    # Each line ends in "\n".
    text: bytes
    first_line: int


def head_of(file: DataFile) -> list[str]:
    """Returns the first lines, from which the format and the layout are detected."""
    with opened(file) as streams:
        chunks = _as_utf8(_chunks(streams, _HEAD_BYTES))
        with closing(_whole_lines(file, chunks)) as blocks:
            text = next(blocks, Block(b"", 1)).text
            # A layout shows only in a few rows, however long they are.
            while text.count(b"\n") < 4 and (block := next(blocks, None)):
                text += block.text
    if b"\0" in text[:256].partition(b"\n")[0]:
        cause = "this is neither Parquet nor text; export it as Parquet or as CSV in UTF-8"
        raise data_error(file, None, None, cause)
    return text.decode(errors="replace").split("\n")[:-1]


def blocks_of(
    file: DataFile, reading: Reading, lines_before: int = 0, columns: int = 1
) -> Iterator[Block]:
    """All but the first `lines_before` lines. One that cannot be decoded is a bad row."""
    scale = max(1, columns // _COLUMNS_FOR_A_BLOCK)
    with opened(file) as streams:
        if reading.sampling:
            # Wide files get fewer, larger blocks, but no fewer rows than 4,096 columns would leave.
            blocks = -(-reading.sampling.blocks // min(scale, 8))
            size = _SAMPLE_BLOCK_BYTES * scale
            chunks = _sampled_chunks(file, streams, size, blocks, reading.sampling)
        else:
            chunks = _chunks(streams, BLOCK_BYTES * scale)
        for text, first_line in _whole_lines(file, _as_utf8(chunks)):
            reading.fraction = streams.raw.tell() / max(1, file.size)
            if first_line <= lines_before:
                *before, text = text.split(b"\n", lines_before + 1 - first_line)
                first_line += len(before)
            if not _is_utf8(text):
                text = _without_undecodable_lines(file, Block(text, first_line), reading)
            if text:
                yield Block(text, first_line)


def _chunks(streams: Opened, size: int) -> Iterator[bytes]:
    """Yields chunks that mostly end a line, so encoding detection sees whole characters."""
    content = streams.content
    return iter(lambda: content.read(size) + content.readline(MAX_ROW_BYTES), b"")


def _sampled_chunks(
    file: DataFile, streams: Opened, size: int, blocks: int, sampling: Sampling
) -> Iterator[bytes]:
    content, is_plain = streams.content, streams.content is streams.raw
    total = (
        file.size if is_plain else min(file.size * _USUAL_COMPRESSION, _MAX_UNPACKED_FOR_A_SAMPLE)
    )
    # In whole characters of UTF-32.
    gap = max(0, total // blocks - size) // 4 * 4 if sampling.is_spread else 0
    taken = passed = 0
    # A file may be compressed better than most.
    for chunk in islice(_chunks(streams, size), blocks * (1 + 3 * sampling.is_spread)):
        taken += len(chunk)
        yield chunk
        if gap:
            if is_plain:
                content.seek(gap, os.SEEK_CUR)
            else:
                content.read(gap)
            passed += gap + len(content.readline(MAX_ROW_BYTES))
    share_passed = min(1.0, streams.raw.tell() / max(1, file.size))
    sampling.share_read = share_passed * taken / (taken + passed) if taken else 1.0


def _as_utf8(chunks: Iterable[bytes]) -> Iterator[bytes]:
    """Transcodes to UTF-8. The encoding is detected from the first line that is not ASCII."""
    decoder = None
    for chunk in chunks:
        if decoder is None and not chunk.isascii() and (found := _NOT_ASCII.search(chunk)):
            # It takes a tenth of a second to import.
            import chardet

            begin = chunk.rfind(b"\n", 0, found.start()) + 1
            # In whole characters of UTF-32.
            line = chunk[begin : found.end() + (begin - found.end()) % 4]
            encoding = chardet.detect(line, max_bytes=len(line), include_encodings=_ENCODINGS)
            decoder = codecs.getincrementaldecoder(encoding["encoding"] or "utf-8")(_KEEP_INVALID)
        yield decoder.decode(chunk).encode(errors="surrogateescape") if decoder else chunk
    if decoder:
        yield decoder.decode(b"", final=True).encode(errors="surrogateescape")


# What cannot be decoded becomes a byte that is not UTF-8, and so a bad row with a line number.
_KEEP_INVALID = "tugline.keep_invalid"
codecs.register_error(_KEEP_INVALID, lambda error: ("\udcff", cast(UnicodeDecodeError, error).end))


def _whole_lines(file: DataFile, chunks: Iterable[bytes]) -> Generator[Block, None, None]:
    line, rest = 1, b""
    for chunk in chunks:
        if b"\r" in chunk or rest.endswith(b"\r"):
            chunk, rest = (rest + chunk).replace(b"\r\n", b"\n"), b""
            # The last byte may be half of a "\r\n".
            chunk = chunk[:-1].replace(b"\r", b"\n") + chunk[-1:]
        if end := chunk.rfind(b"\n") + 1:
            text, rest = rest + memoryview(chunk)[:end], b""
            # Only a block's last line can be much longer than the block was asked to be.
            _check_length(file, text[text.rfind(b"\n", 0, -1) + 1 : -1], line, text)
            yield Block(text, line)
            line += core.count_lines(text)
        rest += chunk[end:]
        _check_length(file, rest, line, b"\n")
    # DOS ends a file with Ctrl-Z.
    if rest := rest.removesuffix(b"\x1a"):
        yield Block(rest.removesuffix(b"\r") + b"\n", line)


def _check_length(file: DataFile, last: bytes, first_line: int, block: bytes) -> None:
    if len(last) > MAX_ROW_BYTES:
        cause = f"the line is over {MAX_ROW_BYTES >> 20} MiB long"
        raise data_error(file, first_line + block.count(b"\n") - 1, None, cause)


def _is_utf8(text: bytes) -> bool:
    try:
        return text.isascii() or bool(text.decode())
    except UnicodeDecodeError:
        return False


def _without_undecodable_lines(file: DataFile, block: Block, reading: Reading) -> bytes:
    lines = block.text.split(b"\n")
    for index, line in enumerate(lines):
        if not _is_utf8(line):
            cause = "the line is not in the encoding of those before it; save the file as UTF-8"
            reading.report_bad_rows(data_error(file, block.first_line + index, None, cause))
            lines[index] = b""
    return b"\n".join(lines)
