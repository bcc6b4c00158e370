"""The whole configuration: presets, users' YAML files and `--set` overrides."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import ValidationError, model_validator

from immo.agents.settings import MemberSettings
from immo.errors import UserError, unknown
from immo.evaluation.settings import EvalSettings
from immo.settings import Settings
from immo.tasks.settings import DataSettings
from immo.training.settings import CheckpointSettings, PpoSettings, PrepSettings, SftSettings
from immo.yaml_files import dump_yaml, parse_yaml, read_yaml

Values = dict[str, Any]

_PACKAGE = Path(__file__).parent
# The wheel carries the presets inside the package; a checkout has them beside it.
PRESETS = _PACKAGE / "presets" if (_PACKAGE / "presets").is_dir() else _PACKAGE.parent / "configs"
_SOURCES = {"model", "build", "run", "person", "society"}


class Config(Settings):
    version: Literal[1] = 1
    """The format of this file."""
    seed: int = 0
    """Seeds sampling, shuffling, splits and new weights."""
    members: dict[str, MemberSettings] = {}  # noqa: RUF012
    """Who can speak, by name."""
    society: str = "monologue"
    """A built-in society, or your own `file.py:function`."""
    societies: dict[str, dict[str, Any]] = {}  # noqa: RUF012
    """Each society's settings, under its name."""
    cast: dict[str, str | list[str]] = {}  # noqa: RUF012
    """Role to member(s). Other roles go to the member of their name, else to `observer` or `reasoner`."""
    data: DataSettings = DataSettings()
    prep: PrepSettings = PrepSettings()
    sft: SftSettings = SftSettings()
    ppo: PpoSettings = PpoSettings()
    eval: EvalSettings = EvalSettings()
    checkpoint: CheckpointSettings = CheckpointSettings()
    wandb: str | None = None
    """Also send metrics to this wandb project."""

    @model_validator(mode="after")
    def _names_are_members(self) -> Self:
        for name in self.members:
            if not name.replace("-", "").replace("_", "").isalnum():
                raise ValueError(f"The member name {name!r} may hold only letters, digits, - and _.")
        named = [*(self.sft.members or ()), *(self.ppo.members or ())]
        for cast in (self.cast, *(member.cast for member in self.members.values())):
            for entry in cast.values():
                named += [entry] if isinstance(entry, str) else entry
        for name in named:
            if name not in self.members:
                raise ValueError(unknown("member", name, self.members))
        return self

    def to_yaml(self) -> str:
        return dump_yaml(self.model_dump(mode="json"))


def load_config(source: str | Path, overrides: Sequence[str] = ()) -> Config:
    return validate(merge(read_values(source), parse_overrides(overrides)))


def read_values(source: str | Path, _seen: tuple[Path, ...] = ()) -> Values:
    """A preset's or file's values. `extends: NAME|FILE` lays them over another's."""
    presets = {path.stem: path for path in PRESETS.glob("*.yaml")}
    path = presets.get(str(source)) or Path(source).expanduser()
    if not path.is_file():
        raise UserError(f"{unknown('preset or config file', str(source), presets)}")
    if path.resolve() in _seen:
        raise UserError(f"{path} extends itself. Remove one `extends`.")
    values = read_yaml(path)
    if (parent := values.pop("extends", None)) is None:
        return values
    parent = str(parent) if str(parent) in presets else path.parent / str(parent)
    return merge(read_values(parent, (*_seen, path.resolve())), values)


def parse_overrides(overrides: Sequence[str]) -> Values:
    values: Values = {}
    for override in overrides:
        key, equals, text = override.partition("=")
        if not equals or not key.strip():
            raise UserError(f"--set {override!r} is not key=value. Write, for example, --set ppo.epochs=4.")
        value = parse_yaml(text, f"--set {key}")
        for part in reversed(key.strip().split(".")):
            value = {part: value}
        values = merge(values, value)
    return values


def merge(base: Mapping[str, Any], changes: Mapping[str, Any], _path: tuple[str, ...] = ()) -> Values:
    merged = dict(base)
    if len(_path) == 2 and _path[0] == "members" and any(changes.get(key) for key in _SOURCES):
        # A member's new source replaces its old one.
        replaced = _SOURCES - changes.keys()
        merged = {key: value for key, value in merged.items() if key not in replaced}
    for key, value in changes.items():
        both_nested = isinstance(value, Mapping) and isinstance(merged.get(key), Mapping)
        merged[key] = merge(merged[key], value, (*_path, key)) if both_nested else value
    return merged


def validate(values: Mapping[str, Any]) -> Config:
    version = values.get("version", 1)
    if isinstance(version, int) and version > 1:
        raise UserError(f"This config has format version {version}. Upgrade immo to read it.")
    try:
        return Config.model_validate(dict(values))
    except ValidationError as error:
        faults = [
            f"{'.'.join(map(str, fault['loc'])) or 'config'}: {fault['msg'].removeprefix('Value error, ')}"
            for fault in error.errors()
        ]
        raise UserError("The configuration is not valid.\n  " + "\n  ".join(faults)) from error


def flatten(values: Mapping[str, Any], prefix: str = "") -> Values:
    flat: Values = {}
    for key, value in values.items():
        flat |= flatten(value, f"{prefix}{key}.") if isinstance(value, Mapping) else {prefix + key: value}
    return flat
