"""Runs a society over a task, on every rank, and picks up where a killed eval stopped."""

from collections import Counter
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence, Set
from contextlib import closing
from dataclasses import replace
from pathlib import Path

from immo.core.episode import Episode
from immo.data import Example, Task
from immo.ensemble import Ensemble
from immo.ensemble.casting import members_of
from immo.evaluation.faithfulness import with_swapped_images
from immo.evaluation.folder import EpisodeKey, EvalFolder, eval_settings
from immo.evaluation.outcomes import (
    Outcome,
    accuracy_of,
    majority_votes,
    outcome_of_episode,
    summarize_samples,
)
from immo.evaluation.problems import problem_digests
from immo.evaluation.summary import RankRewards, rank_rewards, rewarded, summarize_episodes
from immo.rewards.judging import ModelJudge
from immo.runs.folder import exclusive
from immo.runs.replies import ReplyStore
from immo.runtime import Society
from immo.utils import processes
from immo.utils.errors import FailureStreaks, UserError
from immo.utils.files import Record
from immo.utils.terminal import progress, say


def evaluate(
    ensemble: Ensemble,
    task: Task,
    *,
    society: Society | None = None,
    folder: Path | None = None,
    swap_images: bool = False,
    validating: bool = False,
    with_rewards: bool = True,
) -> Record:
    """The eval's JSON, on every rank. With no `folder`, nothing is written or resumed.

    swap_images: pose each problem with another's picture.
    validating: for training. Greedy, and a reply that fails its episode is a mistake, not an outage.
    with_rewards: also report the rewards that `ppo.reward` names.
    """
    society, settings = society or ensemble.society(), ensemble.config.eval
    if validating:
        settings = settings.model_copy(update={"samples": 1, "temperature": 0.0})
    examples = list(task.examples)
    if not examples:
        raise UserError(f"The {task.split} split of {task.name} has no problems. Choose another --split.")
    posed = {
        e.id: e for e in (with_swapped_images(examples, ensemble.config.seed) if swap_images else examples)
    }
    by_id = {example.id: example for example in examples}
    keys = [(id, sample) for id in by_id for sample in range(settings.samples)]
    societies = {name for name, member in ensemble.config.members.items() if member.society}

    def played(done: Set[EpisodeKey]) -> Iterator[Episode]:
        mine = processes.my_share([key for key in keys if key not in done])
        known = {*done, *mine}
        # In the task's order, with those that are done: failures end sooner, and a resume may play no others.
        places = {key: place for place, key in enumerate(filter(known.__contains__, keys))}
        failures = FailureStreaks[str](settings.max_failures_in_a_row)
        with closing(_play(ensemble, society, posed, mine, settings.temperature)) as episodes:
            for episode in episodes:
                yield episode
                error = None if validating and episode.failed_on_reply else episode.error
                if error and (streak := failures.add(error, places[episode.id, episode.rollout])):
                    raise outage(f"{len(streak)} episodes in a row", streak)

    def judged(episodes: Iterable[Episode]) -> list[Outcome]:
        return [outcome_of_episode(by_id[episode.id], episode, societies) for episode in episodes]

    def earned(episodes: Iterable[Episode], verdicts: Path | None = None) -> RankRewards:
        return rank_rewards(ensemble, by_id, episodes, verdicts) if with_rewards else RankRewards()

    def concluded(
        samples: list[Outcome], shares: Sequence[RankRewards], verdicts: Path | None = None
    ) -> tuple[Record, list[Outcome]]:
        errors = [sample.error for sample in samples if sample.error]
        if len(errors) == len(samples) and settings.max_failures_in_a_row and not validating:
            raise outage("every episode", errors)
        samples, about = rewarded(samples, shares)
        if settings.judge:
            samples, about["judge"] = _rejudged(
                ModelJudge(ensemble, settings.judge, verdicts), by_id, samples
            )
        if settings.temperature:
            summary = summarize_samples(samples, settings.samples)
            about["sampling"] = {"temperature": settings.temperature} | summary
        about |= {
            "society": society.name,
            "stage": ensemble.setup.stage,
            "choose": settings.choose,
            "swap_images": swap_images,
        }
        outcomes = majority_votes(by_id, samples)
        return summarize_episodes(task, outcomes) | about, outcomes

    if folder is None:
        processes.gather(None)  # Ranks must join their group at about the same time.
        episodes = list(played(set()))
        samples = processes.joined(judged(episodes))
        shares = processes.gather(earned(episodes))
        return processes.on_main_process(lambda: concluded(samples, shares)[0])

    store, problems = EvalFolder(Path(folder)), problem_digests(examples)
    identity = eval_settings(ensemble, society, problems, swap_images)

    def conclude(replies: ReplyStore) -> Record:
        if len(store.collect(keys, keep_failed=True)) < len(keys):
            raise UserError(
                f"Some ranks' transcripts are not in {folder}. Every node must share that folder."
            )
        samples = [replace(sample, digest=problems[sample.id]) for sample in judged(store.all_episodes())]
        result, outcomes = concluded(samples, [earned(store.all_episodes(), store.verdicts)], store.verdicts)
        store.finish(result, outcomes)
        if not result["incomplete"]:
            replies.discard()
        return result | {"folder": str(folder)}

    with exclusive(store.path):
        done = processes.on_main_process(lambda: store.begin(identity, keys))
        if done:
            unit = "problems" if settings.samples == 1 else "samples"
            say(f"{len(done)} of {len(keys)} {unit} are already answered in {folder}.")
        with ensemble.storing_replies(ReplyStore(store.path)) as replies:
            for episode in played(done):
                store.add(episode)
        processes.gather(None)
        return processes.on_main_process(lambda: conclude(replies))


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
        "accuracy_by_rules": accuracy_of(majority_votes(examples, by_rules))["accuracy"],
    }


def _play(
    ensemble: Ensemble,
    society: Society,
    examples: Mapping[str, Example],
    keys: Sequence[EpisodeKey],
    temperature: float,
) -> Generator[Episode, None, None]:
    width = ensemble.width
    jobs = (
        ensemble.job(society, examples[id].problem, id, rollout=sample, temperature=temperature)
        for id, sample in keys
    )
    with progress(f"eval {society.name}", len(keys)) as advance:
        for ended, episode in enumerate(ensemble.play(jobs, width), 1):
            yield episode
            # Episodes end in bursts. Counting a burst's first alone would overstate the time left.
            if ended % width == 0 or ended == len(keys):
                advance(ended % width or width)


def announce(ensemble: Ensemble, society: Society, task: Task) -> None:
    size = len(task.examples)
    sample = f"{size} of {task.size}" if task.size > size else size
    say(f"{society.name} on {task.name} ({task.split}), {sample} problems")
    for name in members_of(ensemble.setup, society):
        member, weights, _ = ensemble.setup.resolve(name)
        trained = f", trained: {weights}" if weights else ", not trained here" if member.is_local else ""
        say(f"  {name}: {member.label}{trained}")
    if judge := ensemble.config.eval.judge:
        say(f"Open answers are also judged by {judge}: {ensemble.setup.resolve(judge)[0].label}")


def outage(which: str, errors: Sequence[str]) -> UserError:
    [(cause, _)] = Counter(errors).most_common(1)
    return UserError(
        f"Stopped, because {which} failed. The commonest cause:\n  {cause}\n"
        "Mend that, then run the command again. To go on whatever fails, "
        "--set eval.max_failures_in_a_row=null."
    )
