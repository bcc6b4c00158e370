"""A debate's characters and topics: their form, and the built-in ones."""

from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Annotated, Any

from pydantic import BeforeValidator, ValidationError, field_validator

from immo.config.base import Settings
from immo.utils.errors import unknown
from immo.utils.yaml_files import read_yaml


class Principle(Settings):
    critique: str
    """Asks the character to find a fault in its draft."""
    revision: str
    """Asks the character to write the draft again."""


class Character(Settings):
    name: str
    """The character plays the role `speaker/<name>`."""
    persona: str
    """Its system prompt."""
    principles: tuple[Principle, ...] = ()
    """Applied to each draft, in order."""

    @field_validator("name")
    @classmethod
    def _fits_a_role(cls, name: str) -> str:
        if not name.strip() or set(name) & set("/#\n"):
            raise ValueError("A name must be one line, without / or #")
        return name


class Topic(Settings):
    text: str
    characters: tuple[str, ...] = ("inventor", "analyst", "contrarian")
    """Who debates it, unless the settings say."""


class Library(Settings):
    characters: tuple[Character, ...]
    topics: dict[str, Topic]


@cache
def library() -> Library:
    return Library.model_validate(read_yaml(Path(__file__).with_suffix(".yaml")))


def find_characters(entries: Any) -> tuple[Character, ...]:
    """From built-in characters' names and whole characters, in any mix."""
    if isinstance(entries, str) or not isinstance(entries, Sequence) or not entries:
        raise ValueError("List at least one character, such as [inventor, contrarian]")
    found = tuple(_character(entry, place) for place, entry in enumerate(entries, 1))
    names = [character.name for character in found]
    if twice := [name for name in names if names.count(name) > 1]:
        raise ValueError(f"Two characters are called {twice[0]!r}. Give each a name of its own")
    return found


Characters = Annotated[tuple[Character, ...], BeforeValidator(find_characters)]


def _character(entry: Any, place: int) -> Character:
    if isinstance(entry, str):
        built_in = {character.name: character for character in library().characters}
        if entry not in built_in:
            raise ValueError(f"{unknown('character', entry, built_in)} Your own needs a name and a persona")
        return built_in[entry]
    try:
        return Character.model_validate(entry)
    except ValidationError as error:
        fault = error.errors()[0]
        where = ", ".join([f"character {place}", *(part for part in fault["loc"] if isinstance(part, str))])
        raise ValueError(f"{where}: {fault['msg'].removeprefix('Value error, ').rstrip('.')}") from error
