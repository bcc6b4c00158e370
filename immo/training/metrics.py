"""Metrics go to the run's metrics.jsonl, and to wandb when asked."""

import json
import netrc
import os
from typing import Any

from immo.runs.folder import VERSION
from immo.training.stage import Stage
from immo.utils.errors import import_extra
from immo.utils.files import append_lines, write_atomically
from immo.utils.processes import is_main_process
from immo.utils.terminal import say


class MetricsLog:
    def __init__(self, stage: Stage, logged: int) -> None:
        """Keeps the stage's first `logged` lines: later ones followed the checkpoint, and will recur."""
        self.logged, self._stage = logged, stage
        self._wandb: Any = None
        if not is_main_process():
            return
        records = stage.run.metrics()
        own = [index for index, record in enumerate(records) if record["stage"] == stage.name]
        if dropped := set(own[logged:]):
            kept = (json.dumps(record) + "\n" for index, record in enumerate(records) if index not in dropped)
            write_atomically(stage.run.metrics_file, "".join(kept))
        if stage.config.wandb:
            self._wandb = _start_wandb(stage)

    def log(self, member: str, **values: float | None) -> None:
        self.logged += 1
        if is_main_process():
            record = {"version": VERSION, "stage": self._stage.name, "member": member, **values}
            append_lines(self._stage.run.metrics_file, [record])
        if self._wandb:
            self._wandb.log({f"{self._stage.name}/{member}/{name}": value for name, value in values.items()})

    def close(self) -> None:
        if self._wandb:
            self._wandb.finish()


def _start_wandb(stage: Stage) -> Any:
    wandb = import_extra("wandb", "wandb")
    mode = os.environ.get("WANDB_MODE", "online")
    if mode == "online" and not _is_logged_in():
        say("wandb has no key, so it logs offline. Later, run `wandb login` and `wandb sync`.")
        mode = "offline"
    return wandb.init(
        project=stage.config.wandb,
        name=f"{stage.run.path.name}-{stage.name}",
        config=stage.config.model_dump(mode="json"),
        dir=stage.run.path,
        mode=mode,
    )


def _is_logged_in() -> bool:
    try:
        hosts = netrc.netrc(os.environ.get("NETRC")).hosts
    except (OSError, netrc.NetrcParseError):
        hosts = {}
    return bool(os.environ.get("WANDB_API_KEY")) or any("wandb" in host for host in hosts)
