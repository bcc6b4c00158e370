"""The process that `maths.py` starts. For each line `[key, reply, seconds]` it prints true or false."""

import faulthandler
import json
import logging
import os
import signal
import sys
import warnings
from typing import Any

import sympy
from latex2sympy2_extended import NormalizationConfig, latex2sympy
from math_verify import verify
from math_verify.grader import should_treat_as_complex
from sympy.parsing import sympy_parser

# Removing units would also remove the variable from `2m` or `x+h`.
_CLEANING = NormalizationConfig(malformed_operators=True, nits=True, boxed="none", units=False)


def numeral(text: str, *_: Any, **__: Any) -> Any:
    """Stands in for sympy's reader of strings, which runs them with `eval`."""
    return sympy.Integer(int(text)) if text.lstrip("-").isdigit() else sympy.Float(text)


def same(key: str, said: str) -> bool:
    """math-verify's `parse` is left out: it picks any formula out of a text, and hands some to `eval`."""
    real = not should_treat_as_complex(f"{key} {said}")
    try:
        right, given = (latex2sympy(t, is_real=real, normalization_config=_CLEANING) for t in (key, said))
    except Exception:  # The parser raises no narrower class.
        return False
    return bool(verify(right, given, timeout_seconds=None))


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the parent.
    logging.disable()
    warnings.simplefilter("ignore")
    sympy_parser.parse_expr = numeral
    same(r"\frac{x+1}{2}", "0.5x+0.5")  # The first comparison is slow, and must not count against a reply.
    print("ready", flush=True)
    with open(os.devnull, "w") as nowhere:  # noqa: PTH123
        for line in sys.stdin:
            key, said, seconds = json.loads(line)
            # This ends the process from a thread that needs no interpreter lock, even if the parent is gone.
            faulthandler.dump_traceback_later(seconds, exit=True, file=nowhere)
            verdict = same(key, said)
            faulthandler.cancel_dump_traceback_later()
            print(json.dumps(verdict), flush=True)


if __name__ == "__main__":
    main()
