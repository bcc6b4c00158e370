import os
from pathlib import Path

import nbformat
from nbclient import NotebookClient

import immo
from immo.runs.folder import Run

NOTEBOOK = Path(__file__).parents[2] / "examples/solver_and_critic.ipynb"


def test_the_notebook_trains_a_solver_and_a_critic_in_25_lines(tmp_path):
    notebook = nbformat.read(NOTEBOOK, as_version=4)
    code = [cell for cell in notebook.cells if cell.cell_type == "code"]
    assert sum(len(cell.source.splitlines()) for cell in code) <= 25

    environment = os.environ | {"PYTHONPATH": str(Path(immo.__file__).parents[1])}
    client = NotebookClient(notebook, timeout=None, startup_timeout=600)
    client.execute(cwd=str(tmp_path), env=environment)

    steps = [line for line in Run(tmp_path / "runs/review").metrics() if "reward" in line]
    assert {line["member"] for line in steps} == {"solver", "critic"}
    assert all(line.keys() >= {"rewards/right", "rewards/brief"} for line in steps)
    printed = next(output.text for output in code[-1].outputs if output.get("name") == "stdout")
    before, after = map(float, printed.split()[:2])
    assert after > max(before, 0.5)  # Chance is a third.
    assert "critic (answer)</th>" in code[-1].outputs[-1].data["text/html"]
