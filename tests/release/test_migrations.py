"""A stored run goes by the defaults of the release that began it."""

import json
import shutil
from pathlib import Path

import pytest

from immo.config.loading import load_config, validate
from immo.runs import migrations
from immo.runs.folder import Run
from tests.release.surface import EVAL

CONFIG = Path(__file__).with_name("config.yaml")


def test_every_entry_of_the_table_is_a_setting_with_a_value_that_it_takes():
    member = "members.m={model: any, endpoint: {url: 'http://127.0.0.1/v1'}}"
    for key, value in (entry for table in migrations.FORMER.values() for entry in table.items()):
        change = f"{key.replace('*', 'm')}={json.dumps(value)}"
        assert load_config("tiny", [member, "ppo.advantage=group", change])
        migrations._default(key)


@pytest.mark.parametrize("command", [[], ["--config", "mine.yaml"]])
def test_a_group_run_of_the_first_release_resumes_under_its_own_estimator(cli, stored, command):
    config, index = Path("run/config.yaml"), json.loads(Path("run/run.json").read_text())
    config.write_text(config.read_text().replace("advantage: gae", "advantage: group"))
    index["stages"]["ppo"]["settings"]["ppo.advantage"] = "group"
    Path("run/run.json").write_text(json.dumps(index))
    shutil.copy(config, "mine.yaml")

    for _ in range(2):  # The second time, the folder is as today's release writes it.
        assert cli("ppo", "--out", "run", *command, "--json").json["step"] == 6
        ppo = Run(Path("run")).config.ppo
        assert (ppo.leave_one_out, ppo.scale_rewards) == (False, "group")
    assert "was False, is the default" in cli("ppo", "--out", "run", "--set", "ppo.leave_one_out=true").err


def test_a_stage_that_has_not_begun_takes_todays_defaults():
    assert migrations.config({"ppo": {"advantage": "group"}}, ("sft",))["ppo"] == {"advantage": "group"}


@pytest.mark.parametrize(("advantage", "scale"), [("group", "none"), ("branch", "none"), ("gae", None)])
def test_the_second_releases_groups_stay_unscaled(advantage, scale):
    stored = {"ppo": {"advantage": advantage, "leave_one_out": True, "scale_rewards": "none"}}
    assert validate(migrations.config(stored, ("sft", "ppo"))).ppo.scale_rewards == scale


def test_a_changed_default_is_neither_a_change_nor_hides_one(cli, stored, monkeypatch):
    """As if the first release's replies had had 7 tokens by default, so that it recorded no such number."""
    monkeypatch.setitem(migrations.FORMER[2], "members.*.max_new_tokens", 7)
    for file in (Path("run/run.json"), *Path("run/evals").glob("*/eval.json")):
        text = file.read_text()
        lines = [line for line in text.splitlines() if not line.endswith('max_new_tokens": 7,')]
        assert len(lines) < len(text.splitlines())
        file.write_text("\n".join(lines))
    before = set(Path("run/evals").iterdir())
    assert Path(cli(*EVAL, "--json").json["folder"]) in before
    changed = cli("sft", "--out", "run", "--set", "members.reasoner.max_new_tokens=32")
    assert "members.reasoner.max_new_tokens: was 7" in changed.err


def test_a_report_of_any_release_is_replaced_and_no_other_file(cli, stored):
    Path("old.html").write_text('<meta charset="utf-8">\n<title>run · immo</title>\n<style>', "utf-8")
    assert cli("report", "run", "--out", "old.html").code == 0
    assert cli("report", "run", "--out", "run/metrics.jsonl").code == 2
    assert Run(Path("run")).metrics()
