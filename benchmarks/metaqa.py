"""What the monologue learns from answers alone, on MetaQA: `make metaqa`. The same command resumes."""

import argparse
import json
import math
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from benchmarks.outcomes import save_row, table
from benchmarks.steps import finished_steps, keep_settings, step
from examples.metaqa.dialogues import write, write_calls
from immo import Search
from immo.config.schema import Config
from immo.config.training import for_member
from immo.data import Example, load_task
from immo.ensemble import open_ensemble
from immo.evaluation import eval_folder, evaluate
from immo.evaluation.folder import EvalFolder
from immo.evaluation.problems import task_for
from immo.societies.lookup import INSTRUCTIONS
from immo.societies.prompting import READY
from immo.training import pipeline
from immo.training.stage import Request
from immo.utils.errors import UserError
from immo.utils.files import write_atomically

ROWS = {
    "one-search": "one search, then an answer, untrained",
    "untrained": "the monologue, untrained",
    "sft": "the monologue after SFT on 21 two-hop dialogues",
    "ppo": "then PPO of both members in turn",
    "reasoner": "PPO of the Reasoner alone",
    "observer": "PPO of the Observer alone",
    "long-sft": "SFT for as long as SFT and PPO",
    "rejection": "rejection sampling in place of PPO",
    "tool-sft": "one model with the search tool, after SFT",
    "tool-ppo": "that model after PPO",
    "fewer-sft": "the monologue after SFT on 9 dialogues",
    "fewer-ppo": "then PPO, with the default `loss_type`",
}
STARTS = dict.fromkeys(("ppo", "reasoner", "observer", "rejection"), "sft")
STARTS |= {"tool-ppo": "tool-sft", "fewer-ppo": "fewer-sft"}
UNTRAINED = ("one-search", "untrained")
ONE_HOP_OF_A_KIND = 12


@dataclass(frozen=True)
class Study:
    out: Path
    data: Path
    config_file: str
    overrides: Sequence[str]
    seed: int = 0

    @property
    def config(self) -> Config:
        return open_ensemble(self.config_file, overrides=self.overrides).config

    def changes(self, row: str) -> list[str]:
        """A member that trains alone gets as many problems as both get together."""
        ppo, lookup = self.config.ppo, self.config.societies["lookup"]
        turns = [ppo.members[epoch % len(ppo.members)] for epoch in range(ppo.epochs)]
        size = math.ceil(sum(for_member(ppo.epoch_size, member) for member in turns) / ppo.epochs)
        changes = [*self.overrides, f"seed={self.seed}"]
        if row in UNTRAINED:
            shown = {"examples": True, "instructions": INSTRUCTIONS, "turns": 2 * (row == "untrained")}
            changes += [f"members.{name}.chat_format=auto" for name in ppo.members]
            return [*changes, f"societies.lookup={json.dumps(shown)}"]
        if row.startswith("tool"):
            search = {"search": lookup["documents"], "results": lookup["results"]}
            alone = {"tools": [search], "instructions": "", "examples": False}
            changes += ["society=blind", f"societies.blind={json.dumps(alone)}", "tools.max_calls=2"]
            changes += ["ppo.members=[reasoner]", f"ppo.epoch_size={size}"]
            changes += ["sft.epochs=1"] * (self.data / "one_hop.jsonl").exists()
        if row in ppo.members:
            changes += [f"ppo.members=[{row}]", f"ppo.epoch_size={size}"]
        if row == "rejection":
            changes += ["ppo.recipe=rejection"]
        if row == "long-sft":
            factor, epochs = self.cost("ppo") / max(self.cost("sft"), 1), self.config.sft.epochs
            longer = {name: for_member(epochs, name) * max(factor, 1) for name in ppo.members}
            changes += [f"sft.epochs={json.dumps(longer)}"]
        if row.startswith("fewer"):
            changes += ["sft.epochs.reasoner=6", "ppo.loss_type=null"]
        return [*changes, f"sft.dialogues={json.dumps(str(self.dialogues(row)))}"]

    def dialogues(self, row: str) -> Path:
        """One for each chain or second step. One-hop questions, two to a dialogue, teach the Observer."""
        kind = next((kind for kind in ("tool", "fewer") if row.startswith(kind)), "chains")
        if (file := self.out / f"dialogues-{kind}-{self.seed}.jsonl").exists():
            return file
        lookup = self.config.societies["lookup"]
        search = Search(lookup["documents"], lookup["results"])
        writer = partial(write, documents=search.documents, results=search.results)
        writer = partial(write_calls, tools=[search]) if kind == "tool" else writer
        dialogues = self.written(
            "two_hop.jsonl", "train", writer, 1, _second_step if kind == "fewer" else _chain
        )
        if (self.data / "one_hop.jsonl").exists():
            single = self.written("one_hop.jsonl", None, writer, ONE_HOP_OF_A_KIND, _chain_and_number)
            if kind == "tool":  # One model reads both kinds in one pass, with the same repeats as two have.
                dialogues *= round(for_member(self.config.sft.epochs, "reasoner"))
                dialogues += map(_for_reading_a_result, single)
            else:
                dialogues += map(_for_the_observer, single[::2], single[1::2])
        write_atomically(file, "".join(json.dumps(dialogue) + "\n" for dialogue in dialogues))
        return file

    def written(
        self, name: str, split: str | None, writer: Callable, each: int, kind: Callable
    ) -> list[dict]:
        """A seeded sample, with `each` dialogues of every `kind`."""
        examples = load_task(str(self.data / name), self.config.data, split).examples
        dialogues, kinds = [], []
        for example in random.Random(self.seed).sample(examples, len(examples)):
            if kinds.count(kind(example)) < each and (replies := writer(example)):
                kinds.append(kind(example))
                dialogues.append(_dialogue(example, replies))
        return random.Random(self.seed).sample(dialogues, len(dialogues))

    def train(self, row: str) -> Path:
        source, stage = (self.train(STARTS[row]), pipeline.ppo) if row in STARTS else (None, pipeline.sft)
        name = f"{row}-{self.seed}"
        request = Request(self.out / name, self.config_file, source, overrides=self.changes(row))
        step(self.out, f"train-{name}", lambda: stage(request))
        return request.out

    def cost(self, row: str) -> int:
        """CPU seconds of training, with those of the run that it starts from."""
        own = finished_steps(self.out)[f"train-{self.train(row).name}"]["cpu_seconds"]
        return own + (self.cost(STARTS[row]) if row in STARTS else 0)

    def measure(self, row: str, split: str, limit: int | None, results: Path) -> None:
        if (results / f"{row}-{self.seed}.json").exists() or (self.seed and row in UNTRAINED):
            return
        if row in UNTRAINED:
            ensemble, cost = open_ensemble(self.config_file, overrides=self.changes(row)), 0
        else:
            ensemble, cost = open_ensemble(run=self.train(row)), self.cost(row)
        task = task_for(ensemble, str(self.data / "two_hop.jsonl"), split, limit)
        parent = self.out / "evals" if row in UNTRAINED else None
        folder = eval_folder(ensemble, task, ensemble.society(), parent=parent)
        if evaluate(ensemble, task, folder=folder)["incomplete"]:
            raise UserError(f"Some episodes failed: see {folder}. The same command tries them again.")
        about = {"row": row, "label": ROWS[row], "place": list(ROWS).index(row)}
        scores = {outcome.id: outcome.score for outcome in EvalFolder(folder).outcomes()}
        save_row(results, about, ensemble.config, scores, cost)


