"""What a plain function's signature says about the tool that it is, and running it within limits."""

import functools
import inspect
import json
import typing
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import anyio
from anyio.from_thread import start_blocking_portal
from PIL import Image
from pydantic import BaseModel, ConfigDict, Field, PydanticUserError, ValidationError, create_model

from immo.core.episode import Call, ImageRef, Reply, ToolSchema, image_mark
from immo.core.images import image_from
from immo.core.tool_calls import ERROR, ToolCall, ToolError, find_call, read_arguments, signature
from immo.utils.errors import UserError
from immo.utils.files import files_digest

_LONGEST_ERROR = 200
_NEW_PICTURE = "The picture is now the one that the tool made."


@dataclass(frozen=True, slots=True)
class ToolLimits:
    max_calls: int = 8
    timeout: float = 10
    max_characters: int = 1000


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
        """Names an eval, so it changes with the file of a user's tool."""
        source = Path(inspect.getsourcefile(inspect.unwrap(self.function)) or "")
        built_in = self.function.__module__.startswith("immo.")
        return self.schema.name if built_in else f"{self.schema.name} {files_digest([source])}"

    def bound(self, call: ToolCall, images: Sequence[ImageRef]) -> Callable[[], Any]:
        try:
            checked = self._arguments.model_validate(read_arguments(call, [self.schema]))
        except ValidationError as error:
            fault = error.errors()[0]
            raise ToolError(f"{fault['loc'][0]}: {fault['msg']}. Write {signature(self.schema)}.") from error
        if self.image_parameters and not images:
            raise ToolError("there is no picture.")
        fields = self._arguments.model_fields
        arguments = {str(fields[field].alias): value for field, value in checked}
        for name in self.image_parameters:
            if not 1 <= (number := arguments.get(name, 1)) <= len(images):
                raise ToolError(f"{name}: give a picture's number, from 1 to {len(images)}.")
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


@dataclass(frozen=True, slots=True)
class ToolRunner:
    """The agent for tools' turns. A call's one message is the member's reply that holds the tool call."""

    tools: tuple[Tool, ...]
    limits: ToolLimits

    def respond(self, calls: Sequence[Call]) -> list[Reply | Exception]:
        threads = anyio.CapacityLimiter(len(calls))
        with start_blocking_portal() as portal:
            started = [portal.start_task_soon(self._result, call, threads) for call in calls]
            return [future.result() for future in started]

    async def _result(self, call: Call, threads: anyio.CapacityLimiter) -> Reply | Exception:
        try:
            with anyio.move_on_after(self.limits.timeout):
                return self._reply(await self._run(call, threads), len(call.images))
            cause = f"no result within {self.limits.timeout:g} seconds."
        except UserError as error:  # Such as an unreadable picture, which is not the member's mistake.
            return error
        except Exception as error:
            cause = str(error) if isinstance(error, ValueError) else f"{type(error).__name__}: {error}"
        return Reply(ERROR + " ".join(cause.split())[:_LONGEST_ERROR])

    async def _run(self, call: Call, threads: anyio.CapacityLimiter) -> Any:
        schemas = [tool.schema for tool in self.tools]
        asked = find_call(call.messages[-1].text, schemas)
        assert asked
        read_arguments(asked, schemas)  # Refuses an unknown name.
        tool = next(tool for tool in self.tools if tool.schema.name == asked.name)
        work = tool.bound(asked, call.messages[-1].images or call.images)
        result = await anyio.to_thread.run_sync(work, abandon_on_cancel=True, limiter=threads)
        return await result if inspect.isawaitable(result) else result

    def _reply(self, result: Any, pictures: int) -> Reply:
        if isinstance(result, ImageRef | Image.Image):
            made = f"The tool made {image_mark(pictures + 1)}." if pictures > 1 else _NEW_PICTURE
            return Reply(made, image=image_from(result))
        is_json = result is None or isinstance(result, dict | list | tuple | bool)
        text = json.dumps(result, ensure_ascii=False, default=str) if is_json else str(result)
        limit = self.limits.max_characters
        return Reply(text[:limit] + " [cut]" * (len(text) > limit), cut_off=len(text) > limit)
