"""Text to image: a diffusers pipeline, or an OpenAI-compatible image endpoint."""

import base64
from collections.abc import Callable

import openai
from PIL import Image
from pydantic import NonNegativeFloat, PositiveInt

from immo.agents.endpoint.faults import RefusedField, fault_for, quote
from immo.agents.makers.base import FolderSettings, Maker, load_pretrained, read_settings, require_fit
from immo.config.endpoint import EndpointSettings, read_key, without_key
from immo.config.members import MemberSettings
from immo.core.episode import Call, ImageRef
from immo.core.images import open_image
from immo.core.works import Painting
from immo.models.devices import choose_device
from immo.utils.errors import UserError, import_extra


class PainterSettings(FolderSettings):
    size: PositiveInt | None = None
    """The picture's side in pixels. Default: the model's own."""
    steps: PositiveInt | None = None
    """Denoising steps of a pipeline. Default: its own."""
    guidance: NonNegativeFloat | None = None
    """A pipeline's guidance scale. Default: its own."""


Generate = Callable[[str], Image.Image]


class Painter(Maker):
    def __init__(self, name: str, member: MemberSettings, seed: int) -> None:
        self.settings = read_settings(PainterSettings, name, member)
        self.device = member.endpoint.url if member.endpoint else str(choose_device(member.device))
        self.generate = (
            _endpoint_generator(str(member.model), member.endpoint, self.settings)
            if member.endpoint
            else _pipeline_generator(member, self.settings, seed)
        )

    def make(self, call: Call) -> Painting:
        return Painting(picture=self.settings.save_picture(self.generate(call.messages[-1].text)))


def _pipeline_generator(member: MemberSettings, settings: PainterSettings, seed: int) -> Generate:
    import torch

    pipeline = load_pretrained(import_extra("diffusers", "paint").AutoPipelineForText2Image, member)
    pipeline.set_progress_bar_config(disable=True)
    options = {
        "height": settings.size,
        "width": settings.size,
        "num_inference_steps": settings.steps,
        "guidance_scale": settings.guidance,
    }
    given = {key: value for key, value in options.items() if value is not None}

    def generate(prompt: str) -> Image.Image:
        require_fit(prompt, pipeline)
        # Every picture starts from the same noise, so two differ by their prompts alone.
        generator = torch.Generator().manual_seed(seed)
        try:
            made = pipeline(prompt=prompt, generator=generator, **given)
        except ValueError as error:
            raise UserError(f"{member.model} cannot paint: {error} Check its `settings`.") from error
        if any(getattr(made, "nsfw_content_detected", None) or ()):
            raise UserError(f"The safety checker of {member.model} withheld the picture of {prompt!r}.")
        picture: Image.Image = made.images[0]
        return picture

    return generate


def _endpoint_generator(model: str, endpoint: EndpointSettings, settings: PainterSettings) -> Generate:
    if endpoint.call_budget or endpoint.token_budget:
        raise UserError("A painter keeps no budget: it sends one request a picture. Remove the budget.")
    key, url = read_key(endpoint.key_env), f"{endpoint.url}/images/generations"
    size = f"{settings.size}x{settings.size}" if settings.size else None
    fields = {"model": model, "size": size, "response_format": "b64_json"} | endpoint.extra_body

    def generate(prompt: str) -> Image.Image:
        body = {name: value for name, value in fields.items() if value is not None} | {"prompt": prompt}
        try:
            # The bare transport, because the client proper adds headers from OPENAI_* variables.
            with openai.DefaultHttpxClient(follow_redirects=False, timeout=endpoint.timeout) as client:
                reply = client.post(url, json=body, headers={"authorization": f"Bearer {key}"} if key else {})
        except Exception as error:
            raise UserError(without_key(f"Cannot reach {url}: {error}. Check endpoint.url.", key)) from None
        said = without_key(reply.text, key)
        fault = None if reply.is_success else fault_for(reply.status_code, reply.headers, said, endpoint)
        # OpenAI's models refuse the field, and always send b64_json. Other servers send a link without it.
        if isinstance(fault, RefusedField) and "response_format" in fault.words & body.keys():
            fields["response_format"] = None
            return generate(prompt)
        if isinstance(fault, UserError):
            raise fault
        try:
            content = base64.b64decode(reply.json()["data"][0]["b64_json"])
        except (LookupError, TypeError, ValueError):
            raise UserError(
                f"{url} sent no `b64_json` picture, but {reply.status_code}: {quote(said)}"
            ) from None
        return open_image(ImageRef(f"from {url}", lambda: content))

    return generate
