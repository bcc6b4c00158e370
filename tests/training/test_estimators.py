"""Rollouts and updates of a policy so small that its gradient can be worked out exactly."""

import random
from types import SimpleNamespace

import pytest
import torch

from immo.config.loading import validate
from immo.core.episode import Problem, Reply, Tokens
from immo.data import Example
from immo.ensemble import Ensemble, Setup
from immo.runtime import Society
from immo.training.rl.rollouts import roll_out
from immo.training.rl.update import update
from tests.training.runs import rewarded_trajectories

WORDS = "ab"
PAYOFFS = {"aa": 0.0, "ab": 1.0, "b": 2.0}


async def one_or_two_turns(problem, reasoner):
    first = await reasoner("0", kind="ask")
    return first if first == "b" else first + await reasoner("1", kind="observe")


class Policy:
    """Says `b` with probability 0.1 at its first turn, and 0.5 at its second. It is its own learner."""

    name, samples_exactly, settings = "reasoner", True, SimpleNamespace(max_new_tokens=1)

    def __init__(self):
        self.logits = torch.tensor([[0.9, 0.1], [0.5, 0.5]]).log().requires_grad_()
        self.agent = self

    def respond(self, calls):
        table, replies = self.logits.softmax(1).tolist(), []
        logs = self.logits.log_softmax(1).tolist()
        for call in calls:
            state = int(call.messages[0].text)
            [word] = random.Random(call.seed).choices((0, 1), table[state])
            tokens = Tokens((state,), (word,), (logs[state][word],))
            replies.append(Reply(WORDS[word], tokens, confidence=table[state][word]))
        return replies

    def score(self, turns):
        states = [turn.reply.tokens.prompt_ids[0] for turn in turns]
        words = [turn.reply.tokens.reply_ids[0] for turn in turns]
        logprobs = self.logits.log_softmax(1)[states, words]
        return SimpleNamespace(logprobs_N=logprobs, entropy_N=torch.zeros_like(logprobs))

    def over_micro_batches(self, items, work):
        return [work(items)]

    def step(self, divisor, rate_scale):
        return 0.0


def exact_gradient(payoffs):
    policy = Policy()
    p = policy.logits.softmax(1)
    chances = {"aa": p[0, 0] * p[1, 0], "ab": p[0, 0] * p[1, 1], "b": p[0, 1]}
    sum(chances[answer] * payoffs[answer] for answer in chances).backward()
    return policy.logits.grad


def estimate(advantage, problems, payoffs, question_cost=0.0, scale="none"):
    """The gradient of the expected reward that one update follows, and the trajectories behind it."""
    ppo = {"advantage": advantage, "group_size": 3, "num_ppo_epochs": 1, "scale_rewards": scale}
    policy, config = Policy(), validate({"ppo": ppo})
    ensemble = Ensemble(Setup(config), agents={"reasoner": policy})
    ensemble.society = lambda: Society(one_or_two_turns)
    batch = [(slot, Example(str(slot), Problem("?"), "b")) for slot in range(problems)]
    groups = roll_out(ensemble, batch, "reasoner", config.ppo, seed=0)
    trajectories = rewarded_trajectories(groups, "reasoner", lambda _, e: payoffs[e.answer], question_cost)
    update(policy, None, trajectories, config.ppo, kl_coef=0, seed=0)
    return -policy.logits.grad / (3 * problems), trajectories


@pytest.mark.parametrize("advantage", ["group", "branch"])
def test_the_unscaled_estimate_is_the_exact_gradient(advantage):
    gradient, trajectories = estimate(advantage, 3000, PAYOFFS)
    exact = exact_gradient(PAYOFFS)
    assert exact[:, 1].tolist() == pytest.approx([0.135, 0.225])
    # Four standard errors. Without its weights, `branch` is out by 0.12.
    torch.testing.assert_close(gradient, exact, atol=0.022, rtol=0)
    first = [t for t in trajectories if t.turns[0].call.kind == "ask"]
    rare = sum(t.weight for t in first if t.turns[0].text == "b") / sum(t.weight for t in first)
    assert rare == pytest.approx(0.1, abs=0.015)


@pytest.mark.parametrize("advantage", ["group", "branch"])
def test_a_tiny_cost_stays_tiny_where_every_rollout_is_right(advantage):
    by_cost, _ = estimate(advantage, 50, dict.fromkeys(PAYOFFS, 1.0), question_cost=0.001, scale=None)
    by_answer, _ = estimate(advantage, 50, {"aa": 0.0, "ab": 0.0, "b": 1.0})
    assert by_answer[0, 1] > 0.02
    torch.testing.assert_close(by_cost, 0.001 * by_answer, atol=1e-6, rtol=0)
