"""What PPO measures over all ranks: statistics, failures, stalls, sample episodes and validation."""

import statistics
from collections import Counter, deque
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from immo.config.training import PpoSettings
from immo.core.episode import Episode, Turn
from immo.data import Task
from immo.ensemble import Setup
from immo.evaluation.summary import no_credit_warning
from immo.rewards import judge
from immo.rewards.named import mean_rewards
from immo.runs.transcripts import problem_to_json
from immo.training.rl.rollouts import Group, Trajectory, differing
from immo.utils import processes
from immo.utils.errors import FailureStreaks
from immo.utils.files import Record
from immo.utils.own_code import OwnCodeFailed
from immo.utils.terminal import warn

_MOST_FAILED_PROBLEMS = 256
_STALLED_STEPS, _STALLED_SHARE, _COLLAPSED_ENTROPY = 6, 0.85, 0.15
_FEWEST, _MOST = 4, 8


def rollout_statistics(
    groups: Sequence[Group], trajectories: Sequence[Trajectory], member: str, in_groups: bool
) -> dict[str, float | None]:
    played = [(group.example, episode) for group in groups for episode in group.episodes]
    sampled = _sampled_turns(groups)
    mine: dict[str, Sequence[float]] = {
        "reward": [trajectory.reward for trajectory in trajectories],
        "equal_groups_rate": [not differ for differ in differing(trajectories).values()] if in_groups else [],
        "reply_length": [turn.reply.reply_tokens for turn in sampled if turn.member == member],
        "cut_off_rate": [turn.reply.cut_off for turn in sampled if turn.member == member],
        "unparsed_rate": [not judge(example, episode.answer).parsed for example, episode in played],
        "failed_rate": [episode.error is not None for _, episode in played],
        "trimmed_rate": [turn.reply.prompt_trimmed for turn in sampled],
        "questions": [episode.questions_asked for _, episode in played],
    }
    shares = processes.gather(mine)
    values = {name: [value for share in shares for value in share[name]] for name in mine}
    means = {name: statistics.fmean(column) if column else None for name, column in values.items()}
    by_name, by_role = mean_rewards(processes.joined(r for group in groups for r in group.rewards.values()))
    means |= {f"rewards/{name}": mean for name, mean in by_name.items()}
    means |= {f"role_rewards/{role}": mean for role, mean in by_role.items()}
    return means | {"reward_std": statistics.pstdev(values["reward"]) if values["reward"] else None}


def rollout_costs(groups: Sequence[Group], setup: Setup) -> Counter[str]:
    """The tokens `generated`, and what endpoints were asked and said, if the config has any."""
    endpoints = {name for name, member in setup.config.members.items() if member.endpoint}
    turns = _sampled_turns(groups)
    mine = {"generated": sum(turn.reply.reply_tokens for turn in turns)}
    if endpoints:
        replies = [turn.reply for turn in turns if turn.member in endpoints and not turn.reply.cached]
        mine["endpoint_calls"] = len(replies)
        mine["endpoint_prompt_tokens"] = sum(reply.prompt_tokens for reply in replies)
        mine["endpoint_reply_tokens"] = sum(reply.reply_tokens for reply in replies)
    costs: Counter[str] = Counter()
    for share in processes.gather(mine):
        costs.update(share)
    return costs


def _sampled_turns(groups: Sequence[Group]) -> list[Turn]:
    return [turn for group in groups for e in group.episodes for turn in e.turns if not turn.replayed]


def why_no_update(steps: Sequence[Record], settings: PpoSettings) -> str | None:
    """The cause that the metrics of a member's steps show, or None if any step moved its weights."""
    if any(step.get("grad_norm") for step in steps):
        return None
    rewarded = [step for step in steps if step["reward"] is not None]
    if not steps:
        return "it had no problem to train on. A member that sees needs problems with an image."
    if not rewarded:
        return "it had no turn in an episode that could be rewarded. Check that the society calls it."
    if settings.mask_truncated_completions and all(step.get("cut_off_rate") == 1 for step in rewarded):
        return (
            "all its replies were cut off, and ppo.mask_truncated_completions leaves those out. "
            "Raise its max_new_tokens."
        )
    if settings.advantage == "rejection":
        return "no rollout earned more than 0, and rejection sampling learns only from those that do."
    levels = {step["reward"] for step in rewarded}
    if len(levels) == 1 and not any(step.get("reward_std") for step in rewarded):
        return (
            f"every episode earned {levels.pop():g}, so none was better than another. Warm it up with SFT, "
            "use problems that it gets right only sometimes, or give partial credit with ppo.reward."
        )
    if all(step.get("equal_groups_rate", 1) == 1 for step in rewarded):
        return (
            "all rollouts of each problem earned the same, so none was better than another. "
            "Raise ppo.group_size or ppo.temperature, or give partial credit with ppo.reward."
        )
    return "no token with an advantage got loss. See cut_off_rate and sampler_clip_fraction in its metrics."


class FailureCheck:
    """For one epoch. A member may botch a whole step and still learn; a broken society never recovers."""

    def __init__(self, epoch_size: int) -> None:
        self._failures = FailureStreaks[object](max(min(epoch_size, _MOST_FAILED_PROBLEMS), 2))

    def check(self, groups: Sequence[Group]) -> None:
        mine = [[(episode.error, episode.failed_on_reply) for episode in group.episodes] for group in groups]
        problems = [problem for share in processes.gather(mine) for problem in share]
        ends = [end for problem in problems for end in problem]
        if not all(error for error, _ in ends):
            self._failures.clear()
            return
        failure = f"All {len(ends)} episodes of a step failed. The first: {ends[0][0]}"
        if len(ends) > 1 and not any(on_reply for _, on_reply in ends):
            raise OwnCodeFailed(failure)
        if streak := max(map(self._failures.add, problems), key=len):
            raise OwnCodeFailed(
                f"{failure}\nNone has finished in {len(streak)} problems, so there is nothing to "
                "learn from. Mend the society, or warm the members up on replies that it accepts."
            )
        warn(failure)


