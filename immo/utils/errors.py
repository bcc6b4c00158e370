"""Mistakes that the user can mend, and how they are worded."""

import difflib
import importlib
from collections.abc import Iterable
from types import ModuleType


class UserError(Exception):
    """Names a cause and its cure. The command line prints it without a traceback and exits 2."""


def unknown(what: str, name: str, known: Iterable[str]) -> str:
    options = sorted(known)
    nearest = difflib.get_close_matches(name, options, n=1, cutoff=0.5)
    cure = f"Did you mean {nearest[0]!r}?" if nearest else f"Known: {', '.join(options) or 'none'}."
    return f"Unknown {what} {name!r}. {cure}"


def import_extra(module: str, extra: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise UserError(
            f"{module} is needed for this but cannot be imported ({error}). "
            f'In your clone of immo, run: pip install ".[{extra}]"'
        ) from error
