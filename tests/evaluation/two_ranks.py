"""Run under torchrun by test_processes.py, with the folder that holds its work."""

import json
import sys
import time
from datetime import timedelta
from pathlib import Path

from torch import distributed

from immo.evaluation import evaluate
from immo.utils import processes
from immo.utils.errors import UserError
from tests.evaluation.helpers import colour_task, number_of, reason, scripted

root, rank = Path(sys.argv[1]), processes.rank()
task, ensemble = colour_task(root / f"pictures{rank}", 9), scripted()
seen = {"stored": evaluate(ensemble, task, folder=root / "eval")}
seen["answered"] = [number_of(call) for call in ensemble["reasoner"].calls if call.kind == "answer"]
seen["in_memory"] = evaluate(scripted(), task)
seen["fewer_than_ranks"] = evaluate(scripted(), colour_task(root / f"one{rank}", 1), folder=root / "one")["n"]
try:
    evaluate(scripted(society="blind"), task, folder=root / "eval")
except UserError as error:
    seen["refusal"] = str(error)


def slow_on_the_first_rank(call):
    time.sleep(1 if call.kind == "answer" and not rank else 0)
    return reason(call)


distributed.distributed_c10d._set_pg_timeout(timedelta(seconds=0.2))
pair = colour_task(root / f"two{rank}", 2)
seen["uneven"] = [
    evaluate(scripted(slow_on_the_first_rank), pair, folder=folder)["n"] for folder in (root / "two", None)
]
(root / f"rank{rank}.json").write_text(json.dumps(seen))
