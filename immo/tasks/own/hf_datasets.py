"""Hugging Face data sets: on the Hub by their id, in a folder written by `save_to_disk`, or in memory."""

import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from immo.config.data import DataSettings
from immo.tasks.benchmarks.hub import hub_dataset
from immo.tasks.own.in_memory import given_tables, records_of
from immo.tasks.own.tables import Row, is_table, record_row
from immo.tasks.splits import split_name
from immo.utils.errors import UserError

_HUB_ID = re.compile(r"(?P<repository>(?P<owner>\w[\w.-]*)/[\w.-]+)(?::(?P<subset>[^:/]+))?", re.ASCII)
_BY_HAND = "Check its id, or its path if it is yours. A private or gated data set needs `hf auth login`."


def open_dataset(name: str) -> dict[str, Any] | None:
    """A table for each split. None if `name` is not a data set."""
    if tables := given_tables(name):
        return tables
    path = Path(name).expanduser()
    if os.path.isfile(path / "dataset_dict.json") or all(  # noqa: PTH113
        os.path.isfile(path / file)  # noqa: PTH113
        for file in ("state.json", "dataset_info.json")
    ):
        dataset = _load_from_disk(path)
    # Under a folder that exists, or with a table's suffix, it is a mistyped path.
    elif (id := _HUB_ID.fullmatch(name)) and not is_table(path) and not os.path.isdir(id["owner"]):  # noqa: PTH112
        dataset = hub_dataset(id["repository"], _BY_HAND, subset=id["subset"])
    else:
        return None
    splits = dataset if isinstance(dataset, dict) else {"train": dataset}
    # In MMLU and MMMU, dev holds a few worked examples and validation the real split, so it comes last.
    ordered = sorted(splits.items(), key=lambda item: item[0] != "dev")
    return {split_name(split): part.data.table for split, part in ordered}


def dataset_rows(name: str, tables: Mapping[str, Any], settings: DataSettings) -> Iterator[Row]:
    """A table under the name "" has no split of its own."""
    for split, table in tables.items():
        for number, record in enumerate(records_of(table, Path(name).name), 1):
            row = record_row(f"{split} row {number}".lstrip(), record, settings)
            yield row._replace(split=split, default_id=f"{split}-{number}" if split else "")


def _load_from_disk(path: Path) -> Any:
    import datasets
    import pyarrow

    try:
        return datasets.load_from_disk(str(path))
    except (OSError, ValueError, LookupError, TypeError, pyarrow.ArrowException) as error:
        raise UserError(f"{path} cannot be read as a saved data set ({error}). Save it again.") from error
