"""One stage's hold on a run folder: its lock, its settings, and the rule for resuming."""

import json
import shutil
import signal
import sys
import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

from immo.config.loading import Values, flatten
from immo.config.schema import Config
from immo.config.sizes import auto_keys, values_at
from immo.ensemble import Ensemble, open_ensemble
from immo.ensemble.casting import members_of
from immo.ensemble.identity import differences, member_identity, model_differences
from immo.ensemble.setup import Setup, same_base
from immo.runs.folder import Run, exclusive
from immo.tasks import Task
from immo.tasks.loading import built_in_name
from immo.utils import processes
from immo.utils.errors import UserError
from immo.utils.files import Record, files_digest, write_atomically
from immo.utils.seeding import derive_seed
from immo.utils.terminal import say

Name = Literal["prep", "sft", "ppo"]

# These may differ when a stage resumes: they lengthen it, or change only its speed and memory.
_MAY_CHANGE = {
    "prep": {"limit", "width", "min_accepted", "patience"},
    "sft": {"epochs", "micro_batch_tokens"},
    "ppo": {"epochs", "max_minutes", "micro_batch_tokens", "max_kl"},
}
_ONLY_FOR_TRAINING = {"lora", "train_vision"}


@dataclass
class Stage:
    name: Name
    run: Run
    ensemble: Ensemble
    interrupted: int = 0
    _chosen: Values = field(default_factory=dict)

    @property
    def config(self) -> Config:
        return self.ensemble.config

    def fit(self) -> None:
        """Chooses the `auto` settings. A run keeps its `quantize`, and a stage that resumes all its sizes."""
        keys = auto_keys(self.config)
        stored = values_at(self.run.config, keys) if self.run.exists else {}
        kept = {key: value for key, value in stored.items() if key.endswith(".quantize")}
        if self._has_progress():  # immo 0.1.0 recorded no `chosen`: its config holds the numbers.
            kept = stored | self.run.stage(self.name).get("chosen", {})
        self.ensemble.choose(kept)
        self.ensemble.fit(self.name)
        self._chosen = processes.gather(values_at(self.config, keys) | kept)[0]
        self.ensemble.choose(self._chosen)

    def begin(self, task: Task | None = None, inputs: Iterable[Path] = ()) -> None:
        """Record the settings, or refuse those that differ from the ones this stage began with."""
        self._refuse_to_overwrite()
        self._refuse_another_hold_out()
        files = [*inputs, Path(task.name)] if task else inputs
        settings = self._settings() | {"the files it reads": files_digest(files)}
        if task and not built_in_name(task.name) and Path(task.name).is_dir():
            settings["the photos it reads"] = derive_seed(*(example.id for example in task.examples))
        before = self.run.stage(self.name).get("settings", settings)
        if "eval.choose" in settings:  # immo 0.1.0 did not record it.
            before.setdefault("eval.choose", settings["eval.choose"])
        if self._has_progress() and (changed := differences(before, settings)):
            raise UserError(
                f"{self.name} in {self.run.path} began with other settings:"
                + _listed(changed, before, settings)
                + f"\nRestore them to resume, or start anew with --out NEW --from {self.run.path}."
            )
        if limit := getattr(self.config, self.name).limit:
            say(f"{self.name}: a sample of at most {limit} ({self.name}.limit)")
        processes.gather(None)
        if processes.is_main_process():
            self.run.save_config(self._config_to_store(task))
            self.run.update_stage(
                self.name,
                settings=settings,
                chosen=self._chosen,
                finished=False,
                task=task and _located(task.name),
            )

    def finish(self, summary: Record) -> None:
        if processes.is_main_process():
            self.run.update_stage(self.name, finished=True, summary=summary)
        processes.gather(None)

    def announce(self, members: Sequence[str]) -> None:
        models = ", ".join(f"{name} is {self.ensemble.setup.resolve(name)[0].label}" for name in members)
        say(f"{self.name}: {models}")

    def is_interrupted(self) -> bool:
        """Whether any rank was signalled. All ranks must ask together."""
        if number := max(processes.gather(self.interrupted)):
            self.interrupted = number
        return bool(number)

    def leave_if_interrupted(self) -> None:
        if self.is_interrupted():
            say(f"{self.name} is saved. The same command resumes it.")
            sys.exit(128 + self.interrupted)

    def _refuse_to_overwrite(self) -> None:
        anew = f"To train again, use --out NEW --from {self.run.path}."
        if self.run.stage(self.name).get("members") and not self._has_checkpoint(self.name):
            raise UserError(f"{self.run.path} has {self.name} weights, but no checkpoint to resume. {anew}")
        longer = (
            self.name == "sft"
            and self.run.stage("sft")
            and self.run.config.sft.epochs != self.config.sft.epochs
        )
        if longer and self._has_checkpoint("ppo"):
            raise UserError(f"PPO in {self.run.path} began from its SFT weights, so they must stay. {anew}")

    def _refuse_another_hold_out(self) -> None:
        """A run stores one `data` section, by which eval keeps clear of the rows that it trained on."""
        if self.name == "prep" or not (self.run.stage("prep") or self.run.stage("sft")):
            return
        stored = self.run.config
        if not built_in_name(stored.prep.task) and stored.data.hold_out != self.config.data.hold_out:
            raise UserError(
                f"The warm-up held out rows of {stored.prep.task} by {stored.data.hold_out}. "
                "Keep those settings of `data`, or eval could score rows that were trained on."
            )

    def _has_checkpoint(self, name: Name) -> bool:
        return any(self.run.path.glob(f"checkpoints/{name}/step-*"))

    def _has_progress(self) -> bool:
        kept = [self.run.path / "lessons.jsonl", self.run.dialogues] if self.name == "prep" else []
        return any(file.exists() and file.stat().st_size for file in kept) or self._has_checkpoint(self.name)

    def _settings(self) -> Values:
        config, society = self.config, self.ensemble.society()
        setup, teacher = self.ensemble.setup, config.prep.teacher
        outsider = {"prep": teacher, "ppo": config.eval.judge}.get(self.name)
        speakers = [*members_of(setup, society), outsider]
        members = {
            name: member_identity(setup, name, speaks=name in speakers)
            for name in config.members
            if name != teacher or name == outsider
        }
        if self.name == "prep":
            members = {
                n: {k: v for k, v in m.items() if k not in _ONLY_FOR_TRAINING} for n, m in members.items()
            }
        values = {
            self.name: getattr(config, self.name).model_dump(
                exclude=_MAY_CHANGE[self.name], exclude_defaults=True
            ),
            "seed": config.seed,
            "society": config.society,
            "societies": {society.name: config.societies.get(society.name, {})},
            "cast": config.cast,
            "tools": config.tools.model_dump(exclude_defaults=True),
            "members": members,
            "data": {}
            if self.name == "sft"
            else config.data.model_dump(exclude={"path", "images", "choices"}, exclude_defaults=True),
        }
        if self.name == "ppo" and config.ppo.validation_size:
            values["eval"] = {"choose": config.eval.choose}  # Accuracies compare only under one.
        if self.name == "ppo" and config.eval.judge:
            values["judge"] = config.eval.judge
        return flatten(json.loads(json.dumps(values)))

    def _config_to_store(self, task: Task | None) -> Config:
        """Other stages keep the settings that they ran with."""
        others = [name for name in _MAY_CHANGE if name != self.name and self.run.stage(name)]
        if "sft" in others and self.name == "ppo":  # Also when inherited: it says what the weights have seen.
            others.append("prep")
        kept: dict[str, Any] = {name: getattr(self.run.config, name) for name in others}
        data = self.config.data.model_copy(update=self._question_and_classes(task))
        return self.config.model_copy(update=kept | {"data": data})

    def _question_and_classes(self, task: Task | None) -> Values:
        """Of labelled photos. They are stored for when an image comes alone. SFT has them from prep."""
        data = self.config.data
        if not task:
            prepared = self.run.config.data if self.run.stage("prep") else data
            return {"question": prepared.question, "choices": prepared.choices} if prepared.question else {}
        found = {e.problem.choices for e in task.examples if e.problem.question == data.question}
        return {"choices": found.pop()} if len(found) == 1 and not data.choices else {}


