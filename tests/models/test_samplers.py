import pytest
import torch

from immo.agents.local import LocalAgent
from immo.config.members import MemberSettings
from immo.runs.folder import Run
from immo.training import pipeline
from tests import tiny
from tests.training.runs import request

APART = {"dtype": "float32", "sampler_dtype": "bfloat16"}


@torch.no_grad()
def gap(agent, turns):
    sampled_N = torch.tensor([p for turn in turns for p in turn.reply.tokens.logprobs])
    return (agent.score(turns).logprobs_N.cpu() - sampled_N).abs().mean()


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", {}),
        ("llama", {"lora": None}),
        ("blip2-opt", {"lora": None, "train_vision": True}),
        ("smolvlm", {}),
    ],
)
def test_a_sampler_in_another_precision_is_given_every_update(family, settings):
    agent, calls = tiny.agent(family, **APART, **settings), tiny.calls_for(family, temperature=1.0)
    assert not agent.samples_exactly
    for step in range(3):
        turns = tiny.turns_of(agent, calls)
        assert 1e-5 < (rounding := gap(agent, turns)) < 0.03
        tiny.disturb(agent, step)
        assert gap(agent, turns) > 3 * rounding
    assert {parameter.dtype for parameter in agent.trainable().values()} == {torch.float32}


def test_members_that_share_a_sampler_keep_their_own_adapters(tmp_path):
    settings = MemberSettings(model=tiny.saved_model("llama", tmp_path / "base"), max_new_tokens=6, **APART)
    trained = LocalAgent("trained", settings)
    tiny.disturb(trained)
    trained.save(tmp_path / "adapter")
    agents = [
        trained,
        LocalAgent("untouched", settings),
        LocalAgent("loaded", settings, tmp_path / "adapter"),
    ]
    calls = tiny.calls_for("llama", temperature=1.0)
    for agent in agents * 2:
        assert gap(agent, tiny.turns_of(agent, calls)) < 0.03
    assert agents[0].respond(calls) == agents[2].respond(calls) != agents[1].respond(calls)


def test_the_learners_own_precision_needs_no_copy():
    assert tiny.agent("llama", dtype="float32", sampler_dtype="float32").samples_exactly


def test_ppo_logs_the_gap_to_a_bfloat16_sampler(tmp_path):
    members = [
        f"members.{name}={{dtype: float32, sampler_dtype: bfloat16}}" for name in ("reasoner", "observer")
    ]
    pipeline.ppo(request(tmp_path, "ppo.start=base", *members))
    gaps = [line["sampler_gap"] for line in Run(tmp_path).metrics() if "sampler_gap" in line]
    assert len(gaps) == 4 and all(1e-4 < gap < 0.1 for gap in gaps)
