"""Reads a TOML file as editors save it, within the limits that docs/limits.md states."""

import codecs
import re
import tomllib
import unicodedata
from pathlib import Path
from typing import Any

from tugline._base.errors import ConfigError

_MAX_BYTES = 1 << 20
_MAX_DEPTH = 64
_MAX_DIGITS = 1000

# A string that never closes ends with its line or the file, so no text is scanned twice.
_STRING_OR_COMMENT = re.compile(
    r'"""(?:[^"\\]++|\\.?|"(?!""))*+"{0,5}'
    r"|'''(?:[^']++|'(?!''))*+'{0,5}"
    r'|"(?:[^"\\\n]++|\\[^\n]?)*+"?'
    r"|'[^'\n]*+'?"
    r"|#[^\n]*+",
    re.DOTALL,
)
_KEY_OR_VALUE = re.compile(r"[^\n=,\[\]{}]+")
_TOO_DEEP = f"its tables and arrays are nested deeper than the limit of {_MAX_DEPTH}"
_TOO_LONG = f"a number in it is over the limit of {_MAX_DIGITS} digits"


def read_toml(path: Path) -> dict[str, Any]:
    text = _read_text(path)
    # The parser's time and memory grow with the square of a dotted key's length.
    words = _KEY_OR_VALUE.finditer(_STRING_OR_COMMENT.sub("", text))
    if any(word[0].count(".") > _MAX_DEPTH for word in words):
        raise ConfigError(_TOO_DEEP)
    try:
        table = tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        raise ConfigError(f"this is not valid TOML: {error}{_lookalike(text, error)}") from None
    except RecursionError:
        raise ConfigError(_TOO_DEEP) from None
    except ValueError:
        raise ConfigError(_TOO_LONG) from None
    _check_values(table, 0)
    return table


def _lookalike(text: str, error: Exception) -> str:
    """Word processors and web pages put in spaces and quotes that only look like TOML's."""
    if place := re.search(r"line (\d+), column (\d+)\)$", str(error)):
        found = text.split("\n")[int(place[1]) - 1][int(place[2]) - 1 :][:1]
        if not found.isascii():
            return f"; it has a {unicodedata.name(found, ascii(found)).lower()} there"
    return ""


def _check_values(value: object, depth: int) -> None:
    if isinstance(value, dict | list):
        if depth > _MAX_DEPTH:
            raise ConfigError(_TOO_DEEP)
        for item in value.values() if isinstance(value, dict) else value:
            _check_values(item, depth + 1)
    elif isinstance(value, int) and value.bit_length() > 64 and abs(value) >= 10**_MAX_DIGITS:
        raise ConfigError(_TOO_LONG)


def _read_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(_MAX_BYTES + 1)
    except OSError as error:
        raise ConfigError(f"cannot read it: {error.strerror}") from None
    if len(data) > _MAX_BYTES:
        raise ConfigError(f"a job file is at most {_MAX_BYTES >> 20} MiB, and this is larger")
    is_utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = data.decode("utf-16" if is_utf16 else "utf-8-sig")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise ConfigError(f"line {line} is not UTF-8; save the file as UTF-8") from None
    return text.replace("\r\n", "\n").replace("\r", "\n")
