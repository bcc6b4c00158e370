"""Stage 2: the members take turns, epoch by epoch. One learns while the others are its environment."""

import math
import random
import time
from collections.abc import Sequence
from contextlib import closing
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path

from immo.agents.local import LocalAgent
from immo.config.training import for_member
from immo.evaluation import evaluate
from immo.tasks import Example, Task, load_for_training
from immo.tasks.splits import sample
from immo.training.checkpoints import publish
from immo.training.learner import trainable_members
from immo.training.monitoring import CreditCheck, FailureCheck, rollout_statistics
from immo.training.objective import adapted_kl_coef
from immo.training.rewards import Reward, find_reward
from immo.training.rollouts import find_speakers, lowest_reward, roll_out, trajectories_of
from immo.training.stage import Stage
from immo.training.state import TrainingState
from immo.training.update import update
from immo.utils import processes
from immo.utils.errors import UserError
from immo.utils.files import Record
from immo.utils.seeding import derive_seed
from immo.utils.terminal import progress, say


@dataclass
class _Position:
    """All that a checkpoint holds beside tensors. The active member follows from `epoch`."""

    epoch: int = 0
    batch: int = 0
    step: int = 0
    epoch_seconds: float = 0.0
    generated_tokens: int = 0
    kl_coef: dict[str, float] = field(default_factory=dict)
    lowest_reward: dict[str, float] = field(default_factory=dict)
    start_accuracy: float | None = None
    best_epoch: int | None = None
    best_accuracy: float | None = None


def train_ppo(stage: Stage) -> Record:
    config, settings, ensemble = stage.config, stage.config.ppo, stage.ensemble
    reward = find_reward(ensemble.setup.require_trusted(settings.reward), ensemble)
    task, validation = load_for_training(settings.task, config.data)
    examples = sample(task.examples, settings.limit, config.seed)
    pictured = sample([e for e in task.examples if e.problem.image], settings.limit, config.seed)
    size = min(settings.validation_size, settings.limit or settings.validation_size)
    validation = replace(validation, examples=sample(validation.examples, size, config.seed))

    sees_images = find_speakers(ensemble, (pictured or examples)[0].problem)
    names = trainable_members(ensemble, settings.members, list(sees_images))
    if config.eval.judge in names:
        raise UserError(
            f"{config.eval.judge} would judge its own training. Set eval.judge to a member that stays frozen."
        )
    if settings.epochs < len(names):
        raise UserError(
            f"ppo.epochs is {settings.epochs}, too few for {names} in turn. Raise it, or set ppo.members."
        )
    stage.begin(task, inputs=[Path(settings.reward.rpartition(":")[0])])
    stage.announce(names)

    trainer = _Trainer(stage, names, reward)
    with closing(trainer.log):
        while trainer.at.epoch < settings.epochs:
            trainer.validate_start(validation)
            member = names[trainer.at.epoch % len(names)]
            shuffled = _shuffled(pictured if sees_images[member] else examples, config.seed, trainer.at.epoch)
            size = for_member(settings.epoch_size or len(shuffled), member)
            trainer.train_epoch(member, shuffled[:size])
            trainer.end_epoch(member, validation)
    summary = trainer.finish()
    stage.finish(summary)
    return summary


def _shuffled(examples: Sequence[Example], seed: int, epoch: int) -> list[Example]:
    return random.Random(derive_seed(seed, "ppo", epoch)).sample(examples, len(examples))


