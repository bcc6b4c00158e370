"""Text files in the encodings that people's programs save."""

import codecs
import re
import unicodedata
from pathlib import Path
from typing import TextIO

from immo.utils.errors import UserError
from immo.utils.terminal import say

MAX_FILE_BYTES = 2 * 2**30
_CHUNK = 2**20
# UTF-32's little-endian mark begins with UTF-16's, so it comes first.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8-sig"),
)
_NOT_TEXT = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"\x1f\x8b", b"PAR1\x15", b"\x89PNG", b"\xff\xd8\xff")
BLANKS = " \t\r\n\0\x1a\u00a0\u200b\u3000\ufeff"
CODE_FENCE = re.compile(r"```\w*")


def open_text(path: Path, encoding: str | None = None, newline: str | None = None) -> TextIO:
    """Opens a file only once all of it is known to decode, so that no reader fails halfway."""
    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise UserError(f"{path} is over the limit of {MAX_FILE_BYTES // 2**30} GiB. Split it.")
        return path.open(encoding=_checked(path, encoding) if encoding else _detect(path), newline=newline)
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from error


def as_typed(text: str) -> str:
    """Without the differences that nobody sees: blanks at the ends, kinds of space, line end and accent."""
    text = text.strip(BLANKS)
    if "\r" in text:
        text = text.replace("\r\n", "\n").replace("\r", "\n")
    return text if text.isascii() else unicodedata.normalize("NFC", text.replace("\u00a0", " "))


def _detect(path: Path) -> str:
    with path.open("rb") as file:
        start = file.read(4096)
    for mark, encoding in _MARKS:
        if start.startswith(mark):
            return _checked(path, encoding)
    if start.startswith(_NOT_TEXT):
        raise UserError(f"{path} is not a text file. Check that its name ends as its format requires.")
    if start[1::2].count(0) > len(start) / 4:
        return _checked(path, "utf-16-le")
    if start[::2].count(0) > len(start) / 4:
        return _checked(path, "utf-16-be")
    if _first_bad_line(path, "utf-8") is None:
        return "utf-8"
    if _is_mostly_utf8(path):
        return _checked(path, "utf-8")
    _checked(path, "cp1252")
    say(f"{path} is not UTF-8, so it is read as Windows-1252. If its letters look wrong, save it as UTF-8.")
    return "cp1252"


def _checked(path: Path, encoding: str) -> str:
    try:
        "".encode(encoding)
    except LookupError as error:
        raise UserError(f"Unknown encoding {encoding!r}. Use a name such as utf-8 or cp1251.") from error
    if (line := _first_bad_line(path, encoding)) is not None:
        name = encoding.removesuffix("-sig").upper()
        raise UserError(f"{path}, line {line}, is not valid {name} text. Save the file again as UTF-8.")
    return encoding


def _first_bad_line(path: Path, encoding: str) -> int | None:
    decoder = codecs.getincrementaldecoder(encoding)()
    line = 1
    with path.open("rb") as file:
        try:
            while chunk := file.read(_CHUNK):
                line += decoder.decode(chunk).count("\n")
            decoder.decode(b"", final=True)
        except UnicodeError as error:
            before = error.object[: error.start] if isinstance(error, UnicodeDecodeError) else b""
            return line + before.count(b"\n")
    return None


def _is_mostly_utf8(path: Path) -> bool:
    """A damaged UTF-8 file would be garbled throughout if it were read as Windows-1252."""
    sound = broken = 0
    with path.open(encoding="utf-8", errors="replace") as file:
        while chunk := file.read(_CHUNK):
            broken += chunk.count("\ufffd")
            sound += len(re.findall("[^\0-\x7f\ufffd]", chunk))
    return sound >= broken
