"""What a member is, as JSON, so that an eval or a stage resumes only with the same one."""

from pathlib import Path
from typing import Any

from immo.config.endpoint import PACING
from immo.ensemble.setup import Setup
from immo.utils.files import Record, files_digest

# These change how fast or where a member runs, not what it is.
_PLACEMENT = {"device", "batch_size", "kv_cache_mb", "feature_cache_mb", "gradient_checkpointing"}


def member_identity(setup: Setup, name: str) -> Record:
    """Loads no model."""
    member, weights = setup.config.members[name], setup.weights.get(name)
    if member.run:
        member, weights, _ = setup.resolve(name)
    ignored: Any = {**dict.fromkeys(_PLACEMENT, True), "endpoint": PACING}
    identity = member.model_dump(mode="json", exclude=ignored, exclude_defaults=True)
    if member.is_local and member.model:
        files = sorted(Path(member.model).glob("*"))
        identity["files"] = [[file.name, file.stat().st_size, file.stat().st_mtime_ns] for file in files]
    return identity | {"weights": files_digest(weights.glob("*.safetensors")) if weights else None}
