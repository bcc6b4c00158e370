from contextlib import ExitStack

import pytest

from tests.server.helpers import Served


@pytest.fixture
def served():
    with ExitStack() as stack:
        yield Served(stack)
