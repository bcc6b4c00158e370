"""Functions from users' own files, named as `file.py:function`."""

import importlib.util
import sys
from collections.abc import Callable
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

from immo.utils.errors import UserError, unknown
from immo.utils.seeding import derive_seed


def names_a_file(spec: str) -> bool:
    return spec.endswith(".py") or ".py:" in spec


def load_function(spec: str) -> Callable[..., Any]:
    file, _, name = spec.rpartition(":")
    if not file.endswith(".py") or not name:
        raise UserError(f"{spec!r} names no function. Write it as file.py:function.")
    module = _import(Path(file).expanduser().resolve())
    functions: dict[str, Callable[..., Any]] = {k: v for k, v in vars(module).items() if callable(v)}
    if name not in functions:
        raise UserError(f"{file}: {unknown('function', name, functions)}")
    return functions[name]


@cache
def _import(path: Path) -> ModuleType:
    found = importlib.util.spec_from_file_location(f"immo_plugin_{derive_seed(str(path))}", path)
    if not path.is_file() or found is None or found.loader is None:
        raise UserError(f"There is no file {path}. Check the path before the colon.")
    module = sys.modules[found.name] = importlib.util.module_from_spec(found)
    try:
        found.loader.exec_module(module)
    except Exception as error:
        raise UserError(f"{path} failed on import: {type(error).__name__}: {error}") from error
    return module
