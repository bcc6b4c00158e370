"""Tiny random models of public architectures, with their real processor classes, saved in a folder."""

import torch
import transformers as hf
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from immo.models.processors import UnusedVideoProcessor, load_processor

WORDS = "what is the red green blue one here"
STACK = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
LLM = STACK | {"num_key_value_heads": 1, "head_dim": 16}
WINDOW = LLM | {"sliding_window": 6, "layer_types": ["sliding_attention", "full_attention"]}
TOWER = STACK | {"num_hidden_layers": 1, "image_size": 16, "patch_size": 4}
SIGLIP = TOWER | {"model_type": "siglip_vision_model", "vision_use_head": False}
SQUARE = {"height": 16, "width": 16}
TILES = [[16, 32], [32, 16], [32, 32]]
EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 16}
MROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [4, 2, 2]}}
DELTA_NET = LLM | {
    "layer_types": ["linear_attention", "full_attention"],
    **{f"linear_{name}": 8 for name in ("key_head_dim", "value_head_dim")},
    **{f"linear_{name}": 2 for name in ("num_key_heads", "num_value_heads")},
}
GEMMA4 = WINDOW | {
    "num_hidden_layers": 4,
    "layer_types": WINDOW["layer_types"] * 2,
    "num_kv_shared_layers": 2,
    "global_head_dim": 32,
    "hidden_size_per_layer_input": 8,
    "vocab_size_per_layer_input": 400,
}
BART = {"layers": 1, "attention_heads": 2, "ffn_dim": 32}
# The test's prompts end before this length, just before it, and after it.
ROPE_LIMIT = 24
LONGROPE = {"rope_type": "longrope", "short_factor": [1.0] * 8, "long_factor": [4.0] * 8}

TEXT = {
    "llama": LLM,
    "gpt2": {"n_embd": 32, "n_layer": 2, "n_head": 2},
    "bloom": {"hidden_size": 32, "n_layer": 2, "n_head": 2},
    "mistral": LLM | {"sliding_window": 6},
    "qwen3": LLM,
    "qwen3_moe": LLM | EXPERTS | {"num_experts": 4},
    "qwen3_5_text": DELTA_NET,
    "gemma2": WINDOW | {"final_logit_softcapping": 2.0},
    "gemma3_text": WINDOW,
    "gemma4_text": GEMMA4,
    "gpt_oss": WINDOW | {"num_local_experts": 4, "num_experts_per_tok": 2},
    "deepseek_v3": STACK
    | EXPERTS
    | {"num_key_value_heads": 2, "n_routed_experts": 4, "n_group": 1, "topk_group": 1}
    | {"first_k_dense_replace": 1, "kv_lora_rank": 8, "q_lora_rank": 8}
    | {"qk_rope_head_dim": 4, "qk_nope_head_dim": 8, "v_head_dim": 6},
    "phi3": STACK | {"original_max_position_embeddings": ROPE_LIMIT, "rope_parameters": LONGROPE},
    "phimoe": LLM | {"num_local_experts": 4, "router_jitter_noise": 0.5, "input_jitter_noise": 0.1},
    "mamba": {"hidden_size": 32, "num_hidden_layers": 2, "state_size": 4},
    "jamba": LLM
    | {"attn_layer_period": 2, "attn_layer_offset": 1, "num_experts": 2, "use_mamba_kernels": False},
    "lfm2": LLM | {"layer_types": ["conv", "full_attention"]},
    "recurrent_gemma": LLM | {"block_types": ["recurrent", "attention"], "lru_width": 32},
}


def template(image=""):
    part = "{% if part.type == 'image' %}" + image + "{% else %}{{ part.text }}{% endif %}"
    return (
        "{% for m in messages %}<|{{ m.role }}|>{{ '\\n' }}{% if m.content is string %}{{ m.content }}"
        "{% else %}{% for part in m.content %}" + part + "{% endfor %}{% endif %}</s>{% endfor %}"
        "{% if add_generation_prompt %}<|assistant|>{{ '\\n' }}{% endif %}"
    )


