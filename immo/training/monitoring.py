"""What a step's rollouts show over all ranks: their statistics, and when they fail or earn nothing."""

import statistics
from collections import defaultdict
from collections.abc import Sequence

from immo.tasks import judge
from immo.tasks.no_credit import no_credit_warning
from immo.training.rollouts import Group, Trajectory
from immo.utils import processes
from immo.utils.errors import UserError
from immo.utils.terminal import say

_MOST_FAILED_PROBLEMS = 256


def rollout_statistics(
    groups: Sequence[Group], trajectories: Sequence[Trajectory], member: str
) -> dict[str, float | None]:
    """Means, and the count of tokens `generated`."""
    played = [(group.example, episode) for group in groups for episode in group.episodes]
    sampled = [turn for _, episode in played for turn in episode.turns if not turn.replayed]
    mine: dict[str, Sequence[float]] = {
        "reward": [trajectory.reward for trajectory in trajectories],
        "reply_length": [turn.reply.reply_tokens for turn in sampled if turn.member == member],
        "unparsed_rate": [not judge(example, episode.answer).parsed for example, episode in played],
        "failed_rate": [episode.error is not None for _, episode in played],
        "trimmed_rate": [turn.reply.prompt_trimmed for turn in sampled],
        "questions": [episode.questions_asked for _, episode in played],
        "generated": [turn.reply.reply_tokens for turn in sampled],
    }
    values: dict[str, list[float]] = defaultdict(list)
    for share in processes.gather(mine):
        for name, column in share.items():
            values[name] += column
    means = {name: statistics.fmean(column) if column else None for name, column in values.items()}
    return means | {"generated": sum(values["generated"])}


class FailureCheck:
    """For one epoch. A member may botch a whole step and still learn; a broken society never recovers."""

    def __init__(self, epoch_size: int) -> None:
        self._patience, self._failed_problems = min(epoch_size, _MOST_FAILED_PROBLEMS), 0

    def check(self, groups: Sequence[Group]) -> None:
        mine = [[(episode.error, episode.failed_on_reply) for episode in group.episodes] for group in groups]
        problems = [problem for share in processes.gather(mine) for problem in share]
        ends = [end for problem in problems for end in problem]
        if not all(error for error, _ in ends):
            self._failed_problems = 0
            return
        self._failed_problems += len(problems)
        failure = f"All {len(ends)} episodes of a step failed. The first: {ends[0][0]}"
        if len(ends) > 1 and not any(on_reply for _, on_reply in ends):
            raise UserError(failure)
        if self._failed_problems >= max(self._patience, 2):
            raise UserError(
                f"{failure}\nNone has finished in {self._failed_problems} problems, so there is nothing to "
                "learn from. Mend the society, or warm the members up on replies that it accepts."
            )
        say(f"Warning: {failure}", "yellow")


class CreditCheck:
    """For one epoch. A right answer counts as credit too, since a user's reward may never rise above 0."""

    def __init__(self) -> None:
        self._earned = False
        self._replies: list[tuple[str | None, str | None, float]] = []

    def add(self, groups: Sequence[Group], trajectories: Sequence[Trajectory]) -> None:
        self._earned |= any(trajectory.reward > 0 for trajectory in trajectories)
        for group in groups if not self._earned else ():
            for reply in (episode.answer for episode in group.episodes):
                self._replies.append((group.example.answer, reply, judge(group.example, reply).score))

    def warn(self, epoch: int) -> None:
        """All ranks must call it together."""
        shares = processes.gather(None if self._earned else self._replies)
        warning = no_credit_warning(row for share in shares for row in share or ())
        if warning and None not in shares:
            say(f"Warning: ppo, epoch {epoch}: {warning}", "yellow")
