# The Observer copies the table out; the Reasoner picks the numbers and calls a calculator.
# Run it from the repository's root, where the path of the dialogue writer starts.
members:
  reasoner:
    model: HuggingFaceTB/SmolLM2-135M-Instruct
    dtype: bfloat16  # A CPU without it uses float32, and takes about twice as long.
    lora: &every_layer {targets: [q_proj, k_proj, v_proj, o_proj, gate_proj, up_proj, down_proj]}
    max_new_tokens: 16
    batch_size: 96
    kv_cache_mb: 1536
  observer:
    model: HuggingFaceTB/SmolVLM-256M-Instruct
    dtype: bfloat16
    lora: *every_layer
    max_new_tokens: 256
    batch_size: 96
    kv_cache_mb: 1536

societies:
  monologue:
    turns: 0
    instructions: ""
    examples: false
    caption_prompt: Copy out the table.
    tools: [calculator]

tools: {max_calls: 1}

prep:
  task: tabmwp
  teacher: examples/tabmwp/dialogues.py:write
  width: 64

sft:
  members: [reasoner, observer]
  learning_rate: {reasoner: 1.0e-3, observer: 5.0e-4}
  epochs: 1
  batch_size: 4
  held_out: 0.02

ppo:
  task: tabmwp
  members: [reasoner, observer]
  epochs: 2
  epoch_size: {reasoner: 208, observer: 32}
  advantage: group
  scale_rewards: none
  learning_rate: {reasoner: 1.0e-4, observer: 5.0e-5}
  anneal: true
  batch_size: 16
  num_ppo_epochs: 1
  num_mini_batches: 2
  validation_size: 0  # The last weights are kept: 150 dev problems are too few to choose by.

eval:
  width: 192
