"""A study is a table of rows. Each row is trained once and scored once, and the same command resumes."""

import argparse
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import ClassVar, Literal

from benchmarks.outcomes import save_row
from benchmarks.steps import finished_steps, keep_settings, step
from immo.config.loading import parse_overrides
from immo.data import Task
from immo.ensemble import Ensemble, open_ensemble
from immo.evaluation import eval_folder, evaluate
from immo.evaluation.folder import EvalFolder
from immo.training import pipeline
from immo.training.stage import Request
from immo.utils.errors import UserError


@dataclass(frozen=True)
class Row:
    """start: the row whose run it trains on or, if it has no `stage`, scores under its own `settings`."""

    label: str
    settings: Sequence[str] = ()
    stage: Literal["sft", "ppo"] | None = "sft"
    start: str | None = None
    swap_images: bool = False


@dataclass(frozen=True)
class Study(ABC):
    rows: ClassVar[Mapping[str, Row]]
    out: Path
    overrides: Sequence[str]
    split: str = "val"
    limit: int | None = None
    seed: int = 0

    @abstractmethod
    def config_file(self, name: str) -> Path: ...

    @abstractmethod
    def task(self, ensemble: Ensemble) -> Task: ...

    def changes(self, name: str) -> list[str]:
        return [*self.overrides, f"seed={self.seed}", *self.rows[name].settings]

    def train(self, name: str) -> Path | None:
        """The run that the row scores, if it has one."""
        row = self.rows[name]
        source = self.train(row.start) if row.start else None
        if not row.stage:
            return source
        out = self.out / f"{name}-{self.seed}"
        request = Request(out, self.config_file(name), source, overrides=self.changes(name))
        step(self.out, f"train-{out.name}", lambda: getattr(pipeline, row.stage)(request))
        return out

    def cost(self, name: str) -> int:
        """CPU seconds of training, with those of the runs that it takes weights from."""
        row, run = self.rows[name], self.train(name)
        own = finished_steps(self.out)[f"train-{run.name}"]["cpu_seconds"] if run and row.stage else 0
        return own + (self.cost(row.start) if row.start else 0)

    def ensemble(self, name: str) -> Ensemble:
        row = self.rows[name]
        if run := self.train(name):
            return open_ensemble(run=run, overrides=() if row.stage else row.settings)
        return open_ensemble(self.config_file(name), overrides=self.changes(name))

    def play(self, name: str, ensemble: Ensemble, task: Task) -> EvalFolder:
        row = self.rows[name]
        parent = None if row.stage else self.out / "evals"
        folder = eval_folder(ensemble, task, ensemble.society(), swap_images=row.swap_images, parent=parent)
        if evaluate(ensemble, task, folder=folder, swap_images=row.swap_images)["incomplete"]:
            raise UserError(f"Some episodes failed: see {folder}. The same command tries them again.")
        return EvalFolder(folder)

    def findings(self, task: Task, played: EvalFolder) -> dict:
        """What the row's file holds beside its scores."""
        return {}

    def measure(self, name: str, results: Path) -> None:
        row = self.rows[name]
        is_same_in_every_seed = not row.stage and not row.start
        if (results / f"{name}-{self.seed}.json").exists() or (self.seed and is_same_in_every_seed):
            return
        ensemble = self.ensemble(name)
        task = self.task(ensemble)
        played = self.play(name, ensemble, task)
        about = {"row": name, "label": row.label, "place": list(self.rows).index(name)}
        scores = {outcome.id: outcome.score for outcome in played.outcomes()}
        save_row(results, about | self.findings(task, played), ensemble.config, scores, self.cost(name))


def study_parser(description: str | None, name: str, rows: Mapping[str, Row]) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--data", type=Path, required=True, help=f"{name}'s folder, or one that holds it.")
    parser.add_argument("--out", type=Path, default=Path("runs") / name.lower())
    parser.add_argument("--results", type=Path, help="For each row's file. Default: OUT/results.")
    parser.add_argument("--split", choices=["val", "test"], default="val", help="Tune on val; test once.")
    parser.add_argument("--limit", type=int, help="Score a seeded sample of this size.")
    parser.add_argument("--rows", nargs="*", choices=rows, default=list(rows))
    parser.add_argument("--seeds", nargs="+", type=int, default=[0])
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    return parser


def results_folder(given: argparse.Namespace) -> Path:
    return (given.results or given.out / "results") / f"{given.split}{given.limit or ''}"


def run_study(study: Study, given: argparse.Namespace, config: str) -> None:
    if "seed" in parse_overrides(study.overrides):
        raise UserError("A study takes its seeds from --seeds. Use that in place of --set seed=N.")
    keep_settings(study.out, config, list(study.overrides))
    for seed in given.seeds:
        seeded = replace(study, seed=seed)
        for name in given.rows:
            seeded.measure(name, results_folder(given))
