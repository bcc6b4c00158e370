"""A trained member as a folder for plain peft or transformers."""

import json
import shutil
from pathlib import Path

from immo.agents.local import LocalAgent
from immo.ensemble import Ensemble
from immo.models.families import family_of
from immo.models.loading import read_config
from immo.utils.errors import UserError
from immo.utils.files import Record, write_json

# Weights and tokenizers. No pickle or code that a run folder may hold is passed on.
_SUFFIXES = {".safetensors", ".json", ".jinja", ".model", ".txt"}


def write_member(ensemble: Ensemble, name: str, draft: Path, destination: Path) -> Record:
    """Writes into `draft`, which will become `destination`."""
    settings, _, seed = ensemble.setup.resolve(name)
    weights, folder = ensemble.setup.weights[name], draft / name
    files = [file for file in weights.glob("*") if file.suffix in _SUFFIXES and not file.is_symlink()]
    if not any(file.suffix == ".safetensors" for file in files):
        raise UserError(f"The weights of {name} are missing from {weights}. Restore them, or train again.")
    folder.mkdir()
    for file in files:
        shutil.copyfile(file, folder / file.name)

    base, described_by = settings.model, settings.model if settings.lora else folder
    if settings.lora and settings.build:
        # Its base exists only as a seed, which peft could do nothing with.
        base, described_by = str(destination / f"{name}.base"), draft / f"{name}.base"
        LocalAgent(name, settings.model_copy(update={"lora": None}), seed=seed).save(described_by)
    config, start = read_config(str(described_by), settings)
    family, base = family_of(config), start.base if start else base
    if settings.lora:
        adapter = json.loads((folder / "adapter_config.json").read_bytes())
        task_type = None if family.sees_images else "CAUSAL_LM"
        write_json(
            folder / "adapter_config.json",
            adapter | {"base_model_name_or_path": base, "task_type": task_type},
        )
    return {
        "format": "peft" if settings.lora else "transformers",
        "base": base,
        **({"continues": start.source} if start else {}),
        "class": family.loader,
        "sees_images": family.sees_images,
    }
