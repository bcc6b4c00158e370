# The same society, with a larger Reasoner.
extends: society.yaml

members:
  reasoner: {model: HuggingFaceTB/SmolLM2-360M-Instruct}
