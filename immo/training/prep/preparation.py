"""Stage 0: examples become dialogues, in chunks that are kept as they end.

First the teacher writes a lesson for each rationale. Then, with the teacher unloaded, the society is played.
"""

from collections import Counter
from collections.abc import Callable, Collection, Container, Iterable, Sequence
from functools import partial
from pathlib import Path

from immo.data import Example
from immo.runs.replies import ReplyStore
from immo.training.dialogues import DIRECT, VERSION
from immo.training.prep.author import FAILURES, Author
from immo.training.prep.scripts import check_replies
from immo.training.stage import Stage
from immo.utils import processes
from immo.utils.errors import UserError
from immo.utils.files import Record, append_lines, read_lines, write_lines
from immo.utils.terminal import Forecast, progress, say, warn

_CURE = (
    "Read lessons.jsonl in the run. In a new run, try a stronger prep.teacher or more prep.attempts; "
    "to teach the answers alone, set prep.turns=0."
)


def prepare(stage: Stage) -> Record:
    settings, run = stage.config.prep, stage.run
    problems, author = stage.record.load(stage.config), Author(stage.ensemble, run.path)
    examples = problems.examples
    check_replies(settings.replies, author.society, examples)
    stage.fit(author.players(examples))
    stage.begin(
        problems, inputs=[Path(spec.rpartition(":")[0]) for spec in (settings.teacher, settings.reward)]
    )
    if not run.stage("sft"):  # SFT resumes only with the dialogues that it began with.
        _forget_failures(run.lessons)

    lessons = _chunks(stage, list(filter(author.needs_lesson, examples)), _by_id(run.lessons))
    forecast = Forecast("prep", {"lessons": len(lessons), "dialogues": len(_unwritten(stage, examples))})
    with stage.ensemble.storing_replies(ReplyStore(run.path)) as stored_replies:
        if lessons:
            stage.announce([settings.teacher])
            _write(stage, "lessons", lessons, author.lessons, forecast, _by_id(run.lessons).values())
            stage.ensemble.unload(settings.teacher)
        write = partial(author.dialogues, lessons=_by_id(run.lessons))
        _write(stage, "dialogues", _unwritten(stage, examples), write, forecast)

    written, rejected = _by_id(run.dialogues), _reasons(_by_id(run.lessons).values())
    if not written:
        raise UserError(f"No dialogue was accepted: {_listed(rejected)}. {_CURE}")
    summary = {"dialogues": len(written), "rejected": dict(rejected.most_common())}
    say(f"prep: {len(written)} dialogues in {run.dialogues}; rejected: {_listed(rejected) or 'none'}")
    if failed := failures({"summary": summary}):
        warn(f"{failed} problem(s) failed. Until SFT begins, the same command retries them.")
    elif processes.is_main_process():
        stored_replies.discard()
    if not author.writer:
        _warn_of_unused_solutions(written.values(), examples)
    stage.finish(summary)
    return summary


def failures(prep: Record) -> int:
    """The problems that prep lost for a cause such as an outage. It takes that stage's entry in the run."""
    rejected = prep.get("summary", {}).get("rejected", {})
    return sum(count for reason, count in rejected.items() if reason.startswith(FAILURES))


def _forget_failures(file: Path) -> None:
    records = list(read_lines(file, VERSION)) if processes.is_main_process() else []
    kept = [record for record in records if not (record["rejected"] or "").startswith(FAILURES)]
    if len(kept) < len(records):
        write_lines(file, kept)
    processes.gather(None)


def _chunks(stage: Stage, examples: Sequence[Example], done: Container[str]) -> list[list[Example]]:
    """What is left of fixed chunks, so that resuming changes no batch."""
    width = stage.config.prep.width * processes.world_size()
    chunks = (examples[at : at + width] for at in range(0, len(examples), width))
    return [left for chunk in chunks if (left := [example for example in chunk if example.id not in done])]


def _unwritten(stage: Stage, examples: Sequence[Example]) -> list[list[Example]]:
    """An example's own dialogue is written after its direct one, so it marks both as done."""
    rejected = (id for id, lesson in _by_id(stage.run.lessons).items() if lesson["rejected"])
    return _chunks(stage, examples, {*_by_id(stage.run.dialogues), *rejected})


def _write(
    stage: Stage,
    part: str,
    chunks: Sequence[Sequence[Example]],
    make: Callable[[Sequence[Example]], Iterable[Record]],
    forecast: Forecast,
    earlier: Collection[Record] = (),
) -> None:
    """Dialogues go to their file. Lessons and rejections go to the other."""
    settings, run, tried, rejected = stage.config.prep, stage.run, len(earlier), _reasons(earlier)
    written = set(_by_id(run.dialogues))
    processes.gather(None)  # Every rank has read the files before the first adds to them.
    with progress(f"prep, {part}", sum(map(len, chunks))) as advance:
        for chunk in chunks:
            stage.leave_if_interrupted()
            accepted = tried - rejected.total()
            if tried >= settings.patience and accepted < settings.min_accepted * tried:
                raise UserError(
                    f"Only {accepted} of {tried} dialogues were accepted: {_listed(rejected)}. "
                    f"{_CURE} To go on regardless, --set prep.min_accepted=0."
                )
            with forecast.timing(part):
                shares = processes.gather(list(make(processes.my_share(chunk))))
            by_id = {record["id"]: record for share in shares for record in share}
            records = [by_id[id] for each in chunk for id in (each.id + DIRECT, each.id) if id in by_id]
            if processes.is_main_process():
                append_lines(run.lessons, [record for record in records if "turns" not in record])
                append_lines(run.dialogues, [r for r in records if "turns" in r and r["id"] not in written])
            tried, rejected = tried + len(chunk), rejected + _reasons(records)
            advance(len(chunk))
    processes.gather(None)  # No rank reads the files before the first has written them.


def _warn_of_unused_solutions(dialogues: Iterable[Record], examples: Sequence[Example]) -> None:
    solutions = {example.id: example.rationales for example in examples if example.rationales}
    used = (
        turn["learn"] and (turn["kind"] == "ask" or turn["text"] in solutions.get(record["id"], ()))
        for record in dialogues
        for turn in record["turns"]
    )
    if solutions and not any(used):
        warn(
            f"{len(solutions)} problem(s) have a worked solution, and no dialogue uses one. "
            "To make it a role's reply, set prep.replies.ROLE=solution in a new run."
        )


def _by_id(file: Path) -> dict[str, Record]:
    return {record["id"]: record for record in read_lines(file, VERSION)}


def _reasons(records: Iterable[Record]) -> Counter[str]:
    return Counter(record["rejected"] for record in records if record.get("rejected"))


def _listed(reasons: Counter[str]) -> str:
    return ", ".join(f"{count} x {reason}" for reason, count in reasons.most_common(6))
