"""Work that is left out, or done in fewer operations, changes no result."""

from pathlib import Path

import peft
import pytest
import torch
import transformers as hf
from hypothesis import given
from hypothesis import strategies as st
from transformers.models.idefics3.modeling_idefics3 import Idefics3VisionMLP

from immo.agents.local import LocalAgent
from immo.config.members import MemberSettings
from immo.core.episode import ImageRef, Reply, Turn
from immo.models.cpu_linear import speed_up_frozen_linears
from immo.models.fused import fuse_lora, speed_up_layers
from immo.models.sampling.replies import ReplyPlanner
from tests import tiny


def test_fused_layers_give_the_outputs_and_gradients_of_peft_and_transformers():
    torch.manual_seed(0)
    shape = hf.LlamaConfig(
        vocab_size=50, hidden_size=32, intermediate_size=32, num_hidden_layers=1, num_attention_heads=2
    )
    lora = peft.LoraConfig(r=2, lora_alpha=6, target_modules="all-linear", init_lora_weights=False)
    model, ids = peft.get_peft_model(hf.LlamaForCausalLM(shape), lora), torch.randint(50, (2, 5))

    def results():
        logits = model(ids).logits
        return logits, torch.autograd.grad(
            logits.square().sum(), [p for p in model.parameters() if p.requires_grad]
        )

    expected = results()
    fuse_lora(model, "model"), speed_up_layers(model, torch.device("cuda"), linears=False)
    assert "forward" in vars(model.model.model.norm) and not torch.backends.cuda.cudnn_sdp_enabled()
    assert peft.tuners.lora.Linear not in map(type, model.modules())
    torch.testing.assert_close(results(), expected, atol=1e-4, rtol=1e-4)


def test_the_fused_vision_mlp_equals_transformers():
    torch.manual_seed(0)
    shape = hf.Idefics3VisionConfig(hidden_size=256, intermediate_size=256, num_attention_heads=4)
    mlp, x = Idefics3VisionMLP(shape).requires_grad_(False), torch.randn(2, 5, 256)
    expected = mlp(x)
    speed_up_frozen_linears(mlp)
    mlp.activation_fn = None  # The fused layer must not need it.
    torch.testing.assert_close(mlp(x), expected, atol=1e-5, rtol=1e-5)


@pytest.fixture(scope="module")
def speaker():
    return tiny.agent("llama")


@given(text=st.text("ab ?\né→", max_size=10), stop=st.text("ab ?\né→", min_size=1, max_size=2))
def test_a_reply_stops_at_the_first_token_that_completes_a_stop_string(speaker, text, stop):
    call, renderer = tiny.call("red", stop=(stop,)), speaker._renderer
    [row] = next(ReplyPlanner(call, speaker.base, renderer, speaker.settings).plan())
    ids = list(renderer.encode(text))
    for end in range(1, len(ids) + 1):
        stops = call.end_of(renderer.text(ids[:end])) is not None
        assert row.is_complete(ids[:end]) == stops
        if stops:
            break


def test_scoring_reads_an_image_again_only_when_its_file_has_changed(tmp_path, monkeypatch):
    agent, file, reads = tiny.agent("blip2-opt"), tmp_path / "picture.png", []
    first, second = (image.read() for image in tiny.IMAGES[:2])
    file.write_bytes(first)
    turns = tiny.turns_of(agent, [tiny.call("what is here", image=ImageRef(str(file)))])
    before = agent.score(turns).logprobs_N
    monkeypatch.setattr(
        ImageRef, "read", lambda image: reads.append(image) or Path(image.source).read_bytes()
    )
    assert agent.score(turns).logprobs_N.equal(before) and not reads
    file.write_bytes(second)
    assert not agent.score(turns).logprobs_N.equal(before)


def test_blip2_with_opt_ends_on_the_newline_that_its_config_names(tmp_path):
    family = tiny.agent("blip2-opt", lora=None).family
    [newline] = family.tokenizer.encode("\n")
    family.model.config.text_config.eos_token_id = newline
    family.model.save_pretrained(tmp_path), family.processor.save_pretrained(tmp_path)
    agent = LocalAgent("member", MemberSettings(model=str(tmp_path)))
    call = tiny.call("what is here", image=tiny.IMAGES[0], choices=("red", "red\none"))
    assert agent.tokenize_scripted_turn(Turn(call, Reply("red"))).reply.tokens.reply_ids[-1] == newline
    assert agent.family.stop_ids == {newline, family.tokenizer.eos_token_id}
    assert agent.respond([call])[0].tokens.reply_ids[-1] == newline
