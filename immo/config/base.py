"""The base of every part's settings."""

from typing import Any

from pydantic import BaseModel, ConfigDict, model_validator

from immo.utils.errors import unknown


class Settings(BaseModel):
    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        use_attribute_docstrings=True,
        allow_inf_nan=False,
        hide_input_in_errors=True,
        coerce_numbers_to_str=True,
    )

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown_keys(cls, values: Any) -> Any:
        if isinstance(values, dict):
            unknown_keys = [str(key) for key in values if key not in cls.model_fields]
            if unknown_keys:
                raise ValueError(" ".join(unknown("key", key, cls.model_fields) for key in unknown_keys))
        return values
