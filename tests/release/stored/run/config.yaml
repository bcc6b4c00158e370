version: 1
seed: 0
members:
  reasoner:
    kind: language
    model: null
    build:
      family: llama
      width: 8
      layers: 1
      heads: 2
      image_size: 32
      patch_size: 16
      words: red green blue yellow circle square triangle cross color shape northwest northeast southwest southeast cherry lime sky lemon ball box tent plus What is the one Name and three more The Describe picture in sentence Context Picture Problem Choices Question Answer Observer Ask observer Now solve problem Ready | observers Observers Sum up what known Summary
      seed: null
    endpoint: null
    run: null
    member: null
    stage: null
    person: false
    society: null
    settings: {}
    cast: {}
    lora: null
    train_vision: false
    max_new_tokens: 7
    max_prompt_tokens: 2048
    image_size: null
    device: auto
    dtype: auto
    quantize: null
    gradient_checkpointing: false
    chat_format: auto
    trust_remote_code: false
    batch_size: 256
    kv_cache_mb: 1024
    feature_cache_mb: 512
  observer:
    kind: language
    model: null
    build:
      family: blip2-opt
      width: 8
      layers: 1
      heads: 2
      image_size: 32
      patch_size: 16
      words: red green blue yellow circle square triangle cross color shape northwest northeast southwest southeast cherry lime sky lemon ball box tent plus What is the one Name and three more The Describe picture in sentence Context Picture Problem Choices Question Answer Observer Ask observer Now solve problem Ready | observers Observers Sum up what known Summary
      seed: null
    endpoint: null
    run: null
    member: null
    stage: null
    person: false
    society: null
    settings: {}
    cast: {}
    lora:
      rank: 2
      alpha: 4.0
      targets: null
    train_vision: false
    max_new_tokens: 2
    max_prompt_tokens: 2048
    image_size: null
    device: auto
    dtype: auto
    quantize: null
    gradient_checkpointing: false
    chat_format: auto
    trust_remote_code: false
    batch_size: 256
    kv_cache_mb: 1024
    feature_cache_mb: 512
  teacher:
    kind: language
    model: null
    build: null
    endpoint: null
    run: null
    member: null
    stage: null
    person: true
    society: null
    settings: {}
    cast: {}
    lora:
      rank: 16
      alpha: 32.0
      targets: null
    train_vision: false
    max_new_tokens: 32
    max_prompt_tokens: 2048
    image_size: null
    device: auto
    dtype: auto
    quantize: null
    gradient_checkpointing: false
    chat_format: auto
    trust_remote_code: false
    batch_size: 32
    kv_cache_mb: 1024
    feature_cache_mb: 512
society: monologue
societies:
  monologue:
    instructions: ''
    examples: false
  caption-only:
    instructions: ''
    examples: false
  blind:
    instructions: ''
    examples: false
  economy:
    instructions: ''
    examples: false
  mindstorm:
    instructions: ''
    examples: false
    rounds: 2
    summary_tokens: 16
  caption:
    instructions: ''
    examples: false
    rounds: 2
  debate:
    embedder: null
    max_tokens: 16
  role-play:
    max_messages: 4
    max_tokens: 16
cast: {}
data:
  path: null
  images: null
  direct_answer: false
  question: null
  choices: []
  columns: {}
  answer_format: null
  choice_separator: null
  sheet: null
  encoding: null
  skip_bad_rows: false
  val_share: 0.1
  test_share: 0.1
  split_seed: 0
prep:
  task: shapes-source
  limit: 6
  teacher: teacher
  turns: 2
  attempts: 1
  temperature: 0.7
  min_accepted: 0.2
  patience: 32
  direct_share: 0.4
  width: 256
sft:
  members: null
  learning_rate: 0.05
  max_grad_norm: 1.0
  micro_batch_tokens: 8192
  dialogues: null
  limit: null
  epochs:
    observer: 6.0
    reasoner: 30.0
  batch_size: 8
  warmup_steps: 1
  held_out: 0.2
ppo:
  members: null
  learning_rate: 0.03
  max_grad_norm: 1.0
  micro_batch_tokens: 8192
  task: shapes
  start: sft
  limit: 8
  epochs: 3
  epoch_size: 4
  max_minutes: null
  batch_size: 2
  num_mini_batches: 2
  num_ppo_epochs: 1
  anneal: true
  temperature: 1.0
  frozen_temperature: 0.0
  advantage: gae
  group_size: 4
  gamma: 1.0
  lam: 1.0
  cliprange: 0.2
  cliprange_value: 0.2
  vf_coef: 0.1
  value_rate_scale: 5.0
  kl_coef: 0.005
  kl_target: null
  kl_horizon: 10000
  max_kl: 100.0
  reward: exact_match
  question_cost: 0.0
  validation_size: 4
eval:
  choose: constrained
  width: 2
checkpoint:
  every_steps: null
  every_minutes: 5.0
  keep: 2
wandb: null