def _chain(example: Example) -> str:
    return example.columns["chain"]


def _second_step(example: Example) -> str:
    return _chain(example).partition("_to_")[2]


def _chain_and_number(example: Example) -> tuple[str, bool]:
    """An Observer that seldom sees two answers names only the first film, which the Reasoner may know."""
    return _chain(example), len(example.columns["answers"]) > 1


def _dialogue(example: Example, replies: Sequence[tuple[str, str]]) -> dict:
    turns = [
        {"role": "observer" if kind == "observe" else "reasoner", "kind": kind, "text": text}
        for kind, text in replies
    ]
    return {"id": example.id, "question": example.problem.question, "turns": turns}


def _for_the_observer(first: dict, second: dict) -> dict:
    turns = first["turns"][:-1] + second["turns"]
    return first | {"turns": [turn | {"learn": turn["kind"] == "observe"} for turn in turns]}


def _for_reading_a_result(dialogue: dict) -> dict:
    call, _, answer = dialogue["turns"]
    return dialogue | {"turns": [call | {"learn": False}, call | {"text": READY, "learn": False}, answer]}


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="MetaQA's folder, or one that holds it.")
    parser.add_argument("--config", default="examples/metaqa/society.yaml")
    parser.add_argument("--out", type=Path, default=Path("runs/metaqa"))
    parser.add_argument("--results", type=Path, help="For each row's file. Default: OUT/results.")
    parser.add_argument("--split", choices=["val", "test"], default="val", help="Tune on val; test once.")
    parser.add_argument("--limit", type=int, help="Score a seeded sample of this size.")
    parser.add_argument("--rows", nargs="*", choices=ROWS, default=list(ROWS))
    parser.add_argument("--seeds", nargs="+", type=int, default=[0])
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    given = parser.parse_args(argv)

    data = (given.data / "metaqa" if (given.data / "metaqa").is_dir() else given.data).absolute()
    overrides = [f"{stage}.task={json.dumps(str(data / 'two_hop.jsonl'))}" for stage in ("prep", "ppo")]
    overrides += [f"societies.lookup.documents={json.dumps(str(data / 'documents.jsonl'))}", *given.set]
    study = Study(given.out.absolute(), data, given.config, overrides)
    results = (given.results or given.out / "results") / f"{given.split}{given.limit or ''}"
    try:
        open_ensemble(given.config, overrides=overrides).society()
        keep_settings(study.out, given.config, overrides)
        for seed in given.seeds:
            for row in given.rows:
                replace(study, seed=seed).measure(row, given.split, given.limit, results)
    except UserError as error:
        parser.exit(2, f"Error: {error}\n")
    print(table(results, "sft"))


if __name__ == "__main__":
    main()