class StallCheck:
    """Warns once a member's recent steps have had nearly nothing to compare, and again if that recurs."""

    def __init__(self, member: str, settings: PpoSettings) -> None:
        self._member, self._settings, self._warned = member, settings, False
        self._steps: deque[Record] = deque(maxlen=_STALLED_STEPS)

    def add(self, metrics: Record, step: int) -> None:
        if metrics["reward"] is not None:
            self._steps.append(metrics)
        if len(self._steps) < _STALLED_STEPS:
            return
        # With a critic there are no groups, and a step's episodes are compared with each other.
        rates = (
            not m["reward_std"] if self._settings.has_critic else m["equal_groups_rate"] for m in self._steps
        )
        equal = statistics.fmean(rates)
        if equal >= _STALLED_SHARE and not self._warned:
            warn(
                f"{self._member} has stalled at step {step}. In its last {_STALLED_STEPS} steps, "
                f"{equal:.0%} of the groups had equal rewards, and those teach nothing. {self._cure()}"
            )
        self._warned = equal >= (_STALLED_SHARE - 0.1 if self._warned else _STALLED_SHARE)

    def _cure(self) -> str:
        reward = statistics.fmean(step["reward"] for step in self._steps)
        entropy = statistics.fmean([step["entropy"] for step in self._steps if "entropy" in step] or [0.0])
        if self._settings.reward in ("exact_match", "judge") and reward >= _STALLED_SHARE:
            return f"Its mean reward is {reward:.2f}, so stop here or give it harder problems."
        if 0 < entropy < _COLLAPSED_ENTROPY:
            return (
                f"Its entropy has collapsed to {entropy:.2f}, so it tries no other replies. In a new run, "
                "lower ppo.learning_rate, or raise ppo.entropy_coef, ppo.kl_coef or ppo.temperature."
            )
        return (
            "In a new run, warm it up on more dialogues, give partial credit with ppo.reward, "
            "or use groups with a larger ppo.group_size and ppo.revisit_share=0.5."
        )


class CreditCheck:
    """Warns of an epoch without credit. A right answer counts, since a user's reward may never exceed 0."""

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
            warn(f"ppo, epoch {epoch}: {warning}")


def sample_records(groups: Sequence[Group], trajectories: Sequence[Trajectory], run: Path) -> list[Record]:
    """The rollouts of the step's first problems, whichever ranks played them. All must ask together."""
    mine = [
        (group.slot, _record(group, episode, trajectories, run))
        for group in groups
        if group.slot * len(group.episodes) < _FEWEST
        for episode in group.episodes[:_MOST]
    ]
    slotted = sorted(processes.joined(mine), key=lambda pair: pair[0])
    return [record for _, record in slotted[:_MOST]]


def _record(group: Group, episode: Episode, trajectories: Sequence[Trajectory], run: Path) -> Record:
    earned = group.rewards.get(episode.rollout)
    own = [t.reward for t in trajectories if (t.slot, t.rollout) == (group.slot, episode.rollout)]
    return {
        "id": episode.id,
        "rollout": episode.rollout,
        **problem_to_json(episode.problem, run),
        "answer": group.example.answer,
        "reply": episode.answer,
        "error": episode.error,
        "reward": sum(own) / len(own) if own else None,
        "rewards": earned.by_name if earned else {},
        "role_rewards": earned.by_role if earned else {},
        "turns": [
            _turn(turn, earned.by_turn.get(turn.call.key) if earned else None) for turn in episode.turns
        ],
    }


def _turn(turn: Turn, reward: float | None) -> Record:
    about = {"role": turn.call.role, "member": turn.member, "kind": turn.call.kind, "text": turn.text}
    optional = {"thought": turn.reply.thought, "cut_off": turn.reply.cut_off, "replayed": turn.replayed}
    optional["observed"] = turn.observation
    return about | {k: v for k, v in optional.items() if v} | ({} if reward is None else {"reward": reward})


@dataclass(frozen=True)
class Validation:
    task: Task
    by_reward: bool = False

    @property
    def measure(self) -> str:
        unanswered = self.task.examples and all(example.answer is None for example in self.task.examples)
        return "reward" if unanswered or (self.by_reward and self.task.examples) else "accuracy"

    def score(self, result: Record) -> float:
        if self.measure not in result:
            raise OwnCodeFailed(f"The reward failed on the validation problems. {result['rewards_error']}")
        return float(result[self.measure])

    def written(self, score: float | None) -> str:
        return f"{score:.1%}" if self.measure == "accuracy" else f"{score:.4g}"


def validation_metrics(result: Record) -> dict[str, float]:
    return {f"val_{key}": result[key] for key in ("accuracy", "reward") if result.get(key) is not None}


def validation_summary(logged: Sequence[Record], kept: int | None) -> Record:
    """From PPO's metrics, the scores of the start and of the epoch that was kept. None is the start."""
    lines = {line["epoch"] if line["step"] else None: line for line in logged if "reward" not in line}
    return {"start_accuracy": None, "best_accuracy": None} | {
        key.replace("val", name, 1): value
        for name, epoch in (("start", None), ("best", kept))
        for key, value in lines.get(epoch, {}).items()
        if key.startswith("val_")
    }
