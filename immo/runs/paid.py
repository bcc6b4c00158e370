"""Endpoints' replies, stored as they arrive, so that a command that stops pays for none of them again."""

import threading
from pathlib import Path

from immo.core.episode import Reply
from immo.utils import processes
from immo.utils.files import append_lines, read_lines
from immo.utils.terminal import say

VERSION = 1
_FIELDS = [name for name in Reply.__dataclass_fields__ if name not in ("tokens", "image")]


class PaidReplies:
    """By a digest of the request. Each rank adds to a file of its own in `folder`, and reads those of all."""

    def __init__(self, folder: Path, name: str = "paid") -> None:
        self._folder, self._pattern = folder, f"{name}.rank*.jsonl"
        self._file = folder / f"{name}.rank{processes.rank()}.jsonl"
        self._writing = threading.Lock()
        self._earlier = {
            line["request"]: Reply(**{field: line[field] for field in _FIELDS if field in line})
            for file in sorted(folder.glob(self._pattern))
            for line in read_lines(file, VERSION)
        }
        if self._earlier:
            say(f"{len(self._earlier)} replies of endpoints are stored, and will not be paid for again.")

    def get(self, request: str) -> Reply | None:
        return self._earlier.get(request)

    def add(self, request: str, reply: Reply) -> None:
        line = {"version": VERSION, "request": request} | {field: getattr(reply, field) for field in _FIELDS}
        with self._writing:
            append_lines(self._file, [line])

    def discard(self) -> None:
        """Once all that they were needed for is stored. One rank does this for all."""
        for file in self._folder.glob(self._pattern):
            file.unlink()
