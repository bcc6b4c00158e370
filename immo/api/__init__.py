"""The Python API. The commands call it."""

from immo.api.evaluation import Evaluation, evaluate
from immo.api.mind import Mind, load
from immo.api.training import Training, ppo, sft

__all__ = ["Evaluation", "Mind", "Training", "evaluate", "load", "ppo", "sft"]