def tokenizer(*specials, **named):
    whole_words = [form for word in WORDS.split() for form in (word, f"Ġ{word}")]
    pieces = ["<pad>", "<s>", "</s>", *sorted(pre_tokenizers.ByteLevel.alphabet()), *whole_words]
    core = Tokenizer(models.BPE({piece: i for i, piece in enumerate(pieces)}, merges=[], ignore_merges=True))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    core.add_special_tokens(["<|system|>", "<|user|>", "<|assistant|>", *specials, *named.values()])
    return hf.PreTrainedTokenizerFast(
        tokenizer_object=core,
        pad_token="<pad>",
        bos_token="<s>",
        eos_token="</s>",
        extra_special_tokens=named,
    )


def text_config(words, **fields):
    ids = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    return {"vocab_size": len(words), "initializer_range": 0.2, **ids, **fields}


def video(name):
    return UnusedVideoProcessor({"video_processor_type": f"{name}VideoProcessor"})


def qwen(processor_class, text, vision):
    marks = {"vision_start": "<|vision_start|>", "vision_end": "<|vision_end|>"}
    marks |= {"image": "<|image_pad|>", "video": "<|video_pad|>"}
    words = tokenizer(*marks.values())
    images = hf.Qwen2VLImageProcessorPil(patch_size=4, size={"shortest_edge": 64, "longest_edge": 4096})
    chat = template("<|vision_start|><|image_pad|><|vision_end|>")
    return processor_class(images, words, video("Qwen2VL"), chat_template=chat), {
        "text_config": text_config(words, **text),
        "vision_config": {"depth": 2, "hidden_size": 32, "num_heads": 2, "patch_size": 4, **vision},
        **{f"{name}_token_id": words.convert_tokens_to_ids(mark) for name, mark in marks.items()},
    }


def qwen2_vl():
    return qwen(hf.Qwen2VLProcessor, LLM | MROPE, {"embed_dim": 32})


def qwen2_5_vl():
    vision = {"intermediate_size": 32, "out_hidden_size": 32, "window_size": 16, "fullatt_block_indexes": [1]}
    return qwen(hf.Qwen2_5_VLProcessor, LLM | MROPE, vision)


QWEN3_TOWER = {"intermediate_size": 32, "out_hidden_size": 32, "num_position_embeddings": 16}


def qwen3_vl():
    return qwen(hf.Qwen3VLProcessor, LLM | MROPE, QWEN3_TOWER | {"deepstack_visual_indexes": [0]})


def qwen3_5():
    rope = {"rope_parameters": MROPE["rope_parameters"] | {"partial_rotary_factor": 1.0}}
    return qwen(hf.Qwen3VLProcessor, DELTA_NET | rope, QWEN3_TOWER)


def llava_like(words, text, vision, image="<image>", **fields):
    config = {"text_config": text_config(words, **text), "vision_config": vision, **fields}
    return config | {"image_token_id": words.convert_tokens_to_ids(image)}


def llava_next():
    words = tokenizer("<image>")
    images = hf.LlavaNextImageProcessorPil(
        size={"shortest_edge": 16}, crop_size=SQUARE, image_grid_pinpoints=TILES
    )
    processor = hf.LlavaNextProcessor(
        images, words, 4, "default", template("<image>"), num_additional_image_tokens=1
    )
    text, vision = LLM | {"model_type": "mistral"}, TOWER | {"model_type": "clip_vision_model"}
    return processor, llava_like(words, text, vision, image_grid_pinpoints=TILES, vision_feature_layer=-1)


def llava_onevision():
    words = tokenizer("<image>", "<video>")
    images = hf.LlavaOnevisionImageProcessorPil(size=SQUARE, image_grid_pinpoints=TILES)
    processor = hf.LlavaOnevisionProcessor(
        images, words, video("LlavaOnevision"), 16, "full", template("<image>")
    )
    fields = {"image_grid_pinpoints": TILES, "video_token_id": words.convert_tokens_to_ids("<video>")}
    return processor, llava_like(words, LLM | {"model_type": "qwen2"}, SIGLIP, **fields)


