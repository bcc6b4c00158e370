"""The `modern` preset's path, through a tiny model of its class."""

import json

from tests import architectures
from tests.training.runs import QUICK


def test_a_thinking_pair_is_trained_exported_and_trained_on_from_its_export(tmp_path, cli):
    architectures.save("qwen3_5", tmp_path / "qwen")
    settings = [*QUICK, "prep={task: shapes-source, teacher: rules, limit: 4}", "sft.epochs=1"]
    settings += ["ppo={task: shapes, epoch_size: 4, batch_size: 4, validation_size: 0}"]
    settings += ["members.reasoner={thinking: true, max_thought_tokens: 3}"]

    def train(stage, run, **models):
        named = [f"members.{name}.model={model}" for name, model in models.items()]
        words = [word for setting in [*settings, *named] for word in ("--set", setting)]
        assert cli(stage, "--config", "modern", "--out", tmp_path / run, *words, "--json").json
        assert cli("export", tmp_path / run, "--out", tmp_path / f"{run}-{stage}").code == 0

    train("sft", "first", reasoner=tmp_path / "qwen", observer=tmp_path / "qwen")
    settings.append("ppo.start=base")
    train("ppo", "second", **{name: tmp_path / "first-sft" / name for name in ("reasoner", "observer")})

    log = [
        json.loads(line)
        for file in (tmp_path / "second").glob("**/*metrics*.jsonl")
        for line in file.read_text().splitlines()
    ]
    steps = [entry for entry in log if "kl" in entry]
    assert {entry["member"] for entry in steps} == {"reasoner", "observer"}
    assert all(abs(entry["kl"]) < 1e-3 and entry["sampler_gap"] < 1e-3 for entry in steps)
    exported = tmp_path / "second-ppo" / "reasoner"
    [base] = exported.parent.glob("*.base")  # Both members are on one copy.
    assert json.loads((exported / "adapter_config.json").read_text())["base_model_name_or_path"] == base.name
    assert (base / "model.safetensors").read_bytes() == (tmp_path / "qwen/model.safetensors").read_bytes()
    assert "taken further" in (exported / "README.md").read_text()
