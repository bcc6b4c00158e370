"""Small models of the real transformers classes, with random weights and no download."""

from typing import Any

import torch
import transformers as hf
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from immo.config.members import BuildSettings

_SPECIALS = ["<pad>", "<s>", "</s>", "<image>", "<|system|>", "<|user|>", "<|assistant|>"]
_SMOLVLM_SPECIALS = ["<fake_token_around_image>", "<global-img>", "<end_of_utterance>"]
_TEMPLATE = (
    "{% for m in messages %}<|{{ m.role }}|>{{ '\\n' }}"
    "{% if m.content is string %}{{ m.content }}"
    "{% else %}{% for part in m.content %}{{ part.text or '<image>' * (part.type == 'image') }}{% endfor %}"
    "{% endif %}{% if m.role == 'assistant' %}</s>{% endif %}{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>{{ '\\n' }}{% endif %}"
)
_POSITIONS = 2048


def build(settings: BuildSettings, seed: int) -> tuple[Any, Any]:
    """The model and its processor."""
    tokenizer = _tokenizer(settings.words.split())
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        if settings.family == "llama":
            return hf.LlamaForCausalLM(hf.LlamaConfig(**_llama(settings, tokenizer))), tokenizer
        if settings.family == "smolvlm":
            return _smolvlm(settings, tokenizer)
        if settings.family == "llava":
            return _llava(settings, tokenizer)
        if settings.family == "blip-vqa":
            return _blip_vqa(settings, tokenizer)
        return _blip2(settings, tokenizer)


def _tokenizer(words: list[str]) -> Any:
    whole_words = [form for word in words for form in (word, f"Ġ{word}")]
    pieces = [*_SPECIALS, *_SMOLVLM_SPECIALS, *sorted(pre_tokenizers.ByteLevel.alphabet()), *whole_words]
    vocabulary = {piece: index for index, piece in enumerate(dict.fromkeys(pieces))}
    core = Tokenizer(models.BPE(vocabulary, merges=[], ignore_merges=True))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    return hf.PreTrainedTokenizerFast(
        tokenizer_object=core,
        pad_token="<pad>",
        bos_token="<s>",
        eos_token="</s>",
        extra_special_tokens=[*_SPECIALS[3:], *_SMOLVLM_SPECIALS],
        chat_template=_TEMPLATE,
    )


def _stack(settings: BuildSettings, layers: int) -> dict[str, Any]:
    return {
        "hidden_size": settings.width,
        "intermediate_size": 2 * settings.width,
        "num_hidden_layers": layers,
        "num_attention_heads": settings.heads,
        # The usual 0.02 suits wide models; narrow ones barely leave it.
        "initializer_range": 0.5 / settings.width**0.5,
    }


def _ids(tokenizer: Any) -> dict[str, Any]:
    names = ("pad_token_id", "bos_token_id", "eos_token_id")
    return {"vocab_size": len(tokenizer), **{name: getattr(tokenizer, name) for name in names}}


def _llama(settings: BuildSettings, tokenizer: Any) -> dict[str, Any]:
    return {**_stack(settings, settings.layers), **_ids(tokenizer), "max_position_embeddings": _POSITIONS}


def _vision(settings: BuildSettings) -> dict[str, Any]:
    return {**_stack(settings, 1), "image_size": settings.image_size, "patch_size": settings.patch_size}


