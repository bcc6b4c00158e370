import json
import shutil
from pathlib import Path

import pytest

from benchmarks import metaqa, outcomes
from benchmarks.steps import step
from immo.runs.folder import Run
from immo.training.dialogues import read_dialogues

ROOT = Path(__file__).parents[2]
ROWS = ("one-search", "sft", "ppo", "observer", "tool-ppo")
TINY = "{build: {family: llama, width: 16, layers: 1}, max_new_tokens: 2}"
QUICK = [f"members={{reasoner: {TINY}, observer: {TINY}}}", "sft={epochs: 1, batch_size: 8}"]
QUICK += ["ppo={epochs: 2, epoch_size: {reasoner: 3, observer: 1}, batch_size: 3, group_size: 2}"]


def test_each_row_leaves_its_scores_and_no_data_and_is_scored_once(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(ROOT)
    data, out = shutil.copytree("examples/metaqa/sample", tmp_path / "metaqa"), tmp_path / "study"
    with (data / "one_hop.jsonl").open("w") as file:
        for film, year in (("The Salt Ledger", "1970"), ("Paper Lighthouse", "1971")):
            row = {"id": film, "question": f"When is {film} from?", "answers": [year]}
            print(json.dumps(row | {"chain": "movie_to_year", "entity": film}), file=file)
    words = ["--data", str(tmp_path), "--out", str(out), "--limit", "2", "--rows", *ROWS]
    words += [word for setting in QUICK for word in ("--set", setting)]
    metaqa.main(words)
    table = capsys.readouterr().out
    assert all(f"| `{row}`: {metaqa.ROWS[row].label} | 2 |" in table for row in ROWS)
    stored = "".join(file.read_text() for file in out.glob("results/val2/*.json"))
    assert str(tmp_path) not in stored and "film" not in stored

    *two_hop, one_hop = read_dialogues(out / "dialogues-chains-0.jsonl")
    assert len(two_hop) == 14 and {line.role for line in one_hop.lines if line.learn} == {"observer"}
    for row, members in (("ppo", 2), ("observer", 1), ("tool-ppo", 1)):
        steps = [line for line in Run(out / f"{row}-0").metrics() if line["stage"] == "ppo"]
        assert len({line["member"] for line in steps}) == members
    assert Run(out / "observer-0").config.ppo.epoch_size == 2

    monkeypatch.setattr("benchmarks.rows.evaluate", None)
    metaqa.main(words)
    assert capsys.readouterr().out == table


def test_a_seed_among_the_settings_is_refused(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(ROOT)
    with pytest.raises(SystemExit):
        metaqa.main(["--data", "examples/metaqa/sample", "--out", str(tmp_path), "--set", "seed=3"])
    assert "--seeds" in capsys.readouterr().err and not any(tmp_path.iterdir())


def test_a_table_pairs_rows_by_seed_and_problem(tmp_path):
    for row, seed, right in (("sft", 0, 2), ("sft", 1, 0), ("ppo", 0, 8)):
        scores = {str(id): float(id < right) for id in range(10)}
        about = {"version": 1, "row": row, "label": "x", "place": row == "ppo", "seed": seed}
        (tmp_path / f"{row}-{seed}.json").write_text(
            json.dumps(about | {"cpu_seconds": 120, "scores": scores})
        )
    _, _, sft, ppo = outcomes.table(tmp_path, "sft").splitlines()
    assert sft == "| `sft`: x | 10 | 20.0%, 0.0% |  | 2 |"
    assert "| 80.0% | +60.0 (" in ppo and "p = 0.031" in ppo


def test_a_step_counts_the_time_of_its_stopped_parts(tmp_path, monkeypatch):
    monkeypatch.setattr("time.process_time", iter([0, 5, 100, 107]).__next__)
    with pytest.raises(ZeroDivisionError):
        step(tmp_path, "work", lambda: 1 / 0)
    assert step(tmp_path, "work", dict)["cpu_seconds"] == 12


@pytest.mark.parametrize("study", ["metaqa", "tabmwp"])
def test_the_manuals_table_is_that_of_the_committed_rows(study):
    page = ROOT / f"docs/{study}.md"
    assert "<!-- table: " in page.read_text() and outcomes.with_tables(page) == page.read_text()
