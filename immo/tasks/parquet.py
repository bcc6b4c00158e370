"""Rows of Arrow data, with each embedded image left on disk until it is needed."""

import hashlib
import json
from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache, partial, reduce
from operator import getitem
from pathlib import Path
from typing import Any, Self

from immo.core.episode import ImageRef
from immo.tasks.records import Record
from immo.utils.errors import UserError

BATCH_ROWS = 64


class ClassLabel(int):
    """A class's number, with the names that the file gives its classes."""

    names: tuple[str, ...]

    @classmethod
    def of(cls, number: int, names: tuple[str, ...]) -> Self:
        label = cls(number)
        label.names = names
        return label


def read_parquet(path: Path) -> Iterator[Record]:
    import pyarrow
    from pyarrow.parquet import ParquetFile

    try:
        with ParquetFile(path) as file:
            batches = file.iter_batches(BATCH_ROWS, use_threads=False)
            yield from _lazy_records(
                batches, path.name, partial(_cell, path.absolute(), path.stat().st_mtime_ns)
            )
    except (pyarrow.ArrowException, OSError) as error:
        raise UserError(f"{path} cannot be read as Parquet ({error}). Download or save it again.") from error


def table_records(table: Any, source: str) -> Iterator[Record]:
    def cell(column: str, row: int) -> Any:
        return table.column(column)[row].as_py()

    return _lazy_records(table.to_batches(BATCH_ROWS), source, cell)


def embedded_name(source: str, content: bytes) -> str:
    """An embedded image is named by its content, so repeats are known."""
    return f"{source}#{hashlib.sha256(content).hexdigest()[:16]}"


def _lazy_records(batches: Iterable[Any], source: str, cell: Callable[[str, int], Any]) -> Iterator[Record]:
    """`cell(column, row)` reads one value again."""
    row = 0
    for batch in batches:
        classes = _class_names((batch.schema.metadata or {}).get(b"huggingface", b"{}"))
        for record in batch.to_pylist():
            for column, value in record.items():
                if column in classes and isinstance(value, int):
                    record[column] = ClassLabel.of(value, classes[column])
                elif isinstance(value, bytes | dict | list):
                    record[column] = _with_lazy_images(value, source, partial(cell, column, row))
            yield record
            row += 1


@lru_cache(maxsize=8)
def _class_names(metadata: bytes) -> dict[str, tuple[str, ...]]:
    """By column, from the features that the `datasets` library stores in a schema."""
    features = json.loads(metadata).get("info", {}).get("features") or {}
    return {
        column: tuple(feature["names"])
        for column, feature in features.items()
        if isinstance(feature, dict) and feature.get("_type") == "ClassLabel" and feature.get("names")
    }


def _with_lazy_images(value: Any, source: str, read: Callable[[], Any], keys: tuple[Any, ...] = ()) -> Any:
    """`keys` lead from the cell that `read` gives down to `value`."""
    if isinstance(value, bytes):
        return ImageRef(embedded_name(source, value), partial(_fetch, read, keys)) if value else None
    if isinstance(value, list):
        return [_with_lazy_images(item, source, read, (*keys, at)) for at, item in enumerate(value)]
    if isinstance(value, dict):
        fields = {key: _with_lazy_images(item, source, read, (*keys, key)) for key, item in value.items()}
        return (fields["bytes"] or fields.get("path")) if "bytes" in fields else fields
    return value


def _fetch(read: Callable[[], Any], keys: tuple[Any, ...]) -> bytes:
    content: bytes = reduce(getitem, keys, read())
    return content


def _cell(path: Path, modified: int, column: str, row: int) -> Any:
    if path.stat().st_mtime_ns != modified:
        raise UserError(f"{path} changed while it was in use. Run the command again.")
    metadata = _metadata(path, modified)
    for group in range(metadata.num_row_groups):
        if row < (rows := metadata.row_group(group).num_rows):
            break
        row -= rows
    return _column(path, modified, column, group)[row].as_py()


@lru_cache(maxsize=64)
def _metadata(path: Path, modified: int) -> Any:
    from pyarrow.parquet import read_metadata

    return read_metadata(path)


@lru_cache(maxsize=2)
def _column(path: Path, modified: int, column: str, group: int) -> Any:
    """A row group is the least that Parquet can read."""
    from pyarrow.parquet import ParquetFile

    with ParquetFile(path, metadata=_metadata(path, modified)) as file:
        return file.read_row_group(group, columns=[column]).column(0)
