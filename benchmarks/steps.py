"""The steps of a study: each is done once, and timed."""

import gc
import json
import time
from collections.abc import Callable
from pathlib import Path

from immo.utils.files import write_json


def step(out: Path, name: str, work: Callable[[], dict]) -> dict:
    """The time of a step that was resumed is that of its last part."""
    file = out / "steps" / f"{name}.json"
    if not file.exists():
        gc.collect()  # The models of the step before.
        started, cpu = time.monotonic(), time.process_time()
        result = work()
        times = {
            "seconds": round(time.monotonic() - started),
            "cpu_seconds": round(time.process_time() - cpu),
        }
        write_json(file, {"version": 1, **result, **times})
    return json.loads(file.read_text())


def finished_steps(out: Path) -> dict[str, dict]:
    return {file.stem: json.loads(file.read_text()) for file in sorted(out.glob("steps/*.json"))}
