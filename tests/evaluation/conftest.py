import csv

import pytest

from immo.agents.scripted import ScriptedAgent
from immo.ensemble import Ensemble
from tests.evaluation.helpers import COLOURS, observe, paint, reason


@pytest.fixture
def loads(monkeypatch):
    """Has the command line load scripted members in place of models, and lists each load."""
    names = []

    def load(ensemble, name):
        names.append(name)
        return ScriptedAgent(reason if name == "reasoner" else observe)

    monkeypatch.setattr(Ensemble, "_load", load)
    return names


@pytest.fixture
def table(tmp_path, monkeypatch):
    """A user's own file of 12 problems, in the working directory."""
    monkeypatch.chdir(tmp_path)
    with (tmp_path / "colours.csv").open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["id", "question", "image", "choices", "answer"])
        for i in range(12):
            image = paint(tmp_path / f"{i}.png", i).name
            writer.writerow(
                [f"p{i}", f"Which colour is number {i}?", image, "|".join(COLOURS), COLOURS[i % 3]]
            )
    return "colours.csv"
