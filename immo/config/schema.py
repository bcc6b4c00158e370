"""The whole configuration."""

from collections.abc import Container
from typing import Any, Literal, Self

from pydantic import model_validator

from immo.config.base import Auto, Settings
from immo.config.data import DataSettings
from immo.config.episode import EpisodeSettings, ToolSettings
from immo.config.evaluation import EvalSettings
from immo.config.members import MemberSettings
from immo.config.training import CheckpointSettings, PpoSettings, PrepSettings, SftSettings
from immo.utils.errors import unknown
from immo.utils.yaml_files import dump_yaml


def is_member_name(name: str) -> bool:
    return name.replace("-", "").replace("_", "").isalnum()


def _is_auto(name: str, value: object) -> bool:
    return isinstance(value, Auto) or (name, value) == ("quantize", "auto")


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
    """Which members play each role. Default: the member of that name, or else `observer` or `reasoner`."""
    episode: EpisodeSettings = EpisodeSettings()
    tools: ToolSettings = ToolSettings()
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
        for name, member in self.members.items():
            if not is_member_name(name):
                raise ValueError(f"The member name {name!r} may hold only letters, digits, - and _.")
            if not member.run and (member.stage or member.member):
                raise ValueError(
                    f"members.{name}.{'stage' if member.stage else 'member'} chooses within the run that "
                    f"members.{name}.run names. Set that too. For all members of a run, use --stage."
                )
        named = [*(self.sft.members or ()), *(self.ppo.members or ()), *filter(None, [self.eval.judge])]
        named += self.prep.cast.values()
        for cast in (self.cast, *(member.cast for member in self.members.values())):
            for entry in cast.values():
                named += [entry] if isinstance(entry, str) else entry
        for name in named:
            if name not in self.members:
                raise ValueError(unknown("member", name, self.members))
        return self

    def auto_values(self, keys: Container[str] | None = None) -> dict[str, Any]:
        """The present value of each setting that is left on `auto`, or else of those with these keys."""
        sections = {f"members.{name}": member for name, member in self.members.items()} | dict(self)
        return {
            f"{prefix}.{name}": int(value) if isinstance(value, Auto) else value
            for prefix, section in sections.items()
            for name, value in (section if isinstance(section, Settings) else ())
            if (_is_auto(name, value) if keys is None else f"{prefix}.{name}" in keys)
        }

    def with_chosen(self, chosen: dict[str, Any]) -> Self:
        """Only `auto` settings change. A size is still written as `auto`, and `quantize` as its value."""
        config = self
        for key in self.auto_values().keys() & chosen.keys():
            value = chosen[key] if key.endswith(".quantize") else Auto(chosen[key])
            config = config.changed(key, value)
        return config

    def changed(self, key: str, value: Any) -> Self:
        """With one setting replaced by its dotted key. Nothing is validated, so chosen sizes stay."""

        def within(section: Any, name: str, *rest: str) -> Any:
            update = {name: within(dict(section)[name], *rest) if rest else value}
            return section | update if isinstance(section, dict) else section.model_copy(update=update)

        config: Self = within(self, *key.split("."))
        return config

    def to_share(self) -> dict[str, Any]:
        """As JSON, without the endpoints' `extra_body`, in which some services take a key."""
        return self.model_dump(mode="json", exclude={"members": {"__all__": {"endpoint": {"extra_body"}}}})

    def to_yaml(self) -> str:
        return dump_yaml(self.model_dump(mode="json"))
