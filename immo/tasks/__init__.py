"""Benchmarks, users' files, the answer parser and metrics. No torch."""

from immo.tasks.answers import Verdict, judge
from immo.tasks.example import Example, Task
from immo.tasks.loading import load_for_training, load_task
from immo.tasks.parser import parse_choice

__all__ = [
    "Example",
    "Task",
    "Verdict",
    "judge",
    "load_for_training",
    "load_task",
    "parse_choice",
]
