"""A chat completion request, read as a problem. Nothing that it names is ever opened or fetched."""

import base64
import io
import itertools
from typing import Annotated, Any, Literal

from PIL import Image
from pydantic import BaseModel, Field, ValidationError, field_validator

from immo.config.data import DataSettings
from immo.core.episode import IMAGE_MARK, ImageRef, Problem, image_mark
from immo.core.images import image_from

_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "HEIF")
_MOST_PIXELS = 50_000_000
_MOST_STRETCH = 200
_MOST_IMAGES = 16
_MOST_CHOICES = 256
_MOST_CHARACTERS = 200_000
_COLDEST = 1e-4


class Refusal(Exception):
    """An error response, in OpenAI's shape."""

    def __init__(self, status: int, message: str, code: str | None = None) -> None:
        super().__init__(message)
        self.status, self.code = status, code

    def to_json(self) -> dict[str, Any]:
        kind = "server_error" if self.status >= 500 else "invalid_request_error"
        return {"error": {"message": str(self), "type": kind, "param": None, "code": self.code}}


class _ImageUrl(BaseModel):
    url: str


class _Text(BaseModel):
    type: Literal["text"]
    text: str


class _Image(BaseModel):
    type: Literal["image_url"]
    image_url: _ImageUrl | str


class _Message(BaseModel):
    role: Literal["system", "developer", "user", "assistant"]
    content: list[Annotated[_Text | _Image, Field(discriminator="type")]] = []

    @field_validator("content", mode="before")
    @classmethod
    def _as_parts(cls, content: Any) -> Any:
        return [{"type": "text", "text": content or ""}] if isinstance(content, str | None) else content

    @property
    def text(self) -> str:
        return "\n".join(part.text for part in self.content if isinstance(part, _Text)).strip()

    @property
    def image_urls(self) -> list[str]:
        urls = [part.image_url for part in self.content if isinstance(part, _Image)]
        return [url if isinstance(url, str) else url.url for url in urls]


class _StreamOptions(BaseModel):
    include_usage: bool | None = False


class ChatRequest(BaseModel):
    """Other fields, such as `max_tokens` and `top_p`, are ignored: each member has its own limits.

    So is `tools`, which Open WebUI sends with every chat. A model that is offered tools need not call one.
    """

    model: str
    messages: Annotated[list[_Message], Field(min_length=1)]
    choices: Annotated[list[Annotated[str, Field(min_length=1)]], Field(max_length=_MOST_CHOICES)] = []
    all_images: bool = False
    temperature: Annotated[float, Field(ge=0, le=2)] | None = None
    seed: int | None = None
    stop: str | list[str] | None = None
    stream: bool | None = False
    stream_options: _StreamOptions | None = None

    # A client that asks for these relies on them, so they are refused rather than ignored.
    n: int | None = None
    logprobs: bool | None = None
    tool_choice: str | dict[str, Any] | None = None
    response_format: dict[str, Any] | None = None

    @field_validator("temperature")
    @classmethod
    def _nearly_zero_is_greedy(cls, temperature: float | None) -> float | None:
        return 0 if temperature and temperature < _COLDEST else temperature

    @property
    def first_seen(self) -> int:
        """The first message whose images are seen. In a chat, a new picture is most often a new subject."""
        with_images = [at for at, message in enumerate(self.messages) if message.image_urls]
        return 0 if self.all_images else max(with_images, default=0)

    @property
    def stop_strings(self) -> list[str]:
        return [stop for stop in ([self.stop] if isinstance(self.stop, str) else self.stop or []) if stop]

    @property
    def unsupported(self) -> list[str]:
        asked = {
            "n": self.n not in (None, 1),
            "logprobs": self.logprobs,
            "tool_choice": self.tool_choice not in (None, "auto", "none"),
            "response_format": self.response_format not in (None, {"type": "text"}),
        }
        return [name for name, wanted in asked.items() if wanted]


