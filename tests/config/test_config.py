import json
import subprocess
import sys

import pytest

from immo.config.loading import load_config
from immo.ensemble import open_ensemble
from immo.runs.folder import Run
from immo.utils.errors import UserError


@pytest.mark.parametrize("preset", ["tiny", "small", "modern", "paper"])
def test_presets_are_valid_and_survive_a_run_folder(preset, tmp_path):
    ensemble = open_ensemble(preset)
    assert [ensemble.society(name).name for name in ensemble.config.societies] == list(
        ensemble.config.societies
    )
    Run(tmp_path).save_config(ensemble.config)
    assert Run.open(tmp_path).config == ensemble.config


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("ppo.kl_coeff=1", "ppo: Unknown key 'kl_coeff'. Did you mean 'kl_coef'"),
        ("members.reasoner.lora.rnak=1", "Did you mean 'rank'"),
        ("sed=1", "Did you mean 'seed'"),
        ("ppo.epochs=0", "ppo.epochs: Input should be greater than 0"),
        ("cast.leader=resoner", "Did you mean 'reasoner'"),
        ("members.reasoner={model: a, person: true}", "exactly one of"),
        ("ppo.epochs", "not key=value"),
    ],
)
def test_a_wrong_setting_is_refused_with_its_cure(override, message):
    with pytest.raises(UserError, match=message):
        load_config("small", [override])


def test_a_file_extends_a_preset_and_a_new_source_replaces_the_old(tmp_path):
    (tmp_path / "mine.yaml").write_text(
        "extends: tiny\nmembers: {reasoner: {model: gpt2}}\nppo: {kl_coef: 1e-3}"
    )
    config = load_config(tmp_path / "mine.yaml", ["ppo.epochs=3"])
    assert (config.members["reasoner"].model, config.members["reasoner"].build) == ("gpt2", None)
    assert (config.ppo.kl_coef, config.ppo.epochs, config.ppo.task) == (0.001, 3, "shapes")


def test_a_run_from_a_later_release_is_refused(tmp_path):
    (tmp_path / "run.json").write_text(json.dumps({"version": 2}))
    with pytest.raises(UserError, match="Upgrade immo"):
        Run.open(tmp_path)


def test_someone_elses_run_runs_no_code_unless_trusted(tmp_path):
    code = tmp_path / "theirs.py"
    code.write_text(f"open({str(tmp_path / 'ran')!r}, 'w')\nasync def society(problem): return ''")
    Run(tmp_path).save_config(load_config("tiny", [f"society={code}:society"]))
    with pytest.raises(UserError, match="--trust"):
        open_ensemble(run=tmp_path).society()
    assert not (tmp_path / "ran").exists()
    assert open_ensemble(run=tmp_path, trust=True).society().name == "society"
    assert open_ensemble(run=tmp_path, changes={"society": f"{code}:society"}).society().name == "society"


@pytest.mark.parametrize(
    "member",
    [
        "{model: m, endpoint: {url: 'http://127.0.0.1:9/v1', key_env: HOME}}",
        "{model: m, trust_remote_code: true}",
    ],
)
def test_someone_elses_run_names_no_address_or_remote_code(member, tmp_path):
    Run(tmp_path / "theirs").save_config(load_config("tiny", [f"members.reasoner={member}"]))
    with pytest.raises(UserError, match="--trust"):
        open_ensemble(run=tmp_path / "theirs")["reasoner"]
    with pytest.raises(UserError, match="--trust"):
        open_ensemble("tiny", overrides=[f"members.reasoner.run={tmp_path / 'theirs'}"])["reasoner"]


def test_help_inspect_score_and_config_errors_import_no_torch(tmp_path):
    (tmp_path / "replies.jsonl").write_text('{"id": "test-0", "reply": "A"}\n')
    program = """
import sys
from immo.cli import main
for line in sys.argv[1:]:
    try:
        main(line.split())
    except SystemExit as left:
        print("exit", left.code or 0, "torch" in sys.modules, file=sys.stderr)
"""
    lines = [
        "--help",
        "inspect --task shapes --limit 2",
        "score replies.jsonl --task shapes",
        "ppo --out r --set ppo.epoch=1",
    ]
    done = subprocess.run(
        [sys.executable, "-c", program, *lines], capture_output=True, text=True, cwd=tmp_path
    )
    assert [line for line in done.stderr.splitlines() if line.startswith("exit")] == ["exit 0 False"] * 3 + [
        "exit 2 False"
    ]
    assert "Traceback" not in done.stderr
