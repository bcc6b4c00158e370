"""A society with a calculator against one model, on TabMWP: `make tabmwp`. The same command resumes."""

import json
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from statistics import fmean

from benchmarks import rows
from benchmarks.outcomes import save_row, table
from benchmarks.rows import Study, results_folder, run_study, study_parser
from examples.tabmwp.dialogues import numbers_in, reading, rows_of
from immo.config.loading import load_config
from immo.config.schema import Config
from immo.core.episode import Call, Episode
from immo.core.tool_calls import ERROR, RESULT
from immo.data import Example, Task, load_task
from immo.data.splits import ALL, SPLITS
from immo.ensemble import Ensemble, open_ensemble
from immo.evaluation.folder import EvalFolder
from immo.evaluation.replies import read_replies
from immo.rewards import judge
from immo.training.rl.reply_cache import FrozenReplies
from immo.utils.errors import UserError
from immo.utils.files import write_json
from immo.utils.fingerprints import digest

CONFIGS = Path("examples/tabmwp")
_ON_ANSWERS = ("prep={teacher: none, turns: 0}",)
# Alone, the Observer has the Reasoner's work to learn, and so gets the Reasoner's rate.
_ALONE = ("society=observer-alone", "sft.members=[observer]", "sft.learning_rate=1.0e-3")
_WORKED = "societies.observer-alone.solution_tokens=320"
_CALLS = (*_ALONE, "societies.observer-alone.tools=[calculator]", "ppo.members=[observer]")
_BLIND = ("society=blind", "sft.members=[reasoner]", "societies.blind={instructions: '', examples: false}")


@dataclass(frozen=True)
class Row(rows.Row):
    """on_text: the table's text stands in for the Observer. A row that trains is still scored on pictures."""

    config: str = "society.yaml"
    on_text: bool = False


ROWS = {
    "untuned": Row("Observer alone, untuned", ["society=observer-alone", _WORKED], stage=None),
    "answers": Row("Observer alone, tuned on the answers", [*_ALONE, *_ON_ANSWERS]),
    "solutions": Row("Observer alone, tuned on the worked solutions", [*_ALONE, *_ON_ANSWERS, _WORKED]),
    "blind": Row("Reasoner blind, tuned", [*_BLIND, *_ON_ANSWERS]),
    "calculator": Row("Observer alone with the calculator, tuned on the same calls", _CALLS),
    "sft": Row("society, SFT"),
    "sft-text": Row(
        "society, SFT, with the table's text in place of the Observer", stage=None, start="sft", on_text=True
    ),
    "ppo": Row("society, SFT + PPO", stage="ppo", start="sft"),
    "no-calculator": Row(
        "society, SFT, without the calculator", ["societies.monologue.tools=[]"], stage=None, start="sft"
    ),
    "swapped": Row("society, SFT, images swapped", stage=None, start="sft", swap_images=True),
    "large": Row("a 360M Reasoner asks for rows, SFT on 833 dialogues", config="large.yaml"),
    "few": Row("society, SFT on 200 dialogues", config="few.yaml"),
    "few-ppo": Row("then PPO from answers alone", stage="ppo", start="few", config="few.yaml", on_text=True),
    "few-asking": Row("the Reasoner asks for rows, SFT on the same problems", config="asking.yaml"),
    "few-asking-ppo": Row(
        "then PPO from answers alone",
        stage="ppo",
        start="few-asking",
        config="asking.yaml",
        on_text=True,
    ),
    "few-alone": Row("Observer alone with the calculator, SFT on the same calls", _CALLS, config="few.yaml"),
    "few-alone-ppo": Row("then the same PPO", _CALLS, stage="ppo", start="few-alone", config="asking.yaml"),
}