def internvl():
    words = tokenizer(
        start_image_token="<img>",
        end_image_token="</img>",
        context_image_token="<IMG_CONTEXT>",
        video_token="<video>",
    )
    images = hf.GotOcr2ImageProcessorPil(size=SQUARE, max_patches=4)
    processor = hf.InternVLProcessor(images, words, video("InternVL"), 4, template("<IMG_CONTEXT>"))
    return processor, llava_like(
        words, LLM | {"model_type": "qwen2"}, TOWER, "<IMG_CONTEXT>", image_seq_length=4
    )


def paligemma():
    words, images = tokenizer(image_token="<image>"), hf.SiglipImageProcessorPil(size=SQUARE)
    images.image_seq_length = 16
    processor = hf.PaliGemmaProcessor(images, words)
    return processor, llava_like(
        words, LLM | {"model_type": "gemma"}, SIGLIP, projection_dim=32, hidden_size=32
    )


def gemma3():
    words = tokenizer(
        boi_token="<start_of_image>", eoi_token="<end_of_image>", image_token="<image_soft_token>"
    )
    images = hf.Gemma3ImageProcessorPil(size=SQUARE)
    processor = hf.Gemma3Processor(images, words, template("<start_of_image>"), image_seq_length=4)
    return processor, llava_like(words, WINDOW, SIGLIP, "<image_soft_token>", mm_tokens_per_image=4)


def gemma4():
    words = tokenizer(
        "<|video|>",
        boi_token="<|image>",
        eoi_token="<image|>",
        image_token="<|image|>",
        audio_token="<|audio|>",
        boa_token="<|audio>",
        eoa_token="<audio|>",
    )
    images = hf.Gemma4ImageProcessorPil(patch_size=4, max_soft_tokens=70, pooling_kernel_size=2)
    sound = hf.Gemma4AudioFeatureExtractor()
    processor = hf.Gemma4Processor(sound, images, words, video("Gemma4"), template("<|image|>"))
    vision = LLM | {"patch_size": 4, "pooling_kernel_size": 2, "position_embedding_size": 64}
    return processor, llava_like(
        words, GEMMA4 | {"use_bidirectional_attention": "vision"}, vision, "<|image|>"
    )


def glm4v():
    marks = {"image_start": "<|begin_of_image|>", "image_end": "<|end_of_image|>", "image": "<|image|>"}
    marks |= {"video_start": "<|begin_of_video|>", "video_end": "<|end_of_video|>", "video": "<|video|>"}
    words = tokenizer(*marks.values())
    images = hf.Glm4vImageProcessorPil(patch_size=4, size={"shortest_edge": 64, "longest_edge": 4096})
    chat = template("<|begin_of_image|><|image|><|end_of_image|>")
    vision = {"depth": 1, "hidden_size": 32, "num_heads": 2, "patch_size": 4, "image_size": 16}
    return hf.Glm4vProcessor(images, words, video("Glm4v"), chat_template=chat), {
        "text_config": text_config(words, **LLM, **MROPE),
        "vision_config": vision | {"intermediate_size": 32, "out_hidden_size": 32},
        **{f"{name}_token_id": words.convert_tokens_to_ids(mark) for name, mark in marks.items()},
    }


def idefics2():
    words = tokenizer("<image>", "<fake_token_around_image>", "<end_of_utterance>")
    images = hf.Idefics2ImageProcessorPil(size={"shortest_edge": 8, "longest_edge": 16})
    processor = hf.Idefics2Processor(images, words, image_seq_len=3, chat_template=template("<image>"))
    perceiver = {"hidden_size": 32, "resampler_n_latents": 3, "resampler_depth": 1, "resampler_head_dim": 4}
    return processor, llava_like(words, LLM | {"model_type": "mistral"}, TOWER, perceiver_config=perceiver)


