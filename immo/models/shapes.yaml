# The shapes of the presets' models, so that their memory is estimated without the network.
# What is left out is the default of the transformers config class. Loading never reads this file.
lmsys/vicuna-7b-v1.5: {model_type: llama, dtype: float16}
Salesforce/blip2-opt-2.7b:
  model_type: blip-2
  dtype: float32
  text_config: {model_type: opt, hidden_size: 2560, word_embed_proj_dim: 2560, ffn_dim: 10240,
    num_hidden_layers: 32, num_attention_heads: 32, vocab_size: 50304}
Salesforce/blip-vqa-base:
  model_type: blip
  dtype: float32
  architectures: [BlipForQuestionAnswering]
Qwen/Qwen2.5-7B-Instruct: {model_type: qwen2, dtype: bfloat16, hidden_size: 3584, intermediate_size: 18944,
  num_hidden_layers: 28, num_attention_heads: 28, num_key_value_heads: 4, vocab_size: 152064}
Qwen/Qwen3.5-4B:
  model_type: qwen3_5
  dtype: bfloat16
  tie_word_embeddings: true
  text_config: {hidden_size: 2560, intermediate_size: 9216, tie_word_embeddings: true}
  vision_config: {depth: 24, hidden_size: 1024, intermediate_size: 4096, out_hidden_size: 2560}
HuggingFaceTB/SmolLM2-360M-Instruct: {model_type: llama, dtype: bfloat16, hidden_size: 960, intermediate_size: 2560,
  num_hidden_layers: 32, num_attention_heads: 15, num_key_value_heads: 5, vocab_size: 49152, tie_word_embeddings: true}
HuggingFaceTB/SmolLM2-1.7B-Instruct: {model_type: llama, dtype: bfloat16, hidden_size: 2048, intermediate_size: 8192,
  num_hidden_layers: 24, num_attention_heads: 32, vocab_size: 49152, tie_word_embeddings: true}
HuggingFaceTB/SmolVLM-256M-Instruct:
  model_type: idefics3
  dtype: bfloat16
  scale_factor: 4
  text_config: {model_type: llama, hidden_size: 576, intermediate_size: 1536, num_hidden_layers: 30,
    num_attention_heads: 9, num_key_value_heads: 3, vocab_size: 49280}
  vision_config: {hidden_size: 768, intermediate_size: 3072, num_hidden_layers: 12, num_attention_heads: 12,
    image_size: 512, patch_size: 16}
