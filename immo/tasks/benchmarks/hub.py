"""Data sets from the Hugging Face Hub, or from its cache when the Hub is out of reach."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from immo.tasks.parquet import BATCH_ROWS, lazy_records
from immo.tasks.records import Record
from immo.utils.errors import UserError

_TIMEOUT_SECONDS = 5


def hub_records(repository: str, split: str, by_hand: str) -> Iterator[tuple[str, Record]]:
    import datasets

    with _hub_access(repository, by_hand) as reachable:
        # Unless told that it is offline, datasets retries for a long time before it looks in its cache.
        was_offline = datasets.config.HF_HUB_OFFLINE
        datasets.config.HF_HUB_OFFLINE = was_offline or not reachable
        try:
            table = datasets.load_dataset(
                repository, split="validation" if split == "val" else split
            ).data.table
        finally:
            datasets.config.HF_HUB_OFFLINE = was_offline

    def cell(column: str, row: int) -> Any:
        return table.column(column)[row].as_py()

    records = lazy_records(table.to_batches(BATCH_ROWS), repository, cell)
    return ((f"row {number}", record) for number, record in enumerate(records, 1))


def hub_file(repository: str, name: str, by_hand: str) -> Path:
    from huggingface_hub import hf_hub_download

    with _hub_access(repository, by_hand) as reachable:
        return Path(hf_hub_download(repository, name, repo_type="dataset", local_files_only=not reachable))


@contextmanager
def _hub_access(repository: str, by_hand: str) -> Iterator[bool]:
    """Yields whether the Hub answers. Its clients' errors share no base class, so all are caught."""
    from huggingface_hub import HfApi

    failure = None
    try:
        HfApi().dataset_info(repository, timeout=_TIMEOUT_SECONDS)
    except Exception as error:
        failure = error
    try:
        yield failure is None
    except Exception as error:
        cause = str(failure or error).strip().partition("\n")[0] or type(failure or error).__name__
        raise UserError(f"Cannot get {repository} from the Hugging Face Hub ({cause}).\n{by_hand}") from error