def mllama():
    words = tokenizer("<|image|>", "<|python_tag|>")
    processor = hf.MllamaProcessor(hf.MllamaImageProcessorPil(size=SQUARE), words, template("<|image|>"))
    vision = {
        "hidden_size": 32,
        "intermediate_size": 32,
        "attention_heads": 2,
        "image_size": 16,
        "patch_size": 8,
    }
    vision |= {"num_hidden_layers": 1, "num_global_layers": 1}
    vision |= {"intermediate_layers_indices": [0], "vision_output_dim": 64}
    return processor, llava_like(words, LLM | {"cross_attention_layers": [1]}, vision, "<|image|>")


def t5gemma2():
    processor, fields = gemma3()
    processor.chat_template, decoder = None, fields["text_config"]
    return processor, {"encoder": fields, "decoder": decoder, "image_token_index": fields["image_token_id"]}


def florence2():
    words, images = (
        tokenizer(image_token="<image>"),
        hf.CLIPImageProcessorPil(size=SQUARE, do_center_crop=False),
    )
    images.image_seq_length = 17
    text = {f"{side}_{name}": n for side in ("encoder", "decoder") for name, n in BART.items()}
    text |= {"model_type": "bart", "d_model": 32, "init_std": 0.2, "forced_eos_token_id": None}
    stage = {"depths": 1, "patch_size": 4, "patch_stride": 4, "patch_padding": 0, "patch_prenorm": False}
    stage |= {"embed_dim": 32, "num_heads": 2, "num_groups": 2}
    vision = {name: [value] for name, value in stage.items()} | {"projection_dim": 32, "window_size": 4}
    return hf.Florence2Processor(images, words), llava_like(words, text, vision)


def smolvlm():
    words = tokenizer("<image>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>")
    edge = {"longest_edge": 16}
    images = hf.Idefics3ImageProcessorPil(size=edge, max_image_size=edge, do_image_splitting=False)
    processor = hf.Idefics3Processor(images, words, 4, template("<image>"))
    return processor, llava_like(words, LLM | {"model_type": "llama"}, TOWER, scale_factor=2, pad_token_id=0)


def llava():
    words = tokenizer("<image>")
    images = hf.CLIPImageProcessorPil(size={"shortest_edge": 16}, crop_size=SQUARE)
    processor = hf.LlavaProcessor(
        images, words, 4, "default", template("<image>"), num_additional_image_tokens=1
    )
    text, vision = LLM | {"model_type": "llama"}, TOWER | {"model_type": "clip_vision_model"}
    return processor, llava_like(words, text, vision, image_seq_length=16, vision_feature_layer=-1)


VISION = {
    **{
        build.__name__: build
        for build in (qwen2_vl, qwen2_5_vl, qwen3_vl, qwen3_5, llava, llava_next, llava_onevision, internvl)
    },
    **{build.__name__: build for build in (paligemma, gemma3, gemma4, glm4v, idefics2, mllama)},
    **{build.__name__: build for build in (t5gemma2, florence2)},
    "idefics3": smolvlm,
}


def loader(model_type):
    return hf.AutoModelForImageTextToText if model_type in VISION else hf.AutoModelForCausalLM


def save(model_type, folder, chat_template=None, specials=()):
    """Returns the processor, or for a text model the tokenizer."""
    if model_type in VISION:
        processor, fields = VISION[model_type]()
    else:
        processor = tokenizer(*specials)
        processor.chat_template, fields = (
            chat_template or template(),
            text_config(processor, **TEXT[model_type]),
        )
    torch.manual_seed(0)
    model = loader(model_type).from_config(hf.AutoConfig.for_model(model_type, **fields))
    for (
        parameter
    ) in model.parameters():  # Some gates and projections start at zero, and would hide the image.
        if not parameter.any():
            torch.nn.init.normal_(parameter, std=0.2)
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return load_processor(str(folder), model_type in VISION, trust_remote_code=False)
