"""Rows of Arrow data, with each embedded image left on disk until it is needed."""

import hashlib
from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

from immo.core.episode import ImageRef
from immo.tasks.records import Record
from immo.utils.errors import UserError

BATCH_ROWS = 64


def read_parquet(path: Path) -> Iterator[Record]:
    import pyarrow
    from pyarrow.parquet import ParquetFile

    try:
        with ParquetFile(path) as file:
            batches = file.iter_batches(BATCH_ROWS, use_threads=False)
            yield from lazy_records(
                batches, path.name, partial(_cell, path.absolute(), path.stat().st_mtime_ns)
            )
    except (pyarrow.ArrowException, OSError) as error:
        raise UserError(f"{path} cannot be read as Parquet ({error}). Download or save it again.") from error


def lazy_records(batches: Iterable[Any], source: str, cell: Callable[[str, int], Any]) -> Iterator[Record]:
    """`cell(column, row)` reads one value again. An image is named by its content, so repeats are known."""
    row = 0
    for batch in batches:
        for record in batch.to_pylist():
            for column, value in record.items():
                if isinstance(value, bytes) or (isinstance(value, dict) and "bytes" in value):
                    if content := _content(value):
                        name = f"{source}#{hashlib.sha256(content).hexdigest()[:16]}"
                        record[column] = ImageRef(name, partial(_fetch, cell, column, row))
                    else:
                        record[column] = value.get("path") if isinstance(value, dict) else None
            yield record
            row += 1


def _content(value: Any) -> bytes:
    content: bytes = value["bytes"] if isinstance(value, dict) else value
    return content


def _fetch(cell: Callable[[str, int], Any], column: str, row: int) -> bytes:
    return _content(cell(column, row))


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
