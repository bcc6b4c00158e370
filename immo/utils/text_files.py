"""Text files in the encodings that people's programs save."""

import re
import unicodedata
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO

import chardet

from immo.utils.errors import UserError
from immo.utils.terminal import say

MAX_FILE_BYTES = 2 * 2**30
BLANKS = " \t\r\n\0\x1a\u00a0\u200b\u3000\ufeff"
CODE_FENCE = re.compile(r"```\w*")


@contextmanager
def open_text(path: Path, encoding: str | None = None, newline: str | None = None) -> Iterator[TextIO]:
    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise UserError(f"{path} is over the limit of {MAX_FILE_BYTES // 2**30} GiB. Split it.")
        with path.open(encoding=(encoding := encoding or _detect(path)), newline=newline) as file:
            yield file
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from error
    except UnicodeError as error:
        raise UserError(
            f"{path} is not valid {encoding} text. Check its suffix, or save it as UTF-8."
        ) from error


def normalize_text(text: str) -> str:
    """Strips the text, and unifies line endings, no-break spaces and the forms of accented letters."""
    text = text.strip(BLANKS).replace("\r\n", "\n").replace("\r", "\n")
    return text if text.isascii() else unicodedata.normalize("NFC", text.replace("\u00a0", " "))


def _detect(path: Path) -> str:
    # All of the file is examined, since its only accent may be on its last line.
    era, content = chardet.EncodingEra.MODERN_WEB, path.read_bytes()
    detected = chardet.detect(content, encoding_era=era, max_bytes=MAX_FILE_BYTES, compat_names=False)
    encoding = detected["encoding"] or "utf-8"  # It names none for short ASCII text with a control character.
    if encoding not in ("ascii", "utf-8", "utf-8-sig"):
        say(f"{path} is read as {encoding}. If its letters look wrong, save it as UTF-8.")
    return encoding
