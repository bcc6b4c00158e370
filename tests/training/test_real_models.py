"""The `small` preset's pretrained models, through a few problems."""

import json

import pytest
from PIL import Image, ImageDraw

from immo.agents.local import LocalAgent
from immo.config.members import MemberSettings
from immo.runs.folder import Run
from tests import tiny
from tests.training.runs import same, weights

pytestmark = pytest.mark.real

SMALLEST = "HuggingFaceTB/SmolLM2-135M-Instruct"
COLORS = ["red", "blue", "green"]


@pytest.fixture
def pictures(tmp_path):
    for color in COLORS:
        picture = Image.new("RGB", (256, 256), "white")
        ImageDraw.Draw(picture).ellipse((40, 40, 216, 216), color)
        picture.save(tmp_path / f"{color}.png")
    return tmp_path


def test_untrained_models_hold_a_monologue_about_the_picture(cli, pictures):
    choices = [word for color in COLORS for word in ("--choice", color)]
    document = cli("ask", pictures / "blue.png", "What color is the circle?", *choices, "--json").json
    questions = [turn["text"] for turn in document["turns"] if turn["kind"] == "ask"]
    assert len(questions) == 2
    assert all(question.endswith("?") for question in questions)
    assert document["answer"] == "blue"


def test_sft_ppo_and_eval_change_both_members(cli, pictures):
    rows = [
        {"question": "What color is the circle?", "choices": COLORS, "answer": color, "image": f"{color}.png"}
        | {"split": split}
        for color, split in zip([*COLORS, "red"], ["train", "train", "test", "val"], strict=True)
    ]
    (pictures / "task.json").write_text(json.dumps(rows))
    out, task = pictures / "run", pictures / "task.json"
    settings = ["societies.monologue.turns=1", "sft.held_out=0", "ppo.validation_size=0"]
    words = ["--out", out, "--task", task, *(word for setting in settings for word in ("--set", setting))]
    assert cli("sft", "--config", "small", *words, "--json").json["dialogues"] >= 1
    assert cli("ppo", *words, "--json").json["step"] == 2
    for member in ("observer", "reasoner"):
        assert not same(weights(out / "sft" / member), weights(out / "ppo" / member))
    assert [m["kl"] for m in Run(out).metrics() if "kl" in m] == pytest.approx([0, 0], abs=1e-3)
    result = cli("eval", "--run", out, "--task", task, "--json").json
    assert (result["n"], result["unparsed"], result["failed"]) == (1, 0, 0)


@pytest.mark.parametrize("bits", [4, 8])
def test_a_quantized_model_answers_and_has_gradients(bits):
    agent = LocalAgent("m", MemberSettings(model=SMALLEST, quantize=bits, gradient_checkpointing=True))
    parameters = agent.trainable()
    [turn] = tiny.turns_of(agent, [tiny.call("What is the capital of France?", max_tokens=8)])
    assert "Paris" in turn.text
    agent.score([turn]).logprobs_N.sum().backward()
    assert all(value.grad.any() for name, value in parameters.items() if "lora_B" in name)
