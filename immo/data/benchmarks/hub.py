"""Data sets from the Hugging Face Hub, or from its cache when the Hub is out of reach."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from immo.data.arrow import ArrowRows
from immo.utils.errors import UserError
from immo.utils.files import Record

_TIMEOUT_SECONDS = 5
_SUBSETS = re.compile(r"(?:available configs|configurations in the cache): \[?([^\]\n]+)")


class NotFetched(UserError):
    """The Hub did not give the data, and the cache does not hold it."""


def hub_records(
    repository: str, split: str, by_hand: str, revision: str | None
) -> tuple[Iterator[tuple[str, Record]], str]:
    """A split's rows, and the commit that they are from."""
    dataset, commit = hub_dataset(
        repository, by_hand, revision, split="validation" if split == "val" else split
    )
    rows = ArrowRows(dataset.data.table, repository)
    return ((f"row {number}", record) for number, record in enumerate(rows, 1)), commit


def hub_dataset(
    repository: str,
    by_hand: str,
    revision: str | None,
    *,
    subset: str | None = None,
    split: str | None = None,
) -> tuple[Any, str]:
    """The data set, and the commit that it is from."""
    import datasets

    with _hub_access(repository, by_hand) as reachable:
        # Unless told that it is offline, datasets retries for a long time before it looks in its cache.
        was_offline = datasets.config.HF_HUB_OFFLINE
        datasets.config.HF_HUB_OFFLINE = was_offline or not reachable
        try:
            dataset = datasets.load_dataset(repository, subset, split=split, revision=revision)
        except ValueError as error:
            # The library has no error class for a subset that must be named.
            if subset or not (listed := _SUBSETS.search(str(error))):
                raise
            raise UserError(
                f"{repository} has several subsets: {listed[1]}. Name one, as in {repository}:SUBSET."
            ) from error
        finally:
            datasets.config.HF_HUB_OFFLINE = was_offline
    # The library names its cache folder by the commit. Offline, it takes the newest whatever was asked for.
    part = next(iter(dataset.values())) if isinstance(dataset, dict) else dataset
    commit = Path(part.cache_files[0]["filename"]).parent.name
    if revision and not reachable and not commit.startswith(revision):
        raise UserError(
            f"The Hub is out of reach, and the cached {repository} is at revision {commit}, not {revision}."
        )
    return dataset, commit


def hub_file(repository: str, name: str, by_hand: str, revision: str | None) -> Path:
    """The file's folder is named by its commit."""
    from huggingface_hub import hf_hub_download

    with _hub_access(repository, by_hand) as reachable:
        return Path(
            hf_hub_download(
                repository, name, repo_type="dataset", revision=revision, local_files_only=not reachable
            )
        )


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
    except UserError:
        raise
    except Exception as error:
        cause = str(failure or error).strip().partition("\n")[0] or type(failure or error).__name__
        raise NotFetched(
            f"Cannot get {repository} from the Hugging Face Hub ({cause}).\n{by_hand}"
        ) from error
