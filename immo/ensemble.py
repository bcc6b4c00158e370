"""The members that a config names, loaded when they first speak."""

import gc
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from immo.agents.endpoint_settings import PACING
from immo.agents.settings import MemberSettings, Stage
from immo.config import Config, Values, flatten, merge, parse_overrides, read_values, validate
from immo.episode import Agent, Episode
from immo.errors import UserError, unknown
from immo.plugins import names_a_file
from immo.runs.files import files_digest
from immo.runs.folder import Run
from immo.runtime import Cast, Job, Runtime, Society
from immo.societies import find_society, warn_of_misspelt_role
from immo.terminal import say

DEFAULT_PRESET = "small"
# These change how fast or where a member runs, not what it is.
PLACEMENT = {"device", "batch_size", "kv_cache_mb", "feature_cache_mb", "gradient_checkpointing"}


@dataclass
class Ensemble:
    """distrusted: code and addresses that only a run folder names. agents: those loaded, or put there."""

    config: Config
    weights: Mapping[str, Path] = field(default_factory=dict)
    run: Run | None = None
    stage: Stage = "base"
    distrusted: frozenset[str] = frozenset()
    trust: bool = False
    agents: dict[str, Agent | Society] = field(default_factory=dict)

    def __contains__(self, name: str) -> bool:
        return name in self.config.members or name in self.agents

    def __getitem__(self, name: str) -> Agent | Society:
        if name not in self.agents:
            self.agents[name] = self._load(name)
        return self.agents[name]

    def society(self, name: str | None = None, **settings: Any) -> Society:
        """The named society, or the configured one, with the config's settings and cast."""
        society = self._society(name or self.config.society, settings, self.config.cast)
        for role in society.cast:
            warn_of_misspelt_role(role.partition("/")[0], society.roles)
        return society

    def play(self, jobs: Iterable[Job], width: int | None = None) -> Iterator[Episode]:
        return Runtime(self).run(jobs, width)

    def unload(self, name: str) -> None:
        self.agents.pop(name, None)
        gc.collect()

    def vouch_for(self, value: str) -> str:
        if value in self.distrusted:
            raise UserError(
                f"The run folder asks to run or contact {value!r}. If you trust the folder, add --trust."
            )
        return value

    def resolve(self, name: str) -> tuple[MemberSettings, Path | None, int]:
        """A member's settings, trained weights and seed, following `run:` to the run that trained it."""
        if name not in self.config.members:
            raise UserError(f"{unknown('member', name, self.config.members)} Add it under `members`.")
        member = self.config.members[name]
        if member.run:
            source = open_ensemble(run=member.run, stage=member.stage, trust=self.trust)
            origin = member.member or name
            if origin in source and source.config.members[origin].run:
                raise UserError(f"{member.run} took {origin} from another run. Name that run itself.")
            settings, weights, seed = source.resolve(origin)
            return settings, self.weights.get(name, weights), seed
        for value in _risks(member.model_dump()):
            self.vouch_for(value)
        return member, self.weights.get(name), self.config.seed

    def fingerprint(self, society: Society) -> dict[str, Any]:
        """All that decides what the society says, as JSON. Loads no model."""
        cast = {m for entry in society.cast.values() for m in ([entry] if isinstance(entry, str) else entry)}
        names = [name for name in self.config.members if name != self.config.prep.teacher or name in cast]
        source = Path(society.function.__code__.co_filename)
        built_in = society.function.__module__.startswith("immo.")
        return {
            "society": society.name,
            "source": files_digest(source.parent.glob("*.py") if built_in else [source]),
            "settings": {key: repr(value) for key, value in society.settings.items()},
            "cast": dict(society.cast),
            "members": {name: self.identity(name) for name in names},
            "seed": self.config.seed,
        }

    def identity(self, name: str) -> dict[str, Any]:
        """What a member is, without how fast or where it runs."""
        member, weights = self.config.members[name], self.weights.get(name)
        if member.run:
            member, weights, _ = self.resolve(name)
        ignored: Any = {**dict.fromkeys(PLACEMENT, True), "endpoint": PACING}
        identity = member.model_dump(mode="json", exclude=ignored, exclude_defaults=True)
        if member.is_local and member.model:
            files = sorted(Path(member.model).glob("*"))
            identity["files"] = [[file.name, file.stat().st_size, file.stat().st_mtime_ns] for file in files]
        return identity | {"weights": files_digest(weights.glob("*.safetensors")) if weights else None}

    def _society(self, name: str, settings: Mapping[str, Any], cast: Cast) -> Society:
        function = find_society(self.vouch_for(name))
        short_name = function.__name__ if names_a_file(name) else name
        return Society(function, {**self.config.societies.get(short_name, {}), **settings}, cast, short_name)

    def _load(self, name: str) -> Agent | Society:
        member, weights, seed = self.resolve(name)
        if member.society:
            return self._society(member.society, member.settings, member.cast)
        if member.kind != "language":
            from immo.agents.maker import load_maker

            return load_maker(name, member, seed)
        if member.person:
            from immo.agents.person import PersonAgent

            return PersonAgent()
        if member.endpoint:
            from immo.agents.endpoint import EndpointAgent

            return EndpointAgent(member)
        from immo.agents.local import LocalAgent

        return LocalAgent(name, member, weights, seed)


def open_ensemble(
    config: str | Path | None = None,
    run: str | Path | None = None,
    stage: Stage | None = None,
    *,
    cast: str | Path | None = None,
    overrides: Sequence[str] = (),
    changes: Values | None = None,
    trust: bool = False,
) -> Ensemble:
    """From a config or a run. A `cast` file, then `changes`, then `overrides` are laid over its values."""
    if config and run:
        raise UserError("Give --config or --run, not both. --set and --cast change a run's settings.")
    if stage not in (None, "base") and not run:
        raise UserError(f"--stage {stage} needs the run that holds those weights. Add --run RUN.")
    given = merge(merge(read_values(cast) if cast else {}, changes or {}), parse_overrides(overrides))
    if not run:
        return Ensemble(validate(merge(read_values(config or DEFAULT_PRESET), given)), trust=trust)

    folder = Run.open(run)
    stored = folder.config
    merged = validate(merge(stored.model_dump(), given))
    stage = stage or folder.latest_stage()
    weights = {
        name: path
        for name, path in folder.weights(stage).items()
        if name in stored.members and same_base(stored.members[name], merged.members[name])
    }
    for name in folder.weights(stage).keys() - weights.keys():
        say(f"Warning: {name} is now another model, so it runs without its {stage} weights.")
    distrusted = set() if trust else _risks(stored.model_dump()) - set(map(str, flatten(given).values()))
    return Ensemble(merged, weights, folder, stage, frozenset(distrusted), trust)


def same_base(a: MemberSettings, b: MemberSettings) -> bool:
    return (a.model, a.build, a.run, a.is_local) == (b.model, b.build, b.run, b.is_local)


def _risks(values: Mapping[str, Any]) -> set[str]:
    flat = flatten(values)
    risks = set()
    for key, value in flat.items():
        if isinstance(value, str) and (names_a_file(value) or key.endswith("endpoint.url")):
            risks.add(value)
        elif key.endswith("trust_remote_code") and value:
            risks.add(str(flat.get(key.removesuffix("trust_remote_code") + "model")))
    return risks