def _patches(settings: BuildSettings) -> int:
    return (settings.image_size // settings.patch_size) ** 2


def _blip_images(settings: BuildSettings) -> Any:
    # Black is zero and ink is faint. With the usual scaling, one Adam step over a patch's hundreds of
    # like pixels moves its embedding by more than its position embedding is worth, and places are lost.
    size = {"height": settings.image_size, "width": settings.image_size}
    return hf.BlipImageProcessorPil(size=size, image_mean=[0.0] * 3, image_std=[3.0] * 3)


def _blip2(settings: BuildSettings, tokenizer: Any) -> tuple[Any, Any]:
    width, layers, heads = settings.width, settings.layers, settings.heads
    if settings.family == "blip2-opt":
        text = hf.OPTConfig(
            hidden_size=width,
            word_embed_proj_dim=width,
            ffn_dim=2 * width,
            num_hidden_layers=layers,
            num_attention_heads=heads,
            init_std=0.5 / width**0.5,
            **_ids(tokenizer),
        )
    else:
        text = hf.T5Config(
            d_model=width,
            d_kv=width // heads,
            d_ff=2 * width,
            num_layers=layers,
            num_heads=heads,
            feed_forward_proj="gated-gelu",
            decoder_start_token_id=tokenizer.pad_token_id,
            **_ids(tokenizer),
        )
    config = hf.Blip2Config(
        vision_config=_vision(settings),
        qformer_config={**_stack(settings, 1), "cross_attention_frequency": 1},
        text_config=text,
        num_query_tokens=_patches(settings),
        image_token_index=tokenizer.convert_tokens_to_ids("<image>"),
        initializer_range=0.5 / width**0.5,
    )
    model = hf.Blip2ForConditionalGeneration(config)
    _aim_queries_at_patches(model)
    return model, hf.Blip2Processor(_blip_images(settings), tokenizer, config.num_query_tokens)


@torch.no_grad()
def _aim_queries_at_patches(model: Any) -> None:
    """Each query starts on one patch. As zeros they are all alike, and slow to tell places apart."""
    positions = torch.nn.init.normal_(model.vision_model.embeddings.position_embedding, std=2.0)
    model.query_tokens.copy_(positions[:, 1:] / 2)
    cross = model.qformer.encoder.layer[0].crossattention
    for layer in (cross.attention.query, cross.attention.key):
        torch.nn.init.eye_(layer.weight).mul_(1.5)
    for layer in (cross.attention.value, cross.output.dense):
        torch.nn.init.eye_(layer.weight)


def _blip_vqa(settings: BuildSettings, tokenizer: Any) -> tuple[Any, Any]:
    text = {**_llama(settings, tokenizer), "sep_token_id": tokenizer.eos_token_id}
    config = hf.BlipConfig(text_config=text, vision_config=_vision(settings))
    return hf.BlipForQuestionAnswering(config), hf.BlipProcessor(_blip_images(settings), tokenizer)


def _smolvlm(settings: BuildSettings, tokenizer: Any) -> tuple[Any, Any]:
    config = hf.Idefics3Config(
        vision_config=_vision(settings),
        text_config={**_llama(settings, tokenizer), "model_type": "llama"},
        scale_factor=1,
        image_token_id=tokenizer.convert_tokens_to_ids("<image>"),
        pad_token_id=tokenizer.pad_token_id,
    )
    edge = {"longest_edge": settings.image_size}
    images = hf.Idefics3ImageProcessorPil(size=edge, max_image_size=edge, do_image_splitting=False)
    processor = hf.Idefics3Processor(images, tokenizer, _patches(settings), _TEMPLATE)
    return hf.Idefics3ForConditionalGeneration(config), processor


def _llava(settings: BuildSettings, tokenizer: Any) -> tuple[Any, Any]:
    config = hf.LlavaConfig(
        vision_config={**_vision(settings), "model_type": "clip_vision_model"},
        text_config={**_llama(settings, tokenizer), "model_type": "llama"},
        image_token_index=tokenizer.convert_tokens_to_ids("<image>"),
        image_seq_length=_patches(settings),
        vision_feature_layer=-1,
    )
    side = settings.image_size
    images = hf.CLIPImageProcessorPil(size={"shortest_edge": side}, crop_size={"height": side, "width": side})
    processor = hf.LlavaProcessor(
        images, tokenizer, settings.patch_size, "default", _TEMPLATE, num_additional_image_tokens=1
    )
    return hf.LlavaForConditionalGeneration(config), processor
