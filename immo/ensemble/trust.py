"""Which values of a config run code or contact an address, and which of a run's the user chose.

What the user chose is recorded in their own cache, so that no run folder can claim it for itself.
"""

import hashlib
import json
import os
from collections.abc import Iterator, Mapping, Set
from contextlib import suppress
from pathlib import Path
from typing import Any

from immo.config.loading import leaves
from immo.runs.folder import Run
from immo.utils.errors import UserError
from immo.utils.files import cache_folder, files_digest, read_json, write_json
from immo.utils.plugins import is_reference, names_a_file

VERSION = 1


def risks(values: Mapping[str, Any]) -> set[str]:
    flat = leaves(values)
    # A function object runs only if the caller has handed over that very function.
    found = {text for text in texts(values) if names_a_file(text) and not is_reference(text)}
    for key, value in flat.items():
        if isinstance(value, str) and key.endswith("endpoint.url"):
            found.add(value)
        elif key.endswith("trust_remote_code") and value:
            found.add(str(flat.get(key.removesuffix("trust_remote_code") + "model")))
    return found


def texts(values: Any) -> Iterator[str]:
    """Every key and value that is text, at any depth."""
    if isinstance(values, str):
        yield values
    elif isinstance(values, Mapping | list | tuple):
        for item in values.items() if isinstance(values, Mapping) else values:
            yield from texts(item)


def remember(run: Run, chosen: Set[str]) -> None:
    """Call it once the run's config is written."""
    if places := {value: _place(run, value) for value in sorted(chosen)}:
        with suppress(OSError):  # The run then needs --trust.
            write_json(_record(run), {"version": VERSION, "config": _config(run), "chosen": places})


def remembered(run: Run) -> frozenset[str]:
    """Nothing, if the run was made elsewhere or its config has been replaced."""
    with suppress(UserError):
        if (record := read_json(_record(run), VERSION))["config"] == _config(run):
            return frozenset(
                value for value, place in record["chosen"].items() if place == _place(run, value)
            )
    return frozenset()


def _record(run: Run) -> Path:
    return cache_folder() / "own-runs" / f"{hashlib.sha256(bytes(run.path.resolve())).hexdigest()[:32]}.json"


def _config(run: Run) -> str:
    return files_digest([run.path / "config.yaml"])


def _place(run: Run, value: str) -> str:
    """A relative path is another file in another working folder. One inside the run is known by content."""
    name = value.rpartition(":")[0] if names_a_file(value) else value
    if not os.path.exists(path := Path(name).expanduser()):  # noqa: PTH110
        return value
    if not (path := path.resolve()).is_relative_to(run.path.resolve()):
        return str(path)
    return json.dumps([str(path), files_digest([path, *path.glob("**/*.py")])])
