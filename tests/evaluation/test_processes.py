import json
import signal
import subprocess
import sys
from pathlib import Path

from immo.evaluation import evaluate
from immo.evaluation.folder import EvalFolder
from tests.evaluation.helpers import colour_task, scripted

REPOSITORY = Path(__file__).parents[2]

KILLED_AT_THE_THIRD = """
import os, pathlib, signal, sys
from immo.evaluation import evaluate
from tests.evaluation.helpers import colour_task, number_of, reason, scripted

def doomed(call):
    return os.kill(os.getpid(), signal.SIGKILL) if number_of(call) == 2 else reason(call)

root = pathlib.Path(sys.argv[1])
evaluate(scripted(doomed, eval={"width": 1}), colour_task(root / "pictures", 9), folder=root / "eval")
"""


def test_two_ranks_finish_what_a_killed_process_began_with_each_problem_once(tmp_path):
    killed = subprocess.run([sys.executable, "-c", KILLED_AT_THE_THIRD, tmp_path], cwd=REPOSITORY)
    assert killed.returncode == -signal.SIGKILL
    folder = EvalFolder(tmp_path / "eval")
    first, second = folder.transcripts.read_text().splitlines(keepends=True)
    # As if the killed eval had had four ranks.
    folder.transcripts.write_text(first)
    (folder.path / "transcripts.rank3.jsonl").write_text(second + second[:50])

    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
    command = [*torchrun, "--nproc-per-node", "2", "-m", "tests.evaluation.two_ranks", tmp_path]
    done = subprocess.run(command, cwd=REPOSITORY, capture_output=True, text=True, timeout=500)
    assert done.returncode == 0, done.stderr

    ranks = [json.loads((tmp_path / f"rank{rank}.json").read_text()) for rank in range(2)]
    assert [sorted(rank["answered"]) for rank in ranks] == [[2, 4, 6, 8], [3, 5, 7]]
    assert [record["id"] for record in folder.records()] == [f"p{i}" for i in range(9)]
    assert not list(folder.path.glob("transcripts.rank*"))
    alone = evaluate(scripted(), colour_task(tmp_path / "pictures", 9))
    for rank in ranks:
        assert rank["in_memory"] == alone
        assert rank["stored"] == alone | {"folder": str(folder.path)}
        assert rank["fewer_than_ranks"] == 1
        assert rank["uneven"] == [2, 2], "One rank waits for longer than the default group's timeout."
        assert "differs in" in rank["refusal"]
