"""The members that a config or run names, and their casting."""

from immo.ensemble.members import Ensemble, open_ensemble
from immo.ensemble.setup import Setup

__all__ = ["Ensemble", "Setup", "open_ensemble"]