@dataclass(frozen=True)
class Request:
    """What the user asked of a stage. Without `config`, the run's own is used, or else that of `source`."""

    out: Path
    config: str | Path | None = None
    source: Path | None = None
    cast: Path | None = None
    changes: Values | None = None
    overrides: Sequence[str] = ()
    trust: bool = False

    def ensemble(self) -> Ensemble:
        stored = None if self.config else self.out if Run(self.out).exists else self.source
        return open_ensemble(
            self.config,
            stored,
            "base",
            cast=self.cast,
            overrides=self.overrides,
            changes=self.changes,
            trust=self.trust,
        )


@contextmanager
def open_stage(name: Name, request: Request) -> Iterator[Stage]:
    run, ensemble = Run(request.out), request.ensemble()
    ensemble.society()
    with exclusive(run.path):
        if request.source and name != "prep":
            _inherit(run, Run.open(request.source), name)
        if name == "ppo" and ensemble.config.ppo.start == "sft":
            ensemble.setup = replace(ensemble.setup, weights=_warmed_weights(run, ensemble.setup))
        ensemble.reproducible = True
        stage = Stage(name, run, ensemble)
        stage.fit()
        with _catching_signals(stage):
            yield stage


def _listed(changed: Sequence[str], then: Values, now: Values) -> str:
    lines = [f"\n  {key}: was {then.get(key)!r}, is {now.get(key)!r}" for key in changed]
    if any(key.endswith(".revision") and then.get(key) for key in changed):
        lines.append("\nFor the old revision, set `model` to its folder: `hf download --revision`.")
    return "".join(lines)


