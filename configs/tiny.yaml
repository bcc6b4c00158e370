# The whole method in minutes, offline: small models built from configs, on a generated world of shapes.
members:
  reasoner:
    build:
      family: llama
      words: &words >-
        red green blue yellow circle square triangle cross color shape
        northwest northeast southwest southeast cherry lime sky lemon ball box tent plus
        What is the one Name and three more The Describe picture in sentence
        Context Picture Problem Choices Question Answer Observer Ask observer Now solve problem Ready |
        observers Observers Sum up what known Summary
    lora: null
    max_new_tokens: 10
    batch_size: 256
  observer:
    build: {family: blip2-opt, words: *words}
    lora: null
    train_vision: true
    max_new_tokens: 4  # Too few to describe the scene, so the caption can never be enough.
    batch_size: 256

societies:
  monologue: &bare {instructions: "", examples: false}
  caption-only: *bare
  blind: *bare
  economy: *bare
  mindstorm: {instructions: "", examples: false, rounds: 2, summary_tokens: 16}
  caption: {instructions: "", examples: false, rounds: 2}
  debate: {embedder: null, max_tokens: 16}
  role-play: {max_messages: 4, max_tokens: 16}

prep:
  task: shapes-source
  teacher: rules
  limit: 4000
  width: 256

sft:
  learning_rate: 3.0e-3
  epochs: {observer: 6, reasoner: 2}
  batch_size: 32
  warmup_steps: 20
  micro_batch_tokens: 8192

ppo:
  task: shapes
  epochs: 6
  epoch_size: 2048
  batch_size: 128
  num_ppo_epochs: 1
  num_mini_batches: 2
  learning_rate: {observer: 3.0e-4, reasoner: 1.0e-3}
  anneal: true
  value_rate_scale: 5
  kl_coef: 0.005
  micro_batch_tokens: 8192
  validation_size: 256

eval:
  width: 256
