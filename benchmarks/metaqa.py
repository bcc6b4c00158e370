"""What the monologue learns from answers alone, on MetaQA: `make metaqa`. The same command resumes."""

import json
import math
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from benchmarks.outcomes import table
from benchmarks.rows import Row, Study, results_folder, run_study, study_parser
from examples.metaqa.dialogues import write, write_calls
from immo import Search
from immo.config.schema import Config
from immo.config.training import for_member
from immo.data import Example, Task, load_task
from immo.ensemble import Ensemble, open_ensemble
from immo.evaluation.problems import task_for
from immo.societies.lookup import INSTRUCTIONS
from immo.societies.prompting import READY
from immo.utils.errors import UserError
from immo.utils.files import write_lines


def _untrained(label: str, turns: int) -> Row:
    """Untrained models need their own chat template, instructions and worked examples."""
    shown = {"examples": True, "instructions": INSTRUCTIONS, "turns": turns}
    formats = [f"members.{name}.chat_format=auto" for name in ("reasoner", "observer")]
    return Row(label, [*formats, f"societies.lookup={json.dumps(shown)}"], stage=None)


_FEWER = ("sft.epochs.reasoner=6", "ppo.loss_type=null")
ROWS = {
    "one-search": _untrained("one search, then an answer, untrained", turns=0),
    "untrained": _untrained("the monologue, untrained", turns=2),
    "sft": Row("the monologue after SFT on 21 two-hop dialogues"),
    "ppo": Row("then PPO of both members in turn", stage="ppo", start="sft"),
    "reasoner": Row("PPO of the Reasoner alone", stage="ppo", start="sft"),
    "observer": Row("PPO of the Observer alone", stage="ppo", start="sft"),
    "long-sft": Row("SFT for as long as SFT and PPO"),
    "rejection": Row(
        "rejection sampling in place of PPO", ["ppo.recipe=rejection"], stage="ppo", start="sft"
    ),
    "tool-sft": Row("one model with the search tool, after SFT"),
    "tool-ppo": Row("that model after PPO", stage="ppo", start="tool-sft"),
    "fewer-sft": Row("the monologue after SFT on 9 dialogues", _FEWER),
    "fewer-ppo": Row("then PPO, with the default `loss_type`", _FEWER, stage="ppo", start="fewer-sft"),
}
ONE_HOP_OF_A_KIND = 12
LONGER = 10  # SFT and PPO together take ten times as long as SFT alone.


@dataclass(frozen=True, kw_only=True)
class MetaQA(Study):
    rows = ROWS
    data: Path
    file: Path

    @property
    def config(self) -> Config:
        return open_ensemble(self.file, overrides=self.overrides).config

    def config_file(self, name: str) -> Path:
        return self.file

    def task(self, ensemble: Ensemble) -> Task:
        return task_for(ensemble, str(self.data / "two_hop.jsonl"), self.split, self.limit)

    def changes(self, name: str) -> list[str]:
        """A member that trains alone gets as many problems as both get together."""
        changes, ppo, lookup = super().changes(name), self.config.ppo, self.config.societies["lookup"]
        if not ROWS[name].stage:
            return changes
        turns = [ppo.members[epoch % len(ppo.members)] for epoch in range(ppo.epochs)]
        size = math.ceil(sum(for_member(ppo.epoch_size, member) for member in turns) / ppo.epochs)
        if name.startswith("tool"):
            search = {"search": lookup["documents"], "results": lookup["results"]}
            alone = {"tools": [search], "instructions": "", "examples": False}
            changes += ["society=blind", f"societies.blind={json.dumps(alone)}", "tools.max_calls=2"]
            changes += ["ppo.members=[reasoner]", f"ppo.epoch_size={size}"]
            changes += ["sft.epochs=1"] * (self.data / "one_hop.jsonl").exists()
        if name in ppo.members:
            changes += [f"ppo.members=[{name}]", f"ppo.epoch_size={size}"]
        if name == "long-sft":
            longer = {member: for_member(self.config.sft.epochs, member) * LONGER for member in ppo.members}
            changes += [f"sft.epochs={json.dumps(longer)}"]
        return [*changes, f"sft.dialogues={json.dumps(str(self.dialogues(name)))}"]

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
        write_lines(file, dialogues)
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
    parser = study_parser(__doc__, "MetaQA", ROWS)
    parser.add_argument("--config", type=Path, default=Path("examples/metaqa/society.yaml"))
    given = parser.parse_args(argv)

    data = (given.data / "metaqa" if (given.data / "metaqa").is_dir() else given.data).absolute()
    overrides = [f"{stage}.task={json.dumps(str(data / 'two_hop.jsonl'))}" for stage in ("prep", "ppo")]
    overrides += [f"societies.lookup.documents={json.dumps(str(data / 'documents.jsonl'))}", *given.set]
    study = MetaQA(given.out.absolute(), overrides, given.split, given.limit, data=data, file=given.config)
    try:
        open_ensemble(given.config, overrides=overrides).society()
        run_study(study, given, str(given.config))
    except UserError as error:
        parser.exit(2, f"Error: {error}\n")
    print(table(results_folder(given), "sft"))


if __name__ == "__main__":
    main()
