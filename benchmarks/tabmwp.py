"""A society with a calculator against one model, on TabMWP: `make tabmwp`. The same command resumes."""

import argparse
import json
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

from benchmarks.outcomes import save_row, table
from benchmarks.steps import finished_steps, keep_settings, step
from examples.tabmwp.dialogues import numbers_in, reading, rows_of
from immo.agents.scripted import ScriptedAgent
from immo.config.schema import Config
from immo.core.episode import Call, Episode
from immo.core.tool_calls import ERROR, RESULT
from immo.data import Example, Task, load_task
from immo.ensemble import Ensemble, open_ensemble
from immo.evaluation import eval_folder, evaluate
from immo.evaluation.folder import EvalFolder
from immo.evaluation.replies import read_replies
from immo.rewards import judge
from immo.training import pipeline
from immo.training.rl.reply_cache import FrozenReplies
from immo.training.stage import Request
from immo.utils.errors import UserError
from immo.utils.fingerprints import digest

CONFIGS = Path("examples/tabmwp")
_ON_ANSWERS = ("prep={teacher: none, turns: 0}",)
# Alone, the Observer has the Reasoner's work to learn, and so gets the Reasoner's rate.
_ALONE = ("society=observer-alone", "sft.members=[observer]", "sft.learning_rate=1.0e-3")
_WORKED = "societies.observer-alone.solution_tokens=320"
_CALLS = (*_ALONE, "societies.observer-alone.tools=[calculator]", "ppo.members=[observer]")
_BLIND = ("society=blind", "sft.members=[reasoner]", "societies.blind={instructions: '', examples: false}")


@dataclass(frozen=True)
class Row:
    """Without `start`, it is SFT.

    start: the row whose run it scores under other settings or, with `ppo`, trains on.
    observer: the row from whose run it takes its Observer, frozen.
    """

    label: str
    settings: Sequence[str] = ()
    config: str = "society.yaml"
    start: str | None = None
    ppo: bool = False
    observer: str | None = None


ROWS = {
    "untuned": Row("Observer alone, untuned", ["society=observer-alone", _WORKED]),
    "answers": Row("Observer alone, tuned on the answers", [*_ALONE, *_ON_ANSWERS]),
    "solutions": Row("Observer alone, tuned on the worked solutions", [*_ALONE, *_ON_ANSWERS, _WORKED]),
    "blind": Row("Reasoner blind, tuned", [*_BLIND, *_ON_ANSWERS]),
    "calculator": Row("Observer alone with the calculator, tuned on the same calls", _CALLS),
    "sft": Row("society, SFT"),
    "sft-text": Row("society, SFT, with the table's text in place of the Observer", start="sft"),
    "ppo": Row("society, SFT + PPO", start="sft", ppo=True),
    "no-calculator": Row(
        "society, SFT, without the calculator", ["societies.monologue.tools=[]"], start="sft"
    ),
    "swapped": Row("society, SFT, images swapped", start="sft"),
    "large": Row("society with a 360M Reasoner, SFT", config="large.yaml", observer="sft"),
    "few": Row("society, SFT on few dialogues", config="few.yaml"),
    "few-ppo": Row("then PPO from answers alone", config="few.yaml", start="few", ppo=True),
    "few-asking": Row("the Reasoner asks for rows, SFT on the same problems", config="asking.yaml"),
    "few-asking-ppo": Row("then the same PPO", config="asking.yaml", start="few-asking", ppo=True),
    "few-alone": Row("Observer alone with the calculator, SFT on the same calls", _CALLS, "few.yaml"),
    "few-alone-ppo": Row("then the same PPO", _CALLS, "few.yaml", "few-alone", ppo=True),
}


