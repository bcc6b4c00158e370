# A mindstorm of three members that all train:
#   immo sft --config examples/tiny_mindstorm.yaml --out runs/mindstorm
#   immo ppo --out runs/mindstorm
extends: tiny
society: mindstorm
members:
  leader:
    build:
      family: llama
      seed: 1000
      words: >-
        red green blue yellow circle square triangle cross color shape
        northwest northeast southwest southeast cherry lime sky lemon ball box tent plus
        the Name and Problem Choices Summary Answer |
    lora: null
    batch_size: 256
sft:
  epochs: {observer: 6, reasoner: 2, leader: 2}
ppo:
  epochs: 9
  learning_rate: {leader: 1.0e-3}
