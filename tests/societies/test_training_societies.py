"""Societies with no training code in them run, are scored and train, by the ordinary commands."""

from pathlib import Path

import pytest
from PIL import Image
from safetensors.numpy import load_file

from immo.runs.folder import Run

OWN = f"{Path(__file__).parents[2] / 'examples' / 'cross_examine.py'}:cross_examine"
BRIEF = """
extends: tiny
members:
  reasoner: {build: {width: 16, layers: 1}, max_new_tokens: 3}
  observer: {build: {width: 16, layers: 1}, max_new_tokens: 3}
  leader: {build: {family: llama, width: 16, layers: 1}, lora: null}
societies:
  mindstorm: {rounds: 1, summary_tokens: 3, know: true, change: true}
  cross_examine: {questions: 1}
prep: {limit: 12}
sft: {epochs: 1, warmup_steps: 0}
ppo: {epochs: 3, epoch_size: 32, batch_size: 32, validation_size: 0}
"""


@pytest.mark.parametrize(
    ("society", "trained"),
    [(OWN, {"reasoner", "observer"}), ("mindstorm", {"reasoner", "observer", "leader"})],
)
def test_a_society_trains_is_scored_and_runs(cli, tmp_path, monkeypatch, society, trained):
    monkeypatch.chdir(tmp_path)
    Path("brief.yaml").write_text(BRIEF)
    for stage in ("prep", "sft", "ppo"):
        outcome = cli(stage, "--config", "brief.yaml", "--society", society, "--out", "run")
        assert outcome.code == 0, outcome.err

    run = Run.open("run")
    assert set(run.stage("sft")["members"]) == set(run.stage("ppo")["members"]) == trained
    for member in trained:
        before, after = (load_file(run.weights(s)[member] / "model.safetensors") for s in ("sft", "ppo"))
        assert any((before[name] != after[name]).any() for name in before)

    scores = cli(
        "eval", "--run", "run", "--society", society, "--task", "shapes", "--limit", 4, "--json"
    ).json
    assert (scores["n"], scores["unparsed"]) == (4, 0)

    Image.new("RGB", (32, 32)).save("photo.png")
    problem = ("photo.png", "--question", "What color?", "--choice", "red", "--choice", "blue")
    document = cli("society", "run", society, *problem, "--run", "run", "--json").json
    assert document["answer"] in ("red", "blue")
    assert {turn["member"] for turn in document["turns"]} == trained
