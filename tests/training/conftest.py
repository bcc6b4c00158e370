import pytest

from immo.training import pipeline
from tests.training.runs import request


@pytest.fixture(scope="session")
def warmed(tmp_path_factory):
    """A finished SFT run. Start from it; do not write to it."""
    out = tmp_path_factory.mktemp("warmed")
    pipeline.sft(request(out))
    return out
