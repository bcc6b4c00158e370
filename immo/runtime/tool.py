"""What a plain function's signature says about the tool that it is, and running it within limits."""

import asyncio
import copy
import functools
import inspect
import json
import time
import typing
from collections.abc import Awaitable, Callable, Mapping, Sequence
from concurrent.futures import wait
from typing import Any

from PIL import Image
from pydantic import BaseModel, ConfigDict, Field, PydanticUserError, ValidationError, create_model

from immo.config.episode import ToolSettings
from immo.core.episode import ImageRef, Reply, ToolSchema, image_mark
from immo.core.images import image_from
from immo.core.tool_calls import ERROR, ToolCall, signature
from immo.runtime.failures import ToolFailed, describe
from immo.utils.background import background_loop, in_thread
from immo.utils.errors import UserError
from immo.utils.plugins import source_digest

_LONGEST_ERROR = 200
_MEMBERS_MISTAKES = (ValueError, LookupError, ArithmeticError)
_NEW_PICTURE = "The picture is now the one that the tool made."


class Tool:
    """A typed function with a docstring. A parameter of the type `ImageRef` is given the picture.

    several: there are several pictures, so the member passes that parameter the number of one.
    """

    def __init__(self, function: Callable[..., Any], several: bool = False) -> None:
        self.function, name = function, getattr(function, "__name__", repr(function))
        if not name.isidentifier() or not (about := inspect.getdoc(function)):
            raise UserError(f"The tool {name} must be a named function with a docstring, which members read.")
        self.image_parameters: list[str] = []
        self._several = several
        self._takes_all: set[str] = set()
        try:
            self._arguments = self._arguments_model(name)
            parameters = self._arguments.model_json_schema()
        except (NameError, PydanticUserError) as error:
            cause = str(error).splitlines()[0]
            raise UserError(f"The parameters of the tool {name} must have JSON types. {cause}") from error
        for described in (parameters, *parameters["properties"].values()):
            described.pop("title", None)
        if numbered := [each for each in self.image_parameters if each in parameters["properties"]]:
            about += f" {', '.join(numbered)}: a picture's number."
        self.schema = ToolSchema(name, " ".join(about.split()), parameters)

    @staticmethod
    def of(function: "Callable[..., Any] | Tool") -> "Tool":
        if not callable(function) and not isinstance(function, Tool):
            raise UserError(f"A tool is a function, such as immo.calculator, not {function!r}.")
        return function if isinstance(function, Tool) else _tool_of(function)

    def for_pictures(self, count: int) -> "Tool":
        return _tool_of(self.function, count > 1) if self.image_parameters else self

    def __repr__(self) -> str:
        """An eval's settings hold this text, so it must change when the user's code does."""
        built_in = self.function.__module__.startswith("immo.")
        return self.schema.name if built_in else f"{self.schema.name} {source_digest(self.function)}"

    def bound(self, given: Mapping[str, Any], images: Sequence[ImageRef]) -> Callable[[], Any]:
        try:
            checked = self._arguments.model_validate(copy.deepcopy(given))
        except ValidationError as error:
            fault = error.errors()[0]
            raise ValueError(f"{fault['loc'][0]}: {fault['msg']}. Write {signature(self.schema)}.") from error
        if self.image_parameters and not images:
            raise ValueError("there is no picture.")
        fields = self._arguments.model_fields
        arguments = {str(fields[field].alias): value for field, value in checked}
        for name in self.image_parameters:
            if not 1 <= (number := arguments.get(name, 1)) <= len(images):
                raise ValueError(f"{name}: give a picture's number, from 1 to {len(images)}.")
            arguments[name] = list(images) if name in self._takes_all else images[number - 1]
        return functools.partial(self.function, **arguments)

    def _arguments_model(self, tool: str) -> type[BaseModel]:
        fields: dict[str, Any] = {}
        for name, parameter in inspect.signature(self.function, eval_str=True).parameters.items():
            by_name = parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY)
            if parameter.annotation is parameter.empty or not by_name:
                raise UserError(
                    f"The tool {tool} must take {name} by name and with a type, as in `{name}: str`."
                )
            if ImageRef in (parameter.annotation, *typing.get_args(parameter.annotation)):
                self.image_parameters.append(name)
                if typing.get_origin(parameter.annotation) in (list, Sequence):
                    self._takes_all.add(name)
                elif self._several:
                    fields[f"argument_{name}"] = (int, Field(alias=name))
            else:
                # Under an alias, since pydantic reserves names such as `schema` and `json`.
                default = ... if parameter.default is parameter.empty else parameter.default
                fields[f"argument_{name}"] = (parameter.annotation, Field(default, alias=name))
        config = ConfigDict(extra="forbid", coerce_numbers_to_str=True, allow_inf_nan=False)
        return create_model(tool, __config__=config, **fields)


_tool_of = functools.lru_cache(maxsize=256)(Tool)


def run_tool(
    call: ToolCall, tools: Sequence[Tool], images: Sequence[ImageRef], limits: ToolSettings
) -> Reply | Exception:
    """The result, the member's mistake as a reply, or the tool's own fault. It always returns in time."""
    if call.fault:
        return Reply(ERROR + call.fault[:_LONGEST_ERROR])
    deadline = time.monotonic() + limits.timeout
    tool = next(tool for tool in tools if tool.schema.name == call.name)

    def work() -> Reply:
        result = tool.bound(call.arguments, images)()
        if inspect.isawaitable(result):
            loop = background_loop("tools and rewards")
            result = asyncio.run_coroutine_threadsafe(_awaited(result, deadline), loop).result()
        return _reply(result, len(images), limits.max_characters)

    wait([future := in_thread(work)], limits.timeout)
    error = future.exception() if future.done() else _ToolTimeout()
    if error is None:
        return future.result()
    if isinstance(error, UserError):  # Such as an unreadable picture.
        return error
    if isinstance(error, _ToolTimeout):
        return ToolFailed(
            f"The tool {call.name} gave no result in {limits.timeout:g} s. Raise tools.timeout."
        )
    if isinstance(error, OSError) or not isinstance(error, _MEMBERS_MISTAKES):
        failure = ToolFailed(
            f"The tool {call.name} raised {describe(error, ())}. "
            "If the member's arguments are at fault, have it raise ValueError."
        )
        failure.__cause__ = error
        return failure
    cause = str(error) if isinstance(error, ValueError) else f"{type(error).__name__}: {error}"
    return Reply(ERROR + " ".join(cause.split())[:_LONGEST_ERROR])


def _reply(result: Any, pictures: int, limit: int) -> Reply:
    if isinstance(result, ImageRef | Image.Image):
        made = f"The tool made {image_mark(pictures + 1)}." if pictures > 1 else _NEW_PICTURE
        return Reply(made, image=image_from(result))
    is_json = result is None or isinstance(result, dict | list | tuple | bool)
    text = json.dumps(result, ensure_ascii=False, default=str) if is_json else str(result)
    return Reply(text[:limit] + " [cut]" * (len(text) > limit), cut_off=len(text) > limit)


class _ToolTimeout(Exception):
    """A call has run out of time."""


async def _awaited(result: Awaitable[Any], deadline: float) -> Any:
    try:
        async with asyncio.timeout(deadline - time.monotonic()) as limit:
            return await result
    except TimeoutError:
        if limit.expired():
            raise _ToolTimeout from None
        raise
