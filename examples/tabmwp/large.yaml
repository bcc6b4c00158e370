# A larger Reasoner asks for the rows that it needs. Both members make one pass over all the dialogues.
# On one core SFT takes 100 minutes, and encoding the pictures 45 more.
extends: society.yaml

members:
  reasoner: {model: HuggingFaceTB/SmolLM2-360M-Instruct, max_new_tokens: 48}

societies:
  monologue: {turns: 1, caption_prompt: ""}

sft: {learning_rate: 1.0e-3}
