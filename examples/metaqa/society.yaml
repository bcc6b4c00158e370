# The Reasoner asks two questions; the Observer reads what a search finds for each.
# Run it from the repository's root. It names the made-up films in sample/; `make metaqa` puts MetaQA in their place.
members:
  reasoner: &small
    model: HuggingFaceTB/SmolLM2-135M-Instruct
    lora: {targets: [q_proj, k_proj, v_proj, o_proj, gate_proj, up_proj, down_proj]}
    chat_format: plain  # It takes fewer tokens than the model's template.
    max_new_tokens: 24
    batch_size: 64
  observer: *small

society: lookup
societies:
  lookup:
    documents: examples/metaqa/sample/documents.jsonl
    results: 2
    instructions: ""
    examples: false

prep:
  task: examples/metaqa/sample/two_hop.jsonl
  teacher: examples/metaqa/dialogues.py:write
  limit: 24

sft:
  learning_rate: 1.0e-3
  epochs: {reasoner: 4, observer: 1}
  batch_size: 2
  warmup_steps: 2
  held_out: 0

ppo:
  task: examples/metaqa/sample/two_hop.jsonl
  members: [reasoner, observer]
  advantage: group
  scale_rewards: mean
  leave_one_out: false
  loss_type: dapo  # A step in which few groups differ then moves the weights little.
  kl_coef: 0
  epochs: 5
  epoch_size: {reasoner: 192, observer: 32}
  group_size: 6
  revisit_share: 0.25
  learning_rate: {reasoner: 2.0e-4, observer: 1.0e-4}
  anneal: true
  batch_size: 8
  num_ppo_epochs: 1
  validation_size: 0

eval:
  width: 64
