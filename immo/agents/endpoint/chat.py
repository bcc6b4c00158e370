"""A call as a chat completion request, and the completion as a reply. No network here."""

import base64
import io
import json
import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Annotated, Any

from PIL import Image
from pydantic import BaseModel, Field

from immo.config.endpoint import EndpointSettings
from immo.core.episode import ACT, Call, ImageRef, Reply
from immo.core.images import open_image
from immo.core.thoughts import split_thought
from immo.core.tool_calls import as_chat, as_functions
from immo.core.trimming import droppable, without_oldest

_LONGEST_SIDE = 2048
_CHARACTERS_PER_TOKEN = 3
_LEAST_TRIM = 64


class _Part(BaseModel):
    text: str = ""
    thinking: "str | list[_Part] | None" = None


class _Function(BaseModel):
    name: str
    arguments: str | dict[str, Any] = ""


class _ToolCall(BaseModel):
    function: _Function


class _Message(BaseModel):
    tool_calls: list[_ToolCall] | None = None
    content: str | list[_Part] | None = None
    refusal: str | None = None
    # vLLM sends the first, and once sent the second. Some servers fill them with other things than text.
    reasoning: Any = None
    reasoning_content: Any = None


class _Choice(BaseModel):
    message: _Message
    finish_reason: str | None = None


class _Usage(BaseModel):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None


class Completion(BaseModel):
    """The little that is read of a response. The client's own types let any JSON through unchecked."""

    choices: Annotated[list[_Choice], Field(min_length=1)]
    usage: _Usage | None = None

    @property
    def text(self) -> str:
        """Of several tool calls, the first stands for the reply."""
        if calls := self.choices[0].message.tool_calls:
            name, arguments = calls[0].function.name, calls[0].function.arguments or "{}"
            return f"{name}({arguments if isinstance(arguments, str) else json.dumps(arguments)})".replace(
                "\n", " "
            )
        return _text_of(self.choices[0].message.content)

    @property
    def reasoning(self) -> str:
        """A thought that the server has parted from the reply. Mistral makes it a part of the content."""
        message = self.choices[0].message
        parts = message.content if isinstance(message.content, list) else []
        found = (message.reasoning, message.reasoning_content, "".join(_text_of(p.thinking) for p in parts))
        return next((text.strip() for text in found if text and isinstance(text, str)), "")

    @property
    def refusal(self) -> str | None:
        [choice, *_] = self.choices
        return choice.message.refusal or (
            "content filter" if choice.finish_reason == "content_filter" else None
        )


def _text_of(content: str | list[_Part] | None) -> str:
    return content if isinstance(content, str) else "".join(part.text for part in content or ())


def estimate_tokens(text: str) -> int:
    return -(-len(text) // _CHARACTERS_PER_TOKEN)


def request_body(
    call: Call, model: str, endpoint: EndpointSettings, max_new_tokens: int, urls: Mapping[ImageRef, str]
) -> dict[str, Any]:
    messages = as_chat(call.messages, call.tools)
    for made in (made for message in messages for made in message.get("tool_calls", ())):
        made["function"]["arguments"] = json.dumps(made["function"]["arguments"], default=str)
    if not any(message["role"] == "user" for message in messages):
        messages.append({"role": "user", "content": ""})
    users = [message for message in messages if message["role"] == "user"]
    longest_choice = max((len(choice.encode()) + 1 for choice in call.choices), default=0)
    body: dict[str, Any] = {
        "model": model,
        "messages": messages,
        "max_tokens": max(call.token_limit(max_new_tokens), longest_choice),
        "temperature": call.temperature,
        "seed": call.seed % 2**31,  # Several servers hold it in 32 bits.
    }
    if call.tools:
        body |= {"tools": as_functions(call.tools), "tool_choice": "auto" if call.kind == ACT else "none"}
    if endpoint.dialect == "vllm":
        if call.start:
            messages.append({"role": "assistant", "content": call.start.rstrip()})
            body |= {"continue_final_message": True, "add_generation_prompt": False}
        if call.choices and call.choose != "free":
            space = " " if call.start else ""
            body["structured_outputs"] = {"choice": [space + choice for choice in call.choices]}
        elif stops := _stops(call):
            body |= {"stop": list(stops), "include_stop_str_in_output": True}
    elif call.start:
        # The standard has no started replies. Nor is `stop` sent: most servers would drop the "?" it names.
        begin = f'\nBegin your reply with "{call.start.strip()}".'
        users[-1]["content"] += begin if isinstance(users[-1]["content"], str) else _as_parts(begin)
        body["max_tokens"] += estimate_tokens(call.start)
    if call.image:
        users[0]["content"] = [{"type": "image", "image": call.image}, *_as_parts(users[0]["content"])]
    for message in messages:
        if isinstance(message["content"], list):
            message["content"] = [
                {"type": "image_url", "image_url": {"url": urls[part["image"]]}} if "image" in part else part
                for part in message["content"]
            ]
    return {name: value for name, value in (body | endpoint.extra_body).items() if value is not None}


def _as_parts(content: str | list[dict[str, Any]]) -> list[dict[str, Any]]:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def read_reply(call: Call, completion: Completion) -> Reply:
    whole = completion.text
    thought, said = ("", whole) if whole.strip() in call.choices else split_thought(whole)
    text = _without_start(said, call.start.strip())
    end = None if text.strip() in call.choices else replace(call, stop=_stops(call)).end_of(text)
    usage = completion.usage or _Usage()
    return Reply(
        text[:end].strip(),
        prompt_tokens=usage.prompt_tokens or 0,
        reply_tokens=usage.completion_tokens or 0,
        cut_off=end is None and completion.choices[0].finish_reason == "length",
        thought=completion.reasoning or thought,
    )


def _stops(call: Call) -> tuple[str, ...]:
    """A line break ends a small model's answer, but a large one may reason first and answer lines later."""
    return tuple(stop for stop in call.stop if call.kind != "answer" or stop.strip())


def _without_start(text: str, start: str) -> str:
    if not start:
        return text
    whole_word = r"\b" if start[-1].isalnum() else ""
    return re.sub(rf"\A\s*(\*\*)?{re.escape(start)}{whole_word}(?(1)(\*\*)?)", "", text, flags=re.IGNORECASE)


def shorten(call: Call) -> Call | None:
    """With a third less of the context that it may lose, or None if it has no more.

    A server does not reliably say by how much a prompt is too long, and its tokenizer is not at hand.
    """
    spare = sum(droppable(call))
    if not spare:
        return None
    return replace(call, messages=tuple(without_oldest(call, max(spare // 3, _LEAST_TRIM))))


def data_url(image: ImageRef) -> str:
    """The picture as a local member sees it, without metadata such as where it was taken."""
    picture = open_image(image)
    picture.thumbnail((_LONGEST_SIDE, _LONGEST_SIDE), Image.Resampling.LANCZOS)
    # PNG keeps a benchmark's pixels exact, but would make a camera's photograph many megabytes.
    kind = "png" if picture.width * picture.height <= 2**20 else "jpeg"
    file = io.BytesIO()
    picture.save(file, kind, quality=95, compress_level=1)
    return f"data:image/{kind};base64,{base64.b64encode(file.getvalue()).decode()}"