class _Trainer:
    def __init__(self, stage: Stage, names: Sequence[str], reward: Reward) -> None:
        self._stage, self._settings, self._reward = stage, stage.config.ppo, reward
        self.state = TrainingState(stage, names)
        self._learners, self.log = self.state.learners, self.state.log
        # The member once more, as PPO found it. With LoRA that is a second adapter on the same base.
        self._references = {name: LocalAgent(name, *stage.ensemble.setup.resolve(name)) for name in names}
        self.at = _Position(
            **{"kl_coef": dict.fromkeys(names, self._settings.kl_coef), **self.state.position}
        )

    def train_epoch(self, member: str, examples: Sequence[Example]) -> None:
        at, settings = self.at, self._settings
        if not examples:
            say(f"ppo: no problem has an image, so {member} has nothing to train on.")
        batches = math.ceil(len(examples) / settings.batch_size)
        failures, credit = FailureCheck(len(examples)), CreditCheck()
        allowance = 60 * settings.max_minutes / settings.epochs if settings.max_minutes else math.inf
        with progress(
            f"ppo, epoch {at.epoch + 1} of {settings.epochs}, {member}", batches, at.batch
        ) as advance:
            while at.batch < batches and at.epoch_seconds < allowance:
                started = time.monotonic()
                done = (at.epoch + at.batch / batches) / settings.epochs
                batch = examples[at.batch * settings.batch_size :][: settings.batch_size]
                self._step(member, batch, failures, credit, rate_scale=1 - done if settings.anneal else 1.0)
                at.batch += 1
                at.epoch_seconds += processes.gather(time.monotonic() - started)[0]
                advance(1)
                if self.state.checkpoints.is_due(at.step):
                    self.state.save(at.step, asdict(at))
        credit.warn(at.epoch + 1)

    def validate_start(self, validation: Task) -> None:
        """Once. The references play, since a checkpoint of immo 0.1.0 is past the start with no score."""
        if self.at.start_accuracy is not None or not validation.examples:
            return
        agents = self._stage.ensemble.agents
        agents.update(self._references)
        accuracy = self.at.start_accuracy = evaluate(self._stage.ensemble, validation, validating=True)[
            "accuracy"
        ]
        for name, learner in self._learners.items():
            agents[name] = learner.agent
            self._references[name].prefixes.clear()
        self.log.log(next(iter(self._learners)), epoch=0, step=0, val_accuracy=accuracy, generated_tokens=0)
        say(f"ppo, start: validation accuracy {accuracy:.1%}")

    def end_epoch(self, member: str, validation: Task) -> None:
        at, accuracy = self.at, None
        if validation.examples:
            accuracy = evaluate(self._stage.ensemble, validation, validating=True)["accuracy"]
            self.log.log(
                member,
                epoch=at.epoch,
                step=at.step,
                val_accuracy=accuracy,
                generated_tokens=at.generated_tokens,
            )
            say(f"ppo, epoch {at.epoch + 1}, {member}: validation accuracy {accuracy:.1%}")
        if self._rank(at.epoch, accuracy) >= self._rank(at.best_epoch or 0, at.best_accuracy):
            at.best_epoch, at.best_accuracy = at.epoch, accuracy
            self.state.keep_as_best()
            if self._all_have_trained(at.epoch):
                self._publish()
        at.epoch, at.batch, at.epoch_seconds = at.epoch + 1, 0, 0.0
        self.state.save(at.step, asdict(at))

    def finish(self) -> Record:
        """Publishes the best weights, and returns the summary."""
        at, kept_start = self.at, not self._beats_start(self.at.best_accuracy)
        self._publish()
        if kept_start:
            say(
                f"Warning: no epoch beat the start's validation accuracy of {at.start_accuracy:.1%} "
                f"(the best had {at.best_accuracy:.1%}), so ppo/ holds the weights that PPO started from. "
                "Raise ppo.epochs to train on, or in a new run set ppo.validation_size=0 to keep the last.",
                "yellow",
            )
        return {
            "step": at.step,
            "best_epoch": None if kept_start else at.best_epoch,
            "best_accuracy": at.start_accuracy if kept_start else at.best_accuracy,
            "generated_tokens": at.generated_tokens,
            "start_accuracy": at.start_accuracy,
            "kept_start": kept_start,
        }

    def _rank(self, epoch: int, accuracy: float | None) -> tuple[bool, float]:
        """Of the epochs that beat the start, those by which every member has trained come first."""
        return self._all_have_trained(epoch) and self._beats_start(accuracy), accuracy or 0.0

    def _all_have_trained(self, epoch: int) -> bool:
        return epoch + 1 >= len(self._learners)

    def _beats_start(self, accuracy: float | None) -> bool:
        return self.at.start_accuracy is None or (accuracy or 0.0) > self.at.start_accuracy

    def _publish(self) -> None:
        if self._beats_start(self.at.best_accuracy):
            self.state.publish()
        else:
            publish(self._stage, self._references)

    def _step(
        self,
        member: str,
        examples: Sequence[Example],
        failures: FailureCheck,
        credit: CreditCheck,
        rate_scale: float,
    ) -> None:
        at, settings = self.at, self._settings
        seed = derive_seed(self._stage.config.seed, "ppo step", at.step)
        groups = roll_out(
            self._stage.ensemble, processes.my_share(list(enumerate(examples))), member, settings, seed
        )
        failures.check(groups)
        lowest = at.lowest_reward.get(member, 0.0)
        trajectories = trajectories_of(groups, member, self._reward, settings.question_cost, lowest)
        at.lowest_reward[member] = lowest_reward(trajectories, lowest)
        credit.add(groups, trajectories)
        observed = rollout_statistics(groups, trajectories, member)
        kl_coef = at.kl_coef[member]
        learnt = update(
            self._learners[member],
            self._references[member],
            trajectories,
            settings,
            kl_coef=kl_coef,
            seed=seed,
            rate_scale=rate_scale,
        )
        if settings.kl_target and (kl := learnt.get("kl")) is not None:
            count = int(learnt["trajectories"] or 0)
            at.kl_coef[member] = adapted_kl_coef(kl_coef, kl, settings.kl_target, count, settings.kl_horizon)
        at.step += 1
        at.generated_tokens += int(observed.pop("generated") or 0)
        self.log.log(
            member,
            epoch=at.epoch,
            step=at.step,
            kl_coef=kl_coef,
            generated_tokens=at.generated_tokens,
            **observed,
            **learnt,
        )
