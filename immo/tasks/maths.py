"""Formulas, compared by math-verify in a process of its own.

Its own time limit is a signal, which works only on the main thread and cannot stop one long multiplication.
"""

import atexit
import json
import re
import subprocess
import sys
import threading
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

from immo.utils.errors import UserError

SECONDS = 5
"""A comparison that takes longer finds the reply wrong."""
MAX_CHARACTERS = 500

_FUNCTIONS = "sqrt|sin|cos|tan|cot|sec|csc|log|ln|exp|pi|inf|oo"
_ONLY_IN_FORMULAS = re.compile(r"\\(?!text)[a-z]{2,}|\^|_\{|[\w)] ?\* ?[\w(]")
_NOT_WORDS = re.compile(rf"(?<![a-z])(?:{_FUNCTIONS})(?![a-z])|(?<=\d)[a-z]{{2}}(?![a-z])")
_SIGNS = re.compile("[+*=<>\u00d7\u00f7\u221a\u03c0\u221e\u2264\u2265\u00b2\u00b3\u00b1]")
_SIGNS_OF_TEXT_TOO = re.compile(r"[-\u2212/!(\[{|]|\d[a-z]")
_DATE_OR_CODE = re.compile(r"[\d ()+]*\d(?:-\d+)+|\d+(?:/\d+){2,}|[A-Z]-\d+|[A-Z]/[A-Z]|\(\d+\) [\d -]+")
_SPELLINGS = str.maketrans(
    {"\u2212": "-", "\u00d7": "*", "\u00b7": "*", "\u00f7": "/", "\u00b2": "^2", "\u00b3": "^3", "$": ""}
    | {"\u03c0": r"\pi ", "\u221e": r"\infty ", "\u2264": r"\le ", "\u2265": r"\ge ", "\u222a": r"\cup "}
    | {"\u00b0": r"^\circ "}
)
_REWRITES = (
    (r"(?:\u221a|(?<![\\a-z])sqrt) ?(?:\(([^()]*)\)|\{([^{}]*)\}|([\d.]+|[a-z]))", r"\\sqrt{\1\2\3}"),
    (r"(?<![\\a-z])(sin|cos|tan|cot|sec|csc|log|ln|exp|pi)(?![a-z])", r"\\\1 "),
    (r"(?<![\\a-z])(?:inf|oo)(?![a-z])", r"\\infty "),
    (r"\*\*", "^"),
    (r"\^(?:\(([^()]*)\)|(-?\d+))", r"^{\1\2}"),
    (r"(?<=\S)(?:\\[, ]| )*\\(?:text|mbox)\{ [a-z ]+\}(?:\^\{?\d\}?)?$", ""),
)


def is_formula(key: str) -> bool:
    """`x-y` and `[0,1)` are, but `T-shirt` and `2020-01-05` are not."""
    if _ONLY_IN_FORMULAS.search(key):
        return True
    longest_word = max(map(len, re.findall(r"[^\W\d_\u03c0]+", _NOT_WORDS.sub("", key))), default=0)
    if _SIGNS.search(key):
        return longest_word <= 3
    return longest_word <= 1 and bool(_SIGNS_OF_TEXT_TOO.search(key)) and not _DATE_OR_CODE.fullmatch(key)


def same_formula(key: str, said: str) -> bool:
    if max(len(key), len(said)) > MAX_CHARACTERS:
        return key.split() == said.split()
    key, said = _as_latex(key), _as_latex(said)
    if key.replace(" ", "").lower() == said.replace(" ", "").lower():
        return True
    # math-verify drops primes, and would take a function for its derivative.
    return key.count("'") == said.count("'") and _verified(key, said)


def _as_latex(text: str) -> str:
    text = text.replace("\\$", "").translate(_SPELLINGS).strip(" .")
    for pattern, replacement in _REWRITES:
        text = re.sub(pattern, replacement, text)
    return text


class _Worker:
    """Started at the first comparison, and again after one that ran out of time."""

    def __init__(self) -> None:
        self._process: subprocess.Popen[str] | None = None
        self._lock = threading.Lock()
        atexit.register(self._stop)

    def compare(self, key: str, said: str) -> bool:
        with self._lock:
            verdict = ""
            try:
                verdict = self._ask(json.dumps([key, said, SECONDS]))
            finally:
                if not verdict:
                    self._stop()
            return verdict == "true\n"

    def _ask(self, request: str) -> str:
        fresh = self._process is None or self._process.poll() is not None
        if fresh:
            self._stop()
            script = Path(__file__).with_name("maths_worker.py")
            self._process = subprocess.Popen(
                [sys.executable, "-P", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
            )
        assert self._process and self._process.stdin and self._process.stdout
        if fresh and not self._process.stdout.readline():
            raise UserError("math-verify did not start, so formulas cannot be scored. Install immo again.")
        print(request, file=self._process.stdin, flush=True)
        return self._process.stdout.readline()

    def _stop(self) -> None:
        if self._process:
            self._process.kill()
            with suppress(OSError):
                self._process.communicate()
            self._process = None


_verified = lru_cache(maxsize=4096)(_Worker().compare)
