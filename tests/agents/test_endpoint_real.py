"""The endpoint agent against `transformers serve`, on loopback."""

import sys
from pathlib import Path

import pytest

from immo.agents.endpoint.agent import EndpointAgent
from immo.config.members import MemberSettings
from immo.core.episode import Call, Message
from immo.utils.errors import UserError
from tests.real_servers import free_port, serving

pytestmark = pytest.mark.real

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CONTEXT = 128


@pytest.fixture(scope="module")
def url():
    port = free_port()
    options = f"--host 127.0.0.1 --port {port} --device cpu --dtype float32 --max-model-len {CONTEXT}"
    with serving([Path(sys.executable).with_name("transformers"), "serve", MODEL, *options.split()], port):
        yield f"http://127.0.0.1:{port}/v1"


def respond(url, *calls, model=MODEL, **endpoint):
    member = MemberSettings(model=model, endpoint={"url": url, "timeout": 600, **endpoint}, max_new_tokens=12)
    return EndpointAgent(member).respond(calls)


def call(text, **fields):
    return Call((Message("user", text),), **fields)


def test_replies_stop_and_are_cut_off_as_asked(url):
    question = "What is the capital of France?"
    whole, stopped, short = respond(
        url, call(question), call(question, stop=("France",)), call(question, max_tokens=3)
    )
    assert "Paris" in whole.text and whole.prompt_tokens > 10 and not whole.cut_off
    assert stopped.text.endswith("France") and whole.text.startswith(stopped.text)
    assert short.cut_off and short.reply_tokens == 3


def test_a_seed_repeats_a_sample(url):
    calls = [call("Invent a name for a dragon.", temperature=1.5, seed=seed) for seed in (1, 2, 1)]
    first, other, again = respond(url, *calls, extra_body={"generation_config": '{"do_sample": true}'})
    assert first.text == again.text != other.text


def test_an_overflow_loses_old_context_and_keeps_the_question(url):
    chatter = (Message("user", "Tell me about the weather today."), Message("assistant", "It is mild.")) * 30
    [reply] = respond(url, Call((*chatter, Message("user", "What is the capital of France?"))))
    assert reply.prompt_trimmed and reply.prompt_tokens < CONTEXT and "Paris" in reply.text


def test_a_wrong_model_or_dialect_stops_the_run(url):
    with pytest.raises(UserError, match="Check `model`"):
        respond(url, call("Hello"), model="another")
    with pytest.raises(UserError, match="dialect"):
        respond(url, call("Hello", start="Well,"), dialect="vllm")
