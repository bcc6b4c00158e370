from datetime import datetime

import pytest


@pytest.fixture(autouse=True)
def fixed_date(monkeypatch):
    """Some chat templates write the date, which would change a random model's reply from day to day."""
    monkeypatch.setattr("immo.models.families.general._STARTED", datetime(2026, 1, 1))
