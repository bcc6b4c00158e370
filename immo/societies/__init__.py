"""The built-in societies: `name-of-it` is the async function `name_of_it` in the module `name_of_it`."""

import difflib
import importlib
import inspect
import pkgutil
from collections.abc import Awaitable, Callable
from functools import cache
from typing import Any

from immo.errors import UserError, unknown
from immo.plugins import load_function, names_a_file
from immo.terminal import say

SocietyFunction = Callable[..., Awaitable[Any]]


@cache
def built_in() -> dict[str, SocietyFunction]:
    found: dict[str, SocietyFunction] = {}
    for module in pkgutil.iter_modules(__path__):
        function = getattr(importlib.import_module(f"{__name__}.{module.name}"), module.name, None)
        if inspect.iscoroutinefunction(function):
            found[module.name.replace("_", "-")] = function
    return found


def find_society(name: str) -> SocietyFunction:
    if names_a_file(name):
        return load_function(name)
    if name not in built_in():
        raise UserError(f"{unknown('society', name, built_in())} For your own, write file.py:function.")
    return built_in()[name]


@cache
def warn_of_misspelt_role(role: str, roles: tuple[str, ...]) -> None:
    """Once, and no refusal: one cast serves every society that a config is used with."""
    known = {name for function in built_in().values() for name in inspect.signature(function).parameters}
    if role not in {*known, *roles} and (nearest := difflib.get_close_matches(role, roles, n=1)):
        say(f"Warning: cast.{role} is no role of this society. Did you mean {nearest[0]!r}?", "yellow")