def _warmed_weights(run: Run, setup: Setup) -> dict[str, Path]:
    config = setup.config
    if not run.stage("sft").get("finished"):
        raise UserError(
            f"{run.path} has no finished SFT to start from. Run `immo sft` (make sft) first, "
            "name another run with --from, or --set ppo.start=base."
        )
    weights = {name: path for name, path in run.weights("sft").items() if name in config.members}
    for name in weights:
        warmed, wanted = run.config.members[name], config.members[name]
        reseeded = (
            wanted.lora and wanted.build and wanted.build.seed is None and run.config.seed != config.seed
        )
        same, details = same_base(warmed, wanted), ""
        # Without an adapter, SFT's folder is the whole model, and its origin may since have gone.
        if warmed.model and wanted.model and wanted.is_local and (wanted.lora or not same):
            then = {f"members.{name}.model": warmed.model} | run.stage("sft")["settings"]
            now = flatten(member_identity(setup, name), f"members.{name}.")
            details = _listed(model_differences(then, now, name), then, now)
            same = not details
        if reseeded or not same or warmed.lora != wanted.lora:
            raise UserError(
                f"members.{name} is not the model and adapter that SFT warmed. Use that run's config."
                + details
            )
    return weights


def _inherit(run: Run, source: Run, name: Name) -> None:
    """Copy the stage before this one, so that the new run stands alone."""
    earlier = "prep" if name == "sft" else "sft"
    if not source.stage(earlier).get("finished"):
        raise UserError(f"--from {source.path} has no finished {earlier}. Finish it there first.")
    if processes.is_main_process() and not run.stage(earlier):
        for item in ("dialogues.jsonl", "lessons.jsonl", "images") if earlier == "prep" else ("sft",):
            if (source.path / item).is_dir():
                shutil.copytree(source.path / item, run.path / item, dirs_exist_ok=True)
            elif (source.path / item).exists():
                write_atomically(run.path / item, (source.path / item).read_bytes())
        run.save_config(source.config)
        run.update_stage(earlier, **source.stage(earlier), source=str(source.path.absolute()))
    processes.gather(None)
    if run.stage(earlier).get("source") != str(source.path.absolute()) and not run.path.samefile(source.path):
        raise UserError(f"{run.path} already has another {earlier}. Drop --from, or choose a new --out.")


def _located(task: str) -> str:
    return str(Path(task).absolute()) if Path(task).exists() else task


@contextmanager
def _catching_signals(stage: Stage) -> Iterator[None]:
    def catch(number: int, _: object) -> None:
        if stage.interrupted and number == signal.SIGINT:
            raise KeyboardInterrupt
        stage.interrupted = number
        say("Saving once this step ends. Another Ctrl-C leaves at once.")

    numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    before = {number: signal.signal(number, catch) for number in numbers}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
