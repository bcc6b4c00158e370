# The smallest run with both kinds of weights: all of the Reasoner's, and a LoRA adapter for the Observer.
extends: tiny
members:
  reasoner:
    build: {width: 8, layers: 1, heads: 2}
    max_new_tokens: 7
  observer:
    build: {width: 8, layers: 1, heads: 2}
    lora: {rank: 2, alpha: 4}
    train_vision: false
    max_new_tokens: 2
  teacher: {person: true}
prep: {teacher: teacher, limit: 6, attempts: 1, direct_share: 0.4}
sft: {learning_rate: 0.05, epochs: {observer: 6, reasoner: 30}, batch_size: 8, warmup_steps: 1, held_out: 0.2}
ppo: {limit: 8, epochs: 3, epoch_size: 4, batch_size: 2, validation_size: 4, learning_rate: 0.03}
eval: {width: 2}
