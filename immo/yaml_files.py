"""YAML as people write it."""

from pathlib import Path
from typing import Any

import yaml

from immo.errors import UserError


def read_yaml(path: Path) -> dict[str, Any]:
    values = parse_yaml(path.read_text(encoding="utf-8-sig"), str(path))
    if not isinstance(values, dict):
        raise UserError(f"{path} must hold `key: value` lines.")
    return values


def parse_yaml(text: str, where: str) -> Any:
    try:
        return yaml.safe_load(text)
    except yaml.YAMLError as error:
        raise UserError(f"{where} is not valid YAML: {error}") from error
