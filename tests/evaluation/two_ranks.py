"""Run under torchrun by test_processes.py, with the folder that holds its work."""

import json
import sys
from pathlib import Path

from immo.evaluation import evaluate
from immo.utils import processes
from immo.utils.errors import UserError
from tests.evaluation.helpers import colour_task, number_of, scripted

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
(root / f"rank{rank}.json").write_text(json.dumps(seen))