def read_request(body: bytes, data: DataSettings) -> tuple[ChatRequest, Problem]:
    try:
        request = ChatRequest.model_validate_json(body)
    except ValidationError as error:
        [fault, *_] = error.errors()
        raise Refusal(400, f"{'.'.join(map(str, fault['loc'])) or 'body'}: {fault['msg']}") from None
    if request.unsupported:
        names = ", ".join(request.unsupported)
        raise Refusal(400, f"This model does not support {names}. Leave it out.", "unsupported_parameter")
    # Tokenizing megabytes would hold up every other request.
    if (
        sum(len(message.text) for message in request.messages) + len("".join(request.choices))
        > _MOST_CHARACTERS
    ):
        raise Refusal(400, f"The text is over {_MOST_CHARACTERS:,} characters.", "context_length_exceeded")
    return request, _problem(request, data)


def _problem(request: ChatRequest, data: DataSettings) -> Problem:
    """The last message is the question, and the earlier ones are its context."""
    asking = request.messages[-1]
    if asking.role != "user" or not (asking.text or (asking.image_urls and data.question)):
        raise Refusal(400, "The last message must be the user's, and hold the question as text.")
    unseen, seen = request.messages[: request.first_seen], request.messages[request.first_seen :]
    urls = [url for message in seen for url in message.image_urls]
    if len(urls) > _MOST_IMAGES:
        raise Refusal(400, f"There are {len(urls)} images, over the limit of {_MOST_IMAGES}. Send fewer.")
    if len(urls) > 1 and any(IMAGE_MARK.search(message.text) for message in seen if message.image_urls):
        urls = _in_order_of_marks(seen, urls)
    elif len(urls) > 1:
        seen = _with_marks(seen)
    *earlier, last = *unseen, *seen
    context = [
        message.text if message.role in ("system", "developer") else f"{message.role.title()}: {message.text}"
        for message in earlier
        if message.text
    ]
    question, choices = data.completed(last.text if asking.text else "", request.choices)
    return Problem(question, choices, "\n".join(context), images=map(_image, urls))


def _with_marks(messages: list[_Message]) -> list[_Message]:
    """With a mark in each image's place."""
    marks = (_Text(type="text", text=image_mark(number)) for number in itertools.count(1))
    return [
        _Message(role=m.role, content=[next(marks) if isinstance(p, _Image) else p for p in m.content])
        for m in messages
    ]


def _in_order_of_marks(messages: list[_Message], urls: list[str]) -> list[str]:
    """Where each image follows a mark of its own, as immo itself sends them, that is its number."""
    labels = [
        int(mark[1])
        for message in messages
        for before, part in itertools.pairwise(message.content)
        if isinstance(part, _Image) and isinstance(before, _Text)
        for mark in IMAGE_MARK.finditer(before.text)
        if mark.end() == len(before.text)
    ]
    if sorted(labels) != list(range(1, len(urls) + 1)):
        return urls
    return [url for _, url in sorted(zip(labels, urls, strict=True))]


def _image(url: str) -> ImageRef:
    header, _, payload = url.partition(",")
    if not (header.lower().startswith("data:") and header.lower().endswith(";base64")):
        raise Refusal(400, "Send the image as data:image/...;base64,... No path or address is ever read.")
    try:
        content = base64.b64decode(payload + "==")
        # A stranger's bytes meet only the common decoders: Pillow hands some formats to other programs.
        with Image.open(io.BytesIO(content), formats=_FORMATS) as picture:
            if picture.width * picture.height > _MOST_PIXELS:
                raise Image.DecompressionBombError
            if max(picture.size) > _MOST_STRETCH * min(picture.size):
                raise Refusal(400, f"One side of the image is over {_MOST_STRETCH} times the other. Crop it.")
            if picture.format == "JPEG":
                picture.draft(None, (1, 1))  # Damage also shows at an eighth of the size, which is quicker.
            picture.load()
    except Refusal:
        raise
    except Image.DecompressionBombError:
        raise Refusal(400, f"The image has over {_MOST_PIXELS:,} pixels. Scale it down.") from None
    except Exception:
        raise Refusal(400, f"The image is damaged, or is none of {', '.join(_FORMATS)}.") from None
    return image_from(content)
