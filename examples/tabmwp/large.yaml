# A larger Reasoner asks for the rows that it needs. Both members make one pass over all the dialogues.
extends: society.yaml

members:
  reasoner: {model: HuggingFaceTB/SmolLM2-360M-Instruct, max_new_tokens: 48}

societies:
  monologue: {turns: 1, caption_prompt: ""}

sft: {learning_rate: 1.0e-3}
