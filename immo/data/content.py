"""Problems and images by their content, whatever their files are called."""

import hashlib
import json
import os
import re
from collections import Counter
from collections.abc import Sequence, Set
from functools import cache
from typing import NamedTuple

from immo.core.episode import ImageRef, Problem
from immo.data.example import Example
from immo.data.splits import family_of, linked

_NAMED_BY_CONTENT = re.compile(r"(?:#|^image-)([0-9a-f]{16})(?:[0-9a-f]{8})?$")


class Seen(NamedTuple):
    """The `digests` of the problems that members were trained on, and of those kept to validate them."""

    trained: Set[str] = frozenset()
    validated: Set[str] = frozenset()

    def joined(self, *others: "Seen") -> "Seen":
        trained, validated = (frozenset().union(*sets) for sets in zip(self, *others, strict=True))
        return Seen(trained, validated)


def digests(*problems: Problem) -> set[str]:
    """One for each image. A problem without an image has one for its text, with its choices in any order."""
    found = (list(map(_short_digest, problem.images)) or [_text_digest(problem)] for problem in problems)
    return {digest for each in found for digest in each if digest}


def _short_digest(image: ImageRef) -> str:
    """Of its bytes. A missing file has none."""
    if image.fetch:
        named = _NAMED_BY_CONTENT.search(image.source)
        return named[1] if named else _digest(image.read())
    try:
        status = os.stat(image.source)  # noqa: PTH116
        return _file_digest(image, (status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns))
    except OSError:
        return ""


def example_digest(example: Example) -> str:
    """Of all that training may read."""
    problem = example.problem
    posed = [problem.question, problem.choices, problem.hint, problem.images]
    keys = [example.answer, example.accepted, example.direct_answers, example.rationales, example.caption]
    text = json.dumps(
        [posed, keys, list(example.columns.items())],
        default=lambda value: _short_digest(value) if isinstance(value, ImageRef) else type(value).__name__,
        skipkeys=True,
    )
    return _digest(text.encode())


def families(examples: Sequence[Example]) -> list[str]:
    """Each example's family, after joining those that hold an identical image or an identical problem."""
    images = {image for example in examples for image in example.problem.images}
    sizes = {image: _size(image) for image in images}
    counts = Counter(sizes.values())
    # A file that no other equals in size needs no reading.
    alike = {image: _short_digest(image) for image in images if counts[sizes[image]] > 1 or None in counts}
    names, first_with, pairs = list(map(family_of, examples)), dict[str, str](), []
    for name, example in zip(names, examples, strict=True):
        found = list(map(alike.get, example.problem.images)) or [_text_digest(example.problem)]
        pairs += [
            (name, first_with[d]) for d in filter(None, found) if first_with.setdefault(d, name) != name
        ]
    joined = linked(pairs)
    return [joined.get(name, name) for name in names]


def _size(image: ImageRef) -> int | None:
    return None if image.fetch else os.path.getsize(image.source) if os.path.isfile(image.source) else -1  # noqa: PTH113, PTH202


def _text_digest(problem: Problem) -> str:
    texts = [problem.hint, problem.question, *sorted(problem.choices)]
    texts += [f"{name} {cell}" for name, cell in sorted(problem.columns.items())]
    return _digest(json.dumps([" ".join(text.split()) for text in texts]).encode())


@cache
def _file_digest(image: ImageRef, version: object) -> str:
    return _digest(image.read())


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]
