"""A run needs no --trust where the user made it, and no folder can claim that."""

import shutil
from pathlib import Path

import pytest

import immo
from immo.ensemble import open_ensemble
from immo.ensemble.trust import risks
from immo.training.stage import Request, open_stage

SOCIETY = "async def own(problem):\n    return 'ran'\n"


def make(out, config="tiny", source=None, trust=False, **changes):
    with open_stage(
        "prep", Request(Path(out), config, source and Path(source), changes=changes, trust=trust)
    ) as stage:
        stage.begin()


def needs_trust(run):
    try:
        open_ensemble(run=run).society()
    except immo.UserError as error:
        assert "--trust" in str(error)
        return True
    return False


@pytest.fixture(autouse=True)
def mine(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("own.py").write_text(SOCIETY)
    make("mine", society="own.py:own")


def test_ones_own_run_and_those_made_from_it_need_no_trust():
    Path("own.py").write_text(f"# Edited.\n{SOCIETY}")
    make("mine", config=None)
    make("next", config=None, source="mine")
    assert not needs_trust("mine") and not needs_trust("next")


def test_a_copy_or_another_user_needs_trust(monkeypatch):
    shutil.copytree("mine", "copy")
    assert needs_trust("copy")
    monkeypatch.setenv("IMMO_CACHE", "someone-else")
    assert needs_trust("mine")


def test_another_config_at_the_same_path_needs_trust():
    config = Path("mine/config.yaml")
    config.write_text(config.read_text().replace("seed: 0", "seed: 1"))
    assert needs_trust("mine")


def test_the_same_name_for_another_file_needs_trust(tmp_path, monkeypatch):
    Path("download").mkdir()
    Path("download/own.py").write_text(SOCIETY)
    monkeypatch.chdir("download")
    assert needs_trust(tmp_path / "mine")


def test_code_inside_the_run_is_known_by_its_content():
    shutil.copy("own.py", "mine")
    make("mine", society="mine/own.py:own")
    assert not needs_trust("mine")
    Path("mine/own.py").write_text(f"# Replaced.\n{SOCIETY}")
    assert needs_trust("mine")


def test_trusting_a_run_once_does_not_make_it_ones_own():
    shutil.copytree("mine", "theirs")
    make("theirs", config=None, trust=True)
    make("next", config=None, source="theirs", trust=True)
    assert needs_trust("theirs") and needs_trust("next")


def test_code_is_found_in_keys_and_lists_too():
    assert risks({"ppo": {"reward": {"a.py:f": 1}, "tools": [["b.py:g"]]}}) == {"a.py:f", "b.py:g"}
