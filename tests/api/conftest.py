import pytest

import immo
from tests.api.sums import ROWS, SETTINGS, check


@pytest.fixture(scope="session")
def warm(tmp_path_factory):
    """A solver and a critic after SFT. Start from it; do not train in it."""
    return immo.sft(tmp_path_factory.mktemp("sums"), ROWS, config="tiny", society=check, settings=SETTINGS)
