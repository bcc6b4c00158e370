# The Reasoner asks for the rows that it needs, and the Observer reads only those.
# On one core SFT takes 20 minutes. PPO takes 50 as `make tabmwp` runs it, on the table's text.
extends: few.yaml

members:
  reasoner: {max_new_tokens: 48}

societies:
  monologue: {turns: 1, caption_prompt: ""}

ppo: {learning_rate: 4.0e-4, epoch_size: 720}
