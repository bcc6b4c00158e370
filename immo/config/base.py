"""The base of every part's settings."""

from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, PlainSerializer, model_validator

from immo.utils.errors import unknown


class Auto(int):
    """A size that is written `auto`. As a default, its number holds where there is no GPU to choose by."""


Size = Annotated[int, PlainSerializer(lambda size: "auto" if isinstance(size, Auto) else size)]
PositiveSize = Annotated[Size, Field(gt=0)]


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

    @model_validator(mode="before")
    @classmethod
    def _leave_auto_to_the_default(cls, values: Any) -> Any:
        if not isinstance(values, dict):
            return values
        sizes = {name for name, field in cls.model_fields.items() if isinstance(field.default, Auto)}
        return {key: value for key, value in values.items() if not (key in sizes and value == "auto")}
