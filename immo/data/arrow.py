"""Rows of Parquet files and Arrow tables, with each embedded image left on disk until it is needed."""

import hashlib
import json
from bisect import bisect_right
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import lru_cache, partial, reduce
from itertools import accumulate
from operator import getitem
from pathlib import Path
from typing import Any

from immo.core.episode import ImageRef
from immo.utils.errors import UserError
from immo.utils.files import Record

CLIP_SUFFIXES = (".mp4", ".mov", ".avi", ".mkv", ".webm", ".m4v", ".mpg", ".wav", ".mp3", ".flac", ".m4a")


class ClassLabel(int):
    """A class's number, with the names that the file gives its classes."""

    names: tuple[str, ...]


class Struct(dict[str, Any]):
    """An object in Arrow data, where a field that only other rows have is null."""


class ArrowRows:
    """`data` is a Parquet file's path or a table. `source` begins the names of its images."""

    def __init__(self, data: Any, source: str) -> None:
        from pyarrow.dataset import dataset

        self._source, is_file = source, isinstance(data, Path)
        with _reading(source):
            self.data = dataset(data.absolute() if is_file else data)
            parts = self.data.get_fragments()
            self._groups = list(next(parts).split_by_row_group() if is_file else parts)
            sizes = (each.row_groups[0].num_rows if is_file else each.count_rows() for each in self._groups)
            self._starts = [0, *accumulate(sizes)]
        # The `datasets` library stores its features in the schema.
        info = json.loads((self.data.schema.metadata or {}).get(b"huggingface", b"{}")).get("info", {})
        self._features = info.get("features") or {}

    def __len__(self) -> int:
        return self._starts[-1]

    def __iter__(self) -> Iterator[Record]:
        batches = (batch for group in self._groups for batch in _read(group, self._source).to_batches(64))
        return map(self._record, range(len(self)), (row for batch in batches for row in batch.to_pylist()))

    def __getitem__(self, row: int) -> Record:
        return self._record(row, self._raw(row))

    def _raw(self, row: int) -> Any:
        at = bisect_right(self._starts, row) - 1
        return _read(self._groups[at], self._source).slice(row - self._starts[at], 1).to_pylist()[0]

    def _record(self, row: int, record: Record) -> Record:
        for column, value in record.items():
            if isinstance(value, bytes | dict | list):
                record[column] = _with_images(value, (column,), partial(self._image, row))
            elif isinstance(value, int) and (names := self._features.get(column, {}).get("names")):
                record[column] = label = ClassLabel(value)
                label.names = tuple(names)
        return record

    def _image(self, row: int, keys: tuple[Any, ...], content: bytes) -> ImageRef:
        return ImageRef(name := embedded_name(self._source, content), partial(self._fetch, row, keys, name))

    def _fetch(self, row: int, keys: tuple[Any, ...], name: str) -> bytes:
        content: bytes = reduce(getitem, keys, self._raw(row))
        if embedded_name(self._source, content) != name:
            raise UserError(f"{self._source} changed while it was in use. Run the command again.")
        return content


def _with_images(value: Any, keys: tuple[Any, ...], image: Callable[..., ImageRef]) -> Any:
    """`keys` lead from the row down to `value`. A video or a sound gives its file's name."""
    if isinstance(value, bytes):
        return image(keys, value) if value else None
    if isinstance(value, list):
        return [_with_images(item, (*keys, at), image) for at, item in enumerate(value)]
    if not isinstance(value, dict):
        return value
    fields = Struct({key: _with_images(item, (*keys, key), image) for key, item in value.items()})
    is_embedded = fields.get("bytes") and not str(fields.get("path")).lower().endswith(CLIP_SUFFIXES)
    return fields.get("bytes" if is_embedded else "path") if "bytes" in fields else fields


def without_nulls(value: Any) -> Any:
    """An object as it was before it was stored in Arrow."""
    if isinstance(value, Struct):
        return {key: without_nulls(item) for key, item in value.items() if item is not None}
    return list(map(without_nulls, value)) if isinstance(value, list) else value


def embedded_name(source: str, content: bytes) -> str:
    """An embedded image is named by its content, so repeats are known."""
    return f"{source}#{hashlib.sha256(content).hexdigest()[:16]}"


@lru_cache(maxsize=2)
def _read(group: Any, source: str) -> Any:
    with _reading(source):
        return group.to_table(use_threads=False)


@contextmanager
def _reading(source: str) -> Iterator[None]:
    import pyarrow

    try:
        yield
    except (pyarrow.ArrowException, OSError) as error:
        raise UserError(f"{source} cannot be read as Parquet ({error}). Get or save it again.") from error
