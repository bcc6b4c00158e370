"""The settings that are left on `auto`, and the values chosen for them."""

from typing import Any, TypeVar

from immo.config.base import Auto, Settings
from immo.config.loading import Values
from immo.config.schema import Config

S = TypeVar("S", bound=Settings)


def auto_keys(config: Config) -> set[str]:
    return {
        f"{prefix}.{name}"
        for prefix, section in _sections(config).items()
        for name, value in section
        if isinstance(value, Auto) or (name == "quantize" and value == "auto")
    }


def with_chosen(config: Config, chosen: Values) -> Config:
    """Only `auto` settings change. A size is still written as `auto`, and `quantize` as what it now is."""
    open_keys = auto_keys(config) & chosen.keys()

    def changed(prefix: str, section: S) -> S:
        values = {name: chosen[key] for name, _ in section if (key := f"{prefix}.{name}") in open_keys}
        return section.model_copy(update={k: v if k == "quantize" else Auto(v) for k, v in values.items()})

    members = {name: changed(f"members.{name}", member) for name, member in config.members.items()}
    others: dict[str, Any] = {
        name: changed(name, part) for name, part in config if isinstance(part, Settings)
    }
    return config.model_copy(update={"members": members, **others})


def values_at(config: Config, keys: set[str]) -> Values:
    found = {f"{prefix}.{name}": value for prefix, part in _sections(config).items() for name, value in part}
    return {
        key: int(value) if isinstance(value, Auto) else value for key, value in found.items() if key in keys
    }


def _sections(config: Config) -> dict[str, Settings]:
    members: dict[str, Settings] = {f"members.{name}": member for name, member in config.members.items()}
    return members | {name: part for name, part in config if isinstance(part, Settings)}
