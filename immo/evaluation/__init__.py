"""Resumable evaluation, statistics and exports."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from immo.evaluation.comparison import compare
    from immo.evaluation.folder import eval_folder
    from immo.evaluation.runner import evaluate

__all__ = ["compare", "eval_folder", "evaluate"]

_MODULES = {"compare": "comparison", "eval_folder": "folder", "evaluate": "runner"}


def __getattr__(name: str) -> Any:
    # Lazy, because the config imports this package's settings and these modules import the config.
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)
