"""Runs a society over a task, on every rank, and picks up where a killed eval stopped."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

from immo.core.episode import Episode
from immo.ensemble import Ensemble
from immo.evaluation.faithfulness import with_swapped_images
from immo.evaluation.folder import EvalFolder
from immo.evaluation.judging import ModelJudge
from immo.evaluation.naming import eval_settings
from immo.evaluation.outcomes import Outcome, accuracy_of, outcome_of_episode, summarize_episodes
from immo.evaluation.problems import problem_digests
from immo.runs.folder import exclusive
from immo.runtime import Society
from immo.tasks import Example, Task
from immo.utils import processes
from immo.utils.errors import UserError
from immo.utils.files import Record
from immo.utils.terminal import progress, say

T = TypeVar("T")


def evaluate(
    ensemble: Ensemble,
    task: Task,
    *,
    society: Society | None = None,
    folder: Path | None = None,
    swap_images: bool = False,
) -> Record:
    """The eval's JSON, on every rank. Greedy. With no `folder`, nothing is written or resumed.

    swap_images: pose each problem with another's picture.
    """
    society = society or ensemble.society()
    examples = list(task.examples)
    if not examples:
        raise UserError(f"The {task.split} split of {task.name} has no problems. Choose another --split.")
    posed = with_swapped_images(examples, ensemble.config.seed) if swap_images else examples
    by_id = {example.id: example for example in examples}
    societies = {name for name, member in ensemble.config.members.items() if member.society}

    def judged(episodes: Iterator[Episode]) -> list[Outcome]:
        return [outcome_of_episode(by_id[episode.id], episode, societies) for episode in episodes]

    def concluded(outcomes: list[Outcome], verdicts: Path | None = None) -> tuple[Record, list[Outcome]]:
        judging: Record = {}
        if name := ensemble.config.eval.judge:
            outcomes, judging["judge"] = _rejudged(ModelJudge(ensemble, name, verdicts), by_id, outcomes)
        about = {
            "society": society.name,
            "stage": ensemble.setup.stage,
            "choose": ensemble.config.eval.choose,
            "swap_images": swap_images,
        }
        return summarize_episodes(task, outcomes) | judging | about, outcomes

    if folder is None:
        shares = processes.gather(judged(_play(ensemble, society, posed, set())))
        return _on_main_process(lambda: concluded([outcome for share in shares for outcome in share])[0])

    store, problems = EvalFolder(Path(folder)), problem_digests(examples)
    settings = eval_settings(ensemble, society, problems, swap_images)

    def conclude() -> Record:
        if len(store.collect(list(by_id), keep_failed=True)) < len(by_id):
            raise UserError(
                f"Some ranks' transcripts are not in {folder}. Every node must share that folder."
            )
        outcomes = [replace(outcome, digest=problems[outcome.id]) for outcome in judged(store.episodes())]
        result, outcomes = concluded(outcomes, store.verdicts)
        store.finish(result, outcomes)
        return result | {"folder": str(folder)}

    with exclusive(store.path):
        done = _on_main_process(lambda: store.begin(settings, list(by_id)))
        if done:
            say(f"{len(done)} of {len(by_id)} problems are already answered in {folder}.")
        for episode in _play(ensemble, society, posed, done):
            store.add(episode)
        processes.gather(None)
        return _on_main_process(conclude)


def _rejudged(
    judge: ModelJudge, examples: Mapping[str, Example], by_rules: Sequence[Outcome]
) -> tuple[list[Outcome], Record]:
    """The outcomes with the judge's verdicts, and what it changed."""
    scores = judge.scores([(examples[outcome.id], outcome.reply) for outcome in by_rules])
    outcomes = [
        replace(outcome, score=score, parsed=outcome.parsed or score > 0)
        for outcome, score in zip(by_rules, scores, strict=True)
    ]
    return outcomes, {
        "member": judge.name,
        "model": judge.ensemble.config.members[judge.name].label,
        "accepted": sum(score > outcome.score for outcome, score in zip(by_rules, scores, strict=True)),
        "accuracy_by_rules": accuracy_of(by_rules)["accuracy"],
    }


def _play(
    ensemble: Ensemble, society: Society, examples: Sequence[Example], done: set[str]
) -> Iterator[Episode]:
    width = ensemble.config.eval.width
    mine = processes.my_share([example for example in examples if example.id not in done])
    jobs = (ensemble.job(society, example.problem, example.id) for example in mine)
    with progress(f"eval {society.name}", len(mine)) as advance:
        for count, episode in enumerate(ensemble.play(jobs, width), 1):
            yield episode
            # Episodes end in bursts. Counting a burst's first alone would overstate the time left.
            if count % width == 0 or count == len(mine):
                advance(count % width or width)


def _on_main_process(work: Callable[[], T]) -> T:
    """Every rank gets the value, or the refusal, so that none is left waiting."""
    shared: T | UserError | None = None
    if processes.is_main_process():
        try:
            shared = work()
        except UserError as error:
            shared = error
    first = processes.gather(shared)[0]
    if isinstance(first, UserError):
        raise first
    return first  # type: ignore[return-value]