@dataclass(frozen=True)
class Study:
    out: Path
    overrides: Sequence[str]
    answers: Path | str

    def changes(self, row: Row) -> list[str]:
        changes = [*self.overrides, *row.settings]
        if row.config != "society.yaml":
            changes += [f"ppo.task={json.dumps(str(self.answers))}"]
        if row.observer:
            source = json.dumps(str(self.train(row.observer)))
            changes = [change for change in changes if not change.startswith("members.observer")]
            changes += [f"members.observer.run={source}", "sft.members=[reasoner]"]
        return changes

    def train(self, name: str) -> Path:
        row = ROWS[name]
        source = self.train(row.start) if row.start else None
        if source and not row.ppo:
            return source
        request = Request(self.out / name, CONFIGS / row.config, source, overrides=self.changes(row))
        step(self.out, f"train-{name}", lambda: (pipeline.ppo if row.ppo else pipeline.sft)(request))
        return request.out

    def cost(self, name: str) -> int:
        """CPU seconds of training, with those of the runs that it takes weights from."""
        own = finished_steps(self.out).get(f"train-{name}", {}).get("cpu_seconds", 0)
        return own + sum(map(self.cost, filter(None, (ROWS[name].start, ROWS[name].observer))))

    def measure(self, name: str, task: Task, results: Path) -> None:
        if any(results.glob(f"{name}-[0-9]*.json")):
            return
        row, swapped, parent = ROWS[name], name == "swapped", None
        if name == "untuned":
            ensemble = open_ensemble(CONFIGS / row.config, overrides=self.changes(row))
        else:
            ensemble = open_ensemble(run=self.train(name), overrides=row.settings)
        if name in ("untuned", "sft-text"):  # It must not pass for an eval of a run's own members.
            parent = self.out / "evals"
        folder = eval_folder(ensemble, task, ensemble.society(), swap_images=swapped, parent=parent)
        if name == "sft-text":
            by_image = {example.problem.image: example for example in task.examples}
            ensemble.agents["observer"] = ScriptedAgent(lambda call: truth(by_image[call.images[0]], call))
        readings = self.readings(ensemble)
        ensemble.reply_cache = None if name == "sft-text" else readings
        result = evaluate(ensemble, task, folder=folder, swap_images=swapped)
        readings.save()
        if result["incomplete"]:
            raise UserError(f"Some episodes failed: see {folder}. The same command tries them again.")
        played = list(zip(task.examples, EvalFolder(folder).episodes(), strict=True))
        scores = {outcome.id: outcome.score for outcome in EvalFolder(folder).outcomes()}
        about = {"row": name, "label": row.label, "place": list(ROWS).index(name)}
        about["errors"] = Counter(cause(*pair) for pair in played if not scores[pair[0].id])
        if verdicts := [each for pair in played for each in read_truly(*pair)]:
            about["truthful"] = fmean(verdicts)
        save_row(results, about, ensemble.config, scores, self.cost(name))

    def readings(self, ensemble: Ensemble) -> FrozenReplies:
        """Rows that have the same Observer share its replies."""
        folder = self.out / "readings" / digest(ensemble.setup.identity("observer"))
        readings = FrozenReplies(ensemble, (), folder)
        readings.freeze(but="reasoner")
        return readings


def truth(example: Example, call: Call) -> str:
    return reading(rows_of(example.caption), call.messages[-1].text)


def read_truly(example: Example, episode: Episode) -> list[bool]:
    """For each of the Observer's readings, whether it has exactly the numbers that were asked for."""
    turns = (turn for turn in episode.turns if turn.call.kind in ("caption", "observe"))
    return [numbers_in(turn.text) == numbers_in(truth(example, turn.call)) for turn in turns]


def cause(example: Example, episode: Episode) -> str:
    """The first that fits a wrong answer."""
    result = next((turn.text for turn in episode.turns if turn.call.kind == RESULT), None)
    if not all(read_truly(example, episode)):
        return "a misread number"
    if result is None:
        return "no call"
    if result.startswith(ERROR):
        return "a call that the calculator refused"
    if example.problem.choices:
        return "a call, then the wrong choice"
    return "the result miscopied" if judge(example, result).correct else "a call for the wrong sum"


def save_replies(file: Path, task: Task, results: Path) -> None:
    replies = read_replies(file, task)
    scores = {example.id: judge(example, replies.get(example.id)).score for example in task.examples}
    save_row(results, {"row": "replies", "label": file.name, "place": len(ROWS)}, Config(), scores, 0)


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="TabMWP's folder, or one that holds it.")
    parser.add_argument("--answers", type=Path, help="For RL. Default: DATA/tabmwp_answers/problems.jsonl.")
    parser.add_argument("--out", type=Path, default=Path("runs/tabmwp"))
    parser.add_argument("--results", type=Path, help="For each row's file. Default: OUT/results.")
    parser.add_argument("--split", choices=["val", "test"], default="val", help="Tune on val; test once.")
    parser.add_argument("--limit", type=int, help="Score a seeded sample of this size.")
    parser.add_argument("--rows", nargs="*", choices=ROWS, default=list(ROWS))
    parser.add_argument("--replies", type=Path, help='Another system\'s lines of {"id", "reply"}, as a row.')
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    given = parser.parse_args(argv)

    overrides = [f"data.path={json.dumps(str(given.data.absolute()))}", *given.set]
    answers = given.answers or given.data / "tabmwp_answers" / "problems.jsonl"
    # Without that file, as in TabMWP's own folder, RL has the answers of the training split.
    answers = answers.absolute() if given.answers or answers.exists() else "tabmwp"
    study = Study(given.out.absolute(), overrides, answers)
    results = (given.results or given.out / "results") / f"{given.split}{given.limit or ''}"
    try:
        data = open_ensemble(CONFIGS / "society.yaml", overrides=overrides).config.data
        task = load_task("tabmwp", data, given.split, limit=given.limit)
        keep_settings(study.out, str(CONFIGS), overrides)
        if given.replies:
            save_replies(given.replies, task, results)
        for name in given.rows:
            study.measure(name, task, results)
    except UserError as error:
        parser.exit(2, f"Error: {error}\n")
    print(table(results, "sft" if any(results.glob("sft-*.json")) else "few"))


if __name__ == "__main__":
    main()