@dataclass(frozen=True, kw_only=True)
class TabMWP(Study):
    rows = ROWS
    answers: Path | None

    def config_file(self, name: str) -> Path:
        return CONFIGS / ROWS[name].config

    def task(self, ensemble: Ensemble) -> Task:
        return load_task("tabmwp", ensemble.config.data, self.split, limit=self.limit)

    def changes(self, name: str) -> list[str]:
        row, changes = ROWS[name], super().changes(name)
        if row.config != "society.yaml" and self.answers:
            changes += [f"ppo.task={json.dumps(str(self.answers))}"]
        if row.on_text:
            changes = [change for change in changes if not change.startswith("members.observer")]
            changes += [self.stand_in, "sft.members=[reasoner]"]
        return changes

    @cached_property
    def stand_in(self) -> str:
        """A member is given a picture and not its example, so the stand-in looks the table up in a file."""
        data = load_config(CONFIGS / "society.yaml", self.overrides).data
        tasks = [load_task("tabmwp", data, split, need_images=False) for split in SPLITS]
        tasks += [load_task(str(self.answers), data, ALL)] if self.answers else []
        file = self.out / "tables.json"
        write_json(file, {"version": 1, "tables": dict(pair for task in tasks for pair in tables_of(task))})
        member = {"society": "examples/tabmwp/dialogues.py:table_text", "settings": {"file": str(file)}}
        return f"members.observer={json.dumps(member)}"

    def ensemble(self, name: str) -> Ensemble:
        row = ROWS[name]
        if not row.on_text:
            return super().ensemble(name)
        trained = f"members.observer.run={json.dumps(str(self.train(row.start)))}"
        return open_ensemble(run=self.train(name), overrides=[trained if row.stage else self.stand_in])

    def play(self, name: str, ensemble: Ensemble, task: Task) -> EvalFolder:
        """Rows that have the same Observer share its replies."""
        folder = self.out / "readings" / digest(ensemble.setup.identity("observer"))
        readings = ensemble.reply_cache = FrozenReplies(ensemble, (), folder)
        readings.freeze(but="reasoner")
        try:
            return super().play(name, ensemble, task)
        finally:
            readings.save()

    def findings(self, task: Task, played: EvalFolder) -> dict:
        pairs = list(zip(task.examples, played.episodes(), strict=True))
        wrong = {outcome.id for outcome in played.outcomes() if not outcome.score}
        errors = Counter(cause(example, episode) for example, episode in pairs if example.id in wrong)
        verdicts = [verdict for pair in pairs for verdict in read_truly(*pair)]
        return {"errors": errors} | ({"truthful": fmean(verdicts)} if verdicts else {})


def tables_of(task: Task) -> Iterator[tuple[str, str]]:
    """Each picture's path, with the text of its table."""
    for example in task.examples:
        cells = {name.casefold(): cell for name, cell in example.columns.items()}
        text = example.caption or cells.get("table")
        if not text or not example.problem.image:
            raise UserError(f"Problem {example.id} of {task.name} needs an `image`, and its text as `table`.")
        yield example.problem.image.source, text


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
    parser = study_parser(__doc__, "TabMWP", ROWS)
    parser.add_argument("--answers", type=Path, help="For RL. Default: DATA/tabmwp_answers/problems.jsonl.")
    parser.add_argument("--replies", type=Path, help='Another system\'s lines of {"id", "reply"}, as a row.')
    given = parser.parse_args(argv)

    data = given.data.absolute()
    overrides = [f"data.path={json.dumps(str(data))}", *given.set]
    answers = given.answers or data / "tabmwp_answers" / "problems.jsonl"
    # Without that file, as in TabMWP's own folder, RL has the answers of the training split.
    answers = answers.absolute() if given.answers or answers.exists() else None
    study = TabMWP(given.out.absolute(), overrides, given.split, given.limit, answers=answers)
    results = results_folder(given)
    try:
        task = study.task(open_ensemble(CONFIGS / "society.yaml", overrides=overrides))
        if given.replies:
            save_replies(given.replies, task, results)
        run_study(study, given, str(CONFIGS))
    except UserError as error:
        parser.exit(2, f"Error: {error}\n")
    print(table(results, "sft" if any(results.glob("sft-[0-9]*.json")) else "few"))


if __name__ == "__main__":
    main()
